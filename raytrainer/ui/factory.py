"""Chooses the display for the `progress` setting and the environment."""

from __future__ import annotations

import os
import sys
from typing import TextIO

from raytrainer.storage.files import Files
from raytrainer.tracking.events import Listener
from raytrainer.ui.display import Controls, Display, ListenerDisplay
from raytrainer.ui.plain import PlainDisplay
from raytrainer.utils.machine import imported_module

MODES = ("auto", "dashboard", "plain", "none")


def make_display(progress: str | Listener, controls: Controls, files: Files | None) -> Display:
    """Build the display that `progress` asks for, or a simpler one if it cannot be drawn."""
    if not isinstance(progress, str):
        return ListenerDisplay(progress)
    if progress == "none":
        return Display()
    if progress != "plain" and _in_notebook():
        from raytrainer.ui.notebook import NotebookDisplay

        return NotebookDisplay(files)
    if progress == "plain" or not can_draw():
        return PlainDisplay()
    if progress == "dashboard" and has_keyboard():
        from raytrainer.ui.dashboard import Dashboard

        return Dashboard(controls, files)
    from raytrainer.ui.panel import PanelDisplay

    return PanelDisplay(files)


def can_draw() -> bool:
    """Return whether stdout is a terminal that supports cursor movement and Unicode."""
    capable = os.environ.get("TERM", "dumb") not in ("", "dumb", "unknown")
    return capable and _is_terminal(sys.stdout) and "utf" in (sys.stdout.encoding or "").lower()


def has_keyboard() -> bool:
    """Return whether stdin is a terminal and this process is its foreground job.

    A background job would be suspended for changing the terminal's modes.
    """
    try:
        return _is_terminal(sys.stdin) and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def _is_terminal(stream: TextIO | None) -> bool:
    """Return whether a stream is open and attached to a terminal."""
    try:
        return stream is not None and stream.isatty()
    except ValueError:  # The stream is closed.
        return False


def _in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    ipython = imported_module("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
