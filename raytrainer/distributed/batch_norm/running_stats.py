"""Combines BatchNorm's running statistics when each batch of a step goes to a single rank."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.distributed.buffers import BufferTracker

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningUpdate(NamedTuple):
    """Holds how some consecutive ranks, run in turn, change BatchNorm's running statistics.

    They turn a deviation `d` from the step's initial statistics into `decay * d + shift`. For a
    cumulative average (`momentum=None`), the statistics count times their number of batches.
    """

    lengths: list[int]  # The number of values in each buffer.
    decays: np.ndarray  # One for each buffer.
    shifts: np.ndarray  # One for each value.

    @np.errstate(all="ignore")
    def merge(self, higher: RunningUpdate) -> RunningUpdate:
        """Return the effect of this update followed by `higher`."""
        shifts = np.repeat(higher.decays, self.lengths) * self.shifts + higher.shifts
        return RunningUpdate(self.lengths, self.decays * higher.decays, shifts)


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

    @np.errstate(all="ignore")
    def local_update(self) -> RunningUpdate | None:
        """Return how this rank has changed the statistics, or None if it has not.

        This waits for the device.
        """
        decays, shifts, has_changed = [], [], False
        by_layer = zip(self._layers, self._initial, _by_layer(self.buffers.tensors()), strict=True)
        for layer, (*origins, initial_count), (*moments, count) in by_layer:
            updates = (count - initial_count).item()
            has_changed |= bool(updates)
            for origin, values in zip(origins, moments, strict=True):
                if not updates:
                    shifts.append(np.zeros_like(origin))
                elif layer.momentum is None:
                    shifts.append(values * count - origin * initial_count)
                else:
                    shifts.append(values - origin)
            shifts.append(count - initial_count)
            decay = (1.0 - (layer.momentum or 0.0)) ** max(updates, 0)
            decays += [decay, decay, 1.0]
        if not has_changed:
            return None
        return RunningUpdate(list(map(len, shifts)), np.array(decays), np.concatenate(shifts))

    @np.errstate(all="ignore")
    def apply(self, update: RunningUpdate) -> None:
        """Set the statistics to their initial values changed by `update`, that of all ranks."""
        shifts, results = np.split(update.shifts, np.cumsum(update.lengths)), []
        for index, (layer, initial) in enumerate(zip(self._layers, self._initial, strict=True)):
            (*origins, initial_count), updates = initial, shifts[3 * index + 2]
            count = initial_count + updates
            for origin, shift in zip(origins, shifts[3 * index : 3 * index + 2], strict=True):
                is_cumulative = layer.momentum is None and updates
                results.append(
                    (origin * initial_count + shift) / count if is_cumulative else origin + shift
                )
            results.append(count)
        for tensor, values in zip(self.buffers.tensors(), results, strict=True):
            tensor.copy_(torch.from_numpy(values).to(tensor.dtype).view_as(tensor))

    @cached_property
    def _initial(self) -> list[list[np.ndarray]]:
        """Return each layer's statistics from before the step, on the host."""
        return _by_layer(self._before)


def _by_layer(tensors: list[torch.Tensor]) -> list[list[np.ndarray]]:
    """Return each layer's mean, variance and number of batches, as float64 arrays on the host."""
    arrays = [tensor.cpu().double().view(-1).numpy() for tensor in tensors]
    return [arrays[start : start + 3] for start in range(0, len(arrays), 3)]
