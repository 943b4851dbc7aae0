"""Ray and a pool of workers that outlast a call. Importing this module does not import Ray."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raytrainer.cluster.private import runtime
from raytrainer.cluster.shape import Shape
from raytrainer.control.signals import Signals

if TYPE_CHECKING:
    from raytrainer.cluster.pool import Pool

_LEAST_CPUS = 4  # A private Ray cannot grow, so it leaves room for a few more workers.


class Keeper:
    """Starts each when a call first needs it, and anew when a call needs another."""

    def __init__(self) -> None:
        self._runtime: runtime.Runtime | None = None
        self._pool: Pool | None = None
        self._ray_gone = contextlib.ExitStack()
        self._busy = threading.Lock()
        self._calls: set[object] = set()

    @property
    def owns_ray(self) -> bool:
        return self._runtime is not None and self._runtime.own and not self._runtime.was_left

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Keeper | None]:
        """`None` while another thread's call has it."""
        own, call = self._busy.acquire(blocking=False), object()
        self._calls.add(call)
        try:
            yield self if own else None
        finally:
            self._calls.remove(call)
            if own:
                with contextlib.ExitStack() as stack:
                    stack.callback(self._busy.release)
                    if self._calls:  # They may be waiting for its room.
                        self._end_pool()

    def ray(self, cpus: int) -> runtime.Runtime:
        if (kept := self._runtime) and (kept.was_left or (kept.own and kept.cpus < cpus)):
            self.close()
        if self._runtime is None:
            self._runtime = self._ray_gone.enter_context(runtime.Runtime(max(cpus, _LEAST_CPUS)))
        return self._runtime

    def pool(self, shape: Shape) -> Pool:
        from raytrainer.cluster.pool import Pool

        if self._pool is None or not self._pool.serves(shape):
            self._end_pool()
            self._pool = Pool(shape)
        return self._pool

    def close(self) -> None:
        try:
            self._end_pool()
        finally:
            self._runtime = None
            self._ray_gone.close()

    def _end_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None and self._runtime is not None and not self._runtime.was_left:
            pool.close()


current: Keeper | None = None


@contextlib.contextmanager
def keep_workers() -> Iterator[None]:
    """Ray and the workers stay up between the calls inside, of any trainer. Leaving ends them."""
    global current
    if current is not None:  # The outer block keeps them.
        yield
        return
    current = keeper = Keeper()
    try:
        yield
    finally:
        current = None
        with Signals() as signals:  # Leaving Ray changes the handlers, and must not be cut short.
            keeper.close()
        signals.deliver()


def borrowed() -> contextlib.AbstractContextManager[Keeper | None]:
    return current.borrowed() if current else contextlib.nullcontext()


def make_room() -> None:
    """For a sweep, which would wait for the room that the kept workers hold."""
    with borrowed() as keeper:
        if keeper is not None:
            keeper.close()


def on_cluster() -> bool:
    """Whether a Ray is running, other than a private one that is kept."""
    return not (current and current.owns_ray) and runtime.cluster_is_running()
