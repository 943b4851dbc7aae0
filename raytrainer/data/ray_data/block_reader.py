"""Reads a Ray dataset's blocks on one rank, fetching only the rows that this rank needs."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.data.ray_data import ExecutionLostError, block_ops
from raytrainer.data.ray_data.cpu_budget import per_node_task_limit
from raytrainer.data.ray_data.data_coordinator import ExecutionRequest
from raytrainer.data.ray_data.execution import BlockInfo, BlockReply

_SELECTIONS_AT_ONCE = 4  # The row-selection tasks that may run on one node at a time.
_LOST_PROCESS_ERRORS = (
    ExecutionLostError,
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
)


@contextlib.contextmanager
def detect_lost_execution(name: str) -> Iterator[None]:
    """Convert a Ray error in the `with` block to `ExecutionLostError` if a process or node died.

    `name` identifies the Ray dataset in the message. Other errors pass through unchanged.
    """
    try:
        yield
    except exceptions.RayError as error:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        is_lost = isinstance(cause, _LOST_PROCESS_ERRORS)
        if not is_lost or getattr(cause, "actor_init_failed", False):
            raise
        reason = str(cause).strip().partition("\n")[0]
        raise ExecutionLostError(f"The execution of {name} was lost: {reason}") from error


class RankRows(NamedTuple):
    """Says which rows of a Ray dataset one rank reads, as a repeating boolean mask.

    The mask `pattern` starts at row number `origin` of the epoch.
    """

    origin: int
    pattern: np.ndarray

    def mask_for(self, block: BlockInfo) -> np.ndarray:
        """Return a boolean mask of the block's rows that belong to the rank."""
        rolled = np.roll(self.pattern, self.origin - block.start)
        length = block.stop - block.start
        return np.tile(rolled, -(-length // len(rolled)))[:length]


@ray.remote(num_cpus=0, resources=per_node_task_limit(_SELECTIONS_AT_ONCE, "select"))
def _select_rows(table: Any, packed_mask: np.ndarray, length: int) -> Any:
    """Return the masked rows of a block. This task runs on the node that holds the block."""
    _check_length(table, length)
    return block_ops.take_rows(table, np.flatnonzero(np.unpackbits(packed_mask)))


def _check_length(table: Any, length: int) -> None:
    """Raise `ExecutionLostError` if a Ray Data block does not have the expected `length` in rows.

    That can happen when Ray recomputes a lost block.
    """
    if block_ops.num_rows(table) != length:
        raise ExecutionLostError("Ray recomputed a lost block, and its number of rows changed")


class Block:
    """Gives one rank access to the rows of one Ray Data block.

    A block on this node is mapped from shared memory. For a block on another node, a task there
    selects the rows that this rank asks for, and only those rows cross the network.
    """

    def __init__(self, info: BlockInfo, node: str) -> None:
        self.info, self.start, self.stop = info, info.start, info.stop
        self._is_remote = bool(info.nodes) and node not in info.nodes
        self._ref = info.ref
        self._table: Any = None
        self._transfer: Any = None
        self._selected: np.ndarray | None = None  # The numbers of the rows in `_ref`, if not all.

    @property
    def is_fetched(self) -> bool:
        """Whether the rank's rows of this block have been fetched."""
        return self._table is not None

    def prefetch(self, rank_rows: RankRows) -> None:
        """Start to copy this rank's rows to this node, if the block is on another node.

        `rank_rows` says which rows those are, and replaces the selection of any earlier call.
        """
        if not self._is_remote or (self._table is not None and self._selected is None):
            return
        mask = rank_rows.mask_for(self.info)
        selected = None if mask.all() else self.start + np.flatnonzero(mask)
        previous = self._selected
        if previous is not None and selected is not None and np.array_equal(selected, previous):
            return
        self._table, self._selected = None, selected
        if mask.any():
            self._ref = self.info.ref if selected is None else self._launch_selection(mask)
            self._transfer = self._ref.future()  # This makes Ray bring the object to this node.

    def fetch(self) -> tuple[Any, np.ndarray | range]:
        """Wait for this rank's rows of the block. Return a table and its epoch-wide row numbers."""
        if self._table is None:
            table = ray.get(self._ref)
            if self._selected is None:
                _check_length(table, self.stop - self.start)
            self._table = table
        all_rows = range(self.start, self.stop)
        return self._table, all_rows if self._selected is None else self._selected

    def slice(self, start: int, stop: int) -> Any:
        """Return rows `start` to `stop` of the epoch, fetching them if they were not prefetched."""
        first = start - self.start
        if self._selected is not None:
            first, last = map(int, np.searchsorted(self._selected, (start, stop)))
            if last - first < stop - start:
                return self.take(np.arange(start, stop))
        return block_ops.slice_rows(self.fetch()[0], first, first + stop - start)

    def take(self, rows: np.ndarray) -> Any:
        """Return a table of the block's `rows`, given as ascending epoch-wide row numbers."""
        if not self._is_remote:
            return block_ops.take_rows(self.fetch()[0], rows - self.start)
        mask = np.zeros(self.stop - self.start, bool)
        mask[rows - self.start] = True
        return ray.get(self._launch_selection(mask))

    def _launch_selection(self, mask: np.ndarray) -> Any:
        """Launch a task on the block's node that returns only the rows for which `mask` is True.

        Return the task's `ObjectRef`.
        """
        on_block_node = NodeAffinitySchedulingStrategy(self.info.nodes[0], soft=True)
        task = _select_rows.options(scheduling_strategy=on_block_node)
        return task.remote(self.info.ref, np.packbits(mask), len(mask))


class BlockReader:
    """Holds the Ray Data blocks that one rank needs, and prefetches the blocks that follow.

    The blocks come from `coordinator`, the actor that executes the dataset for all ranks. Whenever
    that actor reports new rows, the `busy` context is entered to signal progress, so that a slow
    dataset is not taken for a hung worker.
    """

    def __init__(
        self,
        coordinator: Any,
        request: ExecutionRequest,
        rank: int,
        busy: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._coordinator, self.request, self._rank, self._busy = coordinator, request, rank, busy
        self._node = ray.get_runtime_context().get_node_id()
        self._blocks: deque[Block] = deque()
        self._rank_rows: RankRows | None = None
        self._pending_reply: Any = None
        self._released_until = 0  # The rows before this one have been released.
        self._received_until = 0  # The blocks before this row have been received or skipped.
        self._last_reply_start = 0  # The first row of the last reply's blocks.
        self._produced_rows, self._ended = 0, False

    def assign(self, rank_rows: RankRows) -> None:
        """Set which rows of the Ray dataset this rank reads, and start to prefetch those rows.

        This applies both to the blocks that have already arrived and to those that arrive later.
        """
        self._rank_rows = rank_rows
        for block in self._blocks:
            block.prefetch(rank_rows)

    def release(self, row: int) -> None:
        """Drop the Ray Data blocks that end before row number `row`, as they are no longer needed.

        Any such blocks that have not arrived yet will be skipped.
        """
        self._released_until = max(self._released_until, row)
        self._received_until = max(self._received_until, row)
        while self._blocks and self._blocks[0].stop <= row:
            self._blocks.popleft()

    def wait_for_rows(self, row: int) -> int:
        """Wait until the blocks with all dataset rows before row number `row` have arrived.

        Return `row`, or the epoch's number of rows if the dataset ends earlier.
        """
        while self._received_until < row and not self._ended:
            self._receive()
        return min(row, self._produced_rows) if self._ended else row

    def prefetch(self, row: int) -> None:
        """Request more blocks without waiting, if the reader is about to run out of dataset rows.

        `row` is the number of the next dataset row to be read. The request is made once `row` has
        reached the most recently received group of blocks.
        """
        if self._ended or row < self._last_reply_start:
            return
        self._request_blocks()
        if ray.wait([self._pending_reply], timeout=0)[0]:
            # An error is left for the step that needs these rows.
            with contextlib.suppress(exceptions.RayTaskError):
                self._receive()

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yield the received blocks that hold any of the rows from `start` to `stop`."""
        for block in self._blocks:
            if block.start >= stop:
                return
            if block.stop > start:
                yield block

    def slices(self, start: int, stop: int) -> list[Any]:
        """Return rows `start` to `stop`, as one table for each block that they span."""
        return [b.slice(max(start, b.start), min(stop, b.stop)) for b in self.blocks(start, stop)]

    def take(self, rows: np.ndarray) -> list[Any] | None:
        """Wait for the dataset rows with these ascending numbers, and return one table per block.

        Return None if the dataset ends before the last of `rows`.
        """
        if self.wait_for_rows(int(rows[-1]) + 1) <= rows[-1]:
            return None
        blocks = self.blocks(int(rows[0]), int(rows[-1]) + 1)
        parts = ((block, rows[(block.start <= rows) & (rows < block.stop)]) for block in blocks)
        return [block.take(block_rows) for block, block_rows in parts if len(block_rows)]

    def _request_blocks(self) -> None:
        """Ask the actor that executes the dataset for more blocks, unless a request is pending."""
        if self._pending_reply is None:
            self._pending_reply = self._coordinator.blocks.remote(
                self.request, self._rank, self._received_until
            )

    def _receive(self) -> None:
        """Wait for more blocks from the `DataCoordinator` actor, and prefetch this rank's rows."""
        self._request_blocks()
        reply: BlockReply = ray.get(self._pending_reply)
        if reply.rows > self._produced_rows:
            with self._busy():
                self._produced_rows = reply.rows
        self._pending_reply, self._ended = None, reply.ended
        blocks = [
            Block(info, self._node) for info in reply.blocks if info.stop > self._released_until
        ]
        if blocks:
            self._last_reply_start, self._received_until = blocks[0].start, blocks[-1].stop
        for block in blocks:
            self._blocks.append(block)
            if self._rank_rows is not None:
                block.prefetch(self._rank_rows)
