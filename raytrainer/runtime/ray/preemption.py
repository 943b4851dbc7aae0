"""Moves workers off Ray nodes that are about to be preempted, without losing their training state.

Ray marks such a node, for example a spot instance that is being reclaimed, as draining. Workers are
also moved if they break a strict placement strategy or can return to their original bundle.
Preemption by SIGTERM is handled in `control/signals.py`.

A generation is the set of workers between two changes of membership.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from raytrainer.runtime.job import RegroupResult
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.worker_group import ActorPool, WorkerGroup, WorkerHandle

_CHECK_SECONDS = 1.0


class DrainHandler:
    """Restarts workers on other nodes when theirs is draining or their placement is wrong.

    A worker that has trained is restarted only once a checkpoint or another worker has its state.
    """

    def __init__(self, pool: ActorPool, worker_group: WorkerGroup) -> None:
        self._pool, self._worker_group = pool, worker_group
        self._last_check, self._ready = -math.inf, set[WorkerHandle]()
        self._asked: set[str] = set()  # Workers, and the driver's node, that caused a regrouping.
        self._handed_over = self._saved = False  # What the last generation did with its state.

    def on_generation_end(self, results: Sequence[Any]) -> None:
        """Record whether workers can be restarted on other nodes without losing training state.

        Call this when the workers' process group has ended. `results` says whether each worker
        shared its state with its peers or saved a checkpoint. `move_workers` uses this to decide
        which workers it may restart.
        """
        self._handed_over = all(isinstance(r, RegroupResult) and not r.broken for r in results)
        self._saved = self._handed_over and all(result.saved for result in results)
        self._last_check = -math.inf  # Check again before any rank is assigned.
        if not (self._handed_over and all(result.save_first for result in results)):
            self._asked.clear()  # The generation ended before it got the request.

    def move_workers(self, active: Sequence[WorkerHandle] = ()) -> str:
        """Restart workers on other nodes, as when theirs is draining, if that loses no state.

        The `active` workers are training and are not restarted. Returns a message that says why the
        `active` workers should save a checkpoint and form a new process group, so that some can
        move. The message is empty if there is no such need.
        """
        ready, now = set(self._worker_group.ready), time.monotonic()
        if ready == self._ready and now - self._last_check < _CHECK_SECONDS:
            return ""
        self._last_check, self._ready, draining = now, ready, nodes.draining()
        slots = self._pool.placement.misplaced(draining)
        movers = [member for member in self._worker_group.members if member.slot in slots]
        staying = (member for member in self._worker_group.members if member not in movers)
        state_is_safe = self._saved or (
            self._handed_over and any(m.change_count is not None for m in staying)
        )
        if active:
            movable = [member for member in movers if member not in active]
        else:
            movable = [member for member in movers if state_is_safe or member.change_count is None]
        # Tensor peers share a bundle, which moves only when all of them can.
        held = [(m.slot.group, m.slot.bundle) for m in movers if m not in movable]
        movable = [m for m in movable if (m.slot.group, m.slot.bundle) not in held]
        if movable:
            self._pool.placement.move([member.slot for member in movable], draining)
            for member in movable:
                self._worker_group.replace(member)
        return self._regroup_reason(active, movers, draining) if active else ""

    def _regroup_reason(
        self,
        active: Sequence[WorkerHandle],
        movers: Sequence[WorkerHandle],
        draining: Collection[str],
    ) -> str:
        """Return why the `active` workers should save a checkpoint and form a new process group.

        The reason is that an active worker is among `movers`, the workers that must change nodes,
        or that the driver's node is draining. Otherwise the result is empty. Each reason is
        returned only once, so a worker that cannot pass its training state on keeps training.
        """
        reasons = {
            member.worker: f"Worker {rank}'s node is draining"
            if member.info.node in draining
            else f"Worker {rank} moves to the bundle that is reserved for it"
            for rank, member in enumerate(active)
            if member in movers
        }
        if self._pool.node in draining:
            reasons[self._pool.node] = "The driver's node is draining"
        new_reasons = [reason for key, reason in reasons.items() if key not in self._asked]
        self._asked |= reasons.keys()
        return "; ".join(new_reasons[:3])
