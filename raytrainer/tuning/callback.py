"""Hooks into Tune's loop to report each trial's outcome and to stop the sweep on request."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ray import tune

from raytrainer.config import TrainerConfig
from raytrainer.control.signals import SignalHandler, stop_reason_of
from raytrainer.errors import CheckpointError
from raytrainer.redaction import redact, redact_all
from raytrainer.run import Run, list_runs, write_stop_request
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import format_number, one_line, plural
from raytrainer.tuning.trial import folder_name
from raytrainer.ui.display import print_line

_POLL_SECONDS = 1.0


# Tune pickles its callbacks with the sweep, so they cannot hold the monitor themselves.
current_monitor: ContextVar[SweepMonitor] = ContextVar("sweep_monitor")


class SweepCallback(tune.Callback):
    """Forwards Tune's callbacks to the `SweepMonitor`, which prints progress and handles stops.

    Stored sweeps pickle this class by name, so moving it needs an entry in `migrate.py`.
    """

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        current_monitor.get().report_trial_end(trial)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        current_monitor.get().report_trial_failure(trial)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        current_monitor.get().poll_stop_request()


class SweepMonitor:
    """Prints a sweep's progress, and stops its trials and Tune's loop when a stop is requested."""

    def __init__(self, settings: TrainerConfig, files: Files, signals: SignalHandler) -> None:
        self.reason: str | None = None  # Why the sweep was asked to stop, if it was.
        self._settings, self._files, self._signals = settings, files, signals
        self._last_poll = 0.0

    def print_status(self, text: str) -> None:
        """Print one line without secrets, unless the trainer's `progress` setting turns that off.

        Nothing is printed if `progress` is "none", or is the user's own listener object.
        """
        if isinstance(self._settings.progress, str) and self._settings.progress != "none":
            print_line(one_line(redact(text)), sys.stdout)

    def report_trial_end(self, trial: Any) -> None:
        """Print a finished trial's config and its last value of the monitored metric."""
        monitor, result = self._settings.monitor, trial.last_result
        length = plural(result.get("training_iteration", 0), "validation")
        self.print_status(
            f"{_trial_label(trial)}: {monitor} {format_number(result.get(monitor))} after {length}"
        )

    def report_trial_failure(self, trial: Any) -> None:
        """Print a failed trial's config and the last line of its error to standard error."""
        lines = str(trial.get_error() or "").strip().splitlines() or ["no message"]
        print_line(one_line(redact(f"{_trial_label(trial)} failed: {lines[-1]}")), sys.stderr)

    def poll_stop_request(self) -> None:
        """Stop the running trials and then Tune's loop, if the sweep has been asked to stop.

        The request may come from a signal, the trainer's `interrupter` or `raytrainer stop`.
        """
        if not self._last_poll:
            self._signals.install()  # Tune has installed its own signal handler over ours.
        self.reason = self._signals.reason or stop_reason_of(self._settings.interrupter)
        if time.monotonic() - self._last_poll > _POLL_SECONDS:
            self._last_poll = time.monotonic()
            with contextlib.suppress(OSError, CheckpointError):  # The trials detect outages.
                request = replace(self._files, retry_seconds=0).read_json(layout.STOP)
                self.reason = self.reason or request.get("reason")
        if self.reason is None:
            return
        # Tune's loop is blocked here, so it never sees the trials end, and resumes them later.
        deadline = time.monotonic() + self._settings.recovery.stall_seconds
        while (running := list(self._running_trials())) and time.monotonic() < deadline:
            for run in running:
                write_stop_request(run, self.reason)
            time.sleep(0.2)
        if threading.current_thread() is not threading.main_thread():
            raise SweepStoppedError
        os.kill(os.getpid(), signal.SIGUSR1)  # Tune's own way to store its state and return.

    def _running_trials(self) -> Iterator[Run]:
        """Yield the runs of the trials that are still running."""
        return (run for run in list_runs(self._files) if run.status == "running")


class SweepStoppedError(Exception):
    """Ends Tune's loop when it runs outside the main thread, where a signal cannot stop it."""


def describe_config(config: Mapping[str, Any]) -> str:
    """Format a trial's config as `name=value` pairs, with secrets redacted."""
    shown = redact_all(dict(config)).items()
    return ", ".join(f"{k}={format_number(v) if isinstance(v, float) else v}" for k, v in shown)


def _trial_label(trial: Any) -> str:
    """Return a trial's folder name and config, for a message."""
    return f"{folder_name(trial.trial_id)} ({describe_config(trial.config)})"
