"""Runs each logger in its own thread, so that a slow or broken one never delays training."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from raytrainer.redaction import redact
from raytrainer.storage.files import Files
from raytrainer.tracking.events import Event, Listener, RunStarted, public_events

EXIT_SECONDS = 10.0  # How long a logger may delay the end of a `fit`, by default.
_SYNC_INTERVAL_SECONDS = 5.0  # Each sync takes CPU time that the workers may need.
_REJECTED_RETRY_SECONDS = 60.0
_MAX_QUEUED_EVENTS = 100_000


class LoggerRejectedError(Exception):
    """Raised when a service such as MLflow permanently refuses a run's data.

    An outage passes by itself, but the user must fix the cause of a refusal.
    """


class SyncingLogger(ABC):
    """The base of loggers that send a run's stored metrics and media to a tracker such as MLflow.

    Such a logger reads the run's files instead of receiving events, so after an outage it can send
    everything that the tracker missed.
    """

    name: str
    exit_seconds = EXIT_SECONDS

    def prepare(self) -> None:  # noqa: B027 - optional.
        """Do slow first-use work, such as imports, so that it overlaps with the workers' start.

        The logger's thread calls this before each `catch_up`. This default does nothing.
        """

    @abstractmethod
    def catch_up(self, running: bool) -> None:
        """Send the experiment tracker everything in the run's files that it has not received.

        `running` says that `fit` is still in progress. Trust it over the status in the run's files,
        which may still be that of the previous `fit`.
        """

    def close(self) -> None:  # noqa: B027 - optional.
        """Release what the logger holds, such as a process. This default does nothing.

        It may be called repeatedly, and from another thread while `catch_up` is stuck.
        """


# Builds a logger from the run's folder and a function that warns the user.
LoggerFactory = Callable[[Files, Callable[[str], None]], SyncingLogger]


class LoggerThread(ABC):
    """The base of the background threads that each drive one logger."""

    def __init__(self, name: str, exit_seconds: float, warn: Callable[[str], None]) -> None:
        self._name, self._exit_seconds, self._warn = name, exit_seconds, warn
        self._wake = threading.Event()
        self._closing = False
        self._closed_at = 0.0
        self._is_behind = True
        self._thread = threading.Thread(target=self._run, name=f"raytrainer-{name}", daemon=True)
        self._thread.start()

    @abstractmethod
    def submit(self, events: Sequence[Event]) -> None:
        """Pass a run's new events to the logger's background thread, without blocking."""

    @abstractmethod
    def _run(self) -> None:
        """Run the thread's loop, which passes new data to the logger until `close` is called."""

    def close(self) -> None:
        """Ask the thread to finish, without waiting. The timeout of `join` counts from now."""
        self._closed_at, self._closing = time.monotonic(), True
        self._wake.set()

    def join(self, short_wait: bool) -> bool:
        """Wait for the logger's thread to end, and return whether the logger received all run data.

        Call `close` first. The wait times out when the logger's time limit for exiting has passed
        since that call. `short_wait` cuts the limit to one second.
        """
        seconds = 1.0 if short_wait else self._exit_seconds
        self._thread.join(max(self._closed_at + seconds - time.monotonic(), 0))
        return not self._is_behind


