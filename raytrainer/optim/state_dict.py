"""Converts one optimizer's `state_dict` between torch's parameter indices and parameter names.

Names, unlike indices, let a parameter's state be loaded by whichever rank owns the parameter, even
after the user has rearranged the `param_groups`. `parameter_states.py` uses these functions to save
and restore all of a rank's optimizers.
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

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.utils import validation
from raytrainer.utils.pytree import SCALARS

ParameterNames = Mapping[int, str]  # Each parameter's name, by its id.

_REQUIRED_ATTRIBUTES = ("step", "param_groups", "state_dict", "load_state_dict")
_MASTER_WEIGHTS_KEY = "raytrainer.copies"


def check_optimizer(optimizer: Any) -> None:
    """Raise `ConfigError` unless the value is an optimizer whose `step` needs no closure."""
    if not all(hasattr(optimizer, name) for name in _REQUIRED_ATTRIBUTES) or isinstance(
        optimizer, type
    ):
        fix = "return an optimizer or a list of them"
        validation.refuse("what `optimizer` returned", optimizer, fix)
    try:
        # A scheduler replaces `step` with a function whose signature still has `self`.
        signature = inspect.signature(optimizer.step)
        signature.bind(*[optimizer] * ("self" in signature.parameters))
    except TypeError:
        validation.refuse(
            "optimizer",
            type(optimizer).__name__,
            "its step needs a closure, to compute the loss again, and a step here is computed "
            "once. Use an optimizer that works from the gradient alone",
        )


def nested_optimizers(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer and all the optimizers that it wraps, keyed by attribute path.

    The outermost optimizer has the key `""`.
    """
    by_path = {"": optimizer}
    for name, value in vars(optimizer).items():
        items = enumerate(value if type(value) in (list, tuple) else [value])
        for index, inner in value.items() if type(value) is dict else items:
            if isinstance(inner, Optimizer) and inner is not optimizer:
                by_path |= {
                    f"{name}.{index}/{path}": layer
                    for path, layer in nested_optimizers(inner).items()
                }
    return by_path


def separately_saved(optimizer: Any) -> dict[str, Any]:
    """Return the optimizers whose `state_dict` must each be saved, keyed by attribute path.

    These are `optimizer` itself, and any optimizer inside it whose state the wrapper's `state_dict`
    leaves out.
    """
    by_path: dict[str, Any] = {}
    for path, layer in nested_optimizers(optimizer).items():
        outer = [wrapper for known, wrapper in by_path.items() if path.startswith(known)]
        has_custom_state_dict = any(
            type(wrapper).state_dict is not Optimizer.state_dict for wrapper in outer
        )
        if not has_custom_state_dict and not any(wrapper.state is layer.state for wrapper in outer):
            by_path[path] = layer
    return by_path


