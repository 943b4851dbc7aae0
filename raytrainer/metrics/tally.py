"""One worker's share of a split's metrics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from raytrainer import checks, limits
from raytrainer.control.monitor import SPLITS
from raytrainer.devices.later import Number, later
from raytrainer.errors import ConfigError
from raytrainer.metrics.objects import FedMetric, flatten, is_metric, members, unmergeable
from raytrainer.redaction import redact_name

Share = dict[str, Any]
Memory = Mapping[str, Any]  # By metric: what it keeps from one `compute` to the next.
Weight = Number | Fraction  # Products with a fraction are exact too.
Mean = tuple[Fraction | float, Fraction]  # A weighted sum and its weight.
NO_MEAN: Mean = (Fraction(0), Fraction(0))

_UNREAD_VALUES = 256


class Computed(NamedTuple):
    values: dict[str, float]
    memory: Memory


def add(mean: Mean, total: float | Fraction, weight: float | Fraction) -> Mean:
    """Sums are exact, so that they do not depend on how the samples were dealt out."""
    exact = Fraction(total) if isinstance(total, Fraction) or math.isfinite(total) else total
    return mean[0] + exact, mean[1] + Fraction(weight)


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= limits.METRIC_NAME_LENGTH:
        checks.refuse("metric name", name, f"use 1 to {limits.METRIC_NAME_LENGTH} characters")
    if name in ("loss", "train/loss", "valid/loss"):
        checks.refuse("metric name", name, "the loss is recorded by itself; choose another name")


def for_split(metrics: Mapping[str, Any], split: str) -> dict[str, Any]:
    """The metrics that run on a split, under their names within it. Test sets count as valid."""
    chosen: dict[str, Any] = {}
    for name, metric in metrics.items():
        prefix, slash, rest = name.partition("/")
        if not slash or prefix not in SPLITS:
            chosen.update(members(name, metric))
        elif prefix == split:
            chosen.update(members(rest, metric))
    return chosen


def set_of(key: str, sets: Iterable[str]) -> str | None:
    """The named validation set, such as "valid/news", that a key belongs to."""
    return next((each for each in sets if "/" in each and key.startswith(f"{each}/")), None)


def for_set(metrics: Mapping[str, Any], own: str, sets: Sequence[str]) -> dict[str, Any]:
    """The metrics of a pass without updates. One that begins with a set's name is that set's."""
    chosen = {}
    for name, metric in metrics.items():
        if (owner := set_of(name, sets)) is None:
            chosen[name] = metric
        elif owner == own:
            check_name(name := f"valid{name.removeprefix(own)}")
            chosen[name] = metric
    return for_split(chosen, "valid")


class Tally:
    """Whatever was added since `commit` can be taken back, so a dropped step leaves no trace."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._objects = {n: FedMetric(m, device) for n, m in metrics.items() if is_metric(m)}
        self._functions: dict[str, Callable[[Any], Any]] = {
            name: metric for name, metric in metrics.items() if name not in self._objects
        }
        self.wants_outputs = bool(metrics)
        self._means: dict[str, Mean] = {}
        self._names: set[str] = set()
        self._given: dict[str, str] = {}  # The names that held a secret, by what is left of them.
        self._unread: list[tuple[str, Number, Weight]] = []
        self._committed = 0
        self._inherited: list[Share] = []  # From workers that are no longer there.

    def add_output(self, output: Any, weight: Number) -> None:
        if self._objects and output.preds is None:
            raise ConfigError(
                f"The metric {next(iter(self._objects))!r} needs predictions: have the step "
                "return rt.Output(loss, preds=..., targets=...)"
            )
        for metric in self._objects.values():
            metric.update(output.preds, output.targets)
        for name, function in self._functions.items():
            value = function(output)
            if torch.is_tensor(value) and value.numel() == 1:
                self.add_number(name, value, weight)
            elif value is not None:
                for key, number in flatten(name, value):
                    self.add_number(key, number, weight)

    def admit(self, name: str) -> None:
        if name not in self._names:
            if len(self._names) >= limits.METRIC_NAMES:
                raise ConfigError(
                    f"{name!r} is one more than {limits.METRIC_NAMES:,} metric names. "
                    "Keep step numbers and ids out of the names."
                )
            self.hidden(name)
            self._names.add(name)

    def add_number(self, name: str, value: Number | torch.Tensor, weight: Weight) -> None:
        self.admit(name)
        self._unread.append((self.hidden(name), later(value), weight))

    def add_committed(self, name: str, value: Number | torch.Tensor, weight: Weight) -> None:
        """A number that stays, whatever becomes of the step in progress."""
        self.add_number(name, value, weight)
        self._unread.insert(self._committed, self._unread.pop())
        self._committed += 1

    def commit(self) -> None:
        for metric in self._objects.values():
            metric.commit()
        if len(self._unread) >= _UNREAD_VALUES:
            self._read()
        self._committed = len(self._unread)

    def rollback(self) -> None:
        for metric in self._objects.values():
            metric.rollback()
        del self._unread[self._committed :]

    def settle(self) -> None:
        """Feed the metrics what was kept back for them. That is the last thing that can raise."""
        for metric in self._objects.values():
            metric.feed_waiting()

    @property
    def lossy(self) -> bool:
        """Whether a metric has raised on pieces of steps that were committed."""
        return any(metric.lossy for metric in self._objects.values())

    def state_dict(self) -> list[Share]:
        """This worker's own share, then those it has inherited."""
        self._read()
        objects = {name: metric.state() for name, metric in self._objects.items()}
        return [{"means": dict(self._means), "objects": objects}, *self._inherited]

    def load_state_dict(self, shares: Sequence[Share]) -> None:
        """Start from saved shares, or from none."""
        own, inherited = shares[0] if shares else None, shares[1:]
        self._means = dict(own["means"]) if own else {}
        self._unread, self._committed, self._inherited = [], 0, list(inherited)
        for name, metric in self._objects.items():
            metric.load(own["objects"].get(name) if own else None)

    def compute(
        self, shares: Sequence[Share], prefix: str, memory: Memory, warn: Callable[[str], None]
    ) -> Computed:
        remembered = {}
        means: dict[str, Mean] = {}
        for share in shares:
            for name, mean in share["means"].items():
                means[name] = add(means.get(name, NO_MEAN), *mean)
        values = {f"{prefix}/{name}": float(sum_ / w) for name, (sum_, w) in means.items() if w}
        for name, metric in self._objects.items():
            if states := [state for s in shares if (state := s["objects"].get(name)) is not None]:
                full = f"{prefix}/{name}"
                if attribute := unmergeable(states):
                    warn(
                        f"The metric {name!r} changes its attribute {attribute} as it is fed, and "
                        "at most one worker's counts. If its value depends on that, use add_state."
                    )
                value, remembered[full] = metric.compute(states, memory.get(full, {}))
                values.update((self.hidden(key), number) for key, number in flatten(full, value))
        if len(values) > limits.METRIC_NAMES:
            raise ConfigError(
                f"The metrics give {len(values):,} values, more than {limits.METRIC_NAMES:,}. "
                "Reduce curves and large matrices to a few numbers."
            )
        return Computed(values, {name: kept for name, kept in remembered.items() if kept})

    def hidden(self, name: str) -> str:
        """The name under which it is recorded."""
        hidden = redact_name(name)
        if hidden != name and self._given.setdefault(hidden, name) != name:
            raise ConfigError(f"Two metrics are named {hidden!r} once their secrets are hidden")
        return hidden

    def _read(self) -> None:
        for name, value, given in self._unread:
            number: float | Fraction = float(value)
            weight = given if isinstance(given, Fraction) else float(given)
            if isinstance(weight, Fraction) and math.isfinite(number):
                number = Fraction(number)
            self._means[name] = add(self._means.get(name, NO_MEAN), number * weight, weight)
        self._unread, self._committed = [], 0
