"""A run's summary as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from raytrainer.control.monitor import Monitor, Row
from raytrainer.record.arrays import folded, shape_of
from raytrainer.record.live import RunStatus
from raytrainer.text import columns, number, one_line, plural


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
