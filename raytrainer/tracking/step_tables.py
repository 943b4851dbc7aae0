"""The optimizers' rates and other numbers in each step, as a table of their changes.

A row gives one name's `values`, one for each parameter group. Where all groups have changed by the
same `factor` since the last row with values, as under most schedules, it gives only that.

How each step's batches were cut, which decides its pieces and their seeds.

A step that is done again keeps its first row, although it may then be cut otherwise. So a row
belongs with the cuts of all the steps that led to it, which need not be those of the rows before.

The numbers that were logged in each step: a row for each, since their names are not known.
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
from raytrainer.tracking.events import BatchSplit, Cuts, Hyperparameters
from raytrainer.tracking.tables import SCHEMAS, numbers, read_part, read_table
from raytrainer.utils import validation

_TAKEN = frozenset({*SCHEMAS[layout.STEPS].names, "weight_per_second"})
_Entry = tuple[int, Sequence[float], float]  # A step, the values and their factor.


def column_of(name: str) -> str:
    return f"logged/{name}" if name in _TAKEN else printable(name)


class LoggedValueFilter:
    """A step that is done again after a crash keeps its first values."""

    def __init__(self, run: Files) -> None:
        self._step, self._names = 0, set[str]()
        for number in numbers(run, layout.VALUES)[-2:]:
            for row in read_part(run, layout.VALUES, number).select(["step", "name"]).to_pylist():
                self._is_new(row["step"], row["name"])

    def rows(self, logged: Iterable[ev.StepValues]) -> list[tuple[Any, ...]]:
        return [
            (step, time, column, value)
            for step, _, time, values in logged
            for name, value in values.items()
            if self._is_new(step, column := column_of(name))
        ]

    def _is_new(self, step: int, name: str) -> bool:
        if step > self._step:
            self._step, self._names = step, set()
        if step < self._step or name in self._names:
            return False
        self._names.add(name)
        return True


def read_steps(run: Files) -> pa.Table:
    """A row for each step, and a column for each name. It is null where nothing was logged."""
    import pyarrow.compute as pc

    steps, values = (read_table(run, folder).table for folder in (layout.STEPS, layout.VALUES))
    names, columns = steps.column_names, steps.columns
    by_name = pc.dictionary_encode(values["name"].combine_chunks())
    grouped, start = values.take(pc.sort_indices(by_name.indices)), 0
    counts = np.bincount(by_name.indices.to_numpy()).tolist()
    for name, count in zip(by_name.dictionary.to_pylist(), counts, strict=True):
        own, start = grouped.slice(start, count), start + count
        places = pc.index_in(steps["step"], own["step"].combine_chunks())
        names.append(name)
        columns.append(own["value"].take(places))
    return pa.table(columns, names=names)


def as_cuts(stored: Iterable[Sequence[Any]]) -> Cuts:
    return tuple(BatchSplit(*each) for each in stored)


def up_to(cuts: Cuts, step: int) -> Cuts:
    return tuple(each for each in cuts if each.first <= step)


class BatchSplitLog:
    """Each entry has the first row that it is for, and the cuts."""

    def __init__(self, run: Files) -> None:
        try:
            self.entries = run.parse(layout.CUTS, _entries, validation.JSON_BYTES)
        except FileNotFoundError:
            self.entries = []

    def add(self, step: int, cuts: Cuts) -> bool:
        """For the new rows from `step` on. Returns whether that is news."""
        first, last = self.entries[-1] if self.entries else (step, ())
        if cuts == last:
            return False
        goes_on = up_to(cuts, step - 1) == last
        self.entries = [
            *self.entries[: -1 if goes_on else None],
            (first if goes_on else step, cuts),
        ]
        return True

    def leading_to(self, step: int) -> Cuts:
        """Empty if the run did not record them."""
        found = (cuts for first, cuts in reversed(self.entries) if first <= step)
        return up_to(next(found, self.entries[0][1] if self.entries else ()), step)


def _entries(data: bytes) -> list[tuple[int, Cuts]]:
    try:
        return [(int(first), as_cuts(cuts)) for first, cuts in json.loads(data)]
    except TypeError:
        raise ValueError("it is no list of cuts") from None


class HyperparameterChanges:
    """Turns consecutive steps' values into rows."""

    def __init__(self) -> None:
        self._last: dict[str, bytes] = {}
        self._bases: dict[str, list[float]] = {}

    def rows(self, step: int, now: Hyperparameters) -> list[tuple[Any, ...]]:
        rows = []
        for name, data in now.items():
            if self._last.get(name) != data:
                self._last[name], values = data, array("d", data).tolist()
                if (factor := _common_factor(self._bases.get(name, ()), values)) is None:
                    self._bases[name] = values
                rows.append((step, name, values if factor is None else None, factor))
        return rows


class HyperparameterLog:
    """What a run has recorded."""

    def __init__(self, run: Files) -> None:
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        table, bases = read_table(run, layout.HYPERPARAMETERS).table, {}
        for step, name, values, factor in zip(*table.to_pydict().values(), strict=True):
            entries = self._entries[name]
            while entries and entries[-1][0] >= step:  # That step's own row was lost in a crash.
                entries.pop()
            if values is not None:
                bases[name] = values
            entries.append((step, bases.get(name, ()), 1.0 if factor is None else factor))

    def at(self, step: int) -> dict[str, list[float]]:
        found = {}
        for name, entries in self._entries.items():
            if known := bisect_right(entries, step, key=lambda entry: entry[0]):
                _, values, factor = entries[known - 1]
                found[name] = [value * factor for value in values]
        return found


def _common_factor(base: Sequence[float], values: Sequence[float]) -> float | None:
    if len(base) != len(values) or len(base) < 2 or not base[0]:
        return None
    factor, pairs = values[0] / base[0], zip(base, values, strict=True)
    return factor if all(math.isclose(a * factor, b, rel_tol=1e-13) for a, b in pairs) else None
