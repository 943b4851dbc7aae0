"""Running statistics for a step whose batches are assigned whole, each to one rank."""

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
        self.buffers = BufferTracker.at(
            [(layer._buffers, n) for layer in self._layers for n in _NAMES]
        )
        self._before = self.buffers.copy()

    def all_gather(self, group: ProcessGroup) -> None:
        """Give every rank the statistics of one process. It is a collective."""
        if not self._layers:
            return
        tensors = self.buffers.tensors()
        lengths = [tensor.numel() for tensor in tensors]
        everyones = group.all_gather_object_fast(_flat(tensors))
        before, *ranks = (
            np.split(each, np.cumsum(lengths)) for each in (_flat(self._before), *everyones)
        )
        chained = []
        for index, layer in enumerate(self._layers):
            own = slice(3 * index, 3 * index + 3)
            chained += _chain(layer.momentum, before[own], [rank[own] for rank in ranks])
        for tensor, values in zip(tensors, chained, strict=True):
            tensor.copy_(torch.from_numpy(values).to(tensor.dtype).view_as(tensor))


@np.errstate(all="ignore")
def _chain(momentum: float | None, before: list[Any], ranks: list[list[Any]]) -> list[Any]:
    origin, counted = np.stack(before[:2]), before[2]
    values, count = origin, counted
    for *own, own_count in ranks:
        if not (updates := own_count - counted):
            continue
        if momentum is None:
            added = np.stack(own) * own_count - origin * counted
            values = (values * count + added) / (count + updates)
        else:
            values = np.stack(own) + (1 - momentum) ** updates * (values - origin)
        count = count + updates
    return [*values, count]


def _flat(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat([tensor.cpu().double().view(-1) for tensor in tensors]).numpy()
