"""Completes the loggers' copies of the trials that died before they could do so themselves."""

from __future__ import annotations

from collections.abc import Sequence

from raytrainer.loggers.factory import Logger, make_logger_factory
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.logger import log_warning
from raytrainer.run import folder_of, list_runs
from raytrainer.storage.files import Files
from raytrainer.tracking.dispatch import SyncingLoggerThread
from raytrainer.tracking.events import Listener


def sync_crashed_trials(sweep: Files, loggers: Sequence[Logger]) -> None:
    """Send each logger the rest of the sweep's crashed trials, until it fails for one of them.

    MLflow is left to the sweep's parent run, which also nests the trials.
    """
    for logger in loggers:
        factory = make_logger_factory(logger)
        if isinstance(logger, MLflow) or isinstance(factory, Listener):
            continue
        for trial in (run for run in list_runs(sweep) if run.status == "crashed"):
            thread = SyncingLoggerThread(
                factory(folder_of(trial), log_warning), lambda: True, log_warning
            )
            thread.close()
            if not thread.join(short_wait=False):
                break
