"""Hashes the attributes of the user's objects, to find changing state that a checkpoint may lack.

`Trainer.check` uses these hashes (digests) only to name the likely cause when two runs differ. They
never decide whether the check fails.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from raytrainer.debug.check.sandbox import CheckInputs
from raytrainer.introspection.code_snapshot import CodeSnapshot, collect_user_code
from raytrainer.introspection.value_state import digest
from raytrainer.train.context import Context

StateDigests = dict[str, int]  # Maps an attribute's path to its digest.

REMEDY = (
    "Derive it from rt.context().step, or keep it in rt.context().state, a dict for each worker "
    "that is saved with the run"
)

_BUILTIN_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def digest_step_state(inputs: CheckInputs, context: Context) -> StateDigests:
    """Hash the state, other than saved weights, that can affect a loss, by attribute path.

    That is whatever the step functions refer to, the code and attributes of the model's modules,
    and the buffers that are not in the model's state dict.
    """
    learner = inputs.learner
    roots = {"step": learner.step, "encode": learner.encode, "backward": learner.backward}
    roots |= {f"{phase.name}'s step": phase.step for phase in learner.phases}
    digests, saved = _digest_objects(roots), context.model.state_dict()
    for path, module in context.model.named_modules(prefix="model"):
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in _BUILTIN_MODULE_ATTRIBUTES
        }
        digests |= {f"{path}.{name}": digest(value) for name, value in attributes.items()}
    code = _digest_objects(
        {
            user_code.__qualname__: user_code
            for user_code in collect_user_code(list(context.model.modules()))
        }
    )
    buffers = context.model.named_buffers()
    return (
        digests
        | code
        | {f"model.{name}": digest(buffer) for name, buffer in buffers if name not in saved}
    )


def digest_update_state(inputs: CheckInputs, context: Context) -> StateDigests:
    """Hash the state that can affect a weight update, by attribute path.

    That is the attributes of the callbacks, the custom loop, the strategy and the optimizers.
    """
    roots = {type(callback).__name__: callback for callback in inputs.settings.callbacks}
    digests = _digest_objects(
        roots | {"loop": inputs.settings.loop, "strategy": inputs.settings.strategy}
    )
    optimizers = context.optimizer if isinstance(context.optimizer, list) else [context.optimizer]
    for optimizer in optimizers:
        attributes = {k: v for k, v in vars(optimizer).items() if k != "state"}
        digests |= {
            f"{type(optimizer).__name__}.{name}": digest(v) for name, v in attributes.items()
        }
    return digests


def digest_data_state(inputs: CheckInputs) -> StateDigests:
    """Hash each attribute of the training loader, its `collate_fn` and its nested data sets."""
    train = inputs.data["train"]
    loader = getattr(train, "loader", train)
    roots = {f"train.{name}": getattr(loader, name, None) for name in ("collate_fn", "dataset")}
    name = "train.dataset"
    while (inner := getattr(roots[name], "dataset", None)) is not None and len(roots) < 8:
        roots[name := f"{name}.dataset"] = inner
    return _digest_objects(roots | {"train": loader})


def changed_paths(before: StateDigests, after: StateDigests) -> list[str]:
    """Return the dotted paths of the attributes whose hash in `after` is new or has changed."""
    return [path for path in after if before.get(path) != after[path]]


def _digest_objects(roots: Mapping[str, Any]) -> StateDigests:
    """Hash every value reachable from `roots`, keyed by a readable path such as `step.counter`."""
    digests = CodeSnapshot({name: root for name, root in roots.items() if root is not None}).digests
    return {  # An object's own attribute comes last, and hides its class's.
        re.sub(r"\.<(attribute|class)>", "", path).replace(".<global>.", "'s global "): value
        for path, value in sorted(digests.items(), key=lambda pair: ".<class>" not in pair[0])
    }
