"""Which workers are ready for a seat, and in what order they take them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raytrainer.cluster.actors.worker import WorkerArgs, WorkerInfo
from raytrainer.cluster.pool import ActorPool
from raytrainer.cluster.rooms import WorkerSlot
from raytrainer.training.failure import WorkerFailure


@dataclass(eq=False)
class WorkerHandle:
    slot: WorkerSlot
    worker: str
    call: Any = None  # The actor call that it is busy with.
    ready: WorkerInfo | None = None
    progress: int | None = None  # How advanced its state is, if it has any.

    @property
    def place(self) -> WorkerInfo:
        assert self.ready is not None
        return self.ready


class WorkerGroup:
    def __init__(self, pool: ActorPool, count: int, payload: Any, briefing: WorkerArgs) -> None:
        self._pool, self._payload, self._briefing = pool, payload, briefing
        self.members = [self._enlist(slot) for slot in pool.slots[:count]]

    @property
    def ready(self) -> list[WorkerHandle]:
        return [member for member in self.members if member.ready is not None]

    @property
    def starting(self) -> list[WorkerHandle]:
        return [member for member in self.members if member.ready is None]

    def replace(self, member: WorkerHandle) -> None:
        self._pool.fill(member.slot)
        self.members[self.members.index(member)] = self._enlist(member.slot)

    def drop(self, member: WorkerHandle) -> None:
        """It has failed, and no other is to take its place."""
        self.members.remove(member)
        member.slot.actor.finish.remote()

    def collect(self, members: Sequence[WorkerHandle], seconds: float) -> dict[WorkerHandle, Any]:
        """The results of those whose call has ended: Ray's error for a worker that died."""
        calls = {member.call: member for member in members}
        if not calls:
            time.sleep(seconds)
            return {}
        results: dict[WorkerHandle, Any] = {}
        if ray.wait(list(calls), timeout=seconds)[0]:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                calls[call].call = None
                try:
                    results[calls[call]] = ray.get(call)
                except RayError as error:
                    results[calls[call]] = error
        return results

    def admit(self, seconds: float) -> dict[WorkerHandle, WorkerFailure | RayError]:
        """Take in the workers that have finished starting. Returns those that could not."""
        setbacks = {}
        for member, result in self.collect(self.starting, seconds).items():
            if isinstance(result, WorkerInfo):
                member.ready, member.slot.inherited = result, False
            elif result is None or (member.slot.inherited and isinstance(result, RayError)):
                self.replace(member)  # It is spent, or died while idle: no setback of this call.
            else:
                setbacks[member] = result
                failed = isinstance(result, WorkerFailure) and not result.lost
                (self.drop if failed else self.replace)(member)
        return setbacks

    def _enlist(self, slot: WorkerSlot) -> WorkerHandle:
        call = slot.actor.prepare.remote(
            self._payload, self._briefing, self._pool.slots.index(slot)
        )
        return WorkerHandle(slot, slot.worker, call)


def in_rank_order(members: Sequence[WorkerHandle], driver_node: str) -> list[WorkerHandle]:
    """The most advanced first, as the source of state; then machine by machine."""
    first = max(
        members,
        key=lambda m: (-1 if m.progress is None else m.progress, m.place.node == driver_node),
    )
    nodes = list(dict.fromkeys(member.place.node for member in (first, *members)))
    return sorted(members, key=lambda m: (m is not first, nodes.index(m.place.node)))


def fair_threads(members: Sequence[WorkerHandle], cpus: dict[str, float]) -> int:
    """One count for all, since a kernel's bits can depend on it."""
    sharing = Counter(member.place.node for member in members)
    return min(
        max(int(min(m.place.cores, cpus.get(m.place.node, 1))) // sharing[m.place.node], 1)
        for m in members
    )
