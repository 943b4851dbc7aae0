"""Sends nested state, which may hold large tensors, between ranks."""

from __future__ import annotations

from typing import Any

import torch

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.serialization import nested_state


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
