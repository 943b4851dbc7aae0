"""A run's record as named points, from wherever a logger has got to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from raytrainer.record.tables import ROWS_PER_FILE, read_history, read_table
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
    steps: int = 0  # Rows of each table that have been sent.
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
    while (table := read_table(run, layout.STEPS, cursor.steps, files=1)).num_rows:
        cursor = replace(cursor, steps=cursor.steps + table.num_rows)
        chosen = [n for n, step in enumerate(table["step"].to_pylist()) if step % every_steps == 0]
        rows = table.take(chosen).to_pylist() if chosen else []
        yield Lot(
            [Point(f"step/{c}", r[c], r["step"], r["time"]) for r in rows for c in _STEP_COLUMNS],
            cursor,
        )
        if cursor.steps % ROWS_PER_FILE:
            break  # The file is still growing. Chasing it would keep this thread busy for good.
    while (table := read_table(run, layout.SYSTEM, cursor.system, files=1)).num_rows:
        cursor = replace(cursor, system=cursor.system + table.num_rows)
        rows = table.to_pylist()
        points = [Point(f"system/{r['name']}", r["value"], r["step"], r["time"]) for r in rows]
        yield Lot(points, cursor)
