"""A run's summary as plain text.

A metric that gives a matrix, or a long vector, has a key for each cell. Displays show one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.text import columns, number, one_line, plural
from raytrainer.tracking.run_status import RunStatus

_CELL = re.compile(r"(.+?/.+?)((?:/[0-9]{1,5})+)", re.DOTALL)
_LISTED = 10  # A vector up to this length is shown value by value.
Cells = dict[tuple[int, ...], str]  # Their keys, by their indices.


def arrays_in(keys: Iterable[str]) -> dict[str, Cells]:
    """By the key that the cells begin with. If that has a value of its own, `/*` follows it."""
    found: dict[str, Cells] = defaultdict(dict)
    for key in (keys := dict.fromkeys(keys)):
        if cell := _cell(key):
            found[cell[0]][cell[1]] = key
    return {
        name + "/*" * (name in keys): cells for name, cells in found.items() if _is_array(cells)
    }


def folded(keys: Iterable[str]) -> dict[str, Cells]:
    """In their order, with each array's cells under one key. Any other has none."""
    arrays = arrays_in(keys := list(keys))
    owners = {key: name for name, cells in arrays.items() for key in cells.values()}
    return {(name := owners.get(key, key)): arrays.get(name, {}) for key in keys}


def shape_of(cells: Cells) -> str:
    return f"[{'x'.join(str(max(axis) + 1) for axis in zip(*cells, strict=True))}]"


@lru_cache(1 << 15)
def _cell(key: str) -> tuple[str, tuple[int, ...]] | None:
    found = _CELL.fullmatch(key)
    return (found[1], tuple(map(int, found[2][1:].split("/")))) if found else None


def _is_array(cells: Cells) -> bool:
    axes = set(map(len, cells))
    return len(axes) == 1 and len(cells) > (_LISTED if axes == {1} else 1)


def metric_names(history: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in history for name in row if "/" in name))


def summarise(headline: str, live: RunStatus, history: Sequence[Row]) -> str:
    lines = [one_line(headline)]
    if about := live.about:
        size = plural(about["parameters"], "parameter")
        lines.append(
            f"Model: {one_line(about['model'])}, {size} ({about['trainable']:,} trainable)"
        )
    # An epoch says when only if it has just one row, and is not the only one.
    when = "epoch" if len({row["epoch"] for row in history}) >= max(len(history), 2) else "step"
    table = [["metric", "last", "lowest", when, "highest", when]]
    for name, array in folded(metric_names(history)).items():
        if array:
            table.append([one_line(name), shape_of(array), *"----"])
            continue
        last = next(row[name] for row in reversed(history) if name in row)
        cells = [one_line(name), number(last)]
        for mode in ("min", "max"):
            best = [history[index] for index in Monitor(name, mode).best(history)]
            cells += [number(best[0][name]), str(best[0][when])] if best else ["-", "-"]
        table.append(cells)
    if len(table) > 1:
        lines += ["", *columns(table)]
    if diagnosis := live.diagnosis():
        lines += ["", *diagnosis]
    if live.warnings:
        lines += ["", *(f"Warning: {one_line(text)}" for text in live.warnings.values())]
    return "\n".join(lines)
