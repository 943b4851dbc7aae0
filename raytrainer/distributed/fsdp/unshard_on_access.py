"""All-gathers a sharded parameter whenever user code uses it outside its module's forward pass.

A step function may add a penalty over all parameters, and a callback may read their norms or clamp
them. Such a use all-gathers that one parameter. Its gradient is reduced like any other, and a
change is written back to the shards. Tensor parallelism uses this too, outside the step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from raytrainer.distributed.fsdp.parameter_shard import (
    CollectiveKind,
    CollectiveRequest,
    ParameterShard,
)
from raytrainer.distributed.model_layout import RankMismatchError, placeholder
from raytrainer.distributed.replica_check import checksums
from raytrainer.errors import ConfigError

# These need no collective: the shard answers the first set, and a placeholder the second.
FLAG_ATTRIBUTES = {
    "requires_grad",
    "requires_grad_",
    "is_leaf",
    "grad_fn",
    "retains_grad",
    "__hash__",
}
METADATA_ATTRIBUTES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "layout"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized"),
}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}


class ShardExchange(Protocol):
    """Has other ranks join this one's collectives on shards, as `CollectiveNegotiator` does."""

    @property
    def has_reduced(self) -> bool:
        """Return whether this rank has sent gradients that are not yet in the shards."""

    def all_gather(self, request: CollectiveRequest) -> torch.Tensor:
        """Return the buffer from which `ParameterShard.unpad` makes the whole tensor."""

    def reduce_scatter(self, numbers: tuple[int, ...], gradients: dict[int, torch.Tensor]) -> None:
        """Sum full-size gradients over the ranks, into the shards with these `numbers`."""

    def sync_change(self, shard: ParameterShard, checksum: int) -> bool:
        """Wait until `shard` may be overwritten, and return whether all ranks change it alike."""


class UnshardOnAccess(nn.Parameter):
    """Makes an FSDP-sharded parameter all-gather itself whenever a torch function uses it.

    While user code runs, each sharded parameter's `__class__` is set to this class.
    """

    # Each parameter's unsharder and shard, by its id.
    unsharders: ClassVar[dict[int, tuple[ParameterUnsharder, ParameterShard]]] = {}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = attribute_name(func), kwargs or {}
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise ConfigError("A sharded parameter's gradient comes only from a plain backward()")
        if args and type(args[0]) is cls:
            unsharder, shard = cls.unsharders[id(args[0])]
            if name in FLAG_ATTRIBUTES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in METADATA_ATTRIBUTES:
                return func(unsharder.placeholder_for(shard), *args[1:], **kwargs)
            if name in _HOOKS:
                raise ConfigError(
                    f"{shard.name} is sharded, so its hooks must exist when the model is built"
                )
            if name in ("data", "grad"):
                kind = CollectiveKind.WEIGHTS if name == "data" else CollectiveKind.GRADIENTS
                return (
                    unsharder.put(shard, kind, args[1]) if args[1:] else unsharder.get(shard, kind)
                )
        unsharded_args, kwargs = tree_map_only(cls, unshard, (args, kwargs))
        result = func(*unsharded_args, **kwargs)
        return args[0] if args and result is unsharded_args[0] else result

    def to_local(self) -> torch.Tensor:
        """Return this rank's shard, as `DTensor.to_local` does."""
        return self.unsharders[id(self)][1].data

    def full_tensor(self) -> torch.Tensor:
        """Return the unsharded parameter, as `DTensor.full_tensor` does."""
        return unshard(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))  # type: ignore[no-any-return]


def attribute_name(func: Any) -> str:
    """Return the name of the function or tensor attribute that `__torch_function__` was given."""
    is_property = func.__name__ in ("__get__", "__set__")
    return str(func.__self__.__name__ if is_property else func.__name__)


def unshard(parameter: torch.Tensor) -> torch.Tensor:
    """All-gather an `UnshardOnAccess` parameter, so that its gradient flows back to the shards."""
    unsharder, shard = UnshardOnAccess.unsharders[id(parameter)]
    data = unsharder.get(shard, CollectiveKind.WEIGHTS)
    assert data is not None
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return data
    data.requires_grad_().register_post_accumulate_grad_hook(
        lambda tensor: unsharder.reduce_scatter_gradient(shard, tensor)
    )
    return data


@dataclass
class _UnshardedParameter:
    """Holds an all-gathered copy of a parameter or its gradient.

    A version counter and a checksum reveal whether user code has changed the copy.
    """

    tensor: torch.Tensor
    in_step: bool
    version: int = 0
    checksum: int = 0

    def record_state(self) -> None:
        """Record the tensor's version and checksum, so that later changes can be detected."""
        self.version, (self.checksum,) = self.tensor._version, checksums([self.tensor])

    @property
    def is_in_use(self) -> bool:
        """Return whether user code still holds a tensor that aliases this all-gathered copy."""
        storage = self.tensor.untyped_storage()
        # `tensor` and `storage` themselves account for two uses.
        return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


