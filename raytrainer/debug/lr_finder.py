"""Implements `Trainer.find_lr`, a short run whose learning rate grows until the loss diverges."""

from __future__ import annotations

import contextlib
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytrainer.config import TrainerConfig, make_fit_job
from raytrainer.debug.isolation import RestorableModel, copy_user_objects, restoring_data_state
from raytrainer.debug.replay.forward_backward import set_learning_rate
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.launch import Launch
from raytrainer.learner import Learner
from raytrainer.run import open_run
from raytrainer.runtime.torchrun import is_launched
from raytrainer.train.context import Callback, Context
from raytrainer.ui.curves import Curve
from raytrainer.ui.display import print_line
from raytrainer.ui.plain import StepCounter
from raytrainer.ui.plot import Scales
from raytrainer.ui.widgets import print_chart
from raytrainer.utils import validation

_INHERITED_SETTINGS = (
    "seed",
    "deterministic",
    "workers",
    "device",
    "threads",
    "strategy",
    "context_parallel",
    "tensor_parallel",
    "recovery",
    "limit_train_batches",
)
_INITIAL_STEPS = 5  # These steps show the loss's level and noise before any learning.
_DIVERGENCE_FACTOR = 3.0  # How far above its start the loss may go, in units of that start.
_SAFETY_FACTOR = 3.0  # A rate that helps for a step or two may be too large to go on with.
_DIVERGED_REASON = "the loss has blown up"
_CURVE_STYLES = {"loss": ("cyan", ""), "suggestion": ("magenta", "●")}


@dataclass(frozen=True)
class LRFinderResult:
    """Holds the result of a learning rate range test.

    Attributes:
        rates: The learning rate of each step that ran.
        losses: The loss of each of those steps.
        suggestion: The suggested learning rate, or `None` if the loss never fell.
    """

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    suggestion: float | None


def find_lr(
    trainer_config: TrainerConfig, learner: Learner, train: Any, low: float, high: float, steps: int
) -> LRFinderResult:
    """Train with rates that grow from `low` to `high`, print the loss curve, and suggest a rate.

    The run uses temporary storage, and the caller's model and data are restored afterwards.
    """
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    validation.check_positive("low", low)
    validation.check_positive("high", high)
    if not low < high < math.inf:
        validation.refuse("high", high, f"use a finite number above low={low:g}")
    validation.check_integer("steps", steps, 2 * _INITIAL_STEPS)
    rates = np.geomspace(low, high, steps).tolist()
    ramp = _LRRamp(rates, frozenset(trainer_config.skip_steps))
    title = f"Trying {steps} learning rates from {low:g} to {high:g}"
    with contextlib.ExitStack() as undo:
        undo.enter_context(restoring_data_state(train))
        if learner.callbacks:  # Their state, and their changes to the model, must not last.
            learner, _ = copy_user_objects(learner, (), undo)
        plain_learner = replace(
            learner,
            model=RestorableModel(learner.model, undo),
            phases=[replace(phase, scheduler=None) for phase in learner.phases],
            scheduler=None,
            ema=None,
            on_spike=None,
            on_nonfinite="skip",
        )
        settings = TrainerConfig(
            **{
                name: getattr(trainer_config, name)
                for name in (*_INHERITED_SETTINGS, "interrupter", "skip_steps")
            },
            storage_path=undo.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-")),
            max_steps=steps,
            checkpoints=None,
            loggers=[],
            log_file=False,
            progress=StepCounter(title, 1, steps, quiet=trainer_config.progress == "none"),
            callbacks=[ramp],
        )
        job = make_fit_job(settings, plain_learner, train, None, None)
        with Launch(settings) as launch:
            result = launch.fit(replace(job, returns_weights=False))
        if result.status != "completed" and result.reason != _DIVERGED_REASON:
            raise TrainingError(f"find_lr was stopped before its end: {result.reason}")
        # Under a launcher such as torchrun, every process is a worker but only rank 0 has the run.
        losses = ramp.losses if is_launched() else open_run(result.path).steps()["loss"].to_pylist()
    finder_result = LRFinderResult(rates[: len(losses)], losses, suggest(rates, losses))
    _print_result(finder_result)
    return finder_result


