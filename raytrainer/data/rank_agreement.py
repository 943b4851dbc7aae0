"""Checks that all ranks got the same samples when each iterates a loader's custom `__iter__`.

The ranks' batches may differ only in their augmentation, which does no harm. A field that
augmentation does not change, such as the labels, then shows that the samples are the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

from raytrainer.data.fingerprint import columns_of, spaced_values
from raytrainer.data.resume.source import BatchSource
from raytrainer.errors import ConfigError
from raytrainer.utils.hashing import fingerprint


class FieldFingerprint(NamedTuple):
    """Holds a hash of one field of a step's batches, such as the labels, to compare across ranks.

    It also says whether the field varies between samples, and whether it is one number per sample.
    """

    fingerprint: int
    varies: bool  # It has been seen to differ from one sample to another.
    scalar: bool  # It has one number for each sample, as a label has.


class BatchEvidence(NamedTuple):
    """Holds the fingerprints of one rank's batches and sampler indices, to compare across ranks."""

    fields: list[FieldFingerprint]
    # A fingerprint of the epoch's first indices, if the loader used its sampler.
    indices: int | None


class FieldFingerprinter:
    """Hashes each field of a step's batches, and remembers which fields vary between samples."""

    def __init__(self) -> None:
        self._first_values: dict[int, int] = {}
        self._varied: set[int] = set()

    def fingerprints(self, batches: Sequence[Any]) -> list[FieldFingerprint]:
        """Return one fingerprint for each field, taken over all of a step's batches."""
        by_field: dict[int, tuple[int, bool]] = {}
        for batch in batches:
            for number, column in enumerate(columns_of(batch)):
                rows = spaced_values(column)
                for digest in map(fingerprint, rows):
                    if self._first_values.setdefault(number, digest) != digest:
                        self._varied.add(number)
                scalar = bool(rows) and np.prod(getattr(rows[0], "shape", ())) == 1
                by_field[number] = fingerprint([by_field.get(number), column]), bool(scalar)
        return [
            FieldFingerprint(digest, n in self._varied, scalar)
            for n, (digest, scalar) in by_field.items()
        ]


def is_compared(batch: int) -> bool:
    """Return whether the ranks should verify that they all read the same batch number `batch`.

    Only the first eight batches, each power of two and every 512th are verified.
    """
    return batch < 8 or not batch % 512 or not batch & (batch - 1)


def is_identical(per_rank: Sequence[BatchEvidence]) -> bool:
    """Return whether every rank has the same fingerprint for each field of its batches."""
    distinct = {tuple(field.fingerprint for field in evidence.fields) for evidence in per_rank}
    return len(distinct) <= 1


def check_same_samples(per_rank: Sequence[BatchEvidence], source: BatchSource) -> None:
    """Raise `ConfigError` unless all ranks are shown to have read the same samples.

    Their batches may differ in augmentation.
    """
    if not _has_same_samples(per_rank, source):
        raise ConfigError(
            f"The workers get different batches from {source.name}'s own __iter__, and nothing "
            "shows that they hold the same samples, so some would be repeated and others missed. "
            "Give its generator a seed, or draw from torch's, NumPy's or random's global one "
            "outside any thread. If each worker is meant to read other data, use rt.Shards."
        )


def _has_same_samples(per_rank: Sequence[BatchEvidence], source: BatchSource) -> bool:
    """Return whether all ranks read the same samples, judging by their field and index hashes."""
    indices = {evidence.indices for evidence in per_rank}
    if len(indices) > 1:
        return False
    columns = list(zip(*(evidence.fields for evidence in per_rank), strict=False))
    equal_columns = [c for c in columns if len({field.fingerprint for field in c}) == 1]
    if any(field.varies for column in equal_columns for field in column):
        return True
    # No equal field tells samples apart, so trust the sampler's indices, unless the labels
    # contradict them.
    labels = [column for column in columns if column[0].scalar]
    labels_agree = bool(labels) and all(column in equal_columns for column in labels)
    return indices != {None} and (labels_agree or source.is_noisy())


def differ_throughout(sample: Any, other: Any) -> bool:
    """Return whether two samples differ in every field, except constant ones such as masks."""
    pairs = zip(columns_of(sample), columns_of(other), strict=False)
    equal_columns = [first for first, second in pairs if fingerprint(first) == fingerprint(second)]
    masks = [
        column
        for column in equal_columns
        if len(spaced_values(column)) > 1 == len(set(map(fingerprint, spaced_values(column))))
    ]
    return len(masks) == len(equal_columns) < len(list(columns_of(sample)))


class FirstIndicesRecorder(BatchSampler):
    """Stands in for a `BatchSampler` as an epoch starts, and hashes its first batch of indices."""

    __slots__ = ("first_indices",)
    first_indices: int | None

    @classmethod
    def wrapping(cls, sampler: BatchSampler) -> FirstIndicesRecorder:
        """Return a stand-in for the batch `sampler` that also hashes its first batch of indices.

        The two objects share their attributes, so an attribute that is set on one is set on both.
        """
        recorder = cls.__new__(cls)
        recorder.__dict__ = vars(sampler)  # What the loader sets on one is set on both.
        recorder.first_indices = None
        return recorder

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._record, super().__iter__())

    def _record(self, indices: list[int]) -> list[int]:
        """Return a batch's sample `indices`, after hashing them if it is the first batch drawn.

        The hash is stored in `first_indices`, for comparing the sample order across ranks.
        """
        if self.first_indices is None:
            self.first_indices = fingerprint(indices)
        return indices
