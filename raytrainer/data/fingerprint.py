"""Digests of a batch's fields, which tell the same samples with other augmentation from others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.introspection.value_state import mark
from raytrainer.utils.pytree import SCALARS, leaves, tensors_in

# Each field's digest, and whether the field differs from one sample of the batch to another.
FieldMarks = list[tuple[int, bool]]
BatchMarks = tuple[int, FieldMarks]  # The digest of a whole batch, and those of its fields.

_COMPARED_ROWS = 16


def field_marks(columns: Iterable[Any]) -> FieldMarks:
    return [(mark(each), len(set(map(mark, rows_of_column(each)))) > 1) for each in columns]


def have_same_samples(pairs: Sequence[tuple[FieldMarks, FieldMarks]]) -> bool:
    """Whether some field tells samples apart, and is equal in each pair of batches."""
    for field in range(min((len(marks) for pair in pairs for marks in pair), default=0)):
        if all(saved[field][0] == read[field][0] for saved, read in pairs):
            digests, varies = zip(*(saved[field] for saved, _ in pairs), strict=True)
            if any(varies) or len(set(digests)) > 1:
                return True
    return False


def columns_of(batch: Any) -> Iterator[Any]:
    """Yield its tensors and arrays, its lists of texts or numbers, and its single values."""
    if isinstance(batch, list | tuple) and batch and SCALARS.issuperset(map(type, batch)):
        yield batch
    elif isinstance(batch, list | tuple | dict):
        for item in batch.values() if isinstance(batch, dict) else batch:
            yield from columns_of(item)
    else:
        for leaf in leaves(batch):
            yield from tensors_in(leaf, scalars=True) or [leaf]


def columns_of_samples(samples: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield each field's values, over samples that are yet to be collated."""
    return map(list, zip(*map(_fields, samples), strict=False))


def rows_of_column(column: Any) -> list[Any]:
    """Return an even sample of its rows."""
    if isinstance(column, list | tuple | torch.Tensor | np.ndarray):
        with contextlib.suppress(TypeError, RuntimeError):  # It has no dimension to go along.
            return list(column[:: len(column) // _COMPARED_ROWS + 1])
    return [column]


def _fields(sample: Any) -> list[Any]:
    fields = list(sample.values()) if isinstance(sample, dict) else sample
    if not isinstance(fields, list | tuple):
        return list(leaves(getattr(sample, "__dict__", None) or sample))
    return list(fields)
