"""Tests the coordinator's decision against a table, and under restarts at any moment."""

from dataclasses import replace

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from raytrainer.control.coordinator import (
    Coordinator,
    DriverCommand,
    StopRequest,
    SyncDecision,
    SyncRequest,
)

SIGNAL, ENOUGH = StopRequest("interrupted", "SIGTERM"), StopRequest("interrupted", "enough")


@pytest.mark.parametrize(
    ("command", "requests", "expected"),
    [
        ({}, [SyncRequest()], SyncDecision()),
        (
            {},
            [SyncRequest(save=True), SyncRequest(validate=True)],
            SyncDecision(save=True, validate=True),
        ),
        ({}, [SyncRequest(), SyncRequest(leaving=True)], SyncDecision(regroup=True)),
        ({"regroup": True}, [SyncRequest(save=True)], SyncDecision(save=True, regroup=True)),
        (
            {},
            [SyncRequest(save=True, leaving=True), SyncRequest(stop=ENOUGH)],
            SyncDecision(stop=ENOUGH),
        ),
        ({"stop": SIGNAL, "regroup": True}, [SyncRequest(stop=ENOUGH)], SyncDecision(stop=SIGNAL)),
        ({"decided_step": 3}, [SyncRequest(paused_at=6)], None),
        ({"decided_step": 3, "regroup": True}, [SyncRequest(paused_at=6)], None),
        ({"decided_step": 6}, [SyncRequest(paused_at=6)], SyncDecision()),
        (
            {"decided_step": 3, "stop": SIGNAL},
            [SyncRequest(paused_at=6)],
            SyncDecision(stop=SIGNAL),
        ),
        ({"generation": 2}, [SyncRequest(stop=ENOUGH)], None),
    ],
)
def test_decision_combines_the_command_and_the_requests(command, requests, expected):
    coordinator = Coordinator()
    coordinator.set_command(DriverCommand("call", **{"generation": 1, **command}))
    assert coordinator.decide(1, requests) == expected


class CoordinatorRestarts(RuleBasedStateMachine):
    """Restarts the coordinator while the driver and the workers repeat their messages."""

    def __init__(self):
        super().__init__()
        self.coordinator, self.command = Coordinator(), DriverCommand("call", 1)
        self.received, self.requested_stop = None, None

    @rule()
    def restart(self):
        self.coordinator, self.received = Coordinator(), None

    @rule()
    def send_command(self):
        self.coordinator.set_command(self.command)
        self.received = self.command

    @rule()
    def signal(self):
        self.command = replace(self.command, stop=SIGNAL)

    @rule(rolled_back=st.booleans())
    def regroup(self, rolled_back):
        self.command = replace(self.command, generation=self.command.generation + 1)
        self.requested_stop = None if rolled_back else self.requested_stop

    @rule(stop=st.booleans())
    def control_sync(self, stop):
        self.requested_stop = ENOUGH if stop else self.requested_stop
        generation = self.command.generation
        assert self.coordinator.decide(generation - 1, [SyncRequest()]) is None or (
            self.received.generation == generation - 1
        )
        decision = self.coordinator.decide(generation, [SyncRequest(stop=self.requested_stop)])
        if self.received is None or self.received.generation != generation:
            assert decision is None  # Without a current command there is no decision.
        elif reasons := {self.received.stop, self.requested_stop} - {None}:
            assert decision.stop in reasons
        else:
            assert decision == SyncDecision()  # No stop outlives the steps that asked for it.


TestCoordinatorRestarts = CoordinatorRestarts.TestCase
TestCoordinatorRestarts.settings = settings(
    max_examples=150, derandomize=True, database=None, deadline=None
)