class ListenerThread(LoggerThread):
    """Feeds events to a user's `Listener` from a thread, dropping the oldest if too many wait."""

    def __init__(self, listener: Listener, warn: Callable[[str], None]) -> None:
        self._listener = listener
        self._queue: deque[Event] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._warned = False
        super().__init__(type(listener).__name__, EXIT_SECONDS, warn)

    def submit(self, events: Sequence[Event]) -> None:
        if len(self._queue) + len(events) > _MAX_QUEUED_EVENTS:
            self._warn_once("is too slow, and misses events")
        self._queue.extend(public_events(events))
        self._wake.set()

    def join(self, short_wait: bool) -> bool:
        if not (done := super().join(short_wait)):
            self._warn(f"The logger {self._name} did not finish in time")
        return done

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            if events := [self._queue.popleft() for _ in range(len(self._queue))]:
                self._call_listener(self._listener.handle, events)
        self._call_listener(self._listener.close)
        self._is_behind = False

    def _call_listener(self, method: Callable[..., None], *arguments: object) -> None:
        """Call a method of the listener, and turn any exception into a warning."""
        try:
            method(*arguments)
        except Exception as error:
            self._warn_once(f"raised {type(error).__name__}: {error}")

    def _warn_once(self, problem: str) -> None:
        """Warn the user of this listener's first problem, and ignore later ones."""
        if not self._warned:
            self._warned = True
            self._warn(f"The logger {self._name} {problem}. Training goes on.")


class SyncingLoggerThread(LoggerThread):
    """Copies new data from a run's files to a tracker such as MLflow, every few seconds.

    It does so by calling a `SyncingLogger` from a background thread. Nothing is sent until
    `is_ready()` returns true. Failed attempts are retried.
    """

    def __init__(
        self, logger: SyncingLogger, is_ready: Callable[[], bool], warn: Callable[[str], None]
    ):
        self._logger, self._is_ready = logger, is_ready
        self._rejection = ""
        self._is_abandoned = False  # Whether `join` has stopped waiting.
        super().__init__(logger.name, logger.exit_seconds, warn)

    def submit(self, events: Sequence[Event]) -> None:
        """Wake the logger's thread at once if `events` has a `RunStarted`.

        Other events are ignored, because this kind of logger reads its data from the run's files.
        """
        if any(isinstance(event, RunStarted) for event in events):
            self._wake.set()

    def join(self, short_wait: bool) -> bool:
        done = super().join(short_wait)
        self._is_abandoned = True
        self._logger.close()
        if not done:
            advice = f" Fix what it rejected ({self._rejection})." if self._rejection else ""
            self._warn(
                f"{self._name} is behind, and nothing is lost.{advice} Resume the run, or send the "
                "rest with `raytrainer sync`."
            )
        return done

    def _run(self) -> None:
        try:
            self._sync_until_closed()
        finally:
            self._logger.close()

    def _sync_until_closed(self) -> None:
        """Let the logger catch up at intervals, and a last time after `close`."""
        failures = 0
        while True:
            closing = self._closing
            try:
                self._logger.prepare()
                if self._is_ready():
                    self._logger.catch_up(running=not closing)
            except Exception as error:
                if self._is_abandoned:
                    return
                self._report_failure(error, first=not failures)
                failures += 1
                waited = time.monotonic() - self._closed_at
                if closing and (self._rejection or waited > EXIT_SECONDS / 2):
                    return
            else:
                failures, self._rejection = 0, ""
                if closing:
                    self._is_behind = False
                    return
            pause = (
                _REJECTED_RETRY_SECONDS
                if self._rejection
                else min(_SYNC_INTERVAL_SECONDS + failures, 15.0)
            )
            self._wake.wait(0.5 if closing else pause)
            self._wake.clear()

    def _report_failure(self, error: Exception, first: bool) -> None:
        """Warn the user when a logger's service goes down, or begins to refuse the run's data.

        `first` says that this failure begins an outage. Later failures in the same outage are not
        reported again. A refusal (`LoggerRejectedError`) is also remembered, which makes the
        retries less frequent.
        """
        previous_rejection, cause = self._rejection, redact(str(error))[:400]
        self._rejection = cause if isinstance(error, LoggerRejectedError) else ""
        if self._rejection and not previous_rejection:
            self._warn(
                f"{self._name} refuses this run ({cause}), and gets nothing until that is fixed. "
                "Training goes on."
            )
        elif first and not self._rejection:
            self._warn(
                f"{self._name} failed ({type(error).__name__}: {cause}). Training goes on, and "
                "what it has missed is sent once it is back."
            )
