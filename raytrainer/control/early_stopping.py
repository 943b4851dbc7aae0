"""Early stopping, as a pure function of the history: it has no state to save."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from raytrainer import checks
from raytrainer.control.monitor import MODES, Monitor, Row, choose_mode


@dataclass(frozen=True)
class EarlyStopping:
    """Stops after `patience` validations without a gain above `min_delta`.

    It never stops within the first `warmup` validations, though they count against patience.
    `metric` and `mode` default to the trainer's `monitor`.
    """

    metric: str | None = None
    _: KW_ONLY
    mode: str | None = None
    patience: int
    min_delta: float = 0
    warmup: int = 0

    def __post_init__(self) -> None:
        checks.instance("EarlyStopping.metric", self.metric, (str, type(None)), "a metric's name")
        checks.choice("EarlyStopping.mode", self.mode, MODES)
        checks.whole("EarlyStopping.patience", self.patience)
        checks.positive("EarlyStopping.min_delta", self.min_delta, zero=True)
        checks.whole("EarlyStopping.warmup", self.warmup, 0)

    def __call__(self, history: Sequence[Row]) -> str | None:
        metric = self.metric or "valid/loss"
        monitor = Monitor(metric, self.mode or choose_mode(metric, {}))
        rows = [row for row in history if metric in row]
        best, waited = math.inf, 0
        for cost in map(monitor.cost, rows):
            best, waited = (cost, 0) if cost < best - self.min_delta else (best, waited + 1)
        if waited >= self.patience and len(rows) > self.warmup:
            return f"{metric} has not improved in {waited} validations"
        return None
