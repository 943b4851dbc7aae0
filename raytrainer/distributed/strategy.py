"""The way from the workers' gradients to their new weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.process_group import ProcessGroup


class Peers:
    """What a strategy works with. Every worker must make the same collective calls in order."""

    def __init__(
        self, group: ProcessGroup, model: nn.Module, optimizers: Sequence[Optimizer], step: int
    ):
        self._group = group
        self.rank, self.world_size = group.rank, group.size
        self.model, self.optimizers = model, optimizers
        self.step = step  # From 1.

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` with its sum over all workers."""
        dense = tensor.detach().contiguous()
        self._group.all_reduce(dense)
        tensor.detach().copy_(dense)

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Replace `tensor` with that of the worker `source`."""
        self._group.broadcast(tensor, source)


class Strategy:
    """As it stands this is `"ddp"`: every worker updates everything. Subclass it for your own.

    Attributes:
        shares_gradients: Whether `update` finds the mean gradient over all workers, or only
            over this worker's own samples.
        replicated: Whether all workers hold the same state after every step. If not, losing a
            worker sends the others back to the last checkpoint.
    """

    shares_gradients = True
    replicated = True

    def update(self, peers: Peers) -> None:
        """Apply the gradients, which are already averaged, clipped and known to be finite."""
        for optimizer in peers.optimizers:
            optimizer.step()

    def agree(self, peers: Peers) -> None:
        """Give all workers the same weights. Called before validating, saving and ending."""

    def state_dict(self) -> dict[str, Any]:
        """Worker 0's is saved with the run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` returned."""


def optimized(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())
