"""What a run's folder says of one step, and of the way there."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from raytrainer import checks
from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.store import files_of, is_damage, locate
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.record.cuts import BatchSplitLog, as_cuts, up_to
from raytrainer.record.events import BatchSplit
from raytrainer.record.hyperparameters import HyperparameterLog
from raytrainer.record.values import column_of
from raytrainer.redaction import redact_all
from raytrainer.run import Run, folder_of, read_about, read_live
from raytrainer.storage.files import Files, naming

# These change no step.
_IDLE = ("workers", "max_seconds", "early_stopping", "checkpoints", "learner.micro_batch_size")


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
        self.about, self.live, self._steps = read_about(files), read_live(run), run.steps()
        self.history = {row["step"]: row for row in run.history}
        self._rows = {number: row for row, number in enumerate(self._steps["step"].to_pylist())}
        failed = run.status == "failed" and f" failed in step {step}:" in run.reason
        if step not in self._rows and not failed:
            first, last = min(self._rows, default=1), max(self._rows, default=0)
            known = f"has recorded steps {first:,} to {last:,}" if last else "has recorded no step"
            gap = ", but not this one" if first < step < last else ""
            checks.refuse("step", step, f"the run {run.name!r} {known}{gap}")
        with naming(files, "read"):
            self._log, self._hyperparameters = BatchSplitLog(files), HyperparameterLog(files)
        self._cuts, fixed = self._log.leading_to(step), most if isinstance(most, int) else None
        self._unrecorded = BatchSplit(1, self.live.about.get("workers", 1), fixed)
        # A cut is recorded only with a step that has ended.
        size = self._recorded_cut(step).most if most == "auto" else fixed
        self._failing = None if step in self._rows else BatchSplit(step, self.live.world_size, size)

    def cutting(self, step: int) -> BatchSplit:
        return self._failing if self._failing and step == self.step else self._recorded_cut(step)

    def _recorded_cut(self, step: int) -> BatchSplit:
        return next((each for each in reversed(self._cuts) if each.first <= step), self._unrecorded)

    def most_workers(self, first: int) -> int:
        """From that step on."""
        later = (each.workers for each in self._cuts if each.first > first)
        return max([self.cutting(first).workers, *later, self.cutting(self.step).workers])

    def loss(self, step: int, phase: str = "") -> float | None:
        return self._value(step, column_of(f"{phase}/loss") if phase else "loss")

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
            cuts = as_cuts(contents.state.get("cuts", ()))
            if not self._cuts or cuts == up_to(self._cuts, checkpoint.step):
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
        if step not in self._rows or self._log.leading_to(step) != up_to(self._cuts, step):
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
