"""Builds the model, fills it, and lends it out."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer import checks
from raytrainer.checkpoint.snapshot import read_weights
from raytrainer.checkpoint.store import StoredCheckpoint, files_of
from raytrainer.data.seeding import seed_everything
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
    check_fit(model, weights, left_out, str(files_of(stored)))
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


@contextlib.contextmanager
def keeping_weights(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has its weights back. Meanwhile they lie on the host."""
    kept = model.state_dict()
    for name, value in kept.items():
        kept[name] = value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
    try:
        yield
    finally:
        model.load_state_dict(kept)
