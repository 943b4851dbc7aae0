"""A step's predictions as Arrow's columns, with a row for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import map_tensors


def table_of(preds: Any) -> pa.Table:
    named = _named(preds) if isinstance(preds, Mapping) else {"preds": preds}
    if "index" in named:
        raise ConfigError("The predictions have a key 'index', which the output has of its own")
    try:
        return pa.table({name: _column(value) for name, value in named.items()})
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ConfigError(
            f"The predictions cannot be written as Parquet: {error}. Return tensors, arrays or "
            "lists with a row for each sample, or a dict of those."
        ) from None


def _named(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))


def _column(value: Any) -> pa.Array:
    if isinstance(value, Mapping | tuple):
        named = _named(value)
        return pa.StructArray.from_arrays(list(map(_column, named.values())), list(named))
    if isinstance(value, list):
        return pa.array(map_tensors(value, lambda tensor: tensor.tolist(), _plain))
    if isinstance(value, torch.Tensor):
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise ValueError(f"a single {type(value).__name__} has no rows")
    # Lists of no fixed size, since another piece may be padded to another length.
    column = pa.array(value.reshape(-1))
    for axis in range(value.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(value.shape[:axis]) + 1) * value.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
