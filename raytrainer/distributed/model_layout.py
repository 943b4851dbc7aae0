"""Says where one worker's model has its parameters, and which of its modules form blocks."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.replica_check import checksums
from raytrainer.errors import ConfigError

Classes = tuple[type[nn.Module], ...]
_AS_IT_IS = contextlib.nullcontext()


class RankMismatchError(ConfigError):
    """The workers' code has not done the same. An error on one of them would explain that."""


class SwappableWeights:
    """A second set of weights, which one worker may have in its model while others have not."""

    is_applied = False

    def rows(self, parameter: torch.Tensor, averaged: bool) -> torch.Tensor | None:
        """Those of the kind that is asked for, unless the parameter holds them."""
        return None


class ModelLayout:
    """As it stands the model is whole, on the device.

    A sharded parameter holds only this worker's rows. That is what the optimizer and our own code
    see. The user's code runs while the parameters are `lent`, and sees them whole.
    """

    needs_group = False  # It cannot `place` the model before, and is of no use in another.
    is_split = False  # Some parameters are.

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.mesh = Mesh()  # The one that it was placed in.
        self.averages = SwappableWeights()  # Set before it is placed.
        # Tensors that a backward pass may start from, although no module has returned them.
        self.side_outputs: Mapping[int, torch.Tensor] = {}

    def place(self, mesh: Mesh) -> None:
        """Move the model to where it will stay."""
        for parameter in filter(is_hollow, self.model.parameters()):
            parameter.data = parameter.data.to(self.device).contiguous()
        self.model.to(self.device)

    def splits(self, parameter: torch.Tensor) -> bool:
        return False

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """Of the whole."""
        return tuple(tensor.shape)

    def marked(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """A value that goes with a parameter, such as its optimizer state, with `Rows` in it."""
        return value

    def cut(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """Of such a value for the whole parameter, this worker's part."""
        return value

    def mark_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """By the parameters' names."""
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_split else {}
        return {name: self.marked(named.get(name), value) for name, value in values.items()}

    def cut_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_split else {}
        return {name: self.cut(named.get(name), value) for name, value in values.items()}

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        """Of the whole ones, converted to `dtype`. If any is split, all workers call this."""
        return checksums(each.detach().to(dtype or each.dtype) for each in parameters)

    def all_gather_weights(self, weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        """From a state dict of rows. All call this, and those that `keep` it get it."""
        return dict(weights)

    def lent(self, on: bool = True) -> AbstractContextManager[None]:
        """Enclose the user's code, or if not `on`, ours within it. `sync_shards` must follow."""
        return _AS_IT_IS

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Within the user's code: `swap` applies the `averages` to this worker's rows."""
        return swap

    def run(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        """Call the user's step. `sync_shards` must follow."""
        return step(compiled, batch)

    def sync_shards(self) -> None:
        """Give the others what their code needs of this worker, until all have come here."""

    def barrier(self) -> None:
        """Serve the other ranks' shard requests until all have called this.

        Call it before any collective in the middle of a forward or backward pass. Unlike
        `sync_shards`, it leaves that pass as it is.
        """

    def close(self) -> None:
        """The model is used no more, except by whoever has lent it to us."""


def hollow(shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """NaNs that take no memory. Unlike a meta tensor, a parameter's `data` can replace it."""
    number = torch.zeros((), dtype=dtype, device=device)
    return (number.fill_(torch.nan) if dtype.is_floating_point else number).expand(tuple(shape))


def is_hollow(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and tensor.numel() > 1
        and not any(
            stride
            for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
            if length > 1
        )
    )


def blocks_of(model: nn.Module, classes: Classes | None) -> list[nn.Module]:
    """The outermost modules of the given classes, or else those that a container repeats."""
    return list(dict.fromkeys(_blocks(model, classes)))


def _blocks(parent: nn.Module, classes: Classes | None) -> Iterator[nn.Module]:
    kinds = Counter(type(child) for child in parent.children())
    container = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in parent.children():
        if classes is not None:
            chosen = isinstance(child, classes)
        else:
            runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            trained = next(child.parameters(), None) is not None
            chosen = container and kinds[type(child)] > 1 and runs and trained
        yield from [child] if chosen else _blocks(child, classes)
