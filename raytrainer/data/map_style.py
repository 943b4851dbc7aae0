"""Loads microbatches from a `DataLoader` over a map-style dataset, each rank only its own."""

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
from raytrainer.data.sampler_side_effects import apply_settings
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.seeding import Key

_PLANNED_TOGETHER = 32
_NO_SETTINGS = contextlib.nullcontext()


class MapStyleLoader(ResumableLoader):
    """Splits the sampler's batches of indices among the ranks, and loads only this rank's share."""

    def __init__(
        self,
        name: str,
        key: Key,
        loader: td.DataLoader[Any],
        options: ResumeOptions | None,
        whole_batches: bool,
    ) -> None:
        self._order = SamplerOrder(name, key, loader, self._stop_processes)
        super().__init__(self._order, options)
        self._loader, self.collate_name = loader, f"The collate_fn of the {type(loader).__name__}"
        self._process_loader: td.DataLoader[Any] | None = None
        self.sliceable = loader.batch_sampler is not None and not whole_batches
        self._fetcher = _StepFetcher(loader, self.sliceable, self._order.generators)
        self._task_sampler, self._settings = _TaskSampler(), self._order.settings
        self.batches_per_epoch = length_of(loader)
        self.num_samples = length_of(loader.dataset)
        self.batch_size = batch_size_of(loader)

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        prefetched = self._loader.num_workers * (self._loader.prefetch_factor or 0)
        self._settings.max_lookahead = (prefetched + 4) * splitter.batches_per_step
        planned = self._plan_tasks(self._read_steps(epoch, start, splitter), epoch, start, splitter)
        tasks: Iterator[_LoadTask] = map(self._fetcher.with_tensor_rows, planned)
        if self._order.draws_once:  # The order is fixed, so planning ahead is safe and quicker.
            tasks = _plan_ahead(tasks)
        if not self._loader.num_workers:
            return self._load_in_process(tasks)
        first = list(islice(tasks, 1))  # The epoch begins here, which may stop the processes.
        if self._process_loader is None or self._settings.values:
            options = {"batch_size": None, "sampler": self._task_sampler}
            self._process_loader = loader_workers.uncollated_loader(
                self._loader, self._fetcher, **options
            )
        self._settings.record_fork()
        self._task_sampler.current = self._tasks_for_processes(chain(first, tasks))
        return iter(loader_workers.seed_loader(self._process_loader, *self.key, epoch))

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        number, indices = step_batch.batch_numbers[batch], step_batch.indices[batch][start:stop]
        with apply_settings(self._loader.dataset, self._settings.assignments_for(number)):
            return self._fetcher.load_for_collating((*self.key, "again", number), indices)

    def known_batch_lengths(self, splitter: BatchSplitter) -> list[list[int]]:
        batch_sampler: Any = self._loader.batch_sampler
        samples = (
            length_of(batch_sampler.sampler) if type(batch_sampler) is td.BatchSampler else None
        )
        if samples is None or not self.sliceable:
            return []
        full_batches, remainder = divmod(samples, batch_sampler.batch_size)
        short_batch = [remainder] if remainder and not batch_sampler.drop_last else []
        if self.max_batches is not None and self.max_batches <= full_batches:
            full_batches, short_batch = self.max_batches, []
        tail = full_batches % splitter.batches_per_step
        steps = (
            [[batch_sampler.batch_size] * splitter.batches_per_step]
            if full_batches >= splitter.batches_per_step
            else []
        )
        return steps + (
            [[batch_sampler.batch_size] * tail + short_batch] if tail or short_batch else []
        )

    def end_eval_pass(self) -> None:
        super().end_eval_pass()
        if self._settings.values:  # Training may use the same dataset.
            self._settings.reset()
            self._stop_processes()

    def _stop_processes(self) -> None:
        """Discard the `DataLoader` worker processes, so that the next epoch starts afresh."""
        self._process_loader = None

    def _load_in_process(self, tasks: Iterator[_LoadTask]) -> Iterator[StepBatch]:
        """Load and yield each step's microbatches in this process, as with `num_workers=0`.

        A step is loaded before the sampler is asked for the next step's indices. A sampler that
        uses the model is asked only after the step.
        """
        task = next(tasks, None)
        while task is not None:
            step_batch = self._fetcher[
                task._replace(settings=list(map(self._settings.assignments_for, task.numbers)))
            ]
            if self._order.uses_model:
                yield step_batch
                task = next(tasks, None)
            else:
                task = next(tasks, None)
                step_batch.is_last = task is None
                yield step_batch

    def _tasks_for_processes(self, tasks: Iterator[_LoadTask]) -> Iterator[_LoadTask]:
        """Add to each task what a `DataLoader` worker process needs to load it, and yield it.

        A `_LoadTask` lists the samples that this rank loads for one optimizer step. Each task gets
        the attributes that the sampler has set on the dataset, which the process's copy of the
        dataset lacks, and a flag for whether the step ends the epoch.
        """
        task = next(tasks, None)
        while task is not None:
            next_task = next(tasks, None)
            settings = map(self._settings.pickled_assignments, task.numbers)
            yield task._replace(is_last=next_task is None, settings=list(settings))
            task = next_task

    def _plan_tasks(
        self, steps: Iterator[Any], epoch: int, start: int, splitter: BatchSplitter
    ) -> Iterator[_LoadTask]:
        """Yield a `_LoadTask` per step, which lists the indices of this rank's microbatches."""
        uses_default_collate = self._loader.collate_fn is td.default_collate
        for batches in steps:
            step_splitter = splitter.for_step(start)
            if self.sliceable:
                microbatches = []
                lengths = [len(batch) for batch in batches]
                for number, index, low, high in step_splitter.spans(lengths):
                    batch = batches[index]
                    other_indices = () if uses_default_collate else batch[:low] + batch[high:]
                    microbatches.append((index, low, number, batch[low:high], other_indices))
                compared = batches[0][:4]
            else:
                microbatches = [
                    (n, 0, n, batches[n], ()) for n in step_splitter.assigned_batches(len(batches))
                ]
                compared = batches[0]
            step_fingerprint = fingerprint(compared) if splitter.world_size > 1 else 0
            microbatches = [] if start in splitter.skipped_steps else microbatches
            indices = batches if self.sliceable or splitter.with_indices else ()
            numbers = range(start, start + len(batches))
            key = (*self.key, epoch, start)
            yield _LoadTask(
                key,
                microbatches,
                len(batches),
                step_fingerprint,
                indices,
                numbers,
                with_origins=splitter.with_origins,
            )
            start += len(batches)


