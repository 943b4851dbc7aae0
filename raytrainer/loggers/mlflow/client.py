"""MLflow's client, with its traps taken care of.

MLflow's SQLite file, whose tables it makes one by one and without a lock.

Images and histograms, as `log_image` takes them.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import logging
import os
import re
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from raytrainer.loggers.mlflow.destination import MLflowDestination, sqlite_uri
from raytrainer.loggers.mlflow.errors import RejectedEntryFilter
from raytrainer.loggers.run_reader import MediaItem
from raytrainer.redaction import redact_all
from raytrainer.storage.files import Files
from raytrainer.tracking.dispatch import LoggerRejectedError

_WIDTH, _HEIGHT, _MARGIN = 384, 240, 20
_THUMBNAIL = 256  # The longer side of the one that MLflow makes.
T = TypeVar("T")
_first_use = threading.Lock()
_ID_TAG = "raytrainer.id"
_KEY_LENGTH = 250
# Without this tag, MLflow's page opens an experiment in its view for traces.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # We retry ourselves. Its own can take minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def picture_of(item: MediaItem) -> Any:
    from PIL import Image, ImageDraw

    if item.kind == "image":
        image = Image.open(io.BytesIO(item.data), formats=["png"])
        least = -(-max(image.size) // _THUMBNAIL)  # Else the thumbnail would have no pixel.
        size = max(image.width, least), max(image.height, least)
        return image.resize(size, Image.Resampling.NEAREST)
    found = json.loads(item.data)
    edges, counts = found["edges"], found["counts"]
    picture = Image.new("RGB", (_WIDTH + 2 * _MARGIN, _HEIGHT + 2 * _MARGIN), "white")
    draw, width, floor = ImageDraw.Draw(picture), _WIDTH / len(counts), _MARGIN + _HEIGHT
    for number, count in enumerate(counts):
        if count:
            left, top = _MARGIN + number * width, floor - _HEIGHT * count / max(counts)
            draw.rectangle((left, top, left + width - 2, floor), "#1f9bcf")
    others = f", and {found['not_finite']:,} not finite" if found["not_finite"] else ""
    draw.text((_MARGIN, 4), f"{sum(counts):,} values{others}", "black")
    for share, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        label = f"{edges[int(share * len(counts))]:.3g}"
        draw.text((_MARGIN + share * _WIDTH, floor + 4), label, "black", anchor=anchor)
    return picture


def opened(file: Path, uri: str, connect: Callable[[str], T]) -> T:
    """`connect(uri)`, which makes whatever tables are missing. A new file appears whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with _first_use, open(file.with_name(f".{file.name}.lock"), "w") as lock:
        with contextlib.suppress(OSError):  # Not every mount has locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (file.exists() and file.stat().st_size):
            real = file.resolve()
            Files.at(real.parent).write(real.name, _completed(b"", connect))
        elif _is_unused(file):
            try:
                _completed(file.read_bytes(), connect)
            except Exception as error:
                text = f"{file} was left half made, and holds no run. Delete it"
                raise LoggerRejectedError(text) from error
        return connect(uri)


def _completed(start: bytes, connect: Callable[[str], object]) -> bytes:
    """In a copy. MLflow would also hold on to a file that it had failed to complete."""
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "draft.db")).write_bytes(start)
        connect(sqlite_uri(str(draft)))
        return draft.read_bytes()


def _is_unused(file: Path) -> bool:
    """MLflow's first experiment comes after its last table."""
    with contextlib.closing(sqlite3.connect(file)) as database:
        try:
            return not database.execute("SELECT 1 FROM experiments").fetchone()
        except sqlite3.DatabaseError as error:
            return "no such table" in str(error)


def legal_key(name: str, allowed: str = r"\w\-. :/", length: int = _KEY_LENGTH) -> str:
    """A key that MLflow accepts. One that had to change gets a suffix, so no two collide."""
    parts = re.sub(f"[^{allowed}]", "_", name).split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")
    if key == name and len(key) <= length:
        return key
    suffix = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:4]
    return f"{key[: length - 5]}-{suffix}"


class _Artifact(NamedTuple):
    key: str


def legal_text(value: Any, length: int) -> str:
    """MLflow takes no lone surrogate, and PostgreSQL no NUL. Some servers count bytes."""
    data = str(value).replace("\0", "\\x00").encode(errors="backslashreplace")
    return data[:length].decode(errors="ignore")


