"""`Trainer.find_lr`: a short run whose learning rate grows until the loss blows up."""

from __future__ import annotations

import contextlib
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytrainer.config import TrainerConfig, fit_job
from raytrainer.debug.isolation import RestorableModel, rewinding
from raytrainer.debug.replay.forward_backward import set_rate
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

_KEPT = ("seed", "deterministic", "workers", "device", "threads", "strategy", "recovery")
_OPENING = 5  # Steps that show how the loss stands and varies before anything is learnt.
_BLOWN_UP = 3.0  # How far above its start the loss may go, in units of that start.
_DISTANCE = 3.0  # A rate that helps for a step or two may be too large to go on with.
_ENOUGH = "the loss has blown up"
_PENS = {"loss": ("cyan", ""), "suggestion": ("magenta", "●")}


@dataclass(frozen=True)
class LRFinderResult:
    """Each loss is that of the step which used the rate beside it."""

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    suggestion: float | None  # `None` if the loss never fell.


def find_lr(
    given: TrainerConfig, learner: Learner, train: Any, low: float, high: float, steps: int
) -> LRFinderResult:
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    validation.check_positive("low", low)
    validation.check_positive("high", high)
    if not low < high < math.inf:
        validation.refuse("high", high, f"use a finite number above low={low:g}")
    validation.check_integer("steps", steps, 2 * _OPENING)
    rates = np.geomspace(low, high, steps).tolist()
    ramp = _Ramp(rates, frozenset(given.skip_steps))
    title = f"Trying {steps} learning rates from {low:g} to {high:g}"
    with contextlib.ExitStack() as undo:
        undo.enter_context(rewinding(train))
        plain = replace(
            learner,
            model=RestorableModel(learner.model, undo),
            phases=[replace(phase, scheduler=None) for phase in learner.phases],
            scheduler=None,
            ema=None,
            on_spike=None,
            on_nonfinite="skip",
        )
        settings = TrainerConfig(
            **{name: getattr(given, name) for name in (*_KEPT, "interrupter", "skip_steps")},
            storage_path=undo.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-")),
            max_steps=steps,
            checkpoints=None,
            loggers=[],
            log_file=False,
            progress=StepCounter(title, 1, steps, quiet=given.progress == "none"),
            callbacks=[ramp],
        )
        job = fit_job(settings, plain, train, None, None)
        with Launch(settings) as call:
            result = call.fit(replace(job, returns_weights=False))
        if result.status != "completed" and result.reason != _ENOUGH:
            raise TrainingError(f"find_lr was stopped before its end: {result.reason}")
        # Under a launcher each process is a worker, and only worker 0 has the record.
        losses = ramp.losses if is_launched() else open_run(result.path).steps()["loss"].to_pylist()
    found = LRFinderResult(rates[: len(losses)], losses, suggest(rates, losses))
    _show(found)
    return found


def suggest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """Where the smoothed loss falls fastest, at a safe distance below its lowest point."""
    x, y = _smoothed(rates, losses)
    if len(y) <= _OPENING:
        return None
    noise = np.median(np.abs(np.diff(list(filter(math.isfinite, losses)))))
    lowest = int(y.argmin())
    before = np.quantile(y[: lowest + 1], 0.75)
    if before - y[lowest] <= min(2 * noise, abs(before) / 4):
        return None
    # Only the last descent counts. Before it, a slope is the batches' noise.
    top = np.flatnonzero(y[: lowest + 1] >= before - (before - y[lowest]) / 4)[-1]
    steepest = x[top + np.gradient(y)[top : lowest + 1].argmin()]
    safe = x[lowest] / _DISTANCE if lowest < len(rates) - 1 else steepest
    return float(f"{min(steepest, safe):.2g}")


def _smoothed(rates: Sequence[float], losses: Sequence[float]) -> tuple[Any, Any]:
    """By a bell, which has no lag. Losses that have blown up are capped first."""
    y = np.array(losses, dtype=np.float64)
    x, y = np.array(rates[: len(y)])[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 2:
        return x, y
    start = y[:_OPENING].max()
    y = y.clip(max=start + max(start - y.min(), abs(start) / 10) / 2)
    width = min(0.2, math.log10(rates[-1] / rates[0]) / 20)
    bell = np.exp(-0.5 * (np.subtract.outer(np.log10(x), np.log10(x)) / width) ** 2)
    return x, bell @ y / bell.sum(1)


def _show(found: LRFinderResult) -> None:
    x, y = _smoothed(found.rates, found.losses)
    if len(x) > 1:
        curves = [Curve("loss", x, y)]
        if (rate := found.suggestion) is not None:
            curves.append(Curve("suggestion", np.array([rate]), np.interp([rate], x, y)))
        print_line("The smoothed loss, by learning rate", sys.stdout)
        print_chart(curves, _PENS, Scales(log_x=True), other_lines=3)
    verdict = "The loss never fell, so there is no suggestion. Try another range, or more steps."
    if found.suggestion is not None:
        verdict = f"Suggestion: {found.suggestion:g}, on the steep part before the lowest loss"
    print_line(verdict, sys.stdout)


def _has_blown_up(losses: Sequence[float]) -> bool:
    """A few losses that are NaN may be those of steps that were left out. Ten would be an error."""
    if len(losses) <= _OPENING:
        return False
    if not any(map(math.isfinite, losses[-8:])):
        return True
    finite = list(filter(math.isfinite, losses))
    start = max(finite[:_OPENING])
    return losses[-1] > start + _BLOWN_UP * max(abs(start), start - min(finite))


class _Ramp(Callback):
    """The first parameter group gets each rate, and the others keep their ratios to it."""

    def __init__(self, rates: list[float], unused: frozenset[int]) -> None:
        self._rates, self._unused = rates, unused
        self.losses: list[float] = []

    def on_start(self, context: Context) -> None:
        self._set(context)

    def on_step_end(self, context: Context) -> None:
        self.losses.append(context.loss)
        if _has_blown_up([x for step, x in enumerate(self.losses, 1) if step not in self._unused]):
            context.stop(_ENOUGH)
        self._set(context)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self.losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]

    def _set(self, context: Context) -> None:
        optimizers = context.optimizer if type(context.optimizer) is list else [context.optimizer]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if any(group.get("lr") is None for group in groups):
            raise ConfigError("find_lr needs an optimizer whose parameter groups have an lr")
        rate, first = self._rates[min(context.step, len(self._rates) - 1)], float(groups[0]["lr"])
        for group in groups:
            set_rate(group, rate * (float(group["lr"]) / first if first else 1.0))
