"""Implements the `"zero1"` and `"main"` strategies, which shard the optimizer state."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import Peers, optimized_parameters


class Zero1(DataParallel):
    """Gives each parameter one owner, which holds its optimizer state, updates and broadcasts it.

    Only the first `owners` ranks own parameters.
    """

    shards_optimizer_state = True

    def __init__(self, *arguments: Any, owners: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owners: dict[int, int] = {}  # By the parameter's id.
        self._loads = [0] * owners

    @property
    def survives_worker_loss(self) -> bool:
        return False

    def owns(self, parameter: torch.Tensor) -> bool:
        if id(parameter) not in self._owners:
            self._assign_owners()
        return self._owners.get(id(parameter), 0) == self.mesh.data.rank

    def saves(self, parameter: torch.Tensor) -> bool:
        return self.owns(parameter)

    def _assign_owners(self) -> None:
        """Assign each unowned parameter, largest first, to the rank with the fewest elements."""
        unowned = [p for p in optimized_parameters(self._optimizers) if id(p) not in self._owners]
        for parameter in sorted(unowned, key=lambda p: (not p.requires_grad, -p.numel())):
            owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.numel()

    def apply_gradients(self, peers: Peers) -> None:
        updated = [
            (p, p.grad) for p in optimized_parameters(self._optimizers) if p.grad is not None
        ]
        by_owner = defaultdict(list)
        for parameter, _ in updated:
            if not self.owns(parameter):
                parameter.grad = None
            by_owner[self._owners[id(parameter)]].append(parameter.detach())
        super().apply_gradients(peers)
        for parameter, gradient in updated:
            parameter.grad = gradient
        self.mesh.data.broadcast_from_owners(by_owner)
