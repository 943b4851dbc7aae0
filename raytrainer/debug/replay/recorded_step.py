"""Reads what a run recorded up to the step to replay, and compares the replay with that record.

A batch split is the worker count and the microbatch size with which the run computed a step.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents, read_contents
from raytrainer.checkpoint.store import checkpoint_folder, is_damage, locate_checkpoint
from raytrainer.config import TrainerConfig, run_metadata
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

# A change to one of these settings does not affect a replayed step.
_IRRELEVANT_SETTINGS = (
    "workers",
    "context_parallel",
    "tensor_parallel",
    "max_seconds",
    "early_stopping",
    "checkpoints",
    "learner.micro_batch_size",
)
_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


class ReplayStart(NamedTuple):
    """Holds the checkpoint from which a replay starts."""

    step: int
    folder: Files
    contents: CheckpointContents
    is_branch: bool = False  # Whether it belongs to the run that this one branched from.
    new_data: bool = False  # Whether the branch started its data from the beginning.


class RecordedStep:
    """Reads the losses, hyperparameters and worker counts that a run recorded up to step `step`.

    `step` is the step to replay. It must be in the run's table of per-step metrics, or be the step
    in which the run failed, which that table lacks. Any other step raises `ConfigError`.
    """

    def __init__(self, run: Run, step: int, micro_batch_size: int | str | None) -> None:
        files, self.run, self.step = folder_of(run), run, step
        self.metadata = read_run_metadata(files)
        self.status = read_run_status(run)
        self._steps = run.steps()
        self.history = {row["step"]: row for row in run.history}
        self._rows = {number: row for row, number in enumerate(self._steps["step"].to_pylist())}
        has_failed_here = run.status == "failed" and f" failed in step {step}:" in run.reason
        if step not in self._rows and not has_failed_here:
            first, last = min(self._rows, default=1), max(self._rows, default=0)
            known = f"has recorded steps {first:,} to {last:,}" if last else "has recorded no step"
            gap = ", but not this one" if first < step < last else ""
            validation.refuse("step", step, f"the run {run.name!r} {known}{gap}")
        with wrap_storage_errors(files, "read"):
            self._split_log, self._hyperparameters = BatchSplitLog(files), HyperparameterLog(files)
        self._splits = self._split_log.leading_to(step)
        fixed_size = micro_batch_size if isinstance(micro_batch_size, int) else None
        self._default_split = BatchSplit(1, self.status.about.get("workers", 1), fixed_size)
        # A batch split is recorded only with a step that has ended.
        size = (
            self._recorded_split(step).max_microbatch_size
            if micro_batch_size == "auto"
            else fixed_size
        )
        self._failed_step_split = (
            None if step in self._rows else BatchSplit(step, self.status.world_size, size)
        )

    def batch_split(self, step: int) -> BatchSplit:
        """Return the worker count and the microbatch size with which the run computed a step."""
        return (
            self._failed_step_split
            if self._failed_step_split and step == self.step
            else self._recorded_split(step)
        )

    def _recorded_split(self, step: int) -> BatchSplit:
        """Return the worker count and microbatch size that the stored run logged for a step.

        If it logged none, return the run's stored worker count and the learner's microbatch size.
        """
        return next(
            (split for split in reversed(self._splits) if split.first_step <= step),
            self._default_split,
        )

    def max_workers(self, first_step: int) -> int:
        """Return the most workers that the run had from `first_step` to the step to replay."""
        later = (split.workers for split in self._splits if split.first_step > first_step)
        return max(
            [self.batch_split(first_step).workers, *later, self.batch_split(self.step).workers]
        )

    def loss(self, step: int, phase: str = "") -> float | None:
        """Return the loss that the run recorded for a step, or `None` if the step is not recorded.

        `phase` names one of the step's optimizer updates, to get that update's loss instead.
        """
        return self._read_value(step, column_name(f"{phase}/loss") if phase else "loss")

    def lr(self, step: int) -> float | None:
        """Return the learning rate that the run used in a step, or `None` if it is not recorded."""
        return self._read_value(step, "lr")

    def hyperparameters(self, step: int, has_first_phase: bool) -> dict[str, list[float]]:
        """Return the optimizer hyperparameters that the stored run logged for `step`, by name.

        Each has one value per parameter group. The result is empty if none were logged, or if they
        contradict the learning rate in the run's per-step metrics. That rate belongs to the first
        of the learner's optimizer updates (phases), so it is compared only if `has_first_phase`
        says that this update ran in the step.
        """
        if (rate := self.lr(step)) is None:
            return {}
        by_name = self._hyperparameters.at(step)
        rates = (values[0] for name, values in by_name.items() if name.endswith("/lr") and values)
        # If the step's own row has another rate, the log lost a change to a crash or damage.
        is_stale = rate and has_first_phase and not any(math.isclose(rate, r) for r in rates)
        return {} if is_stale else by_name

    def find_start(self) -> ReplayStart | None:
        """Return the checkpoint to replay from, or `None` to replay from the run's beginning.

        It is the latest undamaged checkpoint before the step to replay, ignoring any from an
        attempt that the run later abandoned. If there is none, and the run began from another run's
        checkpoint, that checkpoint is returned.
        """
        for checkpoint in reversed(self.run.checkpoints):
            if checkpoint.step >= self.step:
                continue
            try:
                contents = read_contents(checkpoint)
            except CheckpointError as error:
                if is_damage(error):
                    continue
                raise
            # The stored key "cuts" holds the batch splits that led to the checkpoint.
            splits = as_batch_splits(contents.state.get("cuts", ()))
            if not self._splits or splits == splits_up_to(self._splits, checkpoint.step):
                return ReplayStart(checkpoint.step, checkpoint_folder(checkpoint), contents)
        return self._branch_start()

    def describe_changed_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """Describe each setting that differs from the stored run's and may affect a replay."""
        current, stored = redact_all(dict(settings)), self.metadata.get("settings", {})
        names = [
            name
            for name in stored | current
            if name not in _IRRELEVANT_SETTINGS and stored.get(name) != current.get(name)
        ]
        # The other names are not the caller's settings: workers stored them for the optimizer.
        user_names = (
            name for name in names if name in current or name.startswith(("learner.", "skip_steps"))
        )
        return [
            f"{name} was {stored.get(name)}, and is now {current.get(name)}" for name in user_names
        ]

    def _read_value(self, step: int, column: str) -> float | None:
        """Return one value from the run's table of per-step metrics, or NaN if the cell is empty.

        Returns `None` if the table lacks the step, or if the step's row is from an attempt that was
        abandoned when the run rolled back to a checkpoint.
        """
        if step not in self._rows or self._split_log.leading_to(step) != splits_up_to(
            self._splits, step
        ):
            return None
        has_column = column in self._steps.column_names
        value = self._steps[column][self._rows[step]].as_py() if has_column else None
        return math.nan if value is None else float(value)

    def _branch_start(self) -> ReplayStart | None:
        """Return the checkpoint of another run from which this run began, if there is one."""
        name, branch = self.run.name, self.metadata.get("branch")
        if branch is None:
            return None
        try:
            source = locate_checkpoint(branch["from"])
            contents = read_contents(source)
        except (CheckpointError, ConfigError, OSError) as error:
            raise CheckpointError(
                f"The run {name!r} has no checkpoint before step {self.step:,}, and the one that "
                f"it branched from cannot be read: {error}"
            ) from None
        return ReplayStart(
            source.step,
            checkpoint_folder(source),
            contents,
            is_branch=True,
            new_data=branch["new_data"],
        )


