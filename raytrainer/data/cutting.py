"""Cuts a step's batches into pieces and deals them out. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    """Samples `start` to `stop` of one of the step's batches. Numbers follow the data's order."""

    number: int
    batch: int
    start: int
    stop: int


def even_run(count: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` even runs. Earlier runs get the remainder."""
    base, extra = divmod(count, parts)
    start = index * base + min(index, extra)
    return start, start + base + (index < extra)


@dataclass(frozen=True)
class Cut:
    rank: int = 0
    size: int = 1
    batches: int = 1  # Per step.
    micro: int | None = None
    deterministic: bool = False
    least: int = 1  # Samples in a piece, if the batch has as many. It goes before `micro`.
    unused: frozenset[int] = frozenset()  # The first batches of steps that need not be loaded.
    labelled: bool = False  # Windows are to have their `lengths` and `indices`.

    def spans(self, lengths: Sequence[int]) -> list[Span]:
        """This worker's pieces of a step whose batches have these lengths."""
        if self.deterministic:
            assert self.micro is not None
            bounds = []
            for batch, length in enumerate(lengths):
                starts = range(
                    0, max(length - self.least + 1, min(length, 1)), max(self.micro, self.least)
                )
                bounds += [(batch, *pair) for pair in pairwise([*starts, length])]
            first, last = even_run(len(bounds), self.size, self.rank)
            return [Span(number, *bounds[number]) for number in range(first, last)]
        spans, number = [], 0
        for batch, length in enumerate(lengths):
            workers = min(self.size, max(length // self.least, 1))
            start, stop = even_run(length, workers, self.rank) if self.rank < workers else (0, 0)
            # Every share is cut into as many pieces as the largest needs, which `lockstep` wants.
            largest = -(-length // workers)
            pieces = -(-largest // self.micro) if self.micro else 1
            parts = min(pieces, max((stop - start) // self.least, 1))
            for piece in range(parts):
                low, high = even_run(stop - start, parts, piece)
                if high > low:
                    own = number + self.rank * pieces + piece
                    spans.append(Span(own, batch, start + low, start + high))
            number += self.size * pieces
        return spans

    def whole(self, count: int) -> range:
        """This worker's share of `count` batches that arrive collated, and are never sliced."""
        return range(*even_run(count, self.size, self.rank))
