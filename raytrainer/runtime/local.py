"""Implements `workers=0`, which trains and records metrics in the caller's process, without Ray."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from raytrainer.control.coordinator import (
    Coordinator,
    DriverCommand,
    SyncDecision,
    SyncRequest,
    TraceRequest,
)
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError, TrainingError
from raytrainer.model.build import preserving_device, preserving_modes
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.job import Generation, Job, JobFinished, RegroupResult
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.worker import Worker
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.recorder import EventBatch, Recorder
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.error_sync import WorkerFailure
from raytrainer.utils.device import accelerator_for, choose_device
from raytrainer.utils.process_lock import TORCH_LOCK


class LocalControlClient:
    """Connects a worker to a driver in the same process, with plain method calls.

    Through this `ControlClient` the worker learns when to stop or save, and delivers its metrics
    and log lines.
    """

    is_leaving = False
    machine = ""

    def __init__(self, session: DriverSession, recorder: Recorder) -> None:
        self.call = session.recording.call
        self.closed = False
        self._session, self._recorder = session, recorder
        self._coordinator = Coordinator()

    @property
    def wants_sync(self) -> bool:
        TORCH_LOCK.pause()  # Every step asks this, so another thread need not wait for a whole run.
        return self._session.stop_request() is not None

    @property
    def trace_request(self) -> TraceRequest | None:
        return self._session.trace

    def request_sync(self) -> None:
        """Ask the other workers to pause for a joint stop or save decision.

        This implementation does nothing, since there is no other worker.
        """

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        session = self._session
        while True:
            command = DriverCommand(
                self.call, stop=session.stop_request(), decided_step=session.decided_step
            )
            self._coordinator.set_command(command)
            if (decision := self._coordinator.decide(0, requests)) is not None:
                return decision
            time.sleep(0.01)

    def raise_if_replaced(self) -> None:
        self._session.check_lock()
        if self.closed:
            raise CheckpointError("The run was killed")

    def send(self, batch: EventBatch) -> str | None:
        return self._recorder.receive(batch)

    def report(self, paused: ev.TrialPaused) -> None:
        """Ignore the metrics and checkpoint of a finished epoch or validation.

        The training loop calls this hook so that they can be reported to Ray Train, which is not in
        use when training runs in the caller's process.
        """

    def resolve_files(self, files: Files) -> Files:
        return files


class LocalBackend:
    """Runs a job on one worker in the caller's process, without copying the model or the data."""

    def __init__(self, device: str | torch.device, threads: int | None, deterministic: bool):
        self._device = choose_device(device)
        self._setup = ProcessSetup.from_driver(threads, deterministic, self._device)
        self._recorder: Recorder | None = None
        self._timer = ActivityTimer()
        self._group = ProcessGroup()

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        """Run the job to its end, holding the lock on torch's process-wide state."""
        with TORCH_LOCK.acquire(brief=job.kind != "fit"):
            return self._run(job, session)

    def _run(self, job: Job, session: DriverSession) -> JobFinished:
        """Run `job` on a new `Worker` in this process, and return its result or raise its error."""
        self._recorder = recorder = Recorder(session.recording)
        self._session = session
        if session.folder is not None and session.folder.is_written:
            recorder.activate()
        client = self._make_control_client(session, recorder)
        worker = Worker(lambda: job, self._setup, self._device, client, self._timer, borrowed=True)
        with _restoring_module(job.learner.model), self._polling_in_background(session, recorder):
            try:
                generation = Generation(pauses_after_rows=self._pauses_after_rows(session))
                outcome = worker.prepare(self._group.rank) or worker.run(generation, self._group)
                worker.flush()
            finally:
                client.closed = True
                worker.close()
        error = worker.error
        del worker
        accelerator_for(self._device).empty_cache()
        if isinstance(outcome, WorkerFailure):
            raise outcome.to_error(error)
        if isinstance(outcome, RegroupResult):
            raise TrainingError(f"Another worker is gone: {outcome.cause}", None, outcome.steps + 1)
        return outcome

    def close(self, last: Sequence[ev.Event], short_wait: bool) -> Sequence[ev.Event]:
        """Close the run's logs, and return the metric and log events not yet displayed.

        `last` holds the driver's final events, which are logged first. With `short_wait`, as after
        a second Ctrl-C, the loggers get only a moment to finish.
        """
        if self._recorder is None:
            return ()
        if self._session.has_lost_lock:
            self._recorder.abandon()
        return self._recorder.close(last, short_wait)

    def _make_control_client(
        self, session: DriverSession, recorder: Recorder
    ) -> LocalControlClient:
        """Return the client through which this process's worker reaches the driver."""
        return LocalControlClient(session, recorder)

    def _pauses_after_rows(self, session: DriverSession) -> bool:
        """Return whether training waits for Tune's decision after each epoch end or validation."""
        return session.decided_step is not None

    def _tick(self, session: DriverSession, recorder: Recorder) -> None:
        """Write the driver's queued log events to `recorder`, and display newly recorded events."""
        if session.has_lost_lock:
            recorder.abandon()
        recorder.add(session.take_posted())
        session.show(recorder.drain())

    @contextlib.contextmanager
    def _polling_in_background(self, session: DriverSession, recorder: Recorder) -> Iterator[None]:
        """Keep the run's log and the progress display current from a thread during the block.

        The thread calls `_tick` periodically. Its first error is raised after the block.
        """
        done = threading.Event()
        errors: list[Exception] = []

        def tick() -> None:
            while not done.wait(session.tick_seconds):
                try:
                    self._tick(session, recorder)
                except Exception as error:
                    errors[:] = errors or [error]

        thread = threading.Thread(target=tick, name="raytrainer-driver", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        self._tick(session, recorder)
        if errors:
            raise errors[0]


@contextlib.contextmanager
def _restoring_module(model: object) -> Iterator[None]:
    """Restore the train/eval modes and the device of the caller's module after the block."""
    with contextlib.ExitStack() as undo:
        if isinstance(model, nn.Module):
            undo.enter_context(preserving_modes(model))
            undo.enter_context(preserving_device(model))
        yield
