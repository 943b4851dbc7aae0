"""The default process group, for steps that use collectives; and guards against their hanging.

The guards use that group too. So a worker that fails frees the others, wherever they wait, by
destroying it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Feed
from raytrainer.errors import ConfigError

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
    global _ours
    if _ours and dist.is_initialized():
        _ours = False
        if dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()


def is_ours() -> bool:
    return _ours


def check_feed(feed: Feed, cut: Cut) -> None:
    """Refuse before the first step what would otherwise fail at the end of the epoch."""
    for lengths in feed.known_batches(cut):
        counts = [len(replace(cut, rank=rank).spans(lengths)) for rank in range(cut.size)]
        _check_counts(feed.name, counts)


def agree(name: str, halt: bool, pieces: int) -> bool:
    """Before a window. Returns whether any worker is to `halt`, in which case all do."""
    counts = _gather(-1 if halt else pieces)
    if -1 not in counts:
        _check_counts(name, counts)
    return -1 in counts


def check_all_or_none(left_out: bool) -> None:
    """Before a backward pass, which may hold collectives too."""
    if len(set(_gather(left_out))) > 1:
        raise ConfigError(
            "Under lockstep, a piece must be left out on all workers or on none. Instead of "
            "None or weight=0, return a loss multiplied by zero."
        )


def _gather(value: int) -> list[int]:
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return list(values.tolist())


def _check_counts(name: str, counts: Sequence[int]) -> None:
    if len(set(counts)) > 1:
        raise ConfigError(
            f"lockstep needs equally many pieces on every worker, but a step of {name} gives "
            f"them {list(counts)}. Set drop_last=True with a batch size that every worker gets "
            "a share of, or give all Shards the same length."
        )
