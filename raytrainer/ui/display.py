"""Defines the base class of progress displays, and print functions that survive a closed stream."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, Protocol, TextIO

from raytrainer.text import printable
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import RunStatus

_REMEMBERED_LINES = 2000
_LOG = logging.getLogger("raytrainer")


def print_line(text: str, stream: TextIO | None) -> None:
    """Print a line with its control codes escaped. A `stream` of None prints nothing."""
    print_raw(printable(text), stream)


def print_raw(text: str, stream: TextIO | None) -> None:
    """Print a line with its control codes intact, tolerating a closed pipe or a narrow encoding."""
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
        except (OSError, ValueError) as error:
            discard_if_broken(stream, error)


def discard_if_broken(stream: TextIO, error: Exception) -> None:
    """Redirect a stream to the null device if `error` shows that its pipe or terminal has closed.

    Otherwise the text left in the stream's buffer would make Python fail at exit.
    """
    if getattr(error, "errno", None) in (errno.EPIPE, errno.EIO):
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), stream.fileno())


class Controls(Protocol):
    """Lets an interactive display stop or kill the run."""

    def stop(self, reason: str) -> None:
        """Ask the run to save and stop."""

    def kill(self) -> None:
        """End the run at once, without saving."""


class Display:
    """Tracks a run's progress from its events, and prints the workers' output without duplicates.

    This base class is the display for `progress="none"`: it shows only the user's prints, and
    warnings.
    """

    shows_notes = False  # Whether raytrainer's own informational messages are shown.
    follows_steps = False  # Whether the display needs step events several times a second.

    def __init__(self) -> None:
        self.live = RunStatus()
        self.history: list[dict[str, Any]] = []
        self._line_counts: OrderedDict[str, Counter[int | None]] = OrderedDict()
        self._user_has_logging = _LOG.hasHandlers()

    def open(self) -> None:
        """Start showing progress, before the run starts its workers.

        This base class draws nothing, so it does nothing here.
        """

    def handle(self, events: Sequence[ev.Event]) -> None:
        """Update the displayed progress with new events, and print the log lines among them."""
        for event in events:
            self.apply_event(event)
            if isinstance(event, ev.LogLine) and not event.shown and self._is_new(event):
                self._relay_line(event)
        self.update(events)

    def apply_event(self, event: ev.Event) -> None:
        """Update the display's copies of the run's progress and metric history with one event."""
        self.live.apply(event)
        if isinstance(event, ev.HistoryChanged):
            self.history[event.start :] = event.rows

    def update(self, events: Sequence[ev.Event]) -> None:
        """Show new events to the user, once the run's tracked status and metrics include them.

        This is a hook for subclasses. The base class does nothing here.
        """

    def write(self, text: str, level: str) -> None:
        """Print a line with its control codes escaped.

        The levels "PRINT" and "NOTE" go to stdout, and all other levels go to stderr.
        """
        print_line(text, sys.stdout if level in ("PRINT", "NOTE") else sys.stderr)

    def close(self) -> None:
        """Shut the display down when the run has ended. The base class has nothing to shut down."""

    def _relay_line(self, event: ev.LogLine) -> None:
        """Print a worker's print or log line, or pass a log line to the user's `logging` handlers.

        If the user has no handlers, log records below the warning level are not shown.
        """
        text = printable(event.text)
        level = logging.getLevelNamesMapping().get(event.level, logging.INFO)
        if event.level == "PRINT" or (event.level == "NOTE" and self.shows_notes):
            self.write(text, event.level)
        elif self._user_has_logging:
            _LOG.log(level, "%s", text, extra={"relayed": True})
        elif level >= logging.WARNING:
            self.write(text, event.level)

    def _is_new(self, event: ev.LogLine) -> bool:
        """Return True to show a log line, and False if it duplicates another rank's line.

        A line that several ranks print is shown as many times as any one rank prints it.
        """
        counts = self._line_counts.setdefault(event.text, Counter())
        self._line_counts.move_to_end(event.text)
        if len(self._line_counts) > _REMEMBERED_LINES:
            self._line_counts.popitem(last=False)
        shown = max(counts.values(), default=0)
        counts[event.rank] += 1
        return counts[event.rank] > shown


class ListenerDisplay(Display):
    """Forwards the public events to the `Listener` that the user passed as `progress`."""

    follows_steps = True

    def __init__(self, listener: ev.Listener) -> None:
        super().__init__()
        self._listener = listener

    def update(self, events: Sequence[ev.Event]) -> None:
        if public := ev.public_events(events):
            self._listener.handle(public)

    def close(self) -> None:
        self._listener.close()
