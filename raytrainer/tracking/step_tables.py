"""Writes and reads what a run records about its optimizer steps.

That is the logged values, the optimizers' hyperparameters, and the number of workers and the
microbatch size with which each step ran.
"""

from __future__ import annotations

import json
import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import printable
from raytrainer.tracking import events as ev
from raytrainer.tracking.events import BatchSplit, BatchSplits, Hyperparameters
from raytrainer.tracking.tables import SCHEMAS, list_parts, read_part, read_table
from raytrainer.utils import validation

_RESERVED_COLUMNS = frozenset({*SCHEMAS[layout.STEPS].names, "weight_per_second"})
_Change = tuple[int, Sequence[float], float]  # A step, the values and their factor.


def read_steps(run: Files) -> pa.Table:
    """Read a run's per-step metrics as a table with one row for each training step.

    Each user-logged name gets a column, which is null in the steps that did not log that name.
    """
    import pyarrow.compute as pc

    steps, values = (read_table(run, folder).table for folder in (layout.STEPS, layout.VALUES))
    names, columns = steps.column_names, steps.columns
    by_name = pc.dictionary_encode(values["name"].combine_chunks())
    grouped, start = values.take(pc.sort_indices(by_name.indices)), 0
    counts = np.bincount(by_name.indices.to_numpy()).tolist()
    for name, count in zip(by_name.dictionary.to_pylist(), counts, strict=True):
        logged, start = grouped.slice(start, count), start + count
        row_indices = pc.index_in(steps["step"], logged["step"].combine_chunks())
        names.append(name)
        columns.append(logged["value"].take(row_indices))
    return pa.table(columns, names=names)


def column_name(name: str) -> str:
    """Return the column name for a user-logged value in the table of per-step metrics.

    A name that clashes with a built-in column, such as `lr`, gets the prefix `logged/`.
    """
    return f"logged/{name}" if name in _RESERVED_COLUMNS else printable(name)


class LoggedValueFilter:
    """Turns user-logged numbers into table rows, and drops any that are already recorded.

    So a step that is redone after a crash keeps the values from its first attempt. There is one row
    per step and name, because the set of names is not fixed.
    """

    def __init__(self, run: Files) -> None:
        self._step, self._names = 0, set[str]()
        for number in list_parts(run, layout.VALUES)[-2:]:
            for row in read_part(run, layout.VALUES, number).select(["step", "name"]).to_pylist():
                self._is_new(row["step"], row["name"])

    def new_rows(self, logged: Iterable[ev.StepValues]) -> list[tuple[Any, ...]]:
        """Return a `(step, time, name, value)` table row for each user-logged number that is new.

        Numbers that are already recorded, as when a step is redone after a crash, are left out.
        """
        return [
            (step, time, column, value)
            for step, _, time, values in logged
            for name, value in values.items()
            if self._is_new(step, column := column_name(name))
        ]

    def _is_new(self, step: int, name: str) -> bool:
        """Return whether this step's value of `name` is unrecorded, and mark it as recorded."""
        if step > self._step:
            self._step, self._names = step, set()
        if step < self._step or name in self._names:
            return False
        self._names.add(name)
        return True


class BatchSplitLog:
    """Records how each step's batches were divided over ranks and microbatches, for `replay`.

    To rerun a past step, `replay` needs that division, which decides the step's microbatches and
    their seeds. A step that is redone after a crash keeps the metrics of its first attempt, but may
    be divided differently the second time, and later steps build on that second attempt. So one
    history of divisions cannot describe all recorded steps. The attribute `entries` therefore lists
    several histories, each paired with the first step for which it is valid.
    """

    def __init__(self, run: Files) -> None:
        try:
            self.entries = run.parse(
                layout.BATCH_SPLITS, _parse_batch_splits, validation.JSON_BYTES
            )
        except FileNotFoundError:
            self.entries = []

    def add(self, step: int, splits: BatchSplits) -> bool:
        """Record how batches were divided over ranks and microbatches, for steps from `step` on.

        `splits` lists the worker counts and microbatch size limits that the run has used, each with
        the step at which it took effect. Returns whether this log changed, in which case the caller
        must write it to storage again.
        """
        first, last = self.entries[-1] if self.entries else (step, ())
        if splits == last:
            return False
        extends_last = splits_up_to(splits, step - 1) == last
        self.entries = [
            *self.entries[: -1 if extends_last else None],
            (first if extends_last else step, splits),
        ]
        return True

    def leading_to(self, step: int) -> BatchSplits:
        """Return how batches were divided over ranks and microbatches in all steps up to `step`.

        Returns () if that is unknown.
        """
        candidates = (splits for first, splits in reversed(self.entries) if first <= step)
        return splits_up_to(next(candidates, self.entries[0][1] if self.entries else ()), step)


