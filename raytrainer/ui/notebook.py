"""Shows progress in a notebook, as one output that is updated in place.

The output is plain HTML with no script or widget, so it works in any front end and stays in the
saved file.
"""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Sequence
from html import escape
from typing import Any

from raytrainer.control.early_stopping import SPLITS
from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import describe_change
from raytrainer.ui import formatting, plot
from raytrainer.ui.curves import WHOLE_RUN, Curve
from raytrainer.ui.live_display import LiveDisplay, RedrawThrottle

_COLOURS = {"run": "#2e9e5b", "train": "#1f9bcf", "valid": "#c74bb5"}
_WIDTH, _HEIGHT, _LEFT_MARGIN, _BOTTOM_MARGIN = 420, 150, 48, 18
_SHOWN_METRICS = 12
_DIM = "opacity:.65"


class NotebookDisplay(LiveDisplay):
    """Shows progress bars, metrics and the loss curve in a notebook cell's output."""

    shows_notes = True

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Show the run's progress as a new cell output, and push a final redraw onto `undo`."""
        self._throttle, self._id = RedrawThrottle(0.5), uuid.uuid4().hex
        self._publish(update=False)
        undo.callback(self._publish)

    def update(self, events: Sequence[ev.Event]) -> None:
        """Print a note in the notebook whenever workers join or leave the run."""
        for event in events:
            if isinstance(event, ev.WorkersChanged):
                self.write(one_line(describe_change(event)), "NOTE")

    def paint(self) -> None:
        if not self.closing.wait(0.1) and self._throttle.due:
            with self._throttle.timing():
                self._publish()

    def _publish(self, update: bool = True) -> None:
        """Show the run's progress in the notebook, replacing the previous output if `update`."""
        with self.lock:
            live = self.live
            plain = one_line(f"{live.name}: {formatting.status(live)}, step {live.step:,}")
            content = {"text/html": self._html(), "text/plain": plain}
        notebook: Any = sys.modules["IPython"].display
        notebook.display(content, raw=True, display_id=self._id, update=update)

    def _html(self) -> str:
        """Render the run's current state as HTML."""
        live = self.live
        reason = f": {live.reason}" if live.reason and live.status != "completed" else ""
        status = _escape_line(formatting.status(live) + reason)
        setup = _escape_line(formatting.describe_setup(live))
        head = (
            f"<b>{_escape_line(live.name)}</b> &nbsp;{status} &nbsp;"
            f'<span style="{_DIM}">{setup} &nbsp;{formatting.elapsed(live)}</span>'
        )
        ends = (" · ".join(formatting.speed_texts(live)), formatting.last_checkpoint(live))
        bars = "".join(
            _bar_html(bar, end)
            for bar, end in zip(formatting.progress_bars(live), ends, strict=True)
        )
        body = _table_html(formatting.latest_by_split(live, self.history)) + _plot_svg(
            self.curves.for_metric("loss", WHOLE_RUN, self.history)
        )
        findings = "".join(
            f"<div>{_escape_line(finding)}</div>" for finding in live.describe_bottlenecks()
        )
        # The classes keep MathJax from reading a user's dollar signs as formulas.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.7 sans-serif">'
            f"<div>{head}</div>{bars}"
            f'<div style="display:flex;flex-wrap:wrap;gap:32px;align-items:start">{body}</div>'
            f"{findings}</div>"
        )


def _escape_line(text: str) -> str:
    """Convert text to one line that is safe to put in HTML."""
    return escape(one_line(text))


def _bar_html(bar: formatting.ProgressBar, end: str) -> str:
    """Render a progress bar as HTML, followed by the text `end`."""
    filled = f"width:{100 * (bar.fraction or 0):.1f}%;background:{_COLOURS.get(bar.label, 'gray')}"
    return (
        '<div style="display:flex;align-items:center;gap:12px">'
        f'<span style="width:3em">{_escape_line(bar.label)}</span>'
        '<div style="width:300px;background:#8883;border-radius:3px">'
        f'<div style="height:6px;border-radius:3px;{filled}"></div></div>'
        f'<span>{bar.counts}</span><span style="{_DIM}">{end}</span></div>'
    )


def _table_html(values: dict[str, dict[str, Any]]) -> str:
    """Render the metrics' train and validation values as an HTML table."""
    titles = "".join(f'<th style="color:{_COLOURS[s]}">{s}</th>' for s in SPLITS)
    rows = (
        f'<tr><td style="text-align:left">{_escape_line(name)}</td>'
        + "".join(f"<td>{formatting.format_value(by_split.get(split))}</td>" for split in SPLITS)
        + "</tr>"
        for name, by_split in list(values.items())[:_SHOWN_METRICS]
    )
    return f'<table style="margin:8px 0"><tr><th></th>{titles}</tr>{"".join(rows)}</table>'


def _plot_svg(curves: Sequence[Curve]) -> str:
    """Render curves as an SVG plot, or as nothing if there are none."""
    if not curves:
        return ""
    fitted = plot.fit_curves(curves, _WIDTH // 2, 5, 4, plot.DEFAULT_SCALES)
    shapes = []
    for position, label in fitted.y_ticks:
        y = (1 - position) * _HEIGHT
        shapes.append(f'<path d="M0 {y:.0f}H{_WIDTH}" stroke="#8883"/>')
        shapes.append(f'<text x="-6" y="{y + 4:.0f}" text-anchor="end">{label}</text>')
    for position, label in fitted.x_ticks:
        anchor = f'x="{position * _WIDTH:.0f}" y="{_HEIGHT + 14}"'
        shapes.append(f'<text {anchor} text-anchor="middle">{label}</text>')
    for curve in fitted.curves:
        pairs = zip(curve.x * _WIDTH, (1 - curve.y) * _HEIGHT, strict=True)
        points = [f"{x:.1f},{y:.1f}" for x, y in pairs]
        pen = f'stroke="{_COLOURS[curve.split]}" stroke-width="2" stroke-linecap="round"'
        # The first point is repeated so that a curve of one point shows as a dot.
        shapes.append(f'<polyline points="{points[0]} {" ".join(points)}" fill="none" {pen}/>')
    width, height = _LEFT_MARGIN + _WIDTH + 20, _HEIGHT + _BOTTOM_MARGIN + 10
    return (
        f'<svg width="{width}" height="{height}" viewBox="{-_LEFT_MARGIN} -10 {width} {height}" '
        f'font-size="11" fill="currentColor" role="img" aria-label="loss">{"".join(shapes)}</svg>'
    )
