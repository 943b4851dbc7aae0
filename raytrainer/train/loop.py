"""Defines `Training`, through which the built-in loop or a user's loop drives a run.

A loop calls its methods `train`, `validate`, `save` and `should_stop`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.control.pending_actions import PendingAction
from raytrainer.state.train_state import TrainState
from raytrainer.train.between_steps import ActionRunner
from raytrainer.train.control_sync import ControlSync
from raytrainer.train.early_validation import EarlyValidation
from raytrainer.train.step import TrainStep


def built_in_loop(training: Training) -> None:
    """Train, validate and save until the run is over.

    This is the loop that `fit` uses by default.
    """
    while not training.should_stop():
        training.train()
        training.validate()
        training.save()


class Training:
    """Lets a custom loop decide when to train, validate and save.

    Every worker runs the loop, and must make the same calls in the same order. After a resume or a
    lost worker, the loop is called again with the run where it stood. A loop should therefore read
    `epoch` and `step`, and keep no count of its own.

    Example:
        def loop(training):
            while not training.should_stop():
                training.train()
                training.validate()
                training.save()
    """

    def __init__(
        self,
        state: TrainState,
        train_step: TrainStep,
        actions: ActionRunner,
        control_sync: ControlSync,
        early_validation: EarlyValidation,
    ):
        self._state = state
        self._progress = state.progress
        self._pending_actions = state.pending_actions
        self._train_step, self._actions, self._control_sync = train_step, actions, control_sync
        self._early_validation = early_validation
        self._asked_should_stop = False  # The loop's last call was `should_stop`.

    def train(self) -> None:
        """Take steps until the epoch ends, a validation or a save is due, or the run stops."""
        pending_actions = self._pending_actions
        actions = self._actions
        control_sync = self._control_sync
        with self._library_call():
            if not pending_actions.is_pending(PendingAction.YIELD_TO_LOOP):
                actions.leave_validation_point()
                actions.report_to_sweep()
            if not (pending_actions.is_pending(PendingAction.YIELD_TO_LOOP) or self._is_over):
                actions.begin_steps()
                self._train_step.restart_clock()
                first_step = self._progress.step + 1
                while not (
                    pending_actions.is_pending(PendingAction.YIELD_TO_LOOP) or control_sync.stop
                ):
                    control_sync.profiler.before_step(self._progress.step + 1)
                    needs_sync = self._train_step.train_step(control_sync.is_wanted())
                    actions.after_step()
                    control_sync.profiler.after_step(self._progress.step)
                    if needs_sync:
                        control_sync.sync_decision(timed=True)
                    if self._early_validation.loaders:
                        self._validate_early(first_step)
                actions.end_steps()
            pending_actions.mark_done(PendingAction.YIELD_TO_LOOP)

    def validate(self, *, force: bool = False) -> None:
        """Validate if `validate_every` calls for it. A step is validated at most once.

        Args:
            force: Validate even if no validation is due.
        """
        pending_actions, control_sync = self._pending_actions, self._control_sync
        with self._library_call():
            # If `train` has returned only for a stop, an unbroken run would not validate here.
            if (
                force
                and pending_actions.can_validate(self._progress)
                and (self._progress.is_data_exhausted or not control_sync.stop)
            ):
                pending_actions.add(PendingAction.VALIDATE)
            while pending_actions.validation_due(self._progress) and not control_sync.stop:
                control_sync.sync_decision()  # A stop that was asked for meanwhile comes first.
                if not control_sync.stop:
                    self._actions.validate()
            self._actions.leave_validation_point()

    def save(self, *, force: bool = False) -> None:
        """Save a checkpoint in the background, if one is due under the `checkpoints` setting.

        Args:
            force: Save even if no checkpoint is due.
        """
        with self._library_call():
            if force:
                self._pending_actions.add(PendingAction.SAVE)
            self._actions.leave_validation_point()
            if self._pending_actions.is_pending(PendingAction.SAVE, PendingAction.TIMED_SAVE):
                self._actions.save()
            self._actions.report_to_sweep()

    def should_stop(self) -> bool:
        """Return whether the run has reached its epoch or step limit, or has been told to stop.

        How often a loop calls this does not affect the run's results.
        """
        self._asked_should_stop = True
        if not self._pending_actions.validation_due(self._progress):
            self._end_finished_epoch()
        return self._is_over

    @property
    def model(self) -> nn.Module:
        """Return the model on this worker."""
        self._end_finished_epoch()
        return self._state.model

    @property
    def optimizer(self) -> Any:
        """Return the optimizer, or the list of them if there are several."""
        self._end_finished_epoch()
        return self._actions.context.optimizer

    @property
    def epoch(self) -> int:
        """Return the epoch that `train` will work on, counted from 1."""
        self._end_finished_epoch()
        return self._progress.epoch + 1

    @property
    def step(self) -> int:
        """Return the number of steps done."""
        self._end_finished_epoch()
        return self._progress.step

    @property
    def history(self) -> list[Row]:
        """Return the run's metrics so far, with a row for each validation or epoch end."""
        self._end_finished_epoch()
        return self._state.history.rows

    @property
    def _is_over(self) -> bool:
        """Return whether a stop was decided or the run has finished."""
        return self._control_sync.stop is not None or self._pending_actions.is_finished(
            self._progress
        )

    def _validate_early(self, first_step: int) -> None:
        """Try the validation once `first_step` is done, unless the run is stopping."""
        if self._progress.step >= first_step and not self._control_sync.stop:
            self._early_validation.run_once()
            self._train_step.restart_clock()

    def _end_finished_epoch(self) -> None:
        """Advance to the next epoch if the data has run out and `should_stop` was just called.

        A loop that calls neither `validate` nor `save` then still sees the right epoch and history.
        The loop's next `train` would do the same first, so the ranks need not all call this.
        """
        if self._asked_should_stop and self._progress.is_data_exhausted:
            with self._library_call():
                self._actions.leave_validation_point()

    @contextlib.contextmanager
    def _library_call(self) -> Iterator[None]:
        """Return a context that reshards the model while the user's loop calls into raytrainer.

        The user's loop sees an unsharded model, and is watched for parameters that it unfreezes. In
        the block, unfreezing is not watched, and an exception makes this worker leave the fit.
        """
        self._asked_should_stop = False
        state = self._state
        with (
            self._actions.error_sync.exiting_on_error(),
            state.layout.unsharded(on=False),
            state.unfreeze_tracker.paused(),
        ):
            yield


