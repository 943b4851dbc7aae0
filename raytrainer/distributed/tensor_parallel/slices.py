"""Describes one tensor peer's slice of a parameter, and gathers it where a step needs it whole."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from raytrainer.distributed.fsdp.unshard_on_access import (
    FLAG_ATTRIBUTES,
    METADATA_ATTRIBUTES,
    attribute_name,
)
from raytrainer.distributed.model_layout import placeholder
from raytrainer.distributed.peer_collectives import PeerAxis
from raytrainer.errors import ConfigError

# A split parameter has its `ParameterSlice` in this attribute, which FSDP copies to its stand-ins.
SLICE_ATTRIBUTE = "raytrainer_slice"
# These functions get the slice, since FSDP and autograd manage the parameter through them.
_LOCAL_FUNCTIONS = (
    FLAG_ATTRIBUTES
    | METADATA_ATTRIBUTES
    | {"data_ptr", "untyped_storage", "stride", "register_hook"}
)
_SHAPE_ATTRIBUTES = {"shape", "size", "numel", "nelement", "__len__", "nbytes"}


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
        shows_slice_shapes: Whether a parameter's shape is its slice's, as split modules expect.
        was_needed: Whether any function has been given a whole parameter.
    """

    def __init__(self, axis: PeerAxis) -> None:
        super().__init__()
        self._axis = axis
        self.is_paused = self.shows_slice_shapes = self.was_needed = False
        # For each gathered parameter, an empty tensor that counts its changes in place.
        self._change_counters: list[tuple[str, torch.Tensor, int]] = []
        self._call_with_whole = torch.compiler.disable(self._run)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.backward:
            return self._backward(*args, **kwargs)
        if self.is_paused or not (_has_slice(args) or _has_slice(kwargs.values())):
            return func(*args, **kwargs)
        return self._call_with_whole(func, args, kwargs)

    def check_unchanged(self) -> None:
        """Raise a `ConfigError` if the step has changed a gathered copy, which would be lost."""
        counters, self._change_counters = self._change_counters, []
        for name, counter, version in counters:
            if counter._version != version:
                raise ConfigError(
                    f"The step changes {name} in place, of which each worker holds only a slice. "
                    "Change it in a callback's on_step_end."
                )

    def _backward(self, tensor: torch.Tensor, gradient: Any = None, **options: Any) -> None:
        """Run a backward pass within this mode, which torch leaves for `Tensor.backward`."""
        edge = get_gradient_edge(tensor)
        gradient = torch.ones_like(tensor) if gradient is None else gradient
        with self:
            torch.autograd.backward([edge], [gradient], **options)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call a torch function that has a split parameter among its arguments."""
        name, part = attribute_name(func), _slice_of(args[0]) if args else None
        if name in _SHAPE_ATTRIBUTES and part is not None and not self.shows_slice_shapes:
            return func(placeholder(part.shape, args[0].dtype), *args[1:], **kwargs)
        is_property = func.__name__ in ("__get__", "__set__")
        if name in _LOCAL_FUNCTIONS or (is_property and name not in ("T", "mT", "data")):
            return func(*args, **kwargs)
        self.was_needed = True
        args, kwargs = tree_map_only(nn.Parameter, self._all_gather, (args, kwargs))
        if name != "data":
            return func(*args, **kwargs)
        # Unlike `data`, a detached tensor shares the count of changes.
        return args[0].detach().copy_(args[1]) if args[1:] else args[0].detach()

    def _all_gather(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the whole parameter. This is a collective if it is split."""
        if (part := _slice_of(parameter)) is None:
            return parameter
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            # Under FSDP, the view is of the parameter's all-gathered slice.
            local = parameter.view(parameter.shape)
            whole = self._axis.all_gather(local, part.dim, part.shape[part.dim])
            counter = whole.detach()
            counter.data = whole.new_empty(0)
        self._change_counters.append((part.name, counter, counter._version))
        return whole


def _has_slice(values: Iterable[Any]) -> bool:
    """Return whether a split parameter is among a function's arguments, or in a list among them."""
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            if _has_slice(value):
                return True
        elif kind is not torch.Tensor and _slice_of(value) is not None:
            return True
    return False


def _slice_of(value: Any) -> ParameterSlice | None:
    """Return the description of a split parameter, or None for any other value."""
    return getattr(value, SLICE_ATTRIBUTE, None) if issubclass(type(value), nn.Parameter) else None
