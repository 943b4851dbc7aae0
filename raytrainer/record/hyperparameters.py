"""The optimizers' rates and other numbers in each step, as a table of their changes.

A row gives one name's `values`, one for each parameter group. Where all groups have changed by the
same `factor` since the last row with values, as under most schedules, it gives only that.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raytrainer.record.events import Hyperparameters
from raytrainer.record.tables import read_table
from raytrainer.storage import layout
from raytrainer.storage.files import Files

_Entry = tuple[int, Sequence[float], float]  # A step, the values and their factor.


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
