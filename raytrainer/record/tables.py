"""A table that only grows, kept as numbered Parquet files of a fixed length."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer import limits
from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Files

ROWS_PER_FILE = 10_000

SCHEMAS = {
    layout.STEPS: pa.schema(
        {
            "step": pa.int64(),
            "epoch": pa.int64(),
            "time": pa.float64(),
            "loss": pa.float64(),
            "lr": pa.float64(),
            "grad_norm": pa.float64(),
            "samples": pa.int64(),
            "samples_per_second": pa.float64(),
            "skipped": pa.bool_(),
        }
    ),
    layout.SYSTEM: pa.schema(
        {"step": pa.int64(), "time": pa.float64(), "name": pa.string(), "value": pa.float64()}
    ),
}


def read_table(run: Files, folder: str, start: int = 0, files: int | None = None) -> pa.Table:
    """The rows from number `start` on, out of at most `files` files."""
    first, skip = divmod(start, ROWS_PER_FILE)
    numbers = [number for number in _numbers(run, folder) if number >= first][:files]
    parts = [_read(run, folder, number) for number in numbers]
    if not parts:
        return pa.Table.from_batches([], SCHEMAS[folder])
    return pa.concat_tables(parts).slice(skip)


class TableWriter:
    """Rewrites the last file whole, so that a kill never leaves half a row."""

    def __init__(self, run: Files, folder: str) -> None:
        self._run, self._folder = run, folder
        self._number = max(_numbers(run, folder), default=0)
        self.tail = read_table(run, folder, self._number * ROWS_PER_FILE)

    def append(self, rows: Sequence[Sequence[Any]]) -> None:
        """Store `rows`. After an error, the next call stores them with its own."""
        schema = SCHEMAS[self._folder]
        if rows:
            columns = [pa.array(c, f.type) for c, f in zip(zip(*rows), schema)]  # noqa: B905
            added = pa.table(columns, schema=schema)
            self.tail = pa.concat_tables([self.tail, added]).combine_chunks()
        while True:
            sink = pa.BufferOutputStream()
            pq.write_table(self.tail.slice(0, ROWS_PER_FILE), sink, use_dictionary=False)
            self._run.write(_name(self._folder, self._number), sink.getvalue().to_pybytes())
            if self.tail.num_rows <= ROWS_PER_FILE:
                return
            self.tail, self._number = self.tail.slice(ROWS_PER_FILE), self._number + 1


def read_history(run: Files) -> list[dict[str, Any]]:
    """The history's rows, each with the `time` at which it was first recorded."""
    try:
        lines = run.read(layout.HISTORY, limits.STATE_BYTES).splitlines()
        return [dict(json.loads(line)) for line in lines]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{run / layout.HISTORY} is damaged: {error}") from None


def _name(folder: str, number: int) -> str:
    return f"{folder}/{number:06d}.parquet"


def _numbers(run: Files, folder: str) -> list[int]:
    stems = (name.removesuffix(".parquet") for name in run.names(folder))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _read(run: Files, folder: str, number: int) -> pa.Table:
    name = _name(folder, number)
    data = run.read(name, limits.JSON_BYTES)
    try:
        return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise CheckpointError(f"{run / name} is damaged: {error}") from None
