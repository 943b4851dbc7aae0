"""Manages torch's default process group, for step functions that run their own collectives."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_is_ours = False  # Whether `start` made the default group, rather than torchrun or the user.
_end_lock = threading.Lock()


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


def end() -> None:
    """Destroy torch's default group if `start` created it. Any thread may call this.

    A collective that is waiting on the group then raises, or under NCCL returns garbage.
    """
    global _is_ours
    with _end_lock:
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
