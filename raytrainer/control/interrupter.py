"""Stops a run from any thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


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
