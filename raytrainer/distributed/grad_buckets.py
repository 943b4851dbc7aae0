"""Assigns gradients to buckets, the flat tensors that are all-reduced, and copies them there."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

_ALIGN = 16
# Maps a parameter's name to its gradient's position in a backward pass, or to None if it came never
# or twice. The run stores this, because a sum's last bits depend on the bucket layout.
ArrivalOrder = Mapping[str, int | None]


class ParameterOrder(NamedTuple):
    """Holds the order, as parameter indices, in which gradients are assigned to buckets."""

    early: Sequence[int]  # These may be all-reduced during the backward pass.
    late: Sequence[int]  # These are all-reduced after it.
    watched: bool  # Whether hooks record the gradients as they arrive.

    @classmethod
    def last_to_first(cls, count: int, watched: bool = False) -> ParameterOrder:
        """Return the order that assigns `count` parameters to gradient buckets from last to first.

        In this order no gradient is all-reduced until the backward pass has ended. With `watched`,
        hooks record the order in which the gradients actually arrive.
        """
        return cls((), range(count)[::-1], watched)

    @classmethod
    def from_arrival(cls, names: Sequence[str], arrival: ArrivalOrder) -> ParameterOrder:
        """Order the parameters as their gradients arrived in an earlier backward pass."""
        positions = {
            i: position for i, name in enumerate(names) if (position := arrival[name]) is not None
        }
        late = [index for index in range(len(names)) if index not in positions]
        return cls(sorted(positions, key=positions.__getitem__), late, watched=True)


@dataclass
class Bucket:
    """Describes where the gradients of some parameters of one dtype lie in a flat tensor."""

    dtype: torch.dtype
    numel: int = 0
    # Maps each parameter's index to its offset in the buffer.
    offsets: dict[int, int] = field(default_factory=dict)
    _view_specs: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)

    def add(self, index: int, parameter: nn.Parameter) -> None:
        """Append an aligned region for the gradient of `parameter`."""
        template = torch.empty_like(parameter, device="meta")
        self._view_specs.append((template.shape, template.stride(), self.numel))
        self.offsets[index] = self.numel
        self.numel += -(-parameter.numel() // _ALIGN) * _ALIGN

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Return a view of the bucket's tensor `flat` for each parameter's gradient.

        Each view has its parameter's strides, which fused optimizers require.
        """
        start = flat.storage_offset()
        return [
            flat.as_strided(shape, strides, start + offset)
            for shape, strides, offset in self._view_specs
        ]


def assign_buckets(
    parameters: Sequence[nn.Parameter],
    order: Iterable[int],
    sparse: Collection[int],
    *limits: float,
) -> list[Bucket]:
    """Assign parameters to gradient buckets, and return the buckets in the order that they fill.

    `order` lists the indices of the parameters to assign. Parameters that are empty, or whose ids
    are in `sparse`, are skipped. `limits` are the sizes in bytes of successive buckets, and the
    last limit is repeated.
    """
    full: list[Bucket] = []
    filling: dict[torch.dtype, Bucket] = {}
    for index in order:
        parameter = parameters[index]
        if id(parameter) in sparse or not parameter.numel():
            continue
        bucket = filling.setdefault(parameter.dtype, Bucket(parameter.dtype))
        bucket.add(index, parameter)
        limit = limits[min(len(full), len(limits) - 1)] if limits else math.inf
        if bucket.numel * parameter.element_size() >= limit:
            full.append(filling.pop(parameter.dtype))
    return [*full, *filling.values()]


def move_to_bucket(
    bucket: Bucket, views: list[torch.Tensor], parameters: Sequence[nn.Parameter], add: bool = False
) -> list[int]:
    """Copy the dense gradients of a bucket's parameters into `views`, and clear their `grad`.

    `views` are the parameters' regions of the bucket. With `add`, the gradients are added to them
    instead. Return the indices of the parameters that had a dense gradient.
    """
    moved_indices, targets, gradients = [], [], []
    for index, view in zip(bucket.offsets, views, strict=True):
        gradient = parameters[index].grad
        if gradient is None or gradient.is_sparse:
            if not add:
                view.zero_()
            continue
        moved_indices.append(index)
        parameters[index].grad = None
        if gradient is not view:
            targets.append(view)
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
    if targets and add:
        torch._foreach_add_(targets, gradients)
    elif targets:
        torch._foreach_copy_(targets, gradients)
    return moved_indices
