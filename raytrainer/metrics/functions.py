"""Calls a user's metric function, on one microbatch or on the concatenated outputs of several."""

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
from raytrainer.metrics.torchmetrics_adapter import flatten_result
from raytrainer.utils.deferred_scalar import Number, defer_scalar

DATA_FIELDS = frozenset({"preds", "targets", "extras"})
FIELDS = DATA_FIELDS | {"loss", "weight"}

_IGNORE_ALL = ("ignore", None, Warning, None, 0)  # An entry of `warnings.filters`.
_HOST = torch.device("cpu")
_PADDING_CHECKS = 32  # Microbatches on which padding must leave the function's value as it is.


class MicrobatchInfo(NamedTuple):
    """Holds a microbatch's order in the data, its size, its loss weight and its loss."""

    sort_key: tuple[int, ...]  # Sorting by this key puts microbatches in the data's order.
    samples: int
    loss_weight: float
    loss: float | None


class ConcatenatedResult(NamedTuple):
    """Holds a metric function's values on the concatenated outputs of several microbatches."""

    values: dict[str, float]
    # The names of the values that depend on a scalar from each microbatch. Concatenation cannot
    # give the right result for those.
    scalar_dependent: frozenset[str] = frozenset()


class MetricFunction:
    """Wraps a user's metric function, and records which fields of the `Output` it reads.

    `output_type` is the `Output` class, of which the function gets an instance. `register_name` is
    called with the name of each number that the function returns. It validates that name, and
    returns the name under which to record the number.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        output_type: type,
        device: torch.device,
        register_name: Callable[[str], str],
    ) -> None:
        self.name, self._function, self._device = name, function, device
        self._register_name = register_name
        self._output_type = _read_tracking_subclass(output_type)

    def call(self, fields: Mapping[str, Any], reads: set[str] | None = None) -> Any:
        """Return the metric function's result on an `Output` built from `fields`.

        The function runs without gradients. The names of the fields that it accesses are added to
        `reads`.
        """
        output = self._output_type(**fields)
        object.__setattr__(output, "_reads", set() if reads is None else reads)
        with torch.no_grad():
            return self._function(output)

    def numbers(self, result: Any) -> dict[str, Number]:
        """Flatten a metric function's result into named numbers, without a GPU sync for scalars."""
        named = () if result is None else _flatten_deferred(self.name, result)
        return {self._register_name(key): number for key, number in named}

    def values(self, fields: Mapping[str, Any], reads: set[str] | None = None) -> dict[str, float]:
        """Call the metric function on an `Output` of `fields`, and return its result as floats.

        The floats are keyed by name, and reading them waits for the GPU. The names of the fields
        that the function accesses are added to `reads`.
        """
        return {
            key: float(number) for key, number in self.numbers(self.call(fields, reads)).items()
        }

    def compute_concatenated(
        self,
        microbatches: Sequence[MicrobatchInfo],
        data: Mapping[str, Sequence[bytes]],
        reads: set[str] | None = None,
    ) -> ConcatenatedResult:
        """Run the metric function on the concatenated outputs of several microbatches.

        `data` has each `Output` field's serialized value in every microbatch. The names of the
        fields that the function accesses are added to `reads`. The function runs on the CPU first,
        and on the training device if that fails. Errors that it raises propagate.
        """
        try:
            return self._compute_on_stored_outputs(microbatches, data, reads, _HOST)
        except (RuntimeError, ConcatenationError):
            if self._device.type == "cpu":
                raise
        return self._compute_on_stored_outputs(microbatches, data, reads, self._device)

    def _compute_on_stored_outputs(
        self,
        microbatches: Sequence[MicrobatchInfo],
        data: Mapping[str, Sequence[bytes]],
        reads: set[str] | None,
        device: torch.device,
    ) -> ConcatenatedResult:
        """Concatenate the microbatches' outputs on `device`, and run the metric function on them.

        Raises `ConcatenationError` if the outputs need padding, and every padding value that is
        tried changes the metric's result.
        """
        order = sorted(range(len(microbatches)), key=lambda index: microbatches[index].sort_key)
        parts = {
            name: [from_bytes(chunks[n], device) for n in order] for name, chunks in data.items()
        }
        microbatches = [microbatches[index] for index in order]
        samples, totals = [info.samples for info in microbatches], _batch_loss_fields(microbatches)

        def concatenate_fields(concatenator: OutputConcatenator) -> dict[str, Any]:
            return totals | {
                name: concatenator.concatenate(name, chunks) for name, chunks in parts.items()
            }

        def padding_is_neutral(concatenator: OutputConcatenator, index: int) -> bool:
            alone = {name: chunks[index] for name, chunks in parts.items()}
            try:
                before = self.values(totals | alone)
            except Exception:
                # A failure without padding, as of an AUC on one class, shows nothing.
                return True
            try:
                padded = {
                    name: concatenator.pad_slightly(chunks, (name,))
                    for name, chunks in alone.items()
                }
                return not _changed_names(before, self.values(totals | padded))
            except Exception:
                return False

        checked = range(0, len(samples), -(-len(samples) // _PADDING_CHECKS))
        for fill in TARGET_FILLS:
            fields = concatenate_fields(concatenator := OutputConcatenator(samples, fill))
            with suppress_warnings():
                if not concatenator.padding or all(
                    padding_is_neutral(concatenator, index) for index in checked
                ):
                    break
        else:
            raise ConcatenationError("their shapes differ, and padding them changes its value")
        values = self.values(fields, reads)
        if not concatenator.saw_scalars:
            return ConcatenatedResult(values)
        flipped_values = self.values(
            concatenate_fields(OutputConcatenator(samples, fill, flipped=True))
        )
        return ConcatenatedResult(values, _changed_names(values, flipped_values))


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress Python warnings while a metric function runs on only a part of the data.

    A small part causes needless warnings, such as about having a single class.
    `warnings.catch_warnings` is not used, because it would make Python repeat, in every step, the
    warnings that it normally shows once.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The function may have reset the filters.
            filters.remove(_IGNORE_ALL)


def _batch_loss_fields(microbatches: Sequence[MicrobatchInfo]) -> dict[str, Any]:
    """Return the microbatches' weighted mean loss and total loss weight, as `Output` fields."""
    loss = ExactMean()
    for info in microbatches:
        if info.loss is not None:
            loss = loss.plus(info.loss, info.loss_weight)
    return loss_fields(loss, math.fsum(info.loss_weight for info in microbatches))


def loss_fields(loss: ExactMean, loss_weight: float) -> dict[str, Any]:
    """Return the `loss` and `weight` fields for the `Output` that is passed to a metric function.

    Both are float64 tensors, except that the `loss` field is None if the mean `loss` is empty, with
    a total weight of 0.
    """
    mean = None if loss.value is None else torch.tensor(loss.value, dtype=torch.float64)
    return {"loss": mean, "weight": torch.tensor(loss_weight, dtype=torch.float64)}


def _changed_names(before: Mapping[str, float], after: Mapping[str, float]) -> frozenset[str]:
    """Return the names of the values in `before` that `after` lacks or has changed."""

    def is_same(one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=1e-5) or (math.isnan(one) and math.isnan(other))

    return frozenset(
        name
        for name, value in before.items()
        if name not in after or not is_same(value, after[name])
    )


def _flatten_deferred(name: str, value: Any) -> Iterator[tuple[str, Number]]:
    """Yield the (name, number) pairs in a metric's result, without a GPU sync for scalars."""
    if torch.is_tensor(value) and value.numel() == 1:
        yield name, defer_scalar(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_deferred(f"{name}/{key}", item)
    else:
        yield from flatten_result(name, value)


@functools.cache
def _read_tracking_subclass(output_type: type) -> Any:
    """Return a subclass of the `Output` class that records which of its fields are read.

    Fields that no metric function reads need not be stored.
    """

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
