"""Measures how long a worker spends loading, computing and waiting."""

from __future__ import annotations

import time

from raytrainer.control.recovery import COLLECTIVE_PHASES
from raytrainer.tracking.run_status import PHASES


class ActivityTimer:
    """Tracks a worker's current phase, and its total seconds in each: `with timer("waiting")`.

    Hang detection reads `phase` and `since`: a phase that lasts too long is a stall.
    """

    def __init__(self) -> None:
        self.phase = "starting"
        self.since = time.monotonic()
        self.seconds = dict.fromkeys((*PHASES, "starting"), 0.0)
        # While the profiler sets this to a list, each switch adds its (nanoseconds, phase).
        self.switch_log: list[tuple[int, str]] | None = None

    def __call__(self, phase: str) -> _TimedPhase:
        return _TimedPhase(self, phase)

    def _switch(self, phase: str) -> str:
        """Charge the elapsed time to the current phase, enter `phase`, and return the old one."""
        now, previous = time.monotonic(), self.phase
        self.seconds["waiting" if previous in COLLECTIVE_PHASES else previous] += now - self.since
        self.phase, self.since = phase, now
        if self.switch_log is not None:
            self.switch_log.append((time.time_ns(), phase))
        return previous


class _TimedPhase:
    """Enters a timer's phase for the length of a `with` block, then restores the previous one.

    A step enters several phases, and a generator-based context manager costs three times as much.
    """

    def __init__(self, timer: ActivityTimer, phase: str) -> None:
        self._timer, self._other_phase = timer, phase

    def __enter__(self) -> None:
        self._other_phase = self._timer._switch(self._other_phase)

    def __exit__(self, *error: object) -> None:
        self._timer._switch(self._other_phase)
