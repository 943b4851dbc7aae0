"""Digests of a few rows of an epoch, which show whether another execution has the same order.

Each column has its own digest. So a random augmentation of one column does no harm, as long as
another, such as the label or an id, shows that the rows are the same.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from raytrainer.data.ray_data import block_ops
from raytrainer.data.ray_data.block_reader import Block, BlockReader

_LEAST_ROWS, _MOST_ROWS, _MOST_BYTES = 32, 256, 8 << 20


class RowDigest(NamedTuple):
    """`columns` maps the digest of each column's name to that of its values in `rows`."""

    rows: list[int]
    columns: dict[int, int]


class _Used(NamedTuple):
    """A table that this rank has read from. It stays readable if its coordinator dies."""

    block: Block
    table: Any
    rows: np.ndarray | range


class OrderChecker:
    """One rank's marks: of the first blocks that it has used in an epoch, and of the latest."""

    def __init__(self, epoch: int, stored: list[Any] | None = None) -> None:
        self.epoch = epoch
        marks = [RowDigest(*each) for each in stored or ()]
        self._first, self._last = marks[:-1], marks[-1:]  # Each has one at most.
        self._latest: deque[_Used] = deque()
        self._is_stale = False

    def note(self, block: Block) -> None:
        """This rank has read rows from the block."""
        if self._latest and block.start <= self._latest[-1].block.start:
            return
        self._latest.append(_Used(block, *block.fetched()))
        self._is_stale = True
        while sum(len(each.rows) for each in islice(self._latest, 1, None)) >= _MOST_ROWS:
            self._first = self._first or [_mark(list(self._latest))]
            self._latest.popleft()

    def all(self) -> list[RowDigest]:
        """Return them in the order of their rows. It waits for nothing."""
        if self._is_stale:
            self._last, self._is_stale = [_mark(list(self._latest))], False
        return self._first + self._last

    def are_in(self, reader: BlockReader, start: int) -> bool:
        """Whether a new pass has the marked rows. It releases no row from `start` on."""
        for mark in sorted(self.all()):
            reader.release(min(mark.rows[0], start))
            if (found := reader.take(np.array(mark.rows))) is None:
                return False
            columns = {
                block_ops.digest(name): each for name, each in block_ops.to_numpy(found).items()
            }
            same = [
                c for name, c in columns.items() if block_ops.digest(c) == mark.columns.get(name)
            ]
            # A column that has one value throughout would be the same for any rows.
            varies = any(len(set(map(block_ops.digest, column))) > 1 for column in same)
            is_equal = len(same) == len(columns.keys() & mark.columns.keys()) > 0
            if not (is_equal or varies):
                return False
        return True


def _mark(used: list[_Used]) -> RowDigest:
    """Mark rows that are spread evenly over these tables."""
    info = used[-1].block.info
    fitting = _MOST_BYTES * (info.stop - info.start) // max(info.size, 1)
    held = sum(len(each.rows) for each in used)
    stride = -(-held // min(max(fitting, _LEAST_ROWS), _MOST_ROWS))
    rows = [int(row) for each in used for row in each.rows[::stride]]
    parts = [block_ops.taken(each.table, np.arange(0, len(each.rows), stride)) for each in used]
    columns = block_ops.to_numpy(parts).items()
    return RowDigest(
        rows, {block_ops.digest(name): block_ops.digest(each) for name, each in columns}
    )
