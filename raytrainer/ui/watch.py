"""`raytrainer watch`: follows a run through its files alone."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace

from raytrainer.errors import RaytrainerError
from raytrainer.run import Run, ask_to_stop, folder_of, read_about, read_live
from raytrainer.ui.curves import Curves, StoredSteps
from raytrainer.ui.dashboard import DETACH, STOP, Dashboard

_POLL_SECONDS = 1.0


class RunWatcher(Dashboard):
    """The main thread talks to the storage, so a slow one never delays a key."""

    way_out = DETACH

    def __init__(self, run: Run) -> None:
        self._run = Run(replace(folder_of(run), patience=_POLL_SECONDS))
        super().__init__(self, folder_of(run))
        self._steps = StoredSteps(folder_of(self._run))
        self._id = read_about(folder_of(run)).get("id")
        self._stop_reason: str | None = None
        self.live = read_live(run)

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

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def kill(self) -> None:
        """Not on offer: the driver may be on another machine."""

    def choose(self, choice: str) -> None:
        if choice == STOP:
            self.stop("stopped from raytrainer watch")
        else:
            self.closing.set()

    def _read(self) -> None:
        if self._stop_reason is not None:
            ask_to_stop(self._run, self._stop_reason)
            self._stop_reason = None
        if (
            found := read_about(folder_of(self._run)).get("id")
        ) != self._id:  # Deleted, and begun anew.
            self._id, self._steps = found, StoredSteps(folder_of(self._run))
            with self.lock:
                self.curves = Curves()
        catching_up = self._steps.more
        live, history, add_to = read_live(self._run), self._run.history, self._steps.read()
        with self.lock:
            self.stale |= not self.curves.step or live.status != self.live.status
            self.stale |= catching_up and not self._steps.more
            self.live, self.history = live, history
            add_to(self.curves)
