"""Builds a model whose parameters take no memory. Its buffers are computed as usual."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from raytrainer.parallel.sharding import hollow


def build_weightless(build: Callable[[], Any]) -> Any:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        # A recurrent layer holds weak references to its weights, which forbid the swap.
        ours = threading.get_ident() == thread and not isinstance(module, nn.RNNBase)
        if ours and type(parameter) is nn.Parameter and not parameter.is_meta:
            _swap(parameter, torch.empty_like(parameter, device="meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = build()
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta:
                _swap(parameter, hollow(parameter.shape, parameter.dtype))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                setattr(module, name, hollow(buffer.shape, buffer.dtype).clone())
    return model


def _swap(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """In place, so that ties and all other references to it hold."""
    other = nn.Parameter(data, parameter.requires_grad)
    vars(other).update(vars(parameter))
    hooks = [*(parameter._backward_hooks or {}).values()]
    torch.utils.swap_tensors(parameter, other)
    for hook in hooks:
        parameter.register_hook(hook)
