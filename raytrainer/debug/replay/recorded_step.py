"""Whether a replay is faithful, and if not, why.

What a run's folder says of one step, and of the way there.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.store import files_of, is_damage, locate
from raytrainer.config import TrainerConfig, recorded
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.learner import Learner, phases_of
from raytrainer.redaction import redact_all
from raytrainer.run import Run, folder_of, read_run_metadata, read_run_status
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.text import one_line
from raytrainer.tracking import events as ev
from raytrainer.tracking.events import BatchSplit
from raytrainer.tracking.step_tables import (
    BatchSplitLog,
    HyperparameterLog,
    as_batch_splits,
    column_name,
    splits_up_to,
)
from raytrainer.ui.plain import StepCounter
from raytrainer.utils import validation

# These change no step.
_IDLE = ("workers", "max_seconds", "early_stopping", "checkpoints", "learner.micro_batch_size")
_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


class ReplayStart(NamedTuple):
    """A checkpoint to set out from."""

    step: int
    folder: Files
    contents: CheckpointContents
    branch: bool = False  # It is another run's.
    new_data: bool = False


class RecordedStep:
    """A step that the run failed in has no row, and can be replayed too."""

    def __init__(self, run: Run, step: int, most: int | str | None) -> None:
        files, self.run, self.step = folder_of(run), run, step
        self.about, self.live, self._steps = (
            read_run_metadata(files),
            read_run_status(run),
            run.steps(),
        )
        self.history = {row["step"]: row for row in run.history}
        self._rows = {number: row for row, number in enumerate(self._steps["step"].to_pylist())}
        failed = run.status == "failed" and f" failed in step {step}:" in run.reason
        if step not in self._rows and not failed:
            first, last = min(self._rows, default=1), max(self._rows, default=0)
            known = f"has recorded steps {first:,} to {last:,}" if last else "has recorded no step"
            gap = ", but not this one" if first < step < last else ""
            validation.refuse("step", step, f"the run {run.name!r} {known}{gap}")
        with wrap_storage_errors(files, "read"):
            self._log, self._hyperparameters = BatchSplitLog(files), HyperparameterLog(files)
        self._cuts, fixed = self._log.leading_to(step), most if isinstance(most, int) else None
        self._unrecorded = BatchSplit(1, self.live.about.get("workers", 1), fixed)
        # A cut is recorded only with a step that has ended.
        size = self._recorded_cut(step).max_microbatch_size if most == "auto" else fixed
        self._failing = None if step in self._rows else BatchSplit(step, self.live.world_size, size)

    def cutting(self, step: int) -> BatchSplit:
        return self._failing if self._failing and step == self.step else self._recorded_cut(step)

    def _recorded_cut(self, step: int) -> BatchSplit:
        return next(
            (each for each in reversed(self._cuts) if each.first_step <= step), self._unrecorded
        )

    def most_workers(self, first: int) -> int:
        """From that step on."""
        later = (each.workers for each in self._cuts if each.first_step > first)
        return max([self.cutting(first).workers, *later, self.cutting(self.step).workers])

    def loss(self, step: int, phase: str = "") -> float | None:
        return self._value(step, column_name(f"{phase}/loss") if phase else "loss")

    def lr(self, step: int) -> float | None:
        return self._value(step, "lr")

    def hyperparameters(self, step: int, has_first_phase: bool) -> dict[str, list[float]]:
        """Return the optimizers' numbers in a step, as far as they were recorded."""
        if (rate := self.lr(step)) is None:
            return {}
        found = self._hyperparameters.at(step)
        rates = (values[0] for name, values in found.items() if name.endswith("/lr") and values)
        # If the step's own row has another rate, a crash or damage has cost these a change.
        is_stale = rate and has_first_phase and not any(math.isclose(rate, r) for r in rates)
        return {} if is_stale else found

    def start(self) -> ReplayStart | None:
        """The nearest sound checkpoint that led to the step. `None` stands for the beginning."""
        for checkpoint in reversed(self.run.checkpoints):
            if checkpoint.step >= self.step:
                continue
            try:
                contents = contents_of(checkpoint)
            except CheckpointError as error:
                if is_damage(error):
                    continue
                raise
            cuts = as_batch_splits(contents.state.get("cuts", ()))
            if not self._cuts or cuts == splits_up_to(self._cuts, checkpoint.step):
                return ReplayStart(checkpoint.step, files_of(checkpoint), contents)
        return self._origin()

    def changes(self, settings: Mapping[str, Any]) -> list[str]:
        """Of the `settings` that the caller has now, against those of the run."""
        now, then = redact_all(dict(settings)), self.about.get("settings", {})
        names = [n for n in then | now if n not in _IDLE and then.get(n) != now.get(n)]
        # The rest is what the workers have said of the optimizer.
        given = (n for n in names if n in now or n.startswith(("learner.", "skip_steps")))
        return [f"{n} was {then.get(n)}, and is now {now.get(n)}" for n in given]

    def _value(self, step: int, column: str) -> float | None:
        """`None` also for a row that a rollback has left aside."""
        if step not in self._rows or self._log.leading_to(step) != splits_up_to(self._cuts, step):
            return None
        found = column in self._steps.column_names
        value = self._steps[column][self._rows[step]].as_py() if found else None
        return math.nan if value is None else float(value)

    def _origin(self) -> ReplayStart | None:
        name, branch = self.run.name, self.about.get("branch")
        if branch is None:
            return None
        try:
            source = locate(branch["from"])
            contents = contents_of(source)
        except (CheckpointError, ConfigError, OSError) as error:
            raise CheckpointError(
                f"The run {name!r} has no checkpoint before step {self.step:,}, and the one that "
                f"it branched from cannot be read: {error}"
            ) from None
        return ReplayStart(source.step, files_of(source), contents, True, branch["new_data"])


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
