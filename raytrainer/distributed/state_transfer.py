"""Sends nested state, which may hold large tensors, between ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor


def broadcast_state(group: ProcessGroup, state: Any, source: int, keep: bool = True) -> Any:
    """Return rank `source`'s `state` on all ranks. This is a collective.

    A receiver that passes `keep=False` takes part, but gets None.
    """
    if group.size == 1:
        return state
    data, tensors = nested_state.pack(state) if group.rank == source else (None, {})
    specs = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    data, specs = group.broadcast_object((data, specs), source)
    for name, (shape, dtype) in specs.items():
        tensor = tensors[name].cpu() if group.rank == source else torch.empty(shape, dtype=dtype)
        group.broadcast(tensor, source)
        if keep and group.rank != source:
            tensors[name] = tensor
    if group.rank == source:
        return state
    return nested_state.unpack(data, tensors) if keep else None


def gather_state(group: ProcessGroup, state: Any) -> list[Any]:
    """Return every rank's `state` on rank 0, and an empty list elsewhere. This is a collective.

    Rank 0's own state is not copied, and the other ranks' tensors arrive in host memory. The number
    of exchanges does not depend on the number of ranks.
    """
    data, tensors = nested_state.pack(None if group.rank == 0 else state)
    # A pickled tensor would take along all the storage that it is a view of.
    copies = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        for name, tensor in tensors.items()
    }
    raw = {n: (t.dtype, t.shape, t.view(-1).view(torch.uint8).numpy()) for n, t in copies.items()}
    if not (by_rank := group.gather_object((data, raw))):
        return []
    return [state, *(_unpack_raw(*packed) for packed in by_rank[1:])]


def _unpack_raw(data: Any, raw: Mapping[str, tuple[torch.dtype, torch.Size, np.ndarray]]) -> Any:
    """Rebuild a state from its packed data, and each tensor's dtype, shape and bytes."""
    tensors = {
        name: LazyTensor(dtype, tuple(shape), (ByteRange.of(array.data),)).read()
        for name, (dtype, shape, array) in raw.items()
    }
    return nested_state.unpack(data, tensors)
