"""Defines the coordinator actor and the metrics actor, thin wrappers that never import torch."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import signal
import time
from collections.abc import Sequence

from raytrainer.control.coordinator import (
    Coordinator,
    DriverCommand,
    Heartbeat,
    HeartbeatReply,
    SyncDecision,
    SyncRequest,
    WorkerHealth,
)
from raytrainer.runtime.ray.job_pickling import PickledJob
from raytrainer.runtime.ray.process_reset import ProcessSnapshot
from raytrainer.runtime.run_repair import repair
from raytrainer.storage.files import wrap_storage_errors
from raytrainer.tracking.events import Event, LogLine
from raytrainer.tracking.recorder import EventBatch, Recorder


class StepCoordinator:
    """Serves a `Coordinator` as a Ray actor.

    A call with nothing new to return is held open, so changes arrive at once and without polling.
    """

    def __init__(self) -> None:
        self._coordinator = Coordinator()
        self._changed = asyncio.Event()

    async def set_command(self, command: DriverCommand, at_least: float) -> list[WorkerHealth]:
        """Store the driver's command, and return the health of the workers that are slow."""
        changed = command != self._coordinator.command
        self._coordinator.set_command(command)
        if changed:
            self._notify_change()
        return self._coordinator.slow_workers(at_least)

    async def record_heartbeat(
        self, heartbeat: Heartbeat, known: HeartbeatReply, seconds: float
    ) -> HeartbeatReply:
        """Record a heartbeat, and reply. Wait up to `seconds` if the reply equals `known`."""
        self._coordinator.record_heartbeat(heartbeat)
        if heartbeat.urgent_sync:
            self._notify_change()
        if self._coordinator.heartbeat_reply(heartbeat.generation) == known:
            await self._wait_for_change(seconds)
        return self._coordinator.heartbeat_reply(heartbeat.generation)

    async def decide(self, generation: int, requests: Sequence[SyncRequest]) -> SyncDecision | None:
        """Return a control sync's decision, or None after a short wait if there is none yet."""
        if (decision := self._coordinator.decide(generation, requests)) is None:
            await self._wait_for_change(0.5)
        return decision

    async def may_write(self, worker: str, generation: int) -> bool | None:
        """Return whether a worker may write to the run, or None if that is not known yet."""
        return self._coordinator.may_write(worker, generation)

    def _notify_change(self) -> None:
        """Wake all calls that are waiting for a change."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_change(self, seconds: float) -> None:
        """Wait up to `seconds` for a new command or an urgent heartbeat."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)


class MetricsActor:
    """Serves a `Recorder` as a Ray actor.

    After a restart, its methods return None until the driver has opened the recording again.
    """

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._snapshot = ProcessSnapshot()
        gc.set_threshold(50_000)  # Else a tenth of MLflow's import goes to collections.

    def open(self, call: str, payload: PickledJob, active: bool, started: bool) -> None:
        """Start recording a call, unless that has been done.

        After a restart, Ray repeats calls in any order, so this may arrive twice.
        """
        if self._recorder is None or self._recorder.call != call:
            self._recorder = self._make_recorder(payload, started, needs_repair=started and active)
        if active:
            self._recorder.activate()

    def _make_recorder(self, payload: PickledJob, started: bool, needs_repair: bool) -> Recorder:
        """Reset the process, repair the run's files if needed, and return a new recorder."""
        self.abandon()
        self._snapshot.restore(modules=payload.origin.anew)
        try:
            recording = payload.load()[0]
        except Exception as error:
            if self._snapshot.is_reimport_error(error):
                signal.raise_signal(signal.SIGKILL)  # Ray repeats this call in a new process.
            raise
        os.environ.update(recording.environment)
        notes = []
        if needs_repair:  # The actor may have died in the middle of a write.
            with wrap_storage_errors(recording.files, "repair"):
                notes = repair(recording.files)
        recorder = Recorder(recording, started)
        recorder.add(
            [LogLine(rank=None, level="WARNING", text=n, time=time.time(), topic=n) for n in notes]
        )
        return recorder

    def abandon(self) -> None:
        """Make the recorder stop writing to the run."""
        if self._recorder is not None:
            self._recorder.abandon()

    def receive(self, batch: EventBatch) -> str | None:
        """Pass a worker's events to the recorder, and return its acknowledgement."""
        return self._recorder.receive(batch) if self._recorder else None

    def exchange(self, events: Sequence[Event]) -> list[Event] | None:
        """Record the driver's events, and return the events that the driver has not seen."""
        if self._recorder is None:
            return None
        self._recorder.add(events)
        return self._recorder.drain()

    def close(self, last: Sequence[Event], active: bool, hurry: bool) -> list[Event] | None:
        """Record the `last` events, close the recorder, and return the events not yet shown."""
        recorder, self._recorder = self._recorder, None
        if recorder and active:
            recorder.activate()
        return recorder.close(last, hurry) if recorder else None
