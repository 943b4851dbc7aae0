"""The live panel of `progress="auto"` in a terminal.

It hangs below the cursor, which stays where the user's output has come to. So prints, half
lines and prompts behave as they always do, and a killed process leaves nothing to restore.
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
from raytrainer.ui.curves import WHOLE
from raytrainer.ui.live_display import LiveDisplay, RedrawThrottle
from raytrainer.ui.terminal import Terminal, Write, intercepting
from raytrainer.ui.widgets import chart

_TICK_SECONDS = 0.1
_WIDEST = 120
_BODY_LINES = 8
_ERASE = "\x1b[J"


class PanelDisplay(LiveDisplay):
    notes = True

    def __init__(self, files: Files | None) -> None:
        super().__init__(files)
        self._terminal = Terminal()
        self._writing = threading.RLock()
        self._frame_pace, self._plot_pace = RedrawThrottle(0.2), RedrawThrottle(0.5)
        self._size = (0, 0)
        self._plot: list[Text] = []
        self._lines: list[str] = []
        self._visible = False
        self._midline = False
        self._shown_at = 0.0

    def begin(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self._leave)
        undo.enter_context(intercepting(self._make_way))

    def update(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.write(formatting.opening(event), "NOTE")
            elif isinstance(event, ev.WorkersChanged):
                self.write(one_line(describe_change(event)), "NOTE")

    def paint(self) -> None:
        resized = self._terminal.size() != self._size
        if resized or self._frame_pace.due:
            self._compose(replot=resized or self._plot_pace.due)
            self._show()
        elif not self._visible:
            self._show()
        self.closing.wait(_TICK_SECONDS)

    def _compose(self, replot: bool) -> None:
        self._size = columns, rows = self._terminal.size()
        width = min(columns - 1, _WIDEST)
        table = min(max(width * 2 // 5, 31), 40) if width >= 60 else width
        height = min(_BODY_LINES, rows // 2 - 3)
        with self.lock:
            live, curves, history = self.live, self.curves, self.history
            if replot and curves.step and table < width and height > 3:
                with self._plot_pace.timing():
                    self._plot = chart(curves.of("loss", WHOLE, history), width - table - 3, height)
            elif replot:
                self._plot = []
            with self._frame_pace.timing():
                lines = [widgets.headline(live, width)]
                if live.about:
                    lines += widgets.progress(live, width)
                if curves.step and height > 1:
                    values = widgets.metrics(live, curves, history, table, height)
                    lines += [Text(), *widgets.beside(values, table, self._plot)]
                if live.status == "running":  # Afterwards the summary says it.
                    lines += widgets.diagnosis(live)
                lines = [widgets.cut(line, width) for line in lines[: max(rows - 2, 0)]]
                for line in lines:
                    line.rstrip()
                self._lines = self._terminal.encode(lines)

    def _show(self) -> None:
        with self._writing:
            if self.closing.is_set() or not (lines := self._lines):
                return
            # Going down and up again scrolls to make room, and keeps the cursor's column.
            room = "\x1bD" * len(lines) + f"\x1b[{len(lines)}A"
            body = "".join(f"\r\n{line}\x1b[K" for line in lines)
            self._terminal.send(f"{room}\x1b7\x1b[?7l{body}{_ERASE}\x1b[?7h\x1b8")
            self._visible, self._shown_at = True, time.monotonic()

    def _make_way(self, stream: TextIO, write: Write, text: str) -> None:
        with self._writing:
            if self._visible:
                self._terminal.send(_ERASE)
                self._visible = False
            write(text)
            stream.flush()
            self._midline = not text.endswith("\n") if text else self._midline
            # At once, or it would flicker; but a flood of prints leaves it to the next tick.
            if text.endswith("\n") and time.monotonic() - self._shown_at > _TICK_SECONDS / 4:
                self._show()

    def _leave(self) -> None:
        """The last frame stays, with the cursor below it."""
        self._terminal.send(_ERASE + "\n" * self._midline)
        if self.live.about:
            self._compose(replot=True)
            self._terminal.send("".join(f"\n{line}" for line in self._lines) + "\n")
