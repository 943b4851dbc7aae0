"""A worker that goes over a run's steps again, in the caller's process, and stores nothing."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.control.coordinator import SyncDecision, SyncRequest
from raytrainer.control.pending_actions import Intervals, StepPosition
from raytrainer.data.factory import make_loader
from raytrainer.data.loader import StepLoader
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.debug.replay.batch_norm import InterleavedBatchNorm
from raytrainer.debug.replay.forward_backward import RETRACING, ReplayUserStep, StepReachedError
from raytrainer.debug.replay.loader import AllRanksLoader
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.debug.replay.recorded_step import RecordedStep, ReplayStart
from raytrainer.distributed import default_group
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.metrics.accumulator import ComputedMetrics
from raytrainer.model.build import all_read
from raytrainer.runtime.builder import Components
from raytrainer.runtime.fit_session import FitSession
from raytrainer.runtime.job import Generation, Job
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.state_sync import CarriedState
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import EventBatch
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.context import entered
from raytrainer.train.errors import AgreedFailureError, ErrorSync, WorkerExitError
from raytrainer.train.evaluation import Evaluator
from raytrainer.train.forward_backward import ForwardBackward
from raytrainer.train.grad_cache import GradCache


class ReplayWorker(Components):
    """It is its own link: the steps go to `hear`, and no stop is granted, since the run went on.

    `timed`: the clock decided when the run validated.
    """

    call, machine, meet, leaving, trace = "replay", "", False, False, None
    _worker_state_class = RankStates

    def __init__(
        self,
        job: Job,
        past: RecordedStep,
        start: ReplayStart | None,
        phase: int,
        setup: ProcessSetup,
        device: torch.device,
        hear: Callable[[Sequence[ev.Event]], None],
        *,
        timed: bool,
    ) -> None:
        self._past, self._start, self._phase, self._hear = past, start, phase, hear
        self._setup, self._device, self._activity = setup, device, ActivityTimer()
        self._lasting = contextlib.ExitStack()  # What the model needs for as long as it is used.
        self._scratch = contextlib.ExitStack()  # What only the way there needs.
        outbox = EventBuffer(self.call, self.send)
        try:
            with setup.applied(device, lambda error: None):
                super().__init__(
                    job, device, outbox, self._activity, self._lasting, self.reach, borrowed=True
                )
        except BaseException:
            outbox.close()
            raise
        assert self.state is not None
        self.forward = ReplayUserStep(job.learner, self.sharding, self.context, self.inbox)
        self._lasting.callback(self.forward.generators.restore)
        self.forward.states = cast(RankStates, self.worker_state)
        if timed:
            steps = frozenset(step for step in past.history if self._validated(step))
            self.state.agenda.intervals = _Timed(**vars(self.state.agenda.intervals), steps=steps)

    def arrive(self) -> StepReachedError:
        """Train up to the step, and compute it."""
        job, start, mesh, outbox = self.job, self._start, Mesh(), self._outbox
        assert job.files is not None
        with contextlib.ExitStack() as undo:
            undo.callback(outbox.close)
            undo.callback(outbox.flush)
            undo.enter_context(self._scratch)
            undo.callback(self._crowd.close)
            undo.callback((board := PeerRpc()).close)
            self._refuse_the_impossible()
            board.seat(mesh.world, 0)
            saver = _Source(start, job.files, board, outbox, self._activity)
            generation, faults = Generation(first=False, announce=False), self.seat_alone()
            fitting = FitSession(
                self, generation, mesh, faults, saver, board, self, outbox, self._activity
            )
            with self.running():
                try:
                    fitting.start(None)
                    ended = fitting.run(CarriedState())
                except StepReachedError as arrived:
                    return arrived.with_traceback(None)
        raise ConfigError(
            f"With these settings and this data the run ends after step {ended.steps:,} "
            f"({ended.stop.reason}), before step {self._past.step:,}"
        )

    def seat_alone(self) -> ErrorSync:
        """It forgets any earlier error."""
        self._faults = self.seat(Mesh())
        self.context.world_size = self.forward.data_size = self._cutting().workers
        return self._faults

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the user's code. Its errors come out as those of `fit` do."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._setup.applied(self._device, self.inbox.fail))
            undo.enter_context(entered(self.context))
            undo.enter_context(self.sync_batch_norm())
            if self.lockstep and not dist.is_initialized():
                ProcessGroup().become_default(self._device)
                undo.callback(default_group.end)
            try:
                yield
            except (AgreedFailureError, WorkerExitError):
                assert self._faults.failure is not None
                raise self._faults.failure.error(self._faults.error) from self._faults.error

    def feed(self, name: str, care: ResumeOptions) -> StepLoader:
        first, data = super().feed(name, care), self.job.data[name]
        if name != "train":
            return first
        copies: Callable[[], tuple[Any, Any]] | None = None
        if first.is_presharded and self._past.most_workers(1) > 1:
            folder = self._scratch.enter_context(tempfile.TemporaryDirectory())
            # Each worker had its own. Under a launcher, there may be no Ray and no way to pickle.
            with contextlib.suppress(ConfigError, ImportError):
                from raytrainer.runtime.ray.job_pickling import copier

                copies = copier(None, data, {name: data}, folder)

        def another() -> StepLoader:
            return make_loader(
                name, copies()[1] if copies else data, self.job.plan.seed, True, care
            )

        saved = self._start.contents.state if self._start and not self._start.new_data else {}
        self._crowd = AllRanksLoader(
            first, another, self._cutting, all_read(saved.get("bookmarks", {}))
        )
        return self._crowd

    def global_batch_norm(self, **parts: Any) -> InterleavedBatchNorm:
        parts["feed"] = self._crowd.first
        return InterleavedBatchNorm(
            **parts,
            workers=lambda: self._cutting().workers,
            context=self.context,
            inbox=self.inbox,
            states=cast(RankStates, self.worker_state),
        )

    def work(self, **parts: Any) -> ForwardBackward:
        own: dict[str, Any] = {"crowd": self._crowd, "past": self._past, "goal": self._phase}
        gathers = issubclass(self.kind_of_work(), GradCache)
        return super().work(**parts, **own, apart=not (gathers or self.job.plan.deterministic))

    def kind_of_work(self) -> type[ForwardBackward]:
        return RETRACING[super().kind_of_work()]

    def evaluator(self, *arguments: Any, **options: Any) -> Evaluator:
        """Schedulers and callbacks get the validations' recorded values."""
        return cast(Evaluator, _Recalling(lambda: self._validated(self.context.step)))

    def verdict(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        self.inbox.stop = None
        return SyncDecision(save=any(request.save for request in requests))

    def send(self, delivery: EventBatch) -> str:
        if delivery.token is not None:
            self._hear(delivery.events)
        return self.call

    def reach(self, files: Files) -> Files:
        return files

    def alarm(self) -> None:
        """There is nobody to tell."""

    def guard(self) -> None:
        raise ConfigError("A replay stores nothing")

    def report(self, paused: ev.TrialPaused) -> None:
        """Nobody judges it."""

    def _cutting(self) -> ev.BatchSplit:
        assert self.state is not None
        return self._past.cutting(self.state.position.step + 1)

    def _validated(self, step: int) -> dict[str, Any]:
        row = self._past.history.get(step, {})
        return {name: value for name, value in row.items() if name.startswith("valid/")}

    def _refuse_the_impossible(self) -> None:
        past, first = self._past, self._start.step + 1 if self._start else 1
        workers = past.most_workers(first)
        if workers > 1 and self.lockstep:
            why = f"its step uses collectives, which need all of the run's {workers} workers"
        elif workers > 1 and not (self.state and self.state.strategy.shares_gradients):
            why = f"under its strategy, each of its {workers} workers had weights of its own"
        else:
            return
        raise ConfigError(f"The run {past.run.name!r} cannot be replayed in one process: {why}")


class _Source(CheckpointManager):
    """It finds the chosen checkpoint, and saves none."""

    def __init__(
        self,
        start: ReplayStart | None,
        run: Files,
        board: PeerRpc,
        outbox: EventBuffer,
        busy: ActivityTimer,
    ) -> None:
        super().__init__(run, None, lambda: None, board, "", outbox, busy)
        self._start = start

    def open_newest(self) -> tuple[Files, CheckpointContents] | None:
        return self._start and (self._start.folder, self._start.contents)


@dataclass
class _Recalling:
    values: Callable[[], dict[str, Any]]
    sets: Sequence[str] = ()

    def measure(self, *arguments: Any) -> ComputedMetrics:
        return ComputedMetrics(self.values(), {})


@dataclass(frozen=True, kw_only=True)
class _Timed(Intervals):
    steps: frozenset[int]

    def is_validation_point(self, at: StepPosition) -> bool:
        return at.step in self.steps