class FidelityChecker:
    """Compares each replayed step's loss with the stored run's, and warns at the first mismatch."""

    def __init__(
        self,
        settings: TrainerConfig,
        learner: Learner,
        train: Any,
        record: RecordedStep,
        start: ReplayStart | None,
        phase: str,
    ) -> None:
        self._record, self._phase, self._first_step = record, phase, start.step + 1 if start else 1
        self._tolerance, self._skipped_steps = _TOLERANCES[learner.precision], settings.skip_steps
        self._known_causes = record.describe_changed_settings(
            run_metadata(settings, learner, train)["settings"]
        )
        if start is None and isinstance(learner.model, nn.Module):
            self._known_causes.append(
                "the model is given as an object, which fit leaves trained, and no checkpoint "
                "is early enough. Give it as it was before the run"
            )
        self._possible_causes = [
            "The code, the data or the device has changed",
            "a generator has no seed",
        ]
        if start is None:
            self._possible_causes.append(
                "a sampler or a callback still has the state that fit left it in"
            )
        if isinstance(learner.model, nn.Module):
            self._possible_causes.append(
                "a function uses that object, while this has a copy of the model"
            )
        # Only the steps that run the first phase use the recorded learning rate.
        self._first_phase_interval = phases_of(learner)[0].every
        self.warnings: list[str] = []
        source = f"the checkpoint of step {start.step:,}" if start else "the start"
        title = f"Replaying step {record.step:,} of {record.run.name} from {source}"
        self.counter = StepCounter(
            title, self._first_step, record.step, quiet=settings.progress == "none"
        )

    def handle_events(self, events: Sequence[ev.Event]) -> None:
        """Show the replay's progress, and check each finished step against the stored run.

        A different loss causes a warning. A different learning rate is noted as a possible cause.
        """
        self.counter.handle(events)
        for event in events:
            for row in event.steps if isinstance(event, ev.StepsDone) else ():
                self._compare(row.step, row.loss, self._record.loss(row.step))
                recorded_lr = (
                    None if row.step % self._first_phase_interval else self._record.lr(row.step)
                )
                if recorded_lr is not None and not (
                    self._known_causes or math.isclose(row.lr, recorded_lr, rel_tol=1e-6)
                ):
                    self._known_causes.append(
                        f"step {row.step:,}'s lr was {recorded_lr:g}, and is now {row.lr:g}"
                    )

    def compare_target_step(self, loss: float) -> float | None:
        """Return the stored run's loss for the step to replay, and warn if `loss` differs."""
        step = self._record.step
        recorded_loss = self._record.loss(step, self._phase)
        if not (
            step in self._skipped_steps and recorded_loss is not None and math.isnan(recorded_loss)
        ):
            self._compare(step, loss, recorded_loss)
        return recorded_loss

    def _compare(self, step: int, loss: float, recorded_loss: float | None) -> None:
        """Warn if a replayed loss differs from the stored run's, and list the likely causes.

        Only the first mismatch of a replay causes a warning.
        """
        if (
            recorded_loss is None
            or self.warnings
            or (math.isnan(loss) and math.isnan(recorded_loss))
        ):
            return
        if math.isclose(
            loss, recorded_loss, rel_tol=self._tolerance, abs_tol=self._tolerance / 100
        ):
            return
        causes, replayed_steps = "; or ".join(self._possible_causes), step - self._first_step
        if self._known_causes:
            causes = f"What differs: {'; '.join(self._known_causes)}"
        elif replayed_steps > 1:
            causes += f"; or rounding has grown over the {replayed_steps:,} steps before it"
        self.warnings.append(
            one_line(
                f"The replay is not faithful: the loss of step {step:,} is {loss:.6g} here, and "
                f"{recorded_loss:.6g} in the run. {causes}."
            )
        )
        logging.getLogger("raytrainer").warning(self.warnings[0])
