"""Encodes a step's predictions as an Arrow table, with one row for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import map_tensors


def encode_predictions(preds: Any) -> pa.Table:
    """Convert predictions to a table, with a column for each key of a dict, or else one column.

    Raises `ConfigError` if they do not have a row for each sample, or use the key `"index"`.
    """
    named = _named_items(preds) if isinstance(preds, Mapping) else {"preds": preds}
    if "index" in named:
        raise ConfigError(
            "The predictions have a key 'index', which is reserved for the column of sample "
            "indices. Use another key."
        )
    try:
        return pa.table({name: _encode_column(value) for name, value in named.items()})
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ConfigError(
            f"The predictions cannot be written as Parquet: {error}. Return tensors, arrays or "
            "lists with a row for each sample, or a dict of those."
        ) from None


def _named_items(value: Any) -> dict[str, Any]:
    """Return the items of a mapping, a named tuple or a tuple under string names."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))


def _encode_column(value: Any) -> pa.Array:
    """Convert a batched value to an Arrow array. Mappings and tuples become structs."""
    if isinstance(value, Mapping | tuple):
        named = _named_items(value)
        return pa.StructArray.from_arrays(list(map(_encode_column, named.values())), list(named))
    if isinstance(value, list):
        return pa.array(map_tensors(value, lambda tensor: tensor.tolist(), _numpy_to_python))
    if isinstance(value, torch.Tensor):
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise ValueError(f"a single {type(value).__name__} has no rows")
    # The lists have no fixed size, since another microbatch may be padded to another length.
    column = pa.array(value.reshape(-1))
    for axis in range(value.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(value.shape[:axis]) + 1) * value.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def _numpy_to_python(value: Any) -> Any:
    """Convert a NumPy value to Python lists or scalars, and leave any other value as it is."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
