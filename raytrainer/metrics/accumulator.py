"""A split's metrics on one rank: the ledger, and this rank's share of the metric objects."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set as AbstractSet
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from raytrainer.control.early_stopping import SPLITS
from raytrainer.errors import ConfigError
from raytrainer.metrics.aggregation import MetricAggregator, MicrobatchEntry
from raytrainer.metrics.collector import MetricCollector
from raytrainer.metrics.functions import MetricFunction
from raytrainer.metrics.torchmetrics_adapter import TorchMetricAdapter, flatten, is_metric, members
from raytrainer.redaction import redact_name
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number, later

Share = dict[str, Any]
Memory = Mapping[str, Any]  # By metric: what it keeps from one `compute` to the next.
Mean = tuple[Fraction | float, Fraction]  # A weighted sum and its weight.
NO_MEAN: Mean = (Fraction(0), Fraction(0))

# In validation, results stay on the device until one of these is reached.
_UNREAD_VALUES, _UNREAD_MICROBATCHES, _UNREAD_BYTES = 256, 8, 1 << 20


class ComputedMetrics(NamedTuple):
    values: dict[str, float]
    memory: Memory
    of_objects: Sequence[str] = ()  # The names of the values that metric objects gave.


class RankMetrics(NamedTuple):
    """What one rank adds to the ledger."""

    numbers: list[tuple[str, float, float]]  # Each with its weight.
    entries: list[MicrobatchEntry]


def add(mean: Mean, total: float | Fraction, weight: float | Fraction) -> Mean:
    """Sums are exact, so that they do not depend on how the samples were dealt out."""
    exact = Fraction(total) if isinstance(total, Fraction) or math.isfinite(total) else total
    return mean[0] + exact, mean[1] + Fraction(weight)


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= validation.METRIC_NAME_LENGTH:
        validation.refuse(
            "metric name", name, f"use 1 to {validation.METRIC_NAME_LENGTH} characters"
        )
    if name in ("loss", "train/loss", "valid/loss"):
        validation.refuse(
            "metric name", name, "the loss is recorded by itself; choose another name"
        )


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


class ValidationSetMetrics:
    """Assigns metrics to validation sets. One that begins with a set's name is that set's."""

    def __init__(self, metrics: Mapping[str, Any], sets: Iterable[str]) -> None:
        self._sets = frozenset(each for each in sets if "/" in each)
        self._by_set: dict[str | None, list[tuple[int, str, Any]]] = defaultdict(list)
        for place, (name, metric) in enumerate(metrics.items()):
            self._by_set[set_of(name, self._sets)].append((place, name, metric))

    def of(self, own: str) -> dict[str, Any]:
        """Return one set's metrics, under their names within it."""
        named = [(n, f"valid{k.removeprefix(own)}", m) for n, k, m in self._by_set.get(own, ())]
        for _, name, _ in named:
            check_name(name)
        ordered = sorted([*self._by_set[None], *named], key=lambda entry: entry[0])
        return for_split({name: metric for _, name, metric in ordered}, "valid")


def set_of(key: str, sets: AbstractSet[str]) -> str | None:
    """Return the named validation set, such as "valid/news", that a key belongs to."""
    parts = key.split("/", 2)
    return name if len(parts) == 3 and (name := f"{parts[0]}/{parts[1]}") in sets else None


