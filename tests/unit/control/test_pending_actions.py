"""Tests `PendingActions` against tables, and against an unbroken loop when workers are lost."""

import copy
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raytrainer import Every
from raytrainer.control.pending_actions import Intervals, PendingAction, PendingActions

EVERY_EPOCH = Every(epochs=1)


@dataclass
class FakeProgress:
    """Holds the fields of `Progress` that `PendingActions` reads."""

    step: int = 0
    epoch: int = 0
    is_data_exhausted: bool = False
    validated: int = 0


def pending_names(pending):
    """Return the names of the pending actions, in their order."""
    return " ".join(action.name for action in PendingAction if pending.is_pending(action))


@pytest.mark.parametrize(
    ("intervals", "progress", "applied", "expected"),
    [
        ({}, FakeProgress(3), True, "STEP_HOOK"),
        ({"schedule": "step"}, FakeProgress(3), True, "SCHEDULE STEP_HOOK"),
        ({"schedule": "step"}, FakeProgress(3), False, "STEP_HOOK"),
        ({"schedule": "epoch"}, FakeProgress(3), True, "STEP_HOOK"),
        ({"save": Every(steps=3)}, FakeProgress(3), True, "STEP_HOOK YIELD_TO_LOOP SAVE"),
        ({"save": Every(steps=2)}, FakeProgress(3), True, "STEP_HOOK"),
        ({"validate": Every(steps=3)}, FakeProgress(3), True, "STEP_HOOK YIELD_TO_LOOP"),
        ({"max_steps": 3}, FakeProgress(3), True, "STEP_HOOK YIELD_TO_LOOP"),
        ({}, FakeProgress(3, is_data_exhausted=True), True, "STEP_HOOK YIELD_TO_LOOP"),
    ],
)
def test_actions_pending_after_a_step(intervals, progress, applied, expected):
    pending = PendingActions(Intervals(**intervals))
    pending.add(PendingAction.VALIDATE, PendingAction.PLATEAU)  # A new step cancels both.
    pending.on_step(progress, applied=applied)
    assert pending_names(pending) == expected


@pytest.mark.parametrize(
    ("intervals", "progress", "expected"),
    [
        (
            {"validate": Every(steps=3)},
            FakeProgress(3),
            "PLATEAU VALIDATION_HOOK EARLY_STOPPING REPORT",
        ),
        (
            {"validate": EVERY_EPOCH, "max_steps": 3},
            FakeProgress(3),
            "VALIDATION_HOOK EARLY_STOPPING REPORT",
        ),
        (
            {"validate": EVERY_EPOCH},
            FakeProgress(3, 0, True),
            "PLATEAU VALIDATION_HOOK END_EPOCH EARLY_STOPPING REPORT",
        ),
        ({"validate": Every(epochs=2)}, FakeProgress(3, 0, True), None),
        (
            {"validate": Every(epochs=2), "epochs": 1},
            FakeProgress(3, 0, True),
            "VALIDATION_HOOK END_EPOCH EARLY_STOPPING REPORT",
        ),
        ({"validate": Every(steps=3)}, FakeProgress(3, validated=3), None),
        ({"max_steps": 3}, FakeProgress(3), None),
    ],
)
def test_when_a_validation_is_due_and_the_actions_pending_after_it(intervals, progress, expected):
    pending = PendingActions(Intervals(**intervals))
    assert pending.validation_due(progress) == (expected is not None)
    if expected is not None:
        pending.on_validated(progress)
        assert pending_names(pending) == expected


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
    pending = PendingActions(Intervals(validate=Every(epochs=1 if due else 2)))
    pending.add(*[PendingAction.YIELD_TO_LOOP] * turn)
    pending.on_loop_resumed(FakeProgress(3, 0, True), stopping=stopping, leaving=leaving)
    assert pending.is_pending(PendingAction.END_EPOCH) == ends


def test_plateau_scheduler_waits_for_the_hook_that_logs_its_value():
    pending = PendingActions(Intervals())
    pending.add(PendingAction.PLATEAU, PendingAction.VALIDATION_HOOK)
    assert pending.next_automatic(has_monitor_value=True) is PendingAction.PLATEAU
    assert pending.next_automatic(has_monitor_value=False) is PendingAction.VALIDATION_HOOK


