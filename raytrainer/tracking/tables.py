"""A table that only grows, kept as numbered Parquet files of a fixed length.

A row's *place* is its file's number times that length, plus its index there. Only the last file is
short, and one that stands in for a damaged file.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.utils import validation

ROWS_PER_FILE = 10_000

_NAMED = pa.schema(
    {"step": pa.int64(), "time": pa.float64(), "name": pa.string(), "value": pa.float64()}
)
SCHEMAS = {  # In the order in which they are written.
    layout.HYPERPARAMETERS: pa.schema(
        {
            "step": pa.int64(),
            "name": pa.string(),
            "values": pa.list_(pa.field("element", pa.float64())),
            "factor": pa.float64(),
        }
    ),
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
            "weight": pa.float64(),
        }
    ),
    layout.SYSTEM: _NAMED,
    layout.VALUES: _NAMED,
    layout.MEDIA_INDEX: pa.schema(
        {
            "step": pa.int64(),
            "time": pa.float64(),
            "name": pa.string(),
            "kind": pa.string(),
            "file": pa.string(),
            "bytes": pa.int64(),
        }
    ),
}


class TableRows(NamedTuple):
    table: pa.Table
    end: int  # The place to go on reading from.
    more: bool  # There are further files.


def read_table(run: Files, folder: str, start: int = 0, files: int | None = None) -> TableRows:
    """The rows from the place `start` on, out of at most `files` files."""
    first, skip = divmod(start, ROWS_PER_FILE)
    found = [number for number in numbers(run, folder) if number >= first]
    parts, end = [empty(folder)], start
    for number in found[:files]:
        part = read_part(run, folder, number)
        parts.append(part.slice(skip if number == first else 0))
        end = max(end, number * ROWS_PER_FILE + part.num_rows)
    rest = found[len(parts) - 1 :]
    return TableRows(pa.concat_tables(parts), rest[0] * ROWS_PER_FILE if rest else end, bool(rest))


def last_step(run: Files, below: float = float("inf")) -> int:
    """The last step in the files whose number is `below` that one."""
    earlier = (number for number in reversed(numbers(run, layout.STEPS)) if number < below)
    parts = (read_part(run, layout.STEPS, number) for number in earlier)
    return next((part["step"][-1].as_py() for part in parts if part.num_rows), 0)


class TableWriter:
    """Rewrites the last file whole, so that a kill never leaves half a row."""

    def __init__(self, run: Files, folder: str) -> None:
        self._run, self._folder = run, folder
        self._number = max(numbers(run, folder), default=0)
        self._tail = read_table(run, folder, self._number * ROWS_PER_FILE).table

    def append(self, rows: Sequence[Sequence[Any]]) -> None:
        """Store `rows`. After an error, the next call stores them with its own."""
        schema = SCHEMAS[self._folder]
        if rows:
            columns = [pa.array(c, f.type) for c, f in zip(zip(*rows), schema)]  # noqa: B905
            added = pa.table(columns, schema=schema)
            self._tail = pa.concat_tables([self._tail, added]).combine_chunks()
        while True:
            write_part(self._run, self._folder, self._number, self._tail.slice(0, ROWS_PER_FILE))
            if self._tail.num_rows <= ROWS_PER_FILE:
                return
            self._tail, self._number = self._tail.slice(ROWS_PER_FILE), self._number + 1


def read_history(run: Files) -> list[dict[str, Any]]:
    """The history's rows, each with the `time` at which it was first recorded."""
    try:
        return run.parse(layout.HISTORY, _history, validation.STATE_BYTES)
    except FileNotFoundError:
        return []


def empty(folder: str) -> pa.Table:
    return pa.Table.from_batches([], SCHEMAS[folder])


def part_name(folder: str, number: int) -> str:
    return f"{folder}/{number:06d}.parquet"


def numbers(run: Files, folder: str) -> list[int]:
    stems = (name.removesuffix(".parquet") for name in run.names(folder))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def read_part(run: Files, folder: str, number: int) -> pa.Table:
    def parse(data: bytes) -> pa.Table:
        try:
            table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(
                use_threads=False
            )
        except (pa.ArrowException, OSError) as error:
            raise ValueError(error) from None
        if folder == layout.STEPS and "weight" not in table.column_names:  # Format 1.
            table = table.append_column("weight", pa.nulls(table.num_rows, pa.float64()))
        if table.schema != SCHEMAS[folder]:
            raise ValueError("it has other columns")
        return table

    most = validation.STATE_BYTES if folder == layout.HYPERPARAMETERS else validation.JSON_BYTES
    return run.parse(part_name(folder, number), parse, most)


def write_part(run: Files, folder: str, number: int, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=False, write_page_checksum=True)
    run.write(part_name(folder, number), sink.getvalue().to_pybytes())


def _history(data: bytes) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in data.splitlines()]
    if not all(isinstance(row, dict) and {"step", "time"} <= row.keys() for row in rows):
        raise ValueError("a line is not a row")
    return rows
