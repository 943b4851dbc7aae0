"""Concatenates microbatches' outputs as if from one batch, and slices an output by samples."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.metrics.serialization import (
    AttributeDict,
    ConcatenationError,
    UnserializableValue,
    named_items,
)

Path = tuple[Any, ...]  # A field, and the keys that lead to an item in it.

IGNORED_LABEL = -100
# The values to try for padding integer targets. `None` stands for the value that their rows most
# often end with.
TARGET_FILLS = (None, 0, IGNORED_LABEL)
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class OutputConcatenator:
    """Concatenates the `Output` fields of several microbatches, padding tensors as needed.

    `samples` has each microbatch's size. An item that is one scalar per microbatch cannot be
    concatenated, so a single microbatch's value is picked: the smallest for the first such item,
    the largest for the next, and so on. `flipped` reverses those picks. If a metric's result
    changes with `flipped`, the metric depends on such scalars, if only through their ratio.
    """

    def __init__(
        self, samples: Sequence[int], target_fill: int | None = None, *, flipped: bool = False
    ) -> None:
        self._samples, self._target_fill, self._takes_largest = samples, target_fill, flipped
        self.padding: dict[Path, tuple[list[int], int]] = {}  # The uneven axes, and the fill.
        self.saw_scalars = False  # Whether some scalar differed between the microbatches.

    def concatenate(self, field: str, values: Sequence[Any]) -> Any:
        """Concatenate one `Output` field, such as `preds`, given its value in each microbatch.

        Raises `ConcatenationError` if the values' types or numbers of dimensions differ.
        """
        return self._concatenate(dict(enumerate(values)), (field,))

    def pad_slightly(self, value: Any, path: Path) -> Any:
        """Pad one microbatch's output by one element, on each axis that `concatenate` padded.

        The caller uses the result to check that padding does not change a metric's value.
        """
        if path in self.padding and value is not None and value.ndim:
            (axes, fill), tensor = self.padding[path], torch.as_tensor(value)
            shape = [size + (axis in axes) for axis, size in enumerate(tensor.shape)]
            longer = _pad(tensor, shape, fill)
            return longer if torch.is_tensor(value) else longer.numpy()
        if isinstance(value, dict):
            return type(value)(
                {key: self.pad_slightly(item, (*path, key)) for key, item in value.items()}
            )
        if isinstance(value, list | tuple):
            return _rebuild_sequence(
                value, [self.pad_slightly(item, (*path, index)) for index, item in enumerate(value)]
            )
        return value

    def _concatenate(self, by_microbatch: dict[int, Any], path: Path) -> Any:
        """Recursively concatenate one item of a nested output across microbatches.

        `by_microbatch` maps each microbatch's index to its value of the item. `path` locates the
        item: the `Output` field's name, followed by dict keys and list indices.
        """
        parts = {index: part for index, part in by_microbatch.items() if part is not None}
        if not parts:
            return None
        first, *_ = values = list(parts.values())
        if isinstance(first, UnserializableValue):
            return first
        if all(isinstance(part, str) or _is_scalar(part) for part in values):
            if torch.is_tensor(first) and set(self._samples) == {1} and path[0] != "extras":
                return torch.stack(values)  # The step squeezed the batch axis away.
            return self._pick_scalar(values)
        if any(type(part) is not type(first) for part in values):
            raise ConcatenationError(f"the type of {path[0]} differs between microbatches")
        if torch.is_tensor(first):
            return self._concatenate_tensors(parts, path)
        if isinstance(first, np.ndarray):
            if first.dtype.kind not in "biufc":
                return np.concatenate(values)
            tensors = {index: torch.from_numpy(part) for index, part in parts.items()}
            return self._concatenate_tensors(tensors, path).numpy()
        if isinstance(first, dict):
            keys = dict.fromkeys(key for part in values for key in part)
            return type(first)(
                {
                    k: self._concatenate({i: p.get(k) for i, p in parts.items()}, (*path, k))
                    for k in keys
                }
            )
        if len({len(part) for part in values}) == 1 and any(
            not isinstance(part, set) and is_structure(part, self._samples[index])
            for index, part in parts.items()
        ):
            items = [{i: part[n] for i, part in parts.items()} for n in range(len(first))]
            return _rebuild_sequence(
                first, [self._concatenate(column, (*path, n)) for n, column in enumerate(items)]
            )
        return type(first)(item for part in values for item in part)

    def _pick_scalar(self, values: list[Any]) -> Any:
        """Return the smallest or the largest of `values`, which has one scalar per microbatch.

        Scalars cannot be concatenated, so that one value is used for the whole batch. Each call
        whose `values` are not all equal makes the next call pick the opposite extreme.
        """
        ranked = sorted(values, key=_to_python, reverse=self._takes_largest)
        if _to_python(ranked[0]) != _to_python(ranked[-1]):
            self.saw_scalars, self._takes_largest = True, not self._takes_largest
        return ranked[0]

    def _concatenate_tensors(self, parts: dict[int, torch.Tensor], path: Path) -> torch.Tensor:
        """Concatenate tensors along their batch axis, and pad any other axis that is uneven."""
        samples = tuple(self._samples[index] for index in parts)
        first, *_ = tensors = _restore_batch_axis(list(parts.values()), samples)
        sizes, axis = list(zip(*(tensor.shape for tensor in tensors), strict=True)), 0
        if sizes[0] != samples:
            # The batch axis is not the first, as in (length, batch).
            if len(set(samples)) > 1 and samples in sizes:
                axis = sizes.index(samples)
            elif (
                path[0] == "extras"
                and any(len(first) % max(count, 1) for count in samples)
                and all(torch.equal(tensor, first) for tensor in tensors)
            ):
                return first  # This is a constant, such as the class weights.
        if uneven := [n for n, lengths in enumerate(sizes) if n != axis and len(set(lengths)) > 1]:
            fill, shape = self._choose_fill(tensors, path), [max(lengths) for lengths in sizes]
            self.padding[path] = uneven, fill
            for index, tensor in enumerate(tensors):
                shape[axis] = tensor.shape[axis]
                tensors[index] = _pad(tensor, shape, fill)
        return torch.cat(tensors, axis)

    def _choose_fill(self, parts: list[torch.Tensor], path: Path) -> int:
        """Choose the value with which to pad microbatches' tensors to a common shape.

        If integer tensors hold a negative value, such as -100, the smallest is taken to be their
        padding value. Other integer targets get the constructor's `target_fill` if one was given,
        or else the value that their sequences most often end with. Everything else gets 0.
        """
        parts = [part for part in parts if part.numel()]
        if not parts or parts[0].dtype not in _INTEGER_DTYPES:
            return 0
        if (smallest := min(int(part.min()) for part in parts)) < 0:
            return smallest
        if path[0] != "targets":
            return 0
        if self._target_fill is not None:
            return self._target_fill
        ends = (part[..., -1].flatten().tolist() for part in parts)
        return int(statistics.mode(value for row_ends in ends for value in row_ends))


def is_structure(items: Sequence[Any], samples: int) -> bool:
    """Return whether a list or tuple in a batch's output groups fields, as `(logits, boxes)` does.

    The alternative is that it has one item for each of the batch's `samples`.
    """
    if hasattr(items, "_fields"):
        return True
    if all(isinstance(item, str) or _is_scalar(item) for item in items):
        return isinstance(items, tuple) and len(items) != samples
    if all(isinstance(item, torch.Tensor | np.ndarray) and item.ndim for item in items):
        return all(len(item) == samples for item in items) or len(items) != samples
    return isinstance(items, tuple) or len(items) != samples


def slice_rows(value: Any, samples: int, rows: slice) -> Any:
    """Slice each tensor, array and list in a nested output down to the samples `rows`.

    Tensors are not copied. Raises `ConcatenationError` for an item whose length is not `samples`,
    the size of the batch.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.shape[:1] == (samples,):
            return value[rows]
    elif isinstance(value, list | tuple):
        if is_structure(value, samples):
            return _rebuild_sequence(value, [slice_rows(item, samples, rows) for item in value])
        if len(value) == samples:
            return value[rows]
    elif (items := named_items(value)) is not None:
        return AttributeDict({key: slice_rows(item, samples, rows) for key, item in items.items()})
    raise ConcatenationError(f"a {type(value).__name__} has no row for each sample")