def suggest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """Return the learning rate at which the smoothed loss falls fastest, if the loss falls at all.

    If the loss reaches its minimum before the last of `rates`, the result is at most a third of the
    learning rate at that minimum.
    """
    x, y = _smooth_losses(rates, losses)
    if len(y) <= _INITIAL_STEPS:
        return None
    noise = np.median(np.abs(np.diff(list(filter(math.isfinite, losses)))))
    lowest = int(y.argmin())
    plateau = np.quantile(y[: lowest + 1], 0.75)
    if plateau - y[lowest] <= min(2 * noise, abs(plateau) / 4):
        return None
    # Only the last descent counts. Before it, a slope is the batches' noise.
    descent_start = np.flatnonzero(y[: lowest + 1] >= plateau - (plateau - y[lowest]) / 4)[-1]
    steepest = x[descent_start + np.gradient(y)[descent_start : lowest + 1].argmin()]
    safe = x[lowest] / _SAFETY_FACTOR if lowest < len(rates) - 1 else steepest
    return float(f"{min(steepest, safe):.2g}")


def _smooth_losses(rates: Sequence[float], losses: Sequence[float]) -> tuple[Any, Any]:
    """Return the learning rates whose losses are finite, and those losses after smoothing.

    The smoothing is over the logarithm of the learning rate, with a Gaussian kernel because that
    has no lag. Diverged losses are capped first.
    """
    y = np.array(losses, dtype=np.float64)
    x, y = np.array(rates[: len(y)])[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 2:
        return x, y
    start = y[:_INITIAL_STEPS].max()
    y = y.clip(max=start + max(start - y.min(), abs(start) / 10) / 2)
    width = min(0.2, math.log10(rates[-1] / rates[0]) / 20)
    kernel = np.exp(-0.5 * (np.subtract.outer(np.log10(x), np.log10(x)) / width) ** 2)
    return x, kernel @ y / kernel.sum(1)


def _print_result(finder_result: LRFinderResult) -> None:
    """Print a chart of the smoothed loss, and the suggested learning rate."""
    x, y = _smooth_losses(finder_result.rates, finder_result.losses)
    if len(x) > 1:
        curves = [Curve("loss", x, y)]
        if (rate := finder_result.suggestion) is not None:
            curves.append(Curve("suggestion", np.array([rate]), np.interp([rate], x, y)))
        print_line("The smoothed loss, by learning rate", sys.stdout)
        print_chart(curves, _CURVE_STYLES, Scales(log_x=True), other_lines=3)
    summary = "The loss never fell, so there is no suggestion. Try another range, or more steps."
    if finder_result.suggestion is not None:
        summary = (
            f"Suggestion: {finder_result.suggestion:g}, on the steep part before the lowest loss"
        )
    print_line(summary, sys.stdout)


def _has_diverged(losses: Sequence[float]) -> bool:
    """Return whether the last loss is far above the first losses, or the last 8 are not finite.

    A few NaN losses are tolerated, since their steps are skipped. Ten in a row would make the
    trainer raise an error, so the learning rate range test stops at 8.
    """
    if len(losses) <= _INITIAL_STEPS:
        return False
    if not any(map(math.isfinite, losses[-8:])):
        return True
    finite = list(filter(math.isfinite, losses))
    start = max(finite[:_INITIAL_STEPS])
    return losses[-1] > start + _DIVERGENCE_FACTOR * max(abs(start), start - min(finite))


class _LRRamp(Callback):
    """Sets each step's learning rate, records the losses, and stops the run when they diverge."""

    def __init__(self, rates: list[float], skipped_steps: frozenset[int]) -> None:
        self._rates, self._skipped_steps = rates, skipped_steps
        self.losses: list[float] = []

    def on_start(self, context: Context) -> None:
        self._apply_rate(context)

    def on_step_end(self, context: Context) -> None:
        self.losses.append(context.loss)
        if _has_diverged(
            [x for step, x in enumerate(self.losses, 1) if step not in self._skipped_steps]
        ):
            context.stop(_DIVERGED_REASON)
        self._apply_rate(context)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self.losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]

    def _apply_rate(self, context: Context) -> None:
        """Set the first parameter group to the next step's learning rate, and scale the others.

        The other groups keep the ratio of their learning rate to the first group's.
        """
        optimizers = context.optimizer if type(context.optimizer) is list else [context.optimizer]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if any(group.get("lr") is None for group in groups):
            raise ConfigError("find_lr needs an optimizer whose parameter groups have an lr")
        rate = self._rates[min(context.step, len(self._rates) - 1)]
        first_rate = float(groups[0]["lr"])
        for group in groups:
            set_learning_rate(
                group, rate * (float(group["lr"]) / first_rate if first_rate else 1.0)
            )
