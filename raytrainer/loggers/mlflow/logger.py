"""Copies a run's files to MLflow."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.client import MLflowClient, legal_key
from raytrainer.loggers.mlflow.destination import MLflowDestination, from_record
from raytrainer.loggers.mlflow.errors import is_refusal, telling_refusals
from raytrainer.loggers.run_reader import MetricPoint, ReadCursor, unsent, unsent_media
from raytrainer.redaction import redact, redact_all
from raytrainer.run import Run, read_about, read_live
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import as_code, printable
from raytrainer.tracking.dispatch import SyncingLogger

STATUS = {
    "running": "RUNNING",
    "completed": "FINISHED",
    "early_stopped": "FINISHED",
    "interrupted": "KILLED",
    "crashed": "KILLED",
    "failed": "FAILED",
}
_MEDIA_SECONDS = 5.0
_DESCRIBING = ("settings", "params", "versions", "git_commit")  # A resume may change these.


class MLflowLogger(SyncingLogger):
    name = "MLflow"

    def __init__(
        self, destination: MLflowDestination, files: Files, warn: Callable[[str], None]
    ) -> None:
        self.run_id = ""
        self._destination, self._files, self._warn = destination, files, warn
        self._client: MLflowClient | None = None
        self._cursor = ReadCursor()
        self._owed: Sequence[MetricPoint] = ()  # Behind the cursor, but they may not have arrived.
        self._status: str | None = None
        self._about: dict[str, Any] = {}
        if destination.file:
            self.exit_seconds = 120.0  # A file has no outages, but its first use is slow.

    def prepare(self) -> None:
        with telling_refusals():
            self._client = self._client or MLflowClient(self._destination, self._warn)

    def catch_up(self, running: bool) -> None:
        assert self._client is not None
        with telling_refusals():
            try:
                self._catch_up(self._client, running)
            except Exception as error:
                if not (self.run_id and is_refusal(error)) or self._client.active_run(self.run_id):
                    raise
                self.run_id = ""
                self._catch_up(self._client, running)

    def _catch_up(self, client: MLflowClient, running: bool) -> None:
        run = Run(self._files)
        # Read before the points are, so that a run is never shown as ended with some missing.
        status = "running" if running else run.status
        about = read_about(self._files)
        if not self.run_id or any(about.get(key) != self._about.get(key) for key in _DESCRIBING):
            self._open(client, about)
        if self._owed:
            self._send(client, self._owed, self._cursor)
        for lot in unsent(self._files, self._cursor, self._destination.every_steps):
            if not lot.final:  # MLflow drops a repeat only if its time and value are the same.
                self._note(lot.cursor, owed=lot.points)
            self._send(client, lot.points, lot.cursor)
        if status != self._status:
            client.tag(self.run_id, {"raytrainer.status": status})
            if status == "running":
                client.api.update_run(self.run_id, "RUNNING")
            else:
                client.tag(self.run_id, {"mlflow.note.content": as_code(run.summary()[:4500])})
                ended = int(max(about["updated"], read_live(run).heard) * 1000)
                client.api.set_terminated(self.run_id, STATUS.get(status, "FAILED"), ended)
            self._status = status
        self._send_media(client, _MEDIA_SECONDS if running else math.inf)

    def _send_media(self, client: MLflowClient, seconds: float) -> None:
        """Last and in turns, so that no metric waits for the artifacts' store."""
        deadline = time.monotonic() + seconds
        for item, cursor in unsent_media(self._files, self._cursor):
            if item is not None:
                client.log_item(self.run_id, item)
            self._note(cursor)
            if time.monotonic() > deadline:
                return

    def _open(self, client: MLflowClient, about: dict[str, Any]) -> None:
        noted = self._files.read_json(layout.MLFLOW)
        known, began, user = noted.get("run_id"), about["created"], about.get("user")
        run = client.find_or_create(about["id"], self._files.name, known, began, user)
        tags = {f"version.{name}": version for name, version in about["versions"].items()}
        tags |= {
            "mlflow.source.git.commit": about["git_commit"],
            "raytrainer.path": str(self._files),
        }
        # An earlier release may have stored a secret.
        client.describe(run, {**about["settings"], **_flat(redact_all(about["params"]))}, tags)
        same = known == run.info.run_id
        # Unless this mirror has opened it before, the known run may be another server's.
        if known and not same and (self._about or client.run(known)):
            self._warn(f"MLflow's run {known} was deleted, so all is sent to a new one")
        self._about = about
        self._experiment_id, self.run_id = run.info.experiment_id, run.info.run_id
        if same:
            self._note(
                ReadCursor(**noted["cursor"]),
                [MetricPoint(*each) for each in noted.get("owed", ())],
            )
        else:
            self._status = None
            self._note(ReadCursor())

    def _send(
        self, client: MLflowClient, points: Sequence[MetricPoint], cursor: ReadCursor
    ) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(legal_key(p.name), p.value, int(p.time * 1000), p.step) for p in points]
        client.log(self.run_id, "metrics", metrics)
        self._note(cursor)

    def _note(self, cursor: ReadCursor, owed: Sequence[MetricPoint] = ()) -> None:
        self._cursor, self._owed = cursor, owed
        ids = {"run_id": self.run_id, "experiment_id": self._experiment_id}
        self._files.write_json(layout.MLFLOW, {**ids, "cursor": asdict(cursor), "owed": owed})


def _flat(params: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in params.items():
        nested = isinstance(value, dict) and value
        flat.update(_flat(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def warn_here(text: str) -> None:
    logging.getLogger("raytrainer").warning(printable(redact(text)))


def sync(run: Files, tracking_uri: str | None = None) -> str:
    """Send what MLflow has missed of a stored run. Returns the id of its MLflow run."""
    storage = replace(run, root=run.root.rpartition("/")[0])
    destination = from_record(layout.read_run(run).get("mlflow") or {}, tracking_uri, storage)
    mirror = MLflowLogger(destination, run, warn_here)
    try:
        mirror.prepare()
        mirror.catch_up(running=False)
    except Exception as error:
        raise ConfigError(f"Cannot send {run} to MLflow: {error}") from None
    return mirror.run_id
