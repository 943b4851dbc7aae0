"""A split's logged numbers and metric functions so far, and the values that follow from them.

In training every rank adds every microbatch, so all hold the same ledger and none can take a part
of it along when it is lost. In validation each rank has its own, and they are merged at the end.

The outputs that are kept for metric functions, field by field.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.errors import ConfigError
from raytrainer.metrics import probe
from raytrainer.metrics.functions import (
    DATA_FIELDS,
    ConcatenatedResult,
    MetricFunction,
    MicrobatchInfo,
    loss_fields,
    quietly,
)
from raytrainer.metrics.means import CandidateMeans, ExactMean
from raytrainer.metrics.serialization import from_bytes
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number

_CHECK_GROWTH = 8  # The kept outputs are examined whenever they have grown by this factor.
_ROW_PROBES = 8
_ROUNDING = 1e-6


class OutputStore:
    """A field is kept for every microbatch of the split so far, or else for none."""

    def __init__(self) -> None:
        self.microbatches: list[MicrobatchInfo] = []
        self.data: dict[str, list[bytes]] = {name: [] for name in sorted(DATA_FIELDS)}
        self.sizes = dict.fromkeys(self.data, 0)  # In bytes.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def add(self, microbatch: MicrobatchInfo, data: Mapping[str, bytes]) -> None:
        """Keep a microbatch. A field that it comes without is dropped for the whole split."""
        self.drop(self.data.keys() - data.keys())
        if self.data:
            self.microbatches.append(microbatch)
        for name, kept in self.data.items():
            kept.append(data[name])
            self.sizes[name] += len(data[name])

    def merge(self, other: OutputStore) -> None:
        self.drop(self.data.keys() - other.data.keys())
        for index, microbatch in enumerate(other.microbatches):
            self.add(microbatch, {name: kept[index] for name, kept in other.data.items()})

    def drop(self, names: Iterable[str]) -> None:
        for name in self.data.keys() & set(names):
            del self.data[name], self.sizes[name]
        if not self.data:
            self.microbatches = []

    def state_dict(self) -> dict[str, Any]:
        """Return a few large arrays, since each one costs a message or an entry in a file."""
        rows = [
            [each.samples, each.loss_weight, each.loss is not None, each.loss or 0.0, *each.place]
            for each in self.microbatches
        ]
        data = {
            name: [np.frombuffer(b"".join(kept), np.uint8), np.array([*map(len, kept)], np.int64)]
            for name, kept in self.data.items()
            if kept
        }
        return {"fields": list(self.data), "data": data, "rows": np.array(rows) if rows else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rows = [] if state["rows"] is None else state["rows"].tolist()
        self.microbatches = [
            MicrobatchInfo(tuple(map(int, place)), int(samples), weight, loss if has_loss else None)
            for samples, weight, has_loss, loss, *place in rows
        ]
        self.data = {name: [] for name in state["fields"]}
        for name, (raw, lengths) in state["data"].items():
            bounds = pairwise(accumulate(lengths.tolist(), initial=0))
            self.data[name] = [raw[start:stop].tobytes() for start, stop in bounds]
        self.sizes = {name: sum(map(len, kept)) for name, kept in self.data.items()}


class FunctionResult(NamedTuple):
    """What came of calling one function on one microbatch."""

    values: dict[str, Any]
    reads: set[str]
    error: str
    evidence: probe.Evidence


class MicrobatchEntry(NamedTuple):
    """One microbatch, as it is sent to the other ranks."""

    microbatch: MicrobatchInfo
    calls: dict[str, FunctionResult]
    data: dict[str, bytes]


@dataclass
class FunctionState:
    """What is known of one function in this split."""

    reads: set[str] = field(default_factory=set)
    averages: dict[str, CandidateMeans] = field(default_factory=dict)
    evidence: probe.Evidence = field(default_factory=dict)
    error: str = ""  # The first that it raised on a microbatch.
    # It has no value for this split: it was refused before a resume, or added at one.
    refused: bool = False

    @property
    def needs_outputs(self) -> bool:
        return bool(self.error) or any(map(probe.is_no_mean, self.evidence.values()))

    @property
    def needs_calls(self) -> bool:
        """Whether its values on microbatches may still be of use."""
        useless = self.evidence and all(map(probe.is_no_mean, self.evidence.values()))
        return not (useless or self.refused)

    @property
    def is_mean(self) -> bool:
        confirmed = (probe.is_confirmed(self.evidence.get(key, {})) for key in self.averages)
        return bool(self.averages) and all(confirmed) and not self.needs_outputs

    @property
    def is_constant(self) -> bool:
        """Whether it has always given the same, as from a guard that skips its other fields."""
        return all(each.deviation <= _ROUNDING * each.scale for each in self.averages.values())

    @property
    def has_both_kinds(self) -> bool:
        return any(probe.REFUTED not in self.evidence.get(k, {}).values() for k in self.averages)

    @property
    def is_in_doubt(self) -> bool:
        """Whether some number has no proven mean, or two unrefuted ones that differ."""
        for key, each in self.averages.items():
            kinds = self.evidence.get(key, {})
            differ = not _is_close(each.by_samples.value, each.by_loss_weight.value)
            if not probe.kind_of_mean(kinds, each) or (
                differ and probe.REFUTED not in kinds.values()
            ):
                return True
        return False

    def merge(self, other: FunctionState) -> None:
        self.reads |= other.reads
        self.error, self.refused = self.error or other.error, self.refused or other.refused
        probe.merge(self.evidence, other.evidence)
        for key, each in other.averages.items():
            self.averages[key] = self.averages.get(key, CandidateMeans()).merged(each)

    def state_dict(self) -> dict[str, Any]:
        evidence = {key: dict(kinds) for key, kinds in self.evidence.items()}
        copies = {"reads": sorted(self.reads), "averages": dict(self.averages)}
        return vars(self) | copies | {"evidence": evidence}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> FunctionState:
        averages = {
            key: CandidateMeans(ExactMean(*first), ExactMean(*second), *rest)
            for key, (first, second, *rest) in state["averages"].items()
        }
        evidence = {key: dict(kinds) for key, kinds in state["evidence"].items()}
        return cls(set(state["reads"]), averages, evidence, state["error"], state["refused"])


class MetricAggregator:
    """It keeps the outputs while they are small, and beyond that only for what needs them."""

    accounts: dict[str, FunctionState]
    store: OutputStore
    plain_means: bool  # For the rest of this split, the functions' values count as logged numbers.
    _numbers: dict[str, ExactMean]
    _unread: list[tuple[str, Sequence[Number]]]
    _loss: ExactMean
    _weight: ExactMean  # Its weight is the split's loss weight.
    _count: int  # Of microbatches.
    _most_samples: int  # In any one of them.
    _checked: int  # The count when the store was last examined.

    def __init__(self, functions: Mapping[str, MetricFunction]) -> None:
        self._functions = functions
        self.load_state_dict({})

    def add_number(self, name: str, value: float, weight: float) -> None:
        self._numbers[name] = self._numbers.get(name, ExactMean()).plus(value, weight)

    def add_unread(self, name: str, values: Sequence[Number]) -> None:
        """Add the mean of one step's numbers, once the ledger is next saved or sent.

        This is for a group that has just broken, when the device must not be waited for.
        """
        self._unread.append((name, values))

    def add(self, entries: Sequence[MicrobatchEntry]) -> None:
        """Add microbatches. It raises if a function needs outputs that can no longer be kept."""
        for microbatch, calls, data in entries:
            _, samples, loss_weight, loss = microbatch
            self._count, self._most_samples = self._count + 1, max(self._most_samples, samples)
            self._weight = self._weight.plus(1.0, loss_weight)
            if loss is not None:
                self._loss = self._loss.plus(loss, loss_weight)
            self.store.add(microbatch, data)
            for name, call in calls.items():
                account = self.accounts[name]
                account.reads |= call.reads
                account.error = account.error or (call.error if loss_weight else "")
                probe.merge(account.evidence, call.evidence)
                for key, value in call.values.items():
                    before = account.averages.get(key, CandidateMeans())
                    account.averages[key] = before.plus(value, samples, loss_weight)
        if entries:
            self._review()

    def fit_limit(self, sizes: Sequence[Mapping[str, int]]) -> None:
        """Drop fields until the stores with these `sizes`, its own among them, fit the limit."""
        if sum(sum(each.values()) for each in sizes) > validation.METRIC_OUTPUT_BYTES:
            self._examine()
            for name, account in self.accounts.items():
                probe.merge(account.evidence, self._probe_rows(self._functions[name], account))
        self.store.drop(name for name in DATA_FIELDS if any(name not in each for each in sizes))
        totals = {name: sum(each[name] for each in sizes) for name in self.store.data}
        read = {name for each in self.accounts.values() for name in each.reads}
        while sum(totals.values()) > validation.METRIC_OUTPUT_BYTES:
            del totals[first := max(totals, key=lambda name: (name not in read, totals[name]))]
            self.store.drop([first])

    def merge(self, state: Mapping[str, Any]) -> None:
        """Add the `state_dict` of another rank's ledger."""
        other = MetricAggregator(self._functions)
        other.load_state_dict(state)
        for name, mean in other._numbers.items():
            self._numbers[name] = self._numbers.get(name, ExactMean()).merged(mean)
        for name, account in other.accounts.items():
            self.accounts[name].merge(account)
        self._loss, self._weight = (
            self._loss.merged(other._loss),
            self._weight.merged(other._weight),
        )
        self._count += other._count
        self._most_samples = max(self._most_samples, other._most_samples)
        self.store.merge(other.store)

    def compute(self) -> dict[str, float]:
        """Return the functions' values on the split so far, and the logged numbers' means."""
        values: dict[str, float | None] = {name: m.value for name, m in self._numbers.items()}
        for name, account in self.accounts.items():
            if not account.refused and (account.averages or account.error):
                values.update(self._values(self._functions[name], account))
        return {name: value for name, value in values.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        while self._unread:
            name, values = self._unread.pop()
            self.add_number(name, statistics.mean(map(float, values)), 1.0)
        return {
            "numbers": dict(self._numbers),
            "plain_means": self.plain_means,
            "accounts": {name: each.state_dict() for name, each in self.accounts.items()},
            "store": self.store.state_dict(),
            "loss": self._loss,
            "weight": self._weight,
            "count": self._count,
            "most_samples": self._most_samples,
            "checked": self._checked,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty state starts a new split."""
        self._numbers = {name: ExactMean(*each) for name, each in state.get("numbers", {}).items()}
        self._unread = []
        self.plain_means = state.get("plain_means", False)
        self._loss = ExactMean(*state.get("loss", ()))
        self._weight = ExactMean(*state.get("weight", ()))
        self._count = state.get("count", 0)
        self._most_samples = state.get("most_samples", 0)
        self._checked = state.get("checked", 1)
        saved = state.get("accounts", {})
        self.accounts = {
            name: FunctionState.of(saved[name])
            if name in saved
            else FunctionState(refused=bool(self._count))
            for name in self._functions
        }
        self.store = OutputStore()
        if "store" in state:
            self.store.load_state_dict(state["store"])

    def _review(self) -> None:
        """Examine the kept outputs if that is due, and drop those that are not worth keeping."""
        store = self.store
        is_large = store.nbytes > validation.METRIC_SMALL_OUTPUT_BYTES
        has_spare = is_large and bool(store.data.keys() - self._wanted_fields())
        if has_spare or self._count >= self._checked * _CHECK_GROWTH:
            self._examine()
            if is_large:
                store.drop(store.data.keys() - self._wanted_fields())
        if store.nbytes > validation.METRIC_OUTPUT_BYTES:
            self.fit_limit([store.sizes])
        for name, account in self.accounts.items():
            if account.needs_outputs and not (account.refused or self._has(account.reads)):
                account.refused = True
                raise _too_large(name, account)

    def _wanted_fields(self) -> set[str]:
        """Return the fields that a function may need which is not known to be a mean."""
        wanted: set[str] = set()
        for each in self.accounts.values():
            if each.reads & DATA_FIELDS and not (each.is_mean or each.refused):
                wanted |= DATA_FIELDS if each.is_constant and each.needs_calls else each.reads
        return wanted

    def _examine(self) -> None:
        self._checked = self._count
        for name, account in self.accounts.items():
            is_open = account.needs_calls and account.reads & DATA_FIELDS
            if is_open and self._count > 1 and self._has(account.reads):
                with (
                    quietly(),
                    contextlib.suppress(Exception),
                ):  # On more samples it may yet succeed.
                    joined = self._on_kept(self._functions[name], account.reads)
                    probe.merge(account.evidence, probe.compare(joined, account.averages))

    def _probe_rows(self, function: MetricFunction, account: FunctionState) -> probe.Evidence:
        """Test the function on slices of the first microbatches that were kept."""
        evidence: probe.Evidence = {}
        reads, host = account.reads, torch.device("cpu")
        for index, (_, samples, weight, _) in enumerate(self.store.microbatches[:_ROW_PROBES]):
            fields = {name: from_bytes(data[index], host) for name, data in self.store.data.items()}
            with quietly():
                probe.merge(evidence, probe.probe_rows(function, fields, reads, samples, weight))
        return evidence

    def _has(self, fields: Iterable[str]) -> bool:
        return all(name in self.store.data or name not in DATA_FIELDS for name in fields)

    def _on_kept(self, function: MetricFunction, reads: set[str]) -> ConcatenatedResult:
        """Compute a function on the whole split. On that it may read more fields than before."""
        while True:
            known = reads & DATA_FIELDS
            data = {name: self.store.data[name] for name in sorted(known)}
            try:
                if data:
                    joined = function.on_joined(self.store.microbatches, data, reads)
                else:
                    totals = loss_fields(self._loss, self._weight.total_weight)
                    joined = ConcatenatedResult(function.values(totals, reads))
            except Exception:
                if reads & DATA_FIELDS == known:
                    raise
            if reads & DATA_FIELDS == known:
                return joined
            if not self._has(reads):
                raise ConfigError("it reads a field that it did not read on any microbatch")

    def _values(
        self, function: MetricFunction, account: FunctionState
    ) -> Mapping[str, float | None]:
        averages = account.averages
        if not account.error and self._count == 1:
            return {key: each.by_samples.value for key, each in averages.items()}
        if not account.reads:
            return {key: each.by_loss_weight.value for key, each in averages.items()}
        if not self._has(account.reads):
            if (means := _means(account, account.evidence)) is None:
                raise _too_large(function.name, account)
            return means
        try:
            joined = self._on_kept(function, set(account.reads))
        except Exception as error:
            if account.error:
                raise
            return self._without_joining(function, account, error)
        values: dict[str, float | None] = dict(joined.values)
        for key in values.keys() & averages.keys():
            means_of_key = [getattr(averages[key], kind).value for kind in probe.KINDS]
            if key in joined.unjoined:
                values[key] = means_of_key[0]
            else:  # A mean then has the same bits, whether or not the outputs were kept.
                values[key] = next(
                    (m for m in means_of_key if _is_close(m, values[key])), values[key]
                )
        return values

    def _without_joining(
        self, function: MetricFunction, account: FunctionState, error: Exception
    ) -> Mapping[str, float | None]:
        """Return the means, if slices of single microbatches show that the function is one."""
        if self._most_samples == 1 and not account.needs_outputs:  # Such as images of any size.
            return {key: each.by_samples.value for key, each in account.averages.items()}
        evidence = self._probe_rows(function, account)
        probe.merge(evidence, account.evidence)
        if (means := _means(account, evidence)) is None:
            raise ConfigError(
                f"The metric {function.name!r} cannot be computed on the joined outputs of the "
                f"split ({error}), and nothing shows that it is a mean. Have the step return "
                "tensors or lists with a row for each sample, or use a torchmetrics object. For "
                "a mean over the microbatches, give the number to context().log in the step."
            ) from error
        return means


def _means(account: FunctionState, evidence: probe.Evidence) -> dict[str, float | None] | None:
    """Return each number's mean of the kind that the evidence shows, unless one has none."""
    kinds = {
        k: probe.kind_of_mean(evidence.get(k, {}), each) for k, each in account.averages.items()
    }
    if account.needs_outputs or None in kinds.values():
        return None
    return {key: getattr(account.averages[key], str(kind)).value for key, kind in kinds.items()}


def _is_close(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and math.isclose(one, other, rel_tol=_ROUNDING)


def _too_large(name: str, account: FunctionState) -> ConfigError:
    refuted = [k for k, each in account.evidence.items() if probe.is_no_mean(each)]
    if account.error:
        finding = f"{name!r} raises on a microbatch ({account.error})"
    elif refuted:
        finding = f"{min(refuted)!r} is no mean over the samples or by the loss weight"
    else:
        finding = f"{name!r} could not be shown to be a mean"
    most, small = (
        validation.METRIC_OUTPUT_BYTES / 2**20,
        validation.METRIC_SMALL_OUTPUT_BYTES / 2**20,
    )
    return ConfigError(
        f"The metric {finding}, so it needs the outputs of the whole split. Those are kept up to "
        f"{most:g} MiB, or {small:g} MiB for a function that looked like a mean until then, and "
        "these are larger. Use a torchmetrics object, or have the step return less, such as "
        "classes in place of logits. For a mean over tokens, return rt.Output(weight=their "
        "number). If only the training data is too large, name the metric "
        f"'valid/{name}'."
    )
