"""Finds a run's best validation results by a monitored metric, and decides when to stop early.

Early stopping is a pure function of the run's history, which has a row of metrics for each
validation or epoch end. So it has no state to save.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from raytrainer.errors import ConfigError
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

Row = dict[str, Any]  # One entry of the history: its epoch, its step and its metrics.
SPLITS = ("train", "valid")
MODES = (None, "min", "max")


@dataclass(frozen=True)
class Monitor:
    """Names the metric by which validations and checkpoints are compared, and finds the best.

    `mode` is `"min"` if lower values of the metric are better, and `"max"` if higher ones are.
    """

    metric: str
    mode: str

    def cost(self, row: Mapping[str, Any]) -> float:
        """Return the monitored metric from a dict of metrics, signed so that lower is better.

        A NaN or missing value gives infinity.
        """
        value = row.get(self.metric)
        if not isinstance(value, int | float) or math.isnan(value):
            return math.inf
        return value if self.mode == "min" else -value

    def best(self, rows: Sequence[Mapping[str, Any]], count: int = 1) -> list[int]:
        """Return the indices of the `count` rows with the best monitored metric, best first.

        The earlier row wins a tie. Rows in which the metric is missing or NaN are left out.
        """
        costs = sorted((self.cost(row), index) for index, row in enumerate(rows))
        return [index for cost, index in costs[:count] if cost < math.inf]


def rows_for_sweep(history: Sequence[Row]) -> list[Row]:
    """Return the rows of a run's metric history that a sweep reports to Ray Tune.

    They are the rows with validation metrics, or all rows if the run has not validated.
    """
    validations = [row for row in history if any(name.startswith("valid/") for name in row)]
    return validations or list(history)


def choose_mode(metric: str, higher_is_better: Mapping[str, bool | None]) -> str:
    """Return `"min"` or `"max"` for whether lower or higher values of a metric are better.

    A loss is minimised. Any other metric is looked up in `higher_is_better`, by the longest
    slash-separated prefix of its name. Raises `ConfigError` if that gives no answer.
    """
    if metric.endswith("loss"):
        return "min"
    parts = metric.split("/")
    # A metric of a named validation set is also looked up without the set's name.
    spellings = [parts, [parts[0], *parts[2:]]] if parts[0] == "valid" else [parts]
    prefixes = ("/".join(path[:end]) for path in spellings for end in range(len(path), 0, -1))
    direction = next(
        (higher_is_better[name] for name in prefixes if name in higher_is_better), None
    )
    if direction is None:
        raise ConfigError(
            f"Is a higher or a lower {metric!r} better? Give mode='min' or mode='max', or choose "
            f"another metric. The metrics are: {', '.join(sorted(higher_is_better))}"
        )
    return "max" if direction else "min"


def unknown_metric_error(setting: str, metric: str, names: Iterable[str]) -> ConfigError:
    """Build the error for a setting that names a metric which the run does not produce."""
    known = ", ".join(sorted(name for name in set(names) if "/" in name))
    return ConfigError(f"{setting} names {metric!r}, which nothing produces. Use one of: {known}")


@check_argument_names
@dataclass(frozen=True)
class EarlyStopping:
    """Stops a run when a metric has not improved for `patience` validations.

    Args:
        metric: The metric to follow. The default is the trainer's `monitor`.
        mode: `"min"` or `"max"`. The default is the trainer's `mode` for its `monitor`, and is
            otherwise inferred from the metric.
        patience: The number of validations without improvement after which the run stops.
        min_delta: The amount by which a value must beat the best so far to be an improvement.
        warmup: The number of initial validations at which the run never stops. They still count
            against `patience`.
    """

    metric: str | None = None
    _: KW_ONLY
    mode: str | None = None
    patience: int
    min_delta: float = 0
    warmup: int = 0

    def __post_init__(self) -> None:
        validation.check_instance(
            "EarlyStopping.metric", self.metric, (str, type(None)), "a metric's name"
        )
        validation.check_choice("EarlyStopping.mode", self.mode, MODES)
        validation.check_integer("EarlyStopping.patience", self.patience)
        validation.check_positive("EarlyStopping.min_delta", self.min_delta, allow_zero=True)
        validation.check_integer("EarlyStopping.warmup", self.warmup, 0)

    def __call__(self, history: Sequence[Row]) -> str | None:
        """Return the reason to stop early, given the run's metrics so far, or None to continue."""
        return _PatienceTracker(self)(history)


class _PatienceTracker:
    """Evaluates an `EarlyStopping` rule repeatedly, reading only the new rows of a run's metrics.

    The last row may still gain metrics, so it is read again on each call.
    """

    def __init__(self, rule: EarlyStopping) -> None:
        self._rule, metric = rule, rule.metric or "valid/loss"
        self._monitor = Monitor(metric, rule.mode or choose_mode(metric, {}))
        self._rows_read, self._state = 0, _PatienceState()

    def __call__(self, history: Sequence[Row]) -> str | None:
        for row in history[self._rows_read : -1]:
            self._rows_read, self._state = self._rows_read + 1, self._state_after(row)
        state = self._state_after(history[-1]) if history else self._state
        if state.waited >= self._rule.patience and state.seen > self._rule.warmup:
            return f"{self._monitor.metric} has not improved in {state.waited} validations"
        return None

    def _state_after(self, row: Row) -> _PatienceState:
        """Return early stopping's best value and patience counters after a new row of metrics."""
        best, waited, seen = self._state
        if self._monitor.metric not in row:
            return self._state
        if (cost := self._monitor.cost(row)) < best - self._rule.min_delta:
            return _PatienceState(cost, 0, seen + 1)
        return _PatienceState(best, waited + 1, seen + 1)


class _PatienceState(NamedTuple):
    """Holds early stopping's best metric value so far, signed so that lower is better.

    It also counts the validations since that value was reached, and all validations.
    """

    best: float = math.inf  # The lowest cost so far.
    waited: int = 0  # Validations since the last improvement.
    seen: int = 0  # Validations in all.


class StoppingEvaluator:
    """Applies an `EarlyStopping`, or the user's stopping function, to a run's metric history.

    The rule gets copies of the history's rows, so that it cannot change the run's metrics.
    """

    def __init__(self, rule: Callable[[Sequence[Row]], str | None] | None) -> None:
        self._rule = _PatienceTracker(rule) if type(rule) is EarlyStopping else rule
        self._copies: list[Row] = []

    def __call__(self, history: Sequence[Row]) -> str | None:
        """Apply the early stopping rule to the metric history. Return why to stop, or else None."""
        if self._rule is None or not history:
            return None
        first_stale = max(len(self._copies) - 1, 0)
        self._copies[first_stale:] = map(dict, history[first_stale:])
        reason = self._rule(list(self._copies))
        return (reason if isinstance(reason, str) else "early_stopping") if reason else None
