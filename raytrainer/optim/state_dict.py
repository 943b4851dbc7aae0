"""One optimizer's state, through its own `state_dict`, with each parameter's under its name.

By name, a state can go to whichever worker owns the parameter, and survives regrouped code.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from raytrainer.distributed.strategy import optimized
from raytrainer.utils import validation
from raytrainer.utils.pytree import SCALARS

Names = Mapping[int, str]  # By the parameter's id.

_NEEDED = ("step", "param_groups", "state_dict", "load_state_dict")
_COPIES = "raytrainer.copies"


def check_optimizer(optimizer: Any) -> None:
    if not all(hasattr(optimizer, name) for name in _NEEDED) or isinstance(optimizer, type):
        fix = "return an optimizer or a list of them"
        validation.refuse("what `optimizer` returned", optimizer, fix)
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        validation.refuse(
            "optimizer",
            type(optimizer).__name__,
            "its step needs a closure, to compute the loss again, and a step here is computed "
            "once. Use an optimizer that works from the gradient alone",
        )


def layers(optimizer: Any) -> dict[str, Any]:
    """It, under `""`, and the optimizers that it wraps, by their paths."""
    found = {"": optimizer}
    for name, value in vars(optimizer).items():
        held = enumerate(value if type(value) in (list, tuple) else [value])
        for index, inner in value.items() if type(value) is dict else held:
            if isinstance(inner, Optimizer) and inner is not optimizer:
                found |= {f"{name}.{index}/{path}": each for path, each in layers(inner).items()}
    return found


def uncovered(optimizer: Any) -> dict[str, Any]:
    """Those of its `layers` that need a `state_dict` call of their own."""
    found: dict[str, Any] = {}
    for path, layer in layers(optimizer).items():
        outer = [each for known, each in found.items() if path.startswith(known)]
        speaks = any(type(each).state_dict is not Optimizer.state_dict for each in outer)
        if not speaks and not any(each.state is layer.state for each in outer):
            found[path] = layer
    return found


def split(optimizer: Any, names: Names) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its parameters' states, what else is under `"state"`, and what is beside that."""
    packed = _packed(optimizer)
    if copies := _copies(optimizer, names):
        return {}, {}, packed | {_COPIES: copies}
    if (indices := _indices(optimizer, packed, names)) is None:
        return {}, {}, packed
    del packed["param_groups"]
    states = dict(packed.pop("state"))
    named = {name: states.pop(index) for name, (index, _) in indices.items() if index in states}
    return named, {key: value for key, value in states.items() if isinstance(key, str)}, packed


def load(
    optimizer: Any,
    names: Names,
    states: Mapping[str, Any],
    loose: Mapping[str, Any],
    beside: Mapping[str, Any],
    same_type: Collection[str],
) -> None:
    """What `split` gave. It takes over the tensors in `states`.

    `same_type`: the parameters whose dtype is still as saved.
    """
    packed, beside = _packed(optimizer), dict(beside)
    for own, saved in zip(_copies(optimizer, names), beside.pop(_COPIES, ()), strict=False):
        own.copy_(saved)
    indices = _indices(optimizer, packed, names) or {}
    loaded = {name: indices[name] for name in states if name in indices}
    if indices:
        by_index = {index: states[name] for name, (index, _) in loaded.items()}
        packed["state"] = {**packed["state"], **copy.deepcopy(loose), **by_index}
    with _keeping_groups(optimizer):
        optimizer.load_state_dict(packed | copy.deepcopy(beside))
    # torch casts a state to its parameter's type, also one that is meant to be wider or whole.
    for held in (getattr(layer, "state", {}) for layer in layers(optimizer).values()):
        for name, (_, parameter) in loaded.items():
            if parameter in held and name in same_type:
                held[parameter] = _as_saved(held[parameter], states[name])


def scalars(optimizer: Any) -> dict[str, Any]:
    """Such as a wrapper's count of steps, which a `state_dict` may well lack."""
    return {
        f"{path}{name}": value
        for path, layer in layers(optimizer).items()
        for name, value in vars(layer).items()
        if type(value) in SCALARS
    }


def set_scalars(optimizer: Any, values: Mapping[str, Any]) -> None:
    found = layers(optimizer)
    for key, value in values.items():
        path, slash, name = key.rpartition("/")
        if path + slash in found:
            vars(found[path + slash])[name] = value


def _packed(optimizer: Any) -> dict[str, Any]:
    try:
        return dict(optimizer.state_dict())
    except KeyError:  # torch's, at the state of a parameter that has been taken out of its group.
        members = set(map(id, optimized([optimizer])))
        gone = [key for key in optimizer.state if torch.is_tensor(key) and id(key) not in members]
        aside = {key: optimizer.state.pop(key) for key in gone}
        try:
            return dict(optimizer.state_dict())
        finally:
            optimizer.state.update(aside)


def _copies(optimizer: Any, names: Names) -> list[torch.Tensor]:
    """What a wrapped optimizer updates, if that is not the model: master weights, say."""
    own = optimized([optimizer])
    return [] if any(id(each) in names for each in own) else [each.detach() for each in own]


def _indices(
    optimizer: Any, packed: Mapping[str, Any], names: Names
) -> dict[str, tuple[Any, torch.Tensor]] | None:
    """Each parameter's key in `packed["state"]`. `None` if it has a form of its own."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        pairs = zip(optimizer.param_groups, packed["param_groups"], strict=True)
        found = {
            names[id(parameter)]: (index, parameter)
            for group, numbered in pairs
            for parameter, index in zip(group["params"], numbered["params"], strict=True)
            if id(parameter) in names
        }
        own = {index for group in packed["param_groups"] for index in group["params"]}
        if all(key in own or isinstance(key, str) for key in packed["state"]):
            return found
    return None


@contextlib.contextmanager
def _keeping_groups(optimizer: Any) -> Iterator[None]:
    """Loading makes new groups, which cuts a wrapper off from what it wraps. These stay."""
    every = list(layers(optimizer).values())
    groups = [(list(layer.param_groups), layer.param_groups) for layer in every]
    states = [getattr(layer, "state", None) for layer in every]
    settings = [(group, dict(group)) for each, _ in groups for group in each]
    yield
    for layer, (members, holder), state in zip(every, groups, states, strict=True):
        holder[:] = members
        if "param_groups" in vars(layer):
            layer.param_groups = holder
        if state is not None and vars(layer).get("state", state) is not state:
            loaded, layer.state = layer.state, state
            state.update(loaded)
    for group, before in settings:
        group.update(before)


def _as_saved(loaded: Any, saved: Any) -> Any:
    if torch.is_tensor(loaded) and torch.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device, copy=True)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({k: _as_saved(loaded[k], v) for k, v in saved.items() if k in loaded})
    elif type(loaded) in (list, tuple) and type(saved) is type(loaded):
        return type(loaded)(map(_as_saved, loaded, saved))
    elif isinstance(saved, deque):
        return deque(map(_as_saved, loaded, saved), saved.maxlen)
    elif isinstance(saved, str):  # torch takes a text for a sequence, and garbles it.
        return saved
    return loaded
