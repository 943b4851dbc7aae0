"""Takes the snapshots, and keeps one as a spare copy where a worker holds what no other does.

When a spare copy is made, who holds it, and whether the survivors have a whole one.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.staging import RankContents, RemoteBuffer, SnapshotId, StagingBuffers
from raytrainer.control.pending_actions import Every, StepPosition, falls_on
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.state import checkpoint_schema
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.utils import machine

_REST = 60  # By the timer, a copy waits this many times as long as the last one took.
_ROOM = 0.8  # Of a machine's free memory.
Held = Sequence[tuple[SnapshotId, int]]  # One worker's shelves, each with its owner.
# Up to this size of a shelf, the last spare copy stays until the next is whole. Beyond it the next
# takes its memory, and a loss in those moments goes back to the checkpoint.
_SMALL_BYTES = 64 << 20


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


class Replica(NamedTuple):
    label: SnapshotId
    holders: dict[int, int]  # For each shelf's owner, the rank that has it now.


def newest_spare(everyones: Sequence[Held]) -> Replica | None:
    """The last snapshot of which these workers have every shelf."""
    found: dict[SnapshotId, dict[int, int]] = defaultdict(dict)
    for rank, held in enumerate(everyones):
        for label, owner in held:
            found[label][owner] = rank
    whole = [label for label, holders in found.items() if len(holders) == label.shelves]
    return Replica(max(whole), found[max(whole)]) if whole else None


class Replicator:
    """It lives as long as the worker. `place` names its machine."""

    def __init__(self, board: PeerRpc, place: str, outbox: EventBuffer) -> None:
        self.shelves = StagingBuffers(board)
        self._board, self._place, self._outbox = board, place, outbox
        self._fetching: threading.Thread | None = None
        self._said = False
        self.seat()

    def seat(self) -> None:
        """In a new generation."""
        self._numbers = itertools.count()
        self.sparing = False  # The last snapshot is a spare copy, and so will the next be.

    def take(
        self, state: TrainState, parallel: DataParallel, *, spare: bool, leaving: bool = False
    ) -> SnapshotId | None:
        """All call this, once worker 0 has written the last one. The state may then change.

        `None` if it was wanted only as a `spare`, and there is no room for that.
        """
        self.wait()
        group, packed = (
            parallel.mesh.world,
            RankContents(checkpoint_schema.own_part(state, parallel)),
        )
        count = group.size if parallel.spreads_state else 1
        label = SnapshotId(
            self._board.generation, next(self._numbers), state.position.progress, count
        )
        if not (spare or self.sparing or count > 1):
            self.shelves.clear()
            if group.rank == 0:
                self.shelves.put(label, 0, packed)
            return label
        self._board.open()
        size = packed.index.size
        needs = group.all_gather_object(
            ReplicaNeed(self._place, size, machine.free_memory(), self.shelves.nbytes, leaving)
        )
        holders = choose_holders(needs)
        self.sparing = (spare or self.sparing) and self._fits(needs, holders)
        if spare and not self.sparing:
            return None
        wards = [o for o in range(count) if self.sparing and holders[o] == group.rank != o]
        small = self.sparing and max(need.size for need in needs) <= _SMALL_BYTES
        if not small:
            self.shelves.clear(reuse=(size, *(needs[owner].size for owner in wards)))
        if group.rank < count:
            self.shelves.put(label, group.rank, packed)
        group.barrier()  # From now on each may read the others' shelves.
        if self.sparing and (spare or small):
            self._fetch(label, wards)
            group.barrier()
            self.shelves.clear(but=label)
        elif wards:
            self._fetch_in_background(label, wards)
        return label

    def wait(self) -> None:
        if self._fetching is not None:
            self._fetching.join()

    def do_without(self, why: str) -> None:
        if not self._said:
            self._said = True
            cost = "So a lost worker will cost the steps since the last checkpoint."
            self._outbox.note(f"{why} There is no spare copy. {cost}", "WARNING")

    def _fits(self, needs: Sequence[ReplicaNeed], holders: Sequence[int]) -> bool:
        if short := shortage(needs, holders):
            needed, free = (f"{size / 1e9:.1f} GB" for size in short)
            self.do_without(
                f"A spare copy would take {needed} of a machine's {free} of free memory."
            )
        return short is None

    def _fetch(self, label: SnapshotId, owners: Sequence[int]) -> None:
        with self._board.calls() as call:
            for owner in owners:
                self.shelves.fetch(RemoteBuffer(call, label, owner, owner))

    def _fetch_in_background(self, label: SnapshotId, owners: Sequence[int]) -> None:
        def fetch() -> None:
            with contextlib.suppress(GroupBrokenError):  # The training will notice too.
                self._fetch(label, owners)

        self._fetching = threading.Thread(target=fetch, name="raytrainer-spare", daemon=True)
        self._fetching.start()
