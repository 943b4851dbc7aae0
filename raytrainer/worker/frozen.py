"""`Learner.frozen`: modules that a step uses, and that are neither trained nor saved."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from raytrainer import checks
from raytrainer.state.model import keeping_modes


def build_frozen(
    given: Mapping[str, Any], model: nn.Module, device: torch.device, undo: contextlib.ExitStack
) -> dict[str, nn.Module]:
    """`undo` gives each back as it was, since it may be the caller's own."""
    found = {}
    for name, source in given.items():
        module = source if isinstance(source, nn.Module) else source()
        checks.instance(f"what frozen[{name!r}] returned", module, nn.Module, "an nn.Module")
        if not set(map(id, _tensors(model))).isdisjoint(map(id, _tensors(module))):
            fix = "it shares tensors with the model, which training would change. Use copy.deepcopy"
            checks.refuse(f"frozen[{name!r}]", type(module).__name__, fix)
        for parameter in module.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        if tensors := _tensors(module):
            undo.callback(module.to, tensors[0].device)
        undo.enter_context(keeping_modes(module))
        module.to(device).requires_grad_(False).eval()
        found[name] = module
    return found


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
