"""Runs a stored run's training loop again in the caller's process, and stores nothing."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.migrate import loader_states_of
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.store import StoredCheckpoint, open_checkpoint
from raytrainer.control.coordinator import SyncDecision, SyncRequest
from raytrainer.control.pending_actions import Intervals, StepPosition
from raytrainer.data.factory import make_loader
from raytrainer.data.loader import StepLoader
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.debug.replay.batch_norm import InterleavedBatchNorm
from raytrainer.debug.replay.forward_backward import (
    REPLAY_CLASSES,
    ReplayUserStep,
    StepReachedError,
)
from raytrainer.debug.replay.loader import AllRanksLoader
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.debug.replay.recorded_step import RecordedStep, ReplayStart
from raytrainer.distributed import default_group
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.metrics.accumulator import ComputedMetrics
from raytrainer.model.build import materialize_all
from raytrainer.runtime.builder import Components
from raytrainer.runtime.job import Generation, Job
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.state_sync import CarriedState
from raytrainer.runtime.worker_fit import FitSession
from raytrainer.state.collection import PendingRecords
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import EventBatch
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.context import use_context
from raytrainer.train.error_sync import AgreedFailureError, ErrorSync, WorkerExitError
from raytrainer.train.evaluation import Evaluator
from raytrainer.train.forward_backward import ForwardBackward
from raytrainer.train.grad_cache import GradCache


class ReplayWorker(Components):
    """Trains in place of all of a run's workers, from a checkpoint up to the step to replay.

    It is also its own `ControlClient`, which normally connects a worker to the coordinating and
    metrics actors. In that role it passes training events to `on_events`, and ignores requests to
    stop, since the stored run went on. `validates_by_time` says that the run validated at time
    intervals, so that the steps at which it validated must be read from its stored metrics.
    """

    call = "replay"
    machine = ""
    wants_sync = False
    is_leaving = False
    trace_request = None
    _worker_state_class = RankStates

    def __init__(
        self,
        job: Job,
        record: RecordedStep,
        start: ReplayStart | None,
        phase: int,
        setup: ProcessSetup,
        device: torch.device,
        on_events: Callable[[Sequence[ev.Event]], None],
        *,
        validates_by_time: bool,
    ) -> None:
        self._record, self._start, self._phase, self._on_events = record, start, phase, on_events
        self._setup, self._device, self._timer = setup, device, ActivityTimer()
        self._model_resources = contextlib.ExitStack()  # These must last as long as the model.
        self._replay_resources = contextlib.ExitStack()  # These close once the step is reached.
        event_buffer = EventBuffer(self.call, self.send)
        try:
            with setup.applied(device, lambda error: None):
                super().__init__(
                    job,
                    device,
                    event_buffer,
                    self._timer,
                    self._model_resources,
                    self.resolve_files,
                    borrowed=True,
                )
        except BaseException:
            event_buffer.close()
            raise
        assert self.state is not None
        self.user_step = ReplayUserStep(job.learner, self.layout, self.context, self.user_requests)
        self._model_resources.callback(self.user_step.generators.restore)
        self.user_step.rank_states = cast(RankStates, self.worker_state)
        if validates_by_time:
            steps = frozenset(step for step in record.history if self._recorded_validation(step))
            self.state.pending_actions.intervals = _RecordedIntervals(
                **vars(self.state.pending_actions.intervals), steps=steps
            )

    def run_to_step(self) -> StepReachedError:
        """Train up to the step to replay, and compute that step's gradients without applying them.

        Returns the `StepReachedError` that ended the training loop, which holds the step's
        microbatches. Raises `ConfigError` if the run cannot be replayed in one process, or ends
        before the step.
        """
        job, start, mesh, event_buffer = self.job, self._start, Mesh(), self._event_buffer
        assert job.files is not None
        with contextlib.ExitStack() as undo:
            undo.callback(event_buffer.close)
            undo.callback(event_buffer.flush)
            undo.enter_context(self._replay_resources)
            undo.callback(self._train_loader.close)
            undo.callback((peer_rpc := PeerRpc()).close)
            self._check_replayable()
            peer_rpc.set_group(mesh.world, 0)
            checkpoint_manager = _ReplayCheckpointManager(
                start, job.files, peer_rpc, event_buffer, self._timer
            )
            generation, error_sync = (
                Generation(first=False, announces_start=False),
                self.reset_rank(),
            )
            session = FitSession(
                self,
                generation,
                mesh,
                error_sync,
                checkpoint_manager,
                peer_rpc,
                self,
                event_buffer,
                self._timer,
            )
            with self.user_code_context():
                try:
                    session.start(None)
                    outcome = session.run(CarriedState())
                except StepReachedError as reached:
                    return reached.with_traceback(None)
        raise ConfigError(
            f"With these settings and this data the run ends after step {outcome.steps:,} "
            f"({outcome.stop.reason}), before step {self._record.step:,}"
        )

    def reset_rank(self) -> ErrorSync:
        """Make this process the only rank and clear earlier errors, before a step is replayed.

        Returns a new `ErrorSync`, the object that captures exceptions from the user's code. The
        user's code still sees the stored run's worker count as `context().world_size`.
        """
        self._error_sync = self.assign_rank(Mesh())
        self.context.world_size = self.user_step.data_size = self._batch_split().workers
        return self._error_sync

    @contextlib.contextmanager
    def user_code_context(self) -> Iterator[None]:
        """Let the user's code run inside the block as it would on a worker of `fit`.

        This applies the worker's process settings and makes `context()` available. An error in that
        code is raised as `fit` would raise it.
        """
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._setup.applied(self._device, self.user_requests.fail))
            undo.enter_context(use_context(self.context))
            undo.enter_context(self.sync_batch_norm())
            if self.lockstep and not dist.is_initialized():
                ProcessGroup().become_default(self._device)
                undo.callback(default_group.end)
            try:
                yield
            except (AgreedFailureError, WorkerExitError):
                assert self._error_sync.failure is not None
                cause = self._error_sync.error
                raise self._error_sync.failure.to_error(cause) from cause

    def build_loader(self, name: str, resume_options: ResumeOptions) -> StepLoader:
        """Build the loader of a data set. The training loader yields all ranks' microbatches."""
        first_loader, data = super().build_loader(name, resume_options), self.job.data[name]
        if name != "train":
            return first_loader
        make_copies: Callable[[], tuple[Any, Any]] | None = None
        if first_loader.is_presharded and self._record.max_workers(1) > 1:
            folder = self._replay_resources.enter_context(tempfile.TemporaryDirectory())
            # Each worker had its own copy of the data. Under a launcher, Ray may be missing, or
            # the data may not pickle.
            with contextlib.suppress(ConfigError, ImportError):
                from raytrainer.runtime.ray.job_pickling import make_copier

                make_copies = make_copier(None, data, {name: data}, folder)

        def make_rank_loader() -> StepLoader:
            rank_data = data
            if make_copies:
                _, rank_data = make_copies()
            seed = self.job.config.seed
            return make_loader(name, rank_data, seed, training=True, options=resume_options)

        saved = self._start.contents.state if self._start and not self._start.new_data else {}
        self._train_loader = AllRanksLoader(
            first_loader,
            make_rank_loader,
            self._batch_split,
            materialize_all(loader_states_of(saved)),
        )
        return self._train_loader

    def build_global_batch_norm(self, **parts: Any) -> InterleavedBatchNorm:
        """Build the BatchNorm handler that pools statistics over the ranks within this process."""
        parts["loader"] = self._train_loader.first_loader
        return InterleavedBatchNorm(
            **parts,
            workers=lambda: self._batch_split().workers,
            context=self.context,
            user_requests=self.user_requests,
            rank_states=cast(RankStates, self.worker_state),
        )

    def build_forward_backward(self, **parts: Any) -> ForwardBackward:
        """Build the object that runs all ranks' forward and backward passes in turn."""
        replay_parts: dict[str, Any] = {
            "all_ranks_loader": self._train_loader,
            "record": self._record,
            "target_phase": self._phase,
        }
        is_grad_cache = issubclass(self.forward_backward_class(), GradCache)
        return super().build_forward_backward(
            **parts,
            **replay_parts,
            isolates_ranks=not (is_grad_cache or self.job.config.deterministic),
        )

    def forward_backward_class(self) -> type[ForwardBackward]:
        """Return the replay's subclass of the `ForwardBackward` class that the run used."""
        return REPLAY_CLASSES[super().forward_backward_class()]

    def build_evaluator(self, *arguments: Any, **options: Any) -> Evaluator:
        """Return an evaluator that reads the stored run's metrics instead of running validation.

        Schedulers and callbacks thus see the validation metrics that they saw in that run.
        """
        return cast(
            Evaluator, _RecordedEvaluator(lambda: self._recorded_validation(self.context.step))
        )

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        """Decide on the training loop's requests: agree to save a checkpoint, but never to stop.

        In a real run, the coordinator actor makes this decision for all workers.
        """
        self.user_requests.stop = None
        return SyncDecision(save=any(request.save for request in requests))

    def send(self, batch: EventBatch) -> str:
        """Deliver training events, such as finished steps, to the `on_events` callback.

        A real worker sends them to the metrics actor. The returned token confirms their delivery.
        """
        if batch.token is not None:
            self._on_events(batch.events)
        return self.call

    def resolve_files(self, files: Files) -> Files:
        """Return the folder `files` unchanged, since a replay can read the caller's disk directly.

        A real worker may run on another machine, and so may need remote access to that folder.
        """
        return files

    def request_sync(self) -> None:
        """Ignore a request that all workers pause to agree on saving or stopping.

        A replay runs in a single process, so there is no other worker to notify.
        """

    def raise_if_replaced(self) -> None:
        """Refuse a write to the run's folder, by always raising: a replay must store nothing.

        Workers call this before they write. A real worker raises only if it has been replaced.
        """
        raise ConfigError("A replay stores nothing")

    def report(self, paused: ev.TrialPaused) -> None:
        """Discard the metrics that a real worker would report to a launcher such as Ray Train.

        `paused` is the event with a finished epoch's or validation's metrics and checkpoint folder.
        """

    def _batch_split(self) -> ev.BatchSplit:
        """Return the worker count and microbatch size that the run had in the step in progress."""
        assert self.state is not None
        return self._record.batch_split(self.state.progress.step + 1)

    def _recorded_validation(self, step: int) -> dict[str, Any]:
        """Return the validation metrics that the run recorded at a step, if any."""
        row = self._record.history.get(step, {})
        return {name: value for name, value in row.items() if name.startswith("valid/")}

    def _check_replayable(self) -> None:
        """Raise `ConfigError` if one process cannot stand in for the run's workers."""
        record, first_step = self._record, self._start.step + 1 if self._start else 1
        workers = record.max_workers(first_step)
        if workers > 1 and self.lockstep:
            reason = f"its step uses collectives, which need all of the run's {workers} workers"
        elif workers > 1 and not (self.state and self.state.strategy.shares_gradients):
            reason = f"under its strategy, each of its {workers} workers had weights of its own"
        else:
            return
        raise ConfigError(
            f"The run {record.run.name!r} cannot be replayed in one process: {reason}"
        )


