"""Cuts a step's batches into pieces and deals them out. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple


class MicrobatchSpan(NamedTuple):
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
class BatchSplitter:
    rank: int = 0
    size: int = 1
    batches: int = 1  # Per step.
    micro: int | None = None
    deterministic: bool = False
    least: int = 1  # Samples in a piece, if the batch has as many. It goes before `micro`.
    unused: frozenset[int] = frozenset()  # The first batches of steps that need not be loaded.
    labelled: bool = False  # Windows are to have their `indices`, also if they are never cut.
    traced: bool = False  # A microbatch's `origin` is to say which samples its `collate_fn` kept.
    unsplit: bool = False  # Every rank loads each batch whole.
    in_turn: bool = False  # Each step's batches go to one rank, and the ranks take turns.

    def at(self, batch: int) -> BatchSplitter:
        """Return the cut for the step that begins with this batch of the epoch."""
        if not self.in_turn:
            return self
        # A rank beyond the size gets nothing.
        rank = int(batch // self.batches % self.size != self.rank)
        return replace(self, rank=rank, size=1, in_turn=False)

    def spans(self, lengths: Sequence[int]) -> list[MicrobatchSpan]:
        """This worker's pieces of a step whose batches have these lengths."""
        if self.rank >= self.size:
            return []
        if self.unsplit:
            return [MicrobatchSpan(batch, batch, 0, length) for batch, length in enumerate(lengths)]
        if self.deterministic:
            assert self.micro is not None
            bounds = []
            for batch, length in enumerate(lengths):
                starts = range(
                    0, max(length - self.least + 1, min(length, 1)), max(self.micro, self.least)
                )
                bounds += [(batch, *pair) for pair in pairwise([*starts, length])]
            first, last = even_run(len(bounds), self.size, self.rank)
            return [MicrobatchSpan(number, *bounds[number]) for number in range(first, last)]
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
                    spans.append(MicrobatchSpan(own, batch, start + low, start + high))
            number += self.size * pieces
        return spans

    def first_span(self, length: int) -> int:
        """Return the samples in the first microbatch of a batch, which is the largest."""
        alone = BatchSplitter(0, self.size, 1, self.micro, self.deterministic, self.least)
        return alone.spans([length])[0].stop

    def whole(self, count: int) -> range:
        """This worker's share of `count` batches that arrive collated, and are never sliced."""
        if self.unsplit or self.rank >= self.size:
            return range(count if self.unsplit else 0)
        return range(*even_run(count, self.size, self.rank))
