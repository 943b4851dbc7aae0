"""Accumulates one split's metrics on one rank, with a commit or a rollback for each step.

There are three sources of values: logged numbers, metric functions (plain functions of an `Output`)
and metric objects (torchmetrics). The first two go into a `MetricAggregator`. Each rank updates its
own copy of a metric object, whose state is that rank's share of the metric.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set as AbstractSet
from typing import Any, NamedTuple

import torch

from raytrainer.control.early_stopping import SPLITS
from raytrainer.errors import ConfigError
from raytrainer.metrics.aggregation import MetricAggregator
from raytrainer.metrics.collector import MetricCollector
from raytrainer.metrics.functions import MetricFunction
from raytrainer.metrics.report import MetricReport
from raytrainer.metrics.torchmetrics_adapter import (
    TorchMetricAdapter,
    expand_collection,
    flatten_result,
    is_metric,
)
from raytrainer.redaction import redact_name
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number, defer_scalar

MetricShare = dict[str, Any]  # One rank's states of the metric objects, under the key "objects".
MetricMemory = Mapping[str, Any]  # Each metric's attributes that last between two `compute`s.

# `Context.collect` logs its numbers under this prefix for the loss probe. They are no metrics.
NUMBER_PREFIX = "\0"
# In validation, results stay on the device until one of these limits is reached.
_MAX_UNREAD_VALUES, _MAX_UNREAD_MICROBATCHES, _MAX_UNREAD_BYTES = 256, 8, 1 << 20


class ComputedMetrics(NamedTuple):
    """Holds a split's final metric values, and the state that must last until the next split.

    `memory` has the attributes that torchmetrics objects set in their own `compute`, such as the
    best value so far.
    """

    values: dict[str, float]
    memory: MetricMemory
    object_value_names: Sequence[str] = ()  # The names of the values that came from metric objects.


class MetricAccumulator:
    """Accumulates one split's metrics on this rank, and can roll back to the last `commit`.

    A step that is abandoned therefore leaves no trace in the metrics. With `replicated`, as in
    training, every rank keeps the totals of all ranks: before `commit`, each rank must pass the
    merged `take_report` results of all ranks to `receive_report`. With `plain_means`, a metric
    function's value is the mean of its values on the microbatches, weighted by their loss weights.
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
            name: TorchMetricAdapter(name, metric, device)
            for name, metric in metrics.items()
            if is_metric(metric)
        }
        self._functions = {
            name: MetricFunction(name, metric, output_type, device, self.register_name)
            for name, metric in metrics.items()
            if name not in self._objects
        }
        self.wants_outputs, self.replicated = bool(metrics), replicated
        self._plain_means = plain_means
        self.aggregator = MetricAggregator(self._functions)
        self._collector = MetricCollector(self._functions, self.aggregator, device)
        # This maps each name to the redacted name that is recorded.
        self._recorded_names: dict[str, str] = {}
        # This maps a redacted name to the name that held a secret.
        self._original_names: dict[str, str] = {}
        self._unread: list[tuple[str, Number, Number]] = []
        self._received: MetricReport | None = None
        self._inherited_shares: list[MetricShare] = []  # The states of workers that have left.

    def add_output(
        self,
        fields: Mapping[str, Any],
        loss_weight: Number,
        samples: int,
        sort_key: tuple[int, ...],
        ranks: int,
    ) -> None:
        """Feed one microbatch's `Output` fields to the torchmetrics objects and metric functions.

        Sorting by `sort_key` puts the microbatches in the data's order. `ranks` is the world size,
        which is used to estimate the memory that all ranks' stored outputs need.
        """
        if self._objects and fields["preds"] is None:
            raise ConfigError(
                f"The metric {next(iter(self._objects))!r} needs predictions: have the step "
                "return rt.Output(loss, preds=..., targets=...)"
            )
        for metric in self._objects.values():
            metric.update(fields["preds"], fields["targets"])
        if self._plain_means or self.aggregator.plain_means:
            for function in self._functions.values():
                numbers = function.numbers(function.call(fields))
                self._unread += [(key, value, loss_weight) for key, value in numbers.items()]
        elif self._functions:
            self._collector.add(
                fields, loss_weight, samples, sort_key, ranks if self.replicated else 1
            )

    def register_name(self, name: str) -> str:
        """Return the name to record a metric under, with secrets hidden, and remember the name.

        Raises `ConfigError` if there would be more distinct metric names than are allowed.
        """
        if name not in self._recorded_names:
            if len(self._recorded_names) >= validation.METRIC_NAMES:
                raise ConfigError(
                    f"{name!r} is one more than {validation.METRIC_NAMES:,} metric names. "
                    "Keep step numbers and ids out of the names."
                )
            self._recorded_names[name] = self.redacted_name(name)
        return self._recorded_names[name]

    def add_number(self, name: str, value: Number | torch.Tensor, weight: Number) -> None:
        """Add a user-logged number and its weight to this split's metrics, without a GPU sync."""
        if not name.startswith(NUMBER_PREFIX):
            self._unread.append((self.register_name(name), defer_scalar(value), weight))

    def set_batch_loss(self, loss: float, microbatches: int) -> None:
        """Replace the loss recorded for the last `microbatches` microbatches with `loss`.

        `loss` is that of the whole batch. Metric functions that read `Output.loss` then see it when
        they run on the concatenated outputs.
        """
        self._collector.set_loss(loss, max(len(self._collector.pending) - microbatches, 0))

    def take_report(self) -> MetricReport | None:
        """Remove and return this rank's new logged numbers and metric function results, if any.

        This synchronizes with the GPU, unless the training step has already done so.
        """
        if not (self._unread or self._collector.pending):
            return None
        unread, self._unread = self._unread, []
        numbers = [(name, float(value), float(weight)) for name, value, weight in unread]
        return MetricReport.of(numbers, self._collector.take())

    def receive_report(self, report: MetricReport) -> None:
        """Store the logged numbers and metric function results that were merged over all ranks.

        The next `commit` adds them to the split's totals.
        """
        self._received = report

    def commit(self) -> None:
        """Make everything added since the last commit permanent, so that `rollback` keeps it.

        Raises any error from updating a torchmetrics object, or `ConfigError` if a metric function
        needs more of the split's outputs than can be stored.
        """
        try:
            if self.replicated:
                report, self._received = self._received, None
                self._aggregate(report)
            elif (
                len(self._unread) >= _MAX_UNREAD_VALUES
                or len(self._collector.pending) >= _MAX_UNREAD_MICROBATCHES
                or self._collector.nbytes >= _MAX_UNREAD_BYTES
            ):
                self._aggregate(self.take_report())
        finally:
            for metric in self._objects.values():
                metric.commit()

    def rollback(self) -> None:
        """Discard the metric values and updates that were added since the last commit."""
        for metric in self._objects.values():
            metric.rollback()
        self._unread, self._received = [], None
        self._collector.rollback()

    def flush_committed(self) -> None:
        """In validation, copy pending metric results to the CPU and add them to the split's totals.

        This waits for the GPU. To avoid that wait, `commit` leaves validation results on the GPU
        for a few batches. In training, `commit` leaves none pending, so this does nothing.
        """
        if not self.replicated:
            self._aggregate(self.take_report())

    def flush(self) -> None:
        """Bring the split's metric totals up to date, by doing the work that was put off for speed.

        Buffered metric function results are added to the totals, and buffered microbatches are fed
        to the torchmetrics objects. An error from such a postponed update is raised here at the
        latest.
        """
        self.flush_committed()
        for metric in self._objects.values():
            metric.flush()

    @property
    def has_lost_updates(self) -> bool:
        """Whether a torchmetrics object is missing the data of some finished steps.

        This happens when microbatches were buffered for one bulk `update`, and that `update`
        raised.
        """
        return any(metric.has_lost_updates for metric in self._objects.values())

    def reset(self) -> None:
        """Clear all metrics to start a new split."""
        self.load_state_dict([])
        self.aggregator.load_state_dict({})

    def state_dict(self) -> list[MetricShare]:
        """Return the states of this rank's torchmetrics objects, as the first item of a list.

        Any further items are the states that this rank took over from workers that have left the
        run.
        """
        objects = {name: metric.state() for name, metric in self._objects.items()}
        return [{"objects": objects}, *self._inherited_shares]

    def load_state_dict(self, shares: Sequence[MetricShare]) -> None:
        """Load this rank's torchmetrics states from `shares[0]`.

        Further items of `shares` are the states of workers that have left, and are held until the
        split's final values are computed. With an empty list, the torchmetrics objects are reset.
        Logged numbers and metric function results are not loaded here, but by
        `self.aggregator.load_state_dict`.
        """
        own_share, self._inherited_shares = shares[0] if shares else None, list(shares[1:])
        self._unread, self._received = [], None
        self._collector.reset()
        for name, metric in self._objects.items():
            metric.load(own_share["objects"].get(name) if own_share else None)

    def compute(
        self, shares: Sequence[MetricShare], prefix: str, memory: MetricMemory
    ) -> ComputedMetrics:
        """Compute the split's final metric values over all ranks, named `<prefix>/<metric>`.

        `shares` has every rank's torchmetrics states. `memory` has the attributes that torchmetrics
        objects set in earlier `compute` calls, such as a best value so far. The logged numbers and
        metric function results of all ranks must already have been merged into `self.aggregator`.
        """
        values = {f"{prefix}/{name}": value for name, value in self.aggregator.compute().items()}
        new_memory, object_values = {}, dict[str, float]()
        for name, metric in self._objects.items():
            if states := [
                state for share in shares if (state := share["objects"].get(name)) is not None
            ]:
                full_name = f"{prefix}/{name}"
                value, new_memory[full_name] = metric.compute(states, memory.get(full_name, {}))
                object_values.update(
                    (self.redacted_name(key), number)
                    for key, number in flatten_result(full_name, value)
                )
        values |= object_values
        if len(values) > validation.METRIC_NAMES:
            raise ConfigError(
                f"The metrics give {len(values):,} values, more than {validation.METRIC_NAMES:,}. "
                "Reduce curves and large matrices to a few numbers."
            )
        memory = {name: attributes for name, attributes in new_memory.items() if attributes}
        return ComputedMetrics(values, memory, sorted(object_values))

    def redacted_name(self, name: str) -> str:
        """Return the name under which a metric is recorded, with any secret in it hidden.

        Raises `ConfigError` if two different names become equal.
        """
        redacted = redact_name(name)
        if redacted != name and self._original_names.setdefault(redacted, name) != name:
            raise ConfigError(f"Two metrics are named {redacted!r} once their secrets are hidden")
        return redacted

    def _aggregate(self, report: MetricReport | None) -> None:
        """Add logged numbers and metric function results, if any, to the split's running totals."""
        if report is not None:
            self.aggregator.add(report)


