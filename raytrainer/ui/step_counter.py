"""The progress of steps that make no run, such as a replay's."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.ui import formatting
from raytrainer.ui.display import say

_FIRST_SECONDS, _MOST_SECONDS = 2.0, 30.0


class StepCounter:
    """Whole lines, ever more seldom, so that a debugger's prompt can share the terminal."""

    def __init__(self, title: str, first: int, last: int, *, quiet: bool) -> None:
        self._first, self._last, self._stream = first, last, None if quiet else sys.stderr
        self._began = self._said = time.monotonic()
        self._pause = _FIRST_SECONDS
        say(one_line(title), self._stream)

    def handle(self, events: Sequence[ev.Event]) -> None:
        steps = [each.steps[-1].step for each in events if isinstance(each, ev.StepsDone)]
        if steps and (now := time.monotonic()) - self._said >= self._pause:
            self._said, self._pause = now, min(2 * self._pause, _MOST_SECONDS)
            left = (now - self._began) * (self._last - steps[-1]) / (steps[-1] - self._first + 1)
            place = formatting.out_of(steps[-1], self._last)
            say(f"  step {place}  ETA {formatting.duration(left)}", self._stream)

    def close(self) -> None:
        """It is a `Listener`."""
