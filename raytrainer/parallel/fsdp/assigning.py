"""Which parameters are gathered together, and which stay whole on every worker."""

from __future__ import annotations

from collections import Counter, defaultdict

import torch
from torch import nn

from raytrainer import checks
from raytrainer.checkpoint.codec import DTYPES
from raytrainer.parallel.blocks import Classes, blocks_of


def choose_blocks(model: nn.Module, classes: Classes | None) -> list[nn.Module]:
    blocks = blocks_of(model, classes)
    if classes and not blocks:
        checks.refuse("FSDP.blocks", classes, "the model has no module of these classes inside it")
    return blocks or _layers(model)


def assign(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module | None, list[nn.Parameter]]:
    """By block. Under `None`: those that lie outside the blocks, or in more than one."""
    inside = {id(module) for block in blocks for module in block.modules()}
    homes: dict[int, set[nn.Module | None]] = defaultdict(set)
    for block in blocks:
        for parameter in block.parameters():
            homes[id(parameter)].add(block)
    for module in model.modules():
        for parameter in () if id(module) in inside else module.parameters(recurse=False):
            homes[id(parameter)].add(None)
    found: dict[nn.Module | None, list[nn.Parameter]] = {None: [], **{b: [] for b in blocks}}
    for parameter in _shardable(model):
        home, *others = homes[id(parameter)]
        found[None if others else home].append(parameter)
    return {home: _of_main_dtype(own) for home, own in found.items() if own}


def _layers(parent: nn.Module) -> list[nn.Module]:
    found = []
    for child in parent.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += _layers(child)
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            found.append(child)
    return list(dict.fromkeys(found))


def _shardable(model: nn.Module) -> list[nn.Parameter]:
    """The others have no rows, or behaviour that would not survive being gathered."""
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    special = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.RNNBase) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False)
    }
    return [
        p
        for p in model.parameters()
        if id(p) in stored
        and id(p) not in special
        and type(p) is nn.Parameter
        and p.layout == torch.strided
        and p.dtype in DTYPES
        and p.numel() > 1
        and not (p._backward_hooks or p._post_accumulate_grad_hooks)
    ]


def _of_main_dtype(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """torch reduces a block's gradients in one dtype."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in parameters if p.dtype == sizes.most_common(1)[0][0]]
