"""Where a worker's time goes."""

from __future__ import annotations

import time

from raytrainer.control.recovery import WITH_PEERS
from raytrainer.tracking.run_status import PHASES


class ActivityTimer:
    """What a worker is doing: `with activity("waiting")`. A phase that goes on is a stall."""

    def __init__(self) -> None:
        self.phase = "starting"
        self.since = time.monotonic()
        self.seconds = dict.fromkeys((*PHASES, "starting"), 0.0)
        self.journal: list[tuple[int, str]] | None = None  # While a trace wants each switch.

    def __call__(self, phase: str) -> _Phase:
        return _Phase(self, phase)

    def _switch(self, phase: str) -> str:
        now, left = time.monotonic(), self.phase
        self.seconds["waiting" if left in WITH_PEERS else left] += now - self.since
        self.phase, self.since = phase, now
        if self.journal is not None:
            self.journal.append((time.time_ns(), phase))
        return left


class _Phase:
    """A class, since a step enters several and a generator costs thrice as much."""

    def __init__(self, activity: ActivityTimer, phase: str) -> None:
        self._activity, self._other = activity, phase

    def __enter__(self) -> None:
        self._other = self._activity._switch(self._other)

    def __exit__(self, *error: object) -> None:
        self._activity._switch(self._other)
