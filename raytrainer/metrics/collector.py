"""Runs the metric functions on one rank's microbatches, and buffers the results.

A probe is an experiment that tests whether a metric function is a mean over samples, in which case
the outputs need not be stored.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from raytrainer.errors import ConfigError
from raytrainer.metrics import mean_detection
from raytrainer.metrics.aggregation import MetricAggregator
from raytrainer.metrics.functions import (
    DATA_FIELDS,
    MetricFunction,
    MicrobatchInfo,
    suppress_warnings,
)
from raytrainer.metrics.report import FunctionResult, MicrobatchEntry
from raytrainer.metrics.serialization import FieldSnapshot
from raytrainer.redaction import redact
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar

# A function may raise these only because a microbatch is small: it has a single class, or nothing
# to take a max of.
_DATA_ERRORS = (ValueError, ArithmeticError, IndexError, RuntimeError)
# A function is probed on the first few microbatches, at each power of two, and periodically.
_FIRST_PROBES = 4
_PROBE_PERIOD = 512
_EXTRA_PROBES = 32  # The limit on unscheduled probes, which run while a function is undecided.


class _PendingMicrobatch(NamedTuple):
    """Holds one microbatch's metric results and outputs, which may still be on the GPU."""

    sort_key: tuple[int, ...]
    samples: int
    loss_weight: Number
    loss: Number | None
    calls: dict[str, FunctionResult]
    snapshots: dict[str, FieldSnapshot]
    copy_marker: Number  # Reading this number waits for the snapshots' copies to the host.


class _UnpairedMicrobatch(NamedTuple):
    """Holds a microbatch's outputs and metric values until the next microbatch arrives.

    The two are then concatenated, to test whether the metric's value on both equals the mean of its
    values on each.
    """

    info: MicrobatchInfo
    data: dict[str, bytes]
    values: dict[str, float]


@dataclass
class _ProbeSchedule:
    """Tracks which microbatches to use for testing whether one metric function can be averaged.

    A function that is a mean over samples can be averaged, and then needs no stored outputs.
    """

    seen: int = 0  # Microbatches since the outputs became too large to store unless needed.
    extra_probes: int = 0  # Unscheduled probes so far.
    # The previous microbatch's values, and its loss weight per sample.
    last: tuple[Mapping[str, Any], Any] | None = None
    unpaired: _UnpairedMicrobatch | None = None


