"""Manages torch's default process group, for step functions that run their own collectives."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from raytrainer.distributed.nccl_launch import AbortGuard, LaunchQueue

# These are the methods of torch's `ProcessGroup` that launch, in any supported version.
_COLLECTIVES = """
    allreduce allreduce_coalesced reduce broadcast barrier gather gather_single gather_into_tensor
    allgather _allgather_base all_gather_single allgather_coalesced all_gather_single_coalesced
    allgather_into_tensor_coalesced scatter reduce_scatter _reduce_scatter_base
    reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
    alltoall alltoall_base all_to_all_single
"""
_POINT_TO_POINT = ("send", "recv")

_is_ours = False  # Whether `start` made the default group, rather than torchrun or the user.
_end_lock = threading.Lock()
_guard: AbortGuard | None = None
_unpatch = contextlib.ExitStack()


def start(
    store: dist.Store, rank: int, size: int, backend: str, timeout: timedelta | None = None
) -> None:
    """Initialize torch's default process group, unless it already exists.

    Under Gloo this blocks until the other ranks have joined. Under NCCL it does not wait for them.
    """
    global _is_ours
    if not dist.is_initialized():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        _is_ours = True


def guard_collectives() -> AbortGuard:
    """Make `end` safe while another thread calls the functions of `torch.distributed`.

    Until then, the methods of torch's process groups launch through the returned guard. This also
    covers the groups that the user's code creates, which `end` aborts too.
    """
    global _guard
    _guard = guard = AbortGuard()
    queues: dict[Any, LaunchQueue] = defaultdict(partial(LaunchQueue, guard))

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            launch = partial(method, group, *args, **kwargs)
            if name in _POINT_TO_POINT:  # It may finish only after later ones are launched.
                return guard.call(launch)
            # torch would launch a synchronous collective on the caller's stream, which may be full.
            synchronous = [a for a in (*args, *kwargs.values()) if not getattr(a, "asyncOp", True)]
            for options in synchronous:
                options.asyncOp = True
            work = queues[group].launch(launch)
            if synchronous:
                queues[group].wait(work)
            return work

        return call

    group_class = type(dist.group.WORLD)
    for name in (*_COLLECTIVES.split(), *_POINT_TO_POINT):
        if name in vars(group_class):
            _unpatch.callback(setattr, group_class, name, vars(group_class)[name])
            setattr(group_class, name, guarded(name, getattr(group_class, name)))
    return guard


def end() -> None:
    """Destroy torch's default group if `start` created it. Any thread may call this.

    A collective that is waiting on the group then raises, or under NCCL returns garbage.
    """
    global _is_ours, _guard
    with _end_lock, _unpatch:
        if _guard is not None:
            _guard.close()
            _guard = None
        if _is_ours and dist.is_initialized():
            _is_ours = False
            if uses_nccl():
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()


def is_ours() -> bool:
    """Return whether raytrainer created torch's default group, rather than torchrun or the user."""
    return _is_ours


def uses_nccl() -> bool:
    """Return whether a default group exists and has an NCCL back end."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


def nccl_collective_count() -> int | None:
    """Return how many collectives this rank has started on the default group, if it uses NCCL."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() if world and uses_nccl() else None


def all_gather_int(value: int) -> list[int]:
    """Return every rank's `value`. This is a collective on the default group."""
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return list(values.tolist())
