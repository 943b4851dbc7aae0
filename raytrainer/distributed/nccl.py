"""Manages a process group's NCCL communicators, which can be aborted without ending the process.

An aborted all-reduce returns normally, with garbage. So may the same all-reduce on a peer that has
not heard of the abort. Only a later exchange between the hosts proves that an all-reduce completed:
either `ProcessGroup.confirm_collectives`, or the exchange of `RankStatus` in each step.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from raytrainer.distributed import default_group, nccl_environment
from raytrainer.distributed.nccl_launch import AbortGuard, LaunchQueue
from raytrainer.distributed.rendezvous import IsolatedStore, Rendezvous
from raytrainer.utils.device import Accelerator

_ABORT_SECONDS = 10.0
_ERROR_POLL_SECONDS = 0.1  # torch's watchdog asks NCCL for errors this often.


class NcclCommunicators:
    """Connects and aborts a group's NCCL communicator, and that of the default group.

    A thread calls `on_error`, which must abort the group, if NCCL reports an error. NCCL itself
    would leave its kernels waiting.
    """

    def __init__(
        self, rendezvous: Rendezvous, accelerator: Accelerator, on_error: Callable[[], None]
    ) -> None:
        backend: Any = dist.ProcessGroupNCCL
        options = backend.Options(is_high_priority_stream=True)
        options.config.blocking = 1
        # torch does not keep the Python side of a store alive.
        self._backend_store = IsolatedStore(dist.PrefixStore("nccl", rendezvous.store()))
        with nccl_environment.applied(outlives_peers=rendezvous.outlives_peers):
            self.backend = backend(self._backend_store, rendezvous.rank, rendezvous.size, options)
        self.backend.set_timeout(rendezvous.timeout)
        # This is a separate connection, since one that waits for a key blocks other calls.
        self._store = rendezvous.store()
        self._rendezvous, self._accelerator = rendezvous, accelerator
        self._guard = AbortGuard()
        self._queue = LaunchQueue(self._guard)
        self._backends, self._guards = [self.backend], [self._guard]
        self._abort_threads: list[threading.Thread] = []
        self._abort_lock = threading.Lock()
        self._aborted = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch_for_errors, args=[on_error], name="raytrainer-nccl", daemon=True
        )
        self._watcher.start()

    def start_default_group(self, store: dist.Store) -> Any:
        """Create torch's default group, and return its NCCL back end, which is not connected."""
        rendezvous = self._rendezvous
        with nccl_environment.applied(outlives_peers=rendezvous.outlives_peers):
            default_group.start(store, rendezvous.rank, rendezvous.size, "nccl", rendezvous.timeout)
        self._guards.append(default_group.guard_collectives())
        world: Any = dist.group.WORLD
        backend = world._get_backend(self._accelerator.device)
        # Under `TORCH_DISTRIBUTED_DEBUG=DETAIL`, torch wraps the back end.
        self._backends.append(backend := getattr(backend, "wrapped_pg", backend))
        return backend

    def connect(self, backend: Any) -> None:
        """Connect an NCCL back end to the other ranks.

        Call this on a daemon thread, since it blocks forever if a peer is lost.
        """
        self._accelerator.set_current()
        backend.eager_connect_single_device(self._accelerator.device)
        if self._aborted.is_set():  # An abort misses a communicator that is still connecting.
            backend.abort()

    def launch(self, collective: str, *arguments: Any) -> Any:
        """Launch the back end's named collective after the current stream, and return its work.

        The host blocks if it is dozens of collectives ahead of the device, until an abort at most.
        """
        return self._queue.launch(partial(getattr(self.backend, collective), *arguments))

    def wait(self, work: Any) -> None:
        """Make the current stream wait for a launched collective. The host does not wait."""
        self._queue.wait(work)

    def has_failed(self) -> bool:
        """Return whether NCCL has reported a network error or a timeout to this rank."""
        return any(guard.has_failed for guard in self._guards) or any(
            backend.get_error().name != "SUCCESS" for backend in self._backends
        )

    def is_aborted_anywhere(self) -> bool:
        """Return whether any rank has aborted the group, or this one is about to.

        An unreachable rendezvous store counts as an abort.
        """
        try:
            return self._aborted.is_set() or self.has_failed() or self._store.check(["aborted"])
        except dist.DistError:
            return True

    def abort(self, *, notify_peers: bool) -> None:
        """Abort the NCCL communicators of this group and of torch's default group, once.

        With `notify_peers`, first record the abort in the rendezvous store for other ranks to see.
        Each communicator is aborted on its own thread, since an abort waits for all kernels,
        including those of the other communicator.
        """
        with self._abort_lock:  # A second caller must find the threads started.
            if self._aborted.is_set():
                return
            self._aborted.set()
            if notify_peers:  # This must happen before any garbage can reach a peer.
                with contextlib.suppress(dist.DistError):
                    self._store.set("aborted", "")
            for end in (self._abort_backend, default_group.end):
                thread = threading.Thread(
                    target=self._run_abort, args=[end], name="raytrainer-abort", daemon=True
                )
                thread.start()
                self._abort_threads.append(thread)

    def close(self) -> None:
        """Abort the communicators, and wait a limited time for that to finish."""
        self.abort(notify_peers=False)
        for thread in (*self._abort_threads, self._watcher):
            thread.join(_ABORT_SECONDS)

    def _watch_for_errors(self, on_error: Callable[[], None]) -> None:
        """Call `on_error` if NCCL reports an error before the group is aborted."""
        while not self._aborted.wait(_ERROR_POLL_SECONDS):
            if self.has_failed():
                on_error()

    def _abort_backend(self) -> None:
        """Abort this group's communicator, once no thread is inside it."""
        self._guard.close()
        self.backend.abort()

    def _run_abort(self, end: Callable[[], None]) -> None:
        """Call `end`, which aborts an NCCL communicator, with this rank's device set as current."""
        # The next use of a broken device reports the error.
        with contextlib.suppress(RuntimeError):
            self._accelerator.set_current()
            end()
