"""Operations on Ray Data's blocks, which are Arrow tables or pandas data frames."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ray.data.block import BlockAccessor

Columns = dict[str, np.ndarray]


def length(table: Any) -> int:
    return int(BlockAccessor.for_block(table).num_rows())


def sliced(table: Any, start: int, stop: int) -> Any:
    """Return a view of these rows."""
    return BlockAccessor.for_block(table).slice(start, stop, copy=False)


def taken(table: Any, rows: np.ndarray) -> Any:
    """Return a copy of these rows."""
    return BlockAccessor.for_block(table).take(rows)


def to_numpy(tables: Sequence[Any]) -> Columns:
    """Concatenate tables into arrays, which may be read-only views."""
    if len(set(map(type, tables))) > 1:
        tables = [BlockAccessor.for_block(table).to_arrow() for table in tables]
    whole = BlockAccessor.for_block(tables[0])
    if len(tables) > 1:
        builder = whole.builder()
        for table in tables:
            builder.add_block(table)
        whole = BlockAccessor.for_block(builder.build())
    return dict(whole.to_batch_format("numpy"))


def digest(value: Any, found: int = 0) -> int:
    """Return a CRC of a column or a cell. It ignores the folders of paths, since data may move."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), found)
    if isinstance(value, np.ndarray | list | tuple | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            found = digest(item, found)
        return found
    if isinstance(value, str):
        is_path = value.startswith("/") or "://" in value[:12]
        value = (value.rpartition("/")[2] if is_path else value).encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value, found)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return digest(np.atleast_1d(np.asarray(value)), found)  # Such as a tensor or an image.
    has_address = " at 0x" in (text := ascii(value))
    return zlib.crc32((type(value).__name__ if has_address else text).encode(), found)
