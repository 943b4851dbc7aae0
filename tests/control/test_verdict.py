"""The coordinator's verdict, as a table; and as a machine that may be restarted at any moment."""

from dataclasses import replace

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from raytrainer.control.coordinator import Coordinator, Orders, Request, Stop, Verdict

SIGNAL, ENOUGH = Stop("interrupted", "SIGTERM"), Stop("interrupted", "enough")


@pytest.mark.parametrize(
    ("orders", "requests", "expected"),
    [
        ({}, [Request()], Verdict()),
        ({}, [Request(save=True), Request(validate=True)], Verdict(save=True, validate=True)),
        ({}, [Request(), Request(leaving=True)], Verdict(regroup=True)),
        ({"regroup": True}, [Request(save=True)], Verdict(save=True, regroup=True)),
        ({}, [Request(save=True, leaving=True), Request(stop=ENOUGH)], Verdict(stop=ENOUGH)),
        ({"stop": SIGNAL, "regroup": True}, [Request(stop=ENOUGH)], Verdict(stop=SIGNAL)),
        ({"released": 3}, [Request(paused_at=6)], None),
        ({"released": 3, "regroup": True}, [Request(paused_at=6)], None),
        ({"released": 6}, [Request(paused_at=6)], Verdict()),
        ({"released": 3, "stop": SIGNAL}, [Request(paused_at=6)], Verdict(stop=SIGNAL)),
        ({"generation": 2}, [Request(stop=ENOUGH)], None),
    ],
)
def test_the_verdict(orders, requests, expected):
    coordinator = Coordinator()
    coordinator.direct(Orders("call", **{"generation": 1, **orders}))
    assert coordinator.verdict(1, requests) == expected


class Restarting(RuleBasedStateMachine):
    """The driver repeats its orders, and the workers their requests."""

    def __init__(self):
        super().__init__()
        self.coordinator, self.orders = Coordinator(), Orders("call", 1)
        self.heard, self.asked = None, None

    @rule()
    def restart(self):
        self.coordinator, self.heard = Coordinator(), None

    @rule()
    def direct(self):
        self.coordinator.direct(self.orders)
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
        assert self.coordinator.verdict(generation - 1, [Request()]) is None or (
            self.heard.generation == generation - 1
        )
        verdict = self.coordinator.verdict(generation, [Request(stop=self.asked)])
        if self.heard is None or self.heard.generation != generation:
            assert verdict is None  # It never guesses.
        elif reasons := {self.heard.stop, self.asked} - {None}:
            assert verdict.stop in reasons
        else:
            assert verdict == Verdict()  # No stop outlives the steps that asked for it.


TestRestarting = Restarting.TestCase
TestRestarting.settings = settings(max_examples=150, derandomize=True, database=None, deadline=None)
