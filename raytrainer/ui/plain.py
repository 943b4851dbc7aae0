"""A few plain lines, for a pipe or a log file."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from raytrainer.metrics import events as ev
from raytrainer.metrics.live import Live, plural
from raytrainer.metrics.summary import number
from raytrainer.text import one_line
from raytrainer.ui.display import Display

_ROW_SECONDS = 1.0
_QUIET_SECONDS = 30.0
_SHOWN_METRICS = 8


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


def opening(started: ev.RunStarted) -> str:
    verb = (
        f"Resuming {started.name} at step {started.step:,}"
        if started.step
        else f"Run {started.name}"
    )
    line = f"{verb}: {started.model} on {plural(started.workers, 'worker')} ({started.device})"
    if started.batch_size:
        line += f", batch size {started.batch_size}, {-(-started.batch_size // started.workers)} per worker"
    return one_line(line)


def pace(live: Live) -> str:
    rate = f"{live.rate:,.{0 if live.rate >= 100 else 1}f} steps/s" if live.rate else ""
    return "  ".join(filter(None, [rate, "" if live.eta is None else f"ETA {duration(live.eta)}"]))


class Plain(Display):
    notes = True

    def __init__(self) -> None:
        super().__init__()
        self._written = 0.0

    def update(self, events: Sequence[ev.Event]) -> None:
        live, row = self.live, None
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.write(opening(event), "NOTE")
                self._written = time.monotonic() - _ROW_SECONDS
            elif isinstance(event, ev.WorkersChanged):
                self.write(one_line(live.notices[-1][1]), "NOTE")
            elif isinstance(event, ev.EpochEnded) or (
                isinstance(event, ev.SplitEnded) and event.split == "valid"
            ):
                row = self.history[-1] if self.history else None
        quiet = time.monotonic() - self._written
        if row is not None and quiet >= _ROW_SECONDS:
            self._progress(row["epoch"], row["step"], row)
        elif quiet >= _QUIET_SECONDS and live.status == "running" and live.last:
            self._progress(live.epoch, live.step, {"step/loss": live.last["loss"]})

    def _progress(self, epoch: int, step: int, values: dict[str, Any]) -> None:
        live, self._written = self.live, time.monotonic()
        epochs = live.about.get("epochs")
        parts = [
            f"epoch {epoch}" + (f"/{epochs}" if epochs else ""),
            f"step {step:,}" + (f"/{live.run_total:,}" if live.run_total else ""),
            *[f"{one_line(k)} {number(v)}" for k, v in values.items() if "/" in k][:_SHOWN_METRICS],
            pace(live),
        ]
        self.write("  ".join(filter(None, parts)), "NOTE")
