"""Loader processes, started the way the user's own `DataLoader` would start them.

Raises an error where a loader process cannot hand over a batch, as when `/dev/shm` is full.

A thread of `multiprocessing` pickles each batch. If that fails, it prints the error and drops the
batch, and the `DataLoader` waits for it forever.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, get_worker_info

from raytrainer.utils.seeding import mix

_QUEUE: Any = Queue
_print_error = _QUEUE._on_queue_feeder_error


def report_lost_batches() -> None:
    """Send the error in place of the batch, in this process and in those forked from it."""
    _QUEUE._on_queue_feeder_error = _send_error


@contextlib.contextmanager
def reporting_lost_batches() -> Iterator[None]:
    """Apply `report_lost_batches` to the loader processes that are forked inside the block."""
    before = vars(Queue)["_on_queue_feeder_error"]
    report_lost_batches()
    try:
        yield
    finally:
        _QUEUE._on_queue_feeder_error = before


def _send_error(queue: Queue[Any], error: Exception, item: Any) -> None:
    worker = get_worker_info()
    match item:
        case (int(index), batch) if worker and not isinstance(batch, ExceptionWrapper):
            cause = RuntimeError(f"A batch cannot be sent to the training process: {error}")
            where = f"in DataLoader worker process {worker.id}"
            wrapped = ExceptionWrapper((RuntimeError, cause, error.__traceback__), where)
            queue.put((index, wrapped))
        case _:
            _print_error(error, item)


def unchanged(value: Any) -> Any:
    return value


def like(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    """A loader of `dataset` that collates nothing, with the process settings of `loader`."""
    if loader.num_workers:
        parcel = _Parcel((dataset, partial(_start, loader.dataset, loader.worker_init_fn)))
        if not isinstance(dataset, IterDataPipe):  # torch splits those among the processes.
            dataset = (_Stream if isinstance(dataset, IterableDataset) else _Table)(parcel)
        settings |= {
            "num_workers": loader.num_workers,
            "worker_init_fn": parcel.start,
            "persistent_workers": loader.persistent_workers,
            "multiprocessing_context": loader.multiprocessing_context,
            "prefetch_factor": loader.prefetch_factor,
            "timeout": loader.timeout,
        }
    # With a generator of its own, starting an iterator draws nothing from the global one.
    return DataLoader(dataset, collate_fn=unchanged, generator=torch.Generator(), **settings)


def seeded(loader: DataLoader[Any], *key: int | str) -> DataLoader[Any]:
    assert loader.generator is not None
    loader.generator.manual_seed(mix(*key))
    return loader


class _Parcel:
    """What a loader process needs. One that is not forked gets the script's classes by value.

    A worker has those without the script that they are from, so no process could import them.
    """

    def __init__(self, contents: tuple[Any, Callable[[int], None]]) -> None:
        self.dataset, self._start = contents

    def start(self, number: int) -> None:
        self._start(number)

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        # With these, tensors go through shared memory, and locks and queues stay one.
        table = {**cloudpickle.Pickler.dispatch_table, **ForkingPickler(stream).dispatch_table}
        pickler = type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": table})
        pickler(stream).dump((self.dataset, self._start))
        return _opened, (stream.getvalue(),)


def _opened(data: bytes) -> _Parcel:
    return _Parcel(pickle.loads(data))


class _Table(Dataset[Any]):
    def __init__(self, parcel: _Parcel) -> None:
        self._parcel = parcel

    def __getitem__(self, index: Any) -> Any:
        return self._parcel.dataset[index]


class _Stream(IterableDataset[Any]):
    def __init__(self, parcel: _Parcel) -> None:
        self._parcel = parcel

    def __iter__(self) -> Iterator[Any]:
        samples: Iterator[Any] = iter(self._parcel.dataset)
        return samples


def _start(dataset: Any, users_own: Callable[[int], None] | None, number: int) -> None:
    # A signal to the whole process group must not take the data away before the run has saved.
    # The process still ends with its parent, which torch watches.
    os.setpgid(0, 0)
    report_lost_batches()
    # The user's code expects to find its own dataset here, not our wrapper.
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)
    if users_own is not None:
        users_own(number)
