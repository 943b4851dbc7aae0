"""Measures how long a worker spends loading, computing and waiting."""

from __future__ import annotations

import time

from raytrainer.control.recovery_config import COLLECTIVE_ACTIVITIES
from raytrainer.tracking.run_status import ACTIVITIES


class ActivityTimer:
    """Tracks a worker's current activity, such as loading, and its total seconds in each.

    Use it as `with timer("waiting")`. Hang detection reads `activity` and `since`: an activity that
    lasts too long is a stall.
    """

    def __init__(self) -> None:
        self.activity = "starting"
        self.since = time.monotonic()
        self.seconds = dict.fromkeys((*ACTIVITIES, "starting"), 0.0)
        # While the profiler sets this to a list, each switch adds its (nanoseconds, activity).
        self.switch_log: list[tuple[int, str]] | None = None

    def __call__(self, activity: str) -> _TimedActivity:
        return _TimedActivity(self, activity)

    def mark_progress(self) -> None:
        """Start the current activity anew, since it has advanced and so has not stalled."""
        self._switch(self.activity)

    def _switch(self, activity: str) -> str:
        """Start timing `activity`, and return the previous activity after adding up its time."""
        now, previous = time.monotonic(), self.activity
        self.seconds["waiting" if previous in COLLECTIVE_ACTIVITIES else previous] += (
            now - self.since
        )
        self.activity, self.since = activity, now
        if self.switch_log is not None:
            self.switch_log.append((time.time_ns(), activity))
        return previous


class _TimedActivity:
    """Times a `with` block as one activity, such as "loading", then resumes the previous activity.

    It is a class because each training step enters several such blocks, and
    `contextlib.contextmanager` costs three times as much.
    """

    def __init__(self, timer: ActivityTimer, activity: str) -> None:
        self._timer, self._other_activity = timer, activity

    def __enter__(self) -> None:
        self._other_activity = self._timer._switch(self._other_activity)

    def __exit__(self, *error: object) -> None:
        self._timer._switch(self._other_activity)
