"""Digests a batch field by field, to recognize the same samples under different augmentation.

A column is one field's values over the samples of a batch, such as its labels.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.introspection.value_state import batch_digest
from raytrainer.utils.pytree import SCALARS, leaves, tensors_in

# Each entry holds a field's digest, and whether the field varies among the batch's samples.
FieldDigests = list[tuple[int, bool]]
BatchDigests = tuple[int, FieldDigests]  # The digest of a whole batch, and those of its fields.

_COMPARED_ROWS = 16


def field_digests(columns: Iterable[Any]) -> FieldDigests:
    """Return a digest of each of a batch's fields, and whether the field varies between samples.

    Each of `columns` holds one field's values for all samples, such as the labels.
    """
    return [
        (batch_digest(column), len(set(map(batch_digest, spaced_values(column)))) > 1)
        for column in columns
    ]


def have_same_samples(pairs: Sequence[tuple[FieldDigests, FieldDigests]]) -> bool:
    """Return whether batches that were read again hold the same samples as when they were saved.

    Each pair holds one batch's saved field digests and its new ones. Augmentation may change some
    fields. So the answer is yes if there is any one field, such as the label, that varies from
    sample to sample and is equal in every pair.
    """
    for field in range(min((len(fields) for pair in pairs for fields in pair), default=0)):
        if all(saved[field][0] == read[field][0] for saved, read in pairs):
            digests, varies = zip(*(saved[field] for saved, _ in pairs), strict=True)
            if any(varies) or len(set(digests)) > 1:
                return True
    return False


def columns_of(batch: Any) -> Iterator[Any]:
    """Yield each field of a collated batch: a tensor, an array, a list of scalars or one value."""
    if isinstance(batch, list | tuple) and batch and SCALARS.issuperset(map(type, batch)):
        yield batch
    elif isinstance(batch, list | tuple | dict):
        for item in batch.values() if isinstance(batch, dict) else batch:
            yield from columns_of(item)
    else:
        for leaf in leaves(batch):
            yield from tensors_in(leaf, scalars=True) or [leaf]


def columns_of_samples(samples: Sequence[Any]) -> Iterator[list[Any]]:
    """Transpose uncollated samples: yield, for each field, a list of its value in every sample."""
    return map(list, zip(*map(_sample_fields, samples), strict=False))


def spaced_values(column: Any) -> list[Any]:
    """Return the values of a few evenly spaced samples from `column`, one field of a batch.

    There are at most `_COMPARED_ROWS` values.
    """
    if isinstance(column, list | tuple | torch.Tensor | np.ndarray):
        with contextlib.suppress(TypeError, RuntimeError):  # It has no dimension to slice.
            return list(column[:: len(column) // _COMPARED_ROWS + 1])
    return [column]


def _sample_fields(sample: Any) -> list[Any]:
    """Return the top-level fields of one sample."""
    fields = list(sample.values()) if isinstance(sample, dict) else sample
    if not isinstance(fields, list | tuple):
        return list(leaves(getattr(sample, "__dict__", None) or sample))
    return list(fields)
