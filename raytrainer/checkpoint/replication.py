"""Backs up each rank's training state in a second rank's host memory, to survive a lost worker.

The backup is called an in-memory replica, and consists of a staging buffer for each rank. This
module decides when a replica is due, which rank holds each buffer, and whether the surviving
workers have a complete replica.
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
# The snapshot and the owner's rank of each staging buffer that one worker holds.
HeldBuffers = Sequence[tuple[SnapshotId, int]]
# Up to this buffer size, the last replica stays until the next is complete. Beyond it the next
# takes its memory, and a loss in those moments goes back to the checkpoint.
_SMALL_BYTES = 64 << 20


class ReplicaNeed(NamedTuple):
    """Holds the size of one rank's state and its machine's free memory.

    These decide which rank keeps a backup of the state in memory, and whether the backup fits.
    """

    machine: str
    size: int  # The bytes of its staging buffer.
    free: int  # The free bytes of its machine.
    reclaimable: int = 0  # The bytes in buffers that it is about to free.
    leaving: bool = False  # Whether the rank is about to leave the run.


def choose_holders(needs: Sequence[ReplicaNeed]) -> list[int]:
    """Return, for each rank, the rank that will keep a backup of its state in host memory.

    The choice prefers a rank that is not about to leave the run, and then a rank on another
    machine. Each rank holds one backup, unless ranks are leaving or one machine has most of the
    ranks. The remaining backups then go to the possible holders in turn, largest first.
    """
    staying = [rank for rank, need in enumerate(needs) if not need.leaving]
    by_machine: dict[str, list[int]] = defaultdict(list)
    for rank in staying or range(len(needs)):
        by_machine[needs[rank].machine].append(rank)
    ring, machine_ends = list[int](), {}
    for name, ranks in by_machine.items():
        ring += ranks
        machine_ends[name] = len(ring)

    def is_allowed(owner: int, holder: int) -> bool:
        return len(by_machine) == 1 or needs[holder].machine != needs[owner].machine

    # A machine's ranks are adjacent in the ring, so this shift leaves the machine if any shift can.
    largest = max(map(len, by_machine.values()))
    shift = min(largest, len(ring) - largest) or 1
    shifted = zip(ring, ring[shift:] + ring[:shift], strict=True)
    holders = {owner: holder for owner, holder in shifted if is_allowed(owner, holder)}
    remaining, turn = [rank for rank in range(len(needs)) if rank not in holders], 0
    for owner in sorted(remaining, key=lambda rank: -needs[rank].size):
        if not is_allowed(owner, ring[turn]):
            turn = machine_ends[needs[owner].machine] % len(ring)
        holders[owner], turn = ring[turn], (turn + 1) % len(ring)
    if len(ring) == 1 and remaining:  # Only ranks that leave can back up the one that stays.
        (last,) = ring
        holders[last] = min(remaining, key=lambda rank: needs[rank].machine == needs[last].machine)
    return [holders[rank] for rank in range(len(needs))]


def find_memory_shortage(
    needs: Sequence[ReplicaNeed], holders: Sequence[int]
) -> tuple[int, int] | None:
    """Find a machine with too little memory for the in-memory backups of the ranks' state.

    Return that machine's `(needed, free)` bytes, or None if the backups fit everywhere. `needs` has
    each rank's state size and free memory. `holders[rank]` is the rank that would back up `rank`.
    """
    needed_bytes: Counter[str] = Counter()
    for owner, (need, holder) in enumerate(zip(needs, holders, strict=True)):
        needed_bytes[need.machine] += need.size - need.reclaimable
        needed_bytes[needs[holder].machine] += need.size * (holder != owner)
    shortages = (
        need for need in needs if needed_bytes[need.machine] > _MAX_MEMORY_FRACTION * need.free
    )
    return next(((needed_bytes[need.machine], need.free) for need in shortages), None)


class ReplicationTimer:
    """Decides when to next back up the training state in other workers' memory.

    A backup falls due at the interval `every`, and never if that is None. The function `needed`
    says whether the run needs backups at present. A new timer is made whenever workers join or
    leave.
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
        """Restart the interval until the next backup of the training state in peers' memory.

        `cost` is the seconds that the last backup took. An interval that is given as a time is
        lengthened if needed, so that backups take only a small part of the training time.
        """
        seconds = self._every.seconds if self._every else None
        self._deadline = self._clock() + (
            max(seconds, _INTERVAL_PER_COST * cost) if seconds else math.inf
        )
        self._step, self._epoch = self._progress.step, self._progress.epoch

    def expire(self) -> None:
        """Make a new in-memory replica of the training state due at once.

        Use this after a change of workers, since one that has left may have held the old replica.
        """
        self._deadline = -math.inf if self._every else math.inf

    def is_due(self, *, ahead: int = 0, busy: bool = False) -> bool:
        """Return whether an in-memory backup of the training state is due in `ahead` steps.

        `ahead=0` means now. Pass `busy` while a checkpoint is still being written. Elapsed time
        then does not make a backup due, but an interval in steps or epochs still does.
        """
        every, progress = self._every, self._progress
        if every is None or progress.step + ahead == self._step or not self._needed():
            return False
        has_epochs_passed = (
            every.epochs is not None
            and progress.epoch // every.epochs > self._epoch // every.epochs
        )
        has_elapsed = not busy and self._clock() >= self._deadline
        return (
            is_multiple_of(progress.step + ahead, every.steps) or has_epochs_passed or has_elapsed
        )


