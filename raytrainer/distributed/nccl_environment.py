"""Chooses the environment variables that say how torch and NCCL react to a failure.

torch reads most of them when it creates an NCCL back end. They replace the user's own values.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_EVERYWHERE = {
    # Otherwise a worker that finds an earlier failure's `exception_dump` key in the store is ended.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # Otherwise no watchdog reports errors, and the host waits for every collective.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # Otherwise the garbage of an aborted collective, or an fp16 overflow, breaks the device.
    "TORCH_NCCL_NAN_CHECK": "0",
    # Otherwise the watchdog keeps polling the store.
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}
# This is for workers that must outlive their peers.
FAULT_TOLERANT = _EVERYWHERE | {
    # Otherwise the watchdog kills the survivors of a failure. The second implies the first.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    # Otherwise it kills a worker before that can report its CUDA error.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Otherwise the heartbeat monitor kills a worker whose watchdog has stopped.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Otherwise the watchdog blocks all launches for a minute for each collective that has failed.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    # Otherwise each abort first writes a dump.
    "TORCH_NCCL_EXTRA_DUMP_ON_EXEC": "0",
    # Otherwise a launch may still be running on NCCL's own thread after it has returned.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",
    # Otherwise the first all-reduce connects lazily, and that cannot be aborted.
    "NCCL_RUNTIME_CONNECT": "0",
}
# A launcher restarts all workers once one has exited. So the watchdog must end a worker that is
# stuck, without first aborting a communicator that another thread may be using.
UNDER_LAUNCHER = _EVERYWHERE | {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "1",
}


@contextlib.contextmanager
def applied(*, outlives_peers: bool) -> Iterator[None]:
    """Set the variables during the block, in which the caller creates an NCCL back end."""
    variables = FAULT_TOLERANT if outlives_peers else UNDER_LAUNCHER
    before = {name: os.environ.get(name) for name in variables}
    changed = {name: value for name, value in before.items() if value != variables[name]}
    os.environ.update({name: variables[name] for name in changed})
    try:
        yield
    finally:
        for name, value in changed.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
