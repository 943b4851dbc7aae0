"""Defines the base class of displays that redraw themselves, and limits their CPU use."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from raytrainer.errors import CheckpointError
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.step_tables import column_name
from raytrainer.ui.curves import Curves, StoredSteps
from raytrainer.ui.display import Display

_CPU_SHARE = 0.006  # The share of one core that each throttled task may use.
_MAX_SECONDS = 10.0


class RedrawThrottle:
    """Spaces out a repeated task so that it uses a small, fixed share of one core."""

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds, self._next_due = min_seconds, 0.0

    @property
    def due(self) -> bool:
        """Whether the task may run again."""
        return time.monotonic() >= self._next_due

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Measure the CPU time of one run of the task, and schedule the next from it."""
        began = time.thread_time()
        yield
        pause = (time.thread_time() - began) / _CPU_SHARE
        self._next_due = time.monotonic() + min(max(pause, self._min_seconds), _MAX_SECONDS)


class LiveDisplay(Display):
    """Tracks the metric curves and redraws them from a background thread.

    A subclass sets itself up in `begin` and draws in `paint`. A thread is needed because the clock
    must tick between events.
    """

    follows_steps = True

    def __init__(self, files: Files | None) -> None:
        super().__init__()
        self.curves = Curves()
        self.lock = threading.RLock()  # Guards the state. It is never held during output.
        self.closing = threading.Event()
        self._files = files
        self._exit_stack: contextlib.ExitStack | None = None
        self.live.name = files.name if files else ""

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Do nothing. Overrides take over the output, and register on `undo` how to restore it."""

    def paint(self) -> None:
        """Wait briefly, and draw a frame if one is due. Every subclass must implement this.

        The drawing thread calls it in a loop.
        """
        raise NotImplementedError

    def open(self) -> None:
        """Take over the output and start the drawing thread, unless that is done already."""
        if self._exit_stack is None:
            self._exit_stack = contextlib.ExitStack()
            self.begin(self._exit_stack)
            thread = threading.Thread(target=self._keep_painting, daemon=True)
            thread.start()
            self._exit_stack.callback(thread.join, 5.0)

    def handle(self, events: Sequence[ev.Event]) -> None:
        """Apply a batch of events, first loading the stored steps if a run is resuming."""
        self.open()
        if any(isinstance(event, ev.RunStarted) and event.step for event in events):
            self._load_stored_steps()
        super().handle(events)

    def apply_event(self, event: ev.Event) -> None:
        """Apply one event under the lock, and add its values to the curves."""
        with self.lock:
            super().apply_event(event)
            if isinstance(event, ev.StepsDone):
                self.curves.add_steps(event.steps)
            elif isinstance(event, ev.ValuesLogged):
                self.curves.add_logged(
                    (column_name(name), row.step, value)
                    for row in event.rows
                    for name, value in row.values.items()
                )

    def close(self) -> None:
        """Stop the drawing thread and restore the output."""
        self.closing.set()
        if self._exit_stack is not None:
            self._exit_stack.close()

    def _keep_painting(self) -> None:
        """Call `paint` until the display closes. An error ends the display, not the run."""
        try:
            while not self.closing.is_set():
                self.paint()
        except Exception:
            logging.getLogger("raytrainer").exception("The display has stopped; the run goes on")

    def _load_stored_steps(self) -> None:
        """Add a resumed run's earlier steps to the curves, from storage."""
        if self._files is not None:
            stored = StoredSteps(self._files)
            with contextlib.suppress(OSError, CheckpointError):
                while stored.has_more:
                    add_to = stored.read()
                    with self.lock:
                        add_to(self.curves)
