"""Moves workers whose place is no good, as when its node drains, without losing their state."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from raytrainer.runtime.job import RegroupResult
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.worker_group import ActorPool, WorkerGroup, WorkerHandle

_LOOK_SECONDS = 1.0


class DrainHandler:
    def __init__(self, pool: ActorPool, roster: WorkerGroup) -> None:
        self._pool, self._roster = pool, roster
        self._looked, self._ready = -math.inf, set[WorkerHandle]()
        self._asked: set[str] = set()  # Workers, and the driver's node, that have had a parting.
        self._handed_over = self._saved = False  # By the last group.

    def parted(self, results: Sequence[Any]) -> None:
        self._handed_over = all(isinstance(r, RegroupResult) and not r.broken for r in results)
        self._saved = self._handed_over and all(result.saved for result in results)
        self._looked = -math.inf  # Nobody is seated again before another look.
        if not (self._handed_over and all(result.parting for result in results)):
            self._asked.clear()  # It came to part before it had heard.

    def tend(self, seated: Sequence[WorkerHandle] = ()) -> str:
        """Move those that can go now. Returns why the `seated` should save and part, if so."""
        ready, now = set(self._roster.ready), time.monotonic()
        if ready == self._ready and now - self._looked < _LOOK_SECONDS:
            return ""
        self._looked, self._ready, draining = now, ready, nodes.draining()
        slots = self._pool.rooms.misplaced(draining)
        movers = [member for member in self._roster.members if member.slot in slots]
        staying = (member for member in self._roster.members if member not in movers)
        elsewhere = self._saved or (
            self._handed_over and any(m.progress is not None for m in staying)
        )
        if seated:
            free = [member for member in movers if member not in seated]
        else:
            free = [member for member in movers if elsewhere or member.progress is None]
        if free:
            self._pool.rooms.move([member.slot for member in free], draining)
            for member in free:
                self._roster.replace(member)
        return self._why_part(seated, movers, draining) if seated else ""

    def _why_part(
        self,
        seated: Sequence[WorkerHandle],
        movers: Sequence[WorkerHandle],
        draining: Collection[str],
    ) -> str:
        """Once for each: a worker whose state has nowhere to go trains on for as long as it can."""
        reasons = {
            member.worker: f"Worker {rank}'s node is draining"
            if member.place.node in draining
            else f"Worker {rank} moves to the room that is reserved for it"
            for rank, member in enumerate(seated)
            if member in movers
        }
        if self._pool.node in draining:
            reasons[self._pool.node] = "The driver's node is draining"
        news = [reason for key, reason in reasons.items() if key not in self._asked]
        self._asked |= reasons.keys()
        return "; ".join(news[:3])
