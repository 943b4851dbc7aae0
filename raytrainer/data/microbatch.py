"""Splits a step's batches into microbatches and assigns them to ranks, by arithmetic alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple


class MicrobatchSpan(NamedTuple):
    """Locates a microbatch as samples `start` to `stop` of one of the step's batches.

    `number` orders the step's microbatches over all ranks.
    """

    number: int
    batch: int
    start: int
    stop: int


def even_run(count: int, parts: int, index: int) -> tuple[int, int]:
    """Return the bounds of part `index` when `count` items are split into `parts` even parts.

    Earlier parts get the remainder.
    """
    base, extra = divmod(count, parts)
    start = index * base + min(index, extra)
    return start, start + base + (index < extra)


@dataclass(frozen=True)
class BatchSplitter:
    """Decides which samples of a step's batches form each of this rank's microbatches.

    Attributes:
        rank: This rank. One at or beyond `world_size` gets nothing.
        world_size: The number of ranks that share each batch.
        batches_per_step: The number of batches that a step accumulates.
        micro_batch_size: The most samples in a microbatch, or None for no limit.
        deterministic: The microbatches must be the same for any world size.
        min_samples: The fewest samples in a microbatch, if the batch has as many. It takes
            precedence over `micro_batch_size`.
        skipped_steps: The steps that need not be loaded, by the number of their first batch.
        with_indices: Step batches get their `indices` even if they are never split.
        with_origins: A microbatch's `origin` says which samples its `collate_fn` kept.
        unsplit: Every rank loads all of each batch.
        round_robin: Each step's batches go to one rank, and the ranks take turns.
    """

    rank: int = 0
    size: int = 1
    batches: int = 1
    micro: int | None = None
    deterministic: bool = False
    least: int = 1
    unused: frozenset[int] = frozenset()
    labelled: bool = False
    traced: bool = False
    unsplit: bool = False
    in_turn: bool = False

    def at(self, batch: int) -> BatchSplitter:
        """Return the splitter for the step that begins with this batch of the epoch."""
        if not self.in_turn:
            return self
        # The rank whose turn it is becomes rank 0 of 1. The others become 1, and get nothing.
        rank = int(batch // self.batches % self.size != self.rank)
        return replace(self, rank=rank, size=1, in_turn=False)

    def spans(self, lengths: Sequence[int]) -> list[MicrobatchSpan]:
        """Return this rank's microbatch spans for a step whose batches have these lengths."""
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
            active_ranks = min(self.size, max(length // self.least, 1))
            start, stop = (
                even_run(length, active_ranks, self.rank) if self.rank < active_ranks else (0, 0)
            )
            # Every share is split into as many microbatches as the largest needs, as `lockstep`
            # requires.
            largest_share = -(-length // active_ranks)
            per_rank = -(-largest_share // self.micro) if self.micro else 1
            parts = min(per_rank, max((stop - start) // self.least, 1))
            for part in range(parts):
                low, high = even_run(stop - start, parts, part)
                if high > low:
                    span_number = number + self.rank * per_rank + part
                    spans.append(MicrobatchSpan(span_number, batch, start + low, start + high))
            number += self.size * per_rank
        return spans

    def first_span(self, length: int) -> int:
        """Return the size of the first, and largest, microbatch of a batch of `length` samples."""
        rank_zero = BatchSplitter(0, self.size, 1, self.micro, self.deterministic, self.least)
        return rank_zero.spans([length])[0].stop

    def whole(self, count: int) -> range:
        """Return which of a step's `count` batches this rank gets, if batches cannot be split."""
        if self.unsplit or self.rank >= self.size:
            return range(count if self.unsplit else 0)
        return range(*even_run(count, self.size, self.rank))
