"""Connects a Ray worker to the actors that coordinate the workers and record the metrics."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raytrainer.control.coordinator import (
    Heartbeat,
    HeartbeatReply,
    SyncDecision,
    SyncRequest,
    TraceRequest,
)
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError
from raytrainer.runtime.ray.remote_fs import reachable_files
from raytrainer.storage.files import Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tracking.recorder import EventBatch
from raytrainer.tracking.timers import ActivityTimer

_LEASE_SECONDS = 1.0


@dataclass(frozen=True)
class ServiceHandles:
    """Holds the handles and intervals with which a worker contacts the driver's two actors.

    These are the coordinator actor and the metrics actor.
    """

    call: str
    coordinator: Any
    metrics: Any
    driver_node: str
    heartbeat_seconds: float
    stall_seconds: float


class RayControlClient:
    """Connects a Ray worker to the coordinator actor and the metrics actor, with RPCs.

    Through this `ControlClient` the worker sends heartbeats, learns when to stop or save, and
    delivers its metrics and log lines.
    """

    def __init__(
        self,
        worker: str,
        services: ServiceHandles,
        timer: ActivityTimer,
        leaving: threading.Event,
    ):
        self.call, self.machine = services.call, ray.get_runtime_context().get_node_id()
        self._worker, self._services = worker, services
        self._timer, self._leaving = timer, leaving
        self._generation = 0
        self._reply = HeartbeatReply()
        self._may_continue = False  # The coordinator has let this generation go on.
        self._lease_end = -math.inf  # Until then this worker may write without asking again.
        self._heartbeats_done = threading.Event()

    @property
    def wants_sync(self) -> bool:
        if self._reply.abort:
            raise GroupBrokenError("The group was aborted")
        return self._reply.wants_sync

    @property
    def is_leaving(self) -> bool:
        return self._leaving.is_set()

    @property
    def trace_request(self) -> TraceRequest | None:
        return self._reply.trace

    def start_heartbeats(self, generation: int, abort: Callable[[], None]) -> threading.Event:
        """Send heartbeats to the coordinator actor on a thread, until the returned event is set.

        `generation` numbers the worker's current process group. The thread calls `abort` if the
        coordinator replies that this group is aborted.
        """
        self._generation, self._reply = generation, HeartbeatReply()
        self._may_continue, self._lease_end = False, -math.inf
        done = self._heartbeats_done = threading.Event()

        def send_heartbeats() -> None:
            reply, seconds = HeartbeatReply(), self._services.heartbeat_seconds
            while not done.is_set():
                try:
                    reply = ray.get(
                        self._services.coordinator.record_heartbeat.remote(
                            self._make_heartbeat(), reply, seconds
                        )
                    )
                except RayError:
                    time.sleep(0.1)
                if self._generation == generation and not done.is_set():
                    self._reply = reply
                    if reply.abort:
                        abort()

        threading.Thread(target=send_heartbeats, name="raytrainer-beat", daemon=True).start()
        return done

    def request_sync(self) -> None:
        heartbeat = Heartbeat(self._worker, self._generation, urgent_sync=True)
        self._services.coordinator.record_heartbeat.remote(heartbeat, HeartbeatReply(), 0)

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        """Return the coordinator's decision, with an RPC only if there is something to decide.

        That is so if a rank has a request, or a heartbeat's reply has announced a decision. A
        generation's first call always asks, since it may come before the first reply.
        """
        if self._may_continue and not self.wants_sync and all(r == SyncRequest() for r in requests):
            return SyncDecision()
        while not self._reply.abort:
            decision = self._call_actor(
                self._services.coordinator.decide, self._generation, requests
            )
            if isinstance(decision, SyncDecision):
                self._may_continue = decision.stop is None
                return decision
        raise GroupBrokenError("The group was aborted")

    def raise_if_replaced(self) -> None:
        """Raise unless the coordinator lets this worker write.

        Its answer is a lease, which is shorter than the silence after which a worker is replaced.
        A worker that is replaced for another reason hears of the abort at once, which ends it.
        """
        would_hear = not (self._heartbeats_done.is_set() or self._reply.abort)
        if (asked_at := time.monotonic()) < self._lease_end and would_hear:
            return
        may_write = self._services.coordinator.may_write
        while (allowed := self._call_actor(may_write, self._worker, self._generation)) is None:
            time.sleep(0.1)
        if not allowed:
            raise CheckpointError("This worker has been replaced, and may write nothing")
        self._lease_end = asked_at + min(self._services.heartbeat_seconds / 2, _LEASE_SECONDS)

    def send(self, batch: EventBatch) -> str | None:
        token: str | None = self._call_actor(self._services.metrics.receive, batch.redacted())
        return token

    def report(self, paused: TrialPaused) -> None:
        """Ignore the metrics and checkpoint of a finished epoch or validation.

        The training loop calls this hook so that they can be reported to Ray Train. Workers that
        raytrainer starts need not report, since their driver reports to Tune itself.
        """

    def resolve_files(self, files: Files) -> Files:
        return reachable_files(files, self._services.driver_node)

    def _call_actor(self, method: Any, *arguments: Any) -> Any:
        """Call an actor's method, and return its result, or None if the actor is unavailable."""
        try:
            return ray.get(method.remote(*arguments))
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), CheckpointError):
                raise cause from None
            time.sleep(0.1)  # Ray restarts the actor, or the driver ends the run.
            return None

    def _make_heartbeat(self) -> Heartbeat:
        """Return a heartbeat that says what the worker is doing, such as loading, and for how long.

        After half of `stall_seconds` in one activity, it includes the main thread's stack trace.
        """
        activity, seconds = self._timer.activity, time.monotonic() - self._timer.since
        stacks = ""
        if seconds >= self._services.stall_seconds / 2:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            stacks = "".join(traceback.format_stack(frame, limit=12))
        return Heartbeat(self._worker, self._generation, activity, seconds, stacks)
