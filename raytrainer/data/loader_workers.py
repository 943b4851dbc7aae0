"""Starts `DataLoader` worker processes, and makes them report batches that they cannot send.

The processes get the settings of the user's `DataLoader`. In each, a `multiprocessing` thread
pickles the batches. If that fails, as when `/dev/shm` is full, the thread prints the error and
drops the batch, and the `DataLoader` would wait forever. We send the error in place of the batch.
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

from raytrainer.utils.seeding import derive_seed

_QUEUE: Any = Queue
_print_error = _QUEUE._on_queue_feeder_error


def report_lost_batches() -> None:
    """Make a `DataLoader` raise, instead of hang, if a worker process cannot pickle a batch.

    This patches `multiprocessing.Queue` in this process, and so in its later forks, to send the
    error in place of the batch.
    """
    _QUEUE._on_queue_feeder_error = _send_error


@contextlib.contextmanager
def reporting_lost_batches() -> Iterator[None]:
    """Make `DataLoader` processes forked in the `with` block report batches they cannot pickle.

    The `DataLoader` then raises the error, instead of waiting forever for the batch.
    """
    original = vars(Queue)["_on_queue_feeder_error"]
    report_lost_batches()
    try:
        yield
    finally:
        _QUEUE._on_queue_feeder_error = original


def _send_error(queue: Queue[Any], error: Exception, item: Any) -> None:
    """Send the error in place of a batch that a `DataLoader` worker process could not pickle.

    The training process then raises it. An error for any other queue item is printed as usual.
    """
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
    """Return `value` as it is, for use as a `collate_fn` that does nothing."""
    return value


def uncollated_loader(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    """Return a non-collating `DataLoader` over `dataset` with the process settings of `loader`."""
    if loader.num_workers:
        payload = _WorkerPayload(
            (dataset, partial(_init_worker, loader.dataset, loader.worker_init_fn))
        )
        if not isinstance(dataset, IterDataPipe):  # torch splits those among the processes.
            dataset = (_IterableProxy if isinstance(dataset, IterableDataset) else _MapStyleProxy)(
                payload
            )
        settings |= {
            "num_workers": loader.num_workers,
            "worker_init_fn": payload.init_worker,
            "persistent_workers": loader.persistent_workers,
            "multiprocessing_context": loader.multiprocessing_context,
            "prefetch_factor": loader.prefetch_factor,
            "timeout": loader.timeout,
        }
    # With a generator of its own, starting an iterator draws nothing from the global one.
    return DataLoader(dataset, collate_fn=unchanged, generator=torch.Generator(), **settings)


def seed_loader(loader: DataLoader[Any], *key: int | str) -> DataLoader[Any]:
    """Seed the `generator` of a `DataLoader` from the values in `key`, and return the loader.

    The loader must have a generator of its own, as those from `uncollated_loader` do.
    """
    assert loader.generator is not None
    loader.generator.manual_seed(derive_seed(*key))
    return loader


class _WorkerPayload:
    """Carries the dataset and the `worker_init_fn` into a `DataLoader` worker process.

    For a process that is not forked, both are pickled with cloudpickle, so that classes from the
    user's script travel by value. The process could not import those classes, since the Ray worker
    that starts it does not have the script.
    """

    def __init__(self, contents: tuple[Any, Callable[[int], None]]) -> None:
        self.dataset, self._init_fn = contents

    def init_worker(self, worker_id: int) -> None:
        """Initialize a loader process. This is the `DataLoader`'s `worker_init_fn`."""
        self._init_fn(worker_id)

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        # With these reducers, tensors go through shared memory, and locks and queues stay shared.
        table = {**cloudpickle.Pickler.dispatch_table, **ForkingPickler(stream).dispatch_table}
        pickler = type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": table})
        pickler(stream).dump((self.dataset, self._init_fn))
        return _unpickle_payload, (stream.getvalue(),)


def _unpickle_payload(data: bytes) -> _WorkerPayload:
    """Unpickle the dataset and `worker_init_fn` in a `DataLoader` worker that was not forked."""
    return _WorkerPayload(pickle.loads(data))


class _MapStyleProxy(Dataset[Any]):
    """Stands in for a map-style dataset, so that it reaches `DataLoader` workers by cloudpickle.

    Indexing is forwarded to the real dataset, which a `_WorkerPayload` holds and pickles.
    """

    def __init__(self, payload: _WorkerPayload) -> None:
        self._payload = payload

    def __getitem__(self, index: Any) -> Any:
        return self._payload.dataset[index]


class _IterableProxy(IterableDataset[Any]):
    """Stands in for an iterable dataset, so that it reaches `DataLoader` workers by cloudpickle.

    Iteration is forwarded to the real dataset, which a `_WorkerPayload` holds and pickles.
    """

    def __init__(self, payload: _WorkerPayload) -> None:
        self._payload = payload

    def __iter__(self) -> Iterator[Any]:
        samples: Iterator[Any] = iter(self._payload.dataset)
        return samples


def _init_worker(dataset: Any, user_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Set up a new `DataLoader` worker process, and then call the user's `worker_init_fn`.

    The process leaves its parent's OS process group, and will report any batch that it cannot
    pickle. Its `get_worker_info().dataset` becomes `dataset`, the user's own, instead of a wrapper.
    """
    # A signal to the whole process group must not take the data away before the run has saved.
    # The process still ends with its parent, which torch watches.
    os.setpgid(0, 0)
    report_lost_batches()
    # The user's code expects to find its own dataset here, not our wrapper.
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)
    if user_init_fn is not None:
        user_init_fn(worker_id)
