"""Defines the Ray actors that coordinate the workers and record the run's metrics.

They are thin wrappers around `Coordinator` and `Recorder`, and never import torch.
"""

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
    """Serves the `Coordinator`, which decides when workers stop, save or regroup, as an actor.

    An RPC with nothing new to return is held open, so changes arrive at once and without polling.
    """

    def __init__(self) -> None:
        self._coordinator = Coordinator()
        self._changed = asyncio.Event()

    async def set_command(self, command: DriverCommand, at_least: float) -> list[WorkerHealth]:
        """Store what the driver wants the workers to do, and return the health of slow workers.

        A worker is slow if it has sent no heartbeat, or stayed in one activity, for `at_least`
        seconds.
        """
        changed = command != self._coordinator.command
        self._coordinator.set_command(command)
        if changed:
            self._notify_change()
        return self._coordinator.slow_workers(at_least)

    async def record_heartbeat(
        self, heartbeat: Heartbeat, known: HeartbeatReply, seconds: float
    ) -> HeartbeatReply:
        """Record a worker's heartbeat, and reply whether it should pause, abort or profile.

        This is a long poll: if the reply would equal `known`, the worker's last reply, it waits up
        to `seconds` for a change.
        """
        self._coordinator.record_heartbeat(heartbeat)
        if heartbeat.urgent_sync:
            self._notify_change()
        if self._coordinator.heartbeat_reply(heartbeat.generation) == known:
            await self._wait_for_change(seconds)
        return self._coordinator.heartbeat_reply(heartbeat.generation)

    async def decide(self, generation: int, requests: Sequence[SyncRequest]) -> SyncDecision | None:
        """Merge the workers' requests to stop, save or validate into one shared decision.

        Returns None, after a short wait, if there is no decision yet.
        """
        if (decision := self._coordinator.decide(generation, requests)) is None:
            await self._wait_for_change(0.5)
        return decision

    async def may_write(self, worker: str, generation: int) -> bool | None:
        """Return whether a worker still belongs to the run, and so may write to its folder.

        `generation` numbers the worker's process group. The answer is None until the driver has
        announced that group or a later one.
        """
        return self._coordinator.may_write(worker, generation)

    def _notify_change(self) -> None:
        """Wake the long-polling RPCs, after a new driver command or a worker's request to pause."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_change(self, seconds: float) -> None:
        """Wait up to `seconds` for a new driver command, or a worker's request that all pause.

        Workers pause between optimizer steps to agree on whether to stop, save or validate.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)


class MetricsActor:
    """Serves the `Recorder`, which writes the run's metrics and feeds the loggers, as an actor.

    After Ray restarts this actor, its methods return None until the driver calls `open` again.
    """

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._snapshot = ProcessSnapshot()
        gc.set_threshold(50_000)  # Collections would take a tenth of MLflow's import time.

    def open(self, call: str, payload: PickledJob, active: bool, started: bool) -> None:
        """Start recording the metrics and logs of one `fit`, `evaluate` or `predict`.

        `call` is the id of that invocation, and `payload` is the pickled config of the `Recorder`
        that does the writing. Nothing is written to the run's folder until `active` is true or
        training starts. Repeating this RPC keeps the existing `Recorder`, since Ray repeats RPCs in
        any order after restarting this actor.
        """
        if self._recorder is None or self._recorder.call != call:
            self._recorder = self._make_recorder(payload, started, needs_repair=started and active)
        if active:
            self._recorder.activate()

    def _make_recorder(self, payload: PickledJob, started: bool, needs_repair: bool) -> Recorder:
        """Return a new `Recorder`, the writer of a run's metrics, from its config in `payload`.

        This first undoes an earlier job's changes to the environment and imports. With
        `needs_repair`, it also sets aside the files that a crash of this actor has damaged.
        `started` says that the run's training has already begun.
        """
        self.abandon()
        self._snapshot.restore(modules=payload.import_paths.reimports)
        try:
            recording = payload.load()[0]
        except Exception as error:
            if self._snapshot.is_reimport_error(error):
                signal.raise_signal(signal.SIGKILL)  # Ray repeats this RPC in a new process.
            raise
        os.environ.update(recording.environment)
        notes = []
        if needs_repair:  # The actor may have died in the middle of a write.
            with wrap_storage_errors(recording.files, "repair"):
                notes = repair(recording.files)
        recorder = Recorder(recording, started)
        recorder.add(
            [
                LogLine(rank=None, level="WARNING", text=note, time=time.time(), topic=note)
                for note in notes
            ]
        )
        return recorder

    def abandon(self) -> None:
        """Stop writing the run's metrics and logs at once, without flushing them."""
        if self._recorder is not None:
            self._recorder.abandon()

    def receive(self, batch: EventBatch) -> str | None:
        """Record a batch of a worker's metric and log events, and return an acknowledgement token.

        None asks the worker to send the batch again later.
        """
        return self._recorder.receive(batch) if self._recorder else None

    def exchange(self, events: Sequence[Event]) -> list[Event] | None:
        """Record the driver's log `events`, and return the new events for the driver to display.

        Returns None if this actor has restarted and needs `open` to be called again.
        """
        if self._recorder is None:
            return None
        self._recorder.add(events)
        return self._recorder.drain()

    def close(self, last: Sequence[Event], active: bool, short_wait: bool) -> list[Event] | None:
        """Close the run's logs, and return the metric and log events not yet displayed.

        `last` holds the driver's final events, which are logged first. `active` permits writing to
        the run's folder even if training has not started. With `short_wait`, the loggers get only a
        moment to finish. Returns None if no recording is open, as after a restart of this actor.
        """
        recorder, self._recorder = self._recorder, None
        if recorder and active:
            recorder.activate()
        return recorder.close(last, short_wait) if recorder else None
