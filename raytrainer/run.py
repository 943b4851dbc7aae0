"""Reads a stored run. This module imports neither torch nor Ray."""

from __future__ import annotations

import os
from typing import Any

import pyarrow as pa

from raytrainer.checkpoint.store import CheckpointStore, StoredCheckpoint
from raytrainer.control.early_stopping import MODES, Monitor, Row, choose_mode, unknown_metric_error
from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.storage.lock import is_run_locked
from raytrainer.text import plural
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.step_tables import read_steps
from raytrainer.tracking.summary import format_summary, metric_names
from raytrainer.tracking.tables import read_history
from raytrainer.utils import validation


def open_run(path: str | os.PathLike[str], *, filesystem: Any = None) -> Run:
    """Open a stored run for reading. The run may still be training.

    Args:
        path: The run's folder or URI, such as `"runs/baseline"`.
        filesystem: A `pyarrow.fs` or fsspec filesystem. By default it is inferred from `path`.

    Returns:
        A view of the run's status, metrics and checkpoints.

    Raises:
        CheckpointError: If the path cannot be read or does not hold a run.
    """
    validation.check_instance("path", path, (str, os.PathLike), "a run's folder or URI")
    run = Run(Files.at(path, filesystem))
    read_run_metadata(run._files)  # This raises at once if the folder is not a run.
    return run


def list_runs(storage: Files) -> list[Run]:
    """Return the runs in the direct subfolders of `storage`."""
    with wrap_storage_errors(storage, "list"):
        folders = (storage / name for name in storage.list_folders())
        return [Run(files) for files in folders if files.exists(layout.RUN)]


class Run:
    """Gives read access to a stored run's status, metrics and checkpoints.

    Get one from `open_run`. Nothing is cached: each access reads the storage again, so the values
    follow a run that is still training.
    """

    def __init__(self, files: Files) -> None:
        self._files = files

    def __repr__(self) -> str:
        return f"Run({str(self._files)!r})"

    @property
    def name(self) -> str:
        """The run's name, which is the name of its folder."""
        return self._files.name

    @property
    def path(self) -> str:
        """The path or URI of the run's folder."""
        return self._files.uri

    @property
    def status(self) -> str:
        """The run's current status.

        It is `"running"`, `"completed"`, `"early_stopped"`, `"interrupted"`, `"failed"`, or
        `"crashed"` if the driver died.
        """
        if read_run_metadata(self._files)["status"] == "running" and is_run_locked(self._files):
            return "running"
        # Read again: a driver that has just released the lock wrote its final status first.
        status = str(read_run_metadata(self._files)["status"])
        return "crashed" if status == "running" else status

    @property
    def reason(self) -> str:
        """The reason why the run ended, or an empty string."""
        return str(read_run_metadata(self._files).get("reason", ""))

    @property
    def params(self) -> dict[str, Any]:
        """The user's own settings, as given in `Trainer(params=...)`, without secrets."""
        return dict(read_run_metadata(self._files).get("params", {}))

    @property
    def mlflow_run_id(self) -> str | None:
        """The id of the run in MLflow, or None if it was not logged there."""
        run_id: str | None = self._files.read_json(layout.MLFLOW).get("run_id")
        return run_id

    @property
    def history(self) -> list[Row]:
        """The run's metrics, as one dict for each validation or epoch end, oldest first."""
        with wrap_storage_errors(self._files, "read"):
            rows = read_history(self._files)
        return [{key: value for key, value in row.items() if key != "time"} for row in rows]

    def steps(self) -> pa.Table:
        """Return a table with one row for each step and one column for each logged number."""
        with wrap_storage_errors(self._files, "read"):
            return read_steps(self._files)

    @property
    def checkpoints(self) -> list[StoredCheckpoint]:
        """The run's complete checkpoints, oldest first."""
        return CheckpointStore(self._files).latest_per_step()

    @property
    def best_checkpoint(self) -> StoredCheckpoint | None:
        """The stored checkpoint with the best value of the run's monitored metric.

        It is None if no checkpoint has a value of that metric.
        """
        metadata = read_run_metadata(self._files)
        settings = metadata.get("settings", {})
        metric = settings.get("monitor", "valid/loss")
        mode = settings.get("mode") or choose_mode(metric, metadata.get("higher_is_better", {}))
        return CheckpointStore(self._files).best(Monitor(metric, mode), self.history)

    def checkpoint(self, epoch: int | None = None, *, step: int | None = None) -> StoredCheckpoint:
        """Return the checkpoint of a step, or the last checkpoint of an epoch or of the run.

        Args:
            epoch: Consider only the checkpoints of this epoch.
            step: Consider only the checkpoint of this step.

        Raises:
            CheckpointError: If no kept checkpoint matches.
        """
        validation.check_integer("step", step, 0, optional=True)
        checkpoints = self.checkpoints
        if match := [c for c in checkpoints if epoch in (None, c.epoch) and step in (None, c.step)]:
            return match[-1]
        unit, wanted = ("epoch", epoch) if step is None else ("step", step)
        within = f" in epoch {epoch}" if None not in (step, epoch) else ""
        available = sorted({getattr(checkpoint, unit) for checkpoint in checkpoints})
        detail = f" of {unit} {wanted}{within}. It kept {unit}s {available}" if available else ""
        raise CheckpointError(f"The run {self._files} has no checkpoint{detail}")

    def find_epoch(self, metric: str, mode: str | None = None) -> int | None:
        """Return the epoch in which a metric was best, or None if it has no usable value.

        Args:
            metric: The metric's name, such as `"valid/loss"`.
            mode: `"min"` or `"max"`. By default it is inferred from the metric.

        Raises:
            ConfigError: If the run has no such metric, or the mode cannot be inferred.
        """
        validation.check_choice("mode", mode, MODES)
        history = self.history
        if metric not in metric_names(history):
            raise unknown_metric_error("find_epoch", metric, metric_names(history))
        mode = mode or choose_mode(
            metric, read_run_metadata(self._files).get("higher_is_better", {})
        )
        best = Monitor(metric, mode).best(history)
        return int(history[best[0]]["epoch"]) if best else None

    def summary(self) -> str:
        """Return a text that describes the model and each metric's lowest and highest value."""
        return format_run_summary(self, read_run_status(self))


def format_run_summary(run: Run, live: RunStatus) -> str:
    """Describe a run's status and model, and each metric's lowest and highest value, as text.

    This is `Run.summary` for a caller that has already read `live`, the run's `RunStatus`.
    """
    reason = f" ({live.reason})" if live.reason else ""
    headline = f"{run.name}: {live.status}{reason} after {plural(live.step, 'step')}"
    return format_summary(headline, live, run.history)


def folder_of(run: Run) -> Files:
    """Return the folder that holds a run's files."""
    return run._files


def read_run_metadata(files: Files) -> dict[str, Any]:
    """Return the contents of `run.json`, or raise `CheckpointError` if the folder is no run."""
    with wrap_storage_errors(files, "read"):
        metadata = layout.read_run(files)
    if "status" not in metadata:
        raise CheckpointError(f"{files} is not a run: it has no {layout.RUN}")
    return metadata


def read_run_status(run: Run) -> RunStatus:
    """Read a run's last stored progress, with its current status and the reason if it has ended."""
    live = RunStatus.from_json(run._files.read_json(layout.LIVE))
    live.name, live.status, live.reason = run.name, run.status, run.reason
    return live


def write_stop_request(run: Run, reason: str) -> None:
    """Write the file that asks the run's driver to save and stop. This does not wait."""
    with wrap_storage_errors(run._files, "write to"):
        run._files.write_json(layout.STOP, {"reason": reason})
