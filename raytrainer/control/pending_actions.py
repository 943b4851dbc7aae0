"""What a run owes besides its steps. It is saved and handed over with the rest of the state.

A duty is struck off only once it is done. So whoever holds the state next, after a lost worker
or in a resumed run, finds what is left and does it.

How often something is due.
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


@dataclass(frozen=True, kw_only=True)
class Every:
    """Due whenever any of the given periods has passed."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        validation.whole("Every.epochs", self.epochs, optional=True)
        validation.whole("Every.steps", self.steps, optional=True)
        validation.positive("Every.seconds", self.seconds, optional=True)
        if self.epochs is None and self.steps is None and self.seconds is None:
            raise ConfigError("Every() names no period: give epochs, steps or seconds")


def falls_on(count: int, period: int | None) -> bool:
    return period is not None and count > 0 and count % period == 0


class PendingAction(StrEnum):
    """The values are stored. A hook's is its name."""

    SCHEDULE = "schedule"
    STEP_HOOK = "on_step_end"
    TURN = "turn"  # The loop has yet to be given its chance to validate and save here.
    VALIDATE = "validate"  # Asked for by the timer or the loop. The calendar's need no entry.
    PLATEAU = "plateau"
    VALIDATION_HOOK = "on_validation_end"
    END_EPOCH = "end_epoch"
    EPOCH_HOOK = "on_epoch_end"
    JUDGE = "judge"
    SAVE = "save"  # Of this very step, which a rule may want to keep.
    BACK_UP = "back_up"  # Of any step from now on.
    REPORT = "report"


# What is done without the loop's asking, in this order. `SCHEDULE` goes just before its hook.
_UNASKED = (
    PendingAction.STEP_HOOK,
    PendingAction.PLATEAU,
    PendingAction.VALIDATION_HOOK,
    PendingAction.END_EPOCH,
    PendingAction.EPOCH_HOOK,
    PendingAction.JUDGE,
)
_LAPSING = {
    PendingAction.VALIDATE,
    PendingAction.PLATEAU,
}  # They mean nothing once the weights have moved on.


class StepPosition(Protocol):
    step: int
    epoch: int  # Finished ones.
    trained: bool  # The epoch's data has run out.
    validated: int  # The step of the last validation.


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """What the settings call for. A period of `None` means never."""

    epochs: int | None = None
    max_steps: int | None = None
    validate: Every | None = None
    save: Every | None = None
    schedule: str | None = None  # "step" or "epoch".

    def limit(self, at: StepPosition) -> str | None:
        """The limit that the run has reached, if any."""
        if at.epoch >= (self.epochs or math.inf):
            return f"epochs={self.epochs}"
        return f"max_steps={self.max_steps}" if at.step >= (self.max_steps or math.inf) else None

    def validates(self, at: StepPosition) -> bool:
        every = self.validate
        return every is not None and (
            falls_on(at.step, every.steps) or (at.trained and falls_on(at.epoch + 1, every.epochs))
        )

    def completes(self, at: StepPosition) -> bool:
        return self.limit(at) is not None or (at.trained and at.epoch + 1 == self.epochs)


