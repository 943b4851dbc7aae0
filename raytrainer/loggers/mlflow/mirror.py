"""Copies a run's files to MLflow."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.client import Client, legal_key
from raytrainer.loggers.mlflow.settings import SQLITE, MLflow, resolved
from raytrainer.loggers.points import Cursor, Point, unsent
from raytrainer.record.couriers import Mirror
from raytrainer.redaction import redact
from raytrainer.run import Run, read_about
from raytrainer.storage import layout
from raytrainer.storage.files import Files

STATUS = {
    "running": "RUNNING",
    "completed": "FINISHED",
    "early_stopped": "FINISHED",
    "interrupted": "KILLED",
    "crashed": "KILLED",
    "failed": "FAILED",
}
_DESCRIBING = ("settings", "params", "versions", "git_commit")  # A resume may change these.


class MLflowMirror(Mirror):
    name = "MLflow"

    def __init__(self, settings: MLflow, files: Files) -> None:
        self.run_id = ""
        self._settings, self._files = settings, files
        self._client: Client | None = None
        self._cursor = Cursor()
        self._owed: Sequence[Point] = ()  # Behind the cursor, but they may not have arrived.
        self._status: str | None = None
        self._about: dict[str, Any] = {}
        if (settings.tracking_uri or "").startswith(SQLITE):
            self.exit_seconds = 120.0  # A file has no outages, but its first use is slow.

    def prepare(self) -> None:
        self._client = self._client or Client(self._settings)

    def catch_up(self, running: bool) -> None:
        assert self._client is not None
        api, run = self._client.api, Run(self._files)
        # Read before the points are, so that a run is never shown as ended with some missing.
        status = "running" if running else run.status
        about = read_about(self._files)
        if not self.run_id or any(about.get(key) != self._about.get(key) for key in _DESCRIBING):
            self._open(self._client, about)
        if self._owed:
            self._send(self._client, self._owed, self._cursor)
        for lot in unsent(self._files, self._cursor, self._settings.every_steps):
            if not lot.final:  # MLflow drops a repeat only if its time and value are the same.
                self._note(lot.cursor, owed=lot.points)
            self._send(self._client, lot.points, lot.cursor)
        if status != self._status:
            api.set_tag(self.run_id, "raytrainer.status", status)
            if status == "running":
                api.update_run(self.run_id, "RUNNING")
            else:
                api.set_tag(self.run_id, "mlflow.note.content", _as_code(run.summary()[:4500]))
                api.set_terminated(self.run_id, STATUS.get(status, "FAILED"))
            self._status = status

    def _open(self, client: Client, about: dict[str, Any]) -> None:
        noted = self._files.read_json(layout.MLFLOW)
        run = client.find_or_create(about["id"], self._files.name, noted.get("run_id"))
        tags = {f"version.{name}": version for name, version in about["versions"].items()}
        tags |= {
            "mlflow.source.git.commit": about["git_commit"],
            "raytrainer.path": str(self._files),
        }
        client.describe(run, {**about["settings"], **_flat(about["params"])}, tags)
        same, self._about = noted.get("run_id") == run.info.run_id, about
        self._experiment_id, self.run_id = run.info.experiment_id, run.info.run_id
        if same:
            self._note(Cursor(**noted["cursor"]), [Point(*each) for each in noted.get("owed", ())])
        else:
            self._note(Cursor())

    def _send(self, client: Client, points: Sequence[Point], cursor: Cursor) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(legal_key(p.name), p.value, int(p.time * 1000), p.step) for p in points]
        if metrics:
            client.api.log_batch(self.run_id, metrics=metrics, synchronous=True)
        self._note(cursor)

    def _note(self, cursor: Cursor, owed: Sequence[Point] = ()) -> None:
        self._cursor, self._owed = cursor, owed
        ids = {"run_id": self.run_id, "experiment_id": self._experiment_id}
        self._files.write_json(layout.MLFLOW, {**ids, "cursor": asdict(cursor), "owed": owed})


def _flat(params: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in params.items():
        nested = isinstance(value, dict) and value
        flat.update(_flat(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def _as_code(text: str) -> str:
    """MLflow shows a description as Markdown. Indented, the user's text stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def sync(run: Files, tracking_uri: str | None = None) -> str:
    """Send what MLflow has missed of a stored run. Returns the id of its MLflow run."""
    recorded = layout.read_run(run).get("mlflow") or {}
    # The recorded URI has no password in it, so one from the environment comes first.
    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or recorded.get("tracking_uri")
    known = {key: recorded[key] for key in ("experiment", "every_steps", "tags") if key in recorded}
    storage = replace(run, root=run.root.rpartition("/")[0])
    mirror = MLflowMirror(resolved(MLflow(uri, **known), storage), run)
    try:
        mirror.prepare()
        mirror.catch_up(running=False)
    except Exception as error:
        raise ConfigError(redact(f"Cannot send {run} to MLflow: {error}")) from None
    return mirror.run_id
