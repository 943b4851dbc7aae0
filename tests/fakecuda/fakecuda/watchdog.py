"""Simulates the two threads of a `ProcessGroupNCCL`: its watchdog and its heartbeat monitor.

Both read their environment variables when the group is created, as torch's do.
"""

import atexit
import contextlib
import enum
import itertools
import os
import signal
import sys
import threading
import time

import torch.distributed as dist

DUMP_KEY = "exception_dump"
ErrorType = enum.Enum("ErrorType", ["SUCCESS", "COMM_ERROR"])

_group_numbers = itertools.count()
_should_dump = threading.Event()  # All groups of a process share it.


def crash(reason):
    """End the process at once, as an error in native code does."""
    print(reason, file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _setting(name, default):
    return int(os.environ.get(f"TORCH_NCCL_{name}", default))


class Watchdog:
    """Reports a group's failed collective, and ends the process if the settings say so."""

    def __init__(self, store):
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._store, self._stopped = store, threading.Event()
        self.error = ErrorType.SUCCESS
        self.lock = threading.Lock()  # Each launch needs it.
        self._runs = not _setting("BLOCKING_WAIT", 0)
        self._handling = _setting("ASYNC_ERROR_HANDLING", 3) or 3 * _setting("DESYNC_DEBUG", 0)
        self._rethrows = _setting("RETHROW_CUDA_ERRORS", 1)
        self._dump_seconds = 4 * _setting("WAIT_TIMEOUT_DUMP_MILSEC", 15_000) / 1000
        self._check_seconds = _setting("COORD_CHECK_MILSEC", 1000) / 1000
        self._heartbeat_seconds = _setting("HEARTBEAT_TIMEOUT_SEC", 480)
        self._kills = _setting("ENABLE_MONITORING", 1)
        if next(_group_numbers) == 0 and self._runs and _setting("DUMP_ON_TIMEOUT", 1):
            monitor = threading.Thread(target=self._monitor, daemon=True)
            monitor.start()
            # Python aborts if it exits while a thread is inside the store.
            atexit.register(lambda: (self.stop(), monitor.join(5)))

    def notice(self, abort):
        """Handle a failed collective on a thread. `abort` aborts its communicator."""
        if self._runs:
            threading.Thread(target=self._handle, args=[abort], daemon=True).start()

    def stop(self):
        self._stopped.set()

    def _handle(self, abort):
        with self.lock:
            with contextlib.suppress(dist.DistError):
                self._store.set(DUMP_KEY, "")
            _should_dump.set()
            self.error = ErrorType.COMM_ERROR
            time.sleep(self._dump_seconds)
        if self._handling in (1, 2):
            abort()
        if self._handling in (1, 3) and self._rethrows:
            crash("NCCL's watchdog has ended the process")

    def _monitor(self):
        while not self._stopped.wait(self._check_seconds):
            with contextlib.suppress(dist.DistError):
                if _should_dump.is_set() or self._store.check([DUMP_KEY]):
                    if not self._stopped.wait(self._heartbeat_seconds) and self._kills:
                        crash("NCCL's heartbeat monitor has ended the process")
                    return
