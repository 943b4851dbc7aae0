"""Sends the params, metrics and media in a run's files to MLflow, during the run or afterwards.

A cursor records how much of the run's metrics and media has been sent.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import MLflowDestination, stored_destination
from raytrainer.loggers.mlflow.errors import is_rejection, translating_rejections
from raytrainer.loggers.names import sanitize_key
from raytrainer.loggers.run_reader import (
    MetricPoint,
    ReadCursor,
    read_unsent_media,
    read_unsent_metrics,
)
from raytrainer.redaction import redact, redact_all
from raytrainer.run import Run, read_run_metadata, read_run_status
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import as_markdown_code, printable
from raytrainer.tracking.dispatch import SyncingLogger

_MLFLOW_STATUSES = {
    "running": "RUNNING",
    "completed": "FINISHED",
    "early_stopped": "FINISHED",
    "interrupted": "KILLED",
    "crashed": "KILLED",
    "failed": "FAILED",
}
_MEDIA_SECONDS = 5.0
_DESCRIPTION_KEYS = ("settings", "params", "versions", "git_commit")  # A resume may change these.


class MLflowLogger(SyncingLogger):
    """Keeps one MLflow run up to date with a run's files, resuming where it last stopped.

    If the MLflow run is deleted, everything is sent again to a new one.
    """

    name = "MLflow"

    def __init__(
        self, destination: MLflowDestination, files: Files, warn: Callable[[str], None]
    ) -> None:
        self.run_id = ""
        self._destination, self._files, self._warn = destination, files, warn
        self._client: MLflowClient | None = None
        self._cursor = ReadCursor()
        # Points behind the cursor that may not have arrived. They are stored as "owed".
        self._unconfirmed: Sequence[MetricPoint] = ()
        self._sent_status: str | None = None
        self._sent_metadata: dict[str, Any] = {}
        if destination.file:
            self.exit_seconds = 120.0  # A file has no outages, but its first use is slow.

    def prepare(self) -> None:
        with translating_rejections():
            self._client = self._client or MLflowClient(self._destination, self._warn)

    def catch_up(self, running: bool) -> None:
        assert self._client is not None
        with translating_rejections():
            try:
                self._catch_up(self._client, running)
            except Exception as error:
                was_rejected = self.run_id and is_rejection(error)
                if not was_rejected or self._client.get_active_run(self.run_id):
                    raise
                self.run_id = ""
                self._catch_up(self._client, running)

    def _catch_up(self, client: MLflowClient, running: bool) -> None:
        """Send MLflow the run's params and tags, new metrics, status and media, in that order.

        `running` says that `fit` is still in progress. The status is then sent as "running",
        whatever the run's files say, and the time spent on uploading media is limited.
        """
        run = Run(self._files)
        # The status is read before the points, so that an ended run never lacks any.
        status = "running" if running else run.status
        metadata = read_run_metadata(self._files)
        has_changed = any(
            metadata.get(key) != self._sent_metadata.get(key) for key in _DESCRIPTION_KEYS
        )
        if not self.run_id or has_changed:
            self._open_run(client, metadata)
        if self._unconfirmed:
            self._send(client, self._unconfirmed, self._cursor)
        for batch in read_unsent_metrics(self._files, self._cursor, self._destination.every_steps):
            # MLflow drops a repeated point only if its time and value are the same. So points
            # that a rollback may change are stored first, and resent exactly as they were.
            if not batch.final:
                self._save_cursor(batch.cursor, unconfirmed=batch.points)
            self._send(client, batch.points, batch.cursor)
        if status != self._sent_status:
            client.set_tags(self.run_id, {"raytrainer.status": status})
            if status == "running":
                client.api.update_run(self.run_id, "RUNNING")
            else:
                client.set_tags(
                    self.run_id, {"mlflow.note.content": as_markdown_code(run.summary()[:4500])}
                )
                ended = int(max(metadata["updated"], read_run_status(run).heard) * 1000)
                client.api.set_terminated(
                    self.run_id, _MLFLOW_STATUSES.get(status, "FAILED"), ended
                )
            self._sent_status = status
        self._send_media(client, _MEDIA_SECONDS if running else math.inf)

    def _send_media(self, client: MLflowClient, seconds: float) -> None:
        """Send new media for about `seconds`, so that metrics never wait long for uploads."""
        deadline = time.monotonic() + seconds
        for item, cursor in read_unsent_media(self._files, self._cursor):
            if item is not None:
                client.log_media(self.run_id, item)
            self._save_cursor(cursor)
            if time.monotonic() > deadline:
                return

    def _open_run(self, client: MLflowClient, metadata: dict[str, Any]) -> None:
        """Find or create the MLflow run, and log its params and tags.

        This also loads the stored position up to which metrics and media were sent to that run.
        """
        stored = self._files.read_json(layout.MLFLOW)
        known_run_id = stored.get("run_id")
        start_time, user = metadata["created"], metadata.get("user")
        run = client.find_or_create(
            metadata["id"], self._files.name, known_run_id, start_time, user
        )
        tags = {f"version.{name}": version for name, version in metadata["versions"].items()}
        tags |= {
            "mlflow.source.git.commit": metadata["git_commit"],
            "raytrainer.path": str(self._files),
        }
        # An earlier release may have stored a secret.
        client.log_params_and_tags(
            run, {**metadata["settings"], **_flatten(redact_all(metadata["params"]))}, tags
        )
        is_same_run = known_run_id == run.info.run_id
        # Unless this logger has opened it before, the known run may be another server's.
        if (
            known_run_id
            and not is_same_run
            and (self._sent_metadata or client.get_run(known_run_id))
        ):
            self._warn(f"MLflow's run {known_run_id} was deleted, so all is sent to a new one")
        self._sent_metadata = metadata
        self._experiment_id, self.run_id = run.info.experiment_id, run.info.run_id
        if is_same_run:
            self._save_cursor(
                ReadCursor(**stored["cursor"]),
                [MetricPoint(*point) for point in stored.get("owed", ())],
            )
        else:
            self._sent_status = None
            self._save_cursor(ReadCursor())

    def _send(
        self, client: MLflowClient, points: Sequence[MetricPoint], cursor: ReadCursor
    ) -> None:
        """Send metric points to MLflow, then save `cursor` as the position to resume from."""
        from mlflow.entities import Metric

        metrics = [
            Metric(sanitize_key(p.name), p.value, int(p.time * 1000), p.step) for p in points
        ]
        client.log(self.run_id, "metrics", metrics)
        self._save_cursor(cursor)

    def _save_cursor(self, cursor: ReadCursor, unconfirmed: Sequence[MetricPoint] = ()) -> None:
        """Store in the run's folder how much has been sent to MLflow, so that sending can resume.

        The file has the MLflow run and experiment ids, the position `cursor`, and the `unconfirmed`
        metric points, which may not have arrived and are to be sent again.
        """
        self._cursor, self._unconfirmed = cursor, unconfirmed
        ids = {"run_id": self.run_id, "experiment_id": self._experiment_id}
        self._files.write_json(
            layout.MLFLOW, {**ids, "cursor": asdict(cursor), "owed": unconfirmed}
        )


def _flatten(params: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one, joining the keys with dots."""
    flat = {}
    for key, value in params.items():
        nested = isinstance(value, dict) and value
        flat.update(_flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def log_warning(text: str) -> None:
    """Log a warning through Python's `logging`, with secrets removed.

    This is for code that has no `Recorder` to write warnings to the run's own log.
    """
    logging.getLogger("raytrainer").warning(printable(redact(text)))


def sync_run(run: Files, tracking_uri: str | None = None) -> str:
    """Send MLflow the data of a stored run that it has not received, and return the MLflow run id.

    Raises `ConfigError` if sending fails.
    """
    storage = replace(run, root=run.root.rpartition("/")[0])
    destination = stored_destination(
        layout.read_run(run).get("mlflow") or {}, tracking_uri, storage
    )
    logger = MLflowLogger(destination, run, log_warning)
    try:
        logger.prepare()
        logger.catch_up(running=False)
    except Exception as error:
        raise ConfigError(f"Cannot send {run} to MLflow: {error}") from None
    return logger.run_id
