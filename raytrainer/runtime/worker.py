"""One worker's life: built once, then seated in one generation after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.distributed import default_group
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.model.build import keeping_weights
from raytrainer.runtime.builder import Components
from raytrainer.runtime.fit_session import FitSession
from raytrainer.runtime.inference import infer, take_weights
from raytrainer.runtime.job import Generation, Job, JobFinished, Outcome, RegroupResult
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.state_sync import CarriedState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.system_stats import SystemStatsReporter
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.context import entered
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import RegroupError
from raytrainer.train.errors import AgreedFailureError, ErrorSync, WorkerExitError, WorkerFailure
from raytrainer.utils.device import accelerator_for


class Worker:
    """`load` gives the job as the user handed it over, each time it is called.

    A `borrowed` model is the caller's own object, whose weights only a `fit` may change.
    """

    build: Components
    _faults: ErrorSync
    _saver: CheckpointManager | None = None
    _unreported: WorkerFailure | None = None
    _half_filled = False  # The model was taking its weights, or is split for the last group.

    def __init__(
        self,
        load: Callable[[], Job],
        setup: ProcessSetup,
        device: torch.device,
        link: ControlClient,
        activity: ActivityTimer,
        *,
        borrowed: bool = False,
    ) -> None:
        self._load, self._setup, self._device, self._borrowed = load, setup, device, borrowed
        self._link, self._activity, self._kind = link, activity, accelerator_for(device)
        self.outbox = EventBuffer(link.call, link.send)
        self.error: BaseException | None = (
            None  # The exception behind this worker's `WorkerFailure`.
        )
        self._process, self._built = contextlib.ExitStack(), contextlib.ExitStack()
        self._board = PeerRpc()
        self._process.callback(self._board.close)

    def prepare(self, rank: int = 0) -> WorkerFailure | None:
        """Set the process up, and build the model, the data and the optimizer."""
        self.outbox.assign_rank(rank, 0)
        try:
            self._process.enter_context(self._setup.applied(self._device, self._on_loader_death))
            self._build()
        except (Exception, SystemExit) as error:
            self.error = error
            return WorkerFailure.of(error, rank, 0, lost=self._kind.is_device_fault(error))
        return None

    def run(self, generation: Generation, group: ProcessGroup) -> Outcome:
        """Run the job for one generation, whose workers are the members of `group`."""
        mesh = Mesh(group)
        self.outbox.assign_rank(mesh.world.rank, generation.number)
        self._board.seat(mesh.world, generation.number)
        self._seat(mesh)
        try:
            group.connect()
            if self.build.lockstep:
                group.become_default(self._device)
            with self.build.sync_batch_norm():
                return (self._fit if self.build.state else self._infer)(generation, mesh)
        except RegroupError as regroup:
            return replace(self._regroup(None), parting=regroup.parting)
        except AgreedFailureError as failed:
            return self._failed(failed.failure)
        except GroupBrokenError as error:
            return self._part(group, error)
        except (Exception, SystemExit, WorkerExitError) as error:
            self._faults.hold(error)
            assert self._faults.failure is not None
            return self._part(group, GroupBrokenError(self._faults.failure.summary))
        finally:
            default_group.end()
            self.outbox.poll_report = lambda: None

    def settle(self) -> None:
        """Wait until the checkpoint being written, and all events, have arrived."""
        if self._saver is not None:
            self._saver.wait_until_idle()
        self.outbox.flush(seconds=20)

    def close(self) -> None:
        self.outbox.close()
        with self._process:
            self._built.close()

    def _build(self) -> None:
        self._built.close()
        if hasattr(self, "build"):
            self.build.free_memory()
        self._memory, job, reach = CarriedState(), self._load(), self._link.reach
        self.build = Components(
            job, self._device, self.outbox, self._activity, self._built, reach, self._borrowed
        )

    def _seat(self, mesh: Mesh) -> None:
        self._faults = self.build.seat(mesh)
        self._faults.earlier = self._unreported

    def _fit(self, generation: Generation, mesh: Mesh) -> JobFinished:
        fitting = self._fitting(generation, mesh)
        if (to := fitting.take_over(self._memory)) is not True:
            if not self.build.is_as_built:
                self._build()
                self._seat(mesh)
                fitting = self._fitting(generation, mesh)
            fitting.start(to or None)
        reporter = SystemStatsReporter(self._activity, str(self._device), self._kind.uuid)
        self.outbox.poll_report = lambda: reporter.report(mesh.world.rank)
        finished = fitting.run(self._memory)
        if last := reporter.report(mesh.world.rank, now=True):
            self.outbox.put(last)
        return finished

    def _fitting(self, generation: Generation, mesh: Mesh) -> FitSession:
        job, link, outbox, activity = self.build.job, self._link, self.outbox, self._activity
        board = self._board
        assert job.files is not None
        if self._saver is None:
            run, settings = link.reach(job.files), job.plan.checkpoints
            self._saver = CheckpointManager(
                run, settings, link.guard, board, link.machine, outbox, activity
            )
        self._saver.begin_generation()
        return FitSession(
            self.build, generation, mesh, self._faults, self._saver, board, link, outbox, activity
        )

    def _infer(self, generation: Generation, mesh: Mesh) -> JobFinished:
        if self._half_filled:
            self._build()
            self._seat(mesh)
        build = self.build
        if (
            self._borrowed
            and build.job.learner.init is None
            and (build.job.start_from is not None or mesh.world.rank != 0)
        ):
            self._built.enter_context(keeping_weights(build.model))
            self._built.callback(build.sharding.close)  # First, so that they fit.
        build.connect_feeds(mesh, self._faults)
        evaluator = build.evaluator(mesh, self._faults, self._link, self._activity)
        with entered(build.context):
            self._half_filled = True
            take_weights(build, evaluator, self._board)
            self._half_filled = build.sharding.needs_group
            return infer(build, evaluator)

    def _part(self, group: ProcessGroup, cause: GroupBrokenError) -> Outcome:
        """The workers have agreed on nothing."""
        own = None if (failure := self._faults.failure) is None or failure.echo else failure
        group.abort()
        if own is not None and not (self._faults.broke_up and self.build.state):
            return self._failed(own)
        try:
            with self._activity("computing"):
                self._kind.synchronize()  # Only a device that answers holds a state to go on from.
        except RuntimeError as error:
            self.error = error
            return own or WorkerFailure.of(error, group.rank, self.build.context.step, lost=True)
        self._unreported = self._unreported or own
        return replace(self._regroup(cause), failing=own is not None)

    def _regroup(self, cause: GroupBrokenError | None) -> RegroupResult:
        state = self.build.state
        if self._saver is not None:
            self._saver.wait_until_idle()  # There may be no next generation to wait for it.
        return RegroupResult(
            progress=self._memory.progress(state) if state else None,
            steps=state.position.step if state and self._memory.workers else 0,
            broken=cause is not None,
            leaving=self._link.leaving,
            saved=bool(state and self._saver and self._saver.has_saved(state.position.progress)),
            cause=str(cause or ""),
        )

    def _failed(self, failure: WorkerFailure) -> WorkerFailure:
        self.error = self._faults.error if failure == self._faults.failure else None
        return failure

    def _on_loader_death(self, error: Exception) -> None:
        if hasattr(self, "build"):
            self.build.inbox.fail(error)
        if self._activity.phase == "loading":  # Else it might wait for good for half a batch.
            raise error
