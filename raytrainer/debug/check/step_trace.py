"""Fingerprints each step of a short run, and finds the step at which two runs first differ.

Hidden state is state in the user's objects that a checkpoint may not hold, such as a counter in a
closure.
"""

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
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.pytree import tensors_in

WeightFingerprints = dict[str, int]  # Maps a weight's name to its fingerprint.


class TracedStep(NamedTuple):
    """Holds fingerprints of one step's data, loss and new weights, to compare two runs.

    The fields go from cause to effect: other data changes the loss, which changes the weights.
    """

    data: list[int]  # A fingerprint of each microbatch.
    step: tuple[str, str]  # The loss and the gradient's norm, as texts, so that NaN equals NaN.
    update: WeightFingerprints  # The weights after the step.


@dataclass
class _BatchRecorder:
    """Wraps a step function to fingerprint each training microbatch, grouped by step number."""

    step: StepFunction
    batches: dict[int, list[int]]

    def __call__(self, model: Any, batch: Any) -> Any:
        if context().split == "train":
            batch_fingerprint = fingerprint([batch, tensors_in(batch)])
            self.batches.setdefault(context().step, []).append(batch_fingerprint)
        return self.step(model, batch)


def wrap_step_functions(learner: Learner, wrap: Callable[[StepFunction], StepFunction]) -> Learner:
    """Return the learner with `wrap` applied to each function that receives the data's batches.

    That is `encode` if the learner has one, and otherwise its training step functions.
    """
    if learner.encode is not None:
        return replace(learner, encode=wrap(learner.encode))
    if learner.step is not None:
        return replace(learner, step=wrap(learner.step))
    return replace(
        learner, phases=[replace(phase, step=wrap(phase.step)) for phase in learner.phases]
    )


class StepTracer(Callback):
    """Records fingerprints of each step of a run, and of the user's objects at its start and end.

    The run must train on this callback's `inputs` attribute, whose step functions are wrapped to
    record their batches. `initial_state` and `final_state` hold hashes of the attributes of the
    user's objects, grouped by what they affect: "data", "step" (the loss) or "update".
    """

    def __init__(self, inputs: CheckInputs) -> None:
        self._inputs = inputs
        self._batches: dict[int, list[int]] = {}
        recorder = partial(_BatchRecorder, batches=self._batches)
        self.inputs = replace(inputs, learner=wrap_step_functions(inputs.learner, recorder))
        self.steps: dict[int, TracedStep] = {}
        self.initial_state: dict[str, hidden_state.StateDigests] = {}
        self.final_state: dict[str, hidden_state.StateDigests] = {}

    def on_start(self, context: Context) -> None:
        self.initial_state = self.final_state = self._digest_state(context)

    def on_step_end(self, context: Context) -> None:
        outcome = repr(context.loss), repr(context.grad_norm)
        batches = self._batches.get(context.step, [])
        self.steps[context.step] = TracedStep(batches, outcome, fingerprint_weights(context.model))
        self.final_state = self._digest_state(context)

    def changed_paths(self, *parts: str) -> list[str]:
        """Return the dotted paths of the attributes of the user's objects that the run changed.

        `parts` selects the objects: "data" for the loader and data sets, "step" for the step
        functions and the model, and "update" for the callbacks, loop, strategy and optimizers.
        """
        return [
            path
            for part in parts
            for path in hidden_state.changed_paths(self.initial_state[part], self.final_state[part])
        ]

    def _digest_state(self, context: Context) -> dict[str, hidden_state.StateDigests]:
        """Hash the attributes of the user's objects, grouped by the stage that they can affect.

        The stages are loading ("data"), computing the loss ("step") and the weight update
        ("update").
        """
        return {
            "data": hidden_state.digest_data_state(self._inputs),
            "step": hidden_state.digest_step_state(self._inputs, context),
            "update": hidden_state.digest_update_state(self._inputs, context),
        }


class RunOutcome(NamedTuple):
    """Holds the final weights' fingerprints and the validation metrics of a run."""

    weights: WeightFingerprints
    metrics: dict[str, float]  # Only metrics of the validation data.

    @classmethod
    def from_result(cls, result: Result, inputs: CheckInputs) -> RunOutcome:
        """Fingerprint a finished run's weights, and collect its last validation metrics.

        Only the validation loss and the metrics in the trainer's `metrics` setting are kept.
        """
        names = ("loss", *(name.removeprefix("valid/") for name in inputs.settings.metrics))
        measured = tuple(f"valid/{name}" for name in names)
        rows = result.history
        metrics = {k: v for row in rows for k, v in row.items() if k.startswith(measured)}
        return cls(fingerprint_weights(result.model), metrics)

    def differences(self, other: RunOutcome) -> list[str]:
        """Name the weights that differ from `other`'s or, if all match, the metrics that differ."""
        values = torch.tensor(list(self.metrics.values()), dtype=torch.float64)
        other_values = values.new_tensor(
            [other.metrics.get(name, torch.nan) for name in self.metrics]
        )
        close = values.isclose(other_values, rtol=1e-4, atol=1e-6, equal_nan=True)
        return hidden_state.changed_paths(other.weights, self.weights) or [
            name for name, same in zip(self.metrics, close, strict=True) if not same
        ]


def fingerprint_weights(model: torch.nn.Module) -> WeightFingerprints:
    """Return a fingerprint of each entry in the model's state dict."""
    return {
        name: fingerprint(value.to_dense()) if torch.is_tensor(value) else digest(value)
        for name, value in model.state_dict().items()
    }


def find_first_difference(
    first_trace: dict[int, TracedStep], second_trace: dict[int, TracedStep]
) -> tuple[int, str] | None:
    """Return the first step at which two runs differ and what differs in it, or `None`.

    What differs is the first unequal field of `TracedStep`: "data", "step" (the loss and gradient
    norm) or "update" (the new weights).
    """
    for step in sorted(first_trace.keys() & second_trace.keys()):
        for name, left, right in zip(
            TracedStep._fields, first_trace[step], second_trace[step], strict=True
        ):
            if left != right:
                return step, name
    return None
