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

# A timed replica waits at least this many times as long as the last one took.
_INTERVAL_PER_COST = 60
_MAX_MEMORY_FRACTION = 0.8  # Replicas may take this fraction of a machine's free memory.
HeldBuffers = Sequence[
    tuple[SnapshotId, int]
]  # The snapshot and the owner of each of a worker's buffers.
# Up to this buffer size, the last replica stays until the next is complete. Beyond it the next
# takes its memory, and a loss in those moments goes back to the checkpoint.
_SMALL_BYTES = 64 << 20


class ReplicaNeed(NamedTuple):
    """Holds one rank's memory needs and free memory, from which a replica is planned."""

    machine: str
    size: int  # The bytes of its staging buffer.
    free: int  # The free bytes of its machine.
    reclaimable: int = 0  # The bytes in buffers that it is about to free.
    leaving: bool = False


def choose_holders(needs: Sequence[ReplicaNeed]) -> list[int]:
    """Return for each rank the rank that holds the replica of its staging buffer.

    Ranks that are staying come first, then those on another machine, then the least loaded.
    """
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


def find_memory_shortage(
    needs: Sequence[ReplicaNeed], holders: Sequence[int]
) -> tuple[int, int] | None:
    """Return the needed and free bytes of a machine where replicas would not fit, or None."""
    wanted: Counter[str] = Counter()
    for owner, (need, holder) in enumerate(zip(needs, holders, strict=True)):
        wanted[need.machine] += need.size - need.reclaimable
        wanted[needs[holder].machine] += need.size * (holder != owner)
    short = (need for need in needs if wanted[need.machine] > _MAX_MEMORY_FRACTION * need.free)
    return next(((wanted[need.machine], need.free) for need in short), None)


