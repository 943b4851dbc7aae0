"""Implements `raytrainer watch`, which shows the dashboard from a run's stored files alone."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace

from raytrainer.errors import RaytrainerError
from raytrainer.run import Run, folder_of, read_run_metadata, read_run_status, write_stop_request
from raytrainer.ui.curves import Curves, StoredSteps
from raytrainer.ui.dashboard import DETACH, STOP, Dashboard

_POLL_SECONDS = 1.0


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
        """Show the dashboard until the user detaches, or stops the run and it ends."""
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
        """Refresh from storage, and show any error as an event instead of raising it."""
        try:
            self._refresh()
        except (OSError, RaytrainerError) as error:
            self._steps.has_more = False
            with self.lock:
                self.live.add_notice("ERROR", str(error))

    def stop(self, reason: str) -> None:
        """Queue a stop request, which the next poll writes to storage."""
        self._stop_reason = reason

    def kill(self) -> None:
        """Do nothing. Killing is not offered, since the driver may be on another machine."""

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
