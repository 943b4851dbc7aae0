"""Runs one worker's life cycle: it builds the model and data, then runs the job to its end.

A generation is the set of workers between two changes of membership. A worker takes a new rank in
each.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace

import torch

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.distributed import default_group
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.model.build import preserving_weights
from raytrainer.runtime.builder import Components
from raytrainer.runtime.inference import infer, load_inference_weights
from raytrainer.runtime.job import Generation, Job, JobFinished, Outcome, RegroupResult
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.state_sync import CarriedState
from raytrainer.runtime.worker_fit import FitSession
from raytrainer.storage.read_progress import on_read_progress
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.system_stats import SystemStatsReporter
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.context import use_context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import RegroupError
from raytrainer.train.error_sync import (
    AgreedFailureError,
    ErrorSync,
    WorkerExitError,
    WorkerFailure,
)
from raytrainer.utils.device import accelerator_for


class Worker:
    """Builds a job's model and data on one worker, and runs the fit, evaluation or prediction.

    When other workers join or leave, `run` is called again with the new process group. `load` must
    return the `Job` as the user gave it, each time it is called. With `borrowed`, the model is the
    user's original object, not a copy, and only a fit may change its weights.
    """

    components: Components
    _error_sync: ErrorSync
    _checkpoint_manager: CheckpointManager | None = None
    _unreported: WorkerFailure | None = None
    _needs_rebuild = False  # The model is half loaded, or is sharded for the last generation.

    def __init__(
        self,
        load: Callable[[], Job],
        setup: ProcessSetup,
        device: torch.device,
        client: ControlClient,
        timer: ActivityTimer,
        *,
        borrowed: bool = False,
    ) -> None:
        self._load, self._setup, self._device, self._borrowed = load, setup, device, borrowed
        self._client, self._timer, self._accelerator = client, timer, accelerator_for(device)
        self.event_buffer = EventBuffer(client.call, client.send)
        # The exception behind this worker's `WorkerFailure`.
        self.error: BaseException | None = None
        self._process_cleanup = contextlib.ExitStack()
        self._components_cleanup = contextlib.ExitStack()
        self._peer_rpc = PeerRpc()
        self._process_cleanup.callback(self._peer_rpc.close)

    def prepare(self, rank: int = 0) -> WorkerFailure | None:
        """Set the process up, and build the model, the data and the optimizer."""
        self.event_buffer.assign_rank(rank, 0)
        try:
            self._process_cleanup.enter_context(
                self._setup.applied(self._device, self._on_loader_death)
            )
            self._build()
        except (Exception, SystemExit) as error:
            self.error = error
            return WorkerFailure.from_error(
                error, rank, 0, lost=self._accelerator.is_device_fault(error)
            )
        return None

    def run(self, generation: Generation, group: ProcessGroup) -> Outcome:
        """Run the job in `group` until it finishes or fails, or until workers join or leave."""
        mesh = Mesh(group)
        self.event_buffer.assign_rank(mesh.world.rank, generation.number)
        self._peer_rpc.set_group(mesh.world, generation.number)
        self._assign_rank(mesh)
        try:
            group.connect()
            config = self.components.job.config
            mesh.connect_peer_groups(config.context_parallel, config.tensor_parallel.size)
            self._assign_rank(mesh)
            if self.components.lockstep:
                group.become_default(self._device)
            with self.components.sync_batch_norm(), on_read_progress(self._timer.mark_progress):
                return (self._fit if self.components.state else self._infer)(generation, mesh)
        except RegroupError as regroup:
            return replace(self._regroup_result(None), save_first=regroup.save_first)
        except AgreedFailureError as failed:
            return self._record_failure(failed.failure)
        except GroupBrokenError as error:
            return self._abort_generation(group, error)
        except (Exception, SystemExit, WorkerExitError) as error:
            self._error_sync.capture(error)
            assert self._error_sync.failure is not None
            reason = self._error_sync.failure.regroup_reason
            return self._abort_generation(group, GroupBrokenError(reason))
        finally:
            default_group.end()
            self.event_buffer.poll_report = lambda: None

    def flush(self) -> None:
        """Wait until a pending checkpoint is stored, and buffered metrics and logs are sent."""
        if self._checkpoint_manager is not None:
            self._checkpoint_manager.wait_until_idle()
        self.event_buffer.flush(seconds=20)

    def close(self) -> None:
        """Release the model and the data loaders, and restore the process's settings."""
        self.event_buffer.close()
        with self._process_cleanup:
            self._components_cleanup.close()

    def _build(self) -> None:
        """Load the job and build its model, data and optimizers, releasing any earlier ones."""
        self._components_cleanup.close()
        if hasattr(self, "components"):
            self.components.free_memory()
        self._carried, job = CarriedState(), self._load()
        self.components = Components(
            job,
            self._device,
            self.event_buffer,
            self._timer,
            self._components_cleanup,
            self._client.resolve_files,
            self._borrowed,
        )

    def _assign_rank(self, mesh: Mesh) -> None:
        """Take this worker's rank from `mesh`, and set up error sharing with the other ranks.

        If this worker had a failure that it could not report to its previous process group, the
        ranks of `mesh` will be told of that failure.
        """
        self._error_sync = self.components.assign_rank(mesh)
        self._error_sync.earlier_failure = self._unreported

    def _fit(self, generation: Generation, mesh: Mesh) -> JobFinished:
        """Train on this worker until the run ends, or until workers join or leave.

        The training state is first taken from the surviving workers' memory. If that is impossible,
        it is loaded from an in-memory snapshot or a checkpoint, or initialized. A model that has
        been used is rebuilt before such a load.
        """
        session = self._make_fit_session(generation, mesh)
        attempt = session.resume_from_survivors(self._carried)
        if not attempt.has_resumed:
            if not self.components.is_as_built:
                self._build()
                self._assign_rank(mesh)
                session = self._make_fit_session(generation, mesh)
            session.start(attempt.replica)
        reporter = SystemStatsReporter(self._timer, str(self._device), self._accelerator.uuid)
        self.event_buffer.poll_report = lambda: reporter.report(mesh.world.rank)
        finished = session.run(self._carried)
        if last := reporter.report(mesh.world.rank, now=True):
            self.event_buffer.put(last)
        return finished

    def _make_fit_session(self, generation: Generation, mesh: Mesh) -> FitSession:
        """Return a `FitSession`, which runs the training on this worker among the ranks of `mesh`.

        All of this worker's sessions share one `CheckpointManager`, which the first call creates.
        """
        job, client = self.components.job, self._client
        event_buffer, timer = self.event_buffer, self._timer
        peer_rpc = self._peer_rpc
        assert job.files is not None
        if self._checkpoint_manager is None:
            run, settings = client.resolve_files(job.files), job.config.checkpoints
            self._checkpoint_manager = CheckpointManager(
                run,
                settings,
                client.raise_if_replaced,
                peer_rpc,
                client.machine,
                event_buffer,
                timer,
            )
        self._checkpoint_manager.begin_generation()
        return FitSession(
            self.components,
            generation,
            mesh,
            self._error_sync,
            self._checkpoint_manager,
            peer_rpc,
            client,
            event_buffer,
            timer,
        )

    def _infer(self, generation: Generation, mesh: Mesh) -> JobFinished:
        """Load the weights, and evaluate or predict until done or until workers join or leave."""
        if self._needs_rebuild:
            self._build()
            self._assign_rank(mesh)
        components = self.components
        if (
            self._borrowed
            and components.job.learner.init is None
            and (components.job.start_from is not None or mesh.world.rank != 0)
        ):
            self._preserve_extra_state()
            self._components_cleanup.enter_context(preserving_weights(components.model))
            # This runs first and unshards the model, so that the preserved weights fit.
            self._components_cleanup.callback(components.layout.close)
        components.connect_loaders(mesh, self._error_sync)
        evaluator = components.build_evaluator(mesh, self._error_sync, self._client, self._timer)
        with use_context(components.context):
            self._needs_rebuild = True
            load_inference_weights(components, evaluator, self._peer_rpc)
            self._needs_rebuild = components.layout.needs_group
            return infer(components, evaluator)

    def _preserve_extra_state(self) -> None:
        """Have the cleanup restore what the user's model keeps through its checkpoint hooks."""
        adapter, layout = self.components.job.config.checkpoint_adapter, self.components.layout
        with contextlib.suppress(Exception):  # A hook may fail on a model that was never trained.
            saved = copy.deepcopy(adapter.extra_state(layout).state_dict(0, 1))
            self._components_cleanup.callback(adapter.load_extra_state, layout.model, saved)

    def _abort_generation(self, group: ProcessGroup, cause: GroupBrokenError) -> Outcome:
        """Abort the process group after an error that not all ranks know of, to unblock them.

        Returns a `RegroupResult`, which tells the driver that this worker can join a new process
        group, or a `WorkerFailure` if the worker's own error or a failed device prevents that.
        """
        own_failure = (
            None
            if (failure := self._error_sync.failure) is None or failure.follows_peer_loss
            else failure
        )
        group.abort()
        if own_failure is not None and not (
            self._error_sync.aborted_group and self.components.state
        ):
            return self._record_failure(own_failure)
        try:
            with self._timer("computing"):
                # The state can be used only if the device still responds.
                self._accelerator.synchronize()
        except RuntimeError as error:
            self.error = error
            return own_failure or WorkerFailure.from_error(
                error, group.rank, self.components.context.step, lost=True
            )
        self._unreported = self._unreported or own_failure
        return replace(self._regroup_result(cause), failing=own_failure is not None)

    def _regroup_result(self, cause: GroupBrokenError | None) -> RegroupResult:
        """Return a report for the driver on how far this worker got before its process group ended.

        The driver uses it to form the next group. `cause` is None if the group ended as planned.
        """
        state = self.components.state
        if self._checkpoint_manager is not None:
            # There may be no next generation to wait for the checkpoint.
            self._checkpoint_manager.wait_until_idle()
        return RegroupResult(
            change_count=self._carried.change_count(state) if state else None,
            steps=state.progress.step if state and self._carried.workers else 0,
            broken=cause is not None,
            leaving=self._client.is_leaving,
            saved=bool(
                state
                and self._checkpoint_manager
                and self._checkpoint_manager.has_saved(state.progress.change_count)
            ),
            cause=str(cause or ""),
        )

    def _record_failure(self, failure: WorkerFailure) -> WorkerFailure:
        """Return `failure`, and keep its exception in `self.error` if this worker raised it."""
        self.error = self._error_sync.error if failure == self._error_sync.failure else None
        return failure

    def _on_loader_death(self, error: Exception) -> None:
        """Fail the run because a DataLoader subprocess has died.

        `error` is raised at once if this worker is waiting for data. Otherwise it is deferred, so
        that it cannot interrupt an optimizer update.
        """
        if hasattr(self, "components"):
            self.components.user_requests.fail(error)
        if self._timer.activity == "loading":  # The loader might otherwise wait forever.
            raise error
