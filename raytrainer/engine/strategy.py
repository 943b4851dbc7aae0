"""The way from the workers' gradients to their new weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.engine.flat import BUCKET_BYTES
from raytrainer.engine.group import Group


class Peers:
    """What a strategy works with. Every worker must make the same collective calls in order."""

    def __init__(self, group: Group, model: nn.Module, optimizers: Sequence[Optimizer], step: int):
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


class Owned(Strategy):
    """Each parameter has one owner, who holds its optimizer state and shares the result."""

    replicated = False

    def __init__(self, spread: bool) -> None:
        self._spread = spread
        self._owners: dict[int, int] = {}
        self._loads: list[int] = []

    def reset(self, workers: int) -> None:
        self._owners, self._loads = {}, [0] * (workers if self._spread else 1)

    def owners(self, optimizers: Iterable[Optimizer]) -> dict[int, int]:
        """The owner of each parameter, by its id. Largest first evens the loads out."""
        new = [p for p in optimized(optimizers) if id(p) not in self._owners]
        for parameter in sorted(new, key=lambda p: (not p.requires_grad, -p.numel())):
            owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.numel()
        return self._owners

    def update(self, peers: Peers) -> None:
        owners = self.owners(peers.optimizers)
        updated = [(p, p.grad) for p in optimized(peers.optimizers) if p.grad is not None]
        by_owner = defaultdict(list)
        for parameter, _ in updated:
            by_owner[owners[id(parameter)]].append(parameter.detach())
            if owners[id(parameter)] != peers.rank:
                parameter.grad = None
        super().update(peers)
        for parameter, gradient in updated:
            parameter.grad = gradient
        for owner, tensors in sorted(by_owner.items()):
            broadcast_all(peers._group, tensors, owner)


def optimized(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())


def broadcast_all(group: Group, tensors: Sequence[torch.Tensor], source: int) -> None:
    """Broadcast many tensors, packing the small ones together."""
    if group.size == 1:
        return
    packs: dict[tuple[torch.dtype, torch.device], list[list[torch.Tensor]]] = defaultdict(list)
    room: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if not packs[kind] or tensor.nbytes > room[kind]:
            packs[kind].append([])
            room[kind] = BUCKET_BYTES
        packs[kind][-1].append(tensor)
        room[kind] -= tensor.nbytes
    for pack in (pack for found in packs.values() for pack in found):
        flat = torch.cat([t.reshape(-1) for t in pack]) if len(pack) > 1 else pack[0]
        group.broadcast(flat, source)
        if len(pack) > 1 and group.rank != source:
            parts = flat.split([tensor.numel() for tensor in pack])
            torch._foreach_copy_(pack, [p.view(t.shape) for p, t in zip(parts, pack, strict=True)])


BUILT_IN = ("ddp", "zero1", "main")


def make_strategy(choice: str | Strategy) -> Strategy:
    if isinstance(choice, Strategy):
        return choice
    return Strategy() if choice == "ddp" else Owned(spread=choice == "zero1")
