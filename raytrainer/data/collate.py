"""From a piece's samples to the piece, by a `collate_fn` that may drop some of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from raytrainer.data import sample_matching
from raytrainer.data.loader import Collate, Microbatch
from raytrainer.data.sample_count import rows_in
from raytrainer.data.sample_matching import SampleOrigins
from raytrainer.utils.pytree import copied


class Collator:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        # Whether the length of its tensors counts samples, rather than tokens, say.
        self._by_sample: bool | None = False if collate is default_collate else None

    def __call__(
        self, number: int, samples: Any, count: int, others: Callable[[], Any]
    ) -> Microbatch:
        """`others` loads the rest of the batch that the piece is cut from."""
        try:
            batch = self._collate(samples)
        except Exception:
            if not self._drops_all(samples, others):
                raise
            return Microbatch(number, 0, None)
        if self._by_sample is False:
            return Microbatch(number, count, batch)
        rows, left = rows_in(batch), _present(samples, count)
        if left < count != rows:
            return Microbatch(number, left, batch if left else None)
        if rows is None:
            nothing = batch is None or (isinstance(batch, list | tuple | dict) and not batch)
            gone = nothing and self._drops_all(samples, others)
            return Microbatch(number, 0, None) if gone else Microbatch(number, count, batch)
        if 0 < rows < count and self._by_sample is None:
            self._by_sample = self._rows(samples, samples) == 2 * rows
        if rows < count and (self._by_sample or not rows):
            return Microbatch(number, rows, batch if rows else None)
        return Microbatch(number, count, batch)

    def traced(
        self, number: int, samples: Any, count: int, others: Callable[[], Any]
    ) -> Microbatch:
        """Collate the samples, and give the microbatch its `SampleOrigins` as its `origin`."""
        listed = type(samples) is list and len(samples) == count
        if self._collate is default_collate or not listed:
            return self(number, samples, count, others)._replace(
                origin=SampleOrigins.unchanged(count)
            )
        batch = self(number, copied(samples), count, others).batch
        batch, found = sample_matching.traced(self._collate, samples, batch)
        return Microbatch(number, len(found.order), batch, origin=found)

    def ranges(
        self, samples: list[Any], seeded: Callable[[Callable[[], Microbatch]], Microbatch]
    ) -> Collate:
        """Return a function that collates copies of any range of these samples, inside `seeded`."""

        def collate(start: int, stop: int) -> Microbatch:
            own, others = copied(samples[start:stop]), samples[:start] + samples[stop:]
            return self(0, own, stop - start, lambda: others)

        return lambda start, stop: seeded(lambda: collate(start, stop))

    def ready(self, number: int, batch: Any) -> Microbatch:
        return Microbatch.whole(number, self._collate(batch))

    def _drops_all(self, samples: Any, others: Callable[[], Any]) -> bool:
        """Whether the whole batch collates, and has no more in it than without these."""
        with contextlib.suppress(Exception):
            if rest := others():
                whole = self._rows(samples, rest)
                return whole is not None and whole == self._rows(rest) != self._rows(rest, rest)
        return False

    def _rows(self, *parts: Any) -> int | None:
        with contextlib.suppress(Exception):
            return rows_in(self._collate(copied([sample for part in parts for sample in part])))
        return None


def _present(samples: Any, count: int) -> int:
    """A data set gives `None` for a sample that it could not read."""
    return count - sum(each is None for each in samples) if type(samples) is list else count
