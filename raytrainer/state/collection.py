"""Carries what step functions pass to `Context.collect` to the hooks of every worker.

A record holds one microbatch's value as plain data, so that it is cheap to send and can be saved.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, NamedTuple

import torch

from raytrainer.global_loss.plan import LossPlan
from raytrainer.global_loss.reductions import apply_matching_function, reduce_parts
from raytrainer.metrics.accumulator import NUMBER_PREFIX
from raytrainer.serialization import nested_state
from raytrainer.utils.deferred_scalar import Number

Record = dict[str, Any]
WeightedNumber = tuple[str, Number, Number]  # A name, a value and its weight.


class CollectedPart(NamedTuple):
    """Holds what one call of a step function has passed to `Context.collect`.

    Attributes:
        samples: The number of samples in the call's microbatch.
        value: The value, as a checkpoint would restore it, with its tensors on their old devices.
        numbers: The numbers of this microbatch, by name.
    """

    samples: int
    value: Any
    numbers: dict[str, float]


@dataclass(frozen=True)
class Collected:
    """Holds what all workers' step functions have passed to `Context.collect` for one batch.

    Attributes:
        split: `"train"`, `"valid"`, or a set's own name.
        phase: The name of the `Phase`, or `None`.
        batch_index: The batch's index within its epoch or validation pass.
        parts: The `samples`, `value` and `numbers` of each microbatch, in the batch's order.
        numbers: Each number as one call on the whole batch would give it, where that is known.
            Otherwise it is the mean over the microbatches.
        is_exact: For each number, whether it is the whole batch's, or `None` if that is not known.
    """

    split: str
    phase: str | None
    batch_index: int
    parts: list[CollectedPart]
    numbers: dict[str, float]
    is_exact: dict[str, bool | None]


class PendingValue(NamedTuple):
    """Holds a copy of the arguments of `Context.collect`, whose tensors may be on the device."""

    data: Any
    tensors: dict[str, torch.Tensor]
    numbers: dict[str, Number]

    @classmethod
    def of(cls, value: Any, numbers: dict[str, Number]) -> PendingValue:
        """Copy `value`, or raise a `ConfigError` if a checkpoint could not hold it."""
        data, tensors = nested_state.pack(value, "the collected value")
        copies = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        return cls(data, copies, numbers)


class Collector:
    """Keeps one rank's collected values, until the ranks exchange them.

    A microbatch may run more than once, so its value is kept under its position.
    """

    def __init__(self) -> None:
        self._values: dict[tuple[int, int], tuple[int, PendingValue]] = {}
        self._weighted: dict[tuple[int, int], list[WeightedNumber]] = {}

    def has_batch(self, batch_index: int) -> bool:
        """Return whether the newest value is from a microbatch of this batch."""
        return bool(self._values) and next(reversed(self._values))[0] == batch_index

    def add(self, batch_index: int, number: int, samples: int, value: PendingValue) -> None:
        """Keep the value of the microbatch `number`, in place of any earlier one."""
        self._values[batch_index, number] = samples, value

    def take_weighted(
        self, batch_index: int, number: int, logged: Sequence[WeightedNumber]
    ) -> Sequence[WeightedNumber]:
        """Keep the collected numbers among a microbatch's `logged` ones, and return the others.

        Their weights are those under which a term of the loss averages to the whole batch's.
        """
        if not logged:
            return logged
        self._weighted[batch_index, number] = [n for n in logged if n[0][0] == NUMBER_PREFIX]
        return [entry for entry in logged if entry[0][0] != NUMBER_PREFIX]

    def drop_batch(self, batch_index: int) -> None:
        """Forget the values of the newest batch, which is about to run again unsplit."""
        while self.has_batch(batch_index):
            self._values.popitem()

    def clear(self) -> None:
        """Forget all values."""
        self._values, self._weighted = {}, {}

    def take(self, split: str, phase: str | None) -> list[Record]:
        """Return this rank's values as records, and forget them. This waits for the device."""
        records = [
            {
                "batch": [split, phase, position[0]],
                "number": position[1],
                "samples": samples,
                "data": value.data,
                "tensors": {name: _to_bytes(tensor) for name, tensor in value.tensors.items()},
                "numbers": {name: float(number) for name, number in value.numbers.items()},
                "weighted": {
                    name[1:]: (float(number), float(weight))
                    for name, number, weight in self._weighted.get(position, ())
                },
            }
            for position, (samples, value) in self._values.items()
        ]
        self.clear()
        return records


