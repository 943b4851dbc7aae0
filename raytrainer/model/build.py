"""Builds the user's model and loads state dicts into it.

It also has context managers that restore a model's weights, device or train/eval modes on exit.
"""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.checkpoint.migrate import upgrade_manifest
from raytrainer.distributed.model_layout import is_placeholder
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.model.meta_build import build_without_weights
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, materialize
from raytrainer.text import join_problems
from raytrainer.utils import validation
from raytrainer.utils.pytree import SCALARS
from raytrainer.utils.seeding import seed_everything


def build_model(learner: Learner, seed: int, *, with_weights: bool = False) -> nn.Module:
    """Build and validate the learner's model.

    If `Learner.init` is set, the parameters are built without memory or values, to be filled later,
    unless `with_weights`.
    """
    seed_everything(seed)
    model: Any = learner.model
    if not isinstance(model, nn.Module):
        model = model() if learner.init is None or with_weights else build_without_weights(model)
    validation.check_instance("what `model` returned", model, nn.Module, "an nn.Module")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        validation.refuse("model", type(model).__name__, "pass the plain module inside it")
    if hasattr(model, "_orig_mod"):
        validation.refuse("model", "compiled", "pass the plain module, and Learner(compile=True)")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(
                f"The parameter {name} is lazy: run one batch through the model first"
            )
    return model  # type: ignore[no-any-return]


def plain_name(name: str) -> str:
    """Return a parameter's name without the prefixes that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def name_translator(model: nn.Module) -> Callable[[str], str]:
    """Return a function that maps a checkpoint's weight name to this model's name for the weight.

    The two names differ if only one of the models was wrapped by `torch.compile`.
    """
    names = (*model.state_dict(), *(n for n, _ in model.named_parameters(remove_duplicate=False)))
    by_plain_name = {plain_name(name): name for name in names}
    return lambda name: by_plain_name.get(plain_name(name), name)


def module_versions(model: nn.Module) -> dict[str, Any]:
    """Return the modules' versions from `state_dict()._metadata`, except the default version 1."""
    metadata = getattr(model.state_dict(), "_metadata", {}).items()
    return {
        plain_name(f"{name}."): entry
        for name, entry in metadata
        if entry != {"version": 1} and SCALARS.issuperset(map(type, entry.values()))
    }


def load_state(
    model: nn.Module, weights: Mapping[str, Any], saved_versions: Mapping[str, Any] | None = None
) -> Any:
    """Load `weights` into the model non-strictly, and return the missing and unexpected keys.

    `saved_versions` has the modules' state dict versions at the time of the save, from
    `module_versions`. Without it, the weights are taken to be of the modules' current versions.
    """
    current = model.state_dict()
    targets = load_targets(model, current)
    state: Any = OrderedDict(
        (name, _read_value(value, targets.get(name))) for name, value in weights.items()
    )
    state._metadata = getattr(current, "_metadata", {})
    if saved_versions is not None:
        for name in state._metadata:
            state._metadata[name] = saved_versions.get(plain_name(f"{name}."), {"version": 1})
    return model.load_state_dict(state, strict=False)


