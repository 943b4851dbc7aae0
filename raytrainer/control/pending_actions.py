"""Tracks what a run must do between steps: hooks, scheduler steps, validation and saving.

The pending actions are checkpointed and sent to new workers with the rest of the training state,
and an action is removed only once it is done. So after a lost worker or a resume, the workers that
continue the run carry out the actions that were left.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

from raytrainer.errors import ConfigError
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names


@check_argument_names
@dataclass(frozen=True, kw_only=True)
class Every:
    """Describes how often something happens, such as validation, in epochs, steps or seconds.

    If several periods are given, it happens whenever any of them has passed.

    Args:
        epochs: The period in epochs.
        steps: The period in steps.
        seconds: The period in seconds.

    Raises:
        ConfigError: If no period is given, or one is not positive.
    """

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        validation.check_integer("Every.epochs", self.epochs, optional=True)
        validation.check_integer("Every.steps", self.steps, optional=True)
        validation.check_positive("Every.seconds", self.seconds, optional=True)
        if self.epochs is None and self.steps is None and self.seconds is None:
            raise ConfigError("Every() names no period: give epochs, steps or seconds")


def is_multiple_of(count: int, period: int | None) -> bool:
    """Return whether `count` is a positive multiple of `period`, or False if `period` is None."""
    return period is not None and count > 0 and count % period == 0


class PendingAction(StrEnum):
    """Names something that a run may have to do between steps, such as validate or call a hook.

    The enum's values are stored in checkpoints. A hook's value is the name of its callback method.
    """

    SCHEDULE = "schedule"  # Step the learning rate schedulers.
    STEP_HOOK = "on_step_end"
    YIELD_TO_LOOP = "turn"  # Give the training loop its chance to validate and save at this step.
    # A validation that the timer or the training loop has asked for. One that is due by a step or
    # epoch interval is computed from the run's progress instead.
    VALIDATE = "validate"
    PLATEAU = "plateau"  # Step the `ReduceLROnPlateau` schedulers.
    VALIDATION_HOOK = "on_validation_end"
    END_EPOCH = "end_epoch"
    EPOCH_HOOK = "on_epoch_end"
    EARLY_STOPPING = "judge"  # Evaluate early stopping.
    SAVE = "save"  # Save exactly this step, which a retention rule may want to keep.
    TIMED_SAVE = "back_up"  # Save this step or any later one.
    REPORT = "report"  # Report the newest metrics to a sweep.
    # These hooks are never pending. `Progress.hook_positions` says whether they are still due.
    EPOCH_START_HOOK = "on_epoch_start"
    VALIDATION_START_HOOK = "on_validation_start"
    END_HOOK = "on_end"


# These run in this order, without a call from the loop. `SCHEDULE` runs just before its hook.
_AUTOMATIC_ACTIONS = (
    PendingAction.STEP_HOOK,
    PendingAction.PLATEAU,
    PendingAction.VALIDATION_HOOK,
    PendingAction.END_EPOCH,
    PendingAction.EPOCH_HOOK,
    PendingAction.EARLY_STOPPING,
)
# These refer to the current weights, so the next step cancels them.
_EXPIRING_ACTIONS = {PendingAction.VALIDATE, PendingAction.PLATEAU}


class StepPosition(Protocol):
    """Describes a run's step and epoch counters, which decide when to validate, save and finish."""

    step: int
    epoch: int  # The number of finished epochs.
    is_data_exhausted: bool  # The epoch's data has run out.
    validated: int  # The step of the last validation.


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """Holds a run's epoch and step limits, and how often it validates, saves and steps schedulers.

    None means no limit, or never.
    """

    epochs: int | None = None
    max_steps: int | None = None
    ends_after_epoch: int | None = None  # A `fast_dev_run` ends early, but plans for all epochs.
    validate: Every | None = None
    save: Every | None = None
    schedule: str | None = None  # When the schedulers step: "step" or "epoch".

    def reached_limit(self, progress: StepPosition) -> str | None:
        """Return the limit that the run has reached, such as `"epochs=3"`, or None."""
        if progress.epoch >= (self.ends_after_epoch or math.inf):
            return "fast_dev_run=True"
        if progress.epoch >= (self.epochs or math.inf):
            return f"epochs={self.epochs}"
        if progress.step >= (self.max_steps or math.inf):
            return f"max_steps={self.max_steps}"
        return None

    def is_validation_point(self, progress: StepPosition) -> bool:
        """Return whether a validation interval in steps or epochs ends at the current step."""
        every = self.validate
        return every is not None and (
            is_multiple_of(progress.step, every.steps)
            or (progress.is_data_exhausted and is_multiple_of(progress.epoch + 1, every.epochs))
        )

    def is_complete(self, progress: StepPosition) -> bool:
        """Return whether the run has reached `max_steps`, or used up its last epoch's data."""
        return self.reached_limit(progress) is not None or (
            progress.is_data_exhausted
            and progress.epoch + 1 in (self.epochs, self.ends_after_epoch)
        )


