"""Takes the snapshots, and keeps one as a spare copy where a worker holds what no other does."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raytrainer import machine
from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.switchboard import PeerRpc
from raytrainer.control.sparing import ReplicaNeed, choose_holders, shortage
from raytrainer.parallel.parallelism import DataParallel
from raytrainer.record.outbox import EventBuffer
from raytrainer.state import stored
from raytrainer.state.shelves import RankContents, RemoteBuffer, SnapshotId, StagingBuffers
from raytrainer.state.train_state import TrainState

Held = Sequence[tuple[SnapshotId, int]]  # One worker's shelves, each with its owner.

# Up to this size of a shelf, the last spare copy stays until the next is whole. Beyond it the next
# takes its memory, and a loss in those moments goes back to the checkpoint.
_SMALL_BYTES = 64 << 20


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
        group, packed = parallel.group, RankContents(stored.own_part(state, parallel))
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
        needs = group.gather(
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
        group.gather(None)  # From now on each may read the others' shelves.
        if self.sparing and (spare or small):
            self._fetch(label, wards)
            group.gather(None)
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
