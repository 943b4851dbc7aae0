"""Receives all workers' events, and passes them to the run's files, the loggers and the driver.

On Ray, `MetricsActor` wraps the `Recorder`.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from raytrainer.errors import CheckpointError
from raytrainer.redaction import redact, redact_all
from raytrainer.storage.files import Files
from raytrainer.storage.layout import rewrite_interval
from raytrainer.tracking import events as ev
from raytrainer.tracking.dispatch import (
    ListenerThread,
    LoggerFactory,
    LoggerThread,
    SyncingLoggerThread,
)
from raytrainer.tracking.run_writer import RunWriter

_MAX_UNWRITTEN_STEPS = 500_000
_MAX_UNSEEN_EVENTS = 50_000
_REMOTE_FLUSH_SECONDS = (2.0, 30.0)  # Between writes, early in a run and late in it.
_URGENT_BACKLOG_STEPS = 8_000  # Well below the number that the workers can resend.
# These events are accepted even if they were sent before the last change of workers.
_PER_RANK_EVENTS = ev.LogLine | ev.TextLogged | ev.MediaLogged


@dataclass(frozen=True)
class RecorderConfig:
    """Configures where one `fit`, `evaluate` or `predict` sends its events: a folder and loggers.

    `files` is the run's folder. If it is None, the events are not stored, and are only passed on to
    the driver.
    """

    call: str  # The id of this invocation of fit, evaluate or predict.
    files: Files | None = None
    loggers: Sequence[LoggerFactory | ev.Listener] = ()
    log_file: bool = True  # Whether to write `experiment.log`.
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)  # For the loggers.
    description: ev.RunDescribed | None = None  # It lacks the settings that only workers know.
    driver_wants_media: bool = False
    slow_modules: Sequence[str] = ()  # The loggers need these, so importing them early saves time.


@dataclass(frozen=True)
class EventBatch:
    """One message of events from a worker to the `Recorder`, which writes the run's files."""

    call: str
    generation: int
    events: Sequence[ev.Event]
    token: str | None = None  # Identifies the recorder that the sender expects.
    flush: bool = False  # Store the metrics so far, or raise `CheckpointError`.

    def redacted(self) -> EventBatch:
        """Return a copy with secrets, such as API keys, removed from the events' text.

        The sending worker does this, because the receiving process may not know the worker's
        secrets.
        """
        return replace(self, events=list(map(_redacted, self.events)))


