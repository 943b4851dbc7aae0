"""A `DataLoader` over a data set with indices. Each worker loads only its own samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as td

from raytrainer.data import loader_workers
from raytrainer.data.collate import Collator
from raytrainer.data.loader import (
    Collate,
    Microbatch,
    ResumableLoader,
    StepBatch,
    batch_size_of,
    length_of,
)
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.data.sampler_order import SamplerOrder
from raytrainer.data.sampler_settings import applied
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.utils.pytree import fingerprint
from raytrainer.utils.seeding import Key

_BURST = 32
_AS_IT_IS = contextlib.nullcontext()


class _Task(NamedTuple):
    key: Key
    # Each one's batch, start, number, indices, and the batch's other indices.
    pieces: list[tuple[int, int, int, Any, Any]]
    batches: int
    fingerprint: int
    indices: Any
    numbers: range  # Of its batches in the pass.
    last: bool = False
    settings: Any = ()  # For each batch, what its sampler had set on the data set.
    traced: bool = False


class _TensorRows(NamedTuple):
    rows: np.ndarray


class _Fetcher(td.Dataset[StepBatch]):
    """Loads one task, here or in a loader process: the seed travels with the task."""

    def __init__(
        self, loader: td.DataLoader[Any], sliced: bool, generators: ObjectGenerators
    ) -> None:
        self._sliced, self._generators = sliced, generators
        self._dataset, self._collate = loader.dataset, Collator(loader.collate_fn)
        self._collated = loader.batch_sampler is None
        plain = not self._collated and loader.collate_fn is td.default_collate
        self._tensors, self._subset = _tensors_of(loader.dataset) if plain else ((), None)

    def __getitem__(self, task: _Task) -> StepBatch:
        pieces = []
        for of, start, *piece in task.pieces:
            with applied(self._dataset, task.settings[of]) if task.settings[of] else _AS_IT_IS:
                pieces.append(self._load(task.key, *piece, traced=task.traced).within(of, start))
        lengths = list(map(len, task.indices)) if self._sliced else []
        window = StepBatch(
            pieces, task.batches, task.last, task.fingerprint, 0, lengths, task.indices
        )
        window.numbers = task.numbers
        return window

    def indexed(self, task: _Task) -> _Task:
        """With rows in place of indices where one lookup can do for a piece's samples."""
        if not self._tensors:
            return task
        return task._replace(pieces=[(*at, self._rows(own), ()) for *at, own, _ in task.pieces])  # type: ignore[misc]

    def loaded(self, key: Key, indices: Any) -> Collate:
        samples = self._generators.run(key, lambda: samples_at(self._dataset, indices))
        if type(samples) is list and len(samples) == len(indices):
            return self._collate.ranges(samples, partial(self._generators.run, key))
        # The data set collates by itself, in `__getitems__`.
        return lambda start, stop: self._load(key, 0, indices[start:stop], ())

    def _rows(self, indices: Any) -> Any:
        if not _is_plain(rows := np.asarray(indices)):
            return indices
        return _TensorRows(rows if self._subset is None else self._subset[rows])

    def _load(
        self, key: Key, number: int, indices: Any, others: Any, *, traced: bool = False
    ) -> Microbatch:
        if type(indices) is _TensorRows:
            index = torch.from_numpy(indices.rows)
            return Microbatch(
                number, len(indices.rows), [t.index_select(0, index) for t in self._tensors]
            )
        return self._generators.run(
            (*key, number), lambda: self._collect(number, indices, others, traced)
        )

    def _collect(self, number: int, indices: Any, others: Any, traced: bool) -> Microbatch:
        if self._collated:
            return self._collate.ready(number, self._dataset[indices])
        samples = samples_at(self._dataset, indices)
        collate = self._collate.traced if traced else self._collate
        return collate(number, samples, len(indices), lambda: samples_at(self._dataset, others))


def samples_at(dataset: Any, indices: Any) -> Any:
    many = getattr(dataset, "__getitems__", None) if indices else None
    return many(indices) if many else [dataset[index] for index in indices]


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


