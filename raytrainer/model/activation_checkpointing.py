"""Gradient checkpointing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrainer.distributed.batch_norm.scope import is_batch_norm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.model_layout import blocks_of
from raytrainer.utils import validation


@contextlib.contextmanager
def recomputing(model: nn.Module, which: bool | tuple[type[nn.Module], ...]) -> Iterator[None]:
    """Gradient checkpointing, which leaves the model's keys as they are."""
    # Hugging Face's models must also turn their caches off, which only they know how to.
    natives: list[Any] = list(dict.fromkeys(_natives(model)))
    own = {id(each) for native in natives for each in native.modules()} if which is True else set()
    found = blocks_of(model, None if isinstance(which, bool) else which) if which else ()
    blocks = [block for block in found if own.isdisjoint(map(id, block.modules()))]
    if which and not (blocks or own):
        validation.refuse(
            "grad_checkpointing", which, "the model has no such blocks; name their classes"
        )
    with contextlib.ExitStack() as undo:
        for native in natives if which else ():
            if own:
                native.gradient_checkpointing_enable({"use_reentrant": False})
                undo.callback(native.gradient_checkpointing_disable)
            elif getattr(getattr(native, "config", None), "use_cache", False):
                undo.callback(setattr, native.config, "use_cache", True)
                native.config.use_cache = False
        for block in filterfalse(is_batch_norm, blocks):  # It keeps only its input anyway.
            undo.callback(_unwrap, block, vars(block).get("forward"))
            block.forward = partial(_recompute, block, block.forward)
        yield


def _natives(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have gradient checkpointing of their own."""
    if getattr(module, "supports_gradient_checkpointing", False):
        yield module
    else:
        for child in module.children():
            yield from _natives(child)


def _unwrap(block: nn.Module, forward: Callable[..., Any] | None) -> None:
    del block.forward
    if forward is not None:
        block.forward = forward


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
        buffers = BufferTracker(
            block
        )  # The second pass must not count the batch in BatchNorm again.
        before = buffers.copy()
        try:
            return forward(*args, **kwargs)
        finally:
            buffers.restore(before)

    return checkpoint(run, *args, use_reentrant=False)