def split_state(
    optimizer: Any, names: ParameterNames
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Split an optimizer's state dict into three dicts, to save its state by parameter name.

    The first has each parameter's state by name. The second has the entries of `"state"` that
    belong to no parameter. The third has the top-level keys other than `"state"` and
    `"param_groups"`. A state dict that cannot be split by parameter goes whole into the third.
    """
    packed = _read_state_dict(optimizer)
    if copies := _master_weights(optimizer, names):
        return {}, {}, packed | {_MASTER_WEIGHTS_KEY: copies}
    if (indices := _state_keys(optimizer, packed, names)) is None:
        return {}, {}, packed
    del packed["param_groups"]
    states = dict(packed.pop("state"))
    named = {name: states.pop(index) for name, (index, _) in indices.items() if index in states}
    return named, {key: value for key, value in states.items() if isinstance(key, str)}, packed


def load_state(
    optimizer: Any,
    names: ParameterNames,
    states: Mapping[str, Any],
    loose: Mapping[str, Any],
    other_entries: Mapping[str, Any],
    same_type: Collection[str],
) -> None:
    """Load an optimizer from the three dicts that `split_state` returned.

    `states` has each parameter's state by name, and its tensors are used without a copy. `loose`
    has the state that belongs to no parameter, and `other_entries` the state dict's other keys.
    `same_type` names the parameters whose dtype is unchanged since the save.
    """
    packed, other_entries = _read_state_dict(optimizer), dict(other_entries)
    for tensor, saved in zip(
        _master_weights(optimizer, names), other_entries.pop(_MASTER_WEIGHTS_KEY, ()), strict=False
    ):
        tensor.copy_(saved)
    indices = _state_keys(optimizer, packed, names) or {}
    loaded = {name: indices[name] for name in states if name in indices}
    if indices:
        by_index = {index: states[name] for name, (index, _) in loaded.items()}
        packed["state"] = {**packed["state"], **copy.deepcopy(loose), **by_index}
    with _keeping_groups(optimizer):
        optimizer.load_state_dict(packed | copy.deepcopy(other_entries))
    # torch casts a state to its parameter's type, also one that is meant to be wider or an integer.
    for layer_state in (
        getattr(layer, "state", {}) for layer in nested_optimizers(optimizer).values()
    ):
        for name, (_, parameter) in loaded.items():
            if parameter in layer_state and name in same_type:
                layer_state[parameter] = _restore_saved_types(layer_state[parameter], states[name])
    for layer in nested_optimizers(optimizer).values():
        _match_fused_strides(layer)


def _match_fused_strides(optimizer: Any) -> None:
    """Give a fused optimizer's state the strides of its parameters, such as channels-last ones.

    State is saved and sent contiguous, but a fused kernel pairs elements by their place in memory.
    """
    groups = (group for group in getattr(optimizer, "param_groups", ()) if group.get("fused"))
    for parameter in (p for group in groups for p in group["params"] if not p.is_contiguous()):
        state = getattr(optimizer, "state", {}).get(parameter, {})
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def loads_onto_parameters(optimizer: Any) -> bool:
    """Return whether an optimizer loads its state as torch does, onto the parameters' device."""
    return all(
        type(layer).load_state_dict is Optimizer.load_state_dict
        for layer in nested_optimizers(optimizer).values()
    )


def scalar_attributes(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's scalar attributes, such as a step count that `state_dict` omits."""
    return {
        f"{path}{name}": value
        for path, layer in nested_optimizers(optimizer).items()
        for name, value in vars(layer).items()
        if type(value) in SCALARS
    }


def set_scalar_attributes(optimizer: Any, values: Mapping[str, Any]) -> None:
    """Restore the scalar attributes, such as a step count, of an optimizer and those it wraps.

    `values` comes from `scalar_attributes`. A value for a wrapped optimizer that no longer exists
    is ignored.
    """
    by_path = nested_optimizers(optimizer)
    for key, value in values.items():
        path, slash, name = key.rpartition("/")
        if path + slash in by_path:
            vars(by_path[path + slash])[name] = value


def _read_state_dict(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's `state_dict`, without parameters that have left their groups."""
    try:
        return dict(optimizer.state_dict())
    # torch raises this for the state of a parameter that has been taken out of its group.
    except KeyError:
        members = set(map(id, optimized_parameters([optimizer])))
        gone = [key for key in optimizer.state if torch.is_tensor(key) and id(key) not in members]
        aside = {key: optimizer.state.pop(key) for key in gone}
        try:
            return dict(optimizer.state_dict())
        finally:
            optimizer.state.update(aside)


def _master_weights(optimizer: Any, names: ParameterNames) -> list[torch.Tensor]:
    """Return an optimizer's own copies of the weights, such as fp32 master weights.

    The list is empty if the optimizer updates the model's parameters directly.
    """
    tensors = optimized_parameters([optimizer])
    return (
        []
        if any(id(tensor) in names for tensor in tensors)
        else [tensor.detach() for tensor in tensors]
    )


def _state_keys(
    optimizer: Any, packed: Mapping[str, Any], names: ParameterNames
) -> dict[str, tuple[Any, torch.Tensor]] | None:
    """Map each parameter's name to its key in `packed["state"]` and to the parameter itself.

    `packed` is the optimizer's state dict. Return None if it does not have torch's usual layout.
    """
    with contextlib.suppress(KeyError, TypeError, ValueError):
        pairs = zip(optimizer.param_groups, packed["param_groups"], strict=True)
        by_name = {
            names[id(parameter)]: (index, parameter)
            for group, numbered in pairs
            for parameter, index in zip(group["params"], numbered["params"], strict=True)
            if id(parameter) in names
        }
        known_indices = {index for group in packed["param_groups"] for index in group["params"]}
        if all(key in known_indices or isinstance(key, str) for key in packed["state"]):
            return by_name
    return None


@contextlib.contextmanager
def _keeping_groups(optimizer: Any) -> Iterator[None]:
    """Keep an optimizer's `param_groups` and `state` the same objects across `load_state_dict`.

    torch's loading replaces both with new objects. An optimizer that wraps another would then no
    longer share them with the inner optimizer.
    """
    all_layers = list(nested_optimizers(optimizer).values())
    groups = [(list(layer.param_groups), layer.param_groups) for layer in all_layers]
    states = [getattr(layer, "state", None) for layer in all_layers]
    settings = [(group, dict(group)) for layer_groups, _ in groups for group in layer_groups]
    yield
    for layer, (members, holder), state in zip(all_layers, groups, states, strict=True):
        holder[:] = members
        if "param_groups" in vars(layer):
            layer.param_groups = holder
        if state is not None and vars(layer).get("state", state) is not state:
            loaded, layer.state = layer.state, state
            state.update(loaded)
    for group, before in settings:
        group.update(before)


def _restore_saved_types(loaded: Any, saved: Any) -> Any:
    """Undo the casts that `Optimizer.load_state_dict` applied to one parameter's state.

    Return `loaded` with the dtypes and Python types that its values have in `saved`.
    """
    if torch.is_tensor(loaded) and torch.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update(
            {k: _restore_saved_types(loaded[k], v) for k, v in saved.items() if k in loaded}
        )
    elif type(loaded) in (list, tuple) and type(saved) is type(loaded):
        return type(loaded)(map(_restore_saved_types, loaded, saved))
    elif isinstance(saved, deque):
        return deque(map(_restore_saved_types, loaded, saved), saved.maxlen)
    elif isinstance(saved, str):  # torch takes a text for a sequence, and garbles it.
        return saved
    return loaded
