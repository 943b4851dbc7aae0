"""Describe a learner: the structure of its model, its code and its frozen modules."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Mapping
from typing import Any

from torch import nn

from raytrainer.errors import ConfigError, TrainingError
from raytrainer.identity.code import code_facts
from raytrainer.identity.facts import Facts, Identity, digest, summary
from raytrainer.learner import Learner, phases_of, valid_step_of
from raytrainer.model.build import plain_name

CODE = "code"  # The part that may change after it has failed.
FROZEN_WEIGHTS = "the set of frozen weights"
_NAMED = 200  # Layers and parameters that a message can name. One digest covers all.
# A traceback's frame of a callback or of the data, or a failure's own words for such a place.
_ELSEWHERE = re.compile(
    r"line \d+, in on_(?:start|step_end|epoch_end|validation_end)\n"
    r"|call last\):\n.*, in (?:__getitems?__|__iter__)\n|in DataLoader worker process"
    r"|Worker \d+ failed in (?:a metric|a save|the scheduler|set_epoch)"
)


def training_steps(learner: Learner, validates: bool) -> dict[str, Any]:
    """Return the functions that decide what a fit computes, by the names that messages use."""
    phases = phases_of(learner)
    found: dict[str, Any] = {f"{each.name} step".strip(): each.step for each in phases}
    found |= {"phases": [(each.name, each.every) for each in phases], "encode": learner.encode}
    return found | ({"valid_step": valid_step_of(learner)} if validates else {})


def predicting_steps(learner: Learner) -> dict[str, Any]:
    """Return what decides a prediction, besides the model."""
    step = learner.predict_step or valid_step_of(learner)
    return {"predict_step": step, "encode": learner.encode, "precision": learner.precision}


def learner_identity(
    learner: Learner, steps: Mapping[str, Any], model: nn.Module, frozen: Mapping[str, nn.Module]
) -> Identity:
    """Return the identity of a model that is not sharded, apart from its trained weights."""
    found = {"model": _structure(model), CODE: code_facts(steps, [model, *frozen.values()])}
    # A module that was built without the run's seed may have drawn its frozen weights too.
    if learner.init is None and (model is not learner.model or pretrained_name(model)):
        found["model"] |= _frozen_weights(model)
    found["frozen"] = {"the list of modules": ", ".join(sorted(frozen)) or "empty"}
    for name, module in frozen.items():
        weights = summary([*module.parameters(), *module.buffers()])
        found[f"frozen[{name!r}]"] = _structure(module) | {"the set of weights": weights}
    return found


def pretrained_name(model: nn.Module) -> str:
    """Return the name, without folders, of what `from_pretrained` has loaded into the model."""
    names = (vars(module).get("name_or_path") for module in model.modules())
    return os.path.basename(str(next(filter(None, names), "")).rstrip("/"))


def _frozen_weights(model: nn.Module) -> Facts:
    """Return a fact that is compared only while the same parameters are frozen, in one dtype."""
    frozen = {plain_name(n): p for n, p in model.named_parameters() if not p.requires_grad}
    which = digest([(name, p.dtype) for name, p in frozen.items()])["sha256"][:8]
    return {f"{FROZEN_WEIGHTS} {which}": summary(frozen.values())} if frozen else {}


def may_blame_code(error: BaseException) -> bool:
    """Return whether a step or the model may have caused a run's failure, and so may be mended."""
    if not isinstance(error, TrainingError | ConfigError):
        return False
    return not _ELSEWHERE.search("".join(traceback.format_exception(error)))


def _structure(model: nn.Module) -> Facts:
    layers = [
        (plain_name(f"{name}.")[:-1], type(module).__name__)
        for name, module in model.named_modules()
        if not hasattr(module, "_orig_mod")
    ]
    shapes = [(plain_name(name), str(tuple(p.shape))) for name, p in model.named_parameters()]
    return {
        **{f"layer {name}" if name else "the class": kind for name, kind in layers[:_NAMED]},
        **{f"the shape of {name}": shape for name, shape in shapes[:_NAMED]},
        "the list of layers": digest(layers),
        "the list of parameters": digest(shapes),
    }
