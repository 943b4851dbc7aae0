"""Describes how one rank holds the model's parameters, and which modules form blocks.

A block is a module, such as a transformer layer, that is sharded or checkpointed as one unit.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.replica_check import checksums
from raytrainer.errors import ConfigError

Classes = tuple[type[nn.Module], ...]
_NO_OP = contextlib.nullcontext()


class RankMismatchError(ConfigError):
    """Reports that user code changed an FSDP-sharded parameter differently on different ranks.

    This may only be the consequence of another error, which interrupted the code on one rank.
    """


class SwappableWeights:
    """Defines the interface through which FSDP gets a parameter's averaged (EMA) or raw shard.

    FSDP may have to all-gather either kind, since some ranks may have swapped the averaged weights
    into the model while others have not. A run without an EMA uses this class itself, which reports
    that nothing is swapped.
    """

    is_applied = False  # Whether the parameters currently hold the averaged weights.

    def inactive_shard(self, parameter: torch.Tensor, averaged: bool) -> torch.Tensor | None:
        """Return this rank's shard of a parameter's EMA or raw weights, if they are swapped out.

        `averaged` asks for the EMA weights rather than the raw ones. Return None if `parameter`
        itself holds the requested weights. That is always so in this base class, which has no EMA.
        """
        return None


class ModelSplit(Protocol):
    """Splits a model's computation over context peers or tensor peers, while they run a step."""

    probes_run: int  # The number of times that it has compared a split call with an unsplit one.

    def applied(self, mesh: Mesh) -> AbstractContextManager[None]:
        """Return a context in which calls of the model are split over the peers in `mesh`."""


