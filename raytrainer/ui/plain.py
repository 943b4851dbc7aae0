"""Shows progress as occasional plain lines, for a pipe, a log file or a replay."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from raytrainer.run import Run, read_run_status
from raytrainer.text import format_number, one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import RunStatus, describe_change
from raytrainer.tracking.summary import collapse_arrays
from raytrainer.ui import formatting
from raytrainer.ui.display import Display, print_line

_ROW_SECONDS = 1.0  # The shortest time between two progress lines.
_QUIET_SECONDS = 30.0  # A line is printed after this long, even without a new history row.
_SHOWN_METRICS = 8
_FIRST_SECONDS, _MAX_SECONDS = 2.0, 30.0


class PlainDisplay(Display):
    """Prints a line after each epoch or validation, and every 30 seconds in between."""

    shows_notes = True

    def __init__(self) -> None:
        super().__init__()
        self._written_at = 0.0

    def update(self, events: Sequence[ev.Event]) -> None:
        """Print notes on the run's start and worker changes, and a progress line if due."""
        live, row = self.live, None
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.write(formatting.start_line(event), "NOTE")
                self._written_at = time.monotonic() - _ROW_SECONDS
            elif isinstance(event, ev.WorkersChanged):
                self.write(one_line(describe_change(event)), "NOTE")
            elif isinstance(event, ev.EpochEnded) or (
                isinstance(event, ev.SplitEnded) and event.split == "valid"
            ):
                row = self.history[-1] if self.history else None
        quiet_seconds = time.monotonic() - self._written_at
        if row is not None and quiet_seconds >= _ROW_SECONDS:
            self._write_progress(row["epoch"], row["step"], row)
        elif quiet_seconds >= _QUIET_SECONDS and live.status == "running" and live.last:
            self._write_progress(live.epoch, live.step, {})

    def _write_progress(self, epoch: int, step: int, values: dict[str, Any]) -> None:
        """Print a line with the epoch, step and metrics, and reset the timer for the next line."""
        self._written_at = time.monotonic()
        self.write(progress_line(self.live, epoch, step, values), "NOTE")


def progress_line(live: RunStatus, epoch: int, step: int, values: dict[str, Any]) -> str:
    """Format the epoch, the step, the first few metrics and the speed as one line."""
    names = [name for name, array in collapse_arrays(values).items() if "/" in name and not array]
    metrics = [f"{one_line(name)} {format_number(values[name])}" for name in names][:_SHOWN_METRICS]
    if live.recent_loss is not None:
        metrics.append(f"recent loss {format_number(live.recent_loss)}")
    counts = [
        f"epoch {formatting.format_count(epoch, live.about.get('epochs'))}",
        f"step {formatting.format_count(step, live.run_total)}",
    ]
    return "  ".join([*counts, *metrics, *formatting.speed_texts(live)])


def follow_run(run: Run) -> None:
    """Poll a stored run and print its progress lines, until it ends."""
    step, written_at = -1, time.monotonic()
    while (live := read_run_status(run)).status == "running":
        row = next(reversed(run.history), None)
        if row is not None and row["step"] > step:
            step, line = row["step"], progress_line(live, row["epoch"], row["step"], row)
        elif live.last and time.monotonic() - written_at >= _QUIET_SECONDS:
            line = progress_line(live, live.epoch, live.step, {})
        else:
            time.sleep(_ROW_SECONDS)
            continue
        print_line(line, sys.stdout)
        written_at = time.monotonic()
        time.sleep(_ROW_SECONDS)


class StepCounter:
    """Prints the current step and the time left, at intervals that grow from 2 to 30 seconds.

    It is a `Listener`. It prints complete lines, so that a debugger's prompt can share the
    terminal.
    """

    def __init__(self, title: str, first: int, last: int, *, quiet: bool) -> None:
        self._first, self._last, self._stream = first, last, None if quiet else sys.stderr
        self._began = self._printed_at = time.monotonic()
        self._pause = _FIRST_SECONDS
        print_line(one_line(title), self._stream)

    def handle(self, events: Sequence[ev.Event]) -> None:
        """Print the newest step's number and the time left, unless the last line is too recent."""
        steps = [event.steps[-1].step for event in events if isinstance(event, ev.StepsDone)]
        if steps and (now := time.monotonic()) - self._printed_at >= self._pause:
            self._printed_at, self._pause = now, min(2 * self._pause, _MAX_SECONDS)
            eta = (now - self._began) * (self._last - steps[-1]) / (steps[-1] - self._first + 1)
            count = formatting.format_count(steps[-1], self._last)
            print_line(f"  step {count}  ETA {formatting.format_duration(eta)}", self._stream)

    def close(self) -> None:
        """End the progress output, as a `Listener` must. There is nothing to release here."""
