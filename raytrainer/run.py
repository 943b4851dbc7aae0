"""Reads a run from storage. This needs neither torch nor Ray."""

from __future__ import annotations

import os
from typing import Any

import pyarrow as pa

from raytrainer.checkpoint.store import CheckpointStore, StoredCheckpoint
from raytrainer.control.early_stopping import MODES, Monitor, Row, choose_mode, unknown_metric
from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming
from raytrainer.storage.lock import is_claimed
from raytrainer.text import plural
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.step_tables import read_steps
from raytrainer.tracking.summary import metric_names, summarise
from raytrainer.tracking.tables import read_history
from raytrainer.utils import validation


def open_run(path: str | os.PathLike[str], *, filesystem: Any = None) -> Run:
    """Open a run's folder or URI. The run may still be training."""
    validation.instance("path", path, (str, os.PathLike), "a run's folder or URI")
    run = Run(Files.at(path, filesystem))
    read_about(run._files)  # What is not a run is refused at once.
    return run


def runs_in(storage: Files) -> list[Run]:
    with naming(storage, "list"):
        folders = (storage / name for name in storage.folders())
        return [Run(files) for files in folders if files.exists(layout.RUN)]


class Run:
    """A stored run. Every attribute reads the storage anew."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def __repr__(self) -> str:
        return f"Run({str(self._files)!r})"

    @property
    def name(self) -> str:
        return self._files.name

    @property
    def path(self) -> str:
        return self._files.uri

    @property
    def status(self) -> str:
        """A `Result`'s status, `"running"`, `"failed"`, or `"crashed"` if its driver died."""
        if read_about(self._files)["status"] == "running" and is_claimed(self._files):
            return "running"
        # Read again: a driver that has just let go wrote its last status first.
        status = str(read_about(self._files)["status"])
        return "crashed" if status == "running" else status

    @property
    def reason(self) -> str:
        return str(read_about(self._files).get("reason", ""))

    @property
    def params(self) -> dict[str, Any]:
        return dict(read_about(self._files).get("params", {}))

    @property
    def mlflow_run_id(self) -> str | None:
        run_id: str | None = self._files.read_json(layout.MLFLOW).get("run_id")
        return run_id

    @property
    def history(self) -> list[Row]:
        with naming(self._files, "read"):
            rows = read_history(self._files)
        return [{key: value for key, value in row.items() if key != "time"} for row in rows]

    def steps(self) -> pa.Table:
        """One row for each step, with a column for each number that was logged in training."""
        with naming(self._files, "read"):
            return read_steps(self._files)

    @property
    def checkpoints(self) -> list[StoredCheckpoint]:
        """Oldest first."""
        return CheckpointStore(self._files).whole()

    @property
    def best_checkpoint(self) -> StoredCheckpoint | None:
        """The kept checkpoint that is best by the run's `monitor`, or None if none has it."""
        about = read_about(self._files)
        settings = about.get("settings", {})
        metric = settings.get("monitor", "valid/loss")
        mode = settings.get("mode") or choose_mode(metric, about.get("higher_is_better", {}))
        return CheckpointStore(self._files).best(Monitor(metric, mode), self.history)

    def checkpoint(self, epoch: int | None = None, *, step: int | None = None) -> StoredCheckpoint:
        """The checkpoint of a step, or the last one of an epoch or of the run."""
        validation.whole("step", step, 0, optional=True)
        checkpoints = self.checkpoints
        if found := [c for c in checkpoints if epoch in (None, c.epoch) and step in (None, c.step)]:
            return found[-1]
        unit, wanted = ("epoch", epoch) if step is None else ("step", step)
        within = f" in epoch {epoch}" if None not in (step, epoch) else ""
        kept = sorted({getattr(checkpoint, unit) for checkpoint in checkpoints})
        detail = f" of {unit} {wanted}{within}. It kept {unit}s {kept}" if kept else ""
        raise CheckpointError(f"The run {self._files} has no checkpoint{detail}")

    def find_epoch(self, metric: str, mode: str | None = None) -> int | None:
        """The epoch in which `metric` was lowest (`"min"`) or highest (`"max"`)."""
        validation.choice("mode", mode, MODES)
        history = self.history
        if metric not in metric_names(history):
            raise unknown_metric("find_epoch", metric, metric_names(history))
        mode = mode or choose_mode(metric, read_about(self._files).get("higher_is_better", {}))
        best = Monitor(metric, mode).best(history)
        return int(history[best[0]]["epoch"]) if best else None

    def summary(self) -> str:
        """The model, and each metric's lowest and highest value with when they came."""
        return summary_of(self, read_live(self))


def summary_of(run: Run, live: RunStatus) -> str:
    reason = f" ({live.reason})" if live.reason else ""
    headline = f"{run.name}: {live.status}{reason} after {plural(live.step, 'step')}"
    return summarise(headline, live, run.history)


def folder_of(run: Run) -> Files:
    return run._files


def read_about(files: Files) -> dict[str, Any]:
    """`run.json`. What is not a run is refused."""
    with naming(files, "read"):
        about = layout.read_run(files)
    if "status" not in about:
        raise CheckpointError(f"{files} is not a run: it has no {layout.RUN}")
    return about


def read_live(run: Run) -> RunStatus:
    live = RunStatus.from_json(run._files.read_json(layout.LIVE))
    live.name, live.status, live.reason = run.name, run.status, run.reason
    return live


def ask_to_stop(run: Run, reason: str) -> None:
    with naming(run._files, "write to"):
        run._files.write_json(layout.STOP, {"reason": reason})