class ModelLayout:
    """Keeps the complete model on one device. Subclasses shard it, for FSDP or tensor parallelism.

    A sharded parameter holds only this rank's shard, which is what the optimizer and the library
    see. User code runs inside `unsharded`, where it sees complete parameters.
    """

    needs_group = False  # Whether `place` needs the process group, and binds the model to it.
    is_sharded = False  # Whether any parameter is sharded.

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.mesh = Mesh()  # Replaced by the mesh in which a sharded model is placed.
        self.averages = SwappableWeights()  # Must be set before `place`.
        self.lockstep = False  # Whether user code runs collectives. Must be set before `place`.
        # Tensors that a backward pass may start from, although no module has returned them.
        self.side_outputs: Mapping[int, torch.Tensor] = {}
        self.splits: list[ModelSplit] = []
        # The indices of the optimizers that cannot update a parameter shard by shard.
        self.whole_tensor_optimizers: Sequence[int] = ()

    def place(self, mesh: Mesh) -> None:
        """Move the model to its device. Under FSDP this also shards it, and is a collective."""
        for parameter in filter(is_placeholder, self.model.parameters()):
            parameter.data = parameter.data.to(self.device).contiguous()
        self.model.to(self.device)

    def for_frozen(self, module: nn.Module, name: str) -> ModelLayout:
        """Return the layout that places a frozen module, which messages call `name`.

        Under FSDP it shards the module, and must do so before this layout is placed.
        """
        return ModelLayout(module, self.device)

    def splitting(self, mesh: Mesh) -> AbstractContextManager[None]:
        """Return a context in which context and tensor peers share each call of the model.

        All peers must enter it, and leave it after `ErrorSync.sync_peers`. Outside it, each rank
        computes its own calls alone.
        """
        return self.applying_splits(mesh) if mesh.peers.size > 1 else _NO_OP

    @contextlib.contextmanager
    def applying_splits(self, mesh: Mesh) -> Iterator[None]:
        """Apply the `splits` within the block, for a mesh that has peers."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(mesh.peer_sync.activated())
            for split in self.splits:
                stack.enter_context(split.applied(mesh))
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs to round as the unbroken run does. Only FSDP has any."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, if it fits this layout."""

    def is_parameter_sharded(self, parameter: torch.Tensor) -> bool:
        """Return whether this rank holds only a shard of `parameter`, as never in this class."""
        return False

    def holds_first_copy(self, parameter: torch.Tensor) -> bool:
        """Return whether no lower rank holds the same part of `parameter`, in a sharded model."""
        return self.mesh.gradient.rank == 0

    def all_gather_parameter(self, parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        """Return the whole tensor from each rank's `shard` of a parameter or of its gradient.

        This is a collective if the parameter is sharded.
        """
        return shard

    def adopt_replaced_data(self) -> None:
        """Follow an optimizer that has assigned to a sharded parameter's `data`."""

    def full_shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """Return the shape that `tensor` has when it is unsharded."""
        return tuple(tensor.shape)

    def wrap_shards(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """Return a parameter's state, such as Adam's moments, in the form that checkpoints store.

        Without FSDP that is `value` unchanged. Under FSDP each sharded tensor in `value` is wrapped
        in a `TensorShard`, which records the tensor's full shape.
        """
        return value

    def take_shard(self, parameter: torch.Tensor | None, value: Any) -> Any:
        """Return this rank's shard of `value`, a parameter's full-size weights or optimizer state.

        Without FSDP that is all of `value`. FSDP slices this rank's shard out of each tensor that
        has the parameter's shape.
        """
        return value

    def wrap_all_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Prepare a dict that is keyed by parameter name, such as a state dict, for a checkpoint.

        The tensors of FSDP-sharded parameters are wrapped as `TensorShard`s, which record the full
        shape. Other values are unchanged.
        """
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_sharded else {}
        return {name: self.wrap_shards(named.get(name), value) for name, value in values.items()}

    def take_all_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Slice this rank's FSDP shards out of a dict of full tensors, keyed by parameter name.

        The values for parameters that are not sharded are unchanged.
        """
        named = dict(self.model.named_parameters(remove_duplicate=False)) if self.is_sharded else {}
        return {name: self.take_shard(named.get(name), value) for name, value in values.items()}

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        """Return a checksum of each complete parameter, after casting it to `dtype` if given.

        This is a collective if FSDP has sharded any of the parameters.
        """
        return checksums(
            parameter.detach().to(dtype or parameter.dtype) for parameter in parameters
        )

    def all_gather_weights(self, weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        """Return a state dict like `weights` in which every tensor is unsharded.

        For a sharded model this is a collective, and ranks without `keep` get None for each sharded
        tensor.
        """
        named, gathered = dict(self.model.named_parameters(remove_duplicate=False)), dict(weights)
        for name, value in weights.items():
            if name in named and self.is_parameter_sharded(named[name]):
                value = self.all_gather_parameter(named[name], value)
                gathered[name] = value.cpu() if keep else None
        self.mesh.shard.confirm_collectives()
        self.mesh.tensor.confirm_collectives()
        return gathered

    def unsharded(self, on: bool = True) -> AbstractContextManager[None]:
        """Return a context in which user code sees unsharded parameters: a no-op without FSDP.

        With `on=False` the parameters appear as shards again, for library code that user code
        calls. Call `sync_shards` afterwards, since other ranks may still need this rank's shards.
        """
        return _NO_OP

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Adapt `swap`, a context that puts the averaged (EMA) weights in the model, to sharding.

        This base class returns `swap` itself. Under FSDP, `swap` acts on the shards, and user code
        inside the context sees the averaged weights unsharded.
        """
        return swap

    def run_step(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        """Call the user's step function `step` on the model and `batch`, and return its output.

        `compiled` is the model, wrapped by `torch.compile` if that is enabled. Call `sync_shards`
        afterwards, since under FSDP other ranks may still need this rank's shards.
        """
        return step(compiled, batch)

    def sync_shards(self, flag: bool = False) -> bool:
        """End a forward or backward pass, by waiting until no rank needs this rank's FSDP shards.

        Meanwhile this rank joins the others' all-gathers and reduce-scatters, until all ranks have
        called this method. Return whether any has passed a true `flag`. Without FSDP this is no
        collective, and returns `flag`.
        """
        return flag

    def check_unchanged(self) -> None:
        """Raise a `ConfigError` if a forward pass has changed a parameter that FSDP gathered."""

    def barrier(self) -> None:
        """Wait until no rank needs this rank's FSDP shards. Without FSDP this does nothing.

        Call this before any collective in the middle of a forward or backward pass. Unlike
        `sync_shards`, it does not end that pass.
        """

    def close(self) -> None:
        """Remove FSDP's hooks from the model and free its shards. This base class does nothing.

        The only sharded parameters that keep their data are those that the user still holds after
        `fit`, `evaluate` or `predict` returns.
        """


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """Return a tensor of NaNs (zeros unless floating point) that takes no memory.

    Unlike with a meta tensor, a parameter that holds it can be given real `data`.
    """
    number = torch.zeros((), dtype=dtype, device=device)
    return (number.fill_(torch.nan) if dtype.is_floating_point else number).expand(tuple(shape))


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a shape but no real data, like a result of `placeholder`.

    All elements of such a tensor share one address.
    """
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
    """Return the model's blocks: the submodules to shard or activation-checkpoint as units.

    They are the outermost instances of `classes`. If that is None, they are the modules whose class
    repeats within a `ModuleList`, `Sequential` or `ModuleDict`, such as transformer layers.
    """
    return list(dict.fromkeys(_iter_blocks(model, classes)))


def _iter_blocks(parent: nn.Module, classes: Classes | None) -> Iterator[nn.Module]:
    """Yield the outermost instances of `classes` under `parent`.

    If `classes` is None, yield the outermost modules with parameters whose class repeats within a
    `ModuleList`, `Sequential` or `ModuleDict`, such as transformer layers.
    """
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
