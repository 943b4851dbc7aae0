"""Manages a process group's NCCL communicators, which can be aborted without ending the process.

An aborted all-reduce returns normally, with garbage. So may the same all-reduce on a peer that has
not heard of the abort. Only a later exchange between the hosts proves that an all-reduce completed:
either `ProcessGroup.confirm_collectives`, or the exchange of `RankStatus` in each step.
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

# The environment for workers that must outlive their peers. Set it before NCCL starts.
FAULT_TOLERANT_ENV = {
    # Otherwise the watchdog kills the survivors of a failure.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Otherwise it kills a worker before that can report its CUDA error.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Otherwise the first all-reduce connects lazily, and that cannot be aborted.
    "NCCL_RUNTIME_CONNECT": "0",
}
_ABORT_SECONDS = 10.0


class NcclCommunicators:
    """Connects and aborts a group's NCCL communicator, and that of the default group."""

    def __init__(
        self,
        store: Callable[[], dist.Store],
        rank: int,
        size: int,
        timeout: timedelta,
        accelerator: Accelerator,
    ) -> None:
        backend: Any = dist.ProcessGroupNCCL
        options = backend.Options(is_high_priority_stream=True)
        options._timeout = timeout
        self.backend = backend(dist.PrefixStore("nccl", store()), rank, size, options)
        # This is a separate connection, since one that waits for a key blocks other calls.
        self._store = store()
        self._accelerator = accelerator
        self._abort_threads: list[threading.Thread] = []
        self._abort_lock = threading.Lock()

    def connect(self, backend: Any) -> None:
        """Connect an NCCL back end to the other ranks.

        Call this on a daemon thread, since it blocks forever if a peer is lost.
        """
        self._accelerator.set_current()
        backend.eager_connect_single_device(self._accelerator.device)
        if self._abort_lock.locked():  # An abort misses a communicator that is still connecting.
            backend.abort()

    def launch(self, collective: str, *arguments: Any) -> Any:
        """Launch the back end's named collective after the current stream, and return its work."""
        return getattr(self.backend, collective)(*arguments)

    def wait(self, work: Any) -> None:
        """Make the current stream wait for a launched collective. The host does not wait."""
        work.wait()

    def is_aborted_anywhere(self) -> bool:
        """Return whether any rank has aborted the group, or the rendezvous store is unreachable."""
        try:
            return self._abort_lock.locked() or self._store.check(["aborted"])
        except dist.DistError:
            return True

    def abort(self, *, notify_peers: bool) -> None:
        """Abort the NCCL communicators of this group and of torch's default group, once.

        With `notify_peers`, first record the abort in the rendezvous store for other ranks to see.
        Each communicator is aborted on its own thread, since an abort waits for all kernels,
        including those of the other communicator.
        """
        if not self._abort_lock.acquire(blocking=False):
            return
        if notify_peers:  # This must happen before any garbage can reach a peer.
            with contextlib.suppress(dist.DistError):
                self._store.set("aborted", "")
        for end in (self.backend.abort, default_group.end):
            thread = threading.Thread(
                target=self._run_abort, args=[end], name="raytrainer-abort", daemon=True
            )
            thread.start()
            self._abort_threads.append(thread)

    def close(self) -> None:
        """Abort the communicators, and wait a limited time for that to finish."""
        self.abort(notify_peers=False)
        for thread in self._abort_threads:
            thread.join(_ABORT_SECONDS)

    def _run_abort(self, end: Callable[[], None]) -> None:
        """Call `end`, which aborts an NCCL communicator, with this rank's device set as current."""
        # The next use of a broken device reports the error.
        with contextlib.suppress(RuntimeError):
            self._accelerator.set_current()
            end()
