"""Prints the progress of steps that belong to no run, such as those of a replay."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.ui import formatting
from raytrainer.ui.display import print_line

_FIRST_SECONDS, _MAX_SECONDS = 2.0, 30.0


class StepCounter:
    """Prints the step and the time left at growing intervals.

    It is a `Listener`. It prints complete lines, so that a debugger's prompt can share the
    terminal.
    """

    def __init__(self, title: str, first: int, last: int, *, quiet: bool) -> None:
        self._first, self._last, self._stream = first, last, None if quiet else sys.stderr
        self._began = self._printed_at = time.monotonic()
        self._pause = _FIRST_SECONDS
        print_line(one_line(title), self._stream)

    def handle(self, events: Sequence[ev.Event]) -> None:
        """Print the newest finished step, if the current interval has passed."""
        steps = [event.steps[-1].step for event in events if isinstance(event, ev.StepsDone)]
        if steps and (now := time.monotonic()) - self._printed_at >= self._pause:
            self._printed_at, self._pause = now, min(2 * self._pause, _MAX_SECONDS)
            eta = (now - self._began) * (self._last - steps[-1]) / (steps[-1] - self._first + 1)
            count = formatting.format_count(steps[-1], self._last)
            print_line(f"  step {count}  ETA {formatting.format_duration(eta)}", self._stream)

    def close(self) -> None:
        """Do nothing. The `Listener` protocol requires this method."""
