"""Splits a step's batches into microbatches and assigns them to ranks, by arithmetic alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple


class MicrobatchSpan(NamedTuple):
    """Locates a microbatch as samples `start` to `stop` of one of an optimizer step's batches.

    `batch` is that batch's index within the step. `number` is the microbatch's index among the
    step's microbatches on all ranks.
    """

    number: int
    batch: int
    start: int
    stop: int


def even_split(count: int, parts: int, index: int) -> tuple[int, int]:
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
        rank: This rank. A rank at or beyond `world_size` gets nothing.
        world_size: The number of ranks that share each batch.
        batches_per_step: The number of batches that an optimizer step accumulates.
        micro_batch_size: The most samples in a microbatch, or None for no limit.
        deterministic: The microbatches must be the same for any world size.
        min_samples: The fewest samples in a microbatch, if the batch has as many. It takes
            precedence over `micro_batch_size`.
        skipped_steps: The steps that need not be loaded, by the number of their first batch.
        with_indices: Each `StepBatch` gets the sample indices, even if batches are never split.
        with_origins: A microbatch's `origin` says which samples its `collate_fn` kept.
        unsplit: Every rank loads all of each batch.
        round_robin: Each step's batches go to one rank, and the ranks take turns.
    """

    rank: int = 0
    world_size: int = 1
    batches_per_step: int = 1
    micro_batch_size: int | None = None
    deterministic: bool = False
    min_samples: int = 1
    skipped_steps: frozenset[int] = frozenset()
    with_indices: bool = False
    with_origins: bool = False
    unsplit: bool = False
    round_robin: bool = False

    def for_step(self, batch: int) -> BatchSplitter:
        """Return the `BatchSplitter` that assigns one particular optimizer step's samples to ranks.

        `batch` is the number, within the epoch, of that step's first batch. The result is `self`,
        unless `round_robin` is set. With `round_robin`, it gives all of the step's samples to the
        rank whose turn it is, and none to the other ranks.
        """
        if not self.round_robin:
            return self
        # The rank whose turn it is becomes rank 0 of 1. The others become 1, and get nothing.
        rank = int(batch // self.batches_per_step % self.world_size != self.rank)
        return replace(self, rank=rank, world_size=1, round_robin=False)

    def spans(self, lengths: Sequence[int]) -> list[MicrobatchSpan]:
        """Return the batch and sample range of each of this rank's microbatches in one step.

        `lengths` holds the number of samples in each of the step's global batches.
        """
        if self.rank >= self.world_size:
            return []
        if self.unsplit:
            return [MicrobatchSpan(batch, batch, 0, length) for batch, length in enumerate(lengths)]
        if self.deterministic:
            assert self.micro_batch_size is not None
            bounds = []
            for batch, length in enumerate(lengths):
                starts = range(
                    0,
                    max(length - self.min_samples + 1, min(length, 1)),
                    max(self.micro_batch_size, self.min_samples),
                )
                bounds += [(batch, *pair) for pair in pairwise([*starts, length])]
            first, last = even_split(len(bounds), self.world_size, self.rank)
            return [MicrobatchSpan(number, *bounds[number]) for number in range(first, last)]
        spans, number = [], 0
        for batch, length in enumerate(lengths):
            active_ranks = min(self.world_size, max(length // self.min_samples, 1))
            start, stop = (
                even_split(length, active_ranks, self.rank) if self.rank < active_ranks else (0, 0)
            )
            # Every rank's share is split into as many microbatches as the largest needs, since
            # `lockstep` requires the same number of forward passes on all ranks.
            largest_share = -(-length // active_ranks)
            per_rank = -(-largest_share // self.micro_batch_size) if self.micro_batch_size else 1
            parts = min(per_rank, max((stop - start) // self.min_samples, 1))
            for part in range(parts):
                low, high = even_split(stop - start, parts, part)
                if high > low:
                    span_number = number + self.rank * per_rank + part
                    spans.append(MicrobatchSpan(span_number, batch, start + low, start + high))
            number += self.world_size * per_rank
        return spans

    def first_microbatch_size(self, length: int) -> int:
        """Return the size of the first, and largest, microbatch of a batch of `length` samples."""
        rank_zero = BatchSplitter(
            0, self.world_size, 1, self.micro_batch_size, self.deterministic, self.min_samples
        )
        return rank_zero.spans([length])[0].stop

    def assigned_batches(self, count: int) -> range:
        """Return which of a step's `count` batches this rank gets, if batches cannot be split."""
        if self.unsplit or self.rank >= self.world_size:
            return range(count if self.unsplit else 0)
        return range(*even_split(count, self.world_size, self.rank))
