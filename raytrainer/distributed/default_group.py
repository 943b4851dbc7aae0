"""torch's default process group, for steps that use collectives of their own."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_ours = False  # The default group is one that we made, not a launcher's or the user's.
_ending = threading.Lock()


def start(
    store: dist.Store, rank: int, size: int, backend: str, timeout: timedelta | None = None
) -> None:
    """Gloo waits here for the others. NCCL does not."""
    global _ours
    if not dist.is_initialized():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        _ours = True


def end() -> None:
    """From any thread. Whoever waits on the group then raises, or under NCCL gets garbage."""
    global _ours
    with _ending:
        if _ours and dist.is_initialized():
            _ours = False
            if uses_nccl():
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()


def is_ours() -> bool:
    return _ours


def uses_nccl() -> bool:
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


def nccl_collectives() -> int | None:
    """How many this worker has started."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() if world and uses_nccl() else None


def all_gather_int(value: int) -> list[int]:
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return list(values.tolist())
