"""One execution of a dataset, as a list of blocks that the ranks go through at their own pace."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from ray.data import DataContext
from ray.experimental import get_object_locations

from raytrainer.data.ray_data import StreamLostError
from raytrainer.data.ray_data.cpu_budget import CpuBudget

_POLL_SECONDS = 1.0
_STARVED_SECONDS = 5.0
# The blocks that wait for the fastest rank: two of any size, or more small ones.
_AHEAD_BLOCKS, _AHEAD_BYTES = 64, 32 << 20
_INLINE_BYTES = 64 << 10  # Ray keeps a smaller block with its owner, and not on a node.


class BlockInfo(NamedTuple):
    """A reference to the block that holds rows `start` to `stop` of the execution."""

    ref: Any
    start: int
    stop: int
    size: int  # In bytes.
    nodes: list[str]  # Those that have a copy.


class BlockReply(NamedTuple):
    blocks: list[BlockInfo]
    rows: int  # Those that the execution has produced so far.
    ended: bool  # No block follows these.


class Execution:
    """Runs in a thread of its own. It keeps a block until every rank has asked for a later one."""

    def __init__(self, dataset: Any, ranks: int) -> None:
        self._budget = CpuBudget()
        self._blocks: deque[BlockInfo] = deque()
        self._cursors = [0] * ranks
        self._rows = self._taken = 0
        self._ended = self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._checked = time.monotonic()
        self._budget.apply(dataset)
        DataContext._set_current(dataset.context)
        self._thread = threading.Thread(target=self._run, args=(dataset,), daemon=True)
        self._thread.start()

    def after(self, rank: int, row: int) -> BlockReply:
        """Return the blocks from the one that holds `row` on, or none if they take a while.

        It raises the dataset's error once the blocks before that are used up.
        """
        with self._changed:
            self._cursors[rank], self._taken = row, max(self._taken, row)
            self._release()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._rows > row or self._ended, _POLL_SECONDS)
            blocks = _first_few([block for block in self._blocks if block.stop > row])
            if blocks:
                self._taken = max(self._taken, blocks[-1].stop)
                self._changed.notify_all()
            elif self._error is not None:
                raise self._error
            elif not self._ended:
                self._check_cpus()
            is_last = not blocks or blocks[-1].stop == self._rows
            return BlockReply(blocks, self._rows, self._ended and is_last and self._error is None)

    def close(self) -> None:
        with self._changed:
            # No rank may take an execution that was broken off for the end of the data.
            self._closed, self._error = True, StreamLostError("Its pass has been ended")
            self._blocks.clear()
            self._changed.notify_all()
        self._thread.join(_POLL_SECONDS)  # Else it ends when its next block comes.

    def _run(self, dataset: Any) -> None:
        error = None
        try:
            for bundle in dataset._execute_to_iterator()[0]:
                if not self._add(bundle):
                    break
        except BaseException as raised:
            error = raised
        with self._changed:
            self._error, self._ended = self._error or error, True
            self._changed.notify_all()
        if (executor := dataset._current_executor) is not None:
            executor.shutdown(force=False)

    def _add(self, bundle: Any) -> bool:
        """Add a bundle's blocks, and wait until more are needed. Returns False if closed."""
        pairs = [p for p in zip(bundle.block_refs, bundle.metadata, strict=True) if p[1].num_rows]
        large = [ref for ref, about in pairs if about.size_bytes > _INLINE_BYTES]
        places = get_object_locations(large) if large else {}
        with self._changed:
            for ref, about in pairs:
                nodes = places.get(ref, {}).get("node_ids", [])
                start, self._rows = self._rows, self._rows + about.num_rows
                self._blocks.append(BlockInfo(ref, start, self._rows, about.size_bytes, nodes))
            self._release()
            self._checked = time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or self._has_room())
            return not self._closed

    def _has_room(self) -> bool:
        return not _is_plenty([block for block in self._blocks if block.stop > self._taken])

    def _release(self) -> None:
        slowest = min(self._cursors)
        while self._blocks and self._blocks[0].stop <= slowest:
            self._blocks.popleft()

    def _check_cpus(self) -> None:
        if time.monotonic() - self._checked > _STARVED_SECONDS:
            self._checked = time.monotonic()
            if self._budget.is_starved():
                self._error = StreamLostError("Placement groups have taken its CPUs")
                raise self._error


def _is_plenty(blocks: list[BlockInfo]) -> bool:
    is_large = len(blocks) >= 2 and sum(block.size for block in blocks) >= _AHEAD_BYTES
    return is_large or len(blocks) >= _AHEAD_BLOCKS


def _first_few(blocks: list[BlockInfo]) -> list[BlockInfo]:
    """Limit what a rank fetches ahead. A materialized dataset comes as one bundle."""
    counts = range(1, min(len(blocks), _AHEAD_BLOCKS) + 1)
    return blocks[: next((n for n in counts if _is_plenty(blocks[:n])), len(blocks))]
