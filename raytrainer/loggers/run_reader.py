"""A run's record as named points, from wherever a logger has got to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking.events import STEP_METRICS
from raytrainer.tracking.run_status import weight_per_second
from raytrainer.tracking.tables import read_history, read_table

_LOT_POINTS = 1000


class MetricPoint(NamedTuple):
    name: str
    value: float
    step: int
    time: float  # From the record, so that a point that is sent twice is the same point.


@dataclass(frozen=True)
class ReadCursor:
    steps: int = 0  # The place in each table up to which it has been sent.
    system: int = 0
    row_step: int = 0  # The last row of the history that has been sent, and which of its names.
    row_names: list[str] = field(default_factory=list)
    values: int = 0
    media: int = 0
    sent_at: dict[str, int] = field(default_factory=dict)  # Each logged name's last point.


class MediaItem(NamedTuple):
    """An image, a histogram or a text."""

    name: str
    kind: str
    file: str
    data: bytes
    step: int
    time: float


class LogBatch(NamedTuple):
    points: list[MetricPoint]
    cursor: ReadCursor  # The one that follows these points.
    final: bool = True  # Else a rollback may redo them, with other times and values.


def unsent(run: Files, cursor: ReadCursor, every_steps: int) -> Iterator[LogBatch]:
    points = []
    for row in read_history(run):
        if row["step"] >= cursor.row_step:
            sent = cursor.row_names if row["step"] == cursor.row_step else []
            known = set(sent)
            names = [name for name in row if ("/" in name or name == "epoch") and name not in known]
            points += [MetricPoint(name, row[name], row["step"], row["time"]) for name in names]
            cursor = replace(cursor, row_step=row["step"], row_names=[*sent, *names])
        if len(points) >= _LOT_POINTS:
            yield LogBatch(points, cursor, final=False)
            points = []
    if points:
        yield LogBatch(points, cursor, final=False)
    for table, end in _parts(run, layout.STEPS, cursor.steps):
        cursor = replace(cursor, steps=end)
        chosen = [n for n, step in enumerate(table["step"].to_pylist()) if step % every_steps == 0]
        rows = table.take(chosen).to_pylist() if chosen else []
        yield LogBatch([point for row in rows for point in _of_step(row)], cursor)
    for table, end in _parts(run, layout.VALUES, cursor.values):
        points, sent_at = [], dict(cursor.sent_at)
        for row in table.to_pylist():
            name, step = row["name"], row["step"]
            # A name that is logged seldom may never fall on one of those steps.
            if step % every_steps == 0 or step - sent_at.get(name, 0) > every_steps:
                points.append(MetricPoint(f"step/{name}", row["value"], step, row["time"]))
                sent_at[name] = step
        cursor = replace(cursor, values=end, sent_at=sent_at)
        yield LogBatch(points, cursor)
    for table, end in _parts(run, layout.SYSTEM, cursor.system):
        cursor = replace(cursor, system=end)
        rows = table.to_pylist()
        points = [
            MetricPoint(f"system/{r['name']}", r["value"], r["step"], r["time"]) for r in rows
        ]
        yield LogBatch(points, cursor)


def unsent_media(run: Files, cursor: ReadCursor) -> Iterator[tuple[MediaItem | None, ReadCursor]]:
    """Each with the cursor that follows it. It is `None` if its file has been deleted."""
    for table, end in _parts(run, layout.MEDIA_INDEX, cursor.media):
        for place, row in enumerate(table.to_pylist(), end - table.num_rows + 1):
            item, file = None, f"{layout.MEDIA}/{row['file'].rpartition('/')[2]}"
            with contextlib.suppress(FileNotFoundError):
                item = MediaItem(
                    row["name"], row["kind"], file, run.read(file), row["step"], row["time"]
                )
            yield item, replace(cursor, media=place)


def _of_step(row: dict[str, Any]) -> list[MetricPoint]:
    values = {name: row[name] for name in STEP_METRICS}
    if rate := weight_per_second(row):
        values["weight_per_second"] = rate
    return [
        MetricPoint(f"step/{name}", value, row["step"], row["time"])
        for name, value in values.items()
    ]


def _parts(run: Files, folder: str, place: int) -> Iterator[tuple[pa.Table, int]]:
    """It ends with the last file. Chasing that as it grows would keep a thread busy for good."""
    more = True
    while more:
        table, place, more = read_table(run, folder, place, files=1)
        if table.num_rows:
            yield table, place
