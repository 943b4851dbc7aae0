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
# These say nothing about the values. torch.compile reads most from each tensor that it meets.
_FLAGS = FLAG_ATTRIBUTES | {
    *("grad", "grad_dtype", "is_nested", "is_mkldnn", "is_conj", "is_neg"),
    *("stride", "storage_offset", "untyped_storage", "_base", "_is_view"),
}
_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


class AutocastParameter(nn.Parameter):
    """Takes the place of a weight that was all-gathered in half precision, while its block runs.

    It lies in the memory of the full-precision weight, which is empty until something needs it.

    Attributes:
        like: A plain tensor without memory that has the same shape, dtype and device.
        in_half_precision: The all-gathered weight, or None while its memory is freed.
        in_full_precision: Returns the weight in its own dtype, all-gathering it if necessary.
    """

    like: torch.Tensor
    in_half_precision: torch.Tensor | None
    in_full_precision: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CAST_BY_AUTOCAST:
            args = [_operand(value) for value in args]
            return func(*args, **{key: _operand(value) for key, value in kwargs.items()})
        if args and isinstance(args[0], AutocastParameter):
            if (name := attribute_name(func)) in METADATA_ATTRIBUTES:
                return func(args[0].like, *args[1:], **kwargs)
            if name in _FLAGS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
        return _call_in_full_precision(func, args, kwargs, lambda p: p.in_full_precision())

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.data.clone(), self.requires_grad)


class DispatchingAutocastParameter(AutocastParameter):
    """Also gives the full precision to operators that C++ calls, as TorchScript and `vmap` do.

    torch.compile cannot trace such a class, so compiled blocks use `AutocastParameter` itself.
    """

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_in_full_precision(
            func, args, kwargs or {}, lambda p: p.in_full_precision().data
        )


def may_be_cast(module: nn.Module, key: str, is_compiled: bool) -> bool:
    """Guess whether autocast casts the parameter `key` of `module`: a matrix, or a matrix's bias.

    A wrong guess costs one more all-gather, until a training step has shown it. In a compiled
    block it would also break the graph, so there only torch's own layers and GPT-2's count.
    """
    is_plain = type(module).forward in [layer.forward for layer in _PLAIN_LAYERS]
    if is_compiled and not is_plain and type(module).__name__ != "Conv1D":
        return False
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or key in ("bias_k", "bias_v"):
        return False
    if key.endswith("bias"):
        return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    return bool(getattr(module, key).ndim > 1)


def _call_in_full_precision(
    func: Any, args: Any, kwargs: Any, replace: Callable[[AutocastParameter], torch.Tensor]
) -> Any:
    """Call `func` with the result of `replace` for each `AutocastParameter` among its arguments."""
    full_args, kwargs = tree_map_only(AutocastParameter, replace, (args, kwargs))
    result = func(*full_args, **kwargs)
    return args[0] if args and result is full_args[0] else result


def _operand(value: Any) -> Any:
    """Return what to pass in place of `value` to a function whose weights autocast casts."""
    if not isinstance(value, AutocastParameter):
        return value
    half = value.in_half_precision
    if half is None or not _autocasts_to(half):
        return value.in_full_precision()
    with torch._C.DisableTorchFunctionSubclass():
        return half if value.requires_grad else half.detach()


def _autocasts_to(half: torch.Tensor) -> bool:
    """Return whether autocast now casts to this tensor's dtype, on its device."""
    kind = half.device.type
    is_on = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == half.dtype
    # Under `vmap` a function may be split into operators that autocast treats otherwise.
    return is_on and not torch._C._are_functorch_transforms_active()
