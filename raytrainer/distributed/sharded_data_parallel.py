"""Updates parameters of which each rank holds only a shard, under FSDP or tensor parallelism.

Most optimizers work element by element, and so update the shards. One that needs whole tensors, as
Muon does, gets them: each of its parameters has an owner, the rank that keeps the optimizer state,
updates the whole tensor and broadcasts it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import Peers, optimized_parameters, without_parameters


class ShardedDataParallel(DataParallel):
    """Steps the optimizers of a model whose `ModelLayout` shards its parameters."""

    shards_optimizer_state = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owners: dict[int, int] = {}  # Maps a parameter's id to its owner's world rank.
        self._loads = [0] * self.mesh.world.size  # The number of elements that each rank owns.
        self._checked_phases: set[int] = set()  # Their optimizer state was found shardable.

    @property
    def survives_worker_loss(self) -> bool:
        return False

    def owns(self, parameter: torch.Tensor) -> bool:
        return self._owner_of(parameter) in (None, self.mesh.world.rank)

    def saves(self, parameter: torch.Tensor) -> bool:
        if (owner := self._owner_of(parameter)) is not None:
            return owner == self.mesh.world.rank
        return self.layout.holds_first_copy(parameter)

    def has_sharded_state(self, parameter: torch.Tensor) -> bool:
        return self.layout.is_parameter_sharded(parameter) and self._owner_of(parameter) is None

    def apply_gradients(self, peers: Peers) -> None:
        """Step the optimizers, with whole tensors on their owners where an optimizer needs them."""
        layout, world = self.layout, self.mesh.world
        self._assign_owners()
        updated = optimized_parameters(peers.optimizers) if self._owners else []
        shards = [(p, p.data, p.grad) for p in updated if id(p) in self._owners and p.requires_grad]
        try:
            for parameter, data, gradient in shards:
                whole = layout.all_gather_parameter(parameter, data)
                total = (
                    None if gradient is None else layout.all_gather_parameter(parameter, gradient)
                )
                if self.owns(parameter):
                    parameter.grad, parameter.data = None, whole.to(data.device)
                    parameter.grad = None if total is None else total.to(data.device)
            # An optimizer may update even a parameter that has no gradient.
            others = {key for key, owner in self._owners.items() if owner != world.rank}
            with without_parameters(peers.optimizers, others):
                super().apply_gradients(peers)
            for parameter, data, _ in shards:
                shape = layout.full_shape(parameter)
                result = parameter.data if self.owns(parameter) else data.new_empty(shape)
                world.broadcast(result, self._owners[id(parameter)])
                data.copy_(layout.take_shard(parameter, result))
        finally:
            for parameter, data, gradient in shards:
                parameter.grad, parameter.data = None, data
                parameter.grad = gradient
        layout.adopt_replaced_data()
        if self.phase not in self._checked_phases:
            self._checked_phases.add(self.phase)
            self._check_state(peers)

    def _check_state(self, peers: Peers) -> None:
        """Raise if an optimizer keeps state that a checkpoint could not put together from shards.

        An optimizer may treat large tensors unlike those that it was tried on.
        """
        for optimizer in peers.optimizers:
            for parameter in filter(self.has_sharded_state, optimized_parameters([optimizer])):
                self.layout.wrap_shards(parameter, getattr(optimizer, "state", {}).get(parameter))

    def _owner_of(self, parameter: torch.Tensor) -> int | None:
        """Return the rank that updates the whole parameter, or None if each updates its shard."""
        if id(parameter) not in self._owners:
            self._assign_owners()
        return self._owners.get(id(parameter))

    def _assign_owners(self) -> None:
        """Give an owner to each sharded parameter that is updated whole, and has none yet.

        Parameters go, largest first and frozen ones last, to the rank that owns the least.
        """
        layout = self.layout

        def size(parameter: nn.Parameter) -> int:
            return math.prod(layout.full_shape(parameter))

        whole = optimized_parameters(self._optimizers[n] for n in layout.whole_tensor_optimizers)
        new = [p for p in whole if id(p) not in self._owners and layout.is_parameter_sharded(p)]
        for parameter in sorted(new, key=lambda p: (not p.requires_grad, -size(p))):
            owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
            self._loads[owner] += size(parameter)
