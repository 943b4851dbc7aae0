"""Drives one `fit`, `evaluate` or `predict` call from the driver, on any back end."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from raytrainer.control.coordinator import StopRequest, TraceRequest
from raytrainer.control.signals import (
    Interrupter,
    SignalHandler,
    interrupter_scope,
    stop_error_of,
    stop_reason_of,
)
from raytrainer.errors import CheckpointError, TrainingError
from raytrainer.identity.learner import may_be_code_failure
from raytrainer.redaction import redact
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.run_dir import RunDirectory
from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.log_capture import copying_logs
from raytrainer.tracking.recorder import RecorderConfig
from raytrainer.train.error_sync import traceback_of
from raytrainer.ui.display import Display
from raytrainer.utils import validation

_UNSENT_LOGS = 10_000


class Backend(Protocol):
    """Runs a job's workers: in this process, on Ray, or under torchrun or Ray Train."""

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        """Run the job to its end, and return its result."""

    def close(self, last: Sequence[ev.Event], short_wait: bool) -> Sequence[ev.Event]:
        """Shut the back end down, and return the metric and log events not yet displayed.

        `last` holds the driver's final events, which are logged first. With `short_wait`, as after
        a second Ctrl-C, the loggers get only a moment to finish.
        """


class DriverSession:
    """Holds the driver's side of one `fit`, `evaluate` or `predict`, whatever the back end.

    It feeds the progress display, updates the run's status in its folder, and tells the back end
    when the run should stop.
    """

    def __init__(
        self,
        recording: RecorderConfig,
        folder: RunDirectory | None,
        display: Display,
        interrupter: Interrupter,
        signals: SignalHandler,
        max_seconds: float | None,
    ) -> None:
        self.recording, self.folder, self.signals = recording, folder, signals
        self.started = False
        self.step = 0
        self.decided_step: int | None = None  # See `DriverCommand.decided_step`.
        self.on_pause: Callable[[ev.TrialPaused], None] | None = None
        self._display, self._interrupter, self._max_seconds = display, interrupter, max_seconds
        self._deadline = math.inf
        self._lost_reason = ""
        self._first_step: int | None = None  # The step at which this trainer call began.
        self._posted: deque[ev.Event] = deque(maxlen=_UNSENT_LOGS)
        self._has_handlers = logging.getLogger("raytrainer").hasHandlers()

    def run(self, backend: Backend, job: Job) -> JobFinished:
        """Run the job on `backend`, record how it ended, and return its result."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._display.close)
            stack.enter_context(interrupter_scope(self._interrupter))
            try:
                self._display.open()
                for text in self.folder.warnings if self.folder else ():
                    self.warn(text)
                with copying_logs(self._copy_log):
                    finished = backend.run(job, self)
                self.check_lock()
                if finished.change_count is not None:
                    self._start()  # A short run's events may have been lost with the metrics actor.
                if (error := stop_error_of(self._interrupter)) is not None:
                    message = f"The run was failed with {stop_reason_of(self._interrupter)}"
                    raise TrainingError(message, None, finished.steps) from error
            except KeyboardInterrupt:
                self._end(
                    backend, StopRequest("interrupted", "killed without saving"), short_wait=True
                )
                raise
            except BaseException as error:
                self._post_traceback(error)
                with contextlib.suppress(CheckpointError):  # The first error says more.
                    stop = StopRequest("failed", f"{type(error).__name__}: {error}")
                    in_code = (
                        may_be_code_failure(error) and stop_error_of(self._interrupter) is None
                    )
                    self._end(backend, stop, failed_in_code=in_code)
                # A lost lock is the cause of whatever else has failed, so it is raised instead.
                self.check_lock()
                if isinstance(error, TrainingError) and (suspect := self._display.live.suspect):
                    error.args = (f"{error}\n{suspect}",)
                raise
            counts = {"steps": finished.steps, "epochs": finished.epochs} if finished.steps else {}
            trained_nothing = (
                self._first_step == finished.steps and finished.stop.status != "interrupted"
            )
            if self.folder is not None and finished.steps and not trained_nothing:
                self.folder.record_settings()
            self._end(backend, finished.stop, short_wait=False, **counts)
        warnings = dict(self._display.live.warnings)
        if trained_nothing and self.folder is not None:
            warnings["idle"] = _nothing_trained_message(self.folder.files.name, finished)
            logging.getLogger("raytrainer").warning(warnings["idle"])
        return replace(finished, warnings=warnings)

    def stop_request(self) -> StopRequest | None:
        """Return a `StopRequest` that says why the run should stop, or None if it should go on.

        The causes are a signal, the trainer's `Interrupter`, a stop file in the run's folder, the
        loss of the lock on that folder, and `max_seconds`.
        """
        reason = self.signals.reason or stop_reason_of(self._interrupter)
        if reason is None and self.folder is not None:
            reason = self.folder.stop_reason or self._lost_reason or None
        if reason is None and time.monotonic() >= self._deadline:
            reason = f"max_seconds={self._max_seconds:g}"
        return None if reason is None else StopRequest("interrupted", reason)

    @property
    def trace(self) -> TraceRequest | None:
        """The pending request for a profiler trace, if there is one."""
        return self.folder.trace if self.folder else None

    @property
    def has_lost_lock(self) -> bool:
        """Whether the run's folder is deleted or locked by another driver, so writes must stop."""
        self._lost_reason = self._lost_reason or (self.folder.lost_reason if self.folder else "")
        return bool(self._lost_reason)

    @property
    def tick_seconds(self) -> float:
        """The interval at which the driver polls for worker results and for events to display."""
        return 0.2 if self.decided_step is None else 0.02

    @property
    def event_delay_seconds(self) -> float:
        """The longest time that workers may buffer events, such as step metrics, before sending.

        Events are batched because, on a machine with no idle core, each message delays all workers.
        """
        if (
            self.decided_step is not None
        ):  # In a sweep, workers wait until the driver has the events.
            return 0.03
        return 0.25 if self._display.follows_steps else 1.0

    def check_lock(self) -> None:
        """Raise `CheckpointError` if this driver has lost the run's lock."""
        if self.has_lost_lock:
            raise CheckpointError(self._lost_reason) from None

    def log(self, text: str, level: str = "NOTE", topic: str | None = None) -> None:
        """Show a message to the user now, and queue it for the run's log."""
        event = ev.LogLine(rank=None, level=level, text=redact(text), time=time.time(), topic=topic)
        self.show([event])
        self._posted.append(replace(event, shown=True))

    def warn(self, text: str) -> None:
        """Show and log a warning, and keep it for `Result.warnings` and the run's summary."""
        self.log(text, "WARNING", topic=redact(text))

    def post(self, event: ev.Event) -> None:
        """Queue a driver event for the `Recorder`, which writes the run's log and metrics."""
        self._posted.append(event)

    def take_posted(self) -> list[ev.Event]:
        """Remove and return the driver events that are waiting to be written to the run's log."""
        return [self._posted.popleft() for _ in range(len(self._posted))]

    def show(self, events: Sequence[ev.Event]) -> None:
        """Update the driver's view of the run from `events`, and pass them to the progress display.

        Depending on its type, an event advances the step count, marks the run as started, stores
        the run's settings in `run.json`, or calls `on_pause` because a sweep's trial waits for
        Tune.
        """
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.step, self._first_step = max(self.step, event.step), event.step
                self._start()
            elif isinstance(event, ev.StepsDone):
                self.step = max(self.step, event.steps[-1].step)
                if self.folder is not None:
                    self.folder.record_settings()
            elif isinstance(event, ev.SettingsResolved) and self.folder is not None:
                self.folder.add_settings(event.settings)
            elif isinstance(event, ev.TrialPaused) and self.on_pause is not None:
                self.on_pause(event)
        if events:
            self._display.handle(events)

    def _start(self) -> None:
        """Mark the run as started and start the `max_seconds` clock, the first time only."""
        if not self.started:
            self.started = True
            self._deadline = time.monotonic() + (self._max_seconds or math.inf)
            if self.folder is not None:
                self.folder.start()

    def _copy_log(self, level: str, text: str) -> None:
        """Queue a message from Python's `logging` in the driver, to be written to the run's log."""
        text = text[: validation.TEXT_LENGTH]
        self.post(
            ev.LogLine(
                rank=None, level=level, text=text, time=time.time(), shown=self._has_handlers
            )
        )

    def _post_traceback(self, error: BaseException) -> None:
        """Queue the traceback of `error` for the run's log."""
        text, rank = traceback_of(error)[-validation.TEXT_LENGTH :], getattr(error, "rank", None)
        self.post(ev.LogLine(rank=rank, level="TRACEBACK", text=text, time=time.time(), shown=True))

    def _end(
        self, backend: Backend, stop: StopRequest, short_wait: bool = False, **extra_fields: int
    ) -> None:
        """Store the run's final status, close the back end, and display the remaining log events.

        `stop` gives the status and its reason. With `short_wait`, as after a second Ctrl-C, the
        loggers get only a moment to finish.
        """
        try:
            if self.folder is not None:
                self.folder.end(stop.status, stop.reason, **extra_fields)
        finally:
            ended = ev.RunEnded(status=stop.status, reason=stop.reason)
            unseen = backend.close([*self.take_posted(), ended], short_wait)
            self._display.handle(unseen if ended in unseen else [*unseen, ended])


def _nothing_trained_message(name: str, finished: JobFinished) -> str:
    """Return the warning for a fit that found its run already finished."""
    return one_line(
        f"Nothing was trained: the run {name!r} stood at step {finished.steps:,} and was over "
        f"({finished.stop.reason}). Its weights, metrics and params are the earlier ones. "
        'To train, raise the limit, use another name, or pass if_exists="restart".'
    )
