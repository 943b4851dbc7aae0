"""Launches NCCL collectives so that another thread can safely abort them.

An abort frees the communicator, so no thread may be inside an NCCL call meanwhile. The abort must
wait for such a call, which in turn must never block behind a dead peer.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_DRAIN_SECONDS = 2.0
# At most the product of these is unfinished. A stream's queue holds about a thousand operations,
# and a collective adds several.
_MARKERS, _LAUNCHES_PER_MARKER = 3, 16
_POLL_SECONDS = 0.0005


class AbortGuard:
    """Keeps calls into NCCL apart from its abort, and notes whether NCCL has refused a call."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls, self._is_closed = 0, False
        self.has_failed = False

    def call(self, function: Callable[[], T]) -> T:
        """Return `function()`, or raise `DistBackendError` if the guard is closed."""
        with self._changed:
            if self._is_closed:
                raise dist.DistBackendError("The group was aborted")
            self._calls += 1
        try:
            return function()
        except dist.DistBackendError as error:
            # NCCL refuses every call after a network error. An invalid call is the caller's fault.
            self.has_failed |= "ncclInvalid" not in str(error)
            raise
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Refuse further calls, and wait for those in progress. NCCL may then be aborted.

        The wait is limited, because torch also records an event on the caller's stream, whose queue
        may stay full until the abort. Such a call is blocked outside NCCL, and torch does not let
        it enter an aborted communicator.
        """
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._calls, _DRAIN_SECONDS)


@dataclass
class _Marker:
    """Tells whether a collective, and so every earlier one, has finished."""

    work: Any
    is_finished: Callable[[], bool]


class LaunchQueue:
    """Limits a communicator's unfinished collectives, so that its stream's queue never fills.

    A launch into a full queue would block inside NCCL. This class blocks outside it instead.
    """

    def __init__(self, guard: AbortGuard) -> None:
        self._guard, self._launches = guard, 0
        self._markers: deque[_Marker] = deque()

    def launch(self, collective: Callable[[], Any]) -> Any:
        """Call `collective`, which launches on the communicator's stream, and return its work."""
        self._launches += 1
        if self._launches % _LAUNCHES_PER_MARKER or torch.cuda.is_current_stream_capturing():
            return self._guard.call(collective)
        if len(self._markers) == _MARKERS:
            while not self._guard.call(self._markers[0].is_finished):
                time.sleep(_POLL_SECONDS)
            self._markers.popleft()
        work = self._guard.call(collective)
        self._markers.append(_Marker(work, work.is_completed))
        return work

    def wait(self, work: Any) -> None:
        """Make the current stream wait for a launched collective. The host does not wait."""
        work.wait()
        for marker in tuple(self._markers):
            if marker.work is work:  # The work would keep its output tensors alive.
                marker.work, marker.is_finished = None, _record_event().query


def _record_event() -> Any:
    """Return a CUDA event that follows the work of the current stream."""
    return torch.cuda.current_stream().record_event()
