"""Raises an error for a run that never updates a weight, or whose validation gives no metric.

A phase is one of the optimizer updates in a step, such as a GAN's generator update.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner, phases_of, valid_step_of

_PATIENCE = 100  # Steps without any gradient before a warning.
_RESTART = 'Then fit under another name, or with if_exists="restart".'
_NO_GRADIENT = (
    "gives none of the optimizer's parameters a gradient. Compute the loss with the model that "
    "the step is given, not with a global one or a copy, and build the optimizer over parameters "
    "that the loss depends on."
)
NOTHING_MEASURED = (
    "The validation measures nothing: valid_step returns no loss, feeds no metric and logs "
    "nothing. Return its loss or an rt.Output, or call rt.context().log."
)


class StepEffect(IntEnum):
    """Lists the outcomes of an optimizer update, from "nothing to train" up to "trained".

    A higher value means that the update came closer to changing the weights. The values are saved
    in checkpoints, and so must not change.
    """

    LEFT_OUT = 1
    NOT_FINITE = 2
    NO_GRADIENT = 3
    SKIPPED = 4  # It had a gradient, but a guard such as fp16's loss scale dropped the update.
    TRAINED = 5


class EmptyRunCheck:
    """Detects a run that never updates a weight, or whose validation gives no metric.

    A step function may skip its updates for a long time on purpose, so most runs are judged only at
    their end. If the user's code shows that it can never train or measure anything, a `ConfigError`
    is raised at once.
    """

    def __init__(
        self,
        learner: Learner,
        layout: ModelLayout,
        by_phase: Sequence[Sequence[Optimizer]],
        warn: Callable[[str, str], None],
    ) -> None:
        self._names = [phase.name for phase in phases_of(learner)]
        self._valid_step, self._layout = valid_step_of(learner), layout
        self._by_phase, self._warn = by_phase, warn
        self._scales_loss = learner.precision == "fp16"  # Its first gradients overflow by design.
        self._effects: dict[str, int] = {}  # Each phase's name maps to its best effect.
        self._measured: bool | None = None  # None until the first validation.
        self._inspected: set[int] = set()  # The phases whose first loss has been inspected.
        # The phases whose loss came from another model.
        self._foreign_loss_phases: set[int] = set()

    def inspect_loss(self, phase: int, loss: torch.Tensor) -> None:
        """Record whether `loss` was computed with a model other than the one being trained.

        `record_step` later raises an error for such a loss. Call this before backward. Only the
        first loss of each `phase` (one of a step's optimizer updates) is inspected.
        """
        if phase in self._inspected or self._layout.is_sharded:  # FSDP's graph has stand-ins.
            return
        self._inspected.add(phase)
        reached = _parameters_in_graph(loss)
        if reached and reached.isdisjoint(map(id, self._layout.model.parameters())):
            self._foreign_loss_phases.add(phase)

    def record_step(self, phase: int, step: int, gradient: ReducedGradient, applied: bool) -> None:
        """Record whether an optimizer update trained the model, to detect a run that never does.

        `phase` is the update's index within the step, and `applied` is False if the update was
        skipped. Warn if no parameter has had a gradient in the run's first `_PATIENCE` steps. Raise
        `ConfigError` at once if the gradient is missing because the loss was computed with another
        model.
        """
        name = self._names[phase]
        if (before := self._effects.get(name, 0)) == StepEffect.TRAINED:
            return
        self._effects[name] = best = max(before, self._classify_step(phase, gradient, applied))
        if best == StepEffect.NO_GRADIENT and phase in self._foreign_loss_phases:
            raise ConfigError(f"{_describe_phase(name)} {_NO_GRADIENT}")
        if best == StepEffect.NO_GRADIENT and step == _PATIENCE:
            text = f"{_describe_phase(name)} has not trained in {step} steps: it {_NO_GRADIENT}"
            self._warn(text, f"no gradient{name}")

    def record_validation(self, measured: bool, has_listeners: bool) -> None:
        """Record whether a validation produced a metric, and raise if no validation ever can.

        `measured` says that this validation produced a metric, and `has_listeners` that a callback
        has a validation hook. `ConfigError` is raised if the run has no metric yet, there is no
        such hook, and the user's `valid_step` neither returns nor logs anything.
        """
        self._measured = bool(self._measured) or measured
        if not (self._measured or has_listeners) and _returns_nothing(self._valid_step):
            raise ConfigError(NOTHING_MEASURED)

    def check_run(self, rank_states: Sequence[Mapping[str, Any]]) -> None:
        """Raise if the run has trained nothing, or its validations have measured nothing.

        `rank_states` holds every rank's `state_dict`.
        """
        effects = {n: max(state["phases"].get(n, 0) for state in rank_states) for n in self._names}
        best = max(effects.values())
        for name, effect in effects.items():
            if effect == StepEffect.NO_GRADIENT:
                raise ConfigError(f"{_describe_phase(name)} {_NO_GRADIENT} {_RESTART}")
        if best == StepEffect.LEFT_OUT:
            raise ConfigError(
                "The run has trained nothing: every step was left out, since `step` returned None "
                "or weight=0, or no parameter was being trained. Check that it returns its loss. "
                + _RESTART
            )
        if best == StepEffect.NOT_FINITE:
            raise ConfigError(
                "The run has trained nothing: no step had a finite loss and gradient. Look into "
                f"the first with trainer.replay(learner, train, 1). {_RESTART}"
            )
        if best == StepEffect.SKIPPED:
            self._warn("Every update was skipped, so the weights are as they began.", "untrained")
        if self._measured is False:
            raise ConfigError(f"{NOTHING_MEASURED} {_RESTART}")

    def state_dict(self) -> dict[str, Any]:
        """Return whether the run has updated any weights, and whether validation gave a metric.

        For each of a step's optimizer updates, "phases" has the best outcome so far as a
        `StepEffect`, such as "got no gradient" or "trained".
        """
        return {"phases": {k: int(v) for k, v in self._effects.items()}, "measured": self._measured}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore whether the run has updated any weights, and whether validation gave a metric."""
        self._effects, self._measured = dict(state["phases"]), state["measured"]

    def _classify_step(self, phase: int, gradient: ReducedGradient, applied: bool) -> StepEffect:
        """Return an optimizer update's outcome: `TRAINED`, or else why it trained nothing."""
        trained = [p for p in optimized_parameters(self._by_phase[phase]) if p.requires_grad]
        if not (gradient.weight and trained):
            return StepEffect.LEFT_OUT
        if not (
            math.isfinite(gradient.loss) and (math.isfinite(gradient.norm) or self._scales_loss)
        ):
            return StepEffect.NOT_FINITE
        if gradient.norm == 0 and all(parameter.grad is None for parameter in trained):
            return StepEffect.NO_GRADIENT
        return StepEffect.TRAINED if applied else StepEffect.SKIPPED


def _describe_phase(phase: str) -> str:
    """Return an error message's subject: "The phase 'name'", or "The step" for an empty name."""
    return f"The phase {phase!r}" if phase else "The step"


def _parameters_in_graph(loss: torch.Tensor) -> set[int]:
    """Return the ids of the parameters that the loss's graph leads to."""
    parameter_ids, seen, stack = set(), set(), list[Any]([loss.grad_fn])
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += (child for child, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                parameter_ids.add(id(leaf))
    return parameter_ids


def _returns_nothing(step: Any) -> bool:
    """Return whether a function's bytecode shows that it returns only None and logs nothing."""
    if not inspect.isfunction(step) or {"context", "log"} & set(step.__code__.co_names):
        return False
    for previous, instruction in itertools.pairwise(dis.get_instructions(step)):
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return False
        loads_none = previous.opname == "LOAD_CONST" and previous.argval is None
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not loads_none):
            return False
    return True
