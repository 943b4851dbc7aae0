"""Implements the `"zero1"` and `"main"` strategies, which shard the optimizer state.

`"zero1"` spreads that state over all ranks, and `"main"` keeps all of it on rank 0.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import Peers, optimized_parameters


class Zero1(DataParallel):
    """Implements ZeRO-1, by giving each parameter's optimizer state to one rank, its owner.

    The owner updates the parameter, and broadcasts the result. Only the first `owners` ranks own
    parameters.
    """

    shards_optimizer_state = True

    def __init__(self, *arguments: Any, owners: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owners: dict[int, int] = {}  # Maps a parameter's id to its owner's rank.
        self._loads = [0] * owners  # The number of elements that each owner updates.

    @property
    def survives_worker_loss(self) -> bool:
        return False

    def owns(self, parameter: torch.Tensor) -> bool:
        if id(parameter) not in self._owners:
            self._assign_owners()
        return self._owners.get(id(parameter), 0) == self.mesh.gradient.rank

    def saves(self, parameter: torch.Tensor) -> bool:
        return self.owns(parameter)

    def _assign_owners(self) -> None:
        """Give each parameter that has no owner yet a rank that will hold its optimizer state.

        Parameters go, largest first and frozen ones last, to the rank that owns the fewest elements
        so far.
        """
        unowned = [p for p in optimized_parameters(self._optimizers) if id(p) not in self._owners]
        for parameter in sorted(unowned, key=lambda p: (not p.requires_grad, -p.numel())):
            owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.numel()

    def apply_gradients(self, peers: Peers) -> None:
        """Step the optimizers on this rank's own parameters, and broadcast each from its owner."""
        updated = [
            (p, p.grad) for p in optimized_parameters(self._optimizers) if p.grad is not None
        ]
        for parameter, _ in updated:
            if not self.owns(parameter):
                parameter.grad = None
        super().apply_gradients(peers)
        by_owner = defaultdict(list)  # Only now, since an optimizer may assign to `data`.
        for parameter, gradient in updated:
            parameter.grad = gradient
            by_owner[self._owners[id(parameter)]].append(parameter.detach())
        self.mesh.gradient.broadcast_from_owners(by_owner)
