"""A `DataLoader` over a data set with indices. Each worker loads only its own samples."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as td

from raytrainer.data import processes
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Feed, Piece, Window, length_of
from raytrainer.data.nested import count_samples, fingerprint
from raytrainer.data.parquet import ParquetDataset
from raytrainer.data.seeding import mix, reseed, seeded_like

# These draw all their randomness when their first index is asked for.
_DRAW_ONCE = (td.SequentialSampler, td.SubsetRandomSampler, td.WeightedRandomSampler)
_BURST = 32
_END: Any = object()


class _Task(NamedTuple):
    key: tuple[int | str, ...]
    pieces: list[tuple[int, Any]]  # Each one's number and indices.
    batches: int
    last: bool
    fingerprint: int


class _Rows(NamedTuple):
    rows: np.ndarray


class _Fetcher(td.Dataset[Window]):
    """Loads one task, here or in a loader process: the seed travels with the task."""

    def __init__(self, loader: td.DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._collated = loader.batch_sampler is None
        plain = not self._collated and self._collate is td.default_collate
        self._tensors, self._subset = _tensors_of(loader.dataset) if plain else ((), None)

    def __getitem__(self, task: _Task) -> Window:
        pieces = [self._load(task.key, number, indices) for number, indices in task.pieces]
        return Window(pieces, task.batches, task.last, task.fingerprint)

    def indexed(self, task: _Task) -> _Task:
        """With rows in place of indices where one lookup can do for a piece's samples."""
        if not self._tensors:
            return task
        return task._replace(pieces=[(number, self._rows(each)) for number, each in task.pieces])

    def _rows(self, indices: Any) -> Any:
        if not _is_plain(rows := np.asarray(indices)):
            return indices
        return _Rows(rows if self._subset is None else self._subset[rows])

    def _load(self, key: tuple[int | str, ...], number: int, indices: Any) -> Piece:
        if type(indices) is _Rows:
            index = torch.from_numpy(indices.rows)
            return Piece(
                number, len(indices.rows), [t.index_select(0, index) for t in self._tensors]
            )
        reseed(*key, number)
        if self._collated:
            batch = self._collate(self._dataset[indices])
            return Piece(number, count_samples(batch), batch)
        many = getattr(self._dataset, "__getitems__", None)
        samples = many(indices) if many else [self._dataset[index] for index in indices]
        return Piece(number, len(indices), self._collate(samples))


def _draws_once(source: Any, sampler: Any) -> bool:
    standard = source is sampler or type(source) is td.BatchSampler
    shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
    return standard and (type(sampler) in _DRAW_ONCE or (shuffle and not sampler._num_samples))


def _in_bursts(tasks: Iterator[_Task]) -> Iterator[_Task]:
    while burst := list(islice(tasks, _BURST)):
        yield from burst


def _is_plain(rows: np.ndarray) -> bool:
    return bool(rows.dtype == np.int64 and rows.ndim == 1 and rows.size and rows.min() >= 0)


def _tensors_of(dataset: Any) -> tuple[tuple[torch.Tensor, ...], np.ndarray | None]:
    """The tensors behind a `TensorDataset` or a `Subset` of one. A subclass may do anything."""
    if type(dataset) is td.TensorDataset:
        if all(t.is_cpu and t.layout == torch.strided for t in dataset.tensors):
            return dataset.tensors, None
    elif type(dataset) is td.Subset:
        tensors, inner = _tensors_of(dataset.dataset)
        rows = np.asarray(dataset.indices if tensors else ())
        if _is_plain(rows):
            return tensors, rows if inner is None else inner[rows]
    return (), None


class _Tasks:
    """A sampler whose tasks are set before each use, so that loader processes can persist."""

    current: Iterator[_Task]

    def __iter__(self) -> Iterator[_Task]:
        return self.current


