"""One worker's rows of a parameter, and the collectives on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup


class ParameterShard:
    """As `fully_shard` cuts it: equal runs of rows, of which the last are short or empty."""

    def __init__(
        self, name: str, parameter: nn.Parameter, number: int, group: ProcessGroup
    ) -> None:
        self.name, self.parameter, self.number = name, parameter, number
        self.shape = tuple(parameter.shape)
        run = -(-self.shape[0] // group.size)
        self.rows = slice(
            *(min(run * rank, self.shape[0]) for rank in (group.rank, group.rank + 1))
        )
        self.room = run * math.prod(self.shape[1:])  # In a collective, with its padding.
        self.data = parameter.detach()  # A plain tensor also while the parameter is lent.
        self.gradient: torch.Tensor | None = None  # What is not in `parameter.grad` yet.
        self.is_summed = True  # Else its gradient is dropped in the backward pass that runs.

    def hold(self, rows: torch.Tensor) -> None:
        self.parameter.data = rows
        self.data = self.parameter.detach()

    def add_gradient(self, rows: torch.Tensor) -> None:
        rows = rows.to(self.data.device)
        self.gradient = rows if self.gradient is None else self.gradient.add_(rows)


def all_gather_shards(
    group: ProcessGroup,
    shards: Sequence[ParameterShard],
    rows: Sequence[torch.Tensor | None],
    device: torch.device,
) -> torch.Tensor:
    """Every worker's `rows` of these shards, worker by worker. `None` stands for zeros."""
    rooms = [shard.room for shard in shards]
    flat = torch.empty(group.size, sum(rooms), dtype=shards[0].data.dtype, device=device)
    for place, own in zip(flat[group.rank].zero_().split(rooms), rows, strict=True):
        if own is not None:
            place[: own.numel()].copy_(own.reshape(-1))
    group.all_gather(flat.view(-1))
    return flat.view(-1)


def all_gather_parameter(
    group: ProcessGroup, shard: ParameterShard, rows: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    flat = all_gather_shards(group, [shard], [rows], device)
    # Not a view, so that it passes for a tensor of its own.
    return flat[: math.prod(shard.shape)].view(shard.shape).data


def reduce_scatter_gradients(
    group: ProcessGroup,
    shards: Sequence[ParameterShard],
    gradients: Sequence[torch.Tensor],
    device: torch.device,
) -> None:
    """Sum the workers' whole gradients into the shards. Without any, this worker adds zeros."""
    rooms = [shard.room for shard in shards]
    flat = torch.zeros(group.size, sum(rooms), dtype=shards[0].data.dtype, device=device)
    for places, gradient in zip(flat.split(rooms, 1), gradients, strict=False):
        for place, run in zip(places, gradient.reshape(-1).split(places.shape[1]), strict=False):
            place[: len(run)].copy_(run)
    total = torch.empty_like(flat[0])
    group.reduce_scatter(total, flat.view(-1))
    for shard, place in zip(shards, total.split(rooms), strict=True):
        shard.add_gradient(place[: shard.data.numel()].view(shard.data.shape))
