"""Keeps Ray and the workers alive between `fit`, `evaluate` and `predict` calls.

Importing this module does not import Ray. A private Ray is a local one that raytrainer has started.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from raytrainer.control.signals import SignalHandler
from raytrainer.runtime.ray import connection
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.utils.process_lock import PRIVATE_RAY_LOCK

if TYPE_CHECKING:
    from raytrainer.runtime.ray.worker_group import ActorPool

_LEAST_CPUS = 4  # A private Ray cannot grow, so it leaves room for a few more workers.


class WorkerCache:
    """Keeps a Ray connection and a pool of worker actors alive between jobs, for `keep_workers`.

    The connection or the pool is replaced if the next job needs different resources.
    """

    def __init__(self) -> None:
        self.holders = 0  # The blocks and the calls that are open, in all threads.
        self._connection: connection.RayConnection | None = None
        self._pool: ActorPool | None = None
        self._ray_cleanup = contextlib.ExitStack()
        self._busy = threading.Lock()
        self._calls: set[object] = set()

    @property
    def owns_ray(self) -> bool:
        """Whether the cache has started a local Ray instance that is still in use."""
        return (
            self._connection is not None
            and self._connection.is_private
            and not self._connection.was_shut_down
        )

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[WorkerCache | None]:
        """Reserve the cached workers for one job during the block, and yield this cache.

        Yields None instead if another thread's job is using them.
        """
        self._calls.add(call := object())
        acquired = self._busy.acquire(blocking=False)
        try:
            yield self if acquired else None
        finally:
            self._calls.remove(call)
            if acquired:
                with contextlib.ExitStack() as stack:
                    stack.callback(self._busy.release)
                    if self._calls:  # Other jobs may be waiting for the pool's resources.
                        self.end_pool()

    def ray(self, cpus: int, metrics_modules: Sequence[str] = ()) -> connection.RayConnection:
        """Return the cached Ray connection, replacing it if it is closed or has too few CPUs."""
        if (existing := self._connection) and (
            not existing.is_connected or (existing.is_private and existing.cpus < cpus)
        ):
            self.close()
        if self._connection is None:
            self._connection = self._ray_cleanup.enter_context(
                connection.RayConnection(max(cpus, _LEAST_CPUS), metrics_modules)
            )
        return self._connection

    def pool(self, spec: ResourceSpec) -> ActorPool:
        """Return the cached actor pool, replacing it if it does not suit `spec`."""
        from raytrainer.runtime.ray.worker_group import ActorPool

        if self._pool is None or not self._pool.can_serve(spec):
            self.end_pool()
            runtime_env = self._connection.metrics_runtime_env if self._connection else None
            self._pool = ActorPool(spec, metrics_runtime_env=runtime_env)
        return self._pool

    def close(self) -> None:
        """Close the actor pool, and the Ray connection too unless another job may be using it."""
        with contextlib.ExitStack() as stack:
            if len(self._calls) <= 1:
                stack.enter_context(self._ray_cleanup)
                stack.callback(setattr, self, "_connection", None)
            self.end_pool()

    def end_pool(self) -> None:
        """Close the cached actor pool, if there is one."""
        pool, self._pool = self._pool, None
        if pool is not None and self._connection is not None and self._connection.is_connected:
            pool.close()


current: WorkerCache | None = None
_counting = threading.Lock()
_private_calls = 0  # The number of calls outside `keep_workers` that have a private Ray.


@contextlib.contextmanager
def keep_workers() -> Iterator[None]:
    """Keep Ray and the workers alive between `fit`, `evaluate` and `predict` calls in a block.

    All trainers in the `with` block reuse the workers, which saves their start-up time. A worker is
    replaced if the user's code has left lasting changes in its process, such as a monkey patch.
    Leaving the outermost block ends the workers, and Ray too if the block started it.
    """
    with _hold_cache(create=True):
        yield


@contextlib.contextmanager
def borrow_cache() -> Iterator[WorkerCache | None]:
    """Reserve the workers that `keep_workers` keeps alive for one job, and yield their cache.

    Yields None outside `keep_workers`, or if another thread's job is using those workers.
    """
    with (
        _hold_cache(create=False) as cache,
        cache.borrowed() if cache else _uncached_call() as free,
    ):
        yield free


@contextlib.contextmanager
def _uncached_call() -> Iterator[None]:
    """Make other threads' jobs wait until the block ends, if its job will start a local Ray.

    They must wait because a process has only one Ray connection. If a cluster is running already,
    they need not. Every job that runs on Ray outside `keep_workers` runs in such a block.
    """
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
def _hold_cache(*, create: bool) -> Iterator[WorkerCache | None]:
    """Keep the global `WorkerCache` of Ray workers alive during the block, and yield it.

    If there is no cache, `create` makes one, and otherwise None is yielded. The last block to end
    closes the cache, so that no other thread's job is interrupted.
    """
    global current
    with _counting:
        current = cache = current or (WorkerCache() if create else None)
        if cache is not None:
            cache.holders += 1
    try:
        yield cache
    finally:
        with _counting:
            if cache is not None:
                cache.holders -= 1
            if cache is not None and not cache.holders:
                current = None
                with SignalHandler() as signals:  # Leaving Ray changes the handlers.
                    cache.close()
                signals.raise_deferred()


def on_cluster() -> bool:
    """Return whether a Ray is running, other than a local one that raytrainer started."""
    private = _private_calls or (current and current.owns_ray)
    return not private and connection.cluster_is_running()
