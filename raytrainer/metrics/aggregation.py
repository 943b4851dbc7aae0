"""Aggregates a split's logged numbers and metric function results, and computes their values.

In training every rank adds every microbatch, so all ranks hold the same state, and none of it is
lost with a worker. In validation each rank adds only its own, and the states are merged at the end.

A metric function that is a mean is computed from its values on the microbatches. Any other is
computed on the concatenated outputs of the split, which an `OutputStore` keeps up to a size limit.
A probe is the experiment that tests whether a function is a mean, and its results are "evidence".
"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from raytrainer.errors import ConfigError
from raytrainer.metrics import mean_detection
from raytrainer.metrics.functions import (
    DATA_FIELDS,
    ConcatenatedResult,
    MetricFunction,
    loss_fields,
    suppress_warnings,
)
from raytrainer.metrics.mean_detection import FunctionState, is_close, proven_means
from raytrainer.metrics.means import ExactMean
from raytrainer.metrics.output_store import OutputStore, StoreSizes
from raytrainer.metrics.report import MetricReport
from raytrainer.metrics.serialization import from_bytes
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number

_PROBE_GROWTH = 8  # Functions are tested for being means whenever the outputs grow this much.
_ROW_PROBES = 8  # How many stored microbatches are probed by slicing.


class MetricAggregator:
    """Aggregates a split's logged numbers and metric function results into their final values.

    A metric function that is not a mean over samples must run on the whole split, so the
    microbatches' `Output` fields are stored too. All fields are stored while they are small, and
    after that only the fields that such a function needs.
    """

    function_states: dict[str, FunctionState]
    store: OutputStore
    plain_means: bool  # For the rest of this split, the functions' values count as logged numbers.
    _numbers: dict[str, ExactMean]
    _unread: list[tuple[str, Sequence[Number]]]
    _loss: ExactMean
    _weight: ExactMean  # Only its total weight is used, which is the split's loss weight.
    _microbatch_count: int
    _max_samples: int  # The size of the largest microbatch.
    _last_probed_count: int  # The microbatch count when the stored outputs were last probed.

    def __init__(self, functions: Mapping[str, MetricFunction]) -> None:
        self._functions = functions
        self.load_state_dict({})

    def add_number(self, name: str, value: float, weight: float) -> None:
        """Add a logged number to the weighted mean that has this name."""
        self._numbers[name] = self._numbers.get(name, ExactMean()).plus(value, weight)

    def add_deferred(self, name: str, values: Sequence[Number]) -> None:
        """Queue one step's logged values of `name`, without reading them from the GPU yet.

        The next `state_dict` reads the values and adds their mean. This is for use just after the
        process group has broken, when waiting for the GPU is not safe.
        """
        self._unread.append((name, values))

    def add(self, report: MetricReport) -> None:
        """Accumulate logged numbers and metric function results, and store `Output` fields.

        Raises `ConfigError` if a metric function needs outputs that are too large to store.
        """
        self._add_means(report.numbers)
        if not report.microbatches:
            return
        for name, state in report.functions.items():
            self.function_states[name].merge(state)
        self._loss = self._loss.merged(report.loss)
        self._weight = self._weight.merged(report.weight)
        self._microbatch_count += report.microbatches
        self._max_samples = max(self._max_samples, report.max_samples)
        for microbatch, data in report.outputs:
            self.store.add(microbatch, data)
        self._prune_store()

    def enforce_size_limit(self, sizes: StoreSizes) -> None:
        """Drop stored `Output` fields until all ranks' outputs together fit the memory limit.

        `sizes` has all ranks' stored bytes, including this rank's. Fields that no metric
        function reads go first, and then the largest. Before anything is dropped, each function is
        tested for being a mean, since a mean can be computed without stored outputs.
        """
        if sizes.total > validation.METRIC_OUTPUT_BYTES:
            self._probe_stored()
            for name, state in self.function_states.items():
                mean_detection.merge(state.evidence, self._probe_rows(self._functions[name], state))
        self.store.drop(DATA_FIELDS - sizes.by_field.keys())
        totals = dict(sizes.by_field)
        read_fields = {name for state in self.function_states.values() for name in state.reads}
        while sum(totals.values()) > validation.METRIC_OUTPUT_BYTES:
            dropped = max(totals, key=lambda name: (name not in read_fields, totals[name]))
            del totals[dropped]
            self.store.drop([dropped])

    def merge(self, state: Mapping[str, Any]) -> None:
        """Merge in the metric totals and stored outputs of another rank's `state_dict`."""
        other = MetricAggregator(self._functions)
        other.load_state_dict(state)
        self._add_means(other._numbers)
        for name, function_state in other.function_states.items():
            self.function_states[name].merge(function_state)
        self._loss = self._loss.merged(other._loss)
        self._weight = self._weight.merged(other._weight)
        self._microbatch_count += other._microbatch_count
        self._max_samples = max(self._max_samples, other._max_samples)
        self.store.merge(other.store)

    def compute(self) -> dict[str, float]:
        """Return the metric functions' values and logged numbers' means on the split so far."""
        values: dict[str, float | None] = {name: mean.value for name, mean in self._numbers.items()}
        for name, state in self.function_states.items():
            if not state.refused and (state.averages or state.error):
                values.update(self._compute_function(self._functions[name], state))
        return {name: value for name, value in values.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        """Return the split's metric totals and stored outputs, for a checkpoint or another rank.

        Numbers queued by `add_deferred` are read and added first.
        """
        while self._unread:
            name, values = self._unread.pop()
            self.add_number(name, statistics.mean(map(float, values)), 1.0)
        # "accounts" holds each function's state, and "checked" the microbatch count at the last
        # probe of the stored outputs.
        return {
            "numbers": dict(self._numbers),
            "plain_means": self.plain_means,
            "accounts": {name: state.state_dict() for name, state in self.function_states.items()},
            "store": self.store.state_dict(),
            "loss": self._loss,
            "weight": self._weight,
            "count": self._microbatch_count,
            "most_samples": self._max_samples,
            "checked": self._last_probed_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the metric totals from a `state_dict`, or clear them if `state` is empty."""
        self._numbers = {name: ExactMean(*sums) for name, sums in state.get("numbers", {}).items()}
        self._unread = []
        self.plain_means = state.get("plain_means", False)
        self._loss = ExactMean(*state.get("loss", ()))
        self._weight = ExactMean(*state.get("weight", ()))
        self._microbatch_count = state.get("count", 0)
        self._max_samples = state.get("most_samples", 0)
        self._last_probed_count = state.get("checked", 1)
        saved = state.get("accounts", {})
        self.function_states = {
            name: FunctionState.from_state_dict(saved[name])
            if name in saved
            else FunctionState(refused=bool(self._microbatch_count))
            for name in self._functions
        }
        self.store = OutputStore()
        if "store" in state:
            self.store.load_state_dict(state["store"])

    def _add_means(self, means: Mapping[str, ExactMean]) -> None:
        """Add the means of some more logged numbers to those that have the same names."""
        for name, mean in means.items():
            self._numbers[name] = self._numbers.get(name, ExactMean()).merged(mean)

    def _prune_store(self) -> None:
        """Free memory by dropping the stored `Output` fields that no metric function needs.

        The functions are first tested for being means over samples, since a mean needs no stored
        outputs. Raises `ConfigError` if a function needs a field that has been dropped.
        """
        store = self.store
        is_large = store.nbytes > validation.METRIC_SMALL_OUTPUT_BYTES
        has_unneeded = is_large and bool(store.data.keys() - self._needed_fields())
        if has_unneeded or self._microbatch_count >= self._last_probed_count * _PROBE_GROWTH:
            self._probe_stored()
            if is_large:
                store.drop(store.data.keys() - self._needed_fields())
        if store.nbytes > validation.METRIC_OUTPUT_BYTES:
            self.enforce_size_limit(StoreSizes.of(store))
        for name, state in self.function_states.items():
            if state.needs_outputs and not (state.refused or self._has_fields(state.reads)):
                state.refused = True
                raise _too_large_error(name, state)

    def _needed_fields(self) -> set[str]:
        """Return the `Output` fields to keep storing, for metric functions that may need them.

        A metric function that is known to be a mean over samples needs no stored field.
        """
        needed: set[str] = set()
        for state in self.function_states.values():
            if state.reads & DATA_FIELDS and not (state.is_mean or state.refused):
                needed |= DATA_FIELDS if state.is_constant and state.needs_calls else state.reads
        return needed

    def _probe_stored(self) -> None:
        """Test whether each metric function's value is the mean of its per-microbatch values.

        Each function is run once on all the outputs stored so far, and the verdicts are recorded.
        """
        self._last_probed_count = self._microbatch_count
        for name, state in self.function_states.items():
            may_probe = state.needs_calls and state.reads & DATA_FIELDS
            if may_probe and self._microbatch_count > 1 and self._has_fields(state.reads):
                # A function that fails here may still succeed on more samples.
                with suppress_warnings(), contextlib.suppress(Exception):
                    result = self._compute_on_stored(self._functions[name], state.reads)
                    mean_detection.merge(
                        state.evidence, mean_detection.compare(result, state.averages)
                    )

    def _probe_rows(
        self, function: MetricFunction, state: FunctionState
    ) -> mean_detection.Evidence:
        """Test whether a metric function is a mean over samples, and return the verdicts.

        For each of the first few stored microbatches, this compares the function's value with the
        mean of its values on slices of that microbatch.
        """
        evidence: mean_detection.Evidence = {}
        reads, host = state.reads, torch.device("cpu")
        for index, (_, samples, weight, _) in enumerate(self.store.microbatches[:_ROW_PROBES]):
            fields = {name: from_bytes(data[index], host) for name, data in self.store.data.items()}
            with suppress_warnings():
                mean_detection.merge(
                    evidence, mean_detection.probe_rows(function, fields, reads, samples, weight)
                )
        return evidence

    def _has_fields(self, fields: Iterable[str]) -> bool:
        """Return whether the named `Output` fields are still stored for the whole split.

        Only `preds`, `targets` and `extras` can be dropped, so other names always count as stored.
        """
        return all(name in self.store.data or name not in DATA_FIELDS for name in fields)

    def _compute_on_stored(self, function: MetricFunction, reads: set[str]) -> ConcatenatedResult:
        """Run a metric function on the stored outputs of the whole split.

        Only the `Output` fields in `reads` are passed. If the function turns out to read more
        fields, they are added to `reads` and the function is called again.
        """
        while True:
            known = reads & DATA_FIELDS
            data = {name: self.store.data[name] for name in sorted(known)}
            try:
                if data:
                    result = function.compute_concatenated(self.store.microbatches, data, reads)
                else:
                    totals = loss_fields(self._loss, self._weight.total_weight)
                    result = ConcatenatedResult(function.values(totals, reads))
            except Exception:
                if reads & DATA_FIELDS == known:
                    raise
            if reads & DATA_FIELDS == known:
                return result
            if not self._has_fields(reads):
                raise ConfigError("it reads a field that it did not read on any microbatch")

    def _compute_function(
        self, function: MetricFunction, state: FunctionState
    ) -> Mapping[str, float | None]:
        """Return a metric function's final values for the split.

        The function is run on the split's concatenated outputs if those were stored. Otherwise its
        per-microbatch values are averaged, or `ConfigError` is raised if the function has not been
        shown to be a mean over samples.
        """
        averages = state.averages
        if not state.error and self._microbatch_count == 1:
            return {key: candidates.by_samples.value for key, candidates in averages.items()}
        if not state.reads:
            return {key: candidates.by_loss_weight.value for key, candidates in averages.items()}
        if not self._has_fields(state.reads):
            if (means := proven_means(state, state.evidence)) is None:
                raise _too_large_error(function.name, state)
            return means
        try:
            result = self._compute_on_stored(function, set(state.reads))
        except Exception as error:
            if state.error:
                raise
            return self._fall_back_to_means(function, state, error)
        values: dict[str, float | None] = dict(result.values)
        for key in values.keys() & averages.keys():
            means_of_key = [getattr(averages[key], kind).value for kind in mean_detection.KINDS]
            if key in result.scalar_dependent:
                values[key] = means_of_key[0]
            else:  # Prefer a mean that matches, so the bits do not depend on what was stored.
                values[key] = next(
                    (mean for mean in means_of_key if is_close(mean, values[key])), values[key]
                )
        return values

    def _fall_back_to_means(
        self, function: MetricFunction, state: FunctionState, error: Exception
    ) -> Mapping[str, float | None]:
        """Average a metric's microbatch values, because concatenating the outputs has failed.

        Raises `ConfigError` unless the metric function is shown to be a mean over samples, by
        comparing its value on a microbatch with its values on slices of that microbatch. No such
        comparison is needed if every microbatch is a single sample.
        """
        # This case covers outputs such as images of different sizes.
        if self._max_samples == 1 and not state.needs_outputs:
            return {key: candidates.by_samples.value for key, candidates in state.averages.items()}
        evidence = self._probe_rows(function, state)
        mean_detection.merge(evidence, state.evidence)
        if (means := proven_means(state, evidence)) is None:
            raise ConfigError(
                f"The metric {function.name!r} cannot be computed on the joined outputs of the "
                f"split ({error}), and nothing shows that it is a mean. Have the step return "
                "tensors or lists with a row for each sample, or use a torchmetrics object. For "
                "a mean over the microbatches, give the number to context().log in the step."
            ) from error
        return means


def _too_large_error(name: str, state: FunctionState) -> ConfigError:
    """Build the error for a metric function that needs more outputs than can be stored."""
    refuted = [key for key, kinds in state.evidence.items() if mean_detection.is_refuted(kinds)]
    if state.error:
        finding = f"{name!r} raises on a microbatch ({state.error})"
    elif refuted:
        finding = f"{min(refuted)!r} is no mean over the samples or by the loss weight"
    else:
        finding = f"{name!r} could not be shown to be a mean"
    limit_mib = validation.METRIC_OUTPUT_BYTES / 2**20
    small_mib = validation.METRIC_SMALL_OUTPUT_BYTES / 2**20
    return ConfigError(
        f"The metric {finding}, so it needs the outputs of the whole split. Those are kept up to "
        f"{limit_mib:g} MiB, or {small_mib:g} MiB for a function that looked like a mean until "
        "then, and these are larger. Use a torchmetrics object, or have the step return less, "
        "such as classes in place of logits. For a mean over tokens, return rt.Output(weight=their "
        f"number). If only the training data is too large, name the metric 'valid/{name}'."
    )
