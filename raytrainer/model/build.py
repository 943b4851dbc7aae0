"""`Learner.frozen`: modules that a step uses, and that are neither trained nor saved.

Builds the model, fills it, and lends it out.

Builds a model whose parameters take no memory. Its buffers are computed as usual.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.checkpoint.migrate import upgrade_manifest
from raytrainer.distributed.model_layout import hollow, is_hollow
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, materialize
from raytrainer.text import join_problems
from raytrainer.utils import validation
from raytrainer.utils.pytree import SCALARS
from raytrainer.utils.seeding import seed_everything


def build_weightless(build: Callable[[], Any]) -> Any:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        # A recurrent layer holds weak references to its weights, which forbid the swap.
        ours = threading.get_ident() == thread and not isinstance(module, nn.RNNBase)
        if ours and type(parameter) is nn.Parameter and not parameter.is_meta:
            _swap(parameter, torch.empty_like(parameter, device="meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = build()
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta:
                _swap(parameter, hollow(parameter.shape, parameter.dtype))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                setattr(module, name, hollow(buffer.shape, buffer.dtype).clone())
    return model


def _swap(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """In place, so that ties and all other references to it hold."""
    other = nn.Parameter(data, parameter.requires_grad)
    vars(other).update(vars(parameter))
    hooks = [*(parameter._backward_hooks or {}).values()]
    torch.utils.swap_tensors(parameter, other)
    for hook in hooks:
        parameter.register_hook(hook)


def build_model(learner: Learner, seed: int) -> nn.Module:
    """With an `init`, its parameters are hollow."""
    seed_everything(seed)
    model: Any = learner.model
    if not isinstance(model, nn.Module):
        model = model() if learner.init is None else build_weightless(model)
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
    own = model.state_dict()
    modules = model.named_modules(remove_duplicate=False)
    custom = tuple(name and f"{name}." for name, module in modules if _loads_its_own_way(module))
    state: Any = OrderedDict(
        (name, _streamed(value, None if name.startswith(custom) else own.get(name)))
        for name, value in weights.items()
    )
    state._metadata = getattr(own, "_metadata", {})
    if saved is not None:
        for name in state._metadata:
            state._metadata[name] = saved.get(plain_name(f"{name}."), {"version": 1})
    return model.load_state_dict(state, strict=False)


def _loads_its_own_way(module: nn.Module) -> bool:
    """Such code must find its tensors as they were, and apart from those that it is given."""
    methods = (module._load_from_state_dict, module.load_state_dict)
    torchs = all(getattr(each, "__module__", "").startswith("torch.nn.modules") for each in methods)
    return not torchs or bool(module._load_state_dict_pre_hooks)


def _streamed(value: Any, target: Any) -> Any:
    """Read straight into the model's own tensor, so that no second copy of the weights is held."""
    if not isinstance(value, LazyTensor):
        return value if torch.is_tensor(value) else all_read(value)
    plain = type(target) is torch.Tensor and target.layout == torch.strided
    fits = plain and target.shape == value.shape and target.is_floating_point()
    fits = fits and value.dtype.is_floating_point and not (is_hollow(target) or target.is_meta)
    return value.read_into(target) if fits else value.read()


def all_read(value: Any) -> Any:
    """With tensors in the place of `LazyTensor` ones."""
    try:
        lazy = any(isinstance(each, LazyTensor) for each in nested_state.pack(value)[1].values())
    except ConfigError:  # Then it has come from no checkpoint.
        return value
    return nested_state.map_state_tensors(value, materialize) if lazy else value


def check_fit(
    model: nn.Module, weights: Mapping[str, Any], manifest: Mapping[str, Any], where: str
) -> None:
    """Refuse weights that the model would not take, before anything is changed."""
    own, left_out = model.state_dict(), set(map(plain_name, manifest["left_out"]))
    problems = [f"the model has no {name}" for name in weights if name not in own]
    for name, value in own.items():
        if name not in weights:
            problems += [] if plain_name(name) in left_out else [f"the checkpoint has no {name}"]
        elif torch.is_tensor(value) and tuple(value.shape) != tuple(weights[name].shape):
            saved = tuple(weights[name].shape)
            problems.append(f"{name} has shape {tuple(value.shape)} here and {saved} there")
    if not problems:
        return
    with contextlib.suppress(Exception):  # A module may resize or rename as it loads.
        missing, unexpected = put(
            copy.deepcopy(model), weights, upgrade_manifest(manifest)["versions"]
        )
        if not unexpected and left_out.issuperset(map(plain_name, missing)):
            return
    raise ConfigError(f"The model does not fit {where}: {join_problems(problems)}")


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
def keeping_device(model: nn.Module) -> Iterator[None]:
    """Afterwards it is back on the device of its first parameter."""
    device = next((parameter.device for parameter in model.parameters()), None)
    try:
        yield
    finally:
        with contextlib.suppress(torch.AcceleratorError):  # The call's own error says more.
            model.to(device)


@contextlib.contextmanager
def keeping_trained(model: nn.Module) -> Iterator[None]:
    """Afterwards the same parameters are frozen, whatever a phase's step has switched."""
    switches = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, trained in switches:
            parameter.requires_grad_(trained)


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


def build_frozen(
    given: Mapping[str, Any], model: nn.Module, device: torch.device, undo: contextlib.ExitStack
) -> dict[str, nn.Module]:
    """`undo` gives each back as it was, since it may be the caller's own."""
    found = {}
    for name, source in given.items():
        module = source if isinstance(source, nn.Module) else source()
        validation.check_instance(
            f"what frozen[{name!r}] returned", module, nn.Module, "an nn.Module"
        )
        if not set(map(id, _tensors(model))).isdisjoint(map(id, _tensors(module))):
            fix = "it shares tensors with the model, which training would change. Use copy.deepcopy"
            validation.refuse(f"frozen[{name!r}]", type(module).__name__, fix)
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
