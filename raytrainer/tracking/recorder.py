"""Takes in all workers' events, and passes them on to the files, the loggers and the driver.

The metrics actor is a shell around this class.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from raytrainer.errors import CheckpointError
from raytrainer.redaction import redact
from raytrainer.storage.files import Files
from raytrainer.storage.layout import pace
from raytrainer.tracking import events as ev
from raytrainer.tracking.dispatch import (
    ListenerThread,
    LoggerThread,
    MakeMirror,
    SyncingLoggerThread,
)
from raytrainer.tracking.run_writer import RunWriter

_UNWRITTEN_STEPS = 500_000
_UNSEEN_EVENTS = 50_000
_REMOTE_SECONDS = (2.0, 30.0)  # Between two writes, in a young run and in an old one.
_DUE_STEPS = 8_000  # Well below what the workers can send again.
_OWN = ev.LogLine | ev.TextLogged | ev.MediaLogged  # These count also from a group that is over.


@dataclass(frozen=True)
class RecorderConfig:
    """What to record. Without `files`, events only pass through to the driver."""

    call: str
    files: Files | None = None
    loggers: Sequence[MakeMirror | ev.Listener] = ()
    log_file: bool = True
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)  # For the loggers.


@dataclass(frozen=True)
class EventBatch:
    call: str
    generation: int
    events: Sequence[ev.Event]
    token: str | None = None  # The recorder that the sender believes it is talking to.
    flush: bool = False  # Store all so far, or raise `CheckpointError`.

    def redacted(self) -> EventBatch:
        """Hide the sender's secrets, which a recorder in another process may not know."""
        return replace(self, events=list(map(_redacted, self.events)))


class Recorder:
    """Writes nothing until `activate`, so that a refused resume leaves the run untouched.

    It passes on one `RunStarted`, and none if the driver knows that the run has `started`.
    """

    def __init__(self, recording: RecorderConfig, started: bool = False) -> None:
        self.call = recording.call
        self._token = uuid.uuid4().hex
        self._active = False
        self._started = started
        self._generation = 0
        self._failing = False
        self._lock = threading.RLock()
        self._unseen: deque[ev.Event] = deque(maxlen=_UNSEEN_EVENTS)
        self._closed = threading.Event()
        self._record = RunWriter(recording.files, recording.log_file) if recording.files else None
        self._couriers: list[LoggerThread] = []
        if files := recording.files:
            self._couriers = [
                ListenerThread(logger, self._warn)
                if isinstance(logger, ev.Listener)
                else SyncingLoggerThread(
                    logger(files, self._warn), lambda: self._active, self._warn
                )
                for logger in recording.loggers
            ]
            threading.Thread(target=self._keep_flushing, args=(files.local,), daemon=True).start()

    def activate(self) -> None:
        self._active = True

    def take(self, delivery: EventBatch) -> str | None:
        """Returns this recorder's token. The events were taken only if the sender knew it.

        A sender that gets a new token sends its recent steps again, since the recorder that
        had them may have died before it wrote them. `None` means "try again later".
        """
        if delivery.call != self.call or (self._record and self._record.backlog > _UNWRITTEN_STEPS):
            return None
        if delivery.token == self._token:
            with self._lock:
                self._generation = max(self._generation, delivery.generation)
                current = delivery.generation == self._generation
                self.add([e for e in delivery.events if current or isinstance(e, _OWN)])
            lasting = ev.RunStarted | ev.HistoryChanged
            pictures = self._record and self._record.gallery.is_behind  # Nobody sends them twice.
            if delivery.flush or pictures or any(isinstance(e, lasting) for e in delivery.events):
                self.flush()
            if delivery.flush and self._failing and self._record:
                self._record.flush(only_metrics=True)  # No checkpoint depends on the rest.
        return self._token

    def add(self, events: Sequence[ev.Event]) -> None:
        news = []
        with self._lock:
            for event in map(_redacted, events):
                if isinstance(event, ev.RunStarted):
                    if self._started:
                        continue
                    self._started = self._active = True
                if not isinstance(event, ev.MediaLogged):
                    news.append(event)
                if self._record and (warning := self._record.add(event)):
                    self._warn(warning)
            self._unseen.extend(news)
            for courier in self._couriers:
                courier.offer(news)

    def drain(self) -> list[ev.Event]:
        """The events that the driver has not seen yet."""
        with self._lock:
            events = list(self._unseen)
            self._unseen.clear()
        return events

    def flush(self) -> None:
        if self._record and self._active:
            try:
                self._record.flush()
                self._failing = False
            except CheckpointError as error:
                if not self._failing:
                    self._failing = True
                    self._warn(f"{error}. It is tried again.")

    def close(self, last: Sequence[ev.Event], hurry: bool) -> list[ev.Event]:
        """Record the `last` events, and give the loggers a bounded time to finish."""
        self.add(last)
        self._closed.set()
        self.flush()
        for courier in self._couriers:
            courier.close()
        for courier in self._couriers:
            courier.join(hurry)
        self.flush()
        self._active = False  # A logger that is still stuck must not write to the run later.
        return self.drain()

    def abandon(self) -> None:
        """Write nothing more, and wait for nobody."""
        self._active, self._started = False, True  # Else a late start would activate it.
        self._closed.set()
        couriers, self._couriers = self._couriers, []
        for courier in couriers:
            courier.close()

    def _keep_flushing(self, local: bool) -> None:
        assert self._record is not None
        began = flushed = time.monotonic()
        while not self._closed.wait(1.0):
            now = time.monotonic()
            urgent = local or self._failing or self._record.backlog > _DUE_STEPS
            if urgent or now - flushed >= pace(now - began, *_REMOTE_SECONDS):
                self.flush()
                flushed = now

    def _warn(self, text: str) -> None:
        self.add([ev.LogLine(rank=None, level="WARNING", text=text, time=time.time())])


def _redacted(event: ev.Event) -> ev.Event:
    if isinstance(event, ev.LogLine):
        return replace(event, text=redact(event.text), topic=event.topic and redact(event.topic))
    if isinstance(event, ev.TextLogged | ev.FailureHint):
        return replace(event, text=redact(event.text))
    if isinstance(event, ev.RunEnded | ev.WorkersChanged):
        return replace(event, reason=redact(event.reason))
    return event
