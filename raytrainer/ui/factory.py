"""From the `progress` setting to a display."""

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
    """Where a display cannot be drawn, the next simpler one stands in."""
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
    capable = os.environ.get("TERM", "dumb") not in ("", "dumb", "unknown")
    return capable and _is_terminal(sys.stdout) and "utf" in (sys.stdout.encoding or "").lower()


def has_keyboard() -> bool:
    """A job in the background would be stopped for touching the terminal's modes."""
    try:
        return _is_terminal(sys.stdin) and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except ValueError:  # It is closed.
        return False


def _in_notebook() -> bool:
    ipython = imported_module("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
