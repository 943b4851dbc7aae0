"""Whether a replay is faithful, and if not, why."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from raytrainer.explaining.past import RecordedStep, ReplayStart
from raytrainer.learner import Learner, phases_of
from raytrainer.record import events as ev
from raytrainer.settings import TrainerConfig, recorded
from raytrainer.text import one_line
from raytrainer.ui.counter import StepCounter

_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


class FidelityChecker:
    """Compares each step's loss with the recorded one, and tells of the first that differs."""

    def __init__(
        self,
        settings: TrainerConfig,
        learner: Learner,
        train: Any,
        past: RecordedStep,
        start: ReplayStart | None,
        phase: str,
    ) -> None:
        self._past, self._phase, self._first = past, phase, start.step + 1 if start else 1
        self._tolerance, self._unused = _TOLERANCES[learner.precision], settings.skip_steps
        self._suspects = past.changes(recorded(settings, learner, train)["settings"])
        if start is None and isinstance(learner.model, nn.Module):
            self._suspects.append(
                "the model is given as an object, which fit leaves trained, and no checkpoint "
                "is early enough. Give it as it was before the run"
            )
        self._others = ["The code, the data or the device has changed", "a generator has no seed"]
        if start is None:
            self._others.append("a sampler or a callback still has the state that fit left it in")
        if isinstance(learner.model, nn.Module):
            self._others.append("a function uses that object, while this has a copy of the model")
        self._every = phases_of(learner)[0].every  # The steps that use the recorded rate.
        self.warnings: list[str] = []
        source = f"the checkpoint of step {start.step:,}" if start else "the start"
        title = f"Replaying step {past.step:,} of {past.run.name} from {source}"
        self.counter = StepCounter(title, self._first, past.step, quiet=settings.progress == "none")

    def hear(self, events: Sequence[ev.Event]) -> None:
        self.counter.handle(events)
        for event in events:
            for row in event.steps if isinstance(event, ev.StepsDone) else ():
                self._compare(row.step, row.loss, self._past.loss(row.step))
                then = None if row.step % self._every else self._past.lr(row.step)
                if then is not None and not (
                    self._suspects or math.isclose(row.lr, then, rel_tol=1e-6)
                ):
                    self._suspects.append(
                        f"step {row.step:,}'s lr was {then:g}, and is now {row.lr:g}"
                    )

    def conclude(self, loss: float) -> float | None:
        """Returns the recorded loss."""
        step = self._past.step
        in_run = self._past.loss(step, self._phase)
        if not (step in self._unused and in_run is not None and math.isnan(in_run)):
            self._compare(step, loss, in_run)
        return in_run

    def _compare(self, step: int, loss: float, in_run: float | None) -> None:
        if in_run is None or self.warnings or (math.isnan(loss) and math.isnan(in_run)):
            return
        if math.isclose(loss, in_run, rel_tol=self._tolerance, abs_tol=self._tolerance / 100):
            return
        causes, way = "; or ".join(self._others), step - self._first
        if self._suspects:
            causes = f"What differs: {'; '.join(self._suspects)}"
        elif way > 1:
            causes += f"; or rounding has grown over the {way:,} steps before it"
        self.warnings.append(
            one_line(
                f"The replay is not faithful: the loss of step {step:,} is {loss:.6g} here, and "
                f"{in_run:.6g} in the run. {causes}."
            )
        )
        logging.getLogger("raytrainer").warning(self.warnings[0])
