"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop.

Stops a run from any thread.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self


class Interrupter:
    """Asks a run to save and stop. The first reason given is kept.

    A request holds until a run has ended for it; the next `fit` then starts afresh. A copy
    that travels to the workers, inside a callback or a step, stops the run from there.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reason: str | None = None
        self._error: BaseException | None = None
        self._spent = False

    def stop(self, reason: str = "interrupted") -> None:
        """End the run after the step in progress, as `"interrupted"`."""
        self._request(str(reason), None)

    def fail(self, error: BaseException) -> None:
        """Like `stop`, but `fit` then raises a `TrainingError` caused by `error`."""
        cause = error if isinstance(error, BaseException) else RuntimeError(error)
        self._request(f"{type(cause).__name__}: {cause}", cause)

    def should_stop(self) -> bool:
        return self._reason is not None

    def _request(self, reason: str, error: BaseException | None) -> None:
        with self._lock:
            if self._reason is None or self._spent:
                self._reason, self._error, self._spent = reason, error, False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, ()


@contextlib.contextmanager
def heeding(interrupter: Interrupter) -> Iterator[None]:
    """Around a run. A request that an earlier run has ended for is dropped."""
    with interrupter._lock:
        if interrupter._spent:
            interrupter._reason, interrupter._error, interrupter._spent = None, None, False
    try:
        yield
    finally:
        with interrupter._lock:
            interrupter._spent = interrupter._reason is not None


def reason_of(interrupter: Interrupter) -> str | None:
    return interrupter._reason


def error_of(interrupter: Interrupter) -> BaseException | None:
    return interrupter._error


class _Copy(Interrupter):
    def _request(self, reason: str, error: BaseException | None) -> None:
        super()._request(reason, error)
        for deliver in on_worker:
            deliver(reason, error)


# How a copy reaches the run in its process. `training/context.py` fills this in.
on_worker: list[Callable[[str, BaseException | None], None]] = []


class SignalHandler:
    """Holds back the first signal while it is entered. A second Ctrl-C raises at once."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup, say.
                numbers.append(signal.SIGHUP)
            self._before = {number: signal.getsignal(number) for number in numbers}
        self.arm()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def arm(self) -> None:
        """Install the handlers, also after Ray has replaced them."""
        for number in self._before:
            signal.signal(number, self._handle)

    @property
    def reason(self) -> str | None:
        if self.received is None:
            return None
        return "Ctrl-C" if self.received == signal.SIGINT else self.received.name

    def kill(self) -> None:
        """From any thread: what a second Ctrl-C does."""
        self.received = signal.SIGINT
        os.kill(os.getpid(), signal.SIGINT)

    def deliver(self) -> None:
        """Raise what the held signal would have, so that the caller's next line does not run."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
