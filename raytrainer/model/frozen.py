"""Builds the modules of `Learner.frozen`, such as a teacher, which are never trained or saved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, is_placeholder
from raytrainer.errors import ConfigError
from raytrainer.learner import Frozen
from raytrainer.model.build import preserving_modes
from raytrainer.model.meta_build import build_without_weights
from raytrainer.model.meta_init import MetaInitializer
from raytrainer.model.weight_files import is_imported
from raytrainer.utils import validation


def build_frozen(
    sources: Mapping[str, Frozen],
    inits: Mapping[str, Any],
    model: nn.Module,
    undo: contextlib.ExitStack,
) -> dict[str, nn.Module]:
    """Build the frozen modules, in eval mode and without gradients, and leave them where they are.

    `inits` has each one's resolved `init`, which gives it its weights later. One without may be the
    user's own object, so `undo` gets callbacks that restore its device, modes and `requires_grad`.
    """
    modules = {}
    for name, source in sources.items():
        label, module = f"frozen[{name!r}]", source.model
        if not isinstance(module, nn.Module):
            with_weights = source.init is None or is_imported(inits[name])
            module = module() if with_weights else build_without_weights(module)
        validation.check_instance(f"what {label} returned", module, nn.Module, "an nn.Module")
        assert isinstance(module, nn.Module)
        if not set(map(id, _tensors(model))).isdisjoint(map(id, _tensors(module))):
            fix = "it shares tensors with the model, which training would change. Use copy.deepcopy"
            validation.refuse(label, type(module).__name__, fix)
        if source.init is None:
            _check_has_weights(label, module)
            _restore_on_exit(module, undo)
        module.requires_grad_(False).eval()
        modules[name] = module
    return modules


def adapt_frozen(name: str, module: nn.Module, initializer: MetaInitializer) -> None:
    """Give a newly built frozen module the ties and settings that its `init` files call for."""
    with _naming_errors(name):
        initializer.adapt(module)


def load_frozen(name: str, layout: ModelLayout, initializer: MetaInitializer, mesh: Mesh) -> None:
    """Move or shard a frozen module onto its device, and give it the weights of its `init`.

    `layout` is the module's own. This is a collective of `mesh`.
    """
    with _naming_errors(name):
        initializer.place(layout, mesh)
        initializer.read(layout, mesh.world)
    layout.model.requires_grad_(False).eval()  # An init function may have changed both.


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Put the frozen module's name before a `ConfigError` that the block raises."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"frozen[{name!r}]: {error}") from error


def _check_has_weights(label: str, module: nn.Module) -> None:
    """Raise a `ConfigError` if a module that has no `init` lacks its weights."""
    for name, parameter in module.named_parameters():
        if parameter.is_meta or (is_placeholder(parameter) and parameter.isnan().any()):
            raise ConfigError(
                f"{label} has no values for {name}. Load them with rt.Frozen(model, init=...). If "
                "its function caches the module, stop that: FSDP frees what the function has built."
            )


def _restore_on_exit(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Have `undo` restore a module's device, modes and `requires_grad`."""

    def move_back(device: torch.device) -> None:
        if not any(map(is_placeholder, module.parameters())):  # Otherwise FSDP has freed it.
            module.to(device)

    for parameter in module.parameters():
        undo.callback(parameter.requires_grad_, parameter.requires_grad)
    if tensors := _tensors(module):
        undo.callback(move_back, tensors[0].device)
    undo.enter_context(preserving_modes(module))


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return a module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]
