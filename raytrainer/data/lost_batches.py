"""Raises an error where a loader process cannot hand over a batch, as when `/dev/shm` is full.

A thread of `multiprocessing` pickles each batch. If that fails, it prints the error and drops the
batch, and the `DataLoader` waits for it forever.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from multiprocessing.queues import Queue
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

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
