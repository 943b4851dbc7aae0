"""Trains in the caller's process, and leaves the caller's objects as they were."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from raytrainer import checks
from raytrainer.data.imprint import Imprint
from raytrainer.learner import Learner
from raytrainer.training.context import Callback
from raytrainer.worker.build import existing_parameters


def own_copies(
    learner: Learner, callbacks: Sequence[Callback] = ()
) -> tuple[Learner, list[Callback]]:
    """Functions and classes stay the caller's, so that breakpoints and `isinstance` work."""
    memo: dict[int, Any] = {}  # A callback that holds the model gets its copy.

    def of(name: str, source: Any) -> Any:
        return _copy(name, source, memo) if isinstance(source, nn.Module) else source

    model = of("model", learner.model)
    if not isinstance(model, nn.Module) and learner.init is None:
        model = _apart(model)
    frozen = {name: of(f"frozen[{name!r}]", each) for name, each in learner.frozen.items()}
    copies = list(callbacks)
    for index, callback in enumerate(callbacks):
        with contextlib.suppress(Exception):  # One that holds a file or a lock serves itself.
            copies[index] = copy.deepcopy(callback, dict(memo))
    return replace(learner, model=model, frozen=frozen), copies


@contextlib.contextmanager
def rewinding(data: Any) -> Iterator[None]:
    """Afterwards a sampler or a stream that counts its passes has not counted these."""
    before = Imprint({"train": data})
    try:
        yield
    finally:
        before.put_back(Imprint({"train": data}))


def _apart(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """For a model that is built around parts that exist already."""

    def model() -> nn.Module:
        existing = {id(each): each for each in existing_parameters()}
        built = build()
        parameters = built.parameters() if isinstance(built, nn.Module) else ()
        return _copy("model", built, {}) if any(id(p) in existing for p in parameters) else built

    return model


def _copy(name: str, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        fix = f"it cannot be copied ({cause}). Use a function that builds a new one"
        checks.refuse(name, type(module).__name__, fix)
