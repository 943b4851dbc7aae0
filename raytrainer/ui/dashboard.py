"""Draws the full-screen dashboard of `progress="dashboard"` and `raytrainer watch`.

`DashboardView` lays out a frame and interprets keys, without touching a terminal. `Dashboard`
connects it to one, and `RunWatcher` feeds it from a run's stored files.
"""

from __future__ import annotations

import contextlib
import re
import signal
import sys
import termios
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TextIO

from rich.text import Text

from raytrainer.control.early_stopping import Row
from raytrainer.errors import RaytrainerError
from raytrainer.run import Run, folder_of, read_run_metadata, read_run_status, write_stop_request
from raytrainer.storage.files import Files
from raytrainer.tracking.run_status import RunStatus
from raytrainer.ui import widgets
from raytrainer.ui.curves import VIEWS, Curves, StoredSteps
from raytrainer.ui.display import Controls
from raytrainer.ui.live_display import LiveDisplay, RedrawThrottle
from raytrainer.ui.plot import DEFAULT_SCALES, LINEAR_SCALES
from raytrainer.ui.terminal import Terminal, Write, alternate_screen, intercept_writes, read_keys
from raytrainer.ui.widgets import COLOURS, chart

STOP, KILL, DETACH = "stop", "kill", "detach"
_PANES = {"w": "workers", "e": "events", "t": "text"}
_ESCAPE = "\x1b"
_TABLE_WIDTH = 34
_TICK_SECONDS = 0.1
_MAX_BUFFERED_WRITES = 10_000
_LINE_LENGTH = 500
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_POLL_SECONDS = 1.0


