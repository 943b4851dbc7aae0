"""What "best" means."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrainer.errors import ConfigError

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
