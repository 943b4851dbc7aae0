"""The epoch loop, and the four calls that it and any user's own loop are made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.control.pending_actions import PendingAction
from raytrainer.state.train_state import TrainState
from raytrainer.train.actions import ActionRunner
from raytrainer.train.control_sync import ControlSync
from raytrainer.train.step import TrainStep


def built_in_loop(training: Training) -> None:
    while not training.should_stop():
        training.train()
        training.validate()
        training.save()


class Training:
    """What a loop is given. Every worker runs the loop, and must make the same calls in order.

    After a resume or a lost worker the loop is entered anew, with the run where it stood. So a
    loop takes its bearings from `epoch` and `step`, and keeps no count of its own.
    """

    def __init__(
        self, state: TrainState, stepper: TrainStep, duties: ActionRunner, meetings: ControlSync
    ):
        self._state, self._at, self._agenda = state, state.position, state.agenda
        self._stepper, self._duties, self._meetings = stepper, duties, meetings
        self._asked = False  # The loop's last call was `should_stop`.

    def train(self) -> None:
        """Take steps until the data ends, a validation or a save is due, or the run stops."""
        agenda, duties, meetings = self._agenda, self._duties, self._meetings
        with self._ours():
            if not agenda.is_pending(PendingAction.LOOP_TURN):
                duties.pass_turn()
                duties.report()
            if not (agenda.is_pending(PendingAction.LOOP_TURN) or self._is_over):
                duties.start_training()
                self._stepper.restart_clock()
                while not (agenda.is_pending(PendingAction.LOOP_TURN) or meetings.stop):
                    meetings.profiler.before(self._at.step + 1)
                    meet = self._stepper.train_step(meetings.wanted())
                    duties.after_step()
                    meetings.profiler.after(self._at.step)
                    if meet:
                        meetings.sync_decision(timed=True)
                duties.end_training()
            agenda.mark_done(PendingAction.LOOP_TURN)

    def validate(self, *, force: bool = False) -> None:
        """Validate if `validate_every` calls for it, or if forced; at most once for a step."""
        agenda, meetings = self._agenda, self._meetings
        with self._ours():
            # Where `train` has returned only for a stop, an unbroken run would force none.
            if force and agenda.can_validate(self._at) and (self._at.trained or not meetings.stop):
                agenda.add(PendingAction.VALIDATE)
            while agenda.validation_due(self._at) and not meetings.stop:
                meetings.sync_decision()  # A stop that was asked for meanwhile comes first.
                if not meetings.stop:
                    self._duties.validate()
            self._duties.pass_turn()

    def save(self, *, force: bool = False) -> None:
        """Save if `checkpoints` calls for it, or if forced. It is written in the background."""
        with self._ours():
            if force:
                self._agenda.add(PendingAction.SAVE)
            self._duties.pass_turn()
            if self._agenda.is_pending(PendingAction.SAVE, PendingAction.TIMED_SAVE):
                self._duties.save()
            self._duties.report()

    def should_stop(self) -> bool:
        """Whether a limit is reached or a stop was decided. Asking changes no result."""
        self._asked = True
        if not self._agenda.validation_due(self._at):
            self._move_on()
        return self._is_over

    @property
    def model(self) -> nn.Module:
        self._move_on()
        return self._state.model

    @property
    def optimizer(self) -> Any:
        self._move_on()
        return self._duties.context.optimizer

    @property
    def epoch(self) -> int:
        """The epoch that `train` will work on, from 1."""
        self._move_on()
        return self._at.epoch + 1

    @property
    def step(self) -> int:
        """The number of steps done."""
        self._move_on()
        return self._at.step

    @property
    def history(self) -> list[Row]:
        self._move_on()
        return self._state.history.rows

    @property
    def _is_over(self) -> bool:
        return self._meetings.stop is not None or self._agenda.is_finished(self._at)

    def _move_on(self) -> None:
        """A loop that has called neither `validate` nor `save` finds its epoch ended at its top.

        Its next `train` would do this first, so the workers need not all come here.
        """
        if self._asked and self._at.trained:
            with self._ours():
                self._duties.pass_turn()

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        self._asked = False
        state = self._state
        with self._duties.faults.alone(), state.sharding.lent(False), state.thawing.paused():
            yield


def run(training: Training, loop: Callable[[Training], None] | None) -> StopRequest:
    """Do what is still owed, run the loop, and leave the run saved."""
    agenda, at, duties = training._agenda, training._at, training._duties
    with duties.faults.alone():
        duties.meetings.sync_hooks_and_errors()
        if training._state.phases.done:  # A worker was lost between two phases.
            training._stepper.restart_clock()
            training._stepper.train_step(wants_sync=False)
            duties.after_step()
            duties.meetings.sync_hooks_and_errors()
        agenda.on_loop_entered(at)
        duties.catch_up()
        if not agenda.is_pending(PendingAction.LOOP_TURN):
            training.save()
        state = training._state
        thawing = state.thawing.watching() if loop else contextlib.nullcontext()
        with duties.faults.held("in the loop"), thawing, state.sharding.lent(loop is not None):
            (loop or built_in_loop)(training)
        duties.meetings.sync_decision()
        duties.pass_turn(leaving=True)
        duties.check_effects()
        if limit := agenda.intervals.reached_limit(at):
            duties.add_last_row()
        duties.sync_weights()
        duties.save_and_wait()
        duties.store_record()
        duties.report()
    return duties.meetings.stop or StopRequest("completed", limit or "the loop returned")
