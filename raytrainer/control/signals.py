"""Turns OS signals and `Interrupter.stop` calls into a request to save and stop the run."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self


class Interrupter:
    """Lets any thread ask a run to save and stop.

    Pass an instance as `Trainer(interrupter=...)`. If it is asked several times, the first reason
    is kept. A request to stop stays in force until a run has ended because of it, so the `fit`
    after that run starts normally. A callback or a step function may hold the interrupter too, and
    its copy on a worker stops the run from there.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reason: str | None = None
        self._error: BaseException | None = None
        self._has_ended_a_run = False  # A run has already ended because of the request.

    def stop(self, reason: str = "interrupted") -> None:
        """End the run after the step in progress, with the status `"interrupted"`.

        Args:
            reason: The text that is recorded as the run's `reason`.
        """
        self._request(str(reason), None)

    def fail(self, error: BaseException) -> None:
        """Stop the run like `stop`, and then make `fit` raise a `TrainingError`.

        Args:
            error: The exception that becomes the cause of the `TrainingError`.
        """
        cause = error if isinstance(error, BaseException) else RuntimeError(error)
        self._request(f"{type(cause).__name__}: {cause}", cause)

    def should_stop(self) -> bool:
        """Return whether `stop` or `fail` has been called."""
        return self._reason is not None

    def _request(self, reason: str, error: BaseException | None) -> None:
        """Record a stop request, unless an earlier one is still in force."""
        with self._lock:
            if self._reason is None or self._has_ended_a_run:
                self._reason, self._error, self._has_ended_a_run = reason, error, False

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerInterrupter, ()


@contextlib.contextmanager
def interrupter_scope(interrupter: Interrupter) -> Iterator[None]:
    """Wrap one run, so that an `Interrupter`'s request to stop ends this run but not the next.

    On entry, a request that has already ended an earlier run is cleared.
    """
    with interrupter._lock:
        if interrupter._has_ended_a_run:
            interrupter._reason, interrupter._error = None, None
            interrupter._has_ended_a_run = False
    try:
        yield
    finally:
        with interrupter._lock:
            interrupter._has_ended_a_run = interrupter._reason is not None


def stop_reason_of(interrupter: Interrupter) -> str | None:
    """Return the reason of the interrupter's stop request, or None if there is no request."""
    return interrupter._reason


def stop_error_of(interrupter: Interrupter) -> BaseException | None:
    """Return the exception that was passed to `Interrupter.fail`, if any."""
    return interrupter._error


class _WorkerInterrupter(Interrupter):
    """Stands in for the user's `Interrupter` on a worker, so that code there can stop the run.

    Pickling an `Interrupter` and loading it gives an instance of this class.
    """

    def _request(self, reason: str, error: BaseException | None) -> None:
        """Record a request to stop, and forward it to the run that this worker is training."""
        super()._request(reason, error)
        for deliver in worker_stop_handlers:
            deliver(reason, error)


# A worker's copy passes its requests to these functions, which `train/context.py` registers.
worker_stop_handlers: list[Callable[[str, BaseException | None], None]] = []


class SignalHandler:
    """Defers the first SIGINT, SIGTERM or SIGHUP, so that the run can save and stop.

    It is a context manager, and has no effect outside the main thread. A second Ctrl-C raises at
    once.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it stays ignored.
                numbers.append(signal.SIGHUP)
            self._previous_handlers = {number: signal.getsignal(number) for number in numbers}
        self.install()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """Install the handlers that defer SIGINT, SIGTERM and SIGHUP until the run has saved.

        Call this again after Ray has replaced the handlers with its own.
        """
        for number in self._previous_handlers:
            signal.signal(number, self._handle)

    @property
    def reason(self) -> str | None:
        """The name of the signal that asked the run to stop, such as `"SIGTERM"`, or else None."""
        if self.received is None:
            return None
        return "Ctrl-C" if self.received == signal.SIGINT else self.received.name

    def kill(self) -> None:
        """Abort the run without saving, by sending this process SIGINT from any thread."""
        self.received = signal.SIGINT
        os.kill(os.getpid(), signal.SIGINT)

    def raise_deferred(self) -> None:
        """Let a signal that was held back while the run saved take effect, if one was received.

        Ctrl-C raises `KeyboardInterrupt`, and any other signal raises `SystemExit`.
        """
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Record the first signal so that the run can save and stop. Raise on a later Ctrl-C."""
        if self.received is None:
            self.received = signal.Signals(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
