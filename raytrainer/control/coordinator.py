"""The one authority on when all workers stop, save or regroup.

It holds nothing that cannot be told again: the driver repeats its orders, and workers repeat
their requests. So a restarted coordinator is whole as soon as it has heard from the driver.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

TRACE_FAILED = "A profile has failed"  # How the warning begins, which the command line looks for.


@dataclass(frozen=True)
class StopRequest:
    status: str
    reason: str


@dataclass(frozen=True)
class TraceRequest:
    """From `raytrainer profile`."""

    id: str
    steps: int


@dataclass(frozen=True)
class DriverCommand:
    """All that the driver wants of the workers just now."""

    call: str = ""  # One `fit`, `evaluate` or `predict`.
    generation: int = 0  # One group of workers. It goes up with every regrouping.
    members: frozenset[str] = frozenset()  # The workers that may write.
    aborted: bool = False
    regroup: bool = False
    parting: bool = False  # With that regrouping, the state may be left with nobody.
    stop: StopRequest | None = None
    released: int | None = None  # In a sweep, the last step whose validation Tune has judged.
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class SyncRequest:
    """What one worker brings to a meeting."""

    stop: StopRequest | None = None
    save: bool = False
    validate: bool = False
    spare: bool = False
    leaving: bool = False
    paused_at: int | None = None
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class SyncDecision:
    stop: StopRequest | None = None
    save: bool = False
    validate: bool = False
    spare: bool = False
    regroup: bool = False
    parting: bool = False  # Save before regrouping.


@dataclass(frozen=True)
class HeartbeatReply:
    """What a worker hears in the background."""

    meet: bool = False
    abort: bool = False
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class Heartbeat:
    """A worker's sign of life."""

    worker: str
    generation: int
    phase: str = "waiting"
    seconds: float = 0.0  # How long it has been in that phase.
    stacks: str = ""
    alarm: bool = False  # It needs a meeting that no vote will bring about soon.


@dataclass(frozen=True)
class WorkerHealth:
    silent: float
    beat: Heartbeat


@dataclass
class Coordinator:
    orders: DriverCommand | None = None
    _stop: StopRequest | None = None
    _alarm: bool = False
    _beats: dict[str, tuple[float, Heartbeat]] = field(default_factory=dict)

    def direct(self, orders: DriverCommand) -> None:
        before, self.orders = self.orders, orders
        if before is None or (before.call, before.generation) != (orders.call, orders.generation):
            # Workers that still stand where they asked to stop ask again. Others get there first.
            self._stop, self._alarm = None, False
            now = time.monotonic()
            self._beats = {w: (now, Heartbeat(w, orders.generation)) for w in orders.members}
        self._stop = self._stop or orders.stop

    def hear(self, beat: Heartbeat) -> None:
        if self.orders and beat.generation == self.orders.generation:
            self._beats[beat.worker] = (time.monotonic(), beat)
            self._alarm |= beat.alarm

    def bulletin(self, generation: int) -> HeartbeatReply:
        orders = self.orders
        if orders is None or generation > orders.generation:
            return HeartbeatReply()
        return HeartbeatReply(
            meet=self._stop is not None or orders.regroup or self._alarm,
            abort=orders.aborted or generation < orders.generation,
            trace=orders.trace,
        )

    def verdict(self, generation: int, requests: Sequence[SyncRequest]) -> SyncDecision | None:
        """The decision for a meeting, or `None` if it has to be asked for again later."""
        if self.orders is None or generation != self.orders.generation:
            return None
        for request in requests:
            self._stop = self._stop or request.stop
        if self._stop is not None:
            return SyncDecision(stop=self._stop)
        released = self.orders.released
        if released is not None and any((r.paused_at or 0) > released for r in requests):
            return None
        self._alarm = False
        return SyncDecision(
            save=any(request.save for request in requests),
            validate=any(request.validate for request in requests),
            spare=any(request.spare for request in requests),
            regroup=self.orders.regroup or any(request.leaving for request in requests),
            parting=self.orders.parting or all(request.leaving for request in requests),
        )

    def may_write(self, worker: str, generation: int) -> bool | None:
        """Return None until the orders for the worker's generation, or later ones, have come."""
        if self.orders is None or self.orders.generation < generation:
            return None
        return worker in self.orders.members

    def health(self, at_least: float) -> list[WorkerHealth]:
        """The workers that have been silent, or in one phase, for `at_least` seconds."""
        now = time.monotonic()
        return [
            WorkerHealth(now - heard, beat)
            for heard, beat in self._beats.values()
            if max(now - heard, beat.seconds) >= at_least
        ]
