"""Every metric's curve, in memory that does not grow with the number of steps."""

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
from raytrainer.tracking.summary import folded
from raytrainer.tracking.tables import read_table

Array = NDArray[np.float64]

WHOLE, RECENT, EPOCHS = VIEWS = ("whole run", "recent steps", "per epoch")
RECENT_STEPS = 200
_COLUMNS = ("step", "epoch", *STEP_METRICS)
_BINS = 2048
_RECENT_ROWS = 10
_FILES_AT_ONCE = 10
_LOGGED_NAMES = 64


class Curve(NamedTuple):
    split: str
    x: Array
    y: Array


class Bins:
    """The means of several columns over bins of x. Bins merge in pairs as x grows."""

    def __init__(self, columns: int) -> None:
        self._width = 1
        self._sums = np.zeros((columns, 3, _BINS))  # Of 1, x and the value.

    def add(self, x: Array, columns: Array) -> None:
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
        sums = self._sums[column]
        count, x, y = sums[:, sums[0] > 0]
        return x / count, y / count


class _Series:
    """One logged number, step by step."""

    def __init__(self) -> None:
        self.bins = Bins(1)
        self.recent: Array = np.zeros((2, 0))  # Steps and values.

    def add(self, points: Array) -> None:
        points = points[:, points[0] > self.recent[0].max(initial=0)]
        if (points := points[:, np.isfinite(points[1])]).size:
            self.bins.add(points[0], points[1:])
            self.recent = np.hstack([self.recent, points])[:, -RECENT_STEPS:]


class Curves:
    """Holds the values of the steps. Those of the history are passed in."""

    def __init__(self) -> None:
        self.step = 0
        self._by_step, self._by_epoch = Bins(len(STEP_METRICS)), Bins(len(STEP_METRICS))
        self._recent: Array = np.zeros((len(_COLUMNS), 0))
        self._logged: dict[str, _Series] = {}

    def add_logged(self, points: Iterable[tuple[str, int, float]]) -> None:
        found = defaultdict(list)
        for name, *point in points:
            found[name].append(point)
        for name, own in found.items():
            if name not in self._logged and len(self._logged) < _LOGGED_NAMES:
                self._logged[name] = _Series()
            if name in self._logged:
                self._logged[name].add(np.array(own, dtype=np.float64).T)

    def add_steps(self, steps: Sequence[ev.StepRecord]) -> None:
        rows = [(s.step, s.epoch, s.loss, s.lr, s.grad_norm, s.samples_per_second) for s in steps]
        self.add(np.array(rows, dtype=np.float64).T)

    def add(self, columns: Array) -> None:
        # As in the run's files, a step that is done again keeps its first value.
        if columns.size and columns[0, 0] <= self.step:
            columns = columns[:, columns[0] > self.step]
        if columns.size:
            self._by_step.add(columns[0], columns[2:])
            self._by_epoch.add(columns[1], columns[2:])
            self._recent = np.hstack([self._recent, columns[:, -RECENT_STEPS:]])[:, -RECENT_STEPS:]
            self.step = int(columns[0, -1])

    def recent_values(self) -> dict[str, float]:
        """Each logged number's mean over its last few steps."""
        found = ((name, each.recent[1, -20:]) for name, each in self._logged.items())
        return {name: float(values.mean()) for name, values in found if values.size}

    def names(self, history: Sequence[Row]) -> list[str]:
        keys = folded(dict.fromkeys(key for row in history for key in row))
        logged = [key.partition("/")[2] for key in keys if key.partition("/")[0] in SPLITS]
        stepped = [n for i, n in enumerate(STEP_METRICS) if self._by_step.means(i)[0].size]
        return list(dict.fromkeys(["loss", *logged, *self._logged, *stepped]))

    def of(self, name: str, view: str, history: Sequence[Row]) -> list[Curve]:
        """The curves of one metric, train before valid. Values that are not finite are left out."""
        found = {split: from_history(history, f"{split}/{name}", view) for split in SPLITS}
        if name in STEP_METRICS:
            stepped = self._from_steps(STEP_METRICS.index(name), view)
            # The history has an epoch's exact mean loss, and a user's own metric of such a name.
            finer = name == "loss" and view != EPOCHS
            if stepped[0].size and (finer or not found["train"][0].size):
                found["train"] = stepped
        elif name in self._logged and view != EPOCHS:
            own = self._logged[name]
            found["train"] = own.bins.means(0) if view == WHOLE else (own.recent[0], own.recent[1])
        if view == RECENT and found["train"][0].size:
            x, y = found["valid"]
            found["valid"] = x[x >= found["train"][0][0]], y[x >= found["train"][0][0]]
        return [Curve(split, x, y) for split, (x, y) in found.items() if x.size]

    def _from_steps(self, column: int, view: str) -> tuple[Array, Array]:
        if view != RECENT:
            return (self._by_step if view == WHOLE else self._by_epoch).means(column)
        x, y = self._recent[0], self._recent[2 + column]
        return x[np.isfinite(y)], y[np.isfinite(y)]


class StoredSteps:
    """Reads the steps that a run has stored since the last call, a few files at a time."""

    def __init__(self, files: Files) -> None:
        self.more = True
        self._files, self._places = files, {layout.STEPS: 0, layout.VALUES: 0}

    def read(self) -> Callable[[Curves], None]:
        """Returns what adds them, so that no lock is held while the storage is read."""
        found = {
            n: read_table(self._files, n, at, _FILES_AT_ONCE) for n, at in self._places.items()
        }
        self._places = {name: rows.end for name, rows in found.items()}
        self.more = any(rows.more for rows in found.values())
        steps, values = self._columns(found[layout.STEPS].table), found[layout.VALUES].table
        logged = [values[name].to_pylist() for name in ("name", "step", "value")]

        def add_to(curves: Curves) -> None:
            curves.add(steps)
            curves.add_logged(zip(*logged, strict=True))

        return add_to

    def _columns(self, table: Any) -> Array:
        if not table.num_rows:
            return np.zeros((len(_COLUMNS), 0))
        # `to_numpy` would import pandas, which takes longer than reading a million steps.
        columns = [[np.from_dlpack(chunk) for chunk in table[name].chunks] for name in _COLUMNS]
        return np.array([np.concatenate(chunks) for chunks in columns], dtype=np.float64)


def from_history(history: Sequence[Row], key: str, view: str) -> tuple[Array, Array]:
    along = "epoch" if view == EPOCHS else "step"
    points = {row[along]: row[key] for row in history if isinstance(row.get(key), int | float)}
    x, y = np.array([list(points), list(points.values())], dtype=np.float64)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    return (x[-_RECENT_ROWS:], y[-_RECENT_ROWS:]) if view == RECENT else (x, y)