class MapStyleLoader(ResumableLoader):
    def __init__(
        self,
        name: str,
        key: Key,
        loader: td.DataLoader[Any],
        care: ResumeOptions | None,
        whole: bool,
    ) -> None:
        self._order = SamplerOrder(name, key, loader, self._end_processes)
        super().__init__(self._order, care)
        self._loader, self.collate_name = loader, f"The collate_fn of the {type(loader).__name__}"
        self._processes: td.DataLoader[Any] | None = None
        self.sliceable = loader.batch_sampler is not None and not whole
        self._fetcher = _Fetcher(loader, self.sliceable, self._order.generators)
        self._tasks, self._settings = _Tasks(), self._order.settings
        self.batches = length_of(loader)
        self.samples = length_of(loader.dataset)
        self.batch_size = batch_size_of(loader)

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        prefetched = self._loader.num_workers * (self._loader.prefetch_factor or 0)
        self._settings.ahead = (prefetched + 4) * cut.batches
        planned = self._plan(self._windows(epoch, start, cut), epoch, start, cut)
        tasks: Iterator[_Task] = map(self._fetcher.indexed, planned)
        if self._order.draws_once:  # Then planning many at a time is safe, and far quicker.
            tasks = _in_bursts(tasks)
        if not self._loader.num_workers:
            return self._in_turn(tasks)
        first = list(islice(tasks, 1))  # The pass begins here, and may end the processes.
        if self._processes is None or self._settings.values:
            options = {"batch_size": None, "sampler": self._tasks}
            self._processes = loader_workers.like(self._loader, self._fetcher, **options)
        self._settings.fork()
        self._tasks.current = self._for_processes(chain(first, tasks))
        return iter(loader_workers.seeded(self._processes, *self.key, epoch))

    def load(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        number, indices = window.numbers[batch], window.indices[batch][start:stop]
        with applied(self._loader.dataset, self._settings.at(number)):
            return self._fetcher.loaded((*self.key, "again", number), indices)

    def known_batches(self, cut: BatchSplitter) -> list[list[int]]:
        batcher: Any = self._loader.batch_sampler
        samples = length_of(batcher.sampler) if type(batcher) is td.BatchSampler else None
        if samples is None or not self.sliceable:
            return []
        full, rest = divmod(samples, batcher.batch_size)
        short = [rest] if rest and not batcher.drop_last else []
        tail = full % cut.batches
        steps = [[batcher.batch_size] * cut.batches] if full >= cut.batches else []
        return steps + ([[batcher.batch_size] * tail + short] if tail or short else [])

    def end_pass(self) -> None:
        super().end_pass()
        if self._settings.values:  # The training may share the data set.
            self._settings.reset()
            self._end_processes()

    def _end_processes(self) -> None:
        self._processes = None

    def _in_turn(self, tasks: Iterator[_Task]) -> Iterator[StepBatch]:
        """Load each step's samples before the sampler is asked whether another step follows."""
        task = next(tasks, None)
        while task is not None:
            window = self._fetcher[
                task._replace(settings=list(map(self._settings.at, task.numbers)))
            ]
            task = next(tasks, None)
            window.last = task is None
            yield window

    def _for_processes(self, tasks: Iterator[_Task]) -> Iterator[_Task]:
        task = next(tasks, None)
        while task is not None:
            following, settings = next(tasks, None), map(self._settings.for_process, task.numbers)
            yield task._replace(last=following is None, settings=list(settings))
            task = following

    def _plan(
        self, windows: Iterator[Any], epoch: int, start: int, cut: BatchSplitter
    ) -> Iterator[_Task]:
        standard = self._loader.collate_fn is td.default_collate
        for batches in windows:
            own = cut.at(start)
            if self.sliceable:
                pieces = []
                for number, index, low, high in own.spans([len(batch) for batch in batches]):
                    batch = batches[index]
                    others = () if standard else batch[:low] + batch[high:]
                    pieces.append((index, low, number, batch[low:high], others))
                sample = batches[0][:4]
            else:
                pieces = [(n, 0, n, batches[n], ()) for n in own.whole(len(batches))]
                sample = batches[0]
            mark = fingerprint(sample) if cut.size > 1 else 0
            pieces = [] if start in cut.unused else pieces
            order = batches if self.sliceable or cut.labelled else ()
            numbers = range(start, start + len(batches))
            key = (*self.key, epoch, start)
            yield _Task(key, pieces, len(batches), mark, order, numbers, traced=cut.traced)
            start += len(batches)
