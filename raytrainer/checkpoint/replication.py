"""Keeps each rank's staging buffer on a second rank too, as an in-memory replica of the state.

It decides when a replica is due, who holds each buffer, and whether survivors have a complete one.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.staging import RankContents, RemoteBuffer, SnapshotId, StagingBuffers
from raytrainer.control.pending_actions import Every, StepPosition, is_multiple_of
from raytrainer.distributed.process_group import GroupBrokenError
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
        return is_multiple_of(at.step + ahead, every.steps) or epochs or rings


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
    """Copies staging buffers to the ranks that hold their replicas. It outlives generations."""

    def __init__(
        self, board: PeerRpc, buffers: StagingBuffers, machine_name: str, outbox: EventBuffer
    ) -> None:
        self._board, self._buffers, self._machine, self._outbox = (
            board,
            buffers,
            machine_name,
            outbox,
        )
        self._fetching: threading.Thread | None = None
        self._said = False
        self.is_active = False  # The last snapshot is a replica, and so will the next be.

    def stage(
        self, snapshot: SnapshotId, contents: RankContents, *, as_replica: bool, leaving: bool
    ) -> bool:
        """Stage a snapshot on all ranks at once, and replicate it if wanted. This is a collective.

        Return False, with nothing staged, if it was wanted only `as_replica` and memory is short.
        """
        world, buffers, size = self._board.group, self._buffers, contents.index.size
        self._board.all_gather_addresses()
        need = ReplicaNeed(self._machine, size, machine.free_memory(), buffers.nbytes, leaving)
        needs = world.all_gather_object(need)
        holders = choose_holders(needs)
        self.is_active = (as_replica or self.is_active) and self._fits(needs, holders)
        if as_replica and not self.is_active:
            return False
        owners = range(snapshot.shelves if self.is_active else 0)
        to_fetch = [owner for owner in owners if holders[owner] == world.rank != owner]
        keeps_last = self.is_active and max(need.size for need in needs) <= _SMALL_BYTES
        if not keeps_last:
            buffers.clear(reuse=(size, *(needs[owner].size for owner in to_fetch)))
        if world.rank < snapshot.shelves:
            buffers.put(snapshot, world.rank, contents)
        world.barrier()  # From here on, each rank may read the others' buffers.
        if self.is_active and (as_replica or keeps_last):
            self._fetch(snapshot, to_fetch)
            world.barrier()
            buffers.clear(but=snapshot)
        elif to_fetch:
            self._fetch_in_background(snapshot, to_fetch)
        return True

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
                self._buffers.fetch(RemoteBuffer(call, label, owner, owner))

    def _fetch_in_background(self, label: SnapshotId, owners: Sequence[int]) -> None:
        def fetch() -> None:
            with contextlib.suppress(GroupBrokenError):  # The training will notice too.
                self._fetch(label, owners)

        self._fetching = threading.Thread(target=fetch, name="raytrainer-spare", daemon=True)
        self._fetching.start()
