"""Data that is read through its own `__iter__`: every worker reads it all, and keeps its share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data as td

from raytrainer import checks
from raytrainer.data.counting import is_stacked, rows_in, sliced
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Collate, Piece, SourcedFeed, Window, batch_size_of, length_of
from raytrainer.data.imprint import Imprint
from raytrainer.data.nested import fingerprint
from raytrainer.data.order import rows_of
from raytrainer.data.seeding import Key, mix, reseed
from raytrainer.data.source import Care, Source, seeding, with_epochs


@dataclass(frozen=True)
class WholeBatches:
    """A loader, or any iterable of batches, whose batches are dealt out whole and never cut."""

    loader: Iterable[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.loader, Iterable) or isinstance(self.loader, Iterator | str):
            fix = "use a DataLoader, or batches that can be gone through once for each epoch"
            checks.refuse("WholeBatches.loader", type(self.loader).__name__, fix)

    @property
    def batch_size(self) -> int | None:
        return getattr(self.loader, "batch_size", None)


def is_plain(loader: Any) -> bool:
    """Whether it gives just what its sampler, data set and `collate_fn` make."""
    if not isinstance(loader, td.DataLoader):
        return False
    for name in ("__iter__", "_get_iterator"):
        # torchdata's only adds a position, which a bookmark does without.
        if not getattr(type(loader), name).__module__.startswith(("torch.", "torchdata.")):
            return False
    return True


class ReadyFeed(SourcedFeed):
    """A batch is cut only if it still has the form that `default_collate` gave it."""

    def __init__(self, name: str, key: Key, loader: Any, care: Care | None, whole: bool) -> None:
        super().__init__(_Batches(name, key, loader), care)
        self.batch_size = batch_size_of(loader)
        self.samples = length_of(getattr(loader, "dataset", None))
        stacks = getattr(loader, "collate_fn", None) is td.default_collate
        self.sliceable = stacks and bool(self.batch_size) and not whole
        self.batches = length_of(loader)
        self._indexed = _is_indexed(loader)

    def open(self, epoch: int, start: int, cut: Cut) -> Iterator[Window]:
        first = True
        for window in self._windows(epoch, start, cut):
            lengths = [self._rows(batch) for batch in window]
            contents = fingerprint(window[0]) if first else 0
            mark = (
                fingerprint([lengths, 0 if self._indexed else contents])
                if first or cut.size > 1
                else 0
            )
            own = cut.at(start)
            if all(lengths):
                pieces = [
                    Piece(n, high - low, sliced(window[index], low, high, lengths[index])).within(
                        index, low
                    )
                    for n, index, low, high in own.spans(lengths)
                ]
            else:
                pieces = [Piece.whole(n, window[n]).within(n) for n in own.whole(len(window))]
                lengths = []
            yield Window(
                pieces,
                len(window),
                fingerprint=mark,
                contents=contents,
                lengths=lengths,
                samples=window,
            )
            start, first = start + len(window), False

    def load(self, window: Window, batch: int, start: int, stop: int) -> Collate:
        whole, rows = window.samples[batch], window.lengths[batch]
        return lambda low, high: Piece(
            0, high - low, sliced(whole, start + low, start + high, rows)
        )

    def _rows(self, batch: Any) -> int:
        """0 if it cannot be cut."""
        rows, size = rows_in(batch) if self.sliceable else None, self.batch_size or 1
        expected = rows in (size, (self.samples or 0) % size)
        return rows if rows and expected and is_stacked(batch, rows) else 0


class _Batches(Source):
    def __init__(self, name: str, key: Key, loader: Any) -> None:
        super().__init__(name, key)
        self._loader, batcher = loader, getattr(loader, "batch_sampler", None)
        parts = (getattr(loader, "dataset", None), getattr(loader, "sampler", None), batcher)
        self.epochal = with_epochs(loader, *parts, getattr(batcher, "sampler", None))

    def imprint(self) -> Imprint:
        return Imprint({self.name: self._loader})

    def rows(self) -> int | None:
        return rows_of(self._loader.dataset) if _is_indexed(self._loader) else None

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        self.set_epoch(epoch)
        self._follow(self._loader, position)
        sampler = getattr(self._loader, "sampler", None)
        if type(sampler) is td.RandomSampler and sampler.generator is None:
            return self._shuffled(sampler, epoch, start)
        return self._read(epoch, start)

    def _read(self, epoch: int, start: int) -> Iterator[Any]:
        reseed(*self.key, "order", epoch)
        return seeding(iter(self._loader), start, partial(reseed, *self.key, "order", epoch))

    def _shuffled(self, sampler: td.RandomSampler, epoch: int, start: int) -> Iterator[Any]:
        """In a plain loader's order. It may be read by a thread, so no global generator will do."""
        generator = torch.Generator().manual_seed(mix(*self.key, "order", epoch))
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        sampler.generator = torch.Generator().manual_seed(seed)
        try:
            first = list(islice(batches := self._read(epoch, start), 1))
        finally:
            sampler.generator = None
        yield from chain(first, batches)


def _is_indexed(loader: Any) -> bool:
    return isinstance(loader, td.DataLoader) and not isinstance(loader.dataset, td.IterableDataset)
