"""A worker actor's line to the coordinator and the metrics actor."""

from __future__ import annotations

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
from raytrainer.runtime.ray.remote_fs import reach
from raytrainer.storage.files import Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tracking.recorder import EventBatch
from raytrainer.tracking.timers import ActivityTimer


@dataclass(frozen=True)
class ServiceHandles:
    call: str
    coordinator: Any
    metrics: Any
    driver_node: str
    beat_seconds: float
    stall_seconds: float


class RayControlClient:
    def __init__(
        self,
        worker: str,
        contacts: ServiceHandles,
        activity: ActivityTimer,
        leaving: threading.Event,
    ):
        self.call, self.machine = contacts.call, ray.get_runtime_context().get_node_id()
        self._worker, self._contacts, self._activity, self._leaving = (
            worker,
            contacts,
            activity,
            leaving,
        )
        self._generation = 0
        self._bulletin = HeartbeatReply()

    @property
    def meet(self) -> bool:
        if self._bulletin.abort:
            raise GroupBrokenError("The group was aborted")
        return self._bulletin.wants_sync

    @property
    def leaving(self) -> bool:
        return self._leaving.is_set()

    @property
    def trace(self) -> TraceRequest | None:
        return self._bulletin.trace

    def listen(self, generation: int, abort: Callable[[], None]) -> threading.Event:
        """Give signs of life and hear the coordinator, until the returned event is set."""
        self._generation, self._bulletin = generation, HeartbeatReply()
        done = threading.Event()

        def keep_beating() -> None:
            heard, seconds = HeartbeatReply(), self._contacts.beat_seconds
            while not done.is_set():
                try:
                    heard = ray.get(
                        self._contacts.coordinator.beat.remote(self._beat(), heard, seconds)
                    )
                except RayError:
                    time.sleep(0.1)
                if self._generation == generation and not done.is_set():
                    self._bulletin = heard
                    if heard.abort:
                        abort()

        threading.Thread(target=keep_beating, name="raytrainer-beat", daemon=True).start()
        return done

    def alarm(self) -> None:
        beat = Heartbeat(self._worker, self._generation, urgent_sync=True)
        self._contacts.coordinator.beat.remote(beat, HeartbeatReply(), 0)

    def verdict(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        while not self._bulletin.abort:
            verdict = self._ask(self._contacts.coordinator.verdict, self._generation, requests)
            if isinstance(verdict, SyncDecision):
                return verdict
        raise GroupBrokenError("The group was aborted")

    def guard(self) -> None:
        may_write = self._contacts.coordinator.may_write
        while (allowed := self._ask(may_write, self._worker, self._generation)) is None:
            time.sleep(0.1)
        if not allowed:
            raise CheckpointError("This worker has been replaced, and may write nothing")

    def send(self, delivery: EventBatch) -> str | None:
        token: str | None = self._ask(self._contacts.metrics.take, delivery.redacted())
        return token

    def report(self, paused: TrialPaused) -> None:
        """Tune hears of it through the driver."""

    def reach(self, files: Files) -> Files:
        return reach(files, self._contacts.driver_node)

    def _ask(self, method: Any, *arguments: Any) -> Any:
        try:
            return ray.get(method.remote(*arguments))
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), CheckpointError):
                raise cause from None
            time.sleep(0.1)  # The driver sees to the actor, or ends the run.
            return None

    def _beat(self) -> Heartbeat:
        phase, seconds = self._activity.phase, time.monotonic() - self._activity.since
        stacks = ""
        if seconds >= self._contacts.stall_seconds / 2:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            stacks = "".join(traceback.format_stack(frame, limit=12))
        return Heartbeat(self._worker, self._generation, phase, seconds, stacks)
