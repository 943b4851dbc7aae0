"""The coordinator's verdict, as a table; and as a machine that may be restarted at any moment."""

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
    ("orders", "requests", "expected"),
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
        ({"released": 3}, [SyncRequest(paused_at=6)], None),
        ({"released": 3, "regroup": True}, [SyncRequest(paused_at=6)], None),
        ({"released": 6}, [SyncRequest(paused_at=6)], SyncDecision()),
        ({"released": 3, "stop": SIGNAL}, [SyncRequest(paused_at=6)], SyncDecision(stop=SIGNAL)),
        ({"generation": 2}, [SyncRequest(stop=ENOUGH)], None),
    ],
)
def test_the_verdict(orders, requests, expected):
    coordinator = Coordinator()
    coordinator.set_command(DriverCommand("call", **{"generation": 1, **orders}))
    assert coordinator.decide(1, requests) == expected


class Restarting(RuleBasedStateMachine):
    """The driver repeats its orders, and the workers their requests."""

    def __init__(self):
        super().__init__()
        self.coordinator, self.orders = Coordinator(), DriverCommand("call", 1)
        self.heard, self.asked = None, None

    @rule()
    def restart(self):
        self.coordinator, self.heard = Coordinator(), None

    @rule()
    def direct(self):
        self.coordinator.set_command(self.orders)
        self.heard = self.orders

    @rule()
    def signal(self):
        self.orders = replace(self.orders, stop=SIGNAL)

    @rule(rolled_back=st.booleans())
    def regroup(self, rolled_back):
        self.orders = replace(self.orders, generation=self.orders.generation + 1)
        self.asked = None if rolled_back else self.asked

    @rule(stop=st.booleans())
    def meet(self, stop):
        self.asked = ENOUGH if stop else self.asked
        generation = self.orders.generation
        assert self.coordinator.decide(generation - 1, [SyncRequest()]) is None or (
            self.heard.generation == generation - 1
        )
        verdict = self.coordinator.decide(generation, [SyncRequest(stop=self.asked)])
        if self.heard is None or self.heard.generation != generation:
            assert verdict is None  # It never guesses.
        elif reasons := {self.heard.stop, self.asked} - {None}:
            assert verdict.stop in reasons
        else:
            assert verdict == SyncDecision()  # No stop outlives the steps that asked for it.


TestRestarting = Restarting.TestCase
TestRestarting.settings = settings(max_examples=150, derandomize=True, database=None, deadline=None)
