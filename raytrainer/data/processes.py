"""Loader processes, started the way the user's own `DataLoader` would start them."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe

from raytrainer.data.lost_batches import report_lost_batches
from raytrainer.data.seeding import mix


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
