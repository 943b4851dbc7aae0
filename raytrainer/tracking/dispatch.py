"""A thread for each logger, so that a slow or broken one delays nothing."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from raytrainer.redaction import redact
from raytrainer.storage.files import Files
from raytrainer.tracking.events import Event, Listener, RunStarted

EXIT_SECONDS = 10.0
_MIRROR_SECONDS = 5.0  # Each round costs CPU time that the workers may have to wait for.
_REFUSED_SECONDS = 60.0
_QUEUED_EVENTS = 100_000


class LoggerRejectedError(Exception):
    """Unlike an outage, this will not pass by itself."""


class SyncingLogger(ABC):
    """A logger that reads the run's files, and so can always catch up."""

    name: str
    exit_seconds = EXIT_SECONDS

    def prepare(self) -> None:  # noqa: B027 - optional.
        """Slow first-use work, done while the workers start."""

    @abstractmethod
    def catch_up(self, running: bool) -> None:
        """Send whatever the files hold that has not been sent.

        While it is `running`, the stored status may still be that of the call before.
        """


MakeMirror = Callable[
    [Files, Callable[[str], None]], SyncingLogger
]  # The run's folder; a way to warn.


class LoggerThread(ABC):
    def __init__(self, name: str, exit_seconds: float, warn: Callable[[str], None]) -> None:
        self._name, self._exit_seconds, self._warn = name, exit_seconds, warn
        self._wake = threading.Event()
        self._closing = False
        self._closed_at = 0.0
        self._behind = True
        self._thread = threading.Thread(target=self._run, name=f"raytrainer-{name}", daemon=True)
        self._thread.start()

    @abstractmethod
    def offer(self, events: Sequence[Event]) -> None: ...

    @abstractmethod
    def _run(self) -> None: ...

    def close(self) -> None:
        self._closed_at, self._closing = time.monotonic(), True
        self._wake.set()

    def join(self, hurry: bool) -> bool:
        """Whether the logger got everything in the time that it may delay the exit."""
        seconds = 1.0 if hurry else self._exit_seconds
        self._thread.join(max(self._closed_at + seconds - time.monotonic(), 0))
        return not self._behind


class ListenerThread(LoggerThread):
    def __init__(self, listener: Listener, warn: Callable[[str], None]) -> None:
        self._listener = listener
        self._queue: deque[Event] = deque(maxlen=_QUEUED_EVENTS)
        self._warned = False
        super().__init__(type(listener).__name__, EXIT_SECONDS, warn)

    def offer(self, events: Sequence[Event]) -> None:
        if len(self._queue) + len(events) > _QUEUED_EVENTS:
            self._warn_once("is too slow, and misses events")
        self._queue.extend(events)
        self._wake.set()

    def join(self, hurry: bool) -> bool:
        if not (done := super().join(hurry)):
            self._warn(f"The logger {self._name} did not finish in time")
        return done

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            if events := [self._queue.popleft() for _ in range(len(self._queue))]:
                self._call(self._listener.handle, events)
        self._call(self._listener.close)
        self._behind = False

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            self._warn_once(f"raised {type(error).__name__}: {error}")

    def _warn_once(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(f"The logger {self._name} {what}. Training goes on.")


class SyncingLoggerThread(LoggerThread):
    def __init__(
        self, mirror: SyncingLogger, ready: Callable[[], bool], warn: Callable[[str], None]
    ):
        self._mirror, self._ready = mirror, ready
        self._refusal = ""
        super().__init__(mirror.name, mirror.exit_seconds, warn)

    def offer(self, events: Sequence[Event]) -> None:
        """It reads the files instead. Only the run's start should not wait for the next round."""
        if any(isinstance(event, RunStarted) for event in events):
            self._wake.set()

    def join(self, hurry: bool) -> bool:
        if not (done := super().join(hurry)):
            first = f" Mend what it refused ({self._refusal})." if self._refusal else ""
            self._warn(
                f"{self._name} is behind, and nothing is lost.{first} Resume the run, or send the "
                "rest with `raytrainer sync`."
            )
        return done

    def _run(self) -> None:
        failures = 0
        while True:
            closing = self._closing
            try:
                self._mirror.prepare()
                if self._ready():
                    self._mirror.catch_up(running=not closing)
            except Exception as error:
                self._report(error, first=not failures)
                failures += 1
                waited = time.monotonic() - self._closed_at
                if closing and (self._refusal or waited > EXIT_SECONDS / 2):
                    return
            else:
                failures, self._refusal = 0, ""
                if closing:
                    self._behind = False
                    return
            pause = _REFUSED_SECONDS if self._refusal else min(_MIRROR_SECONDS + failures, 15.0)
            self._wake.wait(0.5 if closing else pause)
            self._wake.clear()

    def _report(self, error: Exception, first: bool) -> None:
        before, cause = self._refusal, redact(str(error))[:400]
        self._refusal = cause if isinstance(error, LoggerRejectedError) else ""
        if self._refusal and not before:
            self._warn(
                f"{self._name} refuses this run ({cause}), and gets nothing until that is mended. "
                "Training goes on."
            )
        elif first and not self._refusal:
            self._warn(
                f"{self._name} failed ({type(error).__name__}: {cause}). Training goes on, and "
                "what it has missed is sent once it is back."
            )
