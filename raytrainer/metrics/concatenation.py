"""Joins the outputs of microbatches into that of one batch, and slices one by its samples."""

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
    items_of,
)

Path = tuple[Any, ...]  # A field, and the keys that lead to an item in it.

IGNORED_LABEL = -100
# What to pad integer targets with. `None` is the value that their rows most often end with.
TARGET_FILLS = (None, 0, IGNORED_LABEL)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class OutputConcatenator:
    """Joins the fields of some microbatches, whose sizes are `samples`.

    Single numbers, one from each microbatch, cannot be joined. The result has the smallest of the
    first such item, the largest of the next, and so on, or with `flipped` the reverse. So a caller
    can see whether a function depends on them, also through their ratio.
    """

    def __init__(
        self, samples: Sequence[int], target_fill: int | None = None, *, flipped: bool = False
    ) -> None:
        self._samples, self._target_fill, self._takes_largest = samples, target_fill, flipped
        self.padding: dict[Path, tuple[list[int], int]] = {}  # The uneven axes, and the fill.
        self.saw_numbers = False  # Single numbers that differ between the microbatches.

    def join(self, field: str, values: Sequence[Any]) -> Any:
        return self._join(dict(enumerate(values)), (field,))

    def padded(self, value: Any, path: Path) -> Any:
        """Return one microbatch's value with a little of the padding that `join` has used."""
        if path in self.padding and value is not None and value.ndim:
            (axes, fill), tensor = self.padding[path], torch.as_tensor(value)
            shape = [size + (axis in axes) for axis, size in enumerate(tensor.shape)]
            longer = _pad(tensor, shape, fill)
            return longer if torch.is_tensor(value) else longer.numpy()
        if isinstance(value, dict):
            return type(value)({k: self.padded(item, (*path, k)) for k, item in value.items()})
        if isinstance(value, list | tuple):
            return _like(value, [self.padded(item, (*path, n)) for n, item in enumerate(value)])
        return value

    def _join(self, given: dict[int, Any], path: Path) -> Any:
        if not (parts := {index: part for index, part in given.items() if part is not None}):
            return None
        first, *_ = values = list(parts.values())
        if isinstance(first, UnserializableValue):
            return first
        if all(isinstance(part, str) or _is_number(part) for part in values):
            if torch.is_tensor(first) and set(self._samples) == {1} and path[0] != "extras":
                return torch.stack(values)  # They were squeezed.
            return self._one_number(values)
        if any(type(part) is not type(first) for part in values):
            raise ConcatenationError(f"the type of {path[0]} differs between microbatches")
        if torch.is_tensor(first):
            return self._join_tensors(parts, path)
        if isinstance(first, np.ndarray):
            if first.dtype.kind not in "biufc":
                return np.concatenate(values)
            tensors = {index: torch.from_numpy(part) for index, part in parts.items()}
            return self._join_tensors(tensors, path).numpy()
        if isinstance(first, dict):
            keys = dict.fromkeys(key for part in values for key in part)
            return type(first)(
                {k: self._join({i: p.get(k) for i, p in parts.items()}, (*path, k)) for k in keys}
            )
        if len({len(part) for part in values}) == 1 and any(
            not isinstance(part, set) and is_structure(part, self._samples[index])
            for index, part in parts.items()
        ):
            items = [{i: part[n] for i, part in parts.items()} for n in range(len(first))]
            return _like(first, [self._join(each, (*path, n)) for n, each in enumerate(items)])
        return type(first)(item for part in values for item in part)

    def _one_number(self, values: list[Any]) -> Any:
        ranked = sorted(values, key=_item, reverse=self._takes_largest)
        if _item(ranked[0]) != _item(ranked[-1]):
            self.saw_numbers, self._takes_largest = True, not self._takes_largest
        return ranked[0]

    def _join_tensors(self, parts: dict[int, torch.Tensor], path: Path) -> torch.Tensor:
        samples = tuple(self._samples[index] for index in parts)
        first, *_ = tensors = _unsqueezed(list(parts.values()), samples)
        sizes, axis = list(zip(*(each.shape for each in tensors), strict=True)), 0
        if sizes[0] != samples:
            if len(set(samples)) > 1 and samples in sizes:  # Such as (length, batch).
                axis = sizes.index(samples)
            elif (
                path[0] == "extras"
                and any(len(first) % max(count, 1) for count in samples)
                and all(torch.equal(each, first) for each in tensors)
            ):
                return first  # A constant, such as the classes' weights.
        if uneven := [n for n, each in enumerate(sizes) if n != axis and len(set(each)) > 1]:
            fill, shape = self._fill(tensors, path), [max(each) for each in sizes]
            self.padding[path] = uneven, fill
            for index, each in enumerate(tensors):
                shape[axis] = each.shape[axis]
                tensors[index] = _pad(each, shape, fill)
        return torch.cat(tensors, axis)

    def _fill(self, parts: list[torch.Tensor], path: Path) -> int:
        parts = [part for part in parts if part.numel()]
        if not parts or parts[0].dtype not in _INTEGERS:
            return 0
        if (smallest := min(int(part.min()) for part in parts)) < 0:
            return smallest
        if path[0] != "targets":
            return 0
        if self._target_fill is not None:
            return self._target_fill
        ends = (part[..., -1].flatten().tolist() for part in parts)
        return int(statistics.mode(value for each in ends for value in each))


def is_structure(items: Sequence[Any], samples: int) -> bool:
    """Whether a list or a tuple holds different things, rather than an item for each sample."""
    if hasattr(items, "_fields"):
        return True
    if all(isinstance(item, str) or _is_number(item) for item in items):
        return isinstance(items, tuple) and len(items) != samples
    if all(isinstance(item, torch.Tensor | np.ndarray) and item.ndim for item in items):
        return all(len(item) == samples for item in items) or len(items) != samples
    return isinstance(items, tuple) or len(items) != samples


def rows_of(value: Any, samples: int, rows: slice) -> Any:
    """Return a view of some samples. It raises `ConcatenationError` for what has no row for each."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.shape[:1] == (samples,):
            return value[rows]
    elif isinstance(value, list | tuple):
        if is_structure(value, samples):
            return _like(value, [rows_of(item, samples, rows) for item in value])
        if len(value) == samples:
            return value[rows]
    elif (items := items_of(value)) is not None:
        return AttributeDict({key: rows_of(item, samples, rows) for key, item in items.items()})
    raise ConcatenationError(f"a {type(value).__name__} has no row for each sample")


def _pad(tensor: torch.Tensor, shape: Sequence[int], fill: int) -> torch.Tensor:
    padded = tensor.new_full(shape, fill)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _unsqueezed(tensors: list[torch.Tensor], samples: Sequence[int]) -> list[torch.Tensor]:
    """Put back the batch axis that `squeeze` takes from a microbatch of one sample."""
    ndim = max(each.ndim for each in tensors)
    pairs = zip(tensors, samples, strict=True)
    found = [each[None] if each.ndim < ndim and count == 1 else each for each, count in pairs]
    if any(each.ndim != ndim for each in found):
        raise ConcatenationError("a tensor's number of dimensions differs between microbatches")
    return found


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return not value.ndim
    return isinstance(value, int | float)


def _item(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number
