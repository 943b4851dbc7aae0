"""Checks that the coordinator lets only the workers of the current generation write."""

from raytrainer.control.coordinator import Coordinator, DriverCommand


def test_replaced_worker_may_not_write():
    coordinator = Coordinator()
    assert coordinator.may_write("old", 1) is None  # Just restarted: it must not guess.
    coordinator.set_command(DriverCommand("call", 1, frozenset({"old"})))
    assert coordinator.may_write("old", 1)
    assert coordinator.may_write("new", 2) is None  # It asks before the driver's command.
    coordinator.set_command(DriverCommand("call", 2, frozenset({"new"})))
    assert (coordinator.may_write("old", 1), coordinator.heartbeat_reply(1).abort) == (False, True)