class Replica(NamedTuple):
    """Locates a complete backup of the training state in the workers' host memory.

    The backup consists of buffers with one rank's state each, and any rank may hold a buffer.
    """

    snapshot: SnapshotId
    holders: dict[int, int]  # Maps each buffer's owner to the rank that holds the buffer.


def find_newest_replica(buffers_by_rank: Sequence[HeldBuffers]) -> Replica | None:
    """Return the newest complete backup of the training state in the workers' memory, or None.

    `buffers_by_rank` lists the buffers that each rank holds. A backup is complete if each of its
    buffers is held by some rank.
    """
    holders_by_snapshot: dict[SnapshotId, dict[int, int]] = defaultdict(dict)
    for rank, buffers in enumerate(buffers_by_rank):
        for snapshot, owner in buffers:
            holders_by_snapshot[snapshot][owner] = rank
    complete = [
        snapshot
        for snapshot, holders in holders_by_snapshot.items()
        if len(holders) == snapshot.buffer_count
    ]
    return Replica(max(complete), holders_by_snapshot[max(complete)]) if complete else None


class Replicator:
    """Copies each rank's state into a second rank's host memory, to survive a lost worker.

    One `Replicator` stays in use when workers join or leave.
    """

    def __init__(
        self,
        peer_rpc: PeerRpc,
        buffers: StagingBuffers,
        machine_name: str,
        event_buffer: EventBuffer,
    ) -> None:
        self._peer_rpc, self._buffers = peer_rpc, buffers
        self._machine, self._event_buffer = machine_name, event_buffer
        self._fetch_thread: threading.Thread | None = None
        self._has_warned = False
        self.is_active = False  # Whether the last snapshot was replicated, as the next will be.

    def stage(
        self, snapshot: SnapshotId, contents: RankContents, *, as_replica: bool, leaving: bool
    ) -> bool:
        """Copy each rank's training state to its host memory, and back it up on a second rank.

        This is a collective. `as_replica` means that the copy is wanted only as a backup, not for a
        checkpoint, and it turns backups on. A copy for a checkpoint is backed up only if backups
        are already on. `leaving` says that this rank is about to leave the run, and so should hold
        no other rank's backup.

        Return False, having copied nothing, if `as_replica` is set and there is too little free
        memory for the backups. Otherwise return True.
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
        """Wait until this rank has finished fetching backups of other ranks' state."""
        if self._fetch_thread is not None:
            self._fetch_thread.join()

    def warn_no_replica(self, reason: str) -> None:
        """Warn once that the training state has no backup in other workers' memory, and why."""
        if not self._has_warned:
            self._has_warned = True
            cost = "So a lost worker will cost the steps since the last checkpoint."
            self._event_buffer.note(f"{reason} There is no in-memory replica. {cost}", "WARNING")

    def _fits(self, needs: Sequence[ReplicaNeed], holders: Sequence[int]) -> bool:
        """Return whether every machine has room for the ranks' in-memory backups. Warn if not.

        `needs` has each rank's state size and free memory. `holders[rank]` is the rank that would
        keep the backup of `rank`.
        """
        if shortage := find_memory_shortage(needs, holders):
            needed, free = (f"{size / 1e9:.1f} GB" for size in shortage)
            self.warn_no_replica(
                f"An in-memory replica would take {needed} of a machine's {free} of free memory."
            )
        return shortage is None

    def _fetch(self, snapshot: SnapshotId, owners: Sequence[int]) -> None:
        """Back up the training state of the ranks `owners` in this worker's host memory, by RPC."""
        with self._peer_rpc.connect() as call:
            for owner in owners:
                self._buffers.fetch(RemoteBuffer(call, snapshot, owner, owner))

    def _fetch_in_background(self, snapshot: SnapshotId, owners: Sequence[int]) -> None:
        """Start a thread that backs up the ranks `owners` by copying their state to this worker."""

        def fetch() -> None:
            with contextlib.suppress(GroupBrokenError):  # The training will notice too.
                self._fetch(snapshot, owners)

        self._fetch_thread = threading.Thread(target=fetch, name="raytrainer-replica", daemon=True)
        self._fetch_thread.start()