class PendingActions:
    """The same on every worker. It is told what has happened, and says what follows from it."""

    def __init__(self, calendar: Intervals, clock: Callable[[], float] = time.monotonic) -> None:
        self.calendar, self._clock = calendar, clock
        self._owed: set[PendingAction] = set()
        periods = {PendingAction.BACK_UP: calendar.save, PendingAction.VALIDATE: calendar.validate}
        self._periods = {duty: e.seconds for duty, e in periods.items() if e and e.seconds}
        self._since: dict[PendingAction, float] = {}

    def owes(self, *duties: PendingAction) -> bool:
        """Whether any of them is owed."""
        return not self._owed.isdisjoint(duties)

    def owe(self, *duties: PendingAction) -> None:
        self._owed.update(duties)

    def done(self, *duties: PendingAction) -> None:
        self._owed.difference_update(duties)
        for duty in self._periods.keys() & duties:
            self._since[duty] = self._clock()

    def next(self, *, measured: bool) -> PendingAction | None:
        """The first duty that waits for no call of the loop's.

        `measured`: the last row has the monitor's value, which a hook may have yet to log.
        """
        ready = (duty for duty in _UNASKED if measured or duty is not PendingAction.PLATEAU)
        return next((duty for duty in ready if duty in self._owed), None)

    def rings(self, duty: PendingAction) -> bool:
        """Whether the timer of `BACK_UP` or `VALIDATE` has run out, by this worker's clock."""
        return duty in self._since and self._clock() - self._since[duty] >= self._periods[duty]

    def can_validate(self, at: StepPosition) -> bool:
        return self.calendar.validate is not None and at.validated != at.step

    def validation_due(self, at: StepPosition) -> bool:
        return self.can_validate(at) and (self._regular(at) or self.calendar.completes(at))

    def finished(self, at: StepPosition) -> bool:
        return self.calendar.completes(at) and not self.owes(PendingAction.TURN)

    def entered(self, at: StepPosition) -> None:
        """The loop is entered, for the first time or anew."""
        self._since = dict.fromkeys(self._periods, self._clock()) | self._since
        self.owe(PendingAction.JUDGE)  # A run that was stopped early stays stopped.
        if at.trained or self.validation_due(at):
            self.owe(PendingAction.TURN)

    def stepped(self, at: StepPosition, *, applied: bool) -> None:
        calendar, owed = self.calendar, self._owed
        owed -= _LAPSING
        owed.add(PendingAction.STEP_HOOK)
        if applied and calendar.schedule == "step":
            owed.add(PendingAction.SCHEDULE)
        if calendar.save is not None and falls_on(at.step, calendar.save.steps):
            self.owe(PendingAction.SAVE, PendingAction.TURN)
        if at.trained or calendar.validates(at) or calendar.limit(at):
            owed.add(PendingAction.TURN)

    def rang(self, duty: PendingAction) -> None:
        """All workers have heard that a timer has run out."""
        self._since[duty] = self._clock()
        self.owe(duty, PendingAction.TURN)

    def validated(self, at: StepPosition) -> None:
        if self._regular(at):  # Else a run that is made longer would differ from a long one.
            self.owe(PendingAction.PLATEAU)
        self.done(PendingAction.VALIDATE, PendingAction.TURN)
        self.owe(PendingAction.VALIDATION_HOOK, PendingAction.JUDGE, PendingAction.REPORT)
        if at.trained:
            self.owe(PendingAction.END_EPOCH)

    def moved_on(self, at: StepPosition, *, stopping: bool, leaving: bool = False) -> None:
        """The loop has gone past its chance to validate, or is `leaving` for good.

        That ends an epoch whose data has run out, unless a stop has cut its validation short.
        """
        if at.trained:
            due = self.validation_due(at)
            waits = self.owes(PendingAction.TURN) and (due or not leaving)
            if not waits and not (stopping and due):
                self.owe(PendingAction.END_EPOCH)

    def epoch_ended(self, at: StepPosition) -> None:
        calendar = self.calendar
        self.done(PendingAction.END_EPOCH, PendingAction.TURN)
        self.owe(PendingAction.EPOCH_HOOK, PendingAction.JUDGE)
        if calendar.schedule == "epoch":
            self.owe(PendingAction.SCHEDULE)
        if calendar.validate is None:
            self.owe(PendingAction.PLATEAU, PendingAction.REPORT)
        if calendar.save is not None and falls_on(at.epoch, calendar.save.epochs):
            self.owe(PendingAction.SAVE)

    def state_dict(self) -> dict[str, Any]:
        now = self._clock()
        ages = {duty.value: now - since for duty, since in self._since.items()}
        return {"owed": sorted(duty.value for duty in self._owed), "ages": ages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now, ages = self._clock(), state["ages"]
        self._owed = set(map(PendingAction, state["owed"]))
        self._since = {duty: now - ages[duty] for duty in self._periods if duty in ages}

    def _regular(self, at: StepPosition) -> bool:
        return PendingAction.VALIDATE in self._owed or self.calendar.validates(at)
