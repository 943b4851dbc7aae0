"""Lets `predict(output=...)` resume a folder of predictions that an earlier release wrote.

Such a folder has 32-bit fingerprints, and numbers its predictions 0, 1, 2 and so on instead of
giving each its sample's index.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.utils.hashing import CHECKSUM_MASK, checksum, fingerprint


def combine_fingerprints(fingerprints: list[int]) -> int:
    """Combine several samples' hashes from `fingerprint` into one 63-bit hash for all of them.

    Its low 32 bits depend only on the inputs' low 32 bits, their checksums, so that it can still be
    compared with a value from a release that stored only checksums.
    """
    return fingerprint(fingerprints) & ~CHECKSUM_MASK | checksum(
        [f & CHECKSUM_MASK for f in fingerprints]
    )


def is_same_fingerprint(stored: Any, actual: Any) -> bool:
    """Return whether the `actual` hash of some samples matches the one that a run has stored.

    Earlier releases stored only the hash's low 32 bits, its `checksum`, so these match too.
    """
    return bool(stored == actual or (type(actual) is int and stored == actual & CHECKSUM_MASK))


class RowNumberCheck:
    """Checks that an older folder's running prediction numbers equal the samples' own indices.

    They do only if the indices of the samples, in the order of loading, count from 0 without gaps.
    """

    def __init__(self) -> None:
        # Each microbatch's place, first index and sample count, and whether it is consecutive.
        self._microbatches: list[tuple[tuple[int, int], int | None, int, bool]] = []

    def add(self, batch_number: int, microbatch: Microbatch) -> None:
        """Record the sample indices of a microbatch whose predictions the folder already holds."""
        origin = microbatch.origin
        keys, positions = list(origin.keys or ()), list(range(origin.loaded))
        first = keys[0] if keys and isinstance(keys[0], int) else None
        expected = [] if first is None else [first + position for position in positions]
        in_order = keys == expected and list(origin.order) == positions
        self._microbatches.append(
            ((batch_number, microbatch.number), first, origin.loaded, in_order)
        )

    def all_gather_result(self, group: ProcessGroup) -> bool:
        """Return whether the samples that all ranks recorded have the indices 0, 1, 2 and so on."""
        recorded = chain.from_iterable(group.all_gather_object(self._microbatches))
        count = 0
        for _, first, samples, in_order in sorted(recorded, key=lambda entry: entry[0]):
            if not in_order or first not in (None, count):
                return False
            count += samples
        return True