class PendingActions:
    """Tracks the hooks, scheduler steps, validations and saves that are due between steps.

    The set of actions is the same on every rank.
    """

    def __init__(self, intervals: Intervals, clock: Callable[[], float] = time.monotonic) -> None:
        self.intervals, self._clock = intervals, clock
        self._pending: set[PendingAction] = set()
        periods = {
            PendingAction.TIMED_SAVE: intervals.save,
            PendingAction.VALIDATE: intervals.validate,
        }
        self._periods = {
            action: every.seconds for action, every in periods.items() if every and every.seconds
        }
        self._timer_starts: dict[PendingAction, float] = {}

    def is_pending(self, *actions: PendingAction) -> bool:
        """Return whether any of `actions`, such as a save or a validation, has yet to be done."""
        return not self._pending.isdisjoint(actions)

    def add(self, *actions: PendingAction) -> None:
        """Mark `actions`, such as a save or a validation, as due between steps."""
        self._pending.update(actions)

    def mark_done(self, *actions: PendingAction) -> None:
        """Mark `actions`, such as a save or a validation, as no longer due.

        An action that recurs every so many seconds has its timer restarted.
        """
        self._pending.difference_update(actions)
        for action in self._periods.keys() & actions:
            self._timer_starts[action] = self._clock()

    def next_automatic(self, *, has_monitor_value: bool) -> PendingAction | None:
        """Return the next due action that needs no call from the training loop, if there is one.

        Such actions are callback hooks, stepping `ReduceLROnPlateau` schedulers, ending the epoch
        and checking early stopping. `has_monitor_value` says whether the latest metrics include the
        monitored metric, which a hook may have yet to log. If not, those schedulers' step is passed
        over.
        """
        ready = (
            action
            for action in _AUTOMATIC_ACTIONS
            if has_monitor_value or action is not PendingAction.PLATEAU
        )
        return next((action for action in ready if action in self._pending), None)

    def timer_expired(self, action: PendingAction) -> bool:
        """Return whether a time-based save or validation is due, by this rank's clock.

        `action` is `TIMED_SAVE` or `VALIDATE`.
        """
        return (
            action in self._timer_starts
            and self._clock() - self._timer_starts[action] >= self._periods[action]
        )

    def can_validate(self, progress: StepPosition) -> bool:
        """Return whether validation is configured, and has not yet run at the current step."""
        return self.intervals.validate is not None and progress.validated != progress.step

    def validation_due(self, progress: StepPosition) -> bool:
        """Return whether the run should validate at the current step, and has not yet done so.

        It should if the validation interval has passed, if the training loop has asked for a
        validation, or if training is complete.
        """
        return self.can_validate(progress) and (
            self._is_scheduled_validation(progress) or self.intervals.is_complete(progress)
        )

    def is_finished(self, progress: StepPosition) -> bool:
        """Return whether the run has reached its epoch or step limit, and may now end.

        It may not end until the training loop has had its chance to validate after the last step.
        """
        return self.intervals.is_complete(progress) and not self.is_pending(
            PendingAction.YIELD_TO_LOOP
        )

    def on_loop_entered(self, progress: StepPosition) -> None:
        """Start the save and validation timers when the training loop begins or resumes.

        Also mark the early stopping check as due, so that a run that has stopped early stays
        stopped. If the run resumes at an epoch's end or with a validation due, mark `YIELD_TO_LOOP`
        as due, which lets the loop validate and save before the next step.
        """
        self._timer_starts = dict.fromkeys(self._periods, self._clock()) | self._timer_starts
        self.add(PendingAction.EARLY_STOPPING)  # A run that was stopped early stays stopped.
        if progress.is_data_exhausted or self.validation_due(progress):
            self.add(PendingAction.YIELD_TO_LOOP)

    def on_step(self, progress: StepPosition, *, applied: bool) -> None:
        """Mark what is due after an optimizer step, such as `on_step_end`, a save or a validation.

        `applied` is False if the optimizer update was skipped. The schedulers then do not step.
        """
        intervals, pending = self.intervals, self._pending
        pending -= _EXPIRING_ACTIONS
        pending.add(PendingAction.STEP_HOOK)
        if applied and intervals.schedule == "step":
            pending.add(PendingAction.SCHEDULE)
        if intervals.save is not None and is_multiple_of(progress.step, intervals.save.steps):
            self.add(PendingAction.SAVE, PendingAction.YIELD_TO_LOOP)
        if (
            progress.is_data_exhausted
            or intervals.is_validation_point(progress)
            or intervals.reached_limit(progress)
        ):
            pending.add(PendingAction.YIELD_TO_LOOP)

    def on_timer(self, action: PendingAction) -> None:
        """Mark a time-based save or validation as due, and restart its timer.

        Call this once all ranks know that the timer has expired.
        """
        self._timer_starts[action] = self._clock()
        self.add(action, PendingAction.YIELD_TO_LOOP)

    def on_validated(self, progress: StepPosition) -> None:
        """Mark a validation as done, and the actions that follow a validation as due.

        Those actions are the `on_validation_end` hook, stepping `ReduceLROnPlateau` schedulers,
        checking early stopping and reporting to a sweep. If the epoch's training data has run out,
        the epoch's end becomes due too.
        """
        # The extra validation at a run's end must not step the plateau schedulers, or a run
        # that is extended would differ from one that was long from the start.
        if self._is_scheduled_validation(progress):
            self.add(PendingAction.PLATEAU)
        self.mark_done(PendingAction.VALIDATE, PendingAction.YIELD_TO_LOOP)
        self.add(PendingAction.VALIDATION_HOOK, PendingAction.EARLY_STOPPING, PendingAction.REPORT)
        if progress.is_data_exhausted:
            self.add(PendingAction.END_EPOCH)

    def on_loop_resumed(
        self, progress: StepPosition, *, stopping: bool, leaving: bool = False
    ) -> None:
        """Mark the epoch's end as due if its data has run out, unless a validation must come first.

        Call this once the training loop has had its chance to validate at this step. `leaving` says
        that the loop function has returned. `stopping` says that the run was asked to stop, in
        which case the epoch does not end while a validation is still due.
        """
        if progress.is_data_exhausted:
            due = self.validation_due(progress)
            waits = self.is_pending(PendingAction.YIELD_TO_LOOP) and (due or not leaving)
            if not waits and not (stopping and due):
                self.add(PendingAction.END_EPOCH)

    def on_epoch_ended(self, progress: StepPosition) -> None:
        """Mark the end of an epoch as done, and the actions that follow it as due.

        They are `on_epoch_end`, checking early stopping, and any per-epoch scheduler step or save.
        A run without validation also steps `ReduceLROnPlateau` schedulers and reports to a sweep.
        """
        intervals = self.intervals
        self.mark_done(PendingAction.END_EPOCH, PendingAction.YIELD_TO_LOOP)
        self.add(PendingAction.EPOCH_HOOK, PendingAction.EARLY_STOPPING)
        if intervals.schedule == "epoch":
            self.add(PendingAction.SCHEDULE)
        if intervals.validate is None:
            self.add(PendingAction.PLATEAU, PendingAction.REPORT)
        if intervals.save is not None and is_multiple_of(progress.epoch, intervals.save.epochs):
            self.add(PendingAction.SAVE)

    def state_dict(self) -> dict[str, Any]:
        """Return the actions that are still due, and the save and validation timers, to checkpoint.

        The key `"owed"` lists the actions, and `"ages"` has the seconds since each timer started.
        """
        now = self._clock()
        ages = {action.value: now - since for action, since in self._timer_starts.items()}
        return {"owed": sorted(action.value for action in self._pending), "ages": ages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the actions that were still due, and the save and validation timers' progress."""
        now, ages = self._clock(), state["ages"]
        self._pending = set(map(PendingAction, state["owed"]))
        self._timer_starts = {
            action: now - ages[action] for action in self._periods if action in ages
        }

    def _is_scheduled_validation(self, progress: StepPosition) -> bool:
        """Return whether the validation interval or the training loop asks to validate now.

        The extra validation at the end of a run does not count.
        """
        is_requested = PendingAction.VALIDATE in self._pending
        return is_requested or self.intervals.is_validation_point(progress)
