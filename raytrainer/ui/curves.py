"""Every metric's curve, in memory that does not grow with the number of steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrainer.control.monitor import Row
from raytrainer.record import events as ev
from raytrainer.record.tables import read_table
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.ui.words import SPLITS

Array = NDArray[np.float64]

WHOLE, RECENT, EPOCHS = VIEWS = ("whole run", "recent steps", "per epoch")
STEP_METRICS = ("loss", "lr", "grad_norm", "samples_per_second")
RECENT_STEPS = 200
_COLUMNS = ("step", "epoch", *STEP_METRICS)
_BINS = 2048
_RECENT_ROWS = 10
_FILES_AT_ONCE = 10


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


class Curves:
    """Holds the values of the steps. Those of the history are passed in."""

    def __init__(self) -> None:
        self.step = 0
        self._by_step, self._by_epoch = Bins(len(STEP_METRICS)), Bins(len(STEP_METRICS))
        self._recent: Array = np.zeros((len(_COLUMNS), 0))

    def add_steps(self, steps: Sequence[ev.Step]) -> None:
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

    def recent_loss(self) -> float | None:
        """The mean over the last few steps, which is calm enough to read."""
        losses = self._recent[_COLUMNS.index("loss"), -20:]
        losses = losses[np.isfinite(losses)]
        return float(losses.mean()) if losses.size else None

    def names(self, history: Sequence[Row]) -> list[str]:
        keys = dict.fromkeys(key for row in history for key in row)
        logged = [key.partition("/")[2] for key in keys if key.partition("/")[0] in SPLITS]
        stepped = [n for i, n in enumerate(STEP_METRICS) if self._by_step.means(i)[0].size]
        return list(dict.fromkeys(["loss", *logged, *stepped]))

    def of(self, name: str, view: str, history: Sequence[Row]) -> list[Curve]:
        """The curves of one metric, train before valid. Values that are not finite are left out."""
        found = {split: _from_history(history, f"{split}/{name}", view) for split in SPLITS}
        if name in STEP_METRICS:
            stepped = self._from_steps(STEP_METRICS.index(name), view)
            # The history has an epoch's exact mean loss, and a user's own metric of such a name.
            finer = name == "loss" and view != EPOCHS
            if stepped[0].size and (finer or not found["train"][0].size):
                found["train"] = stepped
                if view == RECENT:
                    x, y = found["valid"]
                    found["valid"] = x[x >= stepped[0][0]], y[x >= stepped[0][0]]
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
        self._files, self._place = files, 0

    def read(self) -> Array:
        table, self._place, self.more = read_table(
            self._files, layout.STEPS, self._place, _FILES_AT_ONCE
        )
        if not table.num_rows:
            return np.zeros((len(_COLUMNS), 0))
        # `to_numpy` would import pandas, which takes longer than reading a million steps.
        columns = [[np.from_dlpack(chunk) for chunk in table[name].chunks] for name in _COLUMNS]
        return np.array([np.concatenate(chunks) for chunks in columns], dtype=np.float64)


def _from_history(history: Sequence[Row], key: str, view: str) -> tuple[Array, Array]:
    along = "epoch" if view == EPOCHS else "step"
    points = {row[along]: row[key] for row in history if isinstance(row.get(key), int | float)}
    x, y = np.array([list(points), list(points.values())], dtype=np.float64)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    return (x[-_RECENT_ROWS:], y[-_RECENT_ROWS:]) if view == RECENT else (x, y)
