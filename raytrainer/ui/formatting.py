"""What all displays say about a run, as plain text."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrainer.control.early_stopping import SPLITS, Row
from raytrainer.text import one_line, plural
from raytrainer.tracking import events as ev
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.summary import folded, shape_of


class ProgressBar(NamedTuple):
    label: str
    share: float | None  # `None` when the total is unknown.
    counts: str


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


def ago(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def figure(value: Any) -> str:
    """A number whose width stays the same from one frame to the next, or an array's shape."""
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float):
        return ""
    if value == 0 or 0.01 <= abs(value) < 10:
        return f"{value:.4f}"
    if 10 <= abs(value) < 1e6:
        return f"{value:,.{max(0, 4 - int(math.log10(abs(value))))}f}"
    return f"{value:.2e}"


def out_of(done: int, total: int | None) -> str:
    return f"{done:,}/{total:,}" if total else f"{done:,}"


def opening(started: ev.RunStarted) -> str:
    name, size = started.name, started.batch_size
    verb = f"Resuming {name} at step {started.step:,}" if started.step else f"Run {name}"
    line = f"{verb}: {started.model} on {plural(started.workers, 'worker')} ({started.device})"
    if size:
        line += f", batch size {size}, {-(-size // started.workers)} per worker"
    return one_line(line)


def setup(live: RunStatus) -> str:
    if not (about := live.about):
        return ""
    parts = [about["model"], f"{plural(live.world_size, 'worker')} ({about['device']})"]
    if size := about["batch_size"]:
        each = f", {-(-size // live.world_size)} each" if live.world_size > 1 else ""
        parts.append(f"batch {size}{each}")
    return one_line(" · ".join(parts))


def status(live: RunStatus) -> str:
    return live.status.replace("_", " ")


def elapsed(live: RunStatus) -> str:
    now = time.time() if live.status == "running" else live.heard
    return duration(now - live.began) if live.began else ""


def pace(live: RunStatus) -> list[str]:
    parts = []
    if rate := live.rate:
        digits = 0 if rate >= 100 else 1
        parts.append(f"{rate:,.{digits}f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
    if rate and (tokens := tokens_per_step(live)):
        parts.append(f"{_rounded(rate * tokens)} tokens/s")
    if live.eta is not None:
        parts.append(f"ETA {duration(live.eta)}")
    return parts


def tokens_per_step(live: RunStatus) -> float | None:
    """A weight that is whole, and above the samples, is taken to count tokens."""
    weight = live.last.get("weight") or 0.0
    counts = live.weights and weight > live.last.get("samples", 0) and not weight % 1
    return sum(live.weights) / len(live.weights) if counts else None


def last_checkpoint(live: RunStatus) -> str:
    return f"saved at step {live.checkpoint['step']:,}" if live.checkpoint else "not saved yet"


def bars(live: RunStatus) -> tuple[ProgressBar, ProgressBar]:
    """How far the run and its current split have come."""
    epochs = live.about.get("epochs")
    whole = _share(live.step, live.run_total)
    if whole is None and epochs:
        whole = _share(max(live.epoch - 1, 0), epochs)
    if live.status == "completed":
        whole = 1.0
    epoch = f"epoch {out_of(max(live.epoch, 1), epochs)}"
    return (
        ProgressBar("run", whole, f"step {out_of(live.step, live.run_total)}"),
        ProgressBar(
            "valid" if live.split.startswith("valid/") else one_line(live.split),
            _share(live.done, live.total),
            f"{out_of(live.done, live.total)} of {one_line(live.split.partition('/')[2] or epoch)}",
        ),
    )


def newest_values(history: Sequence[Row]) -> Row:
    return {key: value for row in history[-50:] for key, value in row.items()}


def latest(live: RunStatus, history: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Each metric's newest value in each split. The loss comes first, and is the recent one."""
    found: dict[str, dict[str, Any]] = {"loss": {}}
    values = newest_values(history)
    for key, array in folded(values).items():
        split, _, name = key.partition("/")
        if split in SPLITS:
            found.setdefault(name, {})[split] = shape_of(array) if array else values[key]
    if live.recent_loss is not None and (live.status == "running" or not found["loss"]):
        found["loss"]["train"] = live.recent_loss
    return found


def _rounded(count: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:.0f}"


def _share(done: int, total: int | None) -> float | None:
    return min(done / total, 1.0) if total else None
