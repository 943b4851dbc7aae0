"""Lets FSDP all-gather a weight in autocast's dtype without changing any result.

Autocast casts the weight of a matrix product or a convolution to half precision, and autograd keeps
that copy until the backward pass. All-gathering the weight in half precision gives the same bits,
sends half the bytes, and leaves no copy. Any other use of the weight gets its full precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from raytrainer.distributed.fsdp.unshard_on_access import (
    FLAG_ATTRIBUTES,
    METADATA_ATTRIBUTES,
    attribute_name,
)

# Autocast casts all of these functions' weights to half precision, on every device.
_CAST_BY_AUTOCAST = {
    F.linear,
    F.multi_head_attention_forward,
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm),
    *(torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.bmm, torch.Tensor.__matmul__),
}
# These only rearrange elements, so it does not matter whether the cast comes before or after.
_VIEWS = {"T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "__getitem__"}
# These say nothing about the values. torch.compile reads them from each tensor that it meets.
_FLAGS = FLAG_ATTRIBUTES | {"grad", "grad_dtype", "is_nested", "is_mkldnn", "is_conj", "is_neg"}
_LAYOUT = {"stride", "storage_offset", "untyped_storage", "_base", "_is_view"}
_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


class AutocastParameter(nn.Parameter):
    """Takes the place of a weight that was all-gathered in half precision, while its block runs.

    It has the weight's shape and dtype, and no data of its own.

    Attributes:
        like: A plain tensor without memory that has the same shape, dtype and device.
        is_view: Whether this is a view of the weight, such as its transpose.
        in_half_precision: The all-gathered weight, or None while its memory is freed.
        in_full_precision: Returns the weight in its own dtype, all-gathering it if necessary.
    """

    like: torch.Tensor
    is_view = False
    in_half_precision: torch.Tensor | None
    in_full_precision: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CAST_BY_AUTOCAST:
            args = [_operand(value) for value in args]
            return func(*args, **{key: _operand(value) for key, value in kwargs.items()})
        name = attribute_name(func)
        if args and type(args[0]) is cls:
            if name in METADATA_ATTRIBUTES:
                return func(args[0].like, *args[1:], **kwargs)
            if name in _FLAGS or (name in _LAYOUT and not args[0].is_view):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _VIEWS and not kwargs and all(map(_is_plain_index, args[1:])):
                return _view(args[0], lambda tensor: func(tensor, *args[1:]))
        full_args, kwargs = tree_map_only(cls, lambda p: p.in_full_precision(), (args, kwargs))
        result = func(*full_args, **kwargs)
        return args[0] if args and result is full_args[0] else result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))  # type: ignore[no-any-return]


def may_be_cast(module: nn.Module, key: str, is_compiled: bool) -> bool:
    """Guess whether autocast casts the parameter `key` of `module`: a matrix, or a matrix's bias.

    A wrong guess costs one more all-gather, until a training step has shown it. In a compiled
    block it would also break the graph, so there only torch's own layers and GPT-2's count.
    """
    if (
        is_compiled
        and type(module).forward not in [layer.forward for layer in _PLAIN_LAYERS]
        and type(module).__name__ != "Conv1D"
    ):
        return False
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or key in ("bias_k", "bias_v"):
        return False
    if key.endswith("bias"):
        return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    return module.get_parameter(key).ndim > 1


def _operand(value: Any) -> Any:
    """Return what to pass in place of `value` to a function whose weights autocast casts."""
    if type(value) is not AutocastParameter:
        return value
    half = value.in_half_precision
    if half is None or not _autocasts_to(half):
        return value.in_full_precision()
    with torch._C.DisableTorchFunctionSubclass():
        return half if value.requires_grad else half.detach()


def _autocasts_to(half: torch.Tensor) -> bool:
    """Return whether autocast is on for this tensor's device, and casts to its dtype."""
    kind = half.device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == half.dtype


def _is_plain_index(value: Any) -> bool:
    """Return whether an argument consists of integers and slices, so that it gives a view."""
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and value.dtype == torch.int64
    if isinstance(value, tuple):
        return all(map(_is_plain_index, value))
    return value is None or value is Ellipsis or isinstance(value, int | slice)


def _view(base: AutocastParameter, view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a view of a weight, such as its transpose, that autocast may yet cast."""
    if base.in_half_precision is None or torch.compiler.is_compiling():
        return view(base.in_full_precision())
    like = view(base.like)
    result = AutocastParameter(like, base.requires_grad)
    result.like, result.is_view = like, True
    result.in_half_precision = view(base.in_half_precision)
    result.in_full_precision = lambda: view(base.in_full_precision())
    return result
