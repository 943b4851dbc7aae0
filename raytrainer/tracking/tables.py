"""Reads and writes a run's append-only tables, stored as numbered Parquet files ("parts").

A row's offset is its part's number times `ROWS_PER_FILE`, plus its index in the part. Every part
has `ROWS_PER_FILE` rows, except the last part and any part that replaces a damaged file.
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

_NAMED_VALUES_SCHEMA = pa.schema(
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
    layout.SYSTEM: _NAMED_VALUES_SCHEMA,
    layout.VALUES: _NAMED_VALUES_SCHEMA,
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


class TableWriter:
    """Appends rows to one of a run's metric tables, which are stored as numbered Parquet files.

    The last file is rewritten as a whole, so a killed process never leaves half a row.
    """

    def __init__(self, run: Files, folder: str) -> None:
        self._run, self._folder = run, folder
        self._number = max(list_parts(run, folder), default=0)
        self._tail = read_table(run, folder, self._number * ROWS_PER_FILE).table

    def append(self, rows: Sequence[Sequence[Any]]) -> None:
        """Append `rows` to the stored table. If writing fails, the next call writes them too."""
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


class TableRows(NamedTuple):
    """Holds rows read from one of a run's metric tables, and the offset at which to continue."""

    table: pa.Table
    end: int  # The offset at which to continue reading.
    more: bool  # Whether there are further files.


def read_table(run: Files, folder: str, start: int = 0, max_parts: int | None = None) -> TableRows:
    """Read a metrics table's rows from the offset `start` on, from at most `max_parts` files."""
    first, skip = divmod(start, ROWS_PER_FILE)
    part_numbers = [number for number in list_parts(run, folder) if number >= first]
    parts, end = [empty_table(folder)], start
    for number in part_numbers[:max_parts]:
        part = read_part(run, folder, number)
        parts.append(part.slice(skip if number == first else 0))
        end = max(end, number * ROWS_PER_FILE + part.num_rows)
    rest = part_numbers[len(parts) - 1 :]
    return TableRows(pa.concat_tables(parts), rest[0] * ROWS_PER_FILE if rest else end, bool(rest))


def last_step(run: Files, below: float = float("inf")) -> int:
    """Return the last training step that has stored metrics, or 0 if no step has.

    The metrics are in numbered Parquet files, and only files numbered under `below` are searched.
    """
    earlier = (number for number in reversed(list_parts(run, layout.STEPS)) if number < below)
    parts = (read_part(run, layout.STEPS, number) for number in earlier)
    return next((part["step"][-1].as_py() for part in parts if part.num_rows), 0)


def read_history(run: Files) -> list[dict[str, Any]]:
    """Read the run's metric history. Each row has the `time` at which it was first recorded."""
    try:
        return run.parse(layout.HISTORY, _parse_history, validation.STATE_BYTES)
    except FileNotFoundError:
        return []


def _parse_history(data: bytes) -> list[dict[str, Any]]:
    """Parse a run's metric history from JSON lines.

    Raises `ValueError` unless each line is an object with a `step` and a `time`.
    """
    rows = [json.loads(line) for line in data.splitlines()]
    if not all(isinstance(row, dict) and {"step", "time"} <= row.keys() for row in rows):
        raise ValueError("a line is not a row")
    return rows


def empty_table(folder: str) -> pa.Table:
    """Return an empty Arrow table with the columns of the run's table stored in `folder`."""
    return pa.Table.from_batches([], SCHEMAS[folder])


def part_path(folder: str, number: int) -> str:
    """Return the path of a table's numbered Parquet file, relative to the run's folder."""
    return f"{folder}/{number:06d}.parquet"


def list_parts(run: Files, folder: str) -> list[int]:
    """List the numbers of a table's stored Parquet files, in ascending order."""
    stems = (name.removesuffix(".parquet") for name in run.list_names(folder))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def read_part(run: Files, folder: str, number: int) -> pa.Table:
    """Read one Parquet file of a table. Raises `DamagedError` for wrong checksums or columns."""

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

    max_bytes = (
        validation.STATE_BYTES if folder == layout.HYPERPARAMETERS else validation.JSON_BYTES
    )
    return run.parse(part_path(folder, number), parse, max_bytes)


def write_part(run: Files, folder: str, number: int, table: pa.Table) -> None:
    """Write one numbered Parquet file of a table, with page checksums."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table, sink, use_dictionary=False, write_statistics=False, write_page_checksum=True
    )
    run.write(part_path(folder, number), sink.getvalue().to_pybytes())
