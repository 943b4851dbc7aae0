"""Calls a metric function: on one microbatch, or on the joined outputs of several."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.metrics.concatenation import TARGET_FILLS, OutputConcatenator
from raytrainer.metrics.means import ExactMean
from raytrainer.metrics.serialization import ConcatenationError, from_bytes
from raytrainer.metrics.torchmetrics_adapter import flatten
from raytrainer.utils.deferred_scalar import Number, later

DATA_FIELDS = frozenset({"preds", "targets", "extras"})
FIELDS = DATA_FIELDS | {"loss", "weight"}

_IGNORE_ALL = ("ignore", None, Warning, None, 0)
_HOST = torch.device("cpu")
_PADDING_CHECKS = 32  # Microbatches on which padding must leave the function's value as it is.


class MicrobatchInfo(NamedTuple):
    """What is known of a microbatch besides its data."""

    place: tuple[int, ...]  # It sorts in the data's order.
    samples: int
    loss_weight: float
    loss: float | None


class ConcatenatedResult(NamedTuple):
    """A function's numbers on joined outputs."""

    values: dict[str, float]
    # These depend on a single number that each microbatch gave, so joining tells nothing of them.
    unjoined: frozenset[str] = frozenset()


class MetricFunction:
    """A user's function of an output, which `output_type` builds from its fields.

    `admit` checks the name of each number that it gives, and returns the name to record.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        output_type: type,
        device: torch.device,
        admit: Callable[[str], str],
    ) -> None:
        self.name, self._function, self._device, self._admit = name, function, device, admit
        self._output_type = _watching(output_type)

    def call(self, fields: Mapping[str, Any], reads: set[str] | None = None) -> Any:
        """Return the function's own result. The fields that it reads are added to `reads`."""
        output = self._output_type(**fields)
        object.__setattr__(output, "_reads", set() if reads is None else reads)
        with torch.no_grad():
            return self._function(output)

    def numbers(self, result: Any) -> dict[str, Number]:
        """Name the numbers in a result. Single ones stay on their device until they are read."""
        found = () if result is None else _unread(self.name, result)
        return {self._admit(key): number for key, number in found}

    def values(self, fields: Mapping[str, Any], reads: set[str] | None = None) -> dict[str, float]:
        return {key: float(each) for key, each in self.numbers(self.call(fields, reads)).items()}

    def on_joined(
        self,
        microbatches: Sequence[MicrobatchInfo],
        data: Mapping[str, Sequence[bytes]],
        reads: set[str] | None = None,
    ) -> ConcatenatedResult:
        """Compute it on the host, or on the device if it needs that. It raises what it raises."""
        try:
            return self._on_joined(microbatches, data, reads, _HOST)
        except (RuntimeError, ConcatenationError):
            if self._device.type == "cpu":
                raise
        return self._on_joined(microbatches, data, reads, self._device)

    def _on_joined(
        self,
        microbatches: Sequence[MicrobatchInfo],
        data: Mapping[str, Sequence[bytes]],
        reads: set[str] | None,
        device: torch.device,
    ) -> ConcatenatedResult:
        order = sorted(range(len(microbatches)), key=lambda index: microbatches[index].place)
        parts = {name: [from_bytes(each[n], device) for n in order] for name, each in data.items()}
        microbatches = [microbatches[index] for index in order]
        samples, totals = [each.samples for each in microbatches], totals_of(microbatches)

        def joined(joiner: OutputConcatenator) -> dict[str, Any]:
            return totals | {name: joiner.join(name, each) for name, each in parts.items()}

        def is_neutral(joiner: OutputConcatenator, index: int) -> bool:
            alone = {name: each[index] for name, each in parts.items()}
            try:
                before = self.values(totals | alone)
            except Exception:  # Such as an AUC of one class, which shows nothing.
                return True
            try:
                padded = {name: joiner.padded(each, (name,)) for name, each in alone.items()}
                return not _changed(before, self.values(totals | padded))
            except Exception:
                return False

        checked = range(0, len(samples), -(-len(samples) // _PADDING_CHECKS))
        for fill in TARGET_FILLS:
            fields = joined(joiner := OutputConcatenator(samples, fill))
            with quietly():
                if not joiner.padding or all(is_neutral(joiner, index) for index in checked):
                    break
        else:
            raise ConcatenationError("their shapes differ, and padding them changes its value")
        values = self.values(fields, reads)
        if not joiner.saw_numbers:
            return ConcatenatedResult(values)
        other = self.values(joined(OutputConcatenator(samples, fill, flipped=True)))
        return ConcatenatedResult(values, _changed(values, other))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the warnings about parts of the data, such as that one has a single class.

    `catch_warnings` would make Python repeat, in every step, the warnings that it shows only once.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The function may have reset the filters.
            filters.remove(_IGNORE_ALL)


def totals_of(microbatches: Sequence[MicrobatchInfo]) -> dict[str, Any]:
    """Return the `loss` and the `weight` of the batch that these microbatches make up."""
    loss = ExactMean()
    for each in microbatches:
        if each.loss is not None:
            loss = loss.plus(each.loss, each.loss_weight)
    return loss_fields(loss, math.fsum(each.loss_weight for each in microbatches))


def loss_fields(loss: ExactMean, loss_weight: float) -> dict[str, Any]:
    mean = None if loss.value is None else torch.tensor(loss.value, dtype=torch.float64)
    return {"loss": mean, "weight": torch.tensor(loss_weight, dtype=torch.float64)}


def _changed(before: Mapping[str, float], after: Mapping[str, float]) -> frozenset[str]:
    def same(one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=1e-5) or (math.isnan(one) and math.isnan(other))

    return frozenset(
        k for k, value in before.items() if k not in after or not same(value, after[k])
    )


def _unread(name: str, value: Any) -> Iterator[tuple[str, Number]]:
    if torch.is_tensor(value) and value.numel() == 1:
        yield name, later(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _unread(f"{name}/{key}", item)
    else:
        yield from flatten(name, value)


@functools.cache
def _watching(output_type: type) -> Any:
    """Return a subclass that notes which fields are read, so that the others need not be kept."""

    def get(self: Any, name: str) -> Any:
        if name in FIELDS or name == "__dict__":
            fields = object.__getattribute__(self, "__dict__")
            if (reads := getattr(self, "_reads", None)) is not None:
                reads.update(FIELDS if name == "__dict__" else (name,))
            return fields if name == "__dict__" else fields[name]
        return object.__getattribute__(self, name)

    return type(
        output_type.__name__, (output_type,), {"__getattribute__": get, "__slots__": ["_reads"]}
    )
