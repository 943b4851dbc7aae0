"""Formats a run's status and metrics as the plain text that all displays share."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrainer.control.early_stopping import SPLITS, Row
from raytrainer.text import one_line, plural
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.summary import collapse_arrays, format_shape


class ProgressBar(NamedTuple):
    """Holds the label, the fraction done and the counts of one progress bar."""

    label: str
    fraction: float | None  # The fraction done, or None if the total is unknown.
    counts: str


def format_duration(seconds: float) -> str:
    """Format seconds as `m:ss` or `h:mm:ss`."""
    minutes, rest = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


def format_age(seconds: float) -> str:
    """Format an age in its largest unit, such as "3 min ago"."""
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def format_value(value: Any) -> str:
    """Format a number at a width that stays steady between frames. A string is unchanged."""
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float):
        return ""
    if value == 0 or 0.01 <= abs(value) < 10:
        return f"{value:.4f}"
    if 10 <= abs(value) < 1e6:
        return f"{value:,.{max(0, 4 - int(math.log10(abs(value))))}f}"
    return f"{value:.2e}"


def format_count(done: int, total: int | None) -> str:
    """Format a count as `done/total`, or as just `done` if the total is unknown."""
    return f"{done:,}/{total:,}" if total else f"{done:,}"


def start_line(started: ev.RunStarted) -> str:
    """Return the line that announces a new or resumed run."""
    name, size = started.name, started.batch_size
    verb = f"Resuming {name} at step {started.step:,}" if started.step else f"Run {name}"
    line = f"{verb}: {started.model} on {plural(started.workers, 'worker')} ({started.device})"
    if size:
        line += f", batch size {size}, {-(-size * started.peers // started.workers)} per worker"
    return one_line(line)


def describe_setup(live: RunStatus) -> str:
    """Describe the run's model, workers and batch size in one line."""
    if not (about := live.about):
        return ""
    parts = [about["model"], f"{plural(live.world_size, 'worker')} ({about['device']})"]
    if size := about["batch_size"]:
        per_worker = f", {-(-size // live.world_size)} each" if live.world_size > 1 else ""
        parts.append(f"batch {size}{per_worker}")
    return one_line(" · ".join(parts))


def status(live: RunStatus) -> str:
    """Return the run's status, such as "early stopped", with spaces in place of underscores."""
    return live.status.replace("_", " ")


def elapsed(live: RunStatus) -> str:
    """Format the time from the run's start until now, or until its last event if it is over."""
    now = time.time() if live.status == "running" else live.heard
    return format_duration(now - live.began) if live.began else ""


def speed_texts(live: RunStatus) -> list[str]:
    """Format whichever of the step rate, the token rate and the time left are known."""
    parts = []
    if rate := live.steps_per_second:
        digits = 0 if rate >= 100 else 1
        parts.append(f"{rate:,.{digits}f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
    if live.token_rates:
        parts.append(f"{_abbreviate(statistics.fmean(live.token_rates))} tokens/s")
    if live.eta is not None:
        parts.append(f"ETA {format_duration(live.eta)}")
    return parts


def last_checkpoint(live: RunStatus) -> str:
    """Return text that says at which step the run was last saved."""
    return f"saved at step {live.checkpoint['step']:,}" if live.checkpoint else "not saved yet"


def progress_bars(live: RunStatus) -> tuple[ProgressBar, ProgressBar]:
    """Return two progress bars: the whole run's, and the current epoch's or validation's."""
    epochs = live.about.get("epochs")
    run_fraction = _fraction(live.step, live.run_total)
    if run_fraction is None and epochs:
        run_fraction = _fraction(max(live.epoch - 1, 0), epochs)
    if live.status == "completed":
        run_fraction = 1.0
    epoch = f"epoch {format_count(max(live.epoch, 1), epochs)}"
    set_name_or_epoch = one_line(live.split.partition("/")[2] or epoch)
    return (
        ProgressBar("run", run_fraction, f"step {format_count(live.step, live.run_total)}"),
        ProgressBar(
            "valid" if live.split.startswith("valid/") else one_line(live.split),
            _fraction(live.done, live.total),
            f"{format_count(live.done, live.total)} of {set_name_or_epoch}",
        ),
    )


def newest_values(history: Sequence[Row]) -> Row:
    """Return each metric's newest value, from the last 50 epoch ends and validations."""
    return {key: value for row in history[-50:] for key, value in row.items()}


def latest_by_split(live: RunStatus, history: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Return each metric's newest value as `{metric: {split: value}}`, with the loss first.

    An array-valued metric is given as its shape, such as `[3x3]`. While the run trains, the
    training loss is the mean over the recent steps.
    """
    by_metric: dict[str, dict[str, Any]] = {"loss": {}}
    values = newest_values(history)
    for key, array in collapse_arrays(values).items():
        split, _, name = key.partition("/")
        if split in SPLITS:
            by_metric.setdefault(name, {})[split] = format_shape(array) if array else values[key]
    if live.recent_loss is not None and (live.status == "running" or not by_metric["loss"]):
        by_metric["loss"]["train"] = live.recent_loss
    return by_metric


def _abbreviate(count: float) -> str:
    """Format a count with a k or M suffix."""
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:.0f}"


def _fraction(done: int, total: int | None) -> float | None:
    """Return `done / total`, at most 1, or None if the total is unknown."""
    return min(done / total, 1.0) if total else None
