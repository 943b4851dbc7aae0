"""A `DataLoader` over an `IterableDataset`. Every worker reads it all, and keeps its share."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from raytrainer.data import processes
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Feed, Head, Piece, Window, has_state, length_of
from raytrainer.data.nested import count_samples, fingerprint
from raytrainer.data.seeding import reseed

_END = object()


class IterableFeed(Feed):
    def __init__(self, name: str, key: tuple[int | str, ...], loader: DataLoader[Any]) -> None:
        super().__init__(name, key)
        self._loader, self._head = loader, Head()
        self.batch_size = loader.batch_size
        self.sliceable = loader.batch_size is not None
        self.samples = length_of(loader.dataset)
        # Each loader process ends with a short batch of its own, which `len` does not count.
        self.batches = length_of(loader) if loader.num_workers <= 1 else None

    def open(self, epoch: int, start: int, cut: Cut, state: Any = None) -> Iterator[Window]:
        first = True
        for window, after in self._windows(epoch, start, cut.batches, state):
            lengths = [len(batch) for batch in window] if self.sliceable else [1] * len(window)
            mark = fingerprint([lengths, window[0] if first else None]) if cut.size > 1 else 0
            pieces = self._cut(window, (*self.key, epoch, start), cut)
            yield Window(pieces, len(window), fingerprint=mark, state=after)
            start, first = start + len(window), False

    def end_pass(self) -> None:
        self._head = Head()

    def _windows(
        self, epoch: int, start: int, length: int, state: Any
    ) -> Iterator[tuple[list[Any], Any]]:
        """Each step's samples, and the data set's own position after them."""
        dataset: Any = self._loader.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if start == 0 and (head := self._head.recall(epoch)):
            yield head
            start, state = len(head[0]), head[1]
            if state is None:
                return
        # With loader processes the position is in their copies, and ahead of ours.
        stateful = has_state(dataset) and not self._loader.num_workers
        if stateful and state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
            batches = self._read(epoch, start)
        else:
            batches = islice(self._read(epoch, 0), start, None)
        while window := list(islice(batches, length)):
            samples = sum(map(len, window)) if self.sliceable else len(window)
            # A short window has run the data set to its end, where many rewind their state.
            spent = samples < length * (self.batch_size or 1)
            after = copy.deepcopy(dataset.state_dict()) if stateful and not spent else None
            if stateful and start == 0:
                self._head.keep(epoch, window, after)
            yield window, after
            start += len(window)

    def _read(self, epoch: int, start: int) -> Iterator[Any]:
        loader = self._loader
        raw = processes.like(
            loader, loader.dataset, batch_size=loader.batch_size, drop_last=loader.drop_last
        )
        reseed(*self.key, "order", epoch)
        batches = iter(processes.seeded(raw, *self.key, epoch))
        for number in count(start):
            reseed(*self.key, "order", epoch, number)
            if (batch := next(batches, _END)) is _END:
                return
            yield batch

    def _cut(self, window: list[Any], key: tuple[int | str, ...], cut: Cut) -> list[Piece]:
        if self.sliceable:
            spans = cut.spans([len(batch) for batch in window])
            parts = [(s.number, window[s.batch][s.start : s.stop]) for s in spans]
        else:
            parts = [(number, window[number]) for number in cut.whole(len(window))]
        pieces = []
        for number, samples in parts:
            reseed(*key, number)
            batch = self._loader.collate_fn(samples)
            pieces.append(
                Piece(number, len(samples) if self.sliceable else count_samples(batch), batch)
            )
        return pieces
