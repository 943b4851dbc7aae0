"""Keeps ranks from timing out in a collective while another rank is still reading from storage."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Iterator

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.storage.read_progress import on_read_progress

_INTERVAL_SECONDS = 1.0


@contextlib.contextmanager
def sync_reads(group: ProcessGroup) -> Iterator[None]:
    """Leave the block together on all ranks. This is a collective, and the block must have none.

    The ranks that are done wait in a series of all-reduces, which the others join about once a
    second while their reads advance. So a collective times out only if a read has stopped.
    """
    due = time.monotonic() + _INTERVAL_SECONDS

    def join_if_due() -> None:
        nonlocal due
        if time.monotonic() >= due:
            group.all_reduce_object(False, operator.and_)
            due = time.monotonic() + _INTERVAL_SECONDS

    def wait_for_all() -> None:
        while not group.all_reduce_object(True, operator.and_):
            pass

    try:
        with on_read_progress(join_if_due):
            yield
    except Exception:  # After a `GroupBrokenError` there is nothing to wait for.
        wait_for_all()
        raise
    wait_for_all()
