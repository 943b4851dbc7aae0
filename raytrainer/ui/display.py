"""What every display has: the run's state, and the workers' own output, once each."""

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


def say(text: str, stream: TextIO | None) -> None:
    """Print a line, with its control codes spelt out."""
    draw(printable(text), stream)


def draw(text: str, stream: TextIO | None) -> None:
    """Print a line as it is. A closed pipe or a poor encoding is no reason to lose a run."""
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
        except (OSError, ValueError) as error:
            give_up_on(stream, error)


def give_up_on(stream: TextIO, error: Exception) -> None:
    """If its reader is gone for good. What stays in its buffer would fail Python's exit."""
    if getattr(error, "errno", None) in (errno.EPIPE, errno.EIO):
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Controls(Protocol):
    def stop(self, reason: str) -> None: ...

    def kill(self) -> None: ...


class Display:
    """As it stands this is `progress="none"`: only the user's prints, and warnings."""

    notes = False  # Whether to show what we have to tell, short of a warning.
    moves = False  # Whether it follows the steps, and so wants them several times a second.

    def __init__(self) -> None:
        self.live = RunStatus()
        self.history: list[dict[str, Any]] = []
        self._said: OrderedDict[str, Counter[int | None]] = OrderedDict()
        self._user_logs = _LOG.hasHandlers()

    def open(self) -> None:
        """The run is about to start its workers."""

    def handle(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            self.take(event)
            if isinstance(event, ev.LogLine) and not event.shown and self._is_new(event):
                self._pass_on(event)
        self.update(events)

    def take(self, event: ev.Event) -> None:
        self.live.apply(event)
        if isinstance(event, ev.HistoryChanged):
            self.history[event.start :] = event.rows

    def update(self, events: Sequence[ev.Event]) -> None:
        """Called after `live` and `history` have taken in `events`."""

    def write(self, text: str, level: str) -> None:
        """Show a line, which holds no control codes."""
        say(text, sys.stdout if level in ("PRINT", "NOTE") else sys.stderr)

    def close(self) -> None:
        """The run is over."""

    def _pass_on(self, event: ev.LogLine) -> None:
        text = printable(event.text)
        level = logging.getLevelNamesMapping().get(event.level, logging.INFO)
        if event.level == "PRINT" or (event.level == "NOTE" and self.notes):
            self.write(text, event.level)
        elif self._user_logs:
            _LOG.log(level, "%s", text, extra={"relayed": True})
        elif level >= logging.WARNING:
            self.write(text, event.level)

    def _is_new(self, event: ev.LogLine) -> bool:
        """A line that every worker prints shows as often as one worker prints it."""
        counts = self._said.setdefault(event.text, Counter())
        self._said.move_to_end(event.text)
        if len(self._said) > _REMEMBERED_LINES:
            self._said.popitem(last=False)
        shown = max(counts.values(), default=0)
        counts[event.rank] += 1
        return counts[event.rank] > shown


class ListenerDisplay(Display):
    """`progress=listener`."""

    moves = True

    def __init__(self, listener: ev.Listener) -> None:
        super().__init__()
        self._listener = listener

    def update(self, events: Sequence[ev.Event]) -> None:
        self._listener.handle(events)

    def close(self) -> None:
        self._listener.close()