class PendingRecords(list[Record]):
    """Holds all ranks' records of a step or a validation, until the hook that follows has run."""

    def add(self, records: Iterable[Record]) -> None:
        """Append the records of one optimizer update or one validation set, in the data's order."""
        self.extend(sorted(records, key=lambda record: (record["batch"][2], record["number"])))

    def state_dict(self) -> list[Record]:
        """Return the records."""
        return list(self)

    def load_state_dict(self, state: list[Record]) -> None:
        """Replace the records with saved ones."""
        self[:] = state

    def by_batch(self, device: torch.device, plans: Mapping[str, LossPlan]) -> list[Collected]:
        """Return a `Collected` for each batch. `plans` say how training's numbers combine."""
        batches = []
        for (split, phase, index), group in groupby(self, lambda record: record["batch"]):
            records = list(group)
            plan = plans.get(phase or "") if split == "train" else None
            names = dict.fromkeys(name for record in records for name in record["numbers"])
            joined = {name: _join_number(name, records, plan) for name in names}
            if plan is not None and len(records) > 1:
                joined |= _functions_of_loss_terms(joined, records, plan)
            parts = [
                CollectedPart(record["samples"], _unpack(record, device), record["numbers"])
                for record in records
            ]
            numbers = {name: value for name, (value, _) in joined.items()}
            is_exact = {name: exact for name, (_, exact) in joined.items()}
            batches.append(Collected(split, phase, index, parts, numbers, is_exact))
        return batches


def _join_number(
    name: str, records: Sequence[Record], plan: LossPlan | None
) -> tuple[float, bool | None]:
    """Return a number's value for the whole batch, and whether that is known to be exact."""
    having = [record for record in records if name in record["numbers"]]
    values = [record["numbers"][name] for record in having]
    if len(records) == 1:
        return values[0], True
    samples, key = [max(record["samples"], 1) for record in having], NUMBER_PREFIX + name
    if plan is None or len(having) < len(records):
        return reduce_parts("mean", values, samples), None
    weighted = [record["weighted"][name] for record in having if name in record["weighted"]]
    total = sum(weight for _, weight in weighted)
    if total and any(key in f.logged or key in f.logged_means for f in plan.formulas):
        return sum(value * weight for value, weight in weighted if weight) / total, True
    candidates = plan.reductions.get(key)
    first, *others = (reduce_parts(c, values, samples) for c in candidates or ["mean"])
    if not candidates:
        return first, None if candidates is None else False
    return first, all(math.isclose(first, other, rel_tol=1e-9) for other in others) or None


def _functions_of_loss_terms(
    joined: Mapping[str, tuple[float, bool | None]], records: Sequence[Record], plan: LossPlan
) -> dict[str, tuple[float, bool]]:
    """Return the exact values of numbers, such as a perplexity, that follow from a loss term.

    The term must have been collected too. `joined` has the results of `_join_number` by name.
    """
    values = {n: [record["numbers"].get(n, math.nan) for record in records] for n in joined}
    terms = [n for n in joined if any(NUMBER_PREFIX + n in f.logged for f in plan.formulas)]
    found = {}
    for term, name in product(terms, [name for name in joined if name not in terms]):
        whole, is_exact = joined[term]
        value = apply_matching_function(whole, values[term], values[name]) if is_exact else None
        if value is not None:
            found[name] = value, True
    return found


def _to_bytes(tensor: torch.Tensor) -> list[Any]:
    """Return a contiguous tensor's bytes, dtype and shape, and whether it is on the device."""
    raw = tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    return [raw, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), not tensor.is_cpu]


def _unpack(record: Record, device: torch.device) -> Any:
    """Rebuild the value of a record, with the tensors that were on a device on `device`."""
    tensors = {}
    for name, (raw, dtype_name, shape, on_device) in record["tensors"].items():
        dtype = getattr(torch, dtype_name)
        flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        tensors[name] = flat.view(shape).to(device if on_device else "cpu")
    return nested_state.unpack(record["data"], tensors)
