"""Collects each metric's curve for plotting, in memory that does not grow with the steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrainer.control.early_stopping import SPLITS, Row
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.events import STEP_METRICS
from raytrainer.tracking.summary import collapse_arrays
from raytrainer.tracking.tables import read_table

Array = NDArray[np.float64]

WHOLE_RUN, RECENT, EPOCHS = VIEWS = ("whole run", "recent steps", "per epoch")
RECENT_STEPS = 200
_COLUMNS = ("step", "epoch", *STEP_METRICS)
_BINS = 2048
_RECENT_ROWS = 10
_FILES_AT_ONCE = 10
_MAX_LOGGED_NAMES = 64


class Curve(NamedTuple):
    """Holds the points of one line in a plot. `split` selects its colour and marker."""

    split: str
    x: Array
    y: Array


class Bins:
    """Downsamples several series for plotting, by averaging them in a fixed number of x bins.

    Neighbouring bins merge in pairs as x grows, so the memory use is constant.
    """

    def __init__(self, columns: int) -> None:
        self._width = 1
        self._sums = np.zeros((columns, 3, _BINS))  # The count, sum of x and sum of values.

    def add(self, x: Array, columns: Array) -> None:
        """Add points to the bins: `columns[i][j]` is the value of series `i` at `x[j]`.

        Values that are not finite are ignored.
        """
        while x.max() >= self._width * _BINS:
            merged = self._sums[..., 0::2] + self._sums[..., 1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)], axis=-1)
            self._width *= 2
        index = x.astype(np.int64) // self._width
        for sums, values in zip(self._sums, columns, strict=True):
            finite = np.isfinite(values)
            for row, weights in zip(sums, (None, x[finite], values[finite]), strict=True):
                row += np.bincount(index[finite], weights, _BINS)

    def means(self, column: int) -> tuple[Array, Array]:
        """Return series `column` downsampled: the mean x and mean y of each non-empty bin."""
        sums = self._sums[column]
        count, x, y = sums[:, sums[0] > 0]
        return x / count, y / count


class _Series:
    """Holds the curve of one user-logged metric: a downsampled whole, and the latest points."""

    def __init__(self) -> None:
        self.bins = Bins(1)
        self.recent: Array = np.zeros((2, 0))  # A row of steps and a row of values.

    def add(self, points: Array) -> None:
        """Add points to the curve, given as an array of shape (2, n) with steps and values.

        Points are skipped if their value is not finite, or their step is not after the last one
        added.
        """
        points = points[:, points[0] > self.recent[0].max(initial=0)]
        if (points := points[:, np.isfinite(points[1])]).size:
            self.bins.add(points[0], points[1:])
            self.recent = np.hstack([self.recent, points])[:, -RECENT_STEPS:]


class Curves:
    """Tracks each metric's per-step values, and builds its training and validation curves.

    The epoch and validation values come from the `history` that is passed to the methods.
    """

    def __init__(self) -> None:
        self.step = 0
        self._by_step, self._by_epoch = Bins(len(STEP_METRICS)), Bins(len(STEP_METRICS))
        self._recent: Array = np.zeros((len(_COLUMNS), 0))
        self._logged: dict[str, _Series] = {}

    def add_logged(self, points: Iterable[tuple[str, int, float]]) -> None:
        """Add user-logged `(name, step, value)` points. Only the first 64 names are tracked."""
        by_name = defaultdict(list)
        for name, *point in points:
            by_name[name].append(point)
        for name, series in by_name.items():
            if name not in self._logged and len(self._logged) < _MAX_LOGGED_NAMES:
                self._logged[name] = _Series()
            if name in self._logged:
                self._logged[name].add(np.array(series, dtype=np.float64).T)

    def add_steps(self, steps: Sequence[ev.StepRecord]) -> None:
        """Add the loss, learning rate, gradient norm and throughput of finished steps."""
        rows = [(s.step, s.epoch, s.loss, s.lr, s.grad_norm, s.samples_per_second) for s in steps]
        self.add(np.array(rows, dtype=np.float64).T)

    def add(self, columns: Array) -> None:
        """Add finished steps' metrics to the curves, from an array with one column per step.

        The array's rows are the step number, the epoch, the loss, the learning rate, the gradient
        norm and the samples per second.
        """
        # As in the run's files, a step that is done again keeps its first value.
        if columns.size and columns[0, 0] <= self.step:
            columns = columns[:, columns[0] > self.step]
        if columns.size:
            self._by_step.add(columns[0], columns[2:])
            self._by_epoch.add(columns[1], columns[2:])
            self._recent = np.hstack([self._recent, columns[:, -RECENT_STEPS:]])[:, -RECENT_STEPS:]
            self.step = int(columns[0, -1])

    def recent_values(self) -> dict[str, float]:
        """Return the mean of each user-logged number over its last 20 points."""
        recent = ((name, series.recent[1, -20:]) for name, series in self._logged.items())
        return {name: float(values.mean()) for name, values in recent if values.size}

    def names(self, history: Sequence[Row]) -> list[str]:
        """Return the names of the metrics that can be plotted, with the loss first."""
        keys = collapse_arrays(dict.fromkeys(key for row in history for key in row))
        logged = [key.partition("/")[2] for key in keys if key.partition("/")[0] in SPLITS]
        stepped = [n for i, n in enumerate(STEP_METRICS) if self._by_step.means(i)[0].size]
        return list(dict.fromkeys(["loss", *logged, *self._logged, *stepped]))

    def for_metric(self, name: str, view: str, history: Sequence[Row]) -> list[Curve]:
        """Return a metric's training curve and then its validation curve, omitting empty curves.

        `view` is "whole run", "recent steps" or "per epoch". Values that are not finite are left
        out.
        """
        by_split = {
            split: points_from_history(history, f"{split}/{name}", view) for split in SPLITS
        }
        if name in STEP_METRICS:
            stepped = self._from_steps(STEP_METRICS.index(name), view)
            # The history is preferred for an epoch's exact mean loss, and for a user's own metric
            # that has the name of a built-in one.
            prefer_steps = name == "loss" and view != EPOCHS
            if stepped[0].size and (prefer_steps or not by_split["train"][0].size):
                by_split["train"] = stepped
        elif name in self._logged and view != EPOCHS:
            series = self._logged[name]
            by_split["train"] = (
                series.bins.means(0) if view == WHOLE_RUN else (series.recent[0], series.recent[1])
            )
        if view == RECENT and by_split["train"][0].size:
            x, y = by_split["valid"]
            by_split["valid"] = x[x >= by_split["train"][0][0]], y[x >= by_split["train"][0][0]]
        return [Curve(split, x, y) for split, (x, y) in by_split.items() if x.size]

    def _from_steps(self, column: int, view: str) -> tuple[Array, Array]:
        """Return the x and y values to plot for a built-in per-step metric, such as the loss.

        `column` is the metric's index in `STEP_METRICS`. `view` is "whole run", "recent steps" or
        "per epoch".
        """
        if view != RECENT:
            return (self._by_step if view == WHOLE_RUN else self._by_epoch).means(column)
        x, y = self._recent[0], self._recent[2 + column]
        return x[np.isfinite(y)], y[np.isfinite(y)]


class StoredSteps:
    """Reads a run's stored per-step metrics for plotting, a few Parquet files at a time.

    `has_more` says whether files may be left to read.
    """

    def __init__(self, files: Files) -> None:
        self.has_more = True
        self._files, self._offsets = files, {layout.STEPS: 0, layout.VALUES: 0}

    def read(self) -> Callable[[Curves], None]:
        """Read the run's next files of per-step metrics, and return a function to apply them.

        That function adds the metrics to a `Curves`. A display can thus do the slow read without
        holding its lock, and take the lock only to call the function.
        """
        chunks = {
            n: read_table(self._files, n, offset, _FILES_AT_ONCE)
            for n, offset in self._offsets.items()
        }
        self._offsets = {name: rows.end for name, rows in chunks.items()}
        self.has_more = any(rows.more for rows in chunks.values())
        steps, values = self._to_columns(chunks[layout.STEPS].table), chunks[layout.VALUES].table
        logged = [values[name].to_pylist() for name in ("name", "step", "value")]

        def add_to(curves: Curves) -> None:
            curves.add(steps)
            curves.add_logged(zip(*logged, strict=True))

        return add_to

    def _to_columns(self, table: Any) -> Array:
        """Convert an Arrow table of per-step metrics to a NumPy array with one column per step.

        The array's rows are the step number, the epoch, the loss, the learning rate, the gradient
        norm and the samples per second.
        """
        if not table.num_rows:
            return np.zeros((len(_COLUMNS), 0))
        # `to_numpy` would import pandas, which takes longer than reading a million steps.
        columns = [[np.from_dlpack(chunk) for chunk in table[name].chunks] for name in _COLUMNS]
        return np.array([np.concatenate(chunks) for chunks in columns], dtype=np.float64)


def points_from_history(history: Sequence[Row], key: str, view: str) -> tuple[Array, Array]:
    """Return the finite x and y values to plot for an epoch or validation metric, `key`.

    x is the epoch in the "per epoch" `view`, and otherwise the step. The "recent steps" view has
    only the last few points.
    """
    x_key = "epoch" if view == EPOCHS else "step"
    points = {row[x_key]: row[key] for row in history if isinstance(row.get(key), int | float)}
    x, y = np.array([list(points), list(points.values())], dtype=np.float64)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    return (x[-_RECENT_ROWS:], y[-_RECENT_ROWS:]) if view == RECENT else (x, y)
