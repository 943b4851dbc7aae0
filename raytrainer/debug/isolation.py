"""Protects the caller's model, callbacks and data from debugging runs in the caller's process."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from raytrainer.introspection.code_snapshot import CodeSnapshot
from raytrainer.learner import Learner, frozen_of
from raytrainer.model.build import (
    preserving_device,
    preserving_modes,
    preserving_requires_grad,
    preserving_weights,
)
from raytrainer.runtime.builder import existing_parameters
from raytrainer.train.context import Callback
from raytrainer.utils import validation

ModelSource = nn.Module | Callable[[], nn.Module]


class RestorableModel:
    """Wraps a model or model function so that training leaves the caller's modules unchanged.

    Calling the wrapper returns the model. Modules that the call did not create, such as a
    pretrained backbone that the function reuses, get their original state back when `undo` closes.
    """

    def __init__(self, source: ModelSource, undo: contextlib.ExitStack) -> None:
        self._source, self._undo = source, undo

    def __call__(self) -> nn.Module:
        model, existing_ids = _build_model(self._source)
        for part in _existing_submodules(model, existing_ids) if existing_ids else ():
            _preserve_module(part, self._undo)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the wrapped model or function, since a remote worker trains a copy anyway."""
        return operator.itemgetter(0), ([self._source],)


def copy_user_objects(
    learner: Learner, callbacks: Sequence[Callback], undo: contextlib.ExitStack
) -> tuple[Learner, list[Callback]]:
    """Return a learner and callbacks that can be trained without changing the user's originals.

    The learner's modules and the callbacks are deep-copied. Functions and classes are not, so that
    breakpoints and `isinstance` work. A function may therefore still change the original model,
    which is restored when `undo` closes.
    """
    memo: dict[int, Any] = {}  # A callback that holds the model gets its copy.

    def copy_if_module(name: str, source: ModelSource) -> ModelSource:
        return _copy_module(name, source, memo) if isinstance(source, nn.Module) else source

    def build_isolated() -> nn.Module:
        model, existing_ids = _build_model(learner.model)
        if not existing_ids:
            return model
        for part in _existing_submodules(model, existing_ids):
            _preserve_module(part, undo)
        return _copy_module(
            "model", model, {id(p): p for p in model.parameters() if id(p) not in existing_ids}
        )

    model: ModelSource = build_isolated
    if isinstance(learner.model, nn.Module):
        model = copy_if_module("model", learner.model)
        _preserve_module(learner.model, undo)
    frozen = {
        name: replace(source, model=copy_if_module(f"frozen[{name!r}]", source.model))
        for name, source in frozen_of(learner).items()
    }
    if learner.callbacks:  # They may be shared with the learner's functions, as its methods are.
        own = {k: v for k, v in vars(learner).items() if k not in ("model", "frozen", "processor")}
        learner = replace(learner, **copy.deepcopy(own, memo))
    copies = list(callbacks)
    for index, callback in enumerate(callbacks):
        try:
            copies[index] = copy.deepcopy(callback, dict(memo))
        except Exception:  # The callback may hold a file or a lock.
            undo.callback(callback.load_state_dict, copy.deepcopy(callback.state_dict()))
    return replace(learner, model=model, frozen=frozen), copies


@contextlib.contextmanager
def restoring_data_state(data: Any) -> Iterator[None]:
    """Undo on exit the block's changes to the attributes of `data`, such as an epoch counter."""
    before = CodeSnapshot({"train": data})
    try:
        yield
    finally:
        before.restore(CodeSnapshot({"train": data}))


def _build_model(source: ModelSource) -> tuple[nn.Module, set[int]]:
    """Return the model that `source` is or builds, and the ids of its pre-existing parameters.

    Those parameters were not created by this call, so the user may still hold them.
    """
    if isinstance(source, nn.Module):
        return source, set(map(id, source.parameters()))
    before = existing_parameters()
    model = source()
    # A result that is not a module is refused later.
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return model, set(map(id, parameters)) & set(map(id, before))


def _existing_submodules(module: nn.Module, existing_ids: set[int]) -> Iterator[nn.Module]:
    """Yield the outermost submodules that the user's model function reused instead of creating.

    `existing_ids` are the ids of the parameters that existed before the function was called. A
    module counts as reused if it directly owns such a parameter, or if all of its parameters are
    such.
    """
    is_all_existing = existing_ids.issuperset(map(id, module.parameters()))
    if is_all_existing or not existing_ids.isdisjoint(map(id, module.parameters(recurse=False))):
        yield module
    else:
        for child in module.children():
            yield from _existing_submodules(child, existing_ids)


def _preserve_module(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Clear a module's gradients, and make the exit stack `undo` restore the module on closing.

    It restores the weights, gradients, device, train or eval modes and `requires_grad` flags that
    the module had before this call.
    """
    for parameter in module.parameters():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
    for preserving in (
        preserving_device,
        preserving_modes,
        preserving_requires_grad,
        preserving_weights,
    ):
        undo.enter_context(preserving(module))


def _copy_module(name: str, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Return a deep copy of a module, or raise a `ConfigError` about the argument `name`."""
    try:
        return copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        fix = f"it cannot be copied ({cause}). Use a function that builds a new one"
        validation.refuse(name, type(module).__name__, fix)
