"""Reads the metrics and media that a logger has not sent yet from a run's files."""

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

_HISTORY_BATCH_POINTS = 1000


class MetricPoint(NamedTuple):
    """One value of a named metric at a step."""

    name: str
    value: float
    step: int
    time: float  # This is the stored time, so that a resent point is identical to the first.


@dataclass(frozen=True)
class ReadCursor:
    """Holds how much of a run's metrics and media a logger has sent.

    `steps`, `system`, `values` and `media` are row offsets into the run's tables of those names.
    The field names are keys in a stored file, so they must not change.
    """

    steps: int = 0
    system: int = 0
    row_step: int = 0  # The step of the last history row that has been sent.
    row_names: list[str] = field(default_factory=list)  # That row's names that have been sent.
    values: int = 0
    media: int = 0
    sent_at: dict[str, int] = field(default_factory=dict)  # Each logged name's last sent step.


class MediaItem(NamedTuple):
    """A logged image, histogram or text, with the contents of its file."""

    name: str
    kind: str
    file: str
    data: bytes
    step: int
    time: float


class LogBatch(NamedTuple):
    """Holds metric points for a logger to send, and the read position to save afterwards."""

    points: list[MetricPoint]
    cursor: ReadCursor  # The cursor to save once these points are sent.
    final: bool = True  # If false, a rollback may redo them with other times and values.


def read_unsent_metrics(run: Files, cursor: ReadCursor, every_steps: int) -> Iterator[LogBatch]:
    """Yield, in batches, the run's metrics that come after the position `cursor`.

    These are the epoch and validation metrics, the per-step metrics, the user-logged values and the
    system readings. Per-step metrics and logged values are thinned to about one in `every_steps`
    steps.
    """
    points = []
    for row in read_history(run):
        if row["step"] >= cursor.row_step:
            sent = cursor.row_names if row["step"] == cursor.row_step else []
            sent_names = set(sent)
            names = [
                name for name in row if ("/" in name or name == "epoch") and name not in sent_names
            ]
            points += [MetricPoint(name, row[name], row["step"], row["time"]) for name in names]
            cursor = replace(cursor, row_step=row["step"], row_names=[*sent, *names])
        if len(points) >= _HISTORY_BATCH_POINTS:
            yield LogBatch(points, cursor, final=False)
            points = []
    if points:
        yield LogBatch(points, cursor, final=False)
    for table, end in _read_parts(run, layout.STEPS, cursor.steps):
        cursor = replace(cursor, steps=end)
        indices = [
            index for index, step in enumerate(table["step"].to_pylist()) if step % every_steps == 0
        ]
        rows = table.take(indices).to_pylist() if indices else []
        yield LogBatch([point for row in rows for point in _step_points(row)], cursor)
    for table, end in _read_parts(run, layout.VALUES, cursor.values):
        points, sent_at = [], dict(cursor.sent_at)
        for row in table.to_pylist():
            name, step = row["name"], row["step"]
            # A rarely logged name may never fall on a multiple of `every_steps`.
            if step % every_steps == 0 or step - sent_at.get(name, 0) > every_steps:
                points.append(MetricPoint(f"step/{name}", row["value"], step, row["time"]))
                sent_at[name] = step
        cursor = replace(cursor, values=end, sent_at=sent_at)
        yield LogBatch(points, cursor)
    for table, end in _read_parts(run, layout.SYSTEM, cursor.system):
        cursor = replace(cursor, system=end)
        rows = table.to_pylist()
        points = [
            MetricPoint(f"system/{row['name']}", row["value"], row["step"], row["time"])
            for row in rows
        ]
        yield LogBatch(points, cursor)


def read_unsent_media(
    run: Files, cursor: ReadCursor
) -> Iterator[tuple[MediaItem | None, ReadCursor]]:
    """Yield the run's logged images, histograms and texts that a logger has not sent yet.

    `cursor` marks how much has been sent. Each item is paired with the cursor to save after sending
    that item. The item is `None` if its file has been deleted.
    """
    for table, end in _read_parts(run, layout.MEDIA_INDEX, cursor.media):
        for offset, row in enumerate(table.to_pylist(), end - table.num_rows + 1):
            item, file = None, f"{layout.MEDIA}/{row['file'].rpartition('/')[2]}"
            with contextlib.suppress(FileNotFoundError):
                item = MediaItem(
                    row["name"], row["kind"], file, run.read(file), row["step"], row["time"]
                )
            yield item, replace(cursor, media=offset)


def read_media_index(run: Files, cursor: ReadCursor) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Yield the media index's rows after `cursor`, in batches, with the offset after each."""
    for table, end in _read_parts(run, layout.MEDIA_INDEX, cursor.media):
        yield table.to_pylist(), end


def _step_points(row: dict[str, Any]) -> list[MetricPoint]:
    """Convert one training step's stored metrics into points such as `step/loss`."""
    values = {name: row[name] for name in STEP_METRICS}
    if rate := weight_per_second(row):
        values["weight_per_second"] = rate
    return [
        MetricPoint(f"step/{name}", value, row["step"], row["time"])
        for name, value in values.items()
    ]


def _read_parts(run: Files, folder: str, offset: int) -> Iterator[tuple[pa.Table, int]]:
    """Yield a metrics table's rows from `offset` on, file by file, with the offset after each.

    Stops after the last file that exists. Following that file as it grows would keep the logger's
    thread busy forever.
    """
    more = True
    while more:
        table, offset, more = read_table(run, folder, offset, max_parts=1)
        if table.num_rows:
            yield table, offset
