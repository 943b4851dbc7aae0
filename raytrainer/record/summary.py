"""A run's summary as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raytrainer.control.monitor import Monitor, Row
from raytrainer.record.arrays import folded, shape_of
from raytrainer.record.live import Live, plural
from raytrainer.text import one_line


def number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, int | float) else "-"


def metric_names(history: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in history for name in row if "/" in name))


def summarise(headline: str, live: Live, history: Sequence[Row]) -> str:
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


def columns(table: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Rows as aligned lines: the first `left` columns to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]
