"""The agenda, as tables; and as a machine that may lose a worker at any moment."""

import copy
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raytrainer import Every
from raytrainer.control.pending_actions import Intervals, PendingAction, PendingActions

EPOCHLY = Every(epochs=1)


@dataclass
class Place:
    step: int = 0
    epoch: int = 0
    trained: bool = False
    validated: int = 0


def owed(agenda):
    return " ".join(duty.name for duty in PendingAction if agenda.owes(duty))


@pytest.mark.parametrize(
    ("calendar", "at", "applied", "expected"),
    [
        ({}, Place(3), True, "STEP_HOOK"),
        ({"schedule": "step"}, Place(3), True, "SCHEDULE STEP_HOOK"),
        ({"schedule": "step"}, Place(3), False, "STEP_HOOK"),
        ({"schedule": "epoch"}, Place(3), True, "STEP_HOOK"),
        ({"save": Every(steps=3)}, Place(3), True, "STEP_HOOK LOOP_TURN SAVE"),
        ({"save": Every(steps=2)}, Place(3), True, "STEP_HOOK"),
        ({"validate": Every(steps=3)}, Place(3), True, "STEP_HOOK LOOP_TURN"),
        ({"max_steps": 3}, Place(3), True, "STEP_HOOK LOOP_TURN"),
        ({}, Place(3, trained=True), True, "STEP_HOOK LOOP_TURN"),
    ],
)
def test_what_a_step_leaves_owed(calendar, at, applied, expected):
    agenda = PendingActions(Intervals(**calendar))
    agenda.add(PendingAction.VALIDATE, PendingAction.PLATEAU)  # They lapse.
    agenda.on_step(at, applied=applied)
    assert owed(agenda) == expected


@pytest.mark.parametrize(
    ("calendar", "at", "expected"),
    [
        ({"validate": Every(steps=3)}, Place(3), "PLATEAU VALIDATION_HOOK EARLY_STOPPING REPORT"),
        ({"validate": EPOCHLY, "max_steps": 3}, Place(3), "VALIDATION_HOOK EARLY_STOPPING REPORT"),
        (
            {"validate": EPOCHLY},
            Place(3, 0, True),
            "PLATEAU VALIDATION_HOOK END_EPOCH EARLY_STOPPING REPORT",
        ),
        ({"validate": Every(epochs=2)}, Place(3, 0, True), None),
        (
            {"validate": Every(epochs=2), "epochs": 1},
            Place(3, 0, True),
            "VALIDATION_HOOK END_EPOCH EARLY_STOPPING REPORT",
        ),
        ({"validate": Every(steps=3)}, Place(3, validated=3), None),
        ({"max_steps": 3}, Place(3), None),
    ],
)
def test_when_a_validation_is_due_and_what_it_leaves_owed(calendar, at, expected):
    agenda = PendingActions(Intervals(**calendar))
    assert agenda.validation_due(at) == (expected is not None)
    if expected is not None:
        agenda.on_validated(at)
        assert owed(agenda) == expected


@pytest.mark.parametrize(
    ("due", "turn", "stopping", "leaving", "ends"),
    [
        (False, False, False, False, True),
        (False, False, True, False, True),
        (True, False, False, False, True),  # The loop has chosen not to validate.
        (True, False, True, False, False),  # The validation is left to the resumed run.
        (False, True, False, False, False),  # The loop may yet force one.
        (False, True, True, True, True),
        (True, True, False, True, False),
    ],
)
def test_when_an_epoch_ends(due, turn, stopping, leaving, ends):
    agenda = PendingActions(Intervals(validate=Every(epochs=1 if due else 2)))
    agenda.add(*[PendingAction.LOOP_TURN] * turn)
    agenda.on_turn_passed(Place(3, 0, True), stopping=stopping, leaving=leaving)
    assert agenda.is_pending(PendingAction.END_EPOCH) == ends


def test_a_plateau_waits_for_the_hook_that_logs_its_value():
    agenda = PendingActions(Intervals())
    agenda.add(PendingAction.PLATEAU, PendingAction.VALIDATION_HOOK)
    assert [agenda.next_automatic(has_monitor_value=m) for m in (True, False)] == [
        PendingAction.PLATEAU,
        PendingAction.VALIDATION_HOOK,
    ]