class ParameterUnsharder:
    """Gives user code all-gathered copies of FSDP-sharded parameters and gradients.

    Changes to a copy are written back to the shards.
    """

    def __init__(
        self,
        shards: Sequence[ParameterShard],
        negotiator: ShardExchange,
        device: torch.device,
    ) -> None:
        self._shards = shards
        self._negotiator, self._device = negotiator, device
        self._copies: dict[tuple[ParameterShard, CollectiveKind], _UnshardedParameter] = {}
        self._placeholders: dict[ParameterShard, torch.Tensor] = {}
        self.is_enabled = False
        self.in_step = False  # Inside a step, gradients are only partly reduced.

    @contextlib.contextmanager
    def unsharding(self, on: bool) -> Iterator[None]:
        """Set, within the context, whether using a sharded parameter all-gathers it."""
        was_enabled = self.is_enabled
        try:
            self._switch(on)
            yield
        except Exception:
            with contextlib.suppress(RankMismatchError):
                self._switch(was_enabled)
            raise
        except BaseException:  # The other ranks may be gone, so run no collective.
            self._copies.clear()
            self._switch(was_enabled)
            raise
        self._switch(was_enabled)

    def placeholder_for(self, shard: ParameterShard) -> torch.Tensor:
        """Return a tensor without memory that has the parameter's full shape, dtype and device."""
        if shard not in self._placeholders:
            self._placeholders[shard] = placeholder(shard.shape, shard.dtype, self._device)
        return self._placeholders[shard]

    def get(self, shard: ParameterShard, kind: CollectiveKind) -> torch.Tensor | None:
        """Return the unsharded weights or gradient of a parameter, all-gathering them if needed.

        `kind` selects which of the two. Return None for a gradient that does not exist.
        """
        if kind is CollectiveKind.GRADIENTS and (self.in_step or self._negotiator.has_reduced):
            raise ConfigError(
                f"Under FSDP no worker has a gradient of {shard.name} of its own. Read the summed "
                "one in a callback's on_step_end."
            )
        if _local_shard(shard, kind) is None:
            return None
        self._write_back_where(
            lambda copy: copy.tensor._version != copy.version or not copy.is_in_use
        )
        if (shard, kind) not in self._copies:
            self._copies[shard, kind] = copy = _UnshardedParameter(
                self._all_gather(shard, kind), self.in_step
            )
            copy.record_state()
        return self._copies[shard, kind].tensor.detach()

    def put(self, shard: ParameterShard, kind: CollectiveKind, value: torch.Tensor | None) -> None:
        """Assign the full-size `value` to an FSDP-sharded parameter's `data` or `grad`.

        `kind` selects which of the two. The value goes into an all-gathered copy, which is later
        written back to the shards. A `value` of None clears the gradient.
        """
        if value is not None and (value.shape, value.dtype) != (shard.shape, shard.dtype):
            raise ConfigError(f"{shard.name} is sharded, and must keep its shape and its dtype")
        if kind is CollectiveKind.GRADIENTS:
            self._copies.pop((shard, kind), None)
            rows = None if value is None else torch.zeros_like(shard.data)
            with torch._C.DisableTorchFunctionSubclass():
                shard.parameter.grad = rows
        if value is not None and (target := self.get(shard, kind)) is not None:
            target.copy_(value.detach())

    def reduce_scatter_gradient(self, shard: ParameterShard, tensor: torch.Tensor) -> None:
        """Reduce-scatter the gradient from one use of an unsharded parameter."""
        gradient, tensor.grad = tensor.grad, None
        if gradient is not None and shard.is_reduced:
            self._negotiator.reduce_scatter((shard.number,), {shard.number: gradient.to_dense()})

    def write_back(self) -> None:
        """Write user code's changes to all-gathered parameters or gradients back to the shards.

        Call this before anything reads the shards.
        """
        if self._copies:
            self._write_back_where(lambda copy: True)

    def _all_gather(self, shard: ParameterShard, kind: CollectiveKind) -> torch.Tensor:
        """All-gather a parameter's weights or gradient, having the other ranks join in."""
        with torch.inference_mode(False), torch.no_grad():
            buffer = self._negotiator.all_gather(CollectiveRequest(kind, (shard.number,)))
            return shard.unpad(buffer.view(shard.dtype))

    def _write_back_where(self, is_selected: Callable[[_UnshardedParameter], bool]) -> None:
        """Write changes back to the shards, from the all-gathered copies that `is_selected` picks.

        Those of the picked copies that user code no longer holds are freed. Raises
        `RankMismatchError` unless all ranks have made the same change.
        """
        for (shard, kind), copy in [
            (key, copy) for key, copy in self._copies.items() if is_selected(copy)
        ]:
            old_checksum = copy.checksum
            copy.record_state()
            if not copy.is_in_use:
                del self._copies[shard, kind]
            if copy.checksum != old_checksum and (rows := _local_shard(shard, kind)) is not None:
                if not self._negotiator.sync_change(shard, copy.checksum):
                    self._copies.clear()
                    raise RankMismatchError(
                        f"The workers change {shard.name} or its gradient in different ways, or "
                        "not all of them change it. It is sharded, so make the same change on all."
                    )
                rows.detach().copy_(copy.tensor[shard.rows])

    def _switch(self, on: bool) -> None:
        """Set whether using a sharded parameter all-gathers it, by changing the parameters' class.

        Switching this on also refreshes the unsharded copies that user code still holds, so that a
        tensor that a callback has kept, such as a parameter's `data`, stays current.
        """
        if on == self.is_enabled:
            return
        self.is_enabled = on
        for shard in self._shards:
            shard.parameter.__class__ = UnshardOnAccess if on else nn.Parameter
            if on:
                UnshardOnAccess.unsharders[id(shard.parameter)] = self, shard
            else:
                del UnshardOnAccess.unsharders[id(shard.parameter)]
        if not on:
            self.write_back()
        self._copies = {
            (shard, kind): copy
            for (shard, kind), copy in self._copies.items()
            if kind is CollectiveKind.WEIGHTS and not copy.in_step and copy.is_in_use
        }
        for (shard, kind), copy in self._copies.items() if on else ():
            copy.tensor.data.copy_(self._all_gather(shard, kind))
            copy.record_state()


def _local_shard(shard: ParameterShard, kind: CollectiveKind) -> torch.Tensor | None:
    """Return this rank's shard of a parameter's weights, or of its gradient if it has one."""
    return shard.data if kind is CollectiveKind.WEIGHTS else shard.gradient