def run_loop(training: Training, loop: Callable[[Training], None] | None) -> StopRequest:
    """Run the user's loop or the built-in one, save the run, and return why it has ended.

    Whatever an interruption has left due, such as a hook or a save, is finished first.
    """
    pending_actions = training._pending_actions
    progress = training._progress
    actions = training._actions
    with actions.error_sync.exiting_on_error():
        actions.control_sync.sync_hooks_and_errors()
        if training._state.phases.completed:  # A worker was lost between two phases.
            training._train_step.restart_clock()
            training._train_step.train_step(wants_sync=False)
            actions.after_step()
            actions.control_sync.sync_hooks_and_errors()
        pending_actions.on_loop_entered(progress)
        actions.run_automatic_actions()
        if not pending_actions.is_pending(PendingAction.YIELD_TO_LOOP):
            training.save()
        state = training._state
        unfreezing = state.unfreeze_tracker.watching() if loop else contextlib.nullcontext()
        with (
            actions.error_sync.capturing("in the loop"),
            unfreezing,
            state.layout.unsharded(on=loop is not None),
        ):
            (loop or built_in_loop)(training)
        actions.control_sync.sync_decision()
        actions.leave_validation_point(leaving=True)
        actions.raise_if_run_is_empty()
        if limit := pending_actions.intervals.reached_limit(progress):
            actions.add_last_row()
        actions.end_run()
        actions.sync_weights()
        actions.save_and_wait()
        actions.flush_events()
        actions.report_to_sweep()
    return actions.control_sync.stop or StopRequest("completed", limit or "the loop returned")