def load_targets(model: nn.Module, current: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the tensors of `current`, the model's state dict, that a load may write straight into.

    That avoids a second copy of the weights. `load_state` must still be called with them.
    """
    modules = model.named_modules(remove_duplicate=False)
    custom_prefixes = tuple(
        name and f"{name}." for name, module in modules if _has_custom_loading(module)
    )
    return {
        name: tensor
        for name, tensor in current.items()
        if type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (name.startswith(custom_prefixes) or is_placeholder(tensor) or tensor.is_meta)
    }


def _has_custom_loading(module: nn.Module) -> bool:
    """Return whether a module overrides or hooks the loading of its state dict.

    Weights must not be read straight into such a module's tensors. Its loading code expects those
    tensors to be unchanged, and distinct from the tensors in the state dict.
    """
    methods = (module._load_from_state_dict, module.load_state_dict)
    are_builtin = all(
        getattr(method, "__module__", "").startswith("torch.nn.modules") for method in methods
    )
    return not are_builtin or bool(module._load_state_dict_pre_hooks)


def _read_value(value: Any, target: torch.Tensor | None) -> Any:
    """Read one state dict value from a checkpoint into memory.

    A `LazyTensor` is read straight into `target`, the model's own tensor, if the shape and type
    allow.
    """
    if not isinstance(value, LazyTensor):
        return value if torch.is_tensor(value) else materialize_all(value)
    if target is None or target.shape != value.shape:
        return value.read()
    fits = target.is_floating_point() and value.dtype.is_floating_point
    return value.read_into(target) if fits else value.read()


def materialize_all(value: Any) -> Any:
    """Return `value` with every `LazyTensor` in it read into memory."""
    try:
        has_lazy = any(
            isinstance(tensor, LazyTensor) for tensor in nested_state.pack(value)[1].values()
        )
    except ConfigError:  # An unstorable value cannot have come from a checkpoint.
        return value
    return nested_state.map_state_tensors(value, materialize) if has_lazy else value


def check_weights_fit(
    model: nn.Module, weights: Mapping[str, Any], manifest: Mapping[str, Any], where: str
) -> None:
    """Raise a `ConfigError`, before anything changes, if the model cannot load `weights`."""
    current, left_out = model.state_dict(), set(map(plain_name, manifest["left_out"]))
    problems = [f"the model has no {name}" for name in weights if name not in current]
    for name, value in current.items():
        if name not in weights:
            problems += [] if plain_name(name) in left_out else [f"the checkpoint has no {name}"]
        elif torch.is_tensor(value) and tuple(value.shape) != tuple(weights[name].shape):
            saved = tuple(weights[name].shape)
            problems.append(f"{name} has shape {tuple(value.shape)} here and {saved} there")
    if not problems:
        return
    with contextlib.suppress(Exception):  # A module may resize or rename as it loads.
        missing, unexpected = load_state(
            copy.deepcopy(model), weights, upgrade_manifest(manifest)["versions"]
        )
        if not unexpected and left_out.issuperset(map(plain_name, missing)):
            return
    raise ConfigError(f"The model does not fit {where}: {join_problems(problems)}")


def set_training_mode(model: nn.Module, trained: Collection[int]) -> list[str]:
    """Call `model.train()`, but keep in eval mode the submodules that the user has put there.

    Return the names of those submodules. A submodule is kept if it is in eval mode while its parent
    is in training mode, and it has either no children or no trained parameter. `trained` holds the
    ids of the trained parameters.
    """
    in_eval: dict[str, nn.Module] = {}

    def visit(parent: nn.Module, path: str) -> None:
        for name, child in parent.named_children():
            is_trained = any(id(parameter) in trained for parameter in child.parameters())
            if child.training:
                visit(child, f"{path}{name}.")
            elif not is_trained or next(child.children(), None) is None:
                in_eval[path + name] = child

    if model.training:
        visit(model, "")
    modes = [(module, module.training) for part in in_eval.values() for module in part.modules()]
    model.train()
    for module, training in modes:
        module.training = training
    return list(in_eval)


def names_in_eval_mode(model: nn.Module) -> list[str]:
    """Return the names of the outermost modules that are in eval mode."""
    if not model.training:
        return ["the whole model"]
    modes = {name: module.training for name, module in model.named_modules()}
    return [name for name, on in modes.items() if not on and modes[name.rpartition(".")[0]]]


def on_cpu(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict with its tensors on the CPU."""
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in weights.items()}


@contextlib.contextmanager
def preserving_modes(model: nn.Module) -> Iterator[None]:
    """Restore each module's train or eval mode on exit, such as a frozen BatchNorm's."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # Some models do more in `train` than set a flag.
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def preserving_device(model: nn.Module) -> Iterator[None]:
    """Move the model back on exit to the device that its first parameter was on."""
    device = next((parameter.device for parameter in model.parameters()), None)
    try:
        yield
    finally:
        with contextlib.suppress(torch.AcceleratorError):  # The block's own error says more.
            model.to(device)


@contextlib.contextmanager
def preserving_requires_grad(model: nn.Module) -> Iterator[None]:
    """Restore each parameter's `requires_grad` on exit, in case user code has changed it."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, trained in flags:
            parameter.requires_grad_(trained)


@contextlib.contextmanager
def preserving_weights(model: nn.Module) -> Iterator[None]:
    """Restore the model's weights on exit, from a copy that is kept on the host."""
    snapshot = model.state_dict()
    for name, value in snapshot.items():
        snapshot[name] = (
            value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        )
    try:
        yield
    finally:
        model.load_state_dict(snapshot)
