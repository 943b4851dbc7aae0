"""The samples in a batch that is collated already."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from raytrainer.data.nested import SCALARS, tensors_in


def rows_in(batch: Any) -> int | None:
    """The length of a collated batch's tensors, if it has any and they all agree."""
    lengths = {tensor.shape[0] for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def count_samples(batch: Any) -> tuple[int, bool]:
    """How many samples a collated batch seems to hold, and whether that is beyond doubt."""
    if not isinstance(batch, dict) and isinstance(
        graphs := getattr(batch, "num_graphs", None), int
    ):
        return graphs, True
    if tensors := tensors_in(batch, 0):
        return tensors[0].shape[0], rows_in(batch) is not None
    if isinstance(batch, Mapping) and batch:
        return count_samples(next(iter(batch.values())))
    if isinstance(batch, tuple) and batch and isinstance(batch[0], list):
        return len(batch[0]), True
    if isinstance(batch, list):
        return len(batch), True
    rows = None if hasattr(batch, "edge_index") else rows_in(batch)
    return rows or 1, rows is not None or type(batch) in SCALARS or torch.is_tensor(batch)


def sliced(batch: Any, start: int, stop: int, rows: int) -> Any:
    """Samples `start` to `stop` of a batch that `is_stacked`."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[start:stop]
    if isinstance(batch, list | tuple):
        if _are_texts(batch, rows):
            return batch[start:stop]
        items = [sliced(item, start, stop, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return {key: sliced(item, start, stop, rows) for key, item in batch.items()}


def is_stacked(batch: Any, rows: int) -> bool:
    """Whether it has the form that `default_collate` gives `rows` samples, and nothing else."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.shape[:1] != (rows,) or getattr(batch, "layout", torch.strided) != torch.strided:
            return False
        strides = batch.stride() if torch.is_tensor(batch) else batch.strides
        # Else it has been transposed, and its first dimension only happens to be as long.
        return all(s <= strides[0] or n == 1 for s, n in zip(strides, batch.shape, strict=True))
    if isinstance(batch, list | tuple):
        return _are_texts(batch, rows) or all(is_stacked(item, rows) for item in batch)
    return type(batch) is dict and all(is_stacked(item, rows) for item in batch.values())


def _are_texts(batch: list[Any] | tuple[Any, ...], rows: int) -> bool:
    return len(batch) == rows and all(isinstance(item, str | bytes) for item in batch)
