"""The coordinator actor and the metrics actor: thin shells, which never import torch."""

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
    """A call that has no news yet is held open, so news travels at once and without polling."""

    def __init__(self) -> None:
        self._coordinator = Coordinator()
        self._news = asyncio.Event()

    async def direct(self, orders: DriverCommand, at_least: float) -> list[WorkerHealth]:
        changed = orders != self._coordinator.command
        self._coordinator.set_command(orders)
        if changed:
            self._spread_news()
        return self._coordinator.slow_workers(at_least)

    async def beat(self, beat: Heartbeat, known: HeartbeatReply, seconds: float) -> HeartbeatReply:
        self._coordinator.record_heartbeat(beat)
        if beat.urgent_sync:
            self._spread_news()
        if self._coordinator.heartbeat_reply(beat.generation) == known:
            await self._wait_for_news(seconds)
        return self._coordinator.heartbeat_reply(beat.generation)

    async def verdict(
        self, generation: int, requests: Sequence[SyncRequest]
    ) -> SyncDecision | None:
        if (verdict := self._coordinator.decide(generation, requests)) is None:
            await self._wait_for_news(0.5)
        return verdict

    async def may_write(self, worker: str, generation: int) -> bool | None:
        return self._coordinator.may_write(worker, generation)

    def _spread_news(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _wait_for_news(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)


class MetricsActor:
    """After a restart it answers `None` until the driver has opened the recording again."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._pristine = ProcessSnapshot()
        gc.set_threshold(50_000)  # Else a tenth of MLflow's import goes to collections.

    def open(self, call: str, payload: PickledJob, active: bool, started: bool) -> None:
        """It may come twice: after a restart, Ray repeats calls in any order."""
        if self._recorder is None or self._recorder.call != call:
            self._recorder = self._begin(payload, started, mend=started and active)
        if active:
            self._recorder.activate()

    def _begin(self, payload: PickledJob, started: bool, mend: bool) -> Recorder:
        self.abandon()
        self._pristine.restore(modules=payload.origin.anew)
        try:
            recording = payload.open()[0]
        except Exception as error:
            if self._pristine.spoilt(error):
                signal.raise_signal(signal.SIGKILL)  # Ray repeats this call in a new process.
            raise
        os.environ.update(recording.environment)
        notes = []
        if mend:  # Its last life may have ended in the middle of a write.
            with wrap_storage_errors(recording.files, "repair"):
                notes = repair(recording.files)
        recorder = Recorder(recording, started)
        recorder.add(
            [LogLine(rank=None, level="WARNING", text=n, time=time.time(), topic=n) for n in notes]
        )
        return recorder

    def abandon(self) -> None:
        if self._recorder is not None:
            self._recorder.abandon()

    def take(self, delivery: EventBatch) -> str | None:
        return self._recorder.receive(delivery) if self._recorder else None

    def exchange(self, events: Sequence[Event]) -> list[Event] | None:
        """The driver's events for those that it has not seen."""
        if self._recorder is None:
            return None
        self._recorder.add(events)
        return self._recorder.drain()

    def close(self, last: Sequence[Event], active: bool, hurry: bool) -> list[Event] | None:
        recorder, self._recorder = self._recorder, None
        if recorder and active:
            recorder.activate()
        return recorder.close(last, hurry) if recorder else None
