"""Describes how one rank holds the model's parameters, and which modules form blocks."""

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
_NO_OP = contextlib.nullcontext()


class RankMismatchError(ConfigError):
    """Reports that user code acted differently across ranks, perhaps because one had an error."""


class SwappableWeights:
    """Provides averaged weights, which some ranks may have swapped in while others have not."""

    is_applied = False

    def inactive_shard(self, parameter: torch.Tensor, averaged: bool) -> torch.Tensor | None:
        """Return the averaged or raw shard of `parameter`, or None if the parameter holds it."""
        return None


class ModelLayout:
    """Keeps the complete model on one device. The FSDP subclass shards it.

    A sharded parameter holds only this rank's shard, which is what the optimizer and the library
    see. User code runs inside `unsharded`, where it sees complete parameters.
    """

    needs_group = False  # Whether `place` needs the process group, and binds the model to it.
    is_sharded = False  # Whether any parameter is sharded.

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.mesh = Mesh()  # Replaced by the mesh in which a sharded model is placed.
        self.averages = SwappableWeights()  # Must be set before `place`.
        # Tensors that a backward pass may start from, although no module has returned them.
        self.side_outputs: Mapping[int, torch.Tensor] = {}

    def place(self, mesh: Mesh) -> None:
        """Move the model to its device. Under FSDP this also shards it, and is a collective."""
        for parameter in filter(is_placeholder, self.model.parameters()):
            parameter.data = parameter.data.to(self.device).contiguous()
        self.model.to(self.device)

    def is_parameter_sharded(self, parameter: torch.Tensor) -> bool:
        """Return whether this rank holds only a shard of `parameter`."""
        return False

    def full_shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """Return the shape that `tensor` has when it is unsharded."""
        return tuple(tensor.shape)

    def wrap_shards(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """Wrap the sharded tensors in a parameter's state, such as Adam's, as `TensorShard`s."""
        return value

    def take_shard(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """Return this rank's shard of state that belongs to the unsharded `parameter`."""
        return value

    def wrap_all_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `wrap_shards` to values that are keyed by parameter name."""
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_sharded else {}
        return {name: self.wrap_shards(named.get(name), value) for name, value in values.items()}

    def take_all_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `take_shard` to values that are keyed by parameter name."""
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_sharded else {}
        return {name: self.take_shard(named.get(name), value) for name, value in values.items()}

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        """Checksum the unsharded parameters, cast to `dtype`. A collective if any is sharded."""
        return checksums(
            parameter.detach().to(dtype or parameter.dtype) for parameter in parameters
        )

    def all_gather_weights(self, weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        """Unshard a state dict. This is a collective; only ranks that `keep` it get the result."""
        return dict(weights)

    def unsharded(self, on: bool = True) -> AbstractContextManager[None]:
        """Return a context in which user code sees unsharded parameters.

        With `on=False` it shows the shards again, for library code that user code calls.
        `sync_shards` must follow.
        """
        return _NO_OP

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Wrap `swap`, which applies the averaged weights to the shards, for use in user code."""
        return swap

    def run_step(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        """Call the user's step function. `sync_shards` must follow."""
        return step(compiled, batch)

    def sync_shards(self) -> None:
        """Serve the other ranks' shard requests until all have called this, and end the pass."""

    def barrier(self) -> None:
        """Serve the other ranks' shard requests until all have called this.

        Call it before any collective in the middle of a forward or backward pass. Unlike
        `sync_shards`, it leaves that pass as it is.
        """

    def close(self) -> None:
        """Undo any sharding hooks. Only parameters that belong to the caller keep their data."""


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """Return a tensor of NaNs (zeros unless floating point) that takes no memory.

    Unlike with a meta tensor, a parameter that holds it can be given real `data`.
    """
    number = torch.zeros((), dtype=dtype, device=device)
    return (number.fill_(torch.nan) if dtype.is_floating_point else number).expand(tuple(shape))


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Return whether all of a tensor's elements share one address, as in a `placeholder`."""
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
    """Return the outermost modules of `classes`, or by default those that a container repeats."""
    return list(dict.fromkeys(_iter_blocks(model, classes)))


def _iter_blocks(parent: nn.Module, classes: Classes | None) -> Iterator[nn.Module]:
    """Yield the blocks under `parent`, without descending into them."""
    class_counts = Counter(type(child) for child in parent.children())
    is_container = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in parent.children():
        if classes is not None:
            is_block = isinstance(child, classes)
        else:
            has_forward = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            has_parameters = next(child.parameters(), None) is not None
            is_block = (
                is_container and class_counts[type(child)] > 1 and has_forward and has_parameters
            )
        yield from [child] if is_block else _iter_blocks(child, classes)
