"""Builds the model, fills it, and lends it out."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer import checks
from raytrainer.data.nested import SCALARS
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


def plain_name(name: str) -> str:
    """As the model would have it if none of its parts were compiled."""
    return name.replace("_orig_mod.", "")


def own_names(model: nn.Module) -> Callable[[str], str]:
    """From a stored name to this model's, whichever parts either has compiled."""
    names = (*model.state_dict(), *(n for n, _ in model.named_parameters(remove_duplicate=False)))
    own = {plain_name(name): name for name in names}
    return lambda name: own.get(plain_name(name), name)


def versions(model: nn.Module) -> dict[str, Any]:
    """What `state_dict` notes of each module for `load_state_dict`, where it is not the usual."""
    noted = getattr(model.state_dict(), "_metadata", {}).items()
    return {
        plain_name(f"{name}."): each
        for name, each in noted
        if each != {"version": 1} and SCALARS.issuperset(map(type, each.values()))
    }


def put(
    model: nn.Module, weights: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> Any:
    """Load what there is. Without the `saved` versions, the weights are of this very code."""
    state: Any = OrderedDict(weights)
    state._metadata = getattr(model.state_dict(), "_metadata", {})
    if saved is not None:
        for name in state._metadata:
            state._metadata[name] = saved.get(plain_name(f"{name}."), {"version": 1})
    return model.load_state_dict(state, strict=False)


def check_fit(
    model: nn.Module, weights: Mapping[str, Any], manifest: Mapping[str, Any], where: str
) -> None:
    """Refuse weights that the model would not take, before anything is changed."""
    own, left_out = model.state_dict(), set(map(plain_name, manifest["left_out"]))
    problems = [f"the model has no {name}" for name in weights if name not in own]
    for name, value in own.items():
        if name not in weights:
            problems += [] if plain_name(name) in left_out else [f"the checkpoint has no {name}"]
        elif torch.is_tensor(value) and value.shape != weights[name].shape:
            saved = tuple(weights[name].shape)
            problems.append(f"{name} has shape {tuple(value.shape)} here and {saved} there")
    if not problems:
        return
    with contextlib.suppress(Exception):  # A module may resize or rename as it loads.
        missing, unexpected = put(copy.deepcopy(model), weights, manifest.get("versions"))
        if not unexpected and left_out.issuperset(map(plain_name, missing)):
            return
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    raise ConfigError(f"The model does not fit {where}: {'; '.join(problems[:3])}{more}")


def start_training(model: nn.Module, trained: Collection[int]) -> list[str]:
    """`model.train()`, but for the parts that were meant to stay in eval mode; returns those.

    Those are leaves, and parts with none of the `trained` ids, in a parent that is training.
    """
    kept: dict[str, nn.Module] = {}

    def visit(parent: nn.Module, path: str) -> None:
        for name, child in parent.named_children():
            learns = any(id(parameter) in trained for parameter in child.parameters())
            if child.training:
                visit(child, f"{path}{name}.")
            elif not learns or next(child.children(), None) is None:
                kept[path + name] = child

    if model.training:
        visit(model, "")
    modes = [(module, module.training) for part in kept.values() for module in part.modules()]
    model.train()
    for module, training in modes:
        module.training = training
    return list(kept)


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