class MLflowClient:
    def __init__(self, destination: MLflowDestination, warn: Callable[[str], None]) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        self._destination, self._sieve = destination, RejectedEntryFilter(warn)
        self._tags = redact_all(dict(destination.tags or {}))
        uri, file = destination.tracking_uri, destination.file
        self.api: Any = opened(file, uri, mlflow.MlflowClient) if file else mlflow.MlflowClient(uri)
        if file:  # MLflow keeps its connections, also to a file that has since been replaced.
            with contextlib.suppress(AttributeError):
                self.api._tracking_client.store.engine.dispose()

    def find_or_create(
        self,
        own_id: str,
        name: str,
        known: str | None = None,
        began: float | None = None,
        user: str | None = None,
    ) -> Any:
        """The one MLflow run of ours with this id, even if a crash kept us from noting it."""
        if known is not None and (run := self.active_run(known)):
            return run
        token = hashlib.sha256(own_id.encode()).hexdigest()[:32]  # Safe inside a filter.
        experiment = self._experiment()
        if found := self.api.search_runs([experiment], f"tags.`{_ID_TAG}` = '{token}'"):
            return found[0]
        tags = {_ID_TAG: token, **({"mlflow.user": legal_text(user, 256)} if user else {})}
        return self.api.create_run(experiment, began and int(began * 1000), tags, name)

    def run(self, run_id: str) -> Any:
        """`None` if the server has no trace of it."""
        from mlflow.exceptions import MlflowException

        try:
            return self.api.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def active_run(self, run_id: str) -> Any:
        """`None` if it was deleted."""
        run = self.run(run_id)
        return run if run and run.info.lifecycle_stage == "active" else None

    def describe(self, run: Any, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """A param cannot change, so a setting that has changed since is shown as a tag."""
        from mlflow.entities import Param

        logged, run_id = run.data.params, run.info.run_id
        texts = {legal_key(key): legal_text(value, 6000) for key, value in params.items()}
        changed = {f"now.{k}": v for k, v in texts.items() if logged.get(k, v) != v}
        self.tag(run_id, {**tags, **self._tags, **changed})
        self.log(run_id, "params", [Param(k, text) for k, text in texts.items() if k not in logged])

    def tag(self, run_id: str, tags: Mapping[str, Any]) -> None:
        from mlflow.entities import RunTag

        given = ((key, value) for key, value in tags.items() if value not in (None, ""))
        self.log(run_id, "tags", [RunTag(legal_key(k), legal_text(v, 5000)) for k, v in given])

    def log(self, run_id: str, kind: str, entries: Sequence[Any]) -> None:
        def send(part: Sequence[Any]) -> None:
            self.api.log_batch(run_id, **{kind: part}, synchronous=True)

        self._sieve.send(entries, send, partial(self._probe, run_id))

    def log_item(self, run_id: str, item: MediaItem) -> None:
        """A text becomes an artifact. MLflow draws no histograms, so it gets their pictures."""
        from mlflow.exceptions import MlflowException

        key = legal_key(item.name, r"A-Za-z0-9_\-./", 100)  # It becomes a file's name.
        if item.kind == "text":
            path = f"texts/{key}/{item.file.rpartition('/')[2]}"
            log = partial(self.api.log_text, run_id, item.data.decode(), path)
        else:
            when = {"step": item.step, "timestamp": int(item.time * 1000), "synchronous": True}
            log = partial(self.api.log_image, run_id, picture_of(item), key=key, **when)

        def send(_: object) -> None:
            try:
                log()
            except (MlflowException, ImportError, OSError):
                raise
            except Exception as error:  # The store's own client, such as boto3, in an outage.
                raise OSError(f"{type(error).__name__}: {error}") from error

        self._sieve.send([_Artifact(key)], send, partial(self._probe, run_id))

    def _probe(self, run_id: str) -> None:
        self.api.set_tag(run_id, "mlflow.source.type", "LOCAL", synchronous=True)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name, file = self._destination.experiment, self._destination.file
        if self._destination.experiment_id is not None:
            found = self.api.get_experiment(self._destination.experiment_id)
        elif (found := self.api.get_experiment_by_name(name)) is None:
            artifacts = (file.parent / "mlruns").as_uri() if file else None
            try:
                return str(self.api.create_experiment(str(name), artifacts, _FOR_TRAINING))
            except MlflowException:  # Another run may have been quicker.
                if (found := self.api.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise LoggerRejectedError(f"the experiment {found.name!r} was deleted. Restore it")
        return str(found.experiment_id)
