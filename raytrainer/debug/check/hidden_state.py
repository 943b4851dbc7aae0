"""What the user's objects remember outside any checkpoint. It names causes, and judges nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from raytrainer.debug.check.sandbox import CheckInputs
from raytrainer.introspection.code_snapshot import CodeSnapshot, collect_user_code
from raytrainer.introspection.value_state import digest
from raytrainer.train.context import Context

Memory = dict[str, int]  # Digests, by their paths.

REMEDY = (
    "Derive it from rt.context().step, or keep it in rt.context().state, a dict for each worker "
    "that is saved with the run"
)

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def of_step(setup: CheckInputs, context: Context) -> Memory:
    learner = setup.learner
    roots = {"step": learner.step, "encode": learner.encode, "backward": learner.backward}
    roots |= {f"{phase.name}'s step": phase.step for phase in learner.phases}
    found, saved = _digests(roots), context.model.state_dict()
    for path, module in context.model.named_modules(prefix="model"):
        own = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        found |= {f"{path}.{name}": digest(value) for name, value in own.items()}
    code = _digests(
        {each.__qualname__: each for each in collect_user_code(list(context.model.modules()))}
    )
    buffers = context.model.named_buffers()
    return found | code | {f"model.{n}": digest(b) for n, b in buffers if n not in saved}


def of_update(setup: CheckInputs, context: Context) -> Memory:
    roots = {type(callback).__name__: callback for callback in setup.settings.callbacks}
    found = _digests(roots | {"loop": setup.settings.loop, "strategy": setup.settings.strategy})
    optimizers = context.optimizer if isinstance(context.optimizer, list) else [context.optimizer]
    for optimizer in optimizers:
        own = {k: v for k, v in vars(optimizer).items() if k != "state"}
        found |= {f"{type(optimizer).__name__}.{name}": digest(v) for name, v in own.items()}
    return found


def of_data(setup: CheckInputs) -> Memory:
    train = setup.data["train"]
    loader = getattr(train, "loader", train)
    roots = {f"train.{name}": getattr(loader, name, None) for name in ("collate_fn", "dataset")}
    name = "train.dataset"
    while (inner := getattr(roots[name], "dataset", None)) is not None and len(roots) < 8:
        roots[name := f"{name}.dataset"] = inner
    return _digests(roots | {"train": loader})


def changed(before: Memory, after: Memory) -> list[str]:
    return [path for path in after if before.get(path) != after[path]]


def _digests(roots: Mapping[str, Any]) -> Memory:
    digests = CodeSnapshot({name: root for name, root in roots.items() if root is not None}).digests
    return {  # An object's own attribute comes last, and hides its class's.
        re.sub(r"\.<(attribute|class)>", "", path).replace(".<global>.", "'s global "): each
        for path, each in sorted(digests.items(), key=lambda pair: ".<class>" not in pair[0])
    }
