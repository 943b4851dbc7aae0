"""Executes a dataset once, into a queue of blocks that each rank reads at its own pace."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from ray.data import DataContext
from ray.experimental import get_object_locations

from raytrainer.data.ray_data import ExecutionLostError
from raytrainer.data.ray_data.cpu_budget import CpuBudget

_POLL_SECONDS = 1.0
_STARVED_SECONDS = 5.0
# These limit the blocks that wait for the fastest rank: two of any size, or more small ones.
_AHEAD_BLOCKS, _AHEAD_BYTES = 64, 32 << 20
_INLINE_BYTES = 64 << 10  # Ray keeps a smaller block with its owner, and not on a node.


class BlockInfo(NamedTuple):
    """Refers to the Ray Data block that holds rows `start` to `stop` of an epoch."""

    ref: Any
    start: int
    stop: int
    size: int  # In bytes.
    nodes: list[str]  # The ids of the nodes that have a copy.


class BlockReply(NamedTuple):
    """Holds references to a rank's next Ray Data blocks, and the dataset's progress so far."""

    blocks: list[BlockInfo]
    rows: int  # The number of rows that the execution has produced so far.
    ended: bool  # No block follows these.


class Execution:
    """Runs a Ray dataset in a background thread, keeping each block until all ranks are past it."""

    def __init__(self, dataset: Any, ranks: int) -> None:
        self._budget = CpuBudget()
        self._blocks: deque[BlockInfo] = deque()
        self._cursors = [0] * ranks  # The row that each rank last asked for.
        self._rows = self._furthest_row = 0
        self._ended = self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._last_check_time = time.monotonic()
        self._budget.apply(dataset)
        DataContext._set_current(dataset.context)
        self._thread = threading.Thread(target=self._run, args=(dataset,), daemon=True)
        self._thread.start()

    def next_blocks(self, rank: int, row: int) -> BlockReply:
        """Return the dataset's next few blocks for `rank`, starting with the block that has `row`.

        The reply has no blocks if none is ready after a short wait. If the dataset has failed, its
        error is raised once the blocks from before the failure are used up.
        """
        with self._changed:
            self._cursors[rank], self._furthest_row = row, max(self._furthest_row, row)
            self._release_consumed()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._rows > row or self._ended, _POLL_SECONDS)
            blocks = _limit_to_prefetch([block for block in self._blocks if block.stop > row])
            if blocks:
                self._furthest_row = max(self._furthest_row, blocks[-1].stop)
                self._changed.notify_all()
            elif self._error is not None:
                raise self._error
            elif not self._ended:
                self._check_cpus()
            is_last = not blocks or blocks[-1].stop == self._rows
            return BlockReply(blocks, self._rows, self._ended and is_last and self._error is None)

    def close(self) -> None:
        """Stop the execution and drop its blocks. Further requests raise `ExecutionLostError`."""
        with self._changed:
            # The error keeps a rank from mistaking a closed execution for the end of the data.
            self._closed, self._error = True, ExecutionLostError("The execution was closed")
            self._blocks.clear()
            self._changed.notify_all()
        self._thread.join(_POLL_SECONDS)  # A thread that is still busy ends at its next block.

    def _run(self, dataset: Any) -> None:
        """Execute the dataset and queue its blocks, until the data ends or `close` is called.

        This runs in the background thread.
        """
        error = None
        try:
            for bundle in dataset._execute_to_iterator()[0]:
                if not self._add_bundle(bundle):
                    break
        except BaseException as raised:
            error = raised
        with self._changed:
            self._error, self._ended = self._error or error, True
            self._changed.notify_all()
        if (executor := dataset._current_executor) is not None:
            executor.shutdown(force=False)

    def _add_bundle(self, bundle: Any) -> bool:
        """Queue the blocks of a Ray Data `RefBundle`, then wait until the ranks need more blocks.

        Return whether to go on, which is False once `close` has been called.
        """
        pairs = [p for p in zip(bundle.block_refs, bundle.metadata, strict=True) if p[1].num_rows]
        large = [ref for ref, metadata in pairs if metadata.size_bytes > _INLINE_BYTES]
        locations = get_object_locations(large) if large else {}
        with self._changed:
            for ref, metadata in pairs:
                nodes = locations.get(ref, {}).get("node_ids", [])
                start, self._rows = self._rows, self._rows + metadata.num_rows
                self._blocks.append(BlockInfo(ref, start, self._rows, metadata.size_bytes, nodes))
            self._release_consumed()
            self._last_check_time = time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or self._has_room())
            return not self._closed

    def _has_room(self) -> bool:
        """Return whether the dataset may produce more blocks without running too far ahead.

        It may while the queued blocks that no rank has reached yet are below the prefetch limit.
        """
        return not _fills_prefetch(
            [block for block in self._blocks if block.stop > self._furthest_row]
        )

    def _release_consumed(self) -> None:
        """Remove from the queue the Ray Data blocks that every rank has finished reading."""
        slowest = min(self._cursors)
        while self._blocks and self._blocks[0].stop <= slowest:
            self._blocks.popleft()

    def _check_cpus(self) -> None:
        """Raise `ExecutionLostError` if the Ray dataset's tasks cannot get the CPUs they need.

        That happens when new placement groups have reserved those CPUs. The check runs at most once
        every `_STARVED_SECONDS`.
        """
        if time.monotonic() - self._last_check_time > _STARVED_SECONDS:
            self._last_check_time = time.monotonic()
            if self._budget.is_starved():
                self._error = ExecutionLostError("Placement groups have taken its CPUs")
                raise self._error


def _fills_prefetch(blocks: list[BlockInfo]) -> bool:
    """Return whether the blocks reach the prefetch limit, in number or in bytes."""
    is_large = len(blocks) >= 2 and sum(block.size for block in blocks) >= _AHEAD_BYTES
    return is_large or len(blocks) >= _AHEAD_BLOCKS


def _limit_to_prefetch(blocks: list[BlockInfo]) -> list[BlockInfo]:
    """Return the leading Ray Data `blocks`, up to the number or bytes that a rank may prefetch.

    More blocks than that can be waiting, since a materialized dataset delivers all its blocks at
    once.
    """
    counts = range(1, min(len(blocks), _AHEAD_BLOCKS) + 1)
    return blocks[: next((n for n in counts if _fills_prefetch(blocks[:n])), len(blocks))]