def test_timer_continues_on_another_workers_clock():
    now = [100.0, 5000.0]
    first, second = (
        PendingActions(Intervals(save=Every(seconds=10)), lambda n=n: now[n]) for n in (0, 1)
    )
    first.on_loop_entered(FakeProgress())
    now[0] += 7
    second.load_state_dict(first.state_dict())
    second.on_loop_entered(FakeProgress())
    expired = []
    for _ in range(2):
        now[1] += 2
        expired.append(second.timer_expired(PendingAction.TIMED_SAVE))
    assert expired == [False, True]
    second.mark_done(PendingAction.TIMED_SAVE)
    assert not second.timer_expired(PendingAction.TIMED_SAVE)
    assert not second.timer_expired(PendingAction.VALIDATE)


class Simulation:
    """Imitates the built-in loop. `actions` yields before each action, where it may be cut off."""

    def __init__(self, intervals, epoch_steps):
        self.pending, self.progress, self.log = PendingActions(intervals), FakeProgress(), []
        self._epoch_steps = epoch_steps

    def actions(self):
        pending, progress = self.pending, self.progress
        pending.on_loop_entered(progress)
        yield from self._catch_up()
        if not pending.is_pending(PendingAction.YIELD_TO_LOOP):
            yield from self._save()
        while not pending.is_finished(progress):
            while not pending.is_pending(PendingAction.YIELD_TO_LOOP):
                yield
                progress.step += 1
                progress.is_data_exhausted = progress.step % self._epoch_steps == 0
                pending.on_step(progress, applied=True)
                yield from self._catch_up()
            pending.mark_done(PendingAction.YIELD_TO_LOOP)
            if pending.validation_due(progress):
                yield
                self.log.append(("validation", progress.step))
                progress.validated = progress.step
                pending.on_validated(progress)
            yield
            pending.on_loop_resumed(progress, stopping=False)
            yield from self._catch_up()
            yield from self._save()

    def _catch_up(self):
        while action := self.pending.next_automatic(has_monitor_value=True):
            if action in (PendingAction.STEP_HOOK, PendingAction.EPOCH_HOOK):
                yield from self._do(PendingAction.SCHEDULE)
            yield from self._do(action)
            if action is PendingAction.END_EPOCH:
                self.progress.epoch, self.progress.is_data_exhausted = (
                    self.progress.epoch + 1,
                    False,
                )
                self.pending.on_epoch_ended(self.progress)

    def _save(self):
        yield from self._do(PendingAction.SAVE)
        yield from self._do(PendingAction.REPORT)

    def _do(self, action):
        if self.pending.is_pending(action):
            yield
            self.pending.mark_done(action)
            if action is not PendingAction.EARLY_STOPPING:  # Repeating that check is harmless.
                self.log.append((action, self.progress.step))


periods = st.none() | st.builds(
    Every, epochs=st.integers(1, 3), steps=st.none() | st.integers(1, 5)
)


class LosingWorkers(RuleBasedStateMachine):
    """Restarts a simulated loop at any moment, and compares its log with an unbroken one."""

    @initialize(
        intervals=st.builds(
            Intervals,
            epochs=st.integers(1, 3),
            max_steps=st.none() | st.integers(1, 9),
            validate=periods,
            save=periods,
            schedule=st.sampled_from([None, "step", "epoch"]),
        ),
        epoch_steps=st.integers(1, 4),
    )
    def begin(self, intervals, epoch_steps):
        self.unbroken, self.run = (Simulation(intervals, epoch_steps) for _ in range(2))
        list(self.unbroken.actions())
        self.actions, self.is_finished = self.run.actions(), False

    @precondition(lambda self: not self.is_finished)
    @rule(count=st.integers(1, 6))
    def advance(self, count):
        for _ in range(count):
            self.is_finished = next(self.actions, "over") == "over"

    @rule(handed_over=st.booleans())
    def lose_a_worker(self, handed_over):
        if handed_over:
            state = copy.deepcopy(self.run.pending.state_dict())
            self.run.pending = PendingActions(self.run.pending.intervals)
            self.run.pending.load_state_dict(state)
        self.actions, self.is_finished = self.run.actions(), False

    @invariant()
    def actions_run_once_and_in_the_unbroken_order(self):
        done = self.run.log
        assert done == self.unbroken.log[: None if self.is_finished else len(done)]
        hooks = Counter(step for action, step in done if action is PendingAction.STEP_HOOK)
        assert not self.is_finished or hooks == Counter(range(1, self.run.progress.step + 1))


TestLosingWorkers = LosingWorkers.TestCase
TestLosingWorkers.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, database=None, deadline=None
)
