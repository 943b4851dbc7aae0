"""What the displays that redraw themselves share: curves, a thread, and a limit on their cost."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from raytrainer.errors import CheckpointError
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.step_tables import column_of
from raytrainer.ui.curves import Curves, StoredSteps
from raytrainer.ui.display import Display

_CPU_SHARE = 0.006  # Of one core, for each thing that is paced.
_SLOWEST_SECONDS = 10.0


class RedrawThrottle:
    """Spaces a job out so that it takes a fixed, small share of the CPU's time."""

    def __init__(self, fastest: float) -> None:
        self._fastest, self._next = fastest, 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        pause = (time.thread_time() - began) / _CPU_SHARE
        self._next = time.monotonic() + min(max(pause, self._fastest), _SLOWEST_SECONDS)


class LiveDisplay(Display):
    """A subclass enters what it needs in `begin`, and draws in `paint`, on a thread of its own.

    Events come only when something happens, and the clock must tick in between.
    """

    moves = True

    def __init__(self, files: Files | None) -> None:
        super().__init__()
        self.curves = Curves()
        self.lock = threading.RLock()  # Held to change or to read the state, never while writing.
        self.closing = threading.Event()
        self._files = files
        self._undo: contextlib.ExitStack | None = None
        self.live.name = files.name if files else ""

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Take over the output, and tell `undo` how to give it back."""

    def paint(self) -> None:
        """Wait briefly, and draw if it is time to."""
        raise NotImplementedError

    def open(self) -> None:
        if self._undo is None:
            self._undo = contextlib.ExitStack()
            self.begin(self._undo)
            thread = threading.Thread(target=self._keep_painting, daemon=True)
            thread.start()
            self._undo.callback(thread.join, 5.0)

    def handle(self, events: Sequence[ev.Event]) -> None:
        self.open()
        if any(isinstance(event, ev.RunStarted) and event.step for event in events):
            self._recall()
        super().handle(events)

    def take(self, event: ev.Event) -> None:
        with self.lock:
            super().take(event)
            if isinstance(event, ev.StepsDone):
                self.curves.add_steps(event.steps)
            elif isinstance(event, ev.ValuesLogged):
                self.curves.add_logged(
                    (column_of(name), row.step, value)
                    for row in event.rows
                    for name, value in row.values.items()
                )

    def close(self) -> None:
        self.closing.set()
        if self._undo is not None:
            self._undo.close()

    def _keep_painting(self) -> None:
        try:
            while not self.closing.is_set():
                self.paint()
        except Exception:
            logging.getLogger("raytrainer").exception("The display has stopped; the run goes on")

    def _recall(self) -> None:
        """The steps of the earlier calls of a run that resumes."""
        if self._files is not None:
            stored = StoredSteps(self._files)
            with contextlib.suppress(OSError, CheckpointError):
                while stored.more:
                    add_to = stored.read()
                    with self.lock:
                        add_to(self.curves)
