"""Defines one rank's shard of a parameter, and the collectives on such shards."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup


class ParameterShard:
    """Holds one rank's chunk of a parameter, split along dimension 0 as `fully_shard` does.

    All chunks have the same size, except that the last ranks' may be short or empty.
    """

    def __init__(
        self, name: str, parameter: nn.Parameter, number: int, group: ProcessGroup
    ) -> None:
        self.name, self.parameter, self.number = name, parameter, number
        self.shape = tuple(parameter.shape)
        chunk_rows = -(-self.shape[0] // group.size)
        self.rows = slice(
            *(min(chunk_rows * rank, self.shape[0]) for rank in (group.rank, group.rank + 1))
        )
        # In a collective, every rank's shard is padded to this size.
        self.padded_numel = chunk_rows * math.prod(self.shape[1:])
        # This stays a plain tensor, even while the parameter unshards on access.
        self.data = parameter.detach()
        # This holds the reduced gradient until it moves to `parameter.grad`.
        self.gradient: torch.Tensor | None = None
        self.is_reduced = True  # If false, the current backward pass drops its gradient.

    def set_data(self, rows: torch.Tensor) -> None:
        """Replace the parameter's data with `rows`, which is normally this rank's shard."""
        self.parameter.data = rows
        self.data = self.parameter.detach()

    def add_gradient(self, rows: torch.Tensor) -> None:
        """Add `rows`, this rank's part of a reduce-scattered gradient, to the shard's gradient."""
        rows = rows.to(self.data.device)
        self.gradient = rows if self.gradient is None else self.gradient.add_(rows)


def all_gather_shards(
    group: ProcessGroup,
    shards: Sequence[ParameterShard],
    rows: Sequence[torch.Tensor | None],
    device: torch.device,
) -> torch.Tensor:
    """All-gather several parameters' shards into one flat tensor, in rank order.

    `rows` has this rank's tensor for each shard, or None for zeros.
    """
    sizes = [shard.padded_numel for shard in shards]
    flat = torch.empty(group.size, sum(sizes), dtype=shards[0].data.dtype, device=device)
    for region, local in zip(flat[group.rank].zero_().split(sizes), rows, strict=True):
        if local is not None:
            region[: local.numel()].copy_(local.reshape(-1))
    group.start_all_gather(flat.view(-1))()
    return flat.view(-1)


def all_gather_parameter(
    group: ProcessGroup, shard: ParameterShard, rows: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    """All-gather one parameter's weights or gradient into a tensor of its full shape.

    `rows` is this rank's chunk along dimension 0, or None for zeros.
    """
    flat = all_gather_shards(group, [shard], [rows], device)
    # `data` hides that this is a view, so that it passes for a tensor of its own.
    return flat[: math.prod(shard.shape)].view(shard.shape).data


def reduce_scatter_gradients(
    group: ProcessGroup,
    shards: Sequence[ParameterShard],
    gradients: Sequence[torch.Tensor],
    device: torch.device,
) -> None:
    """Reduce-scatter full-size `gradients`, and add this rank's part of the sums to `shards`.

    A rank that passes no gradients contributes zeros.
    """
    sizes = [shard.padded_numel for shard in shards]
    flat = torch.zeros(group.size, sum(sizes), dtype=shards[0].data.dtype, device=device)
    for regions, gradient in zip(flat.split(sizes, 1), gradients, strict=False):
        for region, chunk in zip(
            regions, gradient.reshape(-1).split(regions.shape[1]), strict=False
        ):
            region[: len(chunk)].copy_(chunk)
    total = torch.empty_like(flat[0])
    group.start_reduce_scatter(total, flat.view(-1))()
    for shard, region in zip(shards, total.split(sizes), strict=True):
        shard.add_gradient(region[: shard.data.numel()].view(shard.data.shape))
