"""Runs inside Tune's loop: tells the user of each trial, and ends the sweep when asked to."""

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
from raytrainer.control.signals import SignalHandler, reason_of
from raytrainer.errors import CheckpointError
from raytrainer.redaction import redact, redact_all
from raytrainer.run import Run, ask_to_stop, runs_in
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import number, one_line, plural
from raytrainer.tuning.trial import folder_name
from raytrainer.ui.display import say

_POLL_SECONDS = 1.0


class SweepStoppedError(Exception):
    """Breaks out of Tune's loop where no signal can."""


class SweepMonitor:
    def __init__(self, settings: TrainerConfig, files: Files, signals: SignalHandler) -> None:
        self.reason: str | None = None
        self._settings, self._files, self._signals = settings, files, signals
        self._polled = 0.0

    def tell(self, text: str) -> None:
        if isinstance(self._settings.progress, str) and self._settings.progress != "none":
            say(one_line(redact(text)), sys.stdout)

    def trial_ended(self, trial: Any) -> None:
        monitor, result = self._settings.monitor, trial.last_result
        length = plural(result.get("training_iteration", 0), "validation")
        self.tell(f"{_label(trial)}: {monitor} {number(result.get(monitor))} after {length}")

    def trial_failed(self, trial: Any) -> None:
        lines = str(trial.get_error() or "").strip().splitlines() or ["no message"]
        say(one_line(redact(f"{_label(trial)} failed: {lines[-1]}")), sys.stderr)

    def between_steps(self) -> None:
        if not self._polled:
            self._signals.arm()  # Tune has put its own handler in.
        self.reason = self._signals.reason or reason_of(self._settings.interrupter)
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            with contextlib.suppress(OSError, CheckpointError):  # The trials have their deadline.
                request = replace(self._files, patience=0).read_json(layout.STOP)
                self.reason = self.reason or request.get("reason")
        if self.reason is None:
            return
        # Tune's loop waits here, so it never hears of these ends, and will resume the trials.
        deadline = time.monotonic() + self._settings.recovery.stall_seconds
        while (running := list(self._running())) and time.monotonic() < deadline:
            for run in running:
                ask_to_stop(run, self.reason)
            time.sleep(0.2)
        if threading.current_thread() is not threading.main_thread():
            raise SweepStoppedError
        os.kill(os.getpid(), signal.SIGUSR1)  # Tune's own way to store its state and return.

    def _running(self) -> Iterator[Run]:
        return (run for run in runs_in(self._files) if run.status == "running")


# Tune pickles its callbacks with the sweep, so they cannot hold the monitor themselves.
current_monitor: ContextVar[SweepMonitor] = ContextVar("sweep_monitor")


class SweepCallback(tune.Callback):
    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        current_monitor.get().trial_ended(trial)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        current_monitor.get().trial_failed(trial)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        current_monitor.get().between_steps()


def describe_config(config: Mapping[str, Any]) -> str:
    shown = redact_all(dict(config)).items()
    return ", ".join(f"{k}={number(v) if isinstance(v, float) else v}" for k, v in shown)


def _label(trial: Any) -> str:
    return f"{folder_name(trial.trial_id)} ({describe_config(trial.config)})"
