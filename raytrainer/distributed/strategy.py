"""Defines `Strategy`, the extension point that turns the workers' gradients into new weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.process_group import ProcessGroup


class Peers:
    """Gives a `Strategy` the model, the optimizers and collectives over the workers.

    Every worker must make the same collective calls in the same order.

    Attributes:
        rank: This worker's rank, from 0.
        world_size: The number of workers.
        model: This worker's copy of the model.
        optimizers: The optimizers to step in `update`, and all optimizers in `agree`.
        step: The number of the step, from 1.
    """

    def __init__(
        self, group: ProcessGroup, model: nn.Module, optimizers: Sequence[Optimizer], step: int
    ):
        self._group = group
        self.rank, self.world_size = group.rank, group.size
        self.model, self.optimizers = model, optimizers
        self.step = step

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a tensor over all workers.

        Args:
            tensor: This worker's term, which is overwritten with the sum.
        """
        dense = tensor.detach().contiguous()
        self._group.all_reduce(dense)
        tensor.detach().copy_(dense)

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Copy one worker's tensor to all workers.

        Args:
            tensor: The tensor to send, or to overwrite on the other workers.
            source: The rank of the worker that sends.
        """
        self._group.broadcast(tensor, source)


class Strategy:
    """Applies each step's gradients. Subclass it to change how workers update their weights.

    The base class is `"ddp"`: every worker steps every optimizer.

    Attributes:
        shares_gradients: Whether `update` finds the mean gradient over all workers, or only
            over this worker's own samples.
        replicated: Whether all workers hold the same state after every step. If not, losing a
            worker sends the others back to the last checkpoint.
    """

    shares_gradients = True
    replicated = True

    def update(self, peers: Peers) -> None:
        """Apply the gradients, which are already averaged, clipped and known to be finite.

        Args:
            peers: The model, the optimizers to step, and the collectives.
        """
        for optimizer in peers.optimizers:
            optimizer.step()

    def agree(self, peers: Peers) -> None:
        """Make the workers' weights equal, for example by averaging them.

        Override this if `update` lets the weights drift apart. By default it does nothing. It is
        called before validating, saving, a change of workers and the end of training.

        Args:
            peers: The model, the optimizers and the collectives.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the strategy's state. That of rank 0 is saved with the run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the strategy's state.

        Args:
            state: What `state_dict` returned.
        """


def optimized_parameters(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    """Return the parameters of these optimizers, each once and in order."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())


@contextlib.contextmanager
def without_parameters(optimizers: Iterable[Optimizer], ids: Collection[int]) -> Iterator[None]:
    """Take the parameters with these ids out of the optimizers' groups, until the block ends."""
    lists = [group["params"] for item in optimizers for group in item.param_groups] if ids else []
    before = [list(members) for members in lists]
    try:
        for members in lists:
            members[:] = [parameter for parameter in members if id(parameter) not in ids]
        yield
    finally:
        for members, original in zip(lists, before, strict=True):
            members[:] = original
