"""From the `progress` setting to a display."""

from __future__ import annotations

from raytrainer.metrics.events import Listener
from raytrainer.ui.display import Controls, Display, Forwarding
from raytrainer.ui.plain import Plain

MODES = ("auto", "dashboard", "plain", "none")


def make_display(progress: str | Listener, controls: Controls) -> Display:
    if not isinstance(progress, str):
        return Forwarding(progress)
    return Display() if progress == "none" else Plain()
