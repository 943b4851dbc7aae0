"""`raytrainer watch`: follows a run through its files alone."""

from __future__ import annotations

import signal
import sys
import time
from dataclasses import replace

from raytrainer.errors import RaytrainerError
from raytrainer.run import Run
from raytrainer.ui.curves import Curves, StoredSteps
from raytrainer.ui.dashboard import Dashboard
from raytrainer.ui.screen import DETACH, STOP

_POLL_SECONDS = 1.0


class Watch(Dashboard):
    """The main thread talks to the storage, so a slow one never delays a key."""

    way_out = DETACH

    def __init__(self, run: Run) -> None:
        self._run = Run(replace(run._files, patience=_POLL_SECONDS))
        super().__init__(self, run._files)
        self._steps = StoredSteps(self._run._files)
        self._id = run._about().get("id")
        self._stop_reason: str | None = None
        self.live = run._live()

    def follow(self) -> None:
        """Returns when the user detaches, or when the run that they have stopped has ended."""
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        try:
            self.open()
            while True:
                self._poll()
                if self.screen.stopping and self.live.status != "running":
                    return
                if self.closing.wait(0 if self._steps.more else _POLL_SECONDS):
                    return
        finally:
            self.close()

    def _poll(self) -> None:
        try:
            self._read()
        except (OSError, RaytrainerError) as error:
            self._steps.more = False
            with self.lock:
                self.live.notice("ERROR", str(error))
