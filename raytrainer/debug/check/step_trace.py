"""What a short run did, step by step, and where two of them part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from raytrainer.debug.check import hidden_state
from raytrainer.debug.check.sandbox import CheckInputs
from raytrainer.introspection.value_state import digest
from raytrainer.learner import Learner, StepFunction
from raytrainer.result import Result
from raytrainer.train.context import Callback, Context, context
from raytrainer.utils.pytree import fingerprint, tensors_in

Weights = dict[str, int]  # Fingerprints, by name.


class TracedStep(NamedTuple):
    """One step. Its fields are in the order in which a fault spreads."""

    data: list[int]
    step: tuple[str, str]  # The loss and the gradient's norm, as texts, so that NaN equals NaN.
    update: Weights


@dataclass
class _Watched:
    step: StepFunction
    batches: dict[int, list[int]]

    def __call__(self, model: Any, batch: Any) -> Any:
        if context().split == "train":
            mark = fingerprint([batch, tensors_in(batch)])
            self.batches.setdefault(context().step, []).append(mark)
        return self.step(model, batch)


def with_first_steps(learner: Learner, wrap: Callable[[StepFunction], StepFunction]) -> Learner:
    """Return the learner with each function wrapped that gets the training data as it is loaded."""
    if learner.encode is not None:
        return replace(learner, encode=wrap(learner.encode))
    if learner.step is not None:
        return replace(learner, step=wrap(learner.step))
    return replace(learner, phases=[replace(each, step=wrap(each.step)) for each in learner.phases])


class StepTracer(Callback):
    """For a run in this process. `opening` and `closing` go by the fields of `TracedStep`."""

    def __init__(self, setup: CheckInputs) -> None:
        self._setup = setup
        self._batches: dict[int, list[int]] = {}
        watched = partial(_Watched, batches=self._batches)
        self.setup = replace(setup, learner=with_first_steps(setup.learner, watched))
        self.steps: dict[int, TracedStep] = {}
        self.opening: dict[str, hidden_state.Memory] = {}
        self.closing: dict[str, hidden_state.Memory] = {}

    def on_start(self, context: Context) -> None:
        self.opening = self.closing = self._memory(context)

    def on_step_end(self, context: Context) -> None:
        outcome = repr(context.loss), repr(context.grad_norm)
        batches = self._batches.get(context.step, [])
        self.steps[context.step] = TracedStep(batches, outcome, weights_of(context.model))
        self.closing = self._memory(context)

    def changed(self, *parts: str) -> list[str]:
        return [
            p
            for part in parts
            for p in hidden_state.changed(self.opening[part], self.closing[part])
        ]

    def _memory(self, context: Context) -> dict[str, hidden_state.Memory]:
        return {
            "data": hidden_state.of_data(self._setup),
            "step": hidden_state.of_step(self._setup, context),
            "update": hidden_state.of_update(self._setup, context),
        }


class RunOutcome(NamedTuple):
    """How a run ended."""

    weights: Weights
    metrics: dict[str, float]  # Those that are measured on validation data.

    @classmethod
    def of(cls, result: Result, setup: CheckInputs) -> RunOutcome:
        names = ("loss", *(name.removeprefix("valid/") for name in setup.settings.metrics))
        measured = tuple(f"valid/{name}" for name in names)
        rows = result.history
        metrics = {k: v for row in rows for k, v in row.items() if k.startswith(measured)}
        return cls(weights_of(result.model), metrics)

    def differences(self, other: RunOutcome) -> list[str]:
        """The weights that differ, or else the metrics."""
        own = torch.tensor(list(self.metrics.values()), dtype=torch.float64)
        theirs = own.new_tensor([other.metrics.get(name, torch.nan) for name in self.metrics])
        close = own.isclose(theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
        return hidden_state.changed(other.weights, self.weights) or [
            name for name, same in zip(self.metrics, close, strict=True) if not same
        ]


def weights_of(model: torch.nn.Module) -> Weights:
    return {
        name: fingerprint(value.to_dense()) if torch.is_tensor(value) else digest(value)
        for name, value in model.state_dict().items()
    }


def parting(one: dict[int, TracedStep], other: dict[int, TracedStep]) -> tuple[int, str] | None:
    """The first step that differs, and the first of its fields that does."""
    for step in sorted(one.keys() & other.keys()):
        for name, left, right in zip(TracedStep._fields, one[step], other[step], strict=True):
            if left != right:
                return step, name
    return None
