"""The full-screen dashboard. `progress="dashboard"` feeds it events, `watch` a run's files.

What the dashboard shows and what its keys do. Nothing here touches a terminal.
"""

from __future__ import annotations

import contextlib
import re
import termios
from collections import deque
from collections.abc import Sequence
from typing import Any, TextIO

from rich.text import Text

from raytrainer.control.early_stopping import Row
from raytrainer.storage.files import Files
from raytrainer.tracking.run_status import RunStatus
from raytrainer.ui import widgets
from raytrainer.ui.curves import VIEWS, Curves
from raytrainer.ui.display import Controls
from raytrainer.ui.live_display import LiveDisplay, RedrawThrottle
from raytrainer.ui.plot import LINEAR, USUAL
from raytrainer.ui.terminal import Terminal, Write, intercepting, read_keys, whole_screen
from raytrainer.ui.widgets import COLOURS, chart

STOP, KILL, DETACH = "stop", "kill", "detach"
_PANES = {"w": "workers", "e": "events", "t": "text"}
_ESCAPE = "\x1b"
_TABLE = 34
_TICK_SECONDS = 0.1
_HELD_WRITES = 10_000
_LINE_LENGTH = 500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class DashboardView:
    """`way_out` is what `q` offers besides saving: `KILL` in the driver, `DETACH` from outside."""

    def __init__(self, way_out: str) -> None:
        self.metric, self.view = "loss", VIEWS[0]
        self.pane: str | None = None  # The one that fills the screen.
        self.asking = False
        self.stopping = False
        self._way_out = way_out
        self._scroll = 0
        self._plot: tuple[Any, list[Text]] = (None, [])

    def press(self, key: str, live: RunStatus, names: Sequence[str]) -> str | None:
        """Returns `STOP`, `KILL` or `DETACH` when the user has chosen it."""
        if self.asking:
            choice = {"s": STOP, self._way_out[0]: self._way_out}.get(key)
            self.asking = choice is None and key not in ("c", "q", _ESCAPE)
            self.stopping |= choice == STOP
            return choice
        if key == "q":
            if live.status not in ("starting", "running"):
                return DETACH
            self.asking = True
        elif key in _PANES or key == _ESCAPE:
            self.pane = None if self.pane == _PANES.get(key) else _PANES.get(key)
            self._scroll = 0
        elif key in ("left", "right"):
            at = names.index(self.metric) if self.metric in names else 0
            self.metric, self.pane = names[(at + (1 if key == "right" else -1)) % len(names)], None
        elif key in ("up", "down"):
            by = 1 if key == "down" else -1
            if self.pane is None:
                self.view = VIEWS[(VIEWS.index(self.view) + by) % len(VIEWS)]
            else:  # Workers are read from the top, logs from their end.
                self._scroll += by if self.pane == "workers" else -by
        return None

    def forget_plot(self) -> None:
        """The plot is the dear part of a frame, so it is kept until this is called."""
        self._plot = (None, [])

    def draw(
        self, live: RunStatus, curves: Curves, history: Sequence[Row], columns: int, rows: int
    ) -> list[Text]:
        """Exactly `rows` lines, none wider than `columns`."""
        width = max(columns - 2, 1)
        top = [widgets.headline(live, width), *widgets.progress(live, width)]
        top += [Text()] * (rows >= 24)
        height = max(rows - len(top) - 1, 0)
        if self.pane is None:
            body = self._overview(live, curves, history, width, height)
        else:
            body = self._one_pane(live, width, height)
        lines = [*[*top, *_filled(body, height)][: rows - 1], self._footer(live, width)]
        return [widgets.cut(Text.assemble(" ", line), columns - 1) for line in lines]

    def _overview(
        self, live: RunStatus, curves: Curves, history: Sequence[Row], width: int, height: int
    ) -> list[Text]:
        gap = [Text()] * (height >= 28)
        logs = [*gap, *_logs(live, width, min(max(height // 5, 4), 9))] if height >= 14 else []
        team = [*gap, *_workers(live, width, max(height // 4, 2))] if height >= 10 else []
        height -= len(logs) + len(team)
        names = curves.names(history)
        beside = width >= 76
        plot_width = width - _TABLE - 3 if beside else width
        wanted = (self.metric, self.view, plot_width, height)
        if self._plot[0] != wanted:
            found = curves.of(self.metric, self.view, history)
            cells = widgets.array(self.metric, history, plot_width, height - 1)
            scales = LINEAR if self.metric == "lr" else USUAL
            drawn = cells or chart(found, plot_width, height - 1, scales)
            self._plot = wanted, _filled(drawn, height - 1)
        plot = self._plot[1]
        if beside:
            values = widgets.metrics(live, curves, history, _TABLE, height - 1, self.metric)
            plot = widgets.beside(plot, plot_width, values)
        return [self._tabs(names, width, legend=not beside), *plot, *team, *logs]

    def _tabs(self, names: Sequence[str], width: int, legend: bool) -> Text:
        views = Text()
        for view in VIEWS if width >= 110 else [self.view]:
            views.append(f" {view} ", "bold reverse" if view == self.view else "dim")
        if legend:
            views = Text.assemble(*((f"{s} ", colour) for s, colour in COLOURS.items()), views)
        tabs = [Text(f" {widgets.short(name)} ") for name in names]
        at = names.index(self.metric) if self.metric in names else 0
        tabs[at].stylize("bold reverse")
        room = width - views.cell_len - 6
        first = last = at
        while first > 0 and sum(tab.cell_len for tab in tabs[first - 1 : at + 2]) <= room:
            first -= 1
        while last + 1 < len(tabs) and sum(tab.cell_len for tab in tabs[first : last + 2]) <= room:
            last += 1
        title = Text.assemble("…" * (first > 0), *tabs[first : last + 1])
        title.append("…" * (last + 1 < len(tabs)))
        title.truncate(max(room + 2, 1), overflow="ellipsis")
        return widgets.rule(title, width, views)

    def _one_pane(self, live: RunStatus, width: int, height: int) -> list[Text]:
        if self.pane == "workers":
            title, *lines = widgets.workers(live, width, sorted(live.workers, key=int))
            lines += widgets.diagnosis(live)
        elif self.pane == "events":
            title, lines = widgets.rule("Events", width), widgets.notices(live.notices)
            lines = [part for line in lines for part in widgets.wrapped(line, width)]
        else:
            title = widgets.rule("Text", width)
            lines = [line for entry in live.texts for line in widgets.logged_text(entry, width)]
        spare = max(len(lines) - height + 1, 0)
        self._scroll = min(max(self._scroll, 0), spare)
        start = self._scroll if self.pane == "workers" else spare - self._scroll
        return [title, *(lines[start:] or [Text("nothing yet", "dim")])]

    def _footer(self, live: RunStatus, width: int) -> Text:
        if self.asking:
            out = "kill, without saving" if self._way_out == KILL else "detach"
            choices = {"s": "save and stop", self._way_out[0]: out, "c": "cancel"}
            return Text.assemble((" Quit? ", "bold reverse yellow"), "  ", _keys(choices, ""))
        if self.stopping and live.status in ("starting", "running"):
            return Text.assemble(("Saving and stopping…   ", "bold yellow"), _keys({"q": "quit"}))
        if self.pane is not None:
            return _keys({"↑↓": "scroll", "esc": "back", "q": "quit"})
        panes = _PANES if width >= 72 else {}
        return _keys({"←→": "metric", "↑↓": "view", **panes, "q": "quit"})


def _keys(meanings: dict[str, str], style: str = "dim") -> Text:
    pairs = (Text.assemble((key, "bold"), (f" {text}", style)) for key, text in meanings.items())
    return Text("   ").join(pairs)


def _filled(lines: Sequence[Text], height: int) -> list[Text]:
    return [*lines[:height], *[Text()] * (height - len(lines))]


def _workers(live: RunStatus, width: int, most: int) -> list[Text]:
    """If they do not all fit, those that the others wait for."""
    ranks = sorted(live.workers, key=lambda rank: live.fractions(rank)["waiting"])
    shown = ranks if len(ranks) <= most else ranks[: most - 1]
    lines = widgets.workers(live, width, sorted(shown, key=int))
    if len(shown) < len(ranks):
        lines.append(Text(f"and {len(ranks) - len(shown)} more: press w", "dim"))
    return [*_filled(lines, 1 + min(max(live.world_size, 1), most)), *widgets.diagnosis(live)]


def _logs(live: RunStatus, width: int, height: int) -> list[Text]:
    """The newest events, and beside them the newest logged text."""
    left = (width - 3) * 11 // 20 if live.texts else width
    events = [widgets.rule("Events", left), *widgets.notices(live.notices[1 - height :])]
    if live.texts:
        right = width - left - 3
        newest = {entry["name"]: entry for entry in live.texts}
        entries = sorted(newest.values(), key=lambda entry: -entry["step"])[:height]
        text = [line for entry in entries for line in widgets.logged_text(entry, right)]
        events = widgets.beside(events, left, [widgets.rule("Text", right), *text])
    return _filled(events, height)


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
