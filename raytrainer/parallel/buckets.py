"""Where each gradient lies in the flat buffers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

_ALIGN = 16

# By a parameter's name, its place among the gradients of a backward pass. `None` if it came never,
# or twice. It is stored with the run, because a sum's last bits depend on the layout.
Arrival = Mapping[str, int | None]


class ParameterOrder(NamedTuple):
    """Of the parameters' indices."""

    early: Sequence[int]  # These may leave during the backward pass.
    late: Sequence[int]
    watched: bool  # Whether to follow the gradients as they come.

    @classmethod
    def plain(cls, count: int, watched: bool = False) -> ParameterOrder:
        return cls((), range(count)[::-1], watched)

    @classmethod
    def learnt(cls, names: Sequence[str], arrival: Arrival) -> ParameterOrder:
        places = {i: place for i, name in enumerate(names) if (place := arrival[name]) is not None}
        late = [index for index in range(len(names)) if index not in places]
        return cls(sorted(places, key=places.__getitem__), late, True)


@dataclass
class Bucket:
    """Where some parameters of one type lie in a flat buffer."""

    dtype: torch.dtype
    numel: int = 0
    offsets: dict[int, int] = field(default_factory=dict)  # By the parameter's index.
    _forms: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)

    def add(self, index: int, parameter: nn.Parameter) -> None:
        form = torch.empty_like(parameter, device="meta")
        self._forms.append((form.shape, form.stride(), self.numel))
        self.offsets[index] = self.numel
        self.numel += -(-parameter.numel() // _ALIGN) * _ALIGN

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """With each parameter's own strides, which fused optimizers insist on."""
        start = flat.storage_offset()
        return [flat.as_strided(shape, strides, start + at) for shape, strides, at in self._forms]


def lay_out(
    parameters: Sequence[nn.Parameter],
    order: Iterable[int],
    sparse: Collection[int],
    *limits: float,
) -> list[Bucket]:
    """Buckets in the order in which they fill. The last of the `limits`, in bytes, is repeated."""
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


def take(
    bucket: Bucket, views: list[torch.Tensor], parameters: Sequence[nn.Parameter], add: bool = False
) -> list[int]:
    """Move a bucket's dense gradients into `views`. Returns the parameters that had one."""
    taken, targets, gradients = [], [], []
    for index, view in zip(bucket.offsets, views, strict=True):
        gradient = parameters[index].grad
        if gradient is None or gradient.is_sparse:
            if not add:
                view.zero_()
            continue
        taken.append(index)
        parameters[index].grad = None
        if gradient is not view:
            targets.append(view)
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
    if targets and add:
        torch._foreach_add_(targets, gradients)
    elif targets:
        torch._foreach_copy_(targets, gradients)
    return taken