class _LoadTask(NamedTuple):
    """Lists the sample indices that one rank loads for one optimizer step, and the seed to use.

    The loading may run in this process or in a `DataLoader` worker process.
    """

    key: Key  # Seeds the loading.
    # Each entry holds a microbatch's batch index, its offset, its number, its sample indices, and
    # the batch's other indices.
    microbatches: list[tuple[int, int, int, Any, Any]]
    num_batches: int
    fingerprint: int  # Equal on all ranks whose samplers gave the same indices.
    indices: Any  # The sample indices of each batch.
    numbers: range  # Each batch's number in the epoch.
    is_last: bool = False  # The step ends the epoch.
    settings: Any = ()  # This holds what the sampler had set on the dataset for each batch.
    with_origins: bool = False  # Whether the microbatches get their `SampleOrigins`.


class _TaskSampler:
    """Feeds `_LoadTask`s, one step's indices each, to the internal `DataLoader` as its sampler.

    Only the iterator `current` is replaced for a new epoch, so the worker processes can persist.
    """

    current: Iterator[_LoadTask]

    def __iter__(self) -> Iterator[_LoadTask]:
        return self.current


class _TensorRows(NamedTuple):
    """Holds row numbers that select a microbatch straight from a `TensorDataset`'s tensors."""

    rows: np.ndarray