class MetricCollector:
    """Calls the metric functions on each microbatch, and buffers the results until `take`.

    Adding a microbatch causes a GPU sync only when a function is tested for being a mean over
    samples, which would make storing its outputs unnecessary. These tests ("probes") run only for
    large outputs, and seldom.
    """

    def __init__(
        self,
        functions: Mapping[str, MetricFunction],
        aggregator: MetricAggregator,
        device: torch.device,
    ) -> None:
        self._functions, self._aggregator = functions, aggregator
        self._marker = (
            None if device.type == "cpu" or not functions else torch.zeros((), device=device)
        )
        self.reset()

    def reset(self) -> None:
        """Discard the buffered metric results, as at the start of a split.

        This also restarts the schedule on which each metric function is tested for whether its
        per-microbatch values can be averaged.
        """
        self._schedules = {name: _ProbeSchedule() for name in self._functions}
        self.pending: list[_PendingMicrobatch] = []
        self.nbytes = 0  # The size of the pending microbatches' snapshots.

    def rollback(self) -> None:
        """Discard the buffered microbatches' metric results and outputs, as when a step is undone.

        Any microbatch that was held back, to test a metric function on it together with the next
        microbatch, is discarded too.
        """
        self.pending, self.nbytes = [], 0
        for schedule in self._schedules.values():
            schedule.unpaired = None

    def add(
        self,
        fields: Mapping[str, Any],
        loss_weight: Number,
        samples: int,
        sort_key: tuple[int, ...],
        ranks: int,
    ) -> None:
        """Call the metric functions on a microbatch's `Output` fields, and buffer their results.

        Fields that may be needed to compute a metric on the whole split, such as the predictions,
        are also copied to the CPU. Sorting by `sort_key` puts microbatches in the data's order.
        `ranks` is the number of ranks whose outputs are stored together, which scales the estimate
        of the memory needed.
        """
        states = self._aggregator.function_states
        with suppress_warnings():
            calls = {
                name: _call_function(function, fields)
                for name, function in self._functions.items()
                if states[name].needs_calls
            }
        reads = {name: set(state.reads) for name, state in states.items()}
        for name, call in calls.items():
            reads[name] |= call.reads
        snapshots, is_large = self._start_snapshots(fields, reads, ranks)
        loss = None if fields["loss"] is None else defer_scalar(fields["loss"])
        for name, call in calls.items():
            may_probe = is_large and reads[name] & DATA_FIELDS and not call.error
            if may_probe and self._should_probe(name, call, loss_weight, samples):
                info = MicrobatchInfo((), samples, float(loss_weight), _read_loss(loss))
                with suppress_warnings():
                    self._probe(name, call, info, fields, reads[name])
        copy_marker = defer_scalar(self._marker) if snapshots and self._marker is not None else 0.0
        self.pending.append(
            _PendingMicrobatch(sort_key, samples, loss_weight, loss, calls, snapshots, copy_marker)
        )

    def set_loss(self, loss: float, first: int) -> None:
        """Replace the loss of the buffered microbatches from index `first` on with `loss`.

        `loss` is the loss of the whole batch that those microbatches belong to.
        """
        self.pending[first:] = [pending._replace(loss=loss) for pending in self.pending[first:]]

    def take(self) -> list[MicrobatchEntry]:
        """Remove and return the buffered microbatches' metric results and outputs, on the CPU.

        This synchronizes with the GPU, unless the training step has already done so.
        """
        entries = []
        for sort_key, samples, loss_weight, loss, calls, snapshots, copy_marker in self.pending:
            float(copy_marker)
            for call in calls.values():
                call.values.update({key: float(value) for key, value in call.values.items()})
            info = MicrobatchInfo(sort_key, samples, float(loss_weight), _read_loss(loss))
            data = {name: snapshot.to_bytes() for name, snapshot in snapshots.items()}
            entries.append(MicrobatchEntry(info, calls, data))
        self.pending, self.nbytes = [], 0
        return entries

    def _start_snapshots(
        self, fields: Mapping[str, Any], reads: Mapping[str, set[str]], ranks: int
    ) -> tuple[dict[str, FieldSnapshot], bool]:
        """Start copying to the CPU the `Output` fields that are kept for whole-split metrics.

        Returns a snapshot of each such field, and whether the outputs are too large to store in
        full. If they are, a metric can only be computed by averaging its microbatch values, so each
        metric function must be checked for being a mean over samples.
        """
        store, states = self._aggregator.store, self._aggregator.function_states
        read_fields = DATA_FIELDS & set().union(*reads.values())
        snapshots, small_bytes = {}, validation.METRIC_SMALL_OUTPUT_BYTES
        for name in store.data if read_fields else ():
            snapshot = FieldSnapshot(fields[name])
            if (self.nbytes + snapshot.nbytes) * ranks > validation.METRIC_OUTPUT_BYTES:
                continue
            if snapshot.nbytes * ranks <= small_bytes or any(
                name in reads[key] and not state.is_mean for key, state in states.items()
            ):
                snapshots[name] = snapshot.start_copy()
                self.nbytes += snapshot.nbytes
        lacks_fields = not read_fields <= snapshots.keys()
        return snapshots, lacks_fields or store.nbytes + self.nbytes * ranks > small_bytes

    def _should_probe(
        self, name: str, call: FunctionResult, loss_weight: Number, samples: int
    ) -> bool:
        """Return whether to use this microbatch to test that metric `name` is a mean over samples.

        This also advances that metric function's schedule of tests.
        """
        schedule, state = self._schedules[name], self._aggregator.function_states[name]
        # Values that are still on a device show only in the function's state, after the step.
        values = {
            key: value
            for key, value in call.values.items()
            if not isinstance(value, DeferredScalar)
        }
        sample_weight = (
            None if isinstance(loss_weight, DeferredScalar) else loss_weight / max(samples, 1)
        )
        last_values, last_sample_weight = schedule.last or (values, sample_weight)
        schedule.last = values, sample_weight
        seen = schedule.seen = schedule.seen + 1
        is_scheduled = seen <= _FIRST_PROBES or not seen & (seen - 1) or not seen % _PROBE_PERIOD
        if schedule.unpaired or is_scheduled:
            return True
        if schedule.extra_probes >= _EXTRA_PROBES or state.needs_outputs:
            return False
        is_due = (
            (values != last_values and not state.is_mean)
            or (sample_weight != last_sample_weight and state.has_two_candidates)
            or state.is_in_doubt
        )
        schedule.extra_probes += is_due
        return is_due

    def _probe(
        self,
        name: str,
        call: FunctionResult,
        info: MicrobatchInfo,
        fields: Mapping[str, Any],
        reads: set[str],
    ) -> None:
        """Test whether metric function `name` is a mean over samples, and record the verdicts.

        The test compares the function's value on this microbatch with the mean of its values on
        slices of the microbatch. The verdicts are added to `call`, the function's result on this
        microbatch. If slices cannot test both weightings, by sample count and by loss weight, the
        microbatch is held back to be tested together with the next microbatch.
        """
        function, schedule = self._functions[name], self._schedules[name]
        previous, schedule.unpaired = schedule.unpaired, None
        call.evidence.update(
            mean_detection.probe_rows(function, fields, reads, info.samples, info.loss_weight)
        )
        if call.evidence and all(
            len(kinds) == len(mean_detection.KINDS) for kinds in call.evidence.values()
        ):
            return
        data = {field: FieldSnapshot(fields[field]).to_bytes() for field in reads & DATA_FIELDS}
        values = {key: float(value) for key, value in call.values.items()}
        if previous is None or previous.data.keys() != data.keys():
            schedule.unpaired = _UnpairedMicrobatch(info, data, values)
            return
        parts = [
            (previous.values, previous.info.samples, previous.info.loss_weight),
            (values, info.samples, info.loss_weight),
        ]
        with contextlib.suppress(Exception):  # A failure only means that there is no evidence.
            concatenated = function.compute_concatenated(
                [previous.info, info],
                {field: [previous.data[field], data[field]] for field in data},
            )
            mean_detection.merge(
                call.evidence,
                mean_detection.compare(concatenated, mean_detection.candidate_means(parts)),
            )


def _call_function(function: MetricFunction, fields: Mapping[str, Any]) -> FunctionResult:
    """Call a metric function on a microbatch, and return its values or the error it raised.

    Only errors that a small microbatch can cause, such as by having a single class, are returned.
    Other errors propagate.
    """
    reads: set[str] = set()
    try:
        returned = function.call(fields, reads)
    except _DATA_ERRORS as error:
        if isinstance(error, ConfigError | torch.OutOfMemoryError) or not reads:
            raise
        return FunctionResult({}, reads, redact(f"{type(error).__name__}: {error}"), {})
    return FunctionResult(function.numbers(returned), reads, "", {})


def _read_loss(loss: Number | None) -> float | None:
    """Return a loss as a float, waiting for its device if necessary."""
    return None if loss is None else float(loss)