def _pad(tensor: torch.Tensor, shape: Sequence[int], fill: int) -> torch.Tensor:
    """Return a copy of a tensor that is extended to `shape` with the value `fill`."""
    padded = tensor.new_full(shape, fill)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _restore_batch_axis(tensors: list[torch.Tensor], samples: Sequence[int]) -> list[torch.Tensor]:
    """Restore the batch axis that `squeeze` removes from a microbatch of one sample."""
    ndim = max(tensor.ndim for tensor in tensors)
    pairs = zip(tensors, samples, strict=True)
    restored = [
        tensor[None] if tensor.ndim < ndim and count == 1 else tensor for tensor, count in pairs
    ]
    if any(tensor.ndim != ndim for tensor in restored):
        raise ConcatenationError("a tensor's number of dimensions differs between microbatches")
    return restored


def _rebuild_sequence(sequence: Any, items: list[Any]) -> Any:
    """Return `items` as a list, tuple or named tuple of the same type as `sequence`."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _is_scalar(value: Any) -> bool:
    """Return whether a value is a Python number, or a tensor or array without dimensions."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return not value.ndim
    return isinstance(value, int | float)


def _to_python(number: Any) -> Any:
    """Return a scalar tensor or array as a Python value, and anything else unchanged."""
    return number.item() if hasattr(number, "item") else number
