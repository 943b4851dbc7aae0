"""Exports a run's stored metrics as `metrics.csv` in the run's folder."""

from __future__ import annotations

import csv
import io
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from raytrainer.loggers.run_reader import MetricPoint, ReadCursor, read_unsent_metrics
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking.dispatch import SyncingLogger
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

_FORMULA_STARTS = ("=", "+", "-", "@")
_CELLS_PER_CHUNK = 100_000
_PAUSE_PER_WRITE_SECOND = 50  # Rewriting a long run's file takes at most 2% of a core.
_REMOTE_REWRITE_SECONDS = (5.0, 300.0)  # Between writes, early in a run and late in it.


@check_argument_names
@dataclass(frozen=True)
class CSV:
    """Writes `metrics.csv` in the run's folder. Pass it in the `Trainer`'s `loggers`.

    The file has a column `step`, and a column for each metric. It has one row for each step that
    has a value, and the other cells of that row are empty.

    Attributes:
        every_steps: The interval, in steps, at which the `step/...` values are written.
    """

    every_steps: int = 10

    def __post_init__(self) -> None:
        validation.check_integer("CSV.every_steps", self.every_steps)


class _Column:
    """Holds one metric's values and their steps, in the order of the steps."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")


class CSVLogger(SyncingLogger):
    """Rewrites `metrics.csv` from a run's files, so that it follows rollbacks and new metrics."""

    name = "CSV"
    exit_seconds = 120.0

    def __init__(self, settings: CSV, run: Files, warn: Callable[[str], None]) -> None:
        self._run, self._every_steps = run, settings.every_steps
        self._cursor = ReadCursor()
        self._step_columns: dict[str, _Column] = defaultdict(_Column)
        self._written: object = None  # Identifies the contents of the last write.
        self._began = self._next_write = time.monotonic()

    def catch_up(self, running: bool) -> None:
        began = time.monotonic()
        if running and began < self._next_write:
            return
        history = self._read()
        if (contents := (repr(history), self._cursor.steps, self._cursor.values)) != self._written:
            columns: dict[str, _Column] = defaultdict(_Column)
            _add_points(columns, history)
            self._run.write(layout.CSV, lambda: _encode_table(columns | self._step_columns))
            self._written = contents
        pause = (time.monotonic() - began) * _PAUSE_PER_WRITE_SECOND
        if not self._run.is_local:
            pause += layout.rewrite_interval(began - self._began, *_REMOTE_REWRITE_SECONDS)
        self._next_write = began + pause

    def _read(self) -> list[MetricPoint]:
        """Add the new per-step values to their columns, and return the whole history's points.

        The history is read anew each time, because a rollback replaces its last rows.
        """
        history = []
        cursor = replace(self._cursor, row_step=0, row_names=[])
        for batch in read_unsent_metrics(self._run, cursor, self._every_steps):
            if batch.final:
                # System readings are taken by the clock, so a step may have any number of them.
                points = (point for point in batch.points if point.name.startswith("step/"))
                _add_points(self._step_columns, points)
                self._cursor = batch.cursor
            else:
                history += batch.points
        return history


def _add_points(columns: dict[str, _Column], points: Iterable[MetricPoint]) -> None:
    """Append each point to the column of its name."""
    for point in points:
        columns[point.name].values.append(point.value)
        columns[point.name].steps.append(point.step)


def _encode_table(columns: dict[str, _Column]) -> Iterator[bytes]:
    """Yield the file's header, and then its rows in chunks of a limited size."""
    yield _encode_rows([["step", *map(_as_text_cell, columns)]])
    arrays = [(np.array(column.steps), np.array(column.values)) for column in columns.values()]
    all_steps = np.unique(np.concatenate([np.empty(0, np.int64), *(pair[0] for pair in arrays)]))
    chunk_rows = max(_CELLS_PER_CHUNK // (len(columns) + 1), 1)
    for start in range(0, len(all_steps), chunk_rows):
        chunk = all_steps[start : start + chunk_rows]
        cells = np.full((len(chunk), len(columns) + 1), "", dtype=object)
        cells[:, 0] = chunk
        for index, (name, (steps, values)) in enumerate(zip(columns, arrays, strict=True), 1):
            inside = slice(*np.searchsorted(steps, [chunk[0], chunk[-1] + 1]))
            kind = np.int64 if name == "epoch" else np.float64
            cells[np.searchsorted(chunk, steps[inside]), index] = values[inside].astype(kind)
        yield _encode_rows(cells.tolist())


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Return rows as CSV in UTF-8."""
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _as_text_cell(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would otherwise run as a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
