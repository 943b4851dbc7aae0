"""One generation's NCCL communicators, which can be given up without ending the process.

A sum that is aborted ends like any other, with garbage. So may the same sum on a neighbour, which
has heard of no abort. `Group.confirm` and the step's vote are what prove a sum whole.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raytrainer.distributed import default_group
from raytrainer.utils.device import Accelerator

# For workers that are to outlive their peers. Set it before the first communicator is made.
SURVIVING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # Else the watchdog kills the survivors of a failure,
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # and a worker that could have named its fault.
    "NCCL_RUNTIME_CONNECT": "0",  # Else the first sum waits for links, where no abort reaches.
}
_ABORT_SECONDS = 10.0


class NcclCommunicators:
    def __init__(
        self,
        store: Callable[[], dist.Store],
        rank: int,
        size: int,
        timeout: timedelta,
        kind: Accelerator,
    ) -> None:
        backend: Any = dist.ProcessGroupNCCL
        options = backend.Options(is_high_priority_stream=True)
        options._timeout = timeout
        self.backend = backend(dist.PrefixStore("nccl", store()), rank, size, options)
        self._store = store()  # A connection of its own: one that waits for a key answers nobody.
        self._kind = kind
        self._aborts: list[threading.Thread] = []
        self._once = threading.Lock()

    def connect(self, backend: Any) -> None:
        """It blocks for good if a peer is lost, so call it on a thread that can be left behind."""
        self._kind.set_current()
        backend.eager_connect_single_device(self._kind.device)
        if self._once.locked():  # An abort misses a communicator that is still connecting.
            backend.abort()

    def is_aborted_anywhere(self) -> bool:
        try:
            return self._once.locked() or self._store.check(["aborted"])
        except dist.DistError:
            return True

    def abort(self, *, tell: bool) -> None:
        """Each has a thread, since an abort waits for all kernels, also the other's."""
        if not self._once.acquire(blocking=False):
            return
        if tell:  # Before any garbage can reach a neighbour.
            with contextlib.suppress(dist.DistError):
                self._store.set("aborted", "")
        for end in (self.backend.abort, default_group.end):
            thread = threading.Thread(
                target=self._end, args=[end], name="raytrainer-abort", daemon=True
            )
            thread.start()
            self._aborts.append(thread)

    def close(self) -> None:
        self.abort(tell=False)
        for thread in self._aborts:
            thread.join(_ABORT_SECONDS)

    def _end(self, end: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # Whoever next uses a broken device hears of it.
            self._kind.set_current()
            end()
