"""A few plain lines, for a pipe or a log file."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from raytrainer.run import Run, read_live
from raytrainer.text import number, one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import RunStatus, describe_change
from raytrainer.tracking.summary import folded
from raytrainer.ui import formatting
from raytrainer.ui.display import Display, say

_ROW_SECONDS = 1.0
_QUIET_SECONDS = 30.0
_SHOWN_METRICS = 8


class PlainDisplay(Display):
    notes = True

    def __init__(self) -> None:
        super().__init__()
        self._written = 0.0

    def update(self, events: Sequence[ev.Event]) -> None:
        live, row = self.live, None
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.write(formatting.opening(event), "NOTE")
                self._written = time.monotonic() - _ROW_SECONDS
            elif isinstance(event, ev.WorkersChanged):
                self.write(one_line(describe_change(event)), "NOTE")
            elif isinstance(event, ev.EpochEnded) or (
                isinstance(event, ev.SplitEnded) and event.split == "valid"
            ):
                row = self.history[-1] if self.history else None
        quiet = time.monotonic() - self._written
        if row is not None and quiet >= _ROW_SECONDS:
            self._progress(row["epoch"], row["step"], row)
        elif quiet >= _QUIET_SECONDS and live.status == "running" and live.last:
            self._progress(live.epoch, live.step, {})

    def _progress(self, epoch: int, step: int, values: dict[str, Any]) -> None:
        self._written = time.monotonic()
        self.write(progress_line(self.live, epoch, step, values), "NOTE")


def progress_line(live: RunStatus, epoch: int, step: int, values: dict[str, Any]) -> str:
    names = [name for name, array in folded(values).items() if "/" in name and not array]
    metrics = [f"{one_line(name)} {number(values[name])}" for name in names][:_SHOWN_METRICS]
    if live.recent_loss is not None:
        metrics.append(f"recent loss {number(live.recent_loss)}")
    place = [
        f"epoch {formatting.out_of(epoch, live.about.get('epochs'))}",
        f"step {formatting.out_of(step, live.run_total)}",
    ]
    return "  ".join([*place, *metrics, *formatting.pace(live)])


def follow(run: Run) -> None:
    """Print the lines of a stored run as they come, until it ends."""
    step, written = -1, time.monotonic()
    while (live := read_live(run)).status == "running":
        row = next(reversed(run.history), None)
        if row is not None and row["step"] > step:
            step, line = row["step"], progress_line(live, row["epoch"], row["step"], row)
        elif live.last and time.monotonic() - written >= _QUIET_SECONDS:
            line = progress_line(live, live.epoch, live.step, {})
        else:
            time.sleep(_ROW_SECONDS)
            continue
        say(line, sys.stdout)
        written = time.monotonic()
        time.sleep(_ROW_SECONDS)
