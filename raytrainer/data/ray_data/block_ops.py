"""Slices, converts and checksums Ray Data's blocks: Arrow tables or pandas data frames."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ray.data.block import BlockAccessor

Columns = dict[str, np.ndarray]


def num_rows(table: Any) -> int:
    """Return the number of rows in a block."""
    return int(BlockAccessor.for_block(table).num_rows())


def slice_rows(table: Any, start: int, stop: int) -> Any:
    """Return a view of a block's rows from `start` to `stop`."""
    return BlockAccessor.for_block(table).slice(start, stop, copy=False)


def take_rows(table: Any, rows: np.ndarray) -> Any:
    """Return a copy of a block's rows at the given indices."""
    return BlockAccessor.for_block(table).take(rows)


def to_numpy(tables: Sequence[Any]) -> Columns:
    """Concatenate blocks into one array for each column. The arrays may be read-only views."""
    if len(set(map(type, tables))) > 1:
        tables = [BlockAccessor.for_block(table).to_arrow() for table in tables]
    accessor = BlockAccessor.for_block(tables[0])
    if len(tables) > 1:
        builder = accessor.builder()
        for table in tables:
            builder.add_block(table)
        accessor = BlockAccessor.for_block(builder.build())
    return dict(accessor.to_batch_format("numpy"))


def digest(value: Any, crc: int = 0) -> int:
    """Return a CRC of a dataset column or of one value, continuing from `crc`.

    Of a string that is an absolute path or a URI, only the file name counts, since data may move.
    """
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), crc)
    if isinstance(value, np.ndarray | list | tuple | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            crc = digest(item, crc)
        return crc
    if isinstance(value, str):
        is_path = value.startswith("/") or "://" in value[:12]
        value = (value.rpartition("/")[2] if is_path else value).encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return digest(np.atleast_1d(np.asarray(value)), crc)  # It is a tensor or an image, say.
    has_address = " at 0x" in (text := ascii(value))
    return zlib.crc32((type(value).__name__ if has_address else text).encode(), crc)
