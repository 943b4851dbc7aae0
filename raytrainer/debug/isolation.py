"""Ways to train in the caller's process, and leave the caller's objects as they were."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from raytrainer.introspection.code_snapshot import CodeSnapshot
from raytrainer.learner import Learner
from raytrainer.model.build import keeping_device, keeping_modes, keeping_trained, keeping_weights
from raytrainer.runtime.builder import existing_parameters
from raytrainer.train.context import Callback
from raytrainer.utils import validation

Source = nn.Module | Callable[[], nn.Module]


class RestorableModel:
    """Builds the model. `undo` puts back the parts that existed before, and so are the caller's."""

    def __init__(self, source: Source, undo: contextlib.ExitStack) -> None:
        self._source, self._undo = source, undo

    def __call__(self) -> nn.Module:
        model, existing = _build(self._source)
        for part in _parts(model, existing) if existing else ():
            _keep(part, self._undo)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker elsewhere has a copy anyway."""
        return operator.itemgetter(0), ([self._source],)


def own_copies(
    learner: Learner, callbacks: Sequence[Callback], undo: contextlib.ExitStack
) -> tuple[Learner, list[Callback]]:
    """Functions and classes stay the caller's, so that breakpoints and `isinstance` work.

    So a function may still reach an original, which `undo` puts back.
    """
    memo: dict[int, Any] = {}  # A callback that holds the model gets its copy.

    def of(name: str, source: Source) -> Source:
        return _copy(name, source, memo) if isinstance(source, nn.Module) else source

    def apart() -> nn.Module:
        model, existing = _build(learner.model)
        if not existing:
            return model
        for part in _parts(model, existing):
            _keep(part, undo)
        return _copy(
            "model", model, {id(p): p for p in model.parameters() if id(p) not in existing}
        )

    model: Source = apart
    if isinstance(learner.model, nn.Module):
        model = of("model", learner.model)
        _keep(learner.model, undo)
    frozen = {name: of(f"frozen[{name!r}]", each) for name, each in learner.frozen.items()}
    copies = list(callbacks)
    for index, callback in enumerate(callbacks):
        try:
            copies[index] = copy.deepcopy(callback, dict(memo))
        except Exception:  # It holds a file or a lock.
            undo.callback(callback.load_state_dict, copy.deepcopy(callback.state_dict()))
    return replace(learner, model=model, frozen=frozen), copies


@contextlib.contextmanager
def rewinding(data: Any) -> Iterator[None]:
    """Afterwards a sampler or a stream that counts its passes has not counted these."""
    before = CodeSnapshot({"train": data})
    try:
        yield
    finally:
        before.restore(CodeSnapshot({"train": data}))


def _build(source: Source) -> tuple[nn.Module, set[int]]:
    """With the ids of the parameters that it did not make."""
    if isinstance(source, nn.Module):
        return source, set(map(id, source.parameters()))
    before = existing_parameters()
    model = source()
    own = model.parameters() if isinstance(model, nn.Module) else ()  # Else it is refused later.
    return model, set(map(id, own)) & set(map(id, before))


def _parts(module: nn.Module, existing: set[int]) -> Iterator[nn.Module]:
    whole = existing.issuperset(map(id, module.parameters()))
    if whole or not existing.isdisjoint(map(id, module.parameters(recurse=False))):
        yield module
    else:
        for child in module.children():
            yield from _parts(child, existing)


def _keep(module: nn.Module, undo: contextlib.ExitStack) -> None:
    for parameter in module.parameters():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
    for keeping in (keeping_device, keeping_modes, keeping_trained, keeping_weights):
        undo.enter_context(keeping(module))


def _copy(name: str, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        fix = f"it cannot be copied ({cause}). Use a function that builds a new one"
        validation.refuse(name, type(module).__name__, fix)
