"""`workers=0`: the worker, the coordinator and the recorder as plain objects in this process."""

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
from raytrainer.model.build import keeping_device, keeping_modes
from raytrainer.runtime.job import Generation, Job, JobFinished, RegroupResult
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.session import DriverSession
from raytrainer.runtime.worker import Worker
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.recorder import EventBatch, Recorder
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.errors import WorkerFailure
from raytrainer.utils.device import accelerator_for, choose_device
from raytrainer.utils.process_lock import TORCH_LOCK


class LocalControlClient:
    leaving = False
    machine = ""

    def __init__(self, session: DriverSession, recorder: Recorder) -> None:
        self.call = session.recording.call
        self.closed = False
        self._session, self._recorder = session, recorder
        self._coordinator = Coordinator()

    @property
    def meet(self) -> bool:
        TORCH_LOCK.pause()  # Every step asks this, so another thread need not wait for a whole run.
        return self._session.stop_request() is not None

    @property
    def trace(self) -> TraceRequest | None:
        return self._session.trace

    def alarm(self) -> None:
        """There is nobody else to tell."""

    def verdict(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        session = self._session
        while True:
            orders = DriverCommand(
                self.call, stop=session.stop_request(), released=session.released
            )
            self._coordinator.set_command(orders)
            if (verdict := self._coordinator.decide(0, requests)) is not None:
                return verdict
            time.sleep(0.01)

    def guard(self) -> None:
        self._session.check_claim()
        if self.closed:
            raise CheckpointError("The run was killed")

    def send(self, delivery: EventBatch) -> str | None:
        return self._recorder.receive(delivery)

    def report(self, paused: ev.TrialPaused) -> None:
        """There is no launcher."""

    def reach(self, files: Files) -> Files:
        return files


class LocalBackend:
    def __init__(self, device: str | torch.device, threads: int | None, deterministic: bool):
        self._device = choose_device(device)
        self._setup = ProcessSetup.of_driver(threads, deterministic, self._device)
        self._recorder: Recorder | None = None
        self._activity = ActivityTimer()
        self._group = ProcessGroup()

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        with TORCH_LOCK.acquire(brief=job.kind != "fit"):
            return self._run(job, session)

    def _run(self, job: Job, session: DriverSession) -> JobFinished:
        self._recorder = recorder = Recorder(session.recording)
        self._session = session
        if session.folder is not None and session.folder.touched:
            recorder.activate()
        link = self._link(session, recorder)
        worker = Worker(lambda: job, self._setup, self._device, link, self._activity, borrowed=True)
        with _borrowing(job.learner.model), self._ticking(session, recorder):
            try:
                generation = Generation(gated=self._is_gated(session))
                outcome = worker.prepare(self._group.rank) or worker.run(generation, self._group)
                worker.settle()
            finally:
                link.closed = True
                worker.close()
        error = worker.error
        del worker
        accelerator_for(self._device).empty_cache()
        if isinstance(outcome, WorkerFailure):
            raise outcome.error(error)
        if isinstance(outcome, RegroupResult):
            raise TrainingError(f"Another worker is gone: {outcome.cause}", None, outcome.steps + 1)
        return outcome

    def close(self, last: Sequence[ev.Event], hurry: bool) -> Sequence[ev.Event]:
        if self._recorder is None:
            return ()
        if self._session.disowned:
            self._recorder.abandon()
        return self._recorder.close(last, hurry)

    def _link(self, session: DriverSession, recorder: Recorder) -> LocalControlClient:
        return LocalControlClient(session, recorder)

    def _is_gated(self, session: DriverSession) -> bool:
        return session.released is not None

    def _tick(self, session: DriverSession, recorder: Recorder) -> None:
        if session.disowned:
            recorder.abandon()
        recorder.add(session.take_posted())
        session.show(recorder.drain())

    @contextlib.contextmanager
    def _ticking(self, session: DriverSession, recorder: Recorder) -> Iterator[None]:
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
def _borrowing(model: object) -> Iterator[None]:
    """Give the caller's module back in the modes and on the device that it had."""
    with contextlib.ExitStack() as undo:
        if isinstance(model, nn.Module):
            undo.enter_context(keeping_modes(model))
            undo.enter_context(keeping_device(model))
        yield
