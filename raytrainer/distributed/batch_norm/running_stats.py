"""Combines BatchNorm's running statistics when each batch of a step goes to a single rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.process_group import ProcessGroup

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """Chains the ranks' updates, as if each rank had begun where the one before it ended.

    An update is affine in the statistics that it starts from, so the ranks need not take turns.
    Create this before the step's passes.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = [
            layer for layer in layers if all(layer._buffers.get(n) is not None for n in _NAMES)
        ]
        self.buffers = BufferTracker.from_slots(
            [(layer._buffers, n) for layer in self._layers for n in _NAMES]
        )
        self._before = self.buffers.copy()

    def all_gather(self, group: ProcessGroup) -> None:
        """Give all ranks the running statistics that one process would have. A collective."""
        if not self._layers:
            return
        tensors = self.buffers.tensors()
        lengths = [tensor.numel() for tensor in tensors]
        by_rank = group.all_gather_object_fast(_flatten(tensors))
        before, *ranks = (
            np.split(flat, np.cumsum(lengths)) for flat in (_flatten(self._before), *by_rank)
        )
        chained = []
        for index, layer in enumerate(self._layers):
            span = slice(3 * index, 3 * index + 3)
            chained += _chain(layer.momentum, before[span], [rank[span] for rank in ranks])
        for tensor, values in zip(tensors, chained, strict=True):
            tensor.copy_(torch.from_numpy(values).to(tensor.dtype).view_as(tensor))


@np.errstate(all="ignore")
def _chain(momentum: float | None, before: list[Any], ranks: list[list[Any]]) -> list[Any]:
    """Apply each rank's updates of one layer in turn, and return its mean, variance and count."""
    origin, initial_count = np.stack(before[:2]), before[2]
    values, count = origin, initial_count
    for *moments, rank_count in ranks:
        if not (updates := rank_count - initial_count):
            continue
        if momentum is None:
            added = np.stack(moments) * rank_count - origin * initial_count
            values = (values * count + added) / (count + updates)
        else:
            values = np.stack(moments) + (1 - momentum) ** updates * (values - origin)
        count = count + updates
    return [*values, count]


def _flatten(tensors: list[torch.Tensor]) -> np.ndarray:
    """Concatenate tensors into one float64 array on the host."""
    return torch.cat([tensor.cpu().double().view(-1) for tensor in tensors]).numpy()