class ValidationSetMetrics:
    """Assigns metrics to named validation sets.

    A metric whose name begins with a set's name applies only to that set.
    """

    def __init__(self, metrics: Mapping[str, Any], sets: Iterable[str]) -> None:
        self._sets = frozenset(set_name for set_name in sets if "/" in set_name)
        self._by_set: dict[str | None, list[tuple[int, str, Any]]] = defaultdict(list)
        for index, (name, metric) in enumerate(metrics.items()):
            self._by_set[validation_set_of(name, self._sets)].append((index, name, metric))

    def for_set(self, set_name: str) -> dict[str, Any]:
        """Return one validation set's metrics, keyed by their names without the set's prefix."""
        named = [
            (index, f"valid{key.removeprefix(set_name)}", metric)
            for index, key, metric in self._by_set.get(set_name, ())
        ]
        for _, name, _ in named:
            check_metric_name(name)
        ordered = sorted([*self._by_set[None], *named], key=lambda entry: entry[0])
        return metrics_for_split({name: metric for _, name, metric in ordered}, "valid")


def check_metric_name(name: Any) -> None:
    """Raise `ConfigError` if a metric name is invalid, or is reserved for the loss."""
    if not isinstance(name, str) or not 0 < len(name) <= validation.METRIC_NAME_LENGTH:
        validation.refuse(
            "metric name", name, f"use 1 to {validation.METRIC_NAME_LENGTH} characters"
        )
    if name in ("loss", "train/loss", "valid/loss"):
        validation.refuse(
            "metric name", name, "the loss is recorded automatically; choose another name"
        )


def metrics_for_split(metrics: Mapping[str, Any], split: str) -> dict[str, Any]:
    """Select the user's metrics that apply to `split`, which is "train" or "valid".

    A metric named `train/...` or `valid/...` applies only to that split, and is returned without
    the prefix. Any other metric applies to both. Test sets count as the split "valid".
    """
    chosen: dict[str, Any] = {}
    for name, metric in metrics.items():
        prefix, slash, rest = name.partition("/")
        if not slash or prefix not in SPLITS:
            chosen.update(expand_collection(name, metric))
        elif prefix == split:
            chosen.update(expand_collection(rest, metric))
    return chosen


def validation_set_of(key: str, sets: AbstractSet[str]) -> str | None:
    """Return the validation set in `sets` that a metric's name begins with, or None.

    For example, "valid/news/accuracy" belongs to "valid/news".
    """
    parts = key.split("/", 2)
    return name if len(parts) == 3 and (name := f"{parts[0]}/{parts[1]}") in sets else None
