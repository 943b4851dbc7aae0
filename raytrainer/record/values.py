"""The numbers that were logged in each step: a row for each, since their names are not known."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer.record import events as ev
from raytrainer.record.tables import SCHEMAS, numbers, read_part, read_table
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import printable

_TAKEN = frozenset({*SCHEMAS[layout.STEPS].names, "weight_per_second"})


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
