"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class SignalHandler:
    """Holds back the first signal while it is entered. A second Ctrl-C raises at once."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup, say.
                numbers.append(signal.SIGHUP)
            self._before = {number: signal.getsignal(number) for number in numbers}
        self.arm()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def arm(self) -> None:
        """Install the handlers, also after Ray has replaced them."""
        for number in self._before:
            signal.signal(number, self._handle)

    @property
    def reason(self) -> str | None:
        if self.received is None:
            return None
        return "Ctrl-C" if self.received == signal.SIGINT else self.received.name

    def kill(self) -> None:
        """From any thread: what a second Ctrl-C does."""
        self.received = signal.SIGINT
        os.kill(os.getpid(), signal.SIGINT)

    def deliver(self) -> None:
        """Raise what the held signal would have, so that the caller's next line does not run."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
