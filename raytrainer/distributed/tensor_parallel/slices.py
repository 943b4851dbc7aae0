"""Describes one tensor peer's slice of a parameter, and gathers it where a step needs it whole."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrainer.distributed.fsdp.unshard_on_access import FLAG_ATTRIBUTES, METADATA_ATTRIBUTES
from raytrainer.distributed.peer_collectives import PeerAxis

# A split parameter has its `ParameterSlice` in this attribute, which FSDP copies to its stand-ins.
SLICE_ATTRIBUTE = "raytrainer_slice"
# These functions get the slice, since FSDP and autograd manage the parameter through them.
_LOCAL_FUNCTIONS = (
    FLAG_ATTRIBUTES
    | METADATA_ATTRIBUTES
    | {"__set__", "detach", "data_ptr", "untyped_storage", "stride", "register_hook"}
)


class ParameterSlice(NamedTuple):
    """Says that a peer holds the indices `start` to `stop` along `dim` of a tensor of `shape`."""

    name: str
    shape: tuple[int, ...]
    dim: int
    start: int
    stop: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a view of this peer's slice of a whole tensor."""
        return whole.narrow(self.dim, self.start, self.stop - self.start)


class WholeParameters(TorchFunctionMode):
    """Gives torch functions the whole parameter in place of a slice, with a differentiable gather.

    That serves a step which uses a weight outside its layer, as a penalty does.

    Attributes:
        is_paused: Whether a split layer is running, which needs the slices themselves.
        was_needed: Whether any function has been given a whole parameter.
    """

    def __init__(self, axis: PeerAxis) -> None:
        super().__init__()
        self._axis, self.is_paused, self.was_needed = axis, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self.is_paused or torch.compiler.is_compiling() or _takes_slices(func)):
            has_slice = any(map(_slice_of, tree_leaves((args, kwargs))))
            if has_slice:
                self.was_needed = True
                args, kwargs = tree_map_only(nn.Parameter, self._all_gather, (args, kwargs))
        return func(*args, **kwargs)

    def _all_gather(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the whole parameter. This is a collective if it is split."""
        if (part := _slice_of(parameter)) is None:
            return parameter
        # Under FSDP, the view is of the parameter's all-gathered slice.
        local = parameter.view(parameter.shape)
        return self._axis.all_gather(local, part.dim, part.shape[part.dim])


def _takes_slices(func: Any) -> bool:
    """Return whether a torch function only reads or manages a tensor's metadata."""
    if func.__name__ == "__get__":
        return func.__self__.__name__ not in ("T", "mT")
    return func.__name__ in _LOCAL_FUNCTIONS


def _slice_of(value: Any) -> ParameterSlice | None:
    """Return the description of a split parameter, or None for any other value."""
    return vars(value).get(SLICE_ATTRIBUTE) if isinstance(value, nn.Parameter) else None