class Recorder:
    """Distributes the workers' events to the run's files, the loggers and the driver.

    A recorder serves one `fit`, `evaluate` or `predict`. It writes nothing before `activate` or a
    `RunStarted` event, so a resume that is refused leaves the run's files untouched. Only the first
    `RunStarted` is passed on. The argument `started` says that the driver has seen a `RunStarted`
    already, so that none is passed on.
    """

    def __init__(self, config: RecorderConfig, started: bool = False) -> None:
        self.call = config.call
        self._token = uuid.uuid4().hex
        self._active = False
        self._started = started
        self._description, self._driver_wants_media = config.description, config.driver_wants_media
        self._generation = 0
        self._flush_is_failing = False
        self._lock = threading.RLock()
        self._unseen: deque[ev.Event] = deque(maxlen=_MAX_UNSEEN_EVENTS)
        self._closed = threading.Event()
        self._writer = RunWriter(config.files, config.log_file) if config.files else None
        self._logger_threads: list[LoggerThread] = []
        if files := config.files:
            self._logger_threads = [
                ListenerThread(logger, self._warn)
                if isinstance(logger, ev.Listener)
                else SyncingLoggerThread(
                    logger(files, self._warn), lambda: self._active, self._warn
                )
                for logger in config.loggers
            ]
            threading.Thread(
                target=self._flush_periodically, args=(files.is_local,), daemon=True
            ).start()

    def activate(self) -> None:
        """Allow writing to the run's files, and sending their data to trackers such as MLflow."""
        self._active = True

    def receive(self, batch: EventBatch) -> str | None:
        """Accept a message of events from a worker, and return this recorder's id as the reply.

        The events are recorded only if `batch.token` equals that id. A worker that gets back an id
        it did not expect sends its events and recent steps again, since the previous recorder may
        have died before writing them. A reply of `None` means "try later".
        """
        if batch.call != self.call or (
            self._writer and self._writer.backlog > _MAX_UNWRITTEN_STEPS
        ):
            return None
        if batch.token == self._token:
            with self._lock:
                self._generation = max(self._generation, batch.generation)
                is_current = batch.generation == self._generation
                self.add([e for e in batch.events if is_current or isinstance(e, _PER_RANK_EVENTS)])
            urgent_types = ev.RunStarted | ev.HistoryChanged
            # Media is written at once, since no worker can resend it.
            has_media = self._writer and self._writer.media_store.has_unwritten
            if batch.flush and self._writer and self._active:
                self._writer.flush(only_metrics=True)  # No checkpoint depends on the rest.
            elif has_media or any(isinstance(event, urgent_types) for event in batch.events):
                self.flush()
        return self._token

    def add(self, events: Sequence[ev.Event]) -> None:
        """Remove secrets from events, and queue them for the run's files, loggers and driver."""
        forwarded: list[ev.Event] = []
        with self._lock:
            for event in map(_redacted, events):
                if isinstance(event, ev.RunStarted):
                    if self._started:
                        continue
                    self._started = self._active = True
                if self._store(event):
                    forwarded.append(event)
                if isinstance(event, ev.SettingsResolved) and self._description:
                    settings = self._description.settings | redact_all(event.settings)
                    forwarded.append(replace(self._description, settings=settings))
                    self._description = None
            self._unseen.extend(
                event
                for event in forwarded
                if self._driver_wants_media or not isinstance(event, ev.MediaLogged)
            )
            for thread in self._logger_threads:
                thread.submit(forwarded)

    def _store(self, event: ev.Event) -> bool:
        """Queue an event for the run's files, and return whether to pass it on.

        An image or a histogram is passed on only if it is stored: once, and within the limits.
        """
        if self._writer is None:
            return not isinstance(event, ev.MediaLogged)
        media_count = self._writer.media_store.count
        if warning := self._writer.add(event):
            self._warn(warning)
        return not isinstance(event, ev.MediaLogged) or self._writer.media_store.count > media_count

    def drain(self) -> list[ev.Event]:
        """Remove and return the events that the driver has not seen yet."""
        with self._lock:
            events = list(self._unseen)
            self._unseen.clear()
        return events

    def flush(self) -> None:
        """Write the queued events to the run's files.

        On a storage error, this warns the user and leaves the events queued for the next call.
        """
        if self._writer and self._active:
            try:
                self._writer.flush()
                self._flush_is_failing = False
            except CheckpointError as error:
                if not self._flush_is_failing:
                    self._flush_is_failing = True
                    self._warn(f"{error}. It is tried again.")

    def close(self, last_events: Sequence[ev.Event], short_wait: bool) -> list[ev.Event]:
        """Record `last_events`, write the run's files, and wait a limited time for the loggers.

        Returns the events that the driver has not seen yet. `short_wait` cuts the wait to a second.
        """
        self.add(last_events)
        self._closed.set()
        self.flush()
        for thread in self._logger_threads:
            thread.close()
        for thread in self._logger_threads:
            thread.join(short_wait)
        self.flush()
        self._active = False  # A logger that is still stuck must not write to the run later.
        return self.drain()

    def abandon(self) -> None:
        """Stop recording the run at once: do not write queued events, or wait for the loggers."""
        # Marking the run as started keeps a late `RunStarted` from activating the recorder.
        self._active, self._started = False, True
        self._closed.set()
        threads, self._logger_threads = self._logger_threads, []
        for thread in threads:
            thread.close()

    def _flush_periodically(self, local: bool) -> None:
        """Write the queued events to the run's files at intervals, until the recorder closes.

        The interval is one second on a local disk, and longer on remote storage.
        """
        assert self._writer is not None
        began = last_flush = time.monotonic()
        while not self._closed.wait(1.0):
            now = time.monotonic()
            urgent = local or self._flush_is_failing or self._writer.backlog > _URGENT_BACKLOG_STEPS
            if urgent or now - last_flush >= rewrite_interval(now - began, *_REMOTE_FLUSH_SECONDS):
                self.flush()
                last_flush = now

    def _warn(self, text: str) -> None:
        """Record a warning as a log line of the driver."""
        self.add([ev.LogLine(rank=None, level="WARNING", text=text, time=time.time())])


def _redacted(event: ev.Event) -> ev.Event:
    """Return the event with secrets removed from its free-text fields."""
    if isinstance(event, ev.LogLine):
        return replace(event, text=redact(event.text), topic=event.topic and redact(event.topic))
    if isinstance(event, ev.TextLogged | ev.FailureHint):
        return replace(event, text=redact(event.text))
    if isinstance(event, ev.RunEnded | ev.WorkersChanged):
        return replace(event, reason=redact(event.reason))
    return event
