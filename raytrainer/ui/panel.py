"""Shows progress in a terminal, as a live panel below the user's own output.

The cursor stays at the end of the user's output, above the panel. So prints, partial lines and
prompts behave as usual, and a killed process leaves nothing to restore.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import TextIO

from rich.text import Text

from raytrainer.storage.files import Files
from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import describe_change
from raytrainer.ui import formatting, widgets
from raytrainer.ui.curves import WHOLE_RUN
from raytrainer.ui.live_display import LiveDisplay, RedrawThrottle
from raytrainer.ui.terminal import Terminal, Write, intercept_writes
from raytrainer.ui.widgets import chart

_TICK_SECONDS = 0.1
_MAX_WIDTH = 120
_BODY_LINES = 8
_ERASE = "\x1b[J"


class PanelDisplay(LiveDisplay):
    """Draws progress bars, metrics and the loss curve below the terminal's cursor."""

    shows_notes = True

    def __init__(self, files: Files | None) -> None:
        super().__init__(files)
        self._terminal = Terminal()
        self._write_lock = threading.RLock()
        self._frame_throttle, self._plot_throttle = RedrawThrottle(0.2), RedrawThrottle(0.5)
        self._size = (0, 0)
        self._plot: list[Text] = []
        self._lines: list[str] = []
        self._visible = False
        self._is_midline = False
        self._shown_at = 0.0

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Start intercepting prints, so that they appear above the progress panel.

        Pushes onto `undo` the clean-up, which ends the interception and prints the final frame.
        """
        undo.callback(self._print_final_frame)
        undo.enter_context(intercept_writes(self._write_above))

    def update(self, events: Sequence[ev.Event]) -> None:
        """Print a note when the run starts and when its workers change."""
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.write(formatting.start_line(event), "NOTE")
            elif isinstance(event, ev.WorkersChanged):
                self.write(one_line(describe_change(event)), "NOTE")

    def paint(self) -> None:
        resized = self._terminal.size() != self._size
        if resized or self._frame_throttle.due:
            self._compose(replot=resized or self._plot_throttle.due)
            self._show()
        elif not self._visible:
            self._show()
        self.closing.wait(_TICK_SECONDS)

    def _compose(self, replot: bool) -> None:
        """Lay out the progress panel's next frame. `replot` also redraws the loss curve."""
        self._size = columns, rows = self._terminal.size()
        width = min(columns - 1, _MAX_WIDTH)
        table_width = min(max(width * 2 // 5, 31), 40) if width >= 60 else width
        height = min(_BODY_LINES, rows // 2 - 3)
        with self.lock:
            live, curves, history = self.live, self.curves, self.history
            if replot and curves.step and table_width < width and height > 3:
                with self._plot_throttle.timing():
                    self._plot = chart(
                        curves.for_metric("loss", WHOLE_RUN, history),
                        width - table_width - 3,
                        height,
                    )
            elif replot:
                self._plot = []
            with self._frame_throttle.timing():
                lines = [widgets.headline(live, width)]
                if live.about:
                    lines += widgets.progress_lines(live, width)
                if curves.step and height > 1:
                    values = widgets.metrics_table(live, curves, history, table_width, height)
                    lines += [Text(), *widgets.side_by_side(values, table_width, self._plot)]
                if live.status == "running":  # Afterwards, the summary has the diagnosis.
                    lines += widgets.diagnosis_lines(live)
                lines = [widgets.fit_width(line, width) for line in lines[: max(rows - 2, 0)]]
                for line in lines:
                    line.rstrip()
                self._lines = self._terminal.encode(lines)

    def _show(self) -> None:
        """Draw the progress panel below the terminal's cursor, and put the cursor back."""
        with self._write_lock:
            if self.closing.is_set() or not (lines := self._lines):
                return
            # Moving down and up again scrolls to make space, and keeps the cursor's column.
            scroll = "\x1bD" * len(lines) + f"\x1b[{len(lines)}A"
            body = "".join(f"\r\n{line}\x1b[K" for line in lines)
            self._terminal.send(f"{scroll}\x1b7\x1b[?7l{body}{_ERASE}\x1b[?7h\x1b8")
            self._visible, self._shown_at = True, time.monotonic()

    def _write_above(self, stream: TextIO, write: Write, text: str) -> None:
        """Print intercepted text above the progress panel, by erasing and redrawing the panel."""
        with self._write_lock:
            if self._visible:
                self._terminal.send(_ERASE)
                self._visible = False
            write(text)
            stream.flush()
            self._is_midline = not text.endswith("\n") if text else self._is_midline
            # Redraw at once to avoid flicker, but in a flood of prints wait for the next tick.
            if text.endswith("\n") and time.monotonic() - self._shown_at > _TICK_SECONDS / 4:
                self._show()

    def _print_final_frame(self) -> None:
        """Print the last frame as ordinary output, with the cursor below it."""
        self._terminal.send(_ERASE + "\n" * self._is_midline)
        if self.live.about:
            self._compose(replot=True)
            self._terminal.send("".join(f"\n{line}" for line in self._lines) + "\n")
