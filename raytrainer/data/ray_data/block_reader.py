"""One rank's way through a pass. It learns of every block, and fetches only its own rows."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.data.ray_data import StreamLostError, block_ops
from raytrainer.data.ray_data.coordinator import ExecutionRequest
from raytrainer.data.ray_data.cpu_budget import at_most
from raytrainer.data.ray_data.execution import BlockInfo, BlockReply

_SELECTIONS_AT_ONCE = 4  # On each node.
_LOSSES = (
    StreamLostError,
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
)


@contextlib.contextmanager
def losses_of(name: str) -> Iterator[None]:
    """Raise `StreamLostError` in place of an error that a lost process or node has caused."""
    try:
        yield
    except exceptions.RayError as error:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        if not isinstance(cause, _LOSSES) or getattr(cause, "actor_init_failed", False):
            raise
        reason = str(cause).strip().partition("\n")[0]
        raise StreamLostError(f"The execution of {name} was lost: {reason}") from error


class RankRows(NamedTuple):
    """A rank's rows: those where `pattern` is true, if it is repeated from row `origin` on."""

    origin: int
    pattern: np.ndarray

    def of(self, block: BlockInfo) -> np.ndarray:
        """Return a mask of the block's rows."""
        turned = np.roll(self.pattern, self.origin - block.start)
        length = block.stop - block.start
        return np.tile(turned, -(-length // len(turned)))[:length]


@ray.remote(num_cpus=0, resources=at_most(_SELECTIONS_AT_ONCE, "select"))
def _select(table: Any, packed_mask: np.ndarray, length: int) -> Any:
    _check_length(table, length)
    return block_ops.taken(table, np.flatnonzero(np.unpackbits(packed_mask)))


def _check_length(table: Any, length: int) -> None:
    if block_ops.length(table) != length:
        raise StreamLostError("A block has other rows since Ray computed it again")


class Block:
    """One block on one rank.

    A block on this node is mapped from shared memory. From one on another node, a task there
    selects the rows that this rank asks for, and only those cross the network.
    """

    def __init__(self, info: BlockInfo, node: str) -> None:
        self.info, self.start, self.stop = info, info.start, info.stop
        self._is_remote = bool(info.nodes) and node not in info.nodes
        self._ref = info.ref
        self._table: Any = None
        self._arrival: Any = None
        self._selected: np.ndarray | None = None  # The numbers of the rows in `_ref`, if not all.

    @property
    def is_fetched(self) -> bool:
        return self._table is not None

    def prefetch(self, share: RankRows) -> None:
        """Start to fetch the rank's rows, in place of those of an earlier share."""
        if not self._is_remote or (self._table is not None and self._selected is None):
            return
        mask = share.of(self.info)
        selected = None if mask.all() else self.start + np.flatnonzero(mask)
        before = self._selected
        if before is not None and selected is not None and np.array_equal(selected, before):
            return
        self._table, self._selected = None, selected
        if mask.any():
            self._ref = self.info.ref if selected is None else self._selection(mask)
            self._arrival = self._ref.future()  # It makes Ray bring the object to this node.

    def fetched(self) -> tuple[Any, np.ndarray | range]:
        """Return the rank's table, and its rows' numbers in the pass."""
        if self._table is None:
            table = ray.get(self._ref)
            if self._selected is None:
                _check_length(table, self.stop - self.start)
            self._table = table
        whole = range(self.start, self.stop)
        return self._table, whole if self._selected is None else self._selected

    def slice(self, start: int, stop: int) -> Any:
        """Return rows `start` to `stop` of the pass. Any beyond the share are fetched now."""
        first = start - self.start
        if self._selected is not None:
            first, last = map(int, np.searchsorted(self._selected, (start, stop)))
            if last - first < stop - start:
                return self.take(np.arange(start, stop))
        return block_ops.sliced(self.fetched()[0], first, first + stop - start)

    def take(self, rows: np.ndarray) -> Any:
        """Return these rows of the pass, which are in ascending order."""
        if not self._is_remote:
            return block_ops.taken(self.fetched()[0], rows - self.start)
        mask = np.zeros(self.stop - self.start, bool)
        mask[rows - self.start] = True
        return ray.get(self._selection(mask))

    def _selection(self, mask: np.ndarray) -> Any:
        there = NodeAffinitySchedulingStrategy(self.info.nodes[0], soft=True)
        task = _select.options(scheduling_strategy=there)
        return task.remote(self.info.ref, np.packbits(mask), len(mask))


class BlockReader:
    """Holds the blocks from the last `release` on, and asks the coordinator ahead for more.

    `busy` is entered whenever a wait has seen the execution advance, so that it is no stall.
    """

    def __init__(
        self,
        coordinator: Any,
        of: ExecutionRequest,
        rank: int,
        busy: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._coordinator, self.of, self._rank, self._busy = coordinator, of, rank, busy
        self._node = ray.get_runtime_context().get_node_id()
        self._blocks: deque[Block] = deque()
        self._share: RankRows | None = None
        self._call: Any = None
        self.first = 0  # The rows before it are released.
        self._known = 0  # The blocks before this row have been received or skipped.
        self._newest = 0  # Where the blocks of the last reply begin.
        self._produced, self._ended = 0, False

    def assign(self, share: RankRows) -> None:
        """Fetch this share of each block from now on."""
        self._share = share
        for block in self._blocks:
            block.prefetch(share)

    def release(self, row: int) -> None:
        """Let go of the blocks before `row`. Those that have not come yet are skipped."""
        self.first, self._known = max(self.first, row), max(self._known, row)
        while self._blocks and self._blocks[0].stop <= row:
            self._blocks.popleft()

    def reach(self, row: int) -> int:
        """Wait for the blocks before `row`. Returns it, or the pass's length if that is less."""
        while self._known < row and not self._ended:
            self._receive()
        return min(row, self._produced) if self._ended else row

    def look_ahead(self, row: int) -> None:
        """Ask for more blocks once `row` lies in the newest, and take them in if they have come."""
        if self._ended or row < self._newest:
            return
        self._ask()
        if ray.wait([self._call], timeout=0)[0]:
            with contextlib.suppress(exceptions.RayTaskError):  # For the step that needs the rows.
                self._receive()

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yield the blocks that hold any of these rows, which have been reached."""
        for block in self._blocks:
            if block.start >= stop:
                return
            if block.stop > start:
                yield block

    def slices(self, start: int, stop: int) -> list[Any]:
        return [b.slice(max(start, b.start), min(stop, b.stop)) for b in self.blocks(start, stop)]

    def take(self, rows: np.ndarray) -> list[Any] | None:
        """Skip to these ascending rows and return them, or None if the pass ends before."""
        if self.reach(int(rows[-1]) + 1) <= rows[-1]:
            return None
        blocks = self.blocks(int(rows[0]), int(rows[-1]) + 1)
        parts = ((block, rows[(block.start <= rows) & (rows < block.stop)]) for block in blocks)
        return [block.take(own) for block, own in parts if len(own)]

    def _ask(self) -> None:
        if self._call is None:
            self._call = self._coordinator.blocks.remote(self.of, self._rank, self._known)

    def _receive(self) -> None:
        self._ask()
        reply: BlockReply = ray.get(self._call)
        if reply.rows > self._produced:
            with self._busy():
                self._produced = reply.rows
        self._call, self._ended = None, reply.ended
        blocks = [Block(info, self._node) for info in reply.blocks if info.stop > self.first]
        if blocks:
            self._newest, self._known = blocks[0].start, blocks[-1].stop
        for block in blocks:
            self._blocks.append(block)
            if self._share is not None:
                block.prefetch(self._share)
