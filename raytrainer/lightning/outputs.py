"""Joins what a step has output for each microbatch into what it would output for the whole batch.

The loss probe finds out whether a scalar is a mean, a sum or an extreme over the samples. It does
the same for each length, which shows whether a tensor or a list has rows that are concatenated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.lightning.unavailable import Unavailable, from_storable, is_marked_unavailable
from raytrainer.state.collection import Collected

_MAX_FIELDS = 16  # The items of a longer list are taken for rows, and not examined one by one.
_SCALARS = (int, float, np.integer, np.floating)


def list_numbers(value: Any, path: str, numbers: dict[str, Any]) -> None:
    """Add to `numbers` the scalars and the lengths in a storable value, named from `path` on."""
    if isinstance(value, torch.Tensor | np.ndarray):
        numbers[path] = len(value) if value.ndim else value
    elif isinstance(value, _SCALARS):
        numbers[path] = float(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            list_numbers(item, f"{path}[{key!r}]", numbers)
    elif isinstance(value, list | tuple):
        numbers[path] = len(value)
        for index, item in enumerate(value if len(value) <= _MAX_FIELDS else ()):
            list_numbers(item, f"{path}[{index}]", numbers)


def join(values: Sequence[Any], path: str, batch: Collected) -> Any:
    """Return the whole batch's value from its microbatches' storable `values`.

    Any part of it that does not follow from them is `Unavailable`. `path` is as for `list_numbers`.
    """
    first = values[0]
    if len(batch.parts) == 1 or is_marked_unavailable(first):
        return from_storable(first)
    if len(values) < len(batch.parts) or any(type(value) is not type(first) for value in values):
        return _unavailable(path)
    if isinstance(first, dict):
        if any(value.keys() != first.keys() for value in values):
            return _unavailable(path)
        return {k: join([value[k] for value in values], f"{path}[{k!r}]", batch) for k in first}
    if first is None or isinstance(first, str | bytes | bool | set):
        return first if all(value == first for value in values) else _unavailable(path)
    if isinstance(first, _SCALARS) or getattr(first, "ndim", 1) == 0:
        return _join_scalars(values, path, batch)
    if has_rows(values, path, batch):
        return _concatenate(values, path)
    if isinstance(first, list | tuple) and all(len(value) == len(first) for value in values):
        columns = enumerate(zip(*values, strict=True))
        return type(first)(join(column, f"{path}[{index}]", batch) for index, column in columns)
    return _unavailable(path)


def has_rows(values: Sequence[Any], path: str, batch: Collected) -> bool:
    """Return whether the whole batch's value is as long as the microbatches' values together."""
    if batch.is_exact.get(path):
        return batch.numbers[path] == sum(map(len, values))
    return False


def _join_scalars(values: Sequence[Any], path: str, batch: Collected) -> Any:
    """Return the whole batch's scalar, of the type that the microbatches' scalars have."""
    if not batch.is_exact.get(path):
        return _unavailable(path)
    first, number = values[0], batch.numbers[path]
    if torch.is_tensor(first):
        return first.new_tensor(number if first.is_floating_point() else round(number))
    if np.asarray(first).dtype.kind != "f":
        number = round(number)
    return np.array(number, first.dtype) if isinstance(first, np.ndarray) else type(first)(number)


def _concatenate(values: Sequence[Any], path: str) -> Any:
    """Concatenate the microbatches' tensors, arrays, lists or tuples."""
    if isinstance(first := values[0], list | tuple):
        return type(first)(from_storable(item) for value in values for item in value)
    if any(value.shape[1:] != first.shape[1:] for value in values):
        return _unavailable(path)
    return torch.cat(list(values)) if torch.is_tensor(first) else np.concatenate(values)


def _unavailable(path: str) -> Unavailable:
    """Return the stand-in for a value that cannot be joined."""
    return Unavailable(
        f"{path} comes from a batch that was split over the workers, and its value for the whole "
        "batch does not follow from the parts. Keep a row for each sample or a plain mean or sum, "
        "or use a torchmetrics object."
    )
