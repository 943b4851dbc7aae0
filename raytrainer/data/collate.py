"""Collates samples into a microbatch, allowing for a `collate_fn` that drops some of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from raytrainer.data import sample_matching
from raytrainer.data.loader import Collate, Microbatch
from raytrainer.data.sample_count import rows_in
from raytrainer.data.sample_matching import SampleOrigins
from raytrainer.utils.pytree import copy_batch


class Collator:
    """Calls the user's `collate_fn`, and counts the samples that remain in its result."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        # Whether its tensors have one row per sample (not per token, say). None until tested.
        self._rows_are_samples: bool | None = False if collate is default_collate else None

    def __call__(
        self, number: int, samples: Any, count: int, load_others: Callable[[], Any]
    ) -> Microbatch:
        """Collate the `count` loaded `samples` into a `Microbatch` with the index `number`.

        The microbatch is empty if the `collate_fn` drops all samples. `load_others` loads the rest
        of the batch that the microbatch was split from. It is called only if the `collate_fn`
        raises or returns nothing, to tell whether the `collate_fn` dropped all samples or failed.
        """
        try:
            batch = self._collate(samples)
        except Exception:
            if not self._drops_all(samples, load_others):
                raise
            return Microbatch(number, 0, None)
        if self._rows_are_samples is False:
            return Microbatch(number, count, batch)
        rows, present = rows_in(batch), _count_present(samples, count)
        if present < count != rows:
            return Microbatch(number, present, batch if present else None)
        if rows is None:
            is_empty = batch is None or (isinstance(batch, list | tuple | dict) and not batch)
            all_dropped = is_empty and self._drops_all(samples, load_others)
            return Microbatch(number, 0, None) if all_dropped else Microbatch(number, count, batch)
        if 0 < rows < count and self._rows_are_samples is None:
            self._rows_are_samples = self._collated_rows(samples, samples) == 2 * rows
        if rows < count and (self._rows_are_samples or not rows):
            return Microbatch(number, rows, batch if rows else None)
        return Microbatch(number, count, batch)

    def collate_with_origins(
        self, number: int, samples: Any, count: int, load_others: Callable[[], Any]
    ) -> Microbatch:
        """Collate a microbatch, and record which of `samples` the `collate_fn` kept, in what order.

        That record is the result's `origin`, a `SampleOrigins`.
        """
        is_sample_list = type(samples) is list and len(samples) == count
        if self._collate is default_collate or not is_sample_list:
            return self(number, samples, count, load_others)._replace(
                origin=SampleOrigins.unchanged(count)
            )
        batch = self(number, copy_batch(samples), count, load_others).batch
        batch, origins = sample_matching.trace_origins(self._collate, samples, batch)
        return Microbatch(number, len(origins.order), batch, origin=origins)

    def range_collator(
        self, samples: list[Any], run_seeded: Callable[[Callable[[], Microbatch]], Microbatch]
    ) -> Collate:
        """Return a function of `(start, stop)` that collates a copy of `samples[start:stop]`.

        Each collation is run through `run_seeded`, which seeds the random generators for it.
        """

        def collate(start: int, stop: int) -> Microbatch:
            selected, others = copy_batch(samples[start:stop]), samples[:start] + samples[stop:]
            return self(0, selected, stop - start, lambda: others)

        return lambda start, stop: run_seeded(lambda: collate(start, stop))

    def collate_prebatched(self, number: int, batch: Any) -> Microbatch:
        """Apply the `collate_fn` to a dataset item that is a whole batch, to make one microbatch.

        A `DataLoader` with `batch_size=None` has such items.
        """
        return Microbatch.from_batch(number, self._collate(batch))

    def _drops_all(self, samples: Any, load_others: Callable[[], Any]) -> bool:
        """Return whether the `collate_fn` filters out every one of `samples`.

        The test is that the rest of the batch, from `load_others`, collates to the same number of
        rows with `samples` as without them.
        """
        with contextlib.suppress(Exception):
            if rest := load_others():
                total_rows = self._collated_rows(samples, rest)
                if total_rows is None:
                    return False
                return total_rows == self._collated_rows(rest) != self._collated_rows(rest, rest)
        return False

    def _collated_rows(self, *parts: Any) -> int | None:
        """Return the number of rows in the batch that the `collate_fn` makes from some samples.

        `parts` holds lists of samples, which are joined first. Return None if collating fails, or
        if the batch's tensors have no common length.
        """
        with contextlib.suppress(Exception):
            return rows_in(self._collate(copy_batch([sample for part in parts for sample in part])))
        return None


def _count_present(samples: Any, count: int) -> int:
    """Return how many of the `count` samples are not None. None stands for an unreadable sample."""
    return count - sum(sample is None for sample in samples) if type(samples) is list else count
