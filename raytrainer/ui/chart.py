"""A plot as lines of braille dots."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import plotext
from rich.console import Console
from rich.text import Text

from raytrainer.ui import plot
from raytrainer.ui.curves import Curve
from raytrainer.ui.display import draw
from raytrainer.ui.plot import USUAL, Scales

COLOURS = {"train": "cyan", "valid": "magenta"}
_MARKED_POINTS = 40  # A curve of no more points shows each of them.


Pens = Mapping[str, tuple[str, str]]  # By a curve's split or other name: its colour and its mark.
# Different marks tell the splits apart when there is no colour.
_SPLITS: Pens = {"train": (COLOURS["train"], "•"), "valid": (COLOURS["valid"], "●")}


def print_chart(curves: Sequence[Curve], pens: Pens, scales: Scales, *, beside: int) -> None:
    """It leaves room on the screen for so many other lines."""
    console = Console(highlight=False)
    if curves and console.encoding.startswith("utf"):
        height = min(max(console.height - beside - 2, 9), 18)
        lines = chart(curves, min(console.width, 110), height, scales, pens)
        with console.capture() as drawn:
            console.print(*lines, sep="\n", crop=True, no_wrap=True)
        draw(drawn.get().rstrip("\n"), sys.stdout)


def chart(
    curves: Sequence[Curve], width: int, height: int, scales: Scales = USUAL, pens: Pens = _SPLITS
) -> list[Text]:
    """`height` lines, of which the last is the x axis."""
    rows = height - 1
    if not curves or rows < 2 or width < 20:
        hint = Text("" if curves else "no values yet".center(width), "dim")
        return [hint if row == height // 2 else Text() for row in range(height)]
    ticks = max(width // (10 if scales.log_x else 14), 2), max((rows + 1) // 2, 2)
    fitted = plot.fit(curves, 2 * width - 16, *ticks, scales)
    labels = {_cell(1 - place, rows): label for place, label in fitted.y_ticks}
    margin = max(4, *map(len, labels.values()), 0)
    columns = max(width - margin - 2, 4)
    lines = []
    for row, dots in enumerate(_dots(fitted.curves, pens, columns, rows)):
        axis = f"{labels[row]:>{margin}} ┤" if row in labels else f"{'':>{margin}} │"
        lines.append(Text.assemble((axis, "dim"), dots))
    corner = f"{'log' if fitted.log else '':>{margin}} └"
    return [*lines, Text(corner + _x_axis(fitted.x_ticks, columns), "dim")]


def _x_axis(ticks: plot.Ticks, columns: int) -> str:
    axis = ""
    for place, label in ticks:
        label = f" {label} "
        start = min(max(_cell(place, columns) - len(label) // 2, 0), columns - len(label))
        if start >= len(axis):
            axis = axis.ljust(start, "─") + label
    return axis.ljust(columns, "─")


def _dots(curves: Sequence[Curve], pens: Pens, columns: int, rows: int) -> list[Text]:
    figure = _figure()
    figure.clear()
    figure.plot_size(columns, rows)
    figure.theme("colorless")
    figure.axes(False)
    for axis in ("x", "y"):
        figure.ruler(axis).frequency(0).lim(0, 1).alignment("edge")
    for curve in curves:
        # A point on the very edge would fall off the canvas.
        x, y = (values.clip(1e-4, 1 - 1e-4).tolist() for values in (curve.x, curve.y))
        colour, mark = plotext.pixel(pens[curve.split][0]), pens[curve.split][1]
        figure.draw(figure.signal(x, y, marker=plotext.marker("braille", colour)).lines())
        if mark and len(x) <= min(_MARKED_POINTS, columns // 3):
            figure.draw(figure.signal(x, y, marker=plotext.marker(mark, colour)))
    return [Text.from_ansi(line) for line in figure.build().string().splitlines()[:rows]]


@functools.cache
def _figure() -> Any:
    """Not `plotext.figure`, on which the user's own code may be drawing."""
    terminal = type(plotext.terminal)()
    terminal.limit(False, False)
    return terminal._master


def _cell(place: float, cells: int) -> int:
    return min(max(int(place * cells), 0), cells - 1)