class MetricAccumulator:
    """Whatever was added since `commit` can be taken back, so a dropped step leaves no trace.

    A `replicated` tally, as in training, has the same ledger on every rank: before `commit`, each
    rank must `receive` the `report` of all. With `plain_means`, a function's value is the mean of
    its values on the microbatches, by their loss weights.
    """

    def __init__(
        self,
        metrics: Mapping[str, Any],
        device: torch.device,
        output_type: type,
        *,
        replicated: bool,
        plain_means: bool,
    ) -> None:
        self._objects = {
            n: TorchMetricAdapter(n, m, device) for n, m in metrics.items() if is_metric(m)
        }
        self._functions = {
            name: MetricFunction(name, metric, output_type, device, self.admit)
            for name, metric in metrics.items()
            if name not in self._objects
        }
        self.wants_outputs, self.replicated = bool(metrics), replicated
        self._plain_means = plain_means
        self.ledger = MetricAggregator(self._functions)
        self._collector = MetricCollector(self._functions, self.ledger, device)
        self._names: dict[str, str] = {}  # Each with the name under which it is recorded.
        self._given: dict[str, str] = {}  # The names that held a secret, by what is left of them.
        self._unread: list[tuple[str, Number, Number]] = []
        self._received: Sequence[RankMetrics] = ()
        self._inherited: list[Share] = []  # From workers that are no longer there.

    def add_output(
        self,
        fields: Mapping[str, Any],
        loss_weight: Number,
        samples: int,
        place: tuple[int, ...],
        ranks: int,
    ) -> None:
        """Add the fields of a microbatch's output. Places sort in the data's order."""
        if self._objects and fields["preds"] is None:
            raise ConfigError(
                f"The metric {next(iter(self._objects))!r} needs predictions: have the step "
                "return rt.Output(loss, preds=..., targets=...)"
            )
        for metric in self._objects.values():
            metric.update(fields["preds"], fields["targets"])
        if self._plain_means or self.ledger.plain_means:
            for function in self._functions.values():
                numbers = function.numbers(function.call(fields))
                self._unread += [(key, value, loss_weight) for key, value in numbers.items()]
        elif self._functions:
            self._collector.add(
                fields, loss_weight, samples, place, ranks if self.replicated else 1
            )

    def admit(self, name: str) -> str:
        """Count a name against the limit, and return the name under which it is recorded."""
        if name not in self._names:
            if len(self._names) >= validation.METRIC_NAMES:
                raise ConfigError(
                    f"{name!r} is one more than {validation.METRIC_NAMES:,} metric names. "
                    "Keep step numbers and ids out of the names."
                )
            self._names[name] = self.hidden(name)
        return self._names[name]

    def add_number(self, name: str, value: Number | torch.Tensor, weight: Number) -> None:
        self._unread.append((self.admit(name), later(value), weight))

    def set_batch_loss(self, loss: float, microbatches: int) -> None:
        """Have the functions find this loss in the last outputs, in place of their own losses."""
        self._collector.set_loss(loss, max(len(self._collector.pending) - microbatches, 0))

    def scale_weights(self, names: Collection[str], factor: float) -> None:
        """Multiply the weights of the numbers with these names that are not committed yet."""
        hidden = set(map(self.hidden, names))
        self._unread = [
            (name, value, float(weight) * factor if name in hidden else weight)
            for name, value, weight in self._unread
        ]

    @property
    def has_report(self) -> bool:
        return bool(self._unread or self._collector.pending)

    def report(self) -> RankMetrics:
        """Hand over what this rank has added. After the step's wait, it waits for no device."""
        unread, self._unread = self._unread, []
        numbers = [(name, float(value), float(weight)) for name, value, weight in unread]
        return RankMetrics(numbers, self._collector.take())

    def receive(self, reports: Sequence[RankMetrics]) -> None:
        """Hold every rank's report until `commit`."""
        self._received = reports

    def commit(self) -> None:
        """It raises what a metric object raises, or the refusal of a function."""
        try:
            if self.replicated:
                reports, self._received = self._received, ()
                self._enter(reports)
            elif (
                len(self._unread) >= _UNREAD_VALUES
                or len(self._collector.pending) >= _UNREAD_MICROBATCHES
                or self._collector.nbytes >= _UNREAD_BYTES
            ):
                self._enter([self.report()])
        finally:
            for metric in self._objects.values():
                metric.commit()

    def rollback(self) -> None:
        for metric in self._objects.values():
            metric.rollback()
        self._unread, self._received = [], ()
        self._collector.rollback()

    def enter_committed(self) -> None:
        """In validation, read what `commit` has left on the device. It waits for the device."""
        if not self.replicated:
            self._enter([self.report()])

    def settle(self) -> None:
        """Feed the metrics what was kept back for them. That is the last thing that can raise."""
        self.enter_committed()
        for metric in self._objects.values():
            metric.feed_waiting()

    @property
    def lossy(self) -> bool:
        """Whether a metric has raised on pieces of steps that were committed."""
        return any(metric.lossy for metric in self._objects.values())

    def reset(self) -> None:
        """Start a new split."""
        self.load_state_dict([])
        self.ledger.load_state_dict({})

    def state_dict(self) -> list[Share]:
        """Return this rank's share of the metric objects, then those that it has inherited."""
        objects = {name: metric.state() for name, metric in self._objects.items()}
        return [{"objects": objects}, *self._inherited]

    def load_state_dict(self, shares: Sequence[Share]) -> None:
        """Start the objects from saved shares, or from none. The ledger is a part of its own."""
        own, self._inherited = shares[0] if shares else None, list(shares[1:])
        self._unread, self._received = [], ()
        self._collector.reset()
        for name, metric in self._objects.items():
            metric.load(own["objects"].get(name) if own else None)

    def compute(self, shares: Sequence[Share], prefix: str, memory: Memory) -> ComputedMetrics:
        """Compute all values, from a complete ledger and every rank's shares."""
        values = {f"{prefix}/{name}": value for name, value in self.ledger.compute().items()}
        remembered, of_objects = {}, dict[str, float]()
        for name, metric in self._objects.items():
            if states := [state for s in shares if (state := s["objects"].get(name)) is not None]:
                full = f"{prefix}/{name}"
                value, remembered[full] = metric.compute(states, memory.get(full, {}))
                of_objects.update((self.hidden(k), number) for k, number in flatten(full, value))
        values |= of_objects
        if len(values) > validation.METRIC_NAMES:
            raise ConfigError(
                f"The metrics give {len(values):,} values, more than {validation.METRIC_NAMES:,}. "
                "Reduce curves and large matrices to a few numbers."
            )
        memory = {name: kept for name, kept in remembered.items() if kept}
        return ComputedMetrics(values, memory, sorted(of_objects))

    def hidden(self, name: str) -> str:
        """The name under which it is recorded."""
        hidden = redact_name(name)
        if hidden != name and self._given.setdefault(hidden, name) != name:
            raise ConfigError(f"Two metrics are named {hidden!r} once their secrets are hidden")
        return hidden

    def _enter(self, reports: Sequence[RankMetrics]) -> None:
        for report in reports:
            for number in report.numbers:
                self.ledger.add_number(*number)
        self.ledger.add([entry for report in reports for entry in report.entries])
