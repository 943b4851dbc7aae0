"""torch's default process group, for steps that use collectives of their own."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

_ours = False  # The default group is one that we made, not a launcher's or the user's.


def start(
    store: dist.Store, rank: int, size: int, nccl: bool, timeout: timedelta | None = None
) -> None:
    global _ours
    if not dist.is_initialized():
        backend = "nccl" if nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        _ours = True


def end() -> None:
    """Whatever waits on the group, on any worker, then raises."""
    global _ours
    if _ours and dist.is_initialized():
        _ours = False
        if dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()


def is_ours() -> bool:
    return _ours


def gather(value: int) -> list[int]:
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return list(values.tolist())
