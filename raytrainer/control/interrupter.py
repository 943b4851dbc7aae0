"""Stops a run from any thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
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

    def _begin(self) -> None:
        with self._lock:
            if self._spent:
                self._reason, self._error, self._spent = None, None, False

    def _end(self) -> None:
        with self._lock:
            self._spent = self._reason is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, ()


class _Copy(Interrupter):
    def _request(self, reason: str, error: BaseException | None) -> None:
        super()._request(reason, error)
        for deliver in on_worker:
            deliver(reason, error)


# How a copy reaches the run in its process. The engine fills this in.
on_worker: list[Callable[[str, BaseException | None], None]] = []
