"""A run's record as named points, from wherever a logger has got to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from raytrainer.record.tables import read_history, read_table
from raytrainer.storage import layout
from raytrainer.storage.files import Files

_STEP_COLUMNS = ("loss", "lr", "grad_norm", "samples_per_second")
_LOT_POINTS = 1000


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float  # From the record, so that a point that is sent twice is the same point.


@dataclass(frozen=True)
class Cursor:
    steps: int = 0  # The place in each table up to which it has been sent.
    system: int = 0
    row_step: int = 0  # The last row of the history that has been sent, and which of its names.
    row_names: list[str] = field(default_factory=list)


class Lot(NamedTuple):
    points: list[Point]
    cursor: Cursor  # The one that follows these points.
    final: bool = True  # Else a rollback may redo them, with other times and values.


def unsent(run: Files, cursor: Cursor, every_steps: int) -> Iterator[Lot]:
    points = []
    for row in read_history(run):
        if row["step"] >= cursor.row_step:
            sent = cursor.row_names if row["step"] == cursor.row_step else []
            names = [name for name in row if ("/" in name or name == "epoch") and name not in sent]
            points += [Point(name, row[name], row["step"], row["time"]) for name in names]
            cursor = replace(cursor, row_step=row["step"], row_names=[*sent, *names])
        if len(points) >= _LOT_POINTS:
            yield Lot(points, cursor, final=False)
            points = []
    if points:
        yield Lot(points, cursor, final=False)
    for table, end in _parts(run, layout.STEPS, cursor.steps):
        cursor = replace(cursor, steps=end)
        chosen = [n for n, step in enumerate(table["step"].to_pylist()) if step % every_steps == 0]
        rows = table.take(chosen).to_pylist() if chosen else []
        yield Lot(
            [Point(f"step/{c}", r[c], r["step"], r["time"]) for r in rows for c in _STEP_COLUMNS],
            cursor,
        )
    for table, end in _parts(run, layout.SYSTEM, cursor.system):
        cursor = replace(cursor, system=end)
        rows = table.to_pylist()
        points = [Point(f"system/{r['name']}", r["value"], r["step"], r["time"]) for r in rows]
        yield Lot(points, cursor)


def _parts(run: Files, folder: str, place: int) -> Iterator[tuple[pa.Table, int]]:
    """It ends with the last file. Chasing that as it grows would keep a thread busy for good."""
    more = True
    while more:
        table, place, more = read_table(run, folder, place, files=1)
        if table.num_rows:
            yield table, place
