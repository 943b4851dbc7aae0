"""Ray and a pool of workers that outlast a call. Importing this module does not import Ray."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raytrainer.control.signals import SignalHandler
from raytrainer.runtime.ray import connection
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.utils.process_lock import PRIVATE_RAY_LOCK

if TYPE_CHECKING:
    from raytrainer.runtime.ray.worker_group import ActorPool

_LEAST_CPUS = 4  # A private Ray cannot grow, so it leaves room for a few more workers.


class WorkerCache:
    """Starts each when a call first needs it, and anew when a call needs another."""

    def __init__(self) -> None:
        self.holders = 0  # The blocks and the calls that are open, in all threads.
        self._runtime: connection.RayConnection | None = None
        self._pool: ActorPool | None = None
        self._ray_gone = contextlib.ExitStack()
        self._busy = threading.Lock()
        self._calls: set[object] = set()

    @property
    def owns_ray(self) -> bool:
        return self._runtime is not None and self._runtime.own and not self._runtime.was_left

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[WorkerCache | None]:
        """`None` while another call has it."""
        self._calls.add(call := object())
        own = self._busy.acquire(blocking=False)
        try:
            yield self if own else None
        finally:
            self._calls.remove(call)
            if own:
                with contextlib.ExitStack() as stack:
                    stack.callback(self._busy.release)
                    if self._calls:  # They may be waiting for its room.
                        self.end_pool()

    def ray(self, cpus: int) -> connection.RayConnection:
        if (kept := self._runtime) and (not kept.is_connected or (kept.own and kept.cpus < cpus)):
            self.close()
        if self._runtime is None:
            self._runtime = self._ray_gone.enter_context(
                connection.RayConnection(max(cpus, _LEAST_CPUS))
            )
        return self._runtime

    def pool(self, shape: ResourceSpec) -> ActorPool:
        from raytrainer.runtime.ray.worker_group import ActorPool

        if self._pool is None or not self._pool.serves(shape):
            self.end_pool()
            self._pool = ActorPool(shape)
        return self._pool

    def close(self) -> None:
        """Ray stays while another call may be using it."""
        with contextlib.ExitStack() as stack:
            if len(self._calls) <= 1:
                stack.enter_context(self._ray_gone)
                stack.callback(setattr, self, "_runtime", None)
            self.end_pool()

    def end_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None and self._runtime is not None and self._runtime.is_connected:
            pool.close()


current: WorkerCache | None = None
_counting = threading.Lock()
_private_calls = 0  # Those outside `keep_workers` that have a private Ray.


@contextlib.contextmanager
def keep_workers() -> Iterator[None]:
    """Ray and the workers stay up between the calls inside, of any trainer. Leaving ends them."""
    with _held(begin=True):
        yield


@contextlib.contextmanager
def borrowed() -> Iterator[WorkerCache | None]:
    """Enclose a call on Ray. Yields the keeper, if there is one that no other call is using."""
    with _held(begin=False) as keeper, keeper.borrowed() if keeper else _unkept() as free:
        yield free


@contextlib.contextmanager
def _unkept() -> Iterator[None]:
    """A call that will start a private Ray keeps other threads' calls waiting until it is over."""
    global _private_calls
    with contextlib.ExitStack() as stack:
        stack.enter_context(PRIVATE_RAY_LOCK.acquire())
        if private := not connection.cluster_is_running():
            _private_calls += 1
        else:
            stack.close()
        try:
            yield
        finally:
            _private_calls -= private


@contextlib.contextmanager
def _held(*, begin: bool) -> Iterator[WorkerCache | None]:
    """The last to let go closes it, so a block that ends cuts off no other thread's call."""
    global current
    with _counting:
        current = keeper = current or (WorkerCache() if begin else None)
        if keeper is not None:
            keeper.holders += 1
    try:
        yield keeper
    finally:
        with _counting:
            if keeper is not None:
                keeper.holders -= 1
            if keeper is not None and not keeper.holders:
                current = None
                with SignalHandler() as signals:  # Leaving Ray changes the handlers.
                    keeper.close()
                signals.raise_deferred()


def on_cluster() -> bool:
    """Whether a Ray is running, other than a private one that is kept or is another call's."""
    private = _private_calls or (current and current.owns_ray)
    return not private and connection.cluster_is_running()
