"""Early stopping, as a pure function of the history: it has no state to save.

What "best" means.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from raytrainer.errors import ConfigError
from raytrainer.utils import validation

Row = dict[str, Any]
SPLITS = ("train", "valid")
MODES = (None, "min", "max")


@dataclass(frozen=True)
class Monitor:
    metric: str
    mode: str

    def cost(self, row: Mapping[str, Any]) -> float:
        """Lower is better. NaN, or a row without the metric, is never a gain."""
        value = row.get(self.metric)
        if not isinstance(value, int | float) or math.isnan(value):
            return math.inf
        return value if self.mode == "min" else -value

    def best(self, rows: Sequence[Mapping[str, Any]], count: int = 1) -> list[int]:
        """The indices of the best rows, best first. The earlier row wins a tie."""
        costs = sorted((self.cost(row), index) for index, row in enumerate(rows))
        return [index for cost, index in costs[:count] if cost < math.inf]


def judged(history: Sequence[Row]) -> list[Row]:
    """The rows that a sweep hears of: the validations, or all if the run has none."""
    validations = [row for row in history if any(name.startswith("valid/") for name in row)]
    return validations or list(history)


def choose_mode(metric: str, higher_is_better: Mapping[str, bool | None]) -> str:
    """The mode of a metric whose user gave none, from the directions of the known metrics."""
    if metric.endswith("loss"):
        return "min"
    parts = metric.split("/")
    spellings = (
        [parts, [parts[0], *parts[2:]]] if parts[0] == "valid" else [parts]
    )  # Of a named set.
    owners = ("/".join(each[:end]) for each in spellings for end in range(len(each), 0, -1))
    direction = next((higher_is_better[name] for name in owners if name in higher_is_better), None)
    if direction is None:
        raise ConfigError(
            f"Is a higher or a lower {metric!r} better? Give mode='min' or mode='max', or choose "
            f"another metric. The metrics are: {', '.join(sorted(higher_is_better))}"
        )
    return "max" if direction else "min"


def unknown_metric(setting: str, metric: str, names: Iterable[str]) -> ConfigError:
    known = ", ".join(sorted(name for name in set(names) if "/" in name))
    return ConfigError(f"{setting} names {metric!r}, which nothing produces. Use one of: {known}")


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
        validation.instance(
            "EarlyStopping.metric", self.metric, (str, type(None)), "a metric's name"
        )
        validation.choice("EarlyStopping.mode", self.mode, MODES)
        validation.whole("EarlyStopping.patience", self.patience)
        validation.positive("EarlyStopping.min_delta", self.min_delta, zero=True)
        validation.whole("EarlyStopping.warmup", self.warmup, 0)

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