def as_batch_splits(stored: Iterable[Sequence[Any]]) -> BatchSplits:
    """Convert lists read from JSON or a checkpoint back into `BatchSplit` tuples.

    Each tuple says how batches were divided over ranks and into microbatches, from some step on.
    """
    return tuple(BatchSplit(*split) for split in stored)


def splits_up_to(splits: BatchSplits, step: int) -> BatchSplits:
    """Return the `BatchSplit`s that took effect at or before `step`.

    Each says how batches are divided over ranks and into microbatches, from its first step on.
    """
    return tuple(split for split in splits if split.first_step <= step)


def _parse_batch_splits(data: bytes) -> list[tuple[int, BatchSplits]]:
    """Parse the JSON record of how a run's batches were divided over ranks and microbatches.

    Returns pairs of a step and the history of divisions to use when replaying that step or a later
    one. Raises `ValueError` if the JSON is malformed.
    """
    try:
        return [(int(first), as_batch_splits(splits)) for first, splits in json.loads(data)]
    except TypeError:
        raise ValueError("it is not a list of batch splits") from None


class HyperparameterChanges:
    """Encodes the optimizers' hyperparameters, such as learning rates, as a table of changes.

    A table row gives one hyperparameter's `values`, one for each parameter group. Under most
    schedules, all groups are the last stored `values` times a common `factor`. The row then gives
    only that factor.
    """

    def __init__(self) -> None:
        self._last_packed: dict[str, bytes] = {}
        self._bases: dict[str, list[float]] = {}

    def new_rows(self, step: int, hyperparameters: Hyperparameters) -> list[tuple[Any, ...]]:
        """Return a table row for each hyperparameter that differs from the previous step's."""
        rows = []
        for name, data in hyperparameters.items():
            if self._last_packed.get(name) != data:
                self._last_packed[name], values = data, array("d", data).tolist()
                if (factor := _common_factor(self._bases.get(name, ()), values)) is None:
                    self._bases[name] = values
                rows.append((step, name, values if factor is None else None, factor))
        return rows


class HyperparameterLog:
    """Reads the optimizer hyperparameters that a run recorded, for look-up by step."""

    def __init__(self, run: Files) -> None:
        self._changes: dict[str, list[_Change]] = defaultdict(list)
        table, bases = read_table(run, layout.HYPERPARAMETERS).table, {}
        for step, name, values, factor in zip(*table.to_pydict().values(), strict=True):
            changes = self._changes[name]
            while changes and changes[-1][0] >= step:  # A crash lost that step, and it was redone.
                changes.pop()
            if values is not None:
                bases[name] = values
            changes.append((step, bases.get(name, ()), 1.0 if factor is None else factor))

    def at(self, step: int) -> dict[str, list[float]]:
        """Return each hyperparameter's values at `step`, one for each parameter group."""
        by_name = {}
        for name, changes in self._changes.items():
            if count := bisect_right(changes, step, key=lambda change: change[0]):
                _, values, factor = changes[count - 1]
                by_name[name] = [value * factor for value in values]
        return by_name


def _common_factor(base: Sequence[float], values: Sequence[float]) -> float | None:
    """Return the factor that scales all of `base` to `values`, or `None` if no factor does.

    The result is also `None` for a single value, which is as cheap to store as a factor.
    """
    if len(base) != len(values) or len(base) < 2 or not base[0]:
        return None
    factor, pairs = values[0] / base[0], zip(base, values, strict=True)
    return factor if all(math.isclose(a * factor, b, rel_tol=1e-13) for a, b in pairs) else None
