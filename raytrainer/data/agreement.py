"""Tells whether ranks that each went through a loader's own `__iter__` got the same samples.

Batches may differ in their augmentation alone, which does no harm. A field that it leaves alone,
such as the labels, then shows that the samples are the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler

from raytrainer.data.nested import SCALARS, fingerprint, leaves, tensors_in
from raytrainer.data.source import Source
from raytrainer.errors import ConfigError

_COMPARED_ROWS = 16


class Field(NamedTuple):
    fingerprint: int
    varies: bool  # It has been seen to differ from one sample to another.
    scalar: bool  # It has one number for each sample, as a label has.


class Evidence(NamedTuple):
    """What one rank knows of a step's batches."""

    fields: list[Field]
    indices: int | None  # A fingerprint of the pass's first indices, if its sampler was asked.


class Fields:
    """Takes the fingerprints of batches' fields, and remembers which of them have varied."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}
        self._varied: set[int] = set()

    def of(self, batches: Sequence[Any]) -> list[Field]:
        found: dict[int, tuple[int, bool]] = {}
        for batch in batches:
            for number, column in enumerate(_columns(batch)):
                rows = _rows(column)
                for mark in map(fingerprint, rows):
                    if self._first.setdefault(number, mark) != mark:
                        self._varied.add(number)
                scalar = bool(rows) and np.prod(getattr(rows[0], "shape", ())) == 1
                found[number] = fingerprint([found.get(number), column]), bool(scalar)
        return [Field(mark, n in self._varied, scalar) for n, (mark, scalar) in found.items()]


def is_identical(everyones: Sequence[Evidence]) -> bool:
    """Whether all ranks' batches are equal in every field."""
    return len({tuple(field.fingerprint for field in each.fields) for each in everyones}) <= 1


def check(everyones: Sequence[Evidence], source: Source) -> None:
    """Raise unless the ranks' batches are shown to differ in their augmentation at most."""
    if not _has_same_samples(everyones, source):
        raise ConfigError(
            f"The workers get different batches from {source.name}'s own __iter__, and nothing "
            "shows that they hold the same samples, so some would be repeated and others missed. "
            "Give its generator a seed, or draw from torch's, NumPy's or random's global one "
            "outside any thread. If each worker is meant to read other data, use rt.Shards."
        )


def _has_same_samples(everyones: Sequence[Evidence], source: Source) -> bool:
    indices = {each.indices for each in everyones}
    if len(indices) > 1:
        return False
    columns = list(zip(*(each.fields for each in everyones), strict=False))
    same = [c for c in columns if len({field.fingerprint for field in c}) == 1]
    if any(field.varies for column in same for field in column):
        return True
    # No field tells these samples apart. That leaves the sampler, if nothing speaks against it.
    labels = [column for column in columns if column[0].scalar]
    unrefuted = bool(labels) and all(column in same for column in labels)
    return indices != {None} and (unrefuted or source.is_noisy())


def differ_throughout(sample: Any, other: Any) -> bool:
    """Whether two samples differ in every field but those that repeat one value, as masks do."""
    pairs = zip(_columns(sample), _columns(other), strict=False)
    same = [one for one, two in pairs if fingerprint(one) == fingerprint(two)]
    masks = [
        each for each in same if len(_rows(each)) > 1 == len(set(map(fingerprint, _rows(each))))
    ]
    return len(masks) == len(same) < len(list(_columns(sample)))


class FirstIndices(BatchSampler):
    """Stands in for torch's batch sampler while a pass begins, and notes its first batch."""

    __slots__ = ("noted",)
    noted: int | None

    @classmethod
    def of(cls, sampler: BatchSampler) -> FirstIndices:
        twin = cls.__new__(cls)
        twin.__dict__ = vars(sampler)  # What the loader sets on one is set on both.
        twin.noted = None
        return twin

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._note, super().__iter__())

    def _note(self, indices: list[int]) -> list[int]:
        if self.noted is None:
            self.noted = fingerprint(indices)
        return indices


def _columns(batch: Any) -> Iterator[Any]:
    """Yield its tensors and arrays, its lists of texts or numbers, and its single values."""
    if isinstance(batch, list | tuple) and batch and SCALARS.issuperset(map(type, batch)):
        yield batch
    elif isinstance(batch, list | tuple | dict):
        for item in batch.values() if isinstance(batch, dict) else batch:
            yield from _columns(item)
    else:
        for leaf in leaves(batch):
            plain = type(leaf) in SCALARS or isinstance(leaf, np.generic)
            yield from [leaf] if plain else tensors_in(leaf, scalars=True)


def _rows(column: Any) -> list[Any]:
    """Return an even sample of its rows."""
    if isinstance(column, list | tuple | torch.Tensor | np.ndarray):
        with contextlib.suppress(TypeError, RuntimeError):  # It has no dimension to go along.
            return list(column[:: len(column) // _COMPARED_ROWS + 1])
    return [column]