def test_a_timer_goes_on_by_another_workers_clock():
    now = [100.0, 5000.0]
    first, second = (
        PendingActions(Intervals(save=Every(seconds=10)), lambda n=n: now[n]) for n in (0, 1)
    )
    first.on_loop_entered(Place())
    now[0] += 7
    second.load_state_dict(first.state_dict())
    second.on_loop_entered(Place())
    rings = []
    for _ in range(2):
        now[1] += 2
        rings.append(second.timer_expired(PendingAction.TIMED_SAVE))
    second.mark_done(PendingAction.TIMED_SAVE)
    assert [
        *rings,
        second.timer_expired(PendingAction.TIMED_SAVE),
        second.timer_expired(PendingAction.VALIDATE),
    ] == [
        0,
        1,
        0,
        0,
    ]


class Simulation:
    """The built-in loop over an agenda. `actions` yields before each thing that it does."""

    def __init__(self, calendar, epoch_steps):
        self.agenda, self.at, self.log = PendingActions(calendar), Place(), []
        self._epoch_steps = epoch_steps

    def actions(self):
        agenda, at = self.agenda, self.at
        agenda.on_loop_entered(at)
        yield from self._catch_up()
        if not agenda.is_pending(PendingAction.LOOP_TURN):
            yield from self._save()
        while not agenda.is_finished(at):
            while not agenda.is_pending(PendingAction.LOOP_TURN):
                yield
                at.step += 1
                at.trained = at.step % self._epoch_steps == 0
                agenda.on_step(at, applied=True)
                yield from self._catch_up()
            agenda.mark_done(PendingAction.LOOP_TURN)
            if agenda.validation_due(at):
                yield
                self.log.append(("validation", at.step))
                at.validated = at.step
                agenda.on_validated(at)
            yield
            agenda.on_turn_passed(at, stopping=False)
            yield from self._catch_up()
            yield from self._save()

    def _catch_up(self):
        while duty := self.agenda.next_automatic(has_monitor_value=True):
            if duty in (PendingAction.STEP_HOOK, PendingAction.EPOCH_HOOK):
                yield from self._do(PendingAction.SCHEDULE)
            yield from self._do(duty)
            if duty is PendingAction.END_EPOCH:
                self.at.epoch, self.at.trained = self.at.epoch + 1, False
                self.agenda.on_epoch_ended(self.at)

    def _save(self):
        yield from self._do(PendingAction.SAVE)
        yield from self._do(PendingAction.REPORT)

    def _do(self, duty):
        if self.agenda.is_pending(duty):
            yield
            self.agenda.mark_done(duty)
            if duty is not PendingAction.EARLY_STOPPING:  # Which is repeated freely.
                self.log.append((duty, self.at.step))


periods = st.none() | st.builds(
    Every, epochs=st.integers(1, 3), steps=st.none() | st.integers(1, 5)
)


class LosingWorkers(RuleBasedStateMachine):
    @initialize(
        calendar=st.builds(
            Intervals,
            epochs=st.integers(1, 3),
            max_steps=st.none() | st.integers(1, 9),
            validate=periods,
            save=periods,
            schedule=st.sampled_from([None, "step", "epoch"]),
        ),
        epoch_steps=st.integers(1, 4),
    )
    def begin(self, calendar, epoch_steps):
        self.unbroken, self.run = (Simulation(calendar, epoch_steps) for _ in range(2))
        list(self.unbroken.actions())
        self.actions, self.over = self.run.actions(), False

    @precondition(lambda self: not self.over)
    @rule(count=st.integers(1, 6))
    def go_on(self, count):
        for _ in range(count):
            self.over = next(self.actions, "over") == "over"

    @rule(handed_over=st.booleans())
    def lose_a_worker(self, handed_over):
        if handed_over:
            state = copy.deepcopy(self.run.agenda.state_dict())
            self.run.agenda = PendingActions(self.run.agenda.intervals)
            self.run.agenda.load_state_dict(state)
        self.actions, self.over = self.run.actions(), False

    @invariant()
    def all_is_done_once_and_in_the_unbroken_order(self):
        done = self.run.log
        assert done == self.unbroken.log[: None if self.over else len(done)]
        hooks = Counter(step for duty, step in done if duty is PendingAction.STEP_HOOK)
        assert not self.over or hooks == Counter(range(1, self.run.at.step + 1))


TestLosingWorkers = LosingWorkers.TestCase
TestLosingWorkers.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, database=None, deadline=None
)
