"""Wraps MLflow's client, and works around its limits on names, media and SQLite files."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import logging
import math
import os
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from raytrainer.loggers.mlflow.destination import MLflowDestination, sqlite_uri
from raytrainer.loggers.mlflow.errors import RejectedEntryFilter
from raytrainer.loggers.names import sanitize_key
from raytrainer.loggers.run_reader import MediaItem
from raytrainer.redaction import redact_all
from raytrainer.storage.files import Files
from raytrainer.tracking.dispatch import LoggerRejectedError

_WIDTH, _HEIGHT, _MARGIN = 384, 240, 20  # These size a histogram's plot, in pixels.
_THUMBNAIL_PIXELS = 256  # The longer side of the thumbnail that MLflow makes of an image.
T = TypeVar("T")
_sqlite_lock = threading.Lock()
_ID_TAG = "raytrainer.id"
# Without this tag, MLflow's page opens an experiment in its view for traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # We retry ourselves; MLflow's can take minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def import_mlflow() -> Any:
    """Import and return MLflow, after setting the variables that it reads on import."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    return mlflow


class MLflowClient:
    """Finds or creates MLflow runs and logs to them, skipping values that the server rejects.

    `api` is MLflow's own client. Creating an instance imports MLflow, which is slow.
    """

    def __init__(self, destination: MLflowDestination, warn: Callable[[str], None]) -> None:
        mlflow = import_mlflow()
        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        self._destination, self._entry_filter = destination, RejectedEntryFilter(warn)
        self._tags = redact_all(dict(destination.tags or {}))
        uri, file = destination.tracking_uri, destination.file
        self.api: Any = (
            _open_sqlite(file, uri, mlflow.MlflowClient) if file else mlflow.MlflowClient(uri)
        )
        if file:  # MLflow keeps its connections, also to a file that has since been replaced.
            with contextlib.suppress(AttributeError):
                self.api._tracking_client.store.engine.dispose()

    def find_or_create(
        self,
        unique_id: str,
        name: str,
        known_run_id: str | None = None,
        start_time: float | None = None,
        user: str | None = None,
    ) -> Any:
        """Find or create the MLflow run for the raytrainer run or sweep whose id is `unique_id`.

        Tries the MLflow id `known_run_id` first. It then searches by tag, in case a crash kept the
        MLflow id from being stored.
        """
        if known_run_id is not None and (run := self.get_active_run(known_run_id)):
            return run
        token = hashlib.sha256(unique_id.encode()).hexdigest()[:32]  # Safe inside a filter.
        experiment = self._find_or_create_experiment()
        if matches := self.api.search_runs([experiment], f"tags.`{_ID_TAG}` = '{token}'"):
            return matches[0]
        tags = {_ID_TAG: token, **({"mlflow.user": _sanitize_text(user, 256)} if user else {})}
        return self.api.create_run(experiment, start_time and int(start_time * 1000), tags, name)

    def get_run(self, run_id: str) -> Any:
        """Fetch an MLflow run, or return `None` if the server does not know it."""
        from mlflow.exceptions import MlflowException

        try:
            return self.api.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def get_active_run(self, run_id: str) -> Any:
        """Fetch an MLflow run, or return `None` if it is unknown or was deleted."""
        run = self.get_run(run_id)
        return run if run and run.info.lifecycle_stage == "active" else None

    def log_params_and_tags(
        self, run: Any, params: Mapping[str, Any], tags: Mapping[str, Any]
    ) -> None:
        """Log params and tags to an MLflow run.

        MLflow forbids changing a param, so a changed value is logged as the tag `now.<name>`.
        """
        from mlflow.entities import Param

        logged, run_id = run.data.params, run.info.run_id
        texts = {sanitize_key(key): _sanitize_text(value, 6000) for key, value in params.items()}
        changed = {f"now.{k}": v for k, v in texts.items() if logged.get(k, v) != v}
        self.set_tags(run_id, {**tags, **self._tags, **changed})
        self.log(run_id, "params", [Param(k, text) for k, text in texts.items() if k not in logged])

    def set_tags(self, run_id: str, tags: Mapping[str, Any]) -> None:
        """Set tags on an MLflow run, skipping those without a value."""
        from mlflow.entities import RunTag

        nonempty = ((key, value) for key, value in tags.items() if value not in (None, ""))
        entries = [RunTag(sanitize_key(k), _sanitize_text(v, 5000)) for k, v in nonempty]
        self.log(run_id, "tags", entries)

    def log(self, run_id: str, kind: str, entries: Sequence[Any]) -> None:
        """Send metrics, params or tags to an MLflow run, leaving out any that MLflow rejects.

        `kind` is "metrics", "params" or "tags", and says what `entries` holds.
        """

        def send(part: Sequence[Any]) -> None:
            self.api.log_batch(run_id, **{kind: part}, synchronous=True)

        self._entry_filter.send(entries, send, partial(self._check_writable, run_id))

    def log_media(self, run_id: str, item: MediaItem) -> None:
        """Log a media item to MLflow: a text as an artifact, an image or histogram as an image."""
        from mlflow.exceptions import MlflowException

        key = sanitize_key(item.name, r"A-Za-z0-9_\-./", 100)  # The key becomes a file name.
        if item.kind == "text":
            path = f"texts/{key}/{item.file.rpartition('/')[2]}"
            log = partial(self.api.log_text, run_id, item.data.decode(), path)
        else:
            when = {"step": item.step, "timestamp": int(item.time * 1000), "synchronous": True}
            log = partial(self.api.log_image, run_id, _render_image(item), key=key, **when)

        def send(_: object) -> None:
            try:
                log()
            except (MlflowException, ImportError, OSError):
                raise
            except Exception as error:  # An outage, as raised by a client such as boto3.
                raise OSError(f"{type(error).__name__}: {error}") from error

        self._entry_filter.send([_Artifact(key)], send, partial(self._check_writable, run_id))

    def _check_writable(self, run_id: str) -> None:
        """Raise if the MLflow run accepts no writes at all, as tested by setting a harmless tag."""
        self.api.set_tag(run_id, "mlflow.source.type", "LOCAL", synchronous=True)

    def _find_or_create_experiment(self) -> str:
        """Return the id of the configured MLflow experiment, creating the experiment if needed.

        Raises `LoggerRejectedError` if the experiment was deleted.
        """
        from mlflow.exceptions import MlflowException

        name, file = self._destination.experiment, self._destination.file
        if self._destination.experiment_id is not None:
            experiment = self.api.get_experiment(self._destination.experiment_id)
        elif (experiment := self.api.get_experiment_by_name(name)) is None:
            artifacts = (file.parent / "mlruns").as_uri() if file else None
            try:
                return str(self.api.create_experiment(str(name), artifacts, _EXPERIMENT_TAGS))
            except MlflowException:  # Another run may have created it meanwhile.
                if (experiment := self.api.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise LoggerRejectedError(f"the experiment {experiment.name!r} was deleted. Restore it")
        return str(experiment.experiment_id)


class _Artifact(NamedTuple):
    """Holds the name of an image or text to upload to MLflow, in a field called `key`.

    MLflow's metrics have the same field. So `RejectedEntryFilter`, which skips metrics that MLflow
    rejects, can skip rejected uploads too.
    """

    key: str


def _sanitize_text(value: Any, length: int) -> str:
    """Convert a value into text that any MLflow server accepts, of at most `length` bytes.

    MLflow rejects lone surrogates, PostgreSQL rejects NUL, and some servers count bytes.
    """
    data = str(value).replace("\0", "\\x00").encode(errors="backslashreplace")
    return data[:length].decode(errors="ignore")


def _open_sqlite(file: Path, uri: str, connect: Callable[[str], T]) -> T:
    """Connect to MLflow's SQLite file with `connect(uri)`, creating the file atomically if needed.

    MLflow creates its tables one by one and without a lock, so a kill or a second process could
    leave the file half made. Raises `LoggerRejectedError` if it finds such a file.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with _sqlite_lock, open(file.with_name(f".{file.name}.lock"), "w") as lock:
        with contextlib.suppress(OSError):  # Not every mount has locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (file.exists() and file.stat().st_size):
            target = file.resolve()
            Files.at(target.parent).write(target.name, _create_tables_in_copy(b"", connect))
        elif _has_no_experiment(file):
            try:
                _create_tables_in_copy(file.read_bytes(), connect)
            except Exception as error:
                text = f"{file} was left half made, and holds no run. Delete it"
                raise LoggerRejectedError(text) from error
        return connect(uri)


def _create_tables_in_copy(contents: bytes, connect: Callable[[str], object]) -> bytes:
    """Have MLflow create its tables in a temporary copy of a SQLite database, and return its bytes.

    `contents` is the original database's bytes. Using a copy also keeps MLflow from holding the
    real file open if creating the tables fails.
    """
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "draft.db")).write_bytes(contents)
        connect(sqlite_uri(str(draft)))
        return draft.read_bytes()


def _has_no_experiment(file: Path) -> bool:
    """Return whether a SQLite file lacks the default experiment, which MLflow creates last."""
    with contextlib.closing(sqlite3.connect(file)) as database:
        try:
            return not database.execute("SELECT 1 FROM experiments").fetchone()
        except sqlite3.DatabaseError as error:
            return "no such table" in str(error)


def _render_image(item: MediaItem) -> Any:
    """Return a PIL image for `log_image`: a logged image itself, or a bar chart of a histogram."""
    from PIL import Image, ImageDraw

    if item.kind == "image":
        image = Image.open(io.BytesIO(item.data), formats=["png"])
        # A very thin image is stretched, or its thumbnail would have no pixels.
        min_side = math.ceil(max(image.size) / _THUMBNAIL_PIXELS)
        size = max(image.width, min_side), max(image.height, min_side)
        return image.resize(size, Image.Resampling.NEAREST)
    histogram = json.loads(item.data)
    edges, counts = histogram["edges"], histogram["counts"]
    plot = Image.new("RGB", (_WIDTH + 2 * _MARGIN, _HEIGHT + 2 * _MARGIN), "white")
    draw, width, baseline = ImageDraw.Draw(plot), _WIDTH / len(counts), _MARGIN + _HEIGHT
    for number, count in enumerate(counts):
        if count:
            left, top = _MARGIN + number * width, baseline - _HEIGHT * count / max(counts)
            draw.rectangle((left, top, left + width - 2, baseline), "#1f9bcf")
    not_finite = f", and {histogram['not_finite']:,} not finite" if histogram["not_finite"] else ""
    draw.text((_MARGIN, 4), f"{sum(counts):,} values{not_finite}", "black")
    for fraction, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        label = f"{edges[int(fraction * len(counts))]:.3g}"
        draw.text((_MARGIN + fraction * _WIDTH, baseline + 4), label, "black", anchor=anchor)
    return plot
