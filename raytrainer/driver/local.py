"""`workers=0`: the worker, the coordinator and the recorder as plain objects in this process."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from raytrainer import checks
from raytrainer.control.coordinator import Coordinator, Orders, Request, Verdict
from raytrainer.data.seeding import preserved
from raytrainer.driver.session import Session
from raytrainer.engine import lockstep
from raytrainer.engine.failure import Failure
from raytrainer.engine.group import Group
from raytrainer.engine.job import Finished, Job, Regroup, Seat
from raytrainer.engine.model import keeping_modes
from raytrainer.engine.torch_settings import TorchSettings
from raytrainer.engine.worker import Worker
from raytrainer.errors import CheckpointError, TrainingError
from raytrainer.metrics import events as ev
from raytrainer.metrics.recorder import Delivery, Recorder
from raytrainer.metrics.system import Pulse
from raytrainer.storage.files import Files

_TICK_SECONDS = 0.2


def choose_device(wanted: str | torch.device, index: int | None = None) -> torch.device:
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(wanted)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        checks.refuse("device", str(wanted), "this machine has no GPU that torch can use")
    if device.index is None:
        count = torch.cuda.device_count()
        return torch.device("cuda", torch.cuda.current_device() if index is None else index % count)
    return device


class LocalLink:
    leaving = False

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self.call = session.recording.call
        self.closed = False
        self._session, self._recorder = session, recorder
        self._coordinator = Coordinator()

    @property
    def meet(self) -> bool:
        return self._session.stop_request() is not None

    def alarm(self) -> None:
        """There is nobody else to tell."""

    def verdict(self, requests: Sequence[Request]) -> Verdict:
        session = self._session
        while True:
            orders = Orders(self.call, stop=session.stop_request(), released=session.released)
            self._coordinator.direct(orders)
            if (verdict := self._coordinator.verdict(0, requests)) is not None:
                return verdict
            time.sleep(0.01)

    def guard(self) -> None:
        self._session.check_claim()
        if self.closed:
            raise CheckpointError("The run was killed")

    def send(self, delivery: Delivery) -> str | None:
        return self._recorder.take(delivery)

    def report(self, paused: ev.Paused) -> None:
        """There is no launcher."""

    def reach(self, files: Files) -> Files:
        return files


class Local:
    def __init__(self, device: str | torch.device, threads: int | None) -> None:
        self._device, self._threads = choose_device(device), threads
        self._recorder: Recorder | None = None
        self._pulse = Pulse()
        self._group = Group()

    def run(self, job: Job, session: Session) -> Finished:
        self._recorder = recorder = Recorder(session.recording)
        if session.folder is not None and session.folder.touched:
            recorder.activate()
        link = self._link(session, recorder)
        worker = Worker(lambda: job, self._device, link, self._pulse)
        with self._borrowed_process(job), self._ticking(session, recorder):
            try:
                outcome = worker.prepare(self._group.rank) or self._train(worker, session)
                worker.settle()
            finally:
                link.closed = True
                worker.close()
        if isinstance(outcome, Failure):
            raise outcome.error(worker.error)
        if isinstance(outcome, Regroup):
            raise TrainingError(f"Another worker is gone: {outcome.cause}", None, outcome.steps + 1)
        return outcome

    def close(self, last: Sequence[ev.Event], hurry: bool) -> Sequence[ev.Event]:
        return self._recorder.close(last, hurry) if self._recorder else ()

    def _link(self, session: Session, recorder: Recorder) -> LocalLink:
        return LocalLink(session, recorder)

    def _train(self, worker: Worker, session: Session) -> Finished | Regroup | Failure:
        if not worker.site.lockstep:
            return worker.run(Seat(gated=session.released is not None), self._group)
        # A step written for several workers runs unchanged on one.
        lockstep.start(torch.distributed.HashStore(), 0, 1, self._device.type == "cuda")
        try:
            return worker.run(Seat(gated=session.released is not None), self._group)
        finally:
            lockstep.end()

    def _tick(self, session: Session, recorder: Recorder) -> None:
        recorder.add(session.take_posted())
        session.show(recorder.drain())

    @contextlib.contextmanager
    def _ticking(self, session: Session, recorder: Recorder) -> Iterator[None]:
        done = threading.Event()
        errors: list[Exception] = []

        def tick() -> None:
            while not done.wait(_TICK_SECONDS if session.released is None else 0.02):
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
    def _borrowed_process(self, job: Job) -> Iterator[None]:
        """Give the caller's process and model back as they were, but for the trained weights."""
        with contextlib.ExitStack() as undo:
            settings = TorchSettings.current()
            undo.callback(settings.apply)
            if job.plan.deterministic:
                settings = settings.reproducible(self._device.type)
            replace(settings, threads=self._threads or settings.threads).apply()
            if self._device.type == "cuda":
                undo.enter_context(torch.cuda.device(self._device))
            undo.enter_context(preserved(self._device))
            undo.enter_context(torch.enable_grad())
            if isinstance(model := job.learner.model, nn.Module):
                undo.enter_context(keeping_modes(model))
                if (first := next(model.parameters(), None)) is not None:
                    undo.callback(model.to, first.device)
            yield
