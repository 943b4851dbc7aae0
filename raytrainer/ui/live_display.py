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
    """Spaces out a display's redraws so that they use a small, fixed share of one CPU core."""

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds, self._next_due = min_seconds, 0.0

    @property
    def due(self) -> bool:
        """Whether enough time has passed since the last redraw to draw again."""
        return time.monotonic() >= self._next_due

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Time the redraw in a `with` block, so that a costly redraw delays the next one more."""
        began = time.thread_time()
        yield
        pause = (time.thread_time() - began) / _CPU_SHARE
        self._next_due = time.monotonic() + min(max(pause, self._min_seconds), _MAX_SECONDS)


class LiveDisplay(Display):
    """Tracks the metric curves and redraws the progress display from a background thread.

    A subclass sets itself up in `begin` and draws in `paint`. The thread keeps the elapsed time on
    screen up to date while no events arrive.
    """

    follows_steps = True

    def __init__(self, files: Files | None) -> None:
        super().__init__()
        self.curves = Curves()
        self.lock = threading.RLock()  # Guards what is drawn. Never held while printing.
        self.closing = threading.Event()
        self._files = files
        self._exit_stack: contextlib.ExitStack | None = None
        self.live.name = files.name if files else ""

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Set up the terminal or notebook cell for drawing, and push the clean-up onto `undo`.

        This is a hook for subclasses. The base class does nothing here.
        """

    def paint(self) -> None:
        """Wait briefly, and draw a frame if one is due. Every subclass must implement this.

        The drawing thread calls it in a loop.
        """
        raise NotImplementedError

    def open(self) -> None:
        """Set up the terminal or notebook cell and start the drawing thread, if not yet done."""
        if self._exit_stack is None:
            self._exit_stack = contextlib.ExitStack()
            self.begin(self._exit_stack)
            thread = threading.Thread(target=self._keep_painting, daemon=True)
            thread.start()
            self._exit_stack.callback(thread.join, 5.0)

    def handle(self, events: Sequence[ev.Event]) -> None:
        """Update the display with new events. On a resume, first load the earlier steps' curves."""
        self.open()
        if any(isinstance(event, ev.RunStarted) and event.step for event in events):
            self._load_stored_steps()
        super().handle(events)

    def apply_event(self, event: ev.Event) -> None:
        """Update the displayed progress and metric curves with one event, in a thread-safe way."""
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
        """Stop the drawing thread, and undo the set-up of the terminal or notebook cell."""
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
