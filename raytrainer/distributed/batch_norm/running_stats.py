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
    """Combines the ranks' updates of BatchNorm's running statistics, as if they had run in turn.

    An update is affine in the statistics that it starts from, so the ranks can run in parallel.
    Create this before the step's forward passes.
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
        """Merge the ranks' updates of BatchNorm's running statistics. This is a collective.

        Every rank's layers end up with the statistics that one process would have after running all
        the ranks' batches in turn.
        """
        if not self._layers:
            return
        tensors = self.buffers.tensors()
        lengths = [tensor.numel() for tensor in tensors]
        by_rank = group.all_gather_object(_flatten(tensors))
        before, *after_by_rank = (
            np.split(flat, np.cumsum(lengths)) for flat in (_flatten(self._before), *by_rank)
        )
        chained = []
        for index, layer in enumerate(self._layers):
            span = slice(3 * index, 3 * index + 3)
            chained += _chain(
                layer.momentum, before[span], [after[span] for after in after_by_rank]
            )
        for tensor, values in zip(tensors, chained, strict=True):
            tensor.copy_(torch.from_numpy(values).to(tensor.dtype).view_as(tensor))


@np.errstate(all="ignore")
def _chain(momentum: float | None, before: list[Any], after_by_rank: list[list[Any]]) -> list[Any]:
    """Return a BatchNorm layer's running statistics as if the ranks had updated them in turn.

    In fact every rank started from `before`, and ended at its entry of `after_by_rank`. These and
    the result each hold the running mean, the running variance and the number of batches.
    """
    origin, initial_count = np.stack(before[:2]), before[2]
    values, count = origin, initial_count
    for *moments, rank_count in after_by_rank:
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
