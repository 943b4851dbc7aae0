"""Early stopping, as a pure function of the history: it has no state to save."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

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
        return _Patience(self)(history)


class _Patience:
    """`EarlyStopping` over a history that grows. Of the rows it has seen, it rereads the last."""

    def __init__(self, rule: EarlyStopping) -> None:
        self._rule, metric = rule, rule.metric or "valid/loss"
        self._monitor = Monitor(metric, rule.mode or choose_mode(metric, {}))
        self._read, self._count = 0, _Count()

    def __call__(self, history: Sequence[Row]) -> str | None:
        for row in history[self._read : -1]:
            self._read, self._count = self._read + 1, self._add(row)
        count = self._add(history[-1]) if history else self._count
        if count.waited >= self._rule.patience and count.seen > self._rule.warmup:
            return f"{self._monitor.metric} has not improved in {count.waited} validations"
        return None

    def _add(self, row: Row) -> _Count:
        best, waited, seen = self._count
        if self._monitor.metric not in row:
            return self._count
        if (cost := self._monitor.cost(row)) < best - self._rule.min_delta:
            return _Count(cost, 0, seen + 1)
        return _Count(best, waited + 1, seen + 1)


class _Count(NamedTuple):
    best: float = math.inf
    waited: int = 0
    seen: int = 0


class StoppingEvaluator:
    """Asks a stopping rule about a history that only grows. The rule gets copies of the rows."""

    def __init__(self, rule: Callable[[Sequence[Row]], str | None] | None) -> None:
        self._rule = _Patience(rule) if type(rule) is EarlyStopping else rule
        self._copies: list[Row] = []

    def __call__(self, history: Sequence[Row]) -> str | None:
        if self._rule is None or not history:
            return None
        open_from = max(len(self._copies) - 1, 0)
        self._copies[open_from:] = map(dict, history[open_from:])
        reason = self._rule(list(self._copies))
        return (reason if isinstance(reason, str) else "early_stopping") if reason else None