class _StepFetcher(td.Dataset[StepBatch]):
    """Loads and collates one rank's microbatches for one step, when indexed with a `_LoadTask`.

    The task holds the sample indices and the seed, so the result is the same in this process as in
    any `DataLoader` worker process.
    """

    def __init__(
        self, loader: td.DataLoader[Any], sliceable: bool, generators: ObjectGenerators
    ) -> None:
        self._sliceable, self._generators = sliceable, generators
        self._dataset, self._collate = loader.dataset, Collator(loader.collate_fn)
        self._items_are_batches = loader.batch_sampler is None
        uses_default_collate = (
            not self._items_are_batches and loader.collate_fn is td.default_collate
        )
        self._tensors, self._subset_indices = (
            _tensors_of(loader.dataset) if uses_default_collate else ((), None)
        )

    def __getitem__(self, task: _LoadTask) -> StepBatch:
        microbatches = []
        for batch_index, start, *load_args in task.microbatches:
            settings = task.settings[batch_index]
            with apply_settings(self._dataset, settings) if settings else _NO_SETTINGS:
                microbatch = self._load(task.key, *load_args, with_origins=task.with_origins)
                microbatches.append(microbatch.placed_at(batch_index, start))
        lengths = list(map(len, task.indices)) if self._sliceable else []
        step_batch = StepBatch(
            microbatches, task.num_batches, task.is_last, task.fingerprint, 0, lengths, task.indices
        )
        step_batch.batch_numbers = task.numbers
        return step_batch

    def with_tensor_rows(self, task: _LoadTask) -> _LoadTask:
        """Return `task` with its indices marked for fast loading, if the data is a `TensorDataset`.

        The indices become `_TensorRows`, so that one `index_select` per tensor loads a microbatch.
        """
        if not self._tensors:
            return task
        microbatches = [
            (batch_index, start, number, self._as_tensor_rows(indices), ())
            for batch_index, start, number, indices, _ in task.microbatches
        ]
        return task._replace(microbatches=microbatches)

    def load_for_collating(self, key: Key, indices: Any) -> Collate:
        """Load the samples at `indices`, and return a function that collates any range of them."""
        samples = self._generators.run_seeded(key, lambda: fetch_samples(self._dataset, indices))
        if type(samples) is list and len(samples) == len(indices):
            return self._collate.range_collator(samples, partial(self._generators.run_seeded, key))
        # The dataset collates by itself, in `__getitems__`.
        return lambda start, stop: self._load(key, 0, indices[start:stop], ())

    def _as_tensor_rows(self, indices: Any) -> Any:
        """Convert sample indices to row numbers in the `TensorDataset`'s tensors.

        Return `indices` unchanged unless they are all non-negative integers.
        """
        if not _is_index_array(rows := np.asarray(indices)):
            return indices
        return _TensorRows(rows if self._subset_indices is None else self._subset_indices[rows])

    def _load(
        self, key: Key, number: int, indices: Any, other_indices: Any, *, with_origins: bool = False
    ) -> Microbatch:
        """Load and collate the samples at `indices` as microbatch `number`, with seeded randomness.

        The seed comes from `key` and `number`. If `indices` is a `_TensorRows`, the tensors of the
        `TensorDataset` are indexed directly, which needs no seed. `other_indices` are the rest of
        the same batch, used to tell whether a failing `collate_fn` has dropped all samples. With
        `with_origins`, the microbatch also records which samples the `collate_fn` kept.
        """
        if type(indices) is _TensorRows:
            index = torch.from_numpy(indices.rows)
            return Microbatch(
                number, len(indices.rows), [t.index_select(0, index) for t in self._tensors]
            )
        return self._generators.run_seeded(
            (*key, number),
            lambda: self._fetch_and_collate(number, indices, other_indices, with_origins),
        )

    def _fetch_and_collate(
        self, number: int, indices: Any, other_indices: Any, with_origins: bool
    ) -> Microbatch:
        """Fetch the dataset's samples at `indices`, and collate them into microbatch `number`.

        `other_indices` are the rest of the same batch. They are fetched only if the `collate_fn`
        raises or returns nothing, to tell whether it has dropped all samples. With `with_origins`,
        the microbatch also records which samples the `collate_fn` kept.
        """
        if self._items_are_batches:
            return self._collate.collate_prebatched(number, self._dataset[indices])
        samples = fetch_samples(self._dataset, indices)
        collate = self._collate.collate_with_origins if with_origins else self._collate
        return collate(
            number, samples, len(indices), lambda: fetch_samples(self._dataset, other_indices)
        )


def fetch_samples(dataset: Any, indices: Any) -> Any:
    """Fetch the samples at `indices` as a `DataLoader` does, by `__getitems__` if there is one."""
    getitems = getattr(dataset, "__getitems__", None) if indices else None
    return getitems(indices) if getitems else [dataset[index] for index in indices]


def _plan_ahead(tasks: Iterator[_LoadTask]) -> Iterator[_LoadTask]:
    """Yield `tasks` unchanged, but compute several in advance at a time, which is quicker.

    Each task lists the sample indices that this rank loads for one optimizer step.
    """
    while chunk := list(islice(tasks, _PLANNED_TOGETHER)):
        yield from chunk


def _is_index_array(rows: np.ndarray) -> bool:
    """Return whether `rows` is a non-empty vector of non-negative 64-bit integers."""
    return bool(rows.dtype == np.int64 and rows.ndim == 1 and rows.size and rows.min() >= 0)


def _tensors_of(dataset: Any) -> tuple[tuple[torch.Tensor, ...], np.ndarray | None]:
    """Return the tensors behind a `TensorDataset` or a `Subset` of one, and the subset's indices.

    The indices are row numbers in those tensors, or None if there is no `Subset`. Any other dataset
    gives `((), None)`. That includes subclasses, which may load in any way.
    """
    if type(dataset) is td.TensorDataset:
        if all(t.is_cpu and t.layout == torch.strided for t in dataset.tensors):
            return dataset.tensors, None
    elif type(dataset) is td.Subset:
        tensors, inner_rows = _tensors_of(dataset.dataset)
        rows = np.asarray(dataset.indices if tensors else ())
        if _is_index_array(rows):
            return tensors, rows if inner_rows is None else inner_rows[rows]
    return (), None
