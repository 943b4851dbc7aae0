"""Tells whether ranks that each went through a loader's own `__iter__` got the same samples.

Batches may differ in their augmentation alone, which does no harm. A field that it leaves alone,
such as the labels, then shows that the samples are the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

from raytrainer.data.fingerprint import columns_of, rows_of_column
from raytrainer.data.resume.source import BatchSource
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import fingerprint


class FieldFingerprint(NamedTuple):
    fingerprint: int
    varies: bool  # It has been seen to differ from one sample to another.
    scalar: bool  # It has one number for each sample, as a label has.


class BatchEvidence(NamedTuple):
    """What one rank knows of a step's batches."""

    fields: list[FieldFingerprint]
    indices: int | None  # A fingerprint of the pass's first indices, if its sampler was asked.


class FieldFingerprinter:
    """Takes the fingerprints of batches' fields, and remembers which of them have varied."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}
        self._varied: set[int] = set()

    def of(self, batches: Sequence[Any]) -> list[FieldFingerprint]:
        found: dict[int, tuple[int, bool]] = {}
        for batch in batches:
            for number, column in enumerate(columns_of(batch)):
                rows = rows_of_column(column)
                for mark in map(fingerprint, rows):
                    if self._first.setdefault(number, mark) != mark:
                        self._varied.add(number)
                scalar = bool(rows) and np.prod(getattr(rows[0], "shape", ())) == 1
                found[number] = fingerprint([found.get(number), column]), bool(scalar)
        return [
            FieldFingerprint(mark, n in self._varied, scalar) for n, (mark, scalar) in found.items()
        ]


def is_compared(batch: int) -> bool:
    """Whether the ranks compare the contents of a stream's batch with this number."""
    return batch < 8 or not batch % 512 or not batch & (batch - 1)


def is_identical(everyones: Sequence[BatchEvidence]) -> bool:
    """Whether all ranks' batches are equal in every field."""
    return len({tuple(field.fingerprint for field in each.fields) for each in everyones}) <= 1


def check(everyones: Sequence[BatchEvidence], source: BatchSource) -> None:
    """Raise unless the ranks' batches are shown to differ in their augmentation at most."""
    if not _has_same_samples(everyones, source):
        raise ConfigError(
            f"The workers get different batches from {source.name}'s own __iter__, and nothing "
            "shows that they hold the same samples, so some would be repeated and others missed. "
            "Give its generator a seed, or draw from torch's, NumPy's or random's global one "
            "outside any thread. If each worker is meant to read other data, use rt.Shards."
        )


def _has_same_samples(everyones: Sequence[BatchEvidence], source: BatchSource) -> bool:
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
    pairs = zip(columns_of(sample), columns_of(other), strict=False)
    same = [one for one, two in pairs if fingerprint(one) == fingerprint(two)]
    masks = [
        each
        for each in same
        if len(rows_of_column(each)) > 1 == len(set(map(fingerprint, rows_of_column(each))))
    ]
    return len(masks) == len(same) < len(list(columns_of(sample)))


class FirstIndicesRecorder(BatchSampler):
    """Stands in for torch's batch sampler while a pass begins, and notes its first batch."""

    __slots__ = ("noted",)
    noted: int | None

    @classmethod
    def of(cls, sampler: BatchSampler) -> FirstIndicesRecorder:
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