class _ReplayCheckpointManager(CheckpointManager):
    """Makes the training loop resume from the checkpoint chosen for a replay, and saves nothing."""

    def __init__(
        self,
        start: ReplayStart | None,
        run: Files,
        peer_rpc: PeerRpc,
        event_buffer: EventBuffer,
        timer: ActivityTimer,
    ) -> None:
        super().__init__(run, None, lambda: None, peer_rpc, "", event_buffer, timer)
        self._start = start

    def find_newest(self, rejected: Mapping[str, CheckpointError]) -> StoredCheckpoint | None:
        for error in rejected.values():
            raise error
        return self._start and open_checkpoint(self._start.folder)


@dataclass
class _RecordedEvaluator:
    """Stands in for the `Evaluator`, and returns recorded metrics instead of validating."""

    values: Callable[[], dict[str, Any]]
    sets: Sequence[str] = ()
    collected: PendingRecords = field(default_factory=PendingRecords)  # It stays empty.

    def measure(self, *arguments: Any) -> ComputedMetrics:
        """Return the validation metrics that the run recorded at the current step."""
        return ComputedMetrics(self.values(), {})


@dataclass(frozen=True, kw_only=True)
class _RecordedIntervals(Intervals):
    """Schedules validation at exactly the steps where the recorded run validated."""

    steps: frozenset[int]

    def is_validation_point(self, at: StepPosition) -> bool:
        return at.step in self.steps
