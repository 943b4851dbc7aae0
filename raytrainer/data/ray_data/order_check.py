"""Checks that a new execution of a dataset has the same row order, by digests of a few rows.

Each column has its own digest. So a random augmentation of one column does no harm, as long as
another column, such as the label or an id, shows that the rows are the same.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from raytrainer.data.ray_data import block_ops
from raytrainer.data.ray_data.block_reader import Block, BlockReader

_MIN_ROWS, _MAX_ROWS, _MAX_BYTES = 32, 256, 8 << 20


class RowDigest(NamedTuple):
    """Holds the row numbers of a few dataset rows, and a digest of each column over those rows.

    `columns` is keyed by the digest of the column's name.
    """

    rows: list[int]
    columns: dict[int, int]


class _UsedBlock(NamedTuple):
    """Holds the rows that this rank fetched from a Ray Data block, so that they can be digested.

    They stay readable even if the actor that executes the dataset is lost.
    """

    block: Block
    table: Any
    rows: np.ndarray | range


class OrderChecker:
    """Verifies that a Ray dataset gives its rows in the same order when it is executed again.

    For that it keeps digests of the first and the latest rows that one rank has read in an epoch.
    """

    def __init__(self, epoch: int, stored: list[Any] | None = None) -> None:
        self.epoch = epoch
        digests = [RowDigest(*fields) for fields in stored or ()]
        # Each of these lists has one item at most.
        self._first_digest, self._last_digest = digests[:-1], digests[-1:]
        self._recent_blocks: deque[_UsedBlock] = deque()
        self._is_stale = False

    def record_block(self, block: Block) -> None:
        """Include this rank's rows of `block` in the digests that later verify the row order."""
        if self._recent_blocks and block.start <= self._recent_blocks[-1].block.start:
            return
        self._recent_blocks.append(_UsedBlock(block, *block.fetch()))
        self._is_stale = True
        while sum(len(used.rows) for used in islice(self._recent_blocks, 1, None)) >= _MAX_ROWS:
            self._first_digest = self._first_digest or [_digest_rows(list(self._recent_blocks))]
            self._recent_blocks.popleft()

    def digests(self) -> list[RowDigest]:
        """Return the digests of the first and of the latest dataset rows read, in that order.

        They are computed from rows that were already fetched, so this never waits for Ray.
        """
        if self._is_stale:
            self._last_digest, self._is_stale = [_digest_rows(list(self._recent_blocks))], False
        return self._first_digest + self._last_digest

    def matches(self, reader: BlockReader, start: int) -> bool:
        """Return whether a new execution of the Ray dataset gives its rows in the same order.

        The rows whose digests were recorded are fetched again through `reader`, and compared. This
        advances `reader`, but keeps the rows from row number `start` on available.
        """
        for expected in sorted(self.digests()):
            reader.release(min(expected.rows[0], start))
            if (tables := reader.take(np.array(expected.rows))) is None:
                return False
            columns = {
                block_ops.digest(name): values
                for name, values in block_ops.to_numpy(tables).items()
            }
            matching = [
                column
                for name, column in columns.items()
                if block_ops.digest(column) == expected.columns.get(name)
            ]
            # A column that has one value throughout would be the same for any rows.
            varies = any(len(set(map(block_ops.digest, column))) > 1 for column in matching)
            is_equal = len(matching) == len(columns.keys() & expected.columns.keys()) > 0
            if not (is_equal or varies):
                return False
        return True


def _digest_rows(blocks: list[_UsedBlock]) -> RowDigest:
    """Digest each column of a few rows, chosen evenly from the given Ray Data blocks."""
    info = blocks[-1].block.info
    affordable_rows = _MAX_BYTES * (info.stop - info.start) // max(info.size, 1)
    num_rows = sum(len(used.rows) for used in blocks)
    stride = -(-num_rows // min(max(affordable_rows, _MIN_ROWS), _MAX_ROWS))
    rows = [int(row) for used in blocks for row in used.rows[::stride]]
    parts = [
        block_ops.take_rows(used.table, np.arange(0, len(used.rows), stride)) for used in blocks
    ]
    columns = block_ops.to_numpy(parts).items()
    return RowDigest(
        rows, {block_ops.digest(name): block_ops.digest(values) for name, values in columns}
    )
