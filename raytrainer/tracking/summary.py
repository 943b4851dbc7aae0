"""Formats a run's summary as plain text, and groups the keys of array-valued metrics.

A metric that returns a matrix or a long vector has a key for each cell, such as
`valid/confusion/0/1`. Displays show one entry for the whole array.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.text import format_number, format_table, one_line, plural
from raytrainer.tracking.run_status import RunStatus

_CELL_KEY = re.compile(r"(.+?/.+?)((?:/[0-9]{1,5})+)", re.DOTALL)
_MAX_LISTED_CELLS = 10  # A vector up to this length is shown value by value.
Cells = dict[tuple[int, ...], str]  # An array metric's keys, by the index of their cell.


def format_summary(headline: str, status: RunStatus, history: Sequence[Row]) -> str:
    """Format a run's summary: its model, last and best metrics, bottlenecks and warnings."""
    lines = [one_line(headline)]
    if about := status.about:
        size = plural(about["parameters"], "parameter")
        lines.append(
            f"Model: {one_line(about['model'])}, {size} ({about['trainable']:,} trainable)"
        )
    # Epochs identify rows only if there are several epochs, with one row each.
    unit = "epoch" if len({row["epoch"] for row in history}) >= max(len(history), 2) else "step"
    table = [["metric", "last", "lowest", unit, "highest", unit]]
    for name, array in collapse_arrays(metric_names(history)).items():
        if array:
            table.append([one_line(name), format_shape(array), *"----"])
            continue
        last = next(row[name] for row in reversed(history) if name in row)
        cells = [one_line(name), format_number(last)]
        for mode in ("min", "max"):
            best = [history[index] for index in Monitor(name, mode).best(history)]
            cells += [format_number(best[0][name]), str(best[0][unit])] if best else ["-", "-"]
        table.append(cells)
    if len(table) > 1:
        lines += ["", *format_table(table)]
    if diagnosis := status.describe_bottlenecks():
        lines += ["", *diagnosis]
    if status.warnings:
        lines += ["", *(f"Warning: {one_line(text)}" for text in status.warnings.values())]
    return "\n".join(lines)


def metric_names(history: Sequence[Row]) -> list[str]:
    """Return the names of the metrics in the history, in order of first appearance."""
    return list(dict.fromkeys(name for row in history for name in row if "/" in name))


def collapse_arrays(keys: Iterable[str]) -> dict[str, Cells]:
    """Group metric keys for display, so that a matrix or a long vector is listed once.

    The result keeps the order of `keys`. An array's name maps to its elements' keys by index, such
    as `{(0, 1): "valid/confusion/0/1"}`. Any other key maps to an empty dict.
    """
    arrays = find_arrays(keys := list(keys))
    owners = {key: name for name, cells in arrays.items() for key in cells.values()}
    return {(name := owners.get(key, key)): arrays.get(name, {}) for key in keys}


def find_arrays(keys: Iterable[str]) -> dict[str, Cells]:
    """Find the matrices and long vectors among metric keys such as `valid/confusion/0/1`.

    Maps each array's name, such as `valid/confusion`, to its elements' keys by index. If that name
    is itself one of `keys`, `/*` is appended to it.
    """
    by_prefix: dict[str, Cells] = defaultdict(dict)
    for key in (keys := dict.fromkeys(keys)):
        if cell := _parse_cell_key(key):
            by_prefix[cell[0]][cell[1]] = key
    return {
        name + "/*" * (name in keys): cells for name, cells in by_prefix.items() if _is_array(cells)
    }


def format_shape(cells: Cells) -> str:
    """Format an array metric's shape, such as `[3x3]`."""
    return f"[{'x'.join(str(max(axis) + 1) for axis in zip(*cells, strict=True))}]"


@lru_cache(1 << 15)
def _parse_cell_key(key: str) -> tuple[str, tuple[int, ...]] | None:
    """Parse a metric key such as `valid/confusion/0/1` into `("valid/confusion", (0, 1))`.

    Returns `None` if the key is not a metric's full name followed by integer indices.
    """
    match = _CELL_KEY.fullmatch(key)
    return (match[1], tuple(map(int, match[2][1:].split("/")))) if match else None


def _is_array(cells: Cells) -> bool:
    """Return whether keys such as `valid/confusion/0/1` should be shown as one array, not singly.

    They should if they form a matrix, or a vector that is too long to list.
    """
    axes = set(map(len, cells))
    return len(axes) == 1 and len(cells) > (_MAX_LISTED_CELLS if axes == {1} else 1)
