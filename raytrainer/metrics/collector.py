"""Runs the metric functions on one rank's microbatches, and holds the results for the ledger."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from raytrainer.errors import ConfigError
from raytrainer.metrics import probe
from raytrainer.metrics.aggregation import FunctionResult, MetricAggregator, MicrobatchEntry
from raytrainer.metrics.functions import DATA_FIELDS, MetricFunction, MicrobatchInfo, quietly
from raytrainer.metrics.serialization import FieldSnapshot
from raytrainer.redaction import redact
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, later

# A function may raise these for a microbatch's sake: one class only, or nothing to take a max of.
_DATA_ERRORS = (ValueError, ArithmeticError, IndexError, RuntimeError)
_FIRST_PROBES = 4
_PROBE_PERIOD = 512
_EXTRA_PROBES = 32  # Out of turn, where they may settle what the others have left open.


class _Pending(NamedTuple):
    place: tuple[int, ...]
    samples: int
    loss_weight: Number
    loss: Number | None
    calls: dict[str, FunctionResult]
    snapshots: dict[str, FieldSnapshot]
    copied: Number  # Reading it waits for the snapshots' copies.


@dataclass
class _Probing:
    seen: int = 0  # Microbatches since the outputs became too large to keep without a reason.
    extra: int = 0
    last: tuple[Mapping[str, Any], Any] | None = None  # Values, and the loss weight of a sample.
    held: tuple[MicrobatchInfo, dict[str, bytes], dict[str, float]] | None = None  # Half of a pair.


class MetricCollector:
    """It waits for the device only in a probe. Those run only for large outputs, and seldom."""

    def __init__(
        self,
        functions: Mapping[str, MetricFunction],
        ledger: MetricAggregator,
        device: torch.device,
    ) -> None:
        self._functions, self._ledger = functions, ledger
        self._marker = (
            None if device.type == "cpu" or not functions else torch.zeros((), device=device)
        )
        self.reset()

    def reset(self) -> None:
        self._probing = {name: _Probing() for name in self._functions}
        self.pending: list[_Pending] = []
        self.nbytes = 0  # Of their snapshots.

    def rollback(self) -> None:
        """Forget the step in progress, also as the half of a pair."""
        self.pending, self.nbytes = [], 0
        for probing in self._probing.values():
            probing.held = None

    def add(
        self,
        fields: Mapping[str, Any],
        loss_weight: Number,
        samples: int,
        place: tuple[int, ...],
        ranks: int,
    ) -> None:
        """Call the functions on a microbatch. `ranks` add about as much to the same ledger."""
        accounts = self._ledger.accounts
        with quietly():
            calls = {
                name: _call(function, fields)
                for name, function in self._functions.items()
                if accounts[name].needs_calls
            }
        reads = {name: set(account.reads) for name, account in accounts.items()}
        for name, call in calls.items():
            reads[name] |= call.reads
        snapshots, is_large = self._snapshots(fields, reads, ranks)
        loss = None if fields["loss"] is None else later(fields["loss"])
        for name, call in calls.items():
            is_open = is_large and reads[name] & DATA_FIELDS and not call.error
            if is_open and self._is_due(name, call, loss_weight, samples):
                own = MicrobatchInfo((), samples, float(loss_weight), _read(loss))
                with quietly():
                    self._probe(name, call, own, fields, reads[name])
        copied = later(self._marker) if snapshots and self._marker is not None else 0.0
        self.pending.append(_Pending(place, samples, loss_weight, loss, calls, snapshots, copied))

    def set_loss(self, loss: float, first: int) -> None:
        """Give the pending microbatches from index `first` on the loss of their whole batch."""
        self.pending[first:] = [each._replace(loss=loss) for each in self.pending[first:]]

    def take(self) -> list[MicrobatchEntry]:
        """Return the pending microbatches. It waits for the device, unless the step has."""
        entries = []
        for place, samples, loss_weight, loss, calls, snapshots, copied in self.pending:
            float(copied)
            for call in calls.values():
                call.values.update({key: float(value) for key, value in call.values.items()})
            own = MicrobatchInfo(place, samples, float(loss_weight), _read(loss))
            entries.append(
                MicrobatchEntry(own, calls, {k: each.to_bytes() for k, each in snapshots.items()})
            )
        self.pending, self.nbytes = [], 0
        return entries

    def _snapshots(
        self, fields: Mapping[str, Any], reads: Mapping[str, set[str]], ranks: int
    ) -> tuple[dict[str, FieldSnapshot], bool]:
        """Start to copy the fields that are to be kept. Also return whether probes are needed."""
        store, accounts = self._ledger.store, self._ledger.accounts
        read = DATA_FIELDS & set().union(*reads.values())
        found, small = {}, validation.METRIC_SMALL_OUTPUT_BYTES
        for name in store.data if read else ():
            snapshot = FieldSnapshot(fields[name])
            if (self.nbytes + snapshot.nbytes) * ranks > validation.METRIC_OUTPUT_BYTES:
                continue
            if snapshot.nbytes * ranks <= small or any(
                name in reads[key] and not each.is_mean for key, each in accounts.items()
            ):
                found[name] = snapshot.start_copy()
                self.nbytes += snapshot.nbytes
        return found, not read <= found.keys() or store.nbytes + self.nbytes * ranks > small

    def _is_due(self, name: str, call: FunctionResult, loss_weight: Number, samples: int) -> bool:
        probing, account = self._probing[name], self._ledger.accounts[name]
        # What is still on a device shows only in the account, after the step.
        values = {
            key: value
            for key, value in call.values.items()
            if not isinstance(value, DeferredScalar)
        }
        share = None if isinstance(loss_weight, DeferredScalar) else loss_weight / max(samples, 1)
        (last_values, last_share), probing.last = probing.last or (values, share), (values, share)
        seen = probing.seen = probing.seen + 1
        in_turn = seen <= _FIRST_PROBES or not seen & (seen - 1) or not seen % _PROBE_PERIOD
        if probing.held or in_turn:
            return True
        if probing.extra >= _EXTRA_PROBES or account.needs_outputs:
            return False
        due = (
            (values != last_values and not account.is_mean)
            or (share != last_share and account.has_both_kinds)
            or account.is_in_doubt
        )
        probing.extra += due
        return due

    def _probe(
        self,
        name: str,
        call: FunctionResult,
        own: MicrobatchInfo,
        fields: Mapping[str, Any],
        reads: set[str],
    ) -> None:
        """Slice the microbatch. If that cannot test both kinds of mean, join it with the next."""
        function, probing = self._functions[name], self._probing[name]
        held, probing.held = probing.held, None
        call.evidence.update(
            probe.probe_rows(function, fields, reads, own.samples, own.loss_weight)
        )
        if call.evidence and all(len(each) == len(probe.KINDS) for each in call.evidence.values()):
            return
        data = {field: FieldSnapshot(fields[field]).to_bytes() for field in reads & DATA_FIELDS}
        values = {key: float(value) for key, value in call.values.items()}
        if held is None or held[1].keys() != data.keys():
            probing.held = own, data, values
            return
        parts = [(held[2], held[0].samples, held[0].loss_weight), (values, *own[1:3])]
        with contextlib.suppress(Exception):  # Then there is no evidence.
            joined = function.on_joined([held[0], own], {k: [held[1][k], data[k]] for k in data})
            probe.merge(call.evidence, probe.compare(joined, probe.averages_of(parts)))


def _call(function: MetricFunction, fields: Mapping[str, Any]) -> FunctionResult:
    reads: set[str] = set()
    try:
        result = function.call(fields, reads)
    except _DATA_ERRORS as error:
        if isinstance(error, ConfigError | torch.OutOfMemoryError) or not reads:
            raise
        return FunctionResult({}, reads, redact(f"{type(error).__name__}: {error}"), {})
    return FunctionResult(function.numbers(result), reads, "", {})


def _read(loss: Number | None) -> float | None:
    return None if loss is None else float(loss)
