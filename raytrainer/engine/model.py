"""Builds the model, and readies it for the step."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrainer import checks
from raytrainer.checkpoint.snapshot import read_weights
from raytrainer.checkpoint.store import StoredCheckpoint
from raytrainer.data.seeding import seed_everything
from raytrainer.engine.buffers import Buffers
from raytrainer.errors import ConfigError


def build_model(source: nn.Module | Callable[[], nn.Module], seed: int) -> nn.Module:
    seed_everything(seed)
    model = source if isinstance(source, nn.Module) else source()
    checks.instance("what `model` returned", model, nn.Module, "an nn.Module")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        checks.refuse("model", type(model).__name__, "pass the plain module inside it")
    if hasattr(model, "_orig_mod"):
        checks.refuse("model", "compiled", "pass the plain module, and Learner(compile=True)")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(
                f"The parameter {name} is lazy: run one batch through the model first"
            )
    return model


def check_fit(
    model: nn.Module, weights: Mapping[str, Any], left_out: list[str], where: str
) -> None:
    """Refuse weights from a model of another shape, before anything is changed."""
    own = model.state_dict()
    problems = [f"the model has no {name}" for name in weights if name not in own]
    for name, value in own.items():
        if name not in weights:
            problems += [] if name in left_out else [f"the checkpoint has no {name}"]
        elif torch.is_tensor(value) and value.shape != weights[name].shape:
            saved = tuple(weights[name].shape)
            problems.append(f"{name} has shape {tuple(value.shape)} here and {saved} there")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(f"The model does not fit {where}: {'; '.join(problems[:3])}{more}")


def fill(model: nn.Module, stored: StoredCheckpoint) -> None:
    weights, left_out = read_weights(stored)
    check_fit(model, weights, left_out, str(stored._files))
    model.load_state_dict(weights, strict=False)


def on_cpu(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in weights.items()}


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back, such as a frozen BatchNorm's."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # For the models that do more in `train` than set a flag.
        for module, training in modes:
            module.training = training


def sparse_parameters(model: nn.Module) -> set[int]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight) for table in tables if table.sparse}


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
