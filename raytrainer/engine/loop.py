"""The epoch loop, and the four calls that it and any user's own loop are made of."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from torch import nn

from raytrainer.control.coordinator import Stop
from raytrainer.control.every import falls_on
from raytrainer.control.monitor import Row
from raytrainer.engine.evaluation import measure
from raytrainer.engine.job import Seat
from raytrainer.engine.journal import Journal
from raytrainer.engine.meeting import Meetings
from raytrainer.engine.position import Position
from raytrainer.engine.replica import Replica
from raytrainer.engine.saving import Saver
from raytrainer.engine.step import Stepper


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

    def __init__(self, replica: Replica, saver: Saver, seat: Seat) -> None:
        self._replica, self._site, self._saver = replica, replica.site, saver
        self._plan, self._gated = replica.site.plan, seat.gated
        self._valid = replica.site.feeds.get("valid")
        self._journal = Journal(replica)
        self._meetings = Meetings(replica, saver, self._journal)
        self._stepper = Stepper(replica)
        self._offered = -1  # The step at which the loop last had its chance to validate.

    @property
    def model(self) -> nn.Module:
        return self._site.model

    @property
    def optimizer(self) -> Any:
        return self._site.context.optimizer

    @property
    def epoch(self) -> int:
        """The epoch that `train` will work on, from 1."""
        return self._at.epoch + 1

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._at.step

    @property
    def history(self) -> list[Row]:
        return self._replica.history

    def should_stop(self) -> bool:
        """Whether a limit is reached or a stop was decided."""
        self._end_epoch()
        unfinished = self._at.trained or (self._validation_due and self._offered != self.step)
        done = self._meetings.stop is not None or (self._at_limit and not unfinished)
        if self._gated and self._journal.unreported:
            self._meetings.report(wait=not done)
        return done or self._meetings.stop is not None

    def train(self) -> None:
        """Take steps until the data ends, a validation or a save is due, or the run stops."""
        if self.should_stop():
            return
        at, meetings = self._at, self._meetings
        if not at.trained and not (self._validation_due and self._offered != at.step):
            self._journal.start_training()
            self._stepper.clock = time.perf_counter()
            began = at.step
            while not (at.trained or self._at_limit or meetings.stop):
                if self._stepper.attempt(meetings.wanted()) and meetings.meet(timed=True):
                    break
                if at.step > began and (self._on_validation_step or self._on_save_step):
                    break
            meetings.save_asked |= at.step > began and self._on_save_step
            if at.trained:
                self._journal.end_training()
        self._offered = at.step

    def validate(self, *, force: bool = False) -> None:
        """Validate if `validate_every` calls for it, or if forced; at most once for a step."""
        at, meetings = self._at, self._meetings
        possible = self._valid is not None and at.validated != at.step
        if possible and (force or self._validation_due) and meetings.stop is None:
            meetings.meet()  # A stop asked for at the end of the last step comes first.
        while possible and (force or self._validation_due) and meetings.stop is None:
            if (values := self._measure()) is not None:
                regular = force or self._validation_scheduled
                self._journal.add_validation(values, regular)
                if self._at.trained:
                    self._journal.end_epoch()
                possible = False
                meetings.validation_done()
            meetings.meet()
        meetings.validation_asked = False
        self._end_epoch()

    def save(self, *, force: bool = False) -> None:
        """Save if `checkpoints` calls for it, or if forced. It is written in the background."""
        self._end_epoch()
        if force or self._meetings.save_asked or self._journal.wants_save:
            self._meetings.save()

    @property
    def _at(self) -> Position:
        return self._replica.position

    @property
    def _at_limit(self) -> bool:
        epochs, steps = self._plan.epochs, self._plan.max_steps
        return self._at.epoch >= (epochs or math.inf) or self._at.step >= (steps or math.inf)

    @property
    def _on_validation_step(self) -> bool:
        return self._valid is not None and falls_on(self._at.step, self._plan.validate_every.steps)

    @property
    def _on_save_step(self) -> bool:
        checkpoints = self._plan.checkpoints
        return checkpoints is not None and falls_on(self._at.step, checkpoints.every.steps)

    @property
    def _validation_scheduled(self) -> bool:
        by_epoch = self._at.trained and falls_on(self.epoch, self._plan.validate_every.epochs)
        return by_epoch or self._on_validation_step or self._meetings.validation_asked

    @property
    def _validation_due(self) -> bool:
        completing = self._at_limit or (self._at.trained and self.epoch == self._plan.epochs)
        fresh = self._valid is not None and self._at.validated != self._at.step
        return fresh and (completing or self._validation_scheduled)

    def _measure(self) -> dict[str, float] | None:
        assert self._valid is not None
        replica, context = self._replica, self._site.context
        context.epoch, context.step = self._at.last_epoch, self._at.step
        replica.agree()
        with replica.ema.applied() if replica.ema else contextlib.nullcontext():
            return measure(self._site, self._valid, replica.run_total)

    def _end_epoch(self) -> None:
        """An epoch ends once its data has run out and the loop has had its chance to validate."""
        cut_short = self._meetings.stop is not None and self._validation_due
        if self._at.trained and self._offered == self.step and not cut_short:
            self._journal.end_epoch()
            self._meetings.meet()

    def _run(self) -> Stop:
        """Run the loop, then leave the run saved."""
        try:
            self._meetings.meet()  # A run that was stopped early stays stopped.
            (self._plan.loop or built_in_loop)(self)
            self._end_epoch()
            self._meetings.meet()
            if self._at_limit and self._at.epoch_steps and self._valid is None:
                self._journal.add_last_row()
            self._replica.agree()
            self._meetings.finish()
        finally:
            self._stepper.close()
        if self._meetings.stop is not None:
            return self._meetings.stop
        return Stop("completed", self._limit_reached() if self._at_limit else "the loop returned")

    def _limit_reached(self) -> str:
        by_epochs = self._at.epoch >= (self._plan.epochs or math.inf)
        return f"epochs={self._plan.epochs}" if by_epochs else f"max_steps={self._plan.max_steps}"
