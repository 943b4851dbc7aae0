"""When a spare copy is made, who holds it, and whether the survivors have a whole one."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raytrainer.control.agenda import StepPosition
from raytrainer.control.every import Every, falls_on

_REST = 60  # By the timer, a copy waits this many times as long as the last one took.
_ROOM = 0.8  # Of a machine's free memory.


class ReplicaNeed(NamedTuple):
    """One worker's, for a spare copy."""

    machine: str
    size: int  # Of its shelf.
    free: int  # The memory of its machine.
    held: int = 0  # In shelves that it will let go of.
    leaving: bool = False


def choose_holders(needs: Sequence[ReplicaNeed]) -> list[int]:
    """For each worker, who holds its shelf too: one that stays, on another machine if possible."""
    loads, holders = [0] * len(needs), []
    for owner, need in enumerate(needs):
        others = [(owner + step) % len(needs) for step in range(1, len(needs))] or [owner]
        holder = min(
            others,
            key=lambda rank: (
                needs[rank].leaving,
                needs[rank].machine == need.machine,
                loads[rank],
            ),
        )
        loads[holder] += need.size + 1
        holders.append(holder)
    return holders


def shortage(needs: Sequence[ReplicaNeed], holders: Sequence[int]) -> tuple[int, int] | None:
    """The bytes needed and those free, on a machine where the copies would not fit."""
    wanted: Counter[str] = Counter()
    for owner, (need, holder) in enumerate(zip(needs, holders, strict=True)):
        wanted[need.machine] += need.size - need.held
        wanted[needs[holder].machine] += need.size * (holder != owner)
    short = (need for need in needs if wanted[need.machine] > _ROOM * need.free)
    return next(((wanted[need.machine], need.free) for need in short), None)


class ReplicationTimer:
    """It lives for a generation. A copy is due only with `every`, and while one is `needed`."""

    def __init__(
        self,
        every: Every | None,
        at: StepPosition,
        clock: Callable[[], float] = time.monotonic,
        needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self._every, self._at, self._clock, self._needed = every, at, clock, needed
        self.restart(0.0)

    def restart(self, cost: float) -> None:
        seconds = self._every.seconds if self._every else None
        self._rings = self._clock() + (max(seconds, _REST * cost) if seconds else math.inf)
        self._step, self._epoch = self._at.step, self._at.epoch

    def hurry(self) -> None:
        """The workers have changed, so the last copy may lack a holder."""
        self._rings = -math.inf if self._every else math.inf

    def is_due(self, *, ahead: int = 0, busy: bool = False) -> bool:
        """Now, or `ahead` steps on. While a save is `busy` with the last copy, the timer waits."""
        every, at = self._every, self._at
        if every is None or at.step + ahead == self._step or not self._needed():
            return False
        epochs = every.epochs is not None and at.epoch // every.epochs > self._epoch // every.epochs
        rings = not busy and self._clock() >= self._rings
        return falls_on(at.step + ahead, every.steps) or epochs or rings
