"""Tests when a worker calls the coordinator actor, and when it needs no answer."""

import threading
from dataclasses import replace

import helpers
import pytest
import ray

import raytrainer as rt
from raytrainer.control.coordinator import DriverCommand, StopRequest, SyncDecision, SyncRequest
from raytrainer.runtime.ray import worker_client
from raytrainer.runtime.ray.service_actors import StepCoordinator
from raytrainer.runtime.ray.worker_client import RayControlClient, ServiceHandles
from raytrainer.tracking.timers import ActivityTimer

COMMAND = DriverCommand("call", 1, frozenset({"worker"}))
STOP = StopRequest("interrupted", "asked to")
NOTHING = [SyncRequest()]


class CountingClient(RayControlClient):
    """Counts its RPCs other than heartbeats."""

    calls = 0

    def _call_actor(self, method, *arguments):
        self.calls += 1
        return super()._call_actor(method, *arguments)


@pytest.fixture
def coordinator(cluster):
    actor = ray.remote(StepCoordinator).options(num_cpus=0).remote()
    ray.get(actor.set_command.remote(COMMAND, 0))
    yield actor
    ray.kill(actor)


@pytest.fixture
def connect(coordinator):
    """Returns a worker's client, whose heartbeats run until the test ends."""
    stops = []

    def build(heartbeat_seconds=600.0):
        services = ServiceHandles("call", coordinator, None, "", heartbeat_seconds, 2400)
        client = CountingClient("worker", services, ActivityTimer(), threading.Event())
        client.aborted = threading.Event()
        stops.append(client.start_heartbeats(1, client.aborted.set))
        return client

    yield build
    for stop in stops:
        stop.set()


def command(coordinator, **changes):
    ray.get(coordinator.set_command.remote(replace(COMMAND, **changes), 0))


def test_only_a_pending_decision_needs_a_call(coordinator, connect):
    client = connect()
    assert [client.request_decision(NOTHING) for _ in range(5)] == [SyncDecision()] * 5
    assert client.calls == 1
    assert client.request_decision([SyncRequest(), SyncRequest(save=True)]).save
    command(coordinator, stop=STOP)
    helpers.wait_until(lambda: client.wants_sync)
    assert client.request_decision(NOTHING).stop == STOP


def test_stop_from_before_the_generation_is_not_missed(coordinator, connect):
    command(coordinator, stop=STOP)
    client = connect()
    assert [client.request_decision(NOTHING).stop for _ in range(2)] == [STOP] * 2


def test_abort_ends_the_lease_to_write(coordinator, connect, monkeypatch):
    monkeypatch.setattr(worker_client, "_LEASE_SECONDS", 600)
    client = connect()
    for _ in range(5):
        client.raise_if_replaced()
    assert client.calls == 1
    command(coordinator, aborted=True, members=frozenset())
    assert client.aborted.wait(60)
    with pytest.raises(rt.CheckpointError, match="replaced"):
        client.raise_if_replaced()


def test_lease_to_write_expires_without_any_news(coordinator, connect):
    client = connect(heartbeat_seconds=0.1)
    client.raise_if_replaced()
    command(coordinator, members=frozenset())

    def is_refused():
        try:
            client.raise_if_replaced()
        except rt.CheckpointError:
            return True
        return False

    helpers.wait_until(is_refused)
    assert not client.aborted.is_set()