class ReplicationTimer:
    """Decides when the next in-memory replica is due, within one generation.

    A replica is due only if `every` is set, and while `needed` returns True.
    """

    def __init__(
        self,
        every: Every | None,
        progress: StepPosition,
        clock: Callable[[], float] = time.monotonic,
        needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self._every, self._progress, self._clock, self._needed = every, progress, clock, needed
        self.restart(0.0)

    def restart(self, cost: float) -> None:
        """Start the next interval after a replica that took `cost` seconds."""
        seconds = self._every.seconds if self._every else None
        self._deadline = self._clock() + (
            max(seconds, _INTERVAL_PER_COST * cost) if seconds else math.inf
        )
        self._step, self._epoch = self._progress.step, self._progress.epoch

    def expire(self) -> None:
        """Make a replica due at once, since a change of workers may have cost it a holder."""
        self._deadline = -math.inf if self._every else math.inf

    def is_due(self, *, ahead: int = 0, busy: bool = False) -> bool:
        """Return whether a replica is due now, or `ahead` steps from now.

        While a save is `busy` with the last snapshot, elapsed time alone does not make one due.
        """
        every, progress = self._every, self._progress
        if every is None or progress.step + ahead == self._step or not self._needed():
            return False
        epochs = (
            every.epochs is not None
            and progress.epoch // every.epochs > self._epoch // every.epochs
        )
        has_elapsed = not busy and self._clock() >= self._deadline
        return is_multiple_of(progress.step + ahead, every.steps) or epochs or has_elapsed


class Replica(NamedTuple):
    """Locates a complete in-memory replica: its snapshot, and who holds each of its buffers."""

    snapshot: SnapshotId
    holders: dict[int, int]  # For each buffer's owner, the rank that has it now.


def find_newest_replica(buffers_by_rank: Sequence[HeldBuffers]) -> Replica | None:
    """Return the newest snapshot of which the ranks hold every buffer, or None."""
    holders_by_snapshot: dict[SnapshotId, dict[int, int]] = defaultdict(dict)
    for rank, held in enumerate(buffers_by_rank):
        for snapshot, owner in held:
            holders_by_snapshot[snapshot][owner] = rank
    complete = [
        snapshot
        for snapshot, holders in holders_by_snapshot.items()
        if len(holders) == snapshot.buffer_count
    ]
    return Replica(max(complete), holders_by_snapshot[max(complete)]) if complete else None


class Replicator:
    """Copies staging buffers to the ranks that hold their replicas. It outlives generations."""

    def __init__(
        self,
        peer_rpc: PeerRpc,
        buffers: StagingBuffers,
        machine_name: str,
        event_buffer: EventBuffer,
    ) -> None:
        self._peer_rpc, self._buffers, self._machine, self._event_buffer = (
            peer_rpc,
            buffers,
            machine_name,
            event_buffer,
        )
        self._fetch_thread: threading.Thread | None = None
        self._has_warned = False
        self.is_active = False  # The last snapshot is a replica, and so will the next be.

    def stage(
        self, snapshot: SnapshotId, contents: RankContents, *, as_replica: bool, leaving: bool
    ) -> bool:
        """Stage a snapshot on all ranks at once, and replicate it if wanted. This is a collective.

        Return False, with nothing staged, if it was wanted only `as_replica` and memory is short.
        """
        world, buffers, size = self._peer_rpc.group, self._buffers, contents.index.size
        self._peer_rpc.all_gather_addresses()
        need = ReplicaNeed(self._machine, size, machine.free_memory(), buffers.nbytes, leaving)
        needs = world.all_gather_object(need)
        holders = choose_holders(needs)
        self.is_active = (as_replica or self.is_active) and self._fits(needs, holders)
        if as_replica and not self.is_active:
            return False
        owners = range(snapshot.buffer_count if self.is_active else 0)
        to_fetch = [owner for owner in owners if holders[owner] == world.rank != owner]
        keeps_last = self.is_active and max(need.size for need in needs) <= _SMALL_BYTES
        if not keeps_last:
            buffers.clear(reuse=(size, *(needs[owner].size for owner in to_fetch)))
        if world.rank < snapshot.buffer_count:
            buffers.put(snapshot, world.rank, contents)
        world.barrier()  # From here on, each rank may read the others' buffers.
        if self.is_active and (as_replica or keeps_last):
            self._fetch(snapshot, to_fetch)
            world.barrier()
            buffers.clear(keep=snapshot)
        elif to_fetch:
            self._fetch_in_background(snapshot, to_fetch)
        return True

    def wait(self) -> None:
        """Wait until this rank's background fetch of replica buffers has ended."""
        if self._fetch_thread is not None:
            self._fetch_thread.join()

    def warn_no_replica(self, reason: str) -> None:
        """Warn once that the run has no in-memory replica, and why."""
        if not self._has_warned:
            self._has_warned = True
            cost = "So a lost worker will cost the steps since the last checkpoint."
            self._event_buffer.note(f"{reason} There is no in-memory replica. {cost}", "WARNING")

    def _fits(self, needs: Sequence[ReplicaNeed], holders: Sequence[int]) -> bool:
        """Return whether every machine has the memory for a replica, and warn if not."""
        if short := find_memory_shortage(needs, holders):
            needed, free = (f"{size / 1e9:.1f} GB" for size in short)
            self.warn_no_replica(
                f"An in-memory replica would take {needed} of a machine's {free} of free memory."
            )
        return short is None

    def _fetch(self, snapshot: SnapshotId, owners: Sequence[int]) -> None:
        """Copy these ranks' staging buffers into this worker's memory."""
        with self._peer_rpc.connect() as call:
            for owner in owners:
                self._buffers.fetch(RemoteBuffer(call, snapshot, owner, owner))

    def _fetch_in_background(self, snapshot: SnapshotId, owners: Sequence[int]) -> None:
        """Start a thread that copies these ranks' staging buffers into this worker's memory."""

        def fetch() -> None:
            with contextlib.suppress(GroupBrokenError):  # The training will notice too.
                self._fetch(snapshot, owners)

        self._fetch_thread = threading.Thread(target=fetch, name="raytrainer-replica", daemon=True)
        self._fetch_thread.start()
