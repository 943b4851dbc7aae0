"""The full-screen dashboard. `progress="dashboard"` feeds it events, `watch` a run's files."""

from __future__ import annotations

import contextlib
import re
import termios
from collections import deque
from typing import TextIO

from raytrainer.storage.files import Files
from raytrainer.ui.display import Controls
from raytrainer.ui.drawn import LiveDisplay, RedrawThrottle
from raytrainer.ui.screen import KILL, STOP, DashboardView
from raytrainer.ui.terminal import Terminal, Write, intercepting, read_keys, whole_screen

_TICK_SECONDS = 0.1
_HELD_WRITES = 10_000
_LINE_LENGTH = 500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Dashboard(LiveDisplay):
    """Prints show among the events, and are written out once the screen is given back."""

    way_out = KILL

    def __init__(self, controls: Controls, files: Files | None) -> None:
        super().__init__(files)
        self.screen = DashboardView(self.way_out)
        self.stale = True  # Something has changed that should show at once.
        self._controls = controls
        self._terminal = Terminal()
        self._frame_pace, self._plot_pace = RedrawThrottle(0.2), RedrawThrottle(0.5)
        self._size = (0, 0)
        self._held: deque[tuple[TextIO, str]] = deque(maxlen=_HELD_WRITES)
        self._printed: deque[str] = deque(maxlen=20)
        self._partial = ""
        self._keyboard = True

    def begin(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self._release_prints)
        undo.enter_context(intercepting(self._hold))
        undo.enter_context(whole_screen(self._terminal))

    def paint(self) -> None:
        size = self._terminal.size()
        stale, self.stale = self.stale or size != self._size, False
        if stale or self._frame_pace.due:
            self._draw(size, replot=stale or self._plot_pace.due)
        for key in self._keys():
            with self.lock:
                choice = self.screen.press(key, self.live, self.curves.names(self.history))
            self.stale = True
            if choice is not None:
                self.choose(choice)

    def choose(self, choice: str) -> None:
        if choice == STOP:
            self._controls.stop("stopped from the dashboard")
        elif choice == KILL:
            self._controls.kill()

    def _keys(self) -> list[str]:
        if self._keyboard:
            try:
                return read_keys(_TICK_SECONDS)
            except (EOFError, OSError, termios.error):  # The terminal has gone.
                self._keyboard = False
        self.closing.wait(_TICK_SECONDS)
        return []

    def _draw(self, size: tuple[int, int], replot: bool) -> None:
        self._size = size
        with self.lock, (self._plot_pace if replot else self._frame_pace).timing():
            while self._printed:
                self.live.notice("PRINT", self._printed.popleft())
            if replot:
                self.screen.forget_plot()
            lines = self.screen.draw(self.live, self.curves, self.history, *size)
            encoded = self._terminal.encode(lines)
        # Every line, each time: that also repairs what C code has written over.
        codes = (f"\x1b[{row};1H{line}\x1b[K" for row, line in enumerate(encoded, 1))
        if not self.closing.is_set():
            self._terminal.send("".join(codes))

    def _hold(self, stream: TextIO, write: Write, text: str) -> None:
        self._held.append((stream, text))
        *lines, rest = (self._partial + text).split("\n")
        self._partial = rest.rsplit("\r", 1)[-1][:_LINE_LENGTH]
        self._printed.extend(_COLOUR.sub("", line) for line in lines if line.strip())

    def _release_prints(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if len(self._held) == _HELD_WRITES:
                self._terminal.send("(Earlier prints are left out.)\n")
            for stream, text in self._held:
                stream.write(text)
                stream.flush()
