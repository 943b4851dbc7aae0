"""Sums up some microbatches' logged numbers and metric function results, to merge across ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from raytrainer.metrics import mean_detection
from raytrainer.metrics.functions import MicrobatchInfo
from raytrainer.metrics.mean_detection import FunctionState
from raytrainer.metrics.means import CandidateMeans, ExactMean, merge_means

_Outputs = list[tuple[MicrobatchInfo, dict[str, bytes]]]


class FunctionResult(NamedTuple):
    """Holds the result of calling one metric function on one microbatch.

    Attributes:
        values: The numbers that the function returned, by name.
        reads: The fields of the `Output` that the function read.
        error: The error that the function raised, or an empty string.
        evidence: The result of testing on this microbatch whether the function is a mean, if such a
            test ran.
    """

    values: dict[str, Any]
    reads: set[str]
    error: str
    evidence: mean_detection.Evidence


class MicrobatchEntry(NamedTuple):
    """Holds one microbatch's metric function results and serialized `Output` fields."""

    microbatch: MicrobatchInfo
    calls: dict[str, FunctionResult]
    data: dict[str, bytes]


class MetricReport(NamedTuple):
    """Holds what some microbatches add to a split's metrics.

    Its size does not depend on the number of microbatches, except for the `outputs` that are still
    being stored.

    Attributes:
        numbers: The mean of each logged number.
        functions: Each metric function's running means, and the evidence that it is a mean.
        loss: The mean loss of the microbatches on which the metric functions ran.
        weight: Its total weight is those microbatches' loss weight.
        microbatches: The number of those microbatches.
        max_samples: The size of the largest.
        outputs: Each one's serialized `Output` fields. A microbatch without any ends the storing
            for the whole split, so it then stands alone.
    """

    numbers: dict[str, ExactMean]
    functions: dict[str, FunctionState]
    loss: ExactMean
    weight: ExactMean
    microbatches: int
    max_samples: int
    outputs: _Outputs

    @classmethod
    def of(
        cls, numbers: Iterable[tuple[str, float, float]], entries: Collection[MicrobatchEntry]
    ) -> MetricReport:
        """Sum up microbatches' `entries`, and logged `numbers` as (name, value, weight)."""
        means: dict[str, ExactMean] = {}
        for name, value, weight in numbers:
            means[name] = means.get(name, ExactMean()).plus(value, weight)
        functions: dict[str, FunctionState] = {}
        mean_loss, total, max_samples = ExactMean(), ExactMean(), 0
        for (_, samples, loss_weight, loss), calls, _ in entries:
            max_samples = max(max_samples, samples)
            total = total.plus(1.0, loss_weight)
            if loss is not None:
                mean_loss = mean_loss.plus(loss, loss_weight)
            for name, call in calls.items():
                state = functions.get(name) or functions.setdefault(name, FunctionState())
                state.reads |= call.reads
                state.error = state.error or (call.error if loss_weight else "")
                mean_detection.merge(state.evidence, call.evidence)
                for key, value in call.values.items():
                    before = state.averages.get(key, CandidateMeans())
                    state.averages[key] = before.plus(value, samples, loss_weight)
        outputs = _storable([(entry.microbatch, entry.data) for entry in entries])
        return cls(means, functions, mean_loss, total, len(entries), max_samples, outputs)

    def merge(self, later: MetricReport) -> MetricReport:
        """Return the report of this one's microbatches followed by those of `later`."""
        functions = {name: FunctionState() for name in self.functions | later.functions}
        for name, state in (*self.functions.items(), *later.functions.items()):
            functions[name].merge(state)
        return MetricReport(
            merge_means(self.numbers, later.numbers),
            functions,
            self.loss.merged(later.loss),
            self.weight.merged(later.weight),
            self.microbatches + later.microbatches,
            max(self.max_samples, later.max_samples),
            _storable(self.outputs + later.outputs),
        )

    def with_loss(self, loss: float) -> MetricReport:
        """Return this report with `loss`, that of the whole batch, as every microbatch's loss."""
        return self._replace(
            loss=ExactMean().plus(loss, self.weight.total_weight),
            outputs=[(info._replace(loss=loss), data) for info, data in self.outputs],
        )

    def with_scaled_weights(self, factors: Mapping[str, float]) -> MetricReport:
        """Return this report with the weights of some logged numbers multiplied by `factors`."""
        scaled = {
            name: mean.scaled(factors[name]) if name in factors else mean
            for name, mean in self.numbers.items()
        }
        return self._replace(numbers=scaled)


def _storable(outputs: _Outputs) -> _Outputs:
    """Return `outputs`, or only the first microbatch that has no fields to store."""
    return next(([(info, data)] for info, data in outputs if not data), outputs)