class IndexedFeed(Feed):
    def __init__(self, name: str, key: tuple[int | str, ...], loader: td.DataLoader[Any]) -> None:
        super().__init__(name, key)
        self._loader = loader
        self._collated = loader.batch_sampler is None
        self._fetcher, self._tasks = _Fetcher(loader), _Tasks()
        self._processes: td.DataLoader[Any] | None = None
        self.sliceable = not self._collated
        self.batches = length_of(loader)
        self.samples = length_of(loader.dataset)
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)

    def open(self, epoch: int, start: int, cut: Cut, state: Any = None) -> Iterator[Window]:
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
            self.close()  # Processes that persist would keep the old epoch.
        source, sampler = self._samplers(epoch)
        once = _draws_once(source, sampler)
        order = islice(self._order(epoch, source, once), start, None)
        tasks: Iterator[_Task] = map(self._fetcher.indexed, self._plan(order, epoch, start, cut))
        if once:  # Nothing can change these tasks, and planning many at a time is far quicker.
            tasks = _in_bursts(tasks)
        if not self._loader.num_workers:
            return map(self._fetcher.__getitem__, tasks)
        if self._processes is None:
            self._processes = processes.like(
                self._loader,
                self._fetcher,
                batch_size=None,
                sampler=self._tasks,
                persistent_workers=self._loader.persistent_workers,
            )
        self._tasks.current = tasks
        return iter(processes.seeded(self._processes, *self.key, epoch))

    def known_batches(self, cut: Cut) -> list[list[int]]:
        batcher: Any = self._loader.batch_sampler
        samples = length_of(batcher.sampler) if type(batcher) is td.BatchSampler else None
        if samples is None:
            return []
        full, rest = divmod(samples, batcher.batch_size)
        short = [rest] if rest and not batcher.drop_last else []
        tail = full % cut.batches
        steps = [[batcher.batch_size] * cut.batches] if full >= cut.batches else []
        return steps + ([[batcher.batch_size] * tail + short] if tail or short else [])

    def close(self) -> None:
        self._processes = None

    def _plan(self, order: Iterator[Any], epoch: int, start: int, cut: Cut) -> Iterator[_Task]:
        ahead = list(islice(order, cut.batches))
        while batches := ahead:
            ahead = list(islice(order, cut.batches))
            if self._collated:
                pieces = [(number, batches[number]) for number in cut.whole(len(batches))]
                sample = batches[0]
            else:
                spans = cut.spans([len(batch) for batch in batches])
                pieces = [(s.number, batches[s.batch][s.start : s.stop]) for s in spans]
                sample = batches[0][:4]
            mark = fingerprint(sample) if cut.size > 1 else 0
            yield _Task((*self.key, epoch, start), pieces, len(batches), not ahead, mark)
            start += len(batches)

    def _order(self, epoch: int, source: Any, once: bool) -> Iterator[Any]:
        """The epoch's batches of indices: a function of the seed and the epoch."""
        reseed(*self.key, "order", epoch)
        batches = iter(source)
        for number in count():
            if number and not once:
                reseed(*self.key, "order", epoch, number)
            if (batch := next(batches, _END)) is _END:
                return
            yield batch if self._collated else list(batch)

    def _samplers(self, epoch: int) -> tuple[Any, Any]:
        """What gives the batches, and the sampler of single indices beneath it, if any."""
        source: Any = self._loader.sampler if self._collated else self._loader.batch_sampler
        inner: Any = getattr(source, "sampler", None)
        for part in (source, inner):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        source = self._fresh(source, epoch)
        if inner is None or (sampler := self._fresh(inner, epoch)) is inner:
            return source, source if inner is None else inner
        source = copy.copy(source)
        source.sampler = sampler
        return source, sampler

    def _fresh(self, sampler: Any, epoch: int) -> Any:
        """`sampler`, or a copy of it whose own generators owe nothing to earlier epochs."""
        dataset = self._loader.dataset
        seed = mix(*self.key, "sampler", epoch)
        shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
        if shuffle and isinstance(dataset, ParquetDataset) and len(sampler) == len(dataset):
            return dataset._shuffled(seed)
        own = {
            name: twin
            for name, value in getattr(sampler, "__dict__", {}).items()
            if (twin := seeded_like(value, seed)) is not None
        }
        if own:
            sampler = copy.copy(sampler)
            vars(sampler).update(own)
        return sampler
