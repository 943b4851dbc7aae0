"""Gradient checkpointing."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrainer import checks
from raytrainer.state.buffers import Buffers


@contextlib.contextmanager
def recomputing(model: nn.Module, which: bool | tuple[type[nn.Module], ...]) -> Iterator[None]:
    """Gradient checkpointing, which leaves the model's keys as they are."""
    native: Any = model
    if which is True and getattr(model, "supports_gradient_checkpointing", False):
        # Hugging Face's models must also turn their caches off, which only they know how to.
        native.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            yield
        finally:
            native.gradient_checkpointing_disable()
        return
    blocks = list(dict.fromkeys(_blocks(model, which))) if which else []
    if which and not blocks:
        checks.refuse(
            "grad_checkpointing", which, "the model has no such blocks; name their classes"
        )
    before = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = partial(_recompute, block, block.forward)
    try:
        yield
    finally:
        for block, forward in zip(blocks, before, strict=True):
            del block.forward
            if forward is not None:
                block.forward = forward


def _blocks(parent: nn.Module, which: bool | tuple[type[nn.Module], ...]) -> Iterator[nn.Module]:
    """The outermost modules of the given classes, or those that a container repeats."""
    kinds = Counter(type(child) for child in parent.children())
    container = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in parent.children():
        if isinstance(which, tuple):
            chosen = isinstance(child, which)
        else:
            runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            trained = next(child.parameters(), None) is not None
            chosen = container and kinds[type(child)] > 1 and runs and trained
        yield from [child] if chosen else _blocks(child, which)


def _recompute(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if next(block.buffers(), None) is None:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
    passes = 0

    def run(*args: Any) -> Any:
        nonlocal passes
        passes += 1
        if passes == 1:
            return forward(*args, **kwargs)
        buffers = Buffers(block)  # The second pass must not count the batch in BatchNorm again.
        before = buffers.copy()
        try:
            return forward(*args, **kwargs)
        finally:
            buffers.restore(before)

    return checkpoint(run, *args, use_reentrant=False)