class DashboardView:
    """Lays out the dashboard's frames and tracks what the user has selected.

    `exit_action` is what the quit prompt offers besides "save and stop": `KILL` in the process that
    runs `fit`, or `DETACH` in `raytrainer watch`.
    """

    def __init__(self, exit_action: str) -> None:
        self.metric, self.view = "loss", VIEWS[0]
        self.pane: str | None = None  # The pane that fills the screen, or None for the overview.
        self.confirming_quit = False  # The quit prompt is showing.
        self.stopping = False  # The user has chosen to save and stop.
        self._exit_action = exit_action
        self._scroll = 0
        self._plot: tuple[Any, list[Text]] = (None, [])  # A cache key and the cached lines.

    def handle_key(self, key: str, live: RunStatus, names: Sequence[str]) -> str | None:
        """Apply a key press to the dashboard's selected metric, pane, scrolling or quit prompt.

        Returns `STOP`, `KILL` or `DETACH` if the user has chosen that way to quit, and else None.
        """
        if self.confirming_quit:
            choice = {"s": STOP, self._exit_action[0]: self._exit_action}.get(key)
            self.confirming_quit = choice is None and key not in ("c", "q", _ESCAPE)
            self.stopping |= choice == STOP
            return choice
        if key == "q":
            if live.status not in ("starting", "running"):
                return DETACH
            self.confirming_quit = True
        elif key in _PANES or key == _ESCAPE:
            self.pane = None if self.pane == _PANES.get(key) else _PANES.get(key)
            self._scroll = 0
        elif key in ("left", "right"):
            index = names.index(self.metric) if self.metric in names else 0
            self.metric = names[(index + (1 if key == "right" else -1)) % len(names)]
            self.pane = None
        elif key in ("up", "down"):
            direction = 1 if key == "down" else -1
            if self.pane is None:
                self.view = VIEWS[(VIEWS.index(self.view) + direction) % len(VIEWS)]
            else:  # Workers are read from the top, logs from their end.
                self._scroll += direction if self.pane == "workers" else -direction
        return None

    def invalidate_plot(self) -> None:
        """Discard the cached plot, which is the most expensive part of a frame."""
        self._plot = (None, [])

    def draw(
        self, live: RunStatus, curves: Curves, history: Sequence[Row], columns: int, rows: int
    ) -> list[Text]:
        """Return one frame of exactly `rows` lines, none wider than `columns`."""
        width = max(columns - 2, 1)
        top = [widgets.headline(live, width), *widgets.progress_lines(live, width)]
        top += [Text()] * (rows >= 24)
        height = max(rows - len(top) - 1, 0)
        if self.pane is None:
            body = self._overview(live, curves, history, width, height)
        else:
            body = self._full_pane(live, width, height)
        lines = [*[*top, *_fit_height(body, height)][: rows - 1], self._footer(live, width)]
        return [widgets.fit_width(Text.assemble(" ", line), columns - 1) for line in lines]

    def _overview(
        self, live: RunStatus, curves: Curves, history: Sequence[Row], width: int, height: int
    ) -> list[Text]:
        """Lay out the main page: tabs, the plot, the metric table, workers and logs."""
        gap = [Text()] * (height >= 28)
        logs = (
            [*gap, *_logs_section(live, width, min(max(height // 5, 4), 9))] if height >= 14 else []
        )
        workers = (
            [*gap, *_workers_section(live, width, max(height // 4, 2))] if height >= 10 else []
        )
        height -= len(logs) + len(workers)
        names = curves.names(history)
        has_table = width >= 76
        plot_width = width - _TABLE_WIDTH - 3 if has_table else width
        cache_key = (self.metric, self.view, plot_width, height)
        if self._plot[0] != cache_key:
            metric_curves = curves.for_metric(self.metric, self.view, history)
            cells = widgets.array_grid(self.metric, history, plot_width, height - 1)
            scales = LINEAR_SCALES if self.metric == "lr" else DEFAULT_SCALES
            drawn = cells or chart(metric_curves, plot_width, height - 1, scales)
            self._plot = cache_key, _fit_height(drawn, height - 1)
        plot = self._plot[1]
        if has_table:
            values = widgets.metrics_table(
                live, curves, history, _TABLE_WIDTH, height - 1, self.metric
            )
            plot = widgets.side_by_side(plot, plot_width, values)
        return [self._tabs(names, width, legend=not has_table), *plot, *workers, *logs]

    def _tabs(self, names: Sequence[str], width: int, legend: bool) -> Text:
        """Return the line of metric tabs, scrolled so that the selected one is visible."""
        views = Text()
        for view in VIEWS if width >= 110 else [self.view]:
            views.append(f" {view} ", "bold reverse" if view == self.view else "dim")
        if legend:
            views = Text.assemble(*((f"{s} ", colour) for s, colour in COLOURS.items()), views)
        tabs = [Text(f" {widgets.metric_label(name)} ") for name in names]
        index = names.index(self.metric) if self.metric in names else 0
        tabs[index].stylize("bold reverse")
        space = width - views.cell_len - 6
        first = last = index
        while first > 0 and sum(tab.cell_len for tab in tabs[first - 1 : index + 2]) <= space:
            first -= 1
        while last + 1 < len(tabs) and sum(tab.cell_len for tab in tabs[first : last + 2]) <= space:
            last += 1
        title = Text.assemble("…" * (first > 0), *tabs[first : last + 1])
        title.append("…" * (last + 1 < len(tabs)))
        title.truncate(max(space + 2, 1), overflow="ellipsis")
        return widgets.rule(title, width, views)

    def _full_pane(self, live: RunStatus, width: int, height: int) -> list[Text]:
        """Lay out the selected full-screen pane (workers, events or logged texts).

        The pane's contents start at the position that the user has scrolled to.
        """
        if self.pane == "workers":
            title, *lines = widgets.workers_table(live, width, sorted(live.workers, key=int))
            lines += widgets.diagnosis_lines(live)
        elif self.pane == "events":
            title, lines = widgets.rule("Events", width), widgets.notice_lines(live.notices)
            lines = [part for line in lines for part in widgets.wrap_line(line, width)]
        else:
            title = widgets.rule("Text", width)
            lines = [line for entry in live.texts for line in widgets.logged_text(entry, width)]
        max_scroll = max(len(lines) - height + 1, 0)
        self._scroll = min(max(self._scroll, 0), max_scroll)
        start = self._scroll if self.pane == "workers" else max_scroll - self._scroll
        return [title, *(lines[start:] or [Text("nothing yet", "dim")])]

    def _footer(self, live: RunStatus, width: int) -> Text:
        """Return the dashboard's bottom line: the quit prompt, or hints for the available keys."""
        if self.confirming_quit:
            exit_label = "kill, without saving" if self._exit_action == KILL else "detach"
            choices = {"s": "save and stop", self._exit_action[0]: exit_label, "c": "cancel"}
            return Text.assemble((" Quit? ", "bold reverse yellow"), "  ", _key_hints(choices, ""))
        if self.stopping and live.status in ("starting", "running"):
            return Text.assemble(
                ("Saving and stopping…   ", "bold yellow"), _key_hints({"q": "quit"})
            )
        if self.pane is not None:
            return _key_hints({"↑↓": "scroll", "esc": "back", "q": "quit"})
        panes = _PANES if width >= 72 else {}
        return _key_hints({"←→": "metric", "↑↓": "view", **panes, "q": "quit"})


def _key_hints(meanings: dict[str, str], style: str = "dim") -> Text:
    """Format keys and their meanings as one line."""
    pairs = (Text.assemble((key, "bold"), (f" {text}", style)) for key, text in meanings.items())
    return Text("   ").join(pairs)


def _fit_height(lines: Sequence[Text], height: int) -> list[Text]:
    """Truncate or pad a list of lines to exactly `height`."""
    return [*lines[:height], *[Text()] * (height - len(lines))]


def _workers_section(live: RunStatus, width: int, max_rows: int) -> list[Text]:
    """Lay out the table of workers on the dashboard's main page.

    If not all workers fit, it shows the likely stragglers: the workers that wait least for others.
    """
    ranks = sorted(live.workers, key=lambda rank: live.activity_fractions(rank)["waiting"])
    shown = ranks if len(ranks) <= max_rows else ranks[: max_rows - 1]
    lines = widgets.workers_table(live, width, sorted(shown, key=int))
    if len(shown) < len(ranks):
        lines.append(Text(f"and {len(ranks) - len(shown)} more: press w", "dim"))
    return [
        *_fit_height(lines, 1 + min(max(live.world_size, 1), max_rows)),
        *widgets.diagnosis_lines(live),
    ]


def _logs_section(live: RunStatus, width: int, height: int) -> list[Text]:
    """Lay out the dashboard's recent messages, with the newest user-logged texts beside them."""
    left = (width - 3) * 11 // 20 if live.texts else width
    events = [widgets.rule("Events", left), *widgets.notice_lines(live.notices[1 - height :])]
    if live.texts:
        right = width - left - 3
        newest = {entry["name"]: entry for entry in live.texts}
        entries = sorted(newest.values(), key=lambda entry: -entry["step"])[:height]
        text = [line for entry in entries for line in widgets.logged_text(entry, right)]
        events = widgets.side_by_side(events, left, [widgets.rule("Text", right), *text])
    return _fit_height(events, height)


class Dashboard(LiveDisplay):
    """Shows the interactive dashboard on the terminal's alternate screen.

    While it is open, printed lines appear in its events pane. They are also buffered, and written
    to the terminal once the normal screen is restored.
    """

    exit_action = KILL

    def __init__(self, controls: Controls, files: Files | None) -> None:
        super().__init__(files)
        self.screen = DashboardView(self.exit_action)
        self.stale = True  # Something has changed that should show at once.
        self._controls = controls
        self._terminal = Terminal()
        self._frame_throttle, self._plot_throttle = RedrawThrottle(0.2), RedrawThrottle(0.5)
        self._size = (0, 0)
        self._buffered_writes: deque[tuple[TextIO, str]] = deque(maxlen=_MAX_BUFFERED_WRITES)
        self._printed: deque[str] = deque(maxlen=20)
        self._partial_line = ""
        self._has_keyboard = True

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Switch the terminal to its alternate screen, and hold back prints while it is shown.

        Pushes onto `undo` the clean-up, which restores the screen and writes out those prints.
        """
        undo.callback(self._flush_buffered_writes)
        undo.enter_context(intercept_writes(self._buffer_write))
        undo.enter_context(alternate_screen(self._terminal))

    def paint(self) -> None:
        """Redraw the dashboard if a frame is due, then wait briefly for keys and act on them."""
        size = self._terminal.size()
        stale, self.stale = self.stale or size != self._size, False
        if stale or self._frame_throttle.due:
            self._draw(size, replot=stale or self._plot_throttle.due)
        for key in self._read_keys():
            with self.lock:
                choice = self.screen.handle_key(key, self.live, self.curves.names(self.history))
            self.stale = True
            if choice is not None:
                self.apply_choice(choice)

    def apply_choice(self, choice: str) -> None:
        """Save and stop the run, or kill it, as the user chose at the dashboard's quit prompt."""
        if choice == STOP:
            self._controls.stop("stopped from the dashboard")
        elif choice == KILL:
            self._controls.kill()

    def _read_keys(self) -> list[str]:
        """Wait one tick for key presses and return them. Without a terminal, just wait."""
        if self._has_keyboard:
            try:
                return read_keys(_TICK_SECONDS)
            except (EOFError, OSError, termios.error):  # The terminal has gone.
                self._has_keyboard = False
        self.closing.wait(_TICK_SECONDS)
        return []

    def _draw(self, size: tuple[int, int], replot: bool) -> None:
        """Lay out one frame and write it to the terminal. `replot` also redraws the plot."""
        self._size = size
        with self.lock, (self._plot_throttle if replot else self._frame_throttle).timing():
            while self._printed:
                self.live.add_notice("PRINT", self._printed.popleft())
            if replot:
                self.screen.invalidate_plot()
            lines = self.screen.draw(self.live, self.curves, self.history, *size)
            encoded = self._terminal.encode(lines)
        # Redrawing every line also repairs whatever C code has written over.
        codes = (f"\x1b[{row};1H{line}\x1b[K" for row, line in enumerate(encoded, 1))
        if not self.closing.is_set():
            self._terminal.send("".join(codes))

    def _buffer_write(self, stream: TextIO, write: Write, text: str) -> None:
        """Hold back a print until the dashboard closes, and show its lines in the events pane."""
        self._buffered_writes.append((stream, text))
        *lines, rest = (self._partial_line + text).split("\n")
        self._partial_line = rest.rsplit("\r", 1)[-1][:_LINE_LENGTH]
        self._printed.extend(_COLOUR_CODE.sub("", line) for line in lines if line.strip())

    def _flush_buffered_writes(self) -> None:
        """Write the prints that were held back while the dashboard was open to stdout or stderr."""
        with contextlib.suppress(OSError, ValueError):
            if len(self._buffered_writes) == _MAX_BUFFERED_WRITES:
                self._terminal.send("(Earlier prints are left out.)\n")
            for stream, text in self._buffered_writes:
                stream.write(text)
                stream.flush()


class RunWatcher(Dashboard):
    """Shows the dashboard of a run that another process trains, by polling its storage.

    The main thread reads the storage and the drawing thread reads the keys, so slow storage never
    delays a key.
    """

    exit_action = DETACH

    def __init__(self, run: Run) -> None:
        self._run = Run(replace(folder_of(run), retry_seconds=_POLL_SECONDS))
        super().__init__(self, folder_of(run))
        self._steps = StoredSteps(folder_of(self._run))
        self._run_id = read_run_metadata(folder_of(run)).get("id")
        self._stop_reason: str | None = None
        self.live = read_run_status(run)

    def follow(self) -> None:
        """Show the watched run's dashboard, and block until the user detaches from the run.

        If the user stops the run instead, this returns once the run has ended.
        """
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        try:
            self.open()
            while True:
                self._poll()
                if self.screen.stopping and self.live.status != "running":
                    return
                if self.closing.wait(0 if self._steps.has_more else _POLL_SECONDS):
                    return
        finally:
            self.close()

    def _poll(self) -> None:
        """Reload the run's progress from storage, and show any error instead of raising it."""
        try:
            self._refresh()
        except (OSError, RaytrainerError) as error:
            self._steps.has_more = False
            with self.lock:
                self.live.add_notice("ERROR", str(error))

    def stop(self, reason: str) -> None:
        """Ask the watched run to save and stop. The next poll writes the request to its storage."""
        self._stop_reason = reason

    def kill(self) -> None:
        """Stand in for `Controls.kill`, which ends a run without saving. This does nothing.

        `raytrainer watch` offers no kill, since the training process may be on another machine.
        """

    def apply_choice(self, choice: str) -> None:
        """Stop the run or detach from it, as the user chose at the quit prompt."""
        if choice == STOP:
            self.stop("stopped from raytrainer watch")
        else:
            self.closing.set()

    def _refresh(self) -> None:
        """Send any queued stop request, then read the run's status, history and new steps."""
        if self._stop_reason is not None:
            write_stop_request(self._run, self._stop_reason)
            self._stop_reason = None
        run_id = read_run_metadata(folder_of(self._run)).get("id")
        if run_id != self._run_id:  # The run was deleted, and another has started under its name.
            self._run_id, self._steps = run_id, StoredSteps(folder_of(self._run))
            with self.lock:
                self.curves = Curves()
        catching_up = self._steps.has_more
        live, history, add_to = read_run_status(self._run), self._run.history, self._steps.read()
        with self.lock:
            self.stale |= not self.curves.step or live.status != self.live.status
            self.stale |= catching_up and not self._steps.has_more
            self.live, self.history = live, history
            add_to(self.curves)
