"""Runs a fit on one worker: builds the training loop, syncs the training state, and trains.

Everything here lasts for one generation, which is the set of workers between two changes of
membership.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.replication import ReplicationTimer
from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import StoppingEvaluator
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.factory import data_parallel_class
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.runtime.builder import Components
from raytrainer.runtime.job import SMALL_WEIGHTS, Generation, JobFinished
from raytrainer.runtime.resume_check import ResumeCheck
from raytrainer.runtime.state_sync import (
    CarriedState,
    ReplicaFallback,
    StateSync,
    choose_replica,
    rollback_reason,
)
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import RunStarted, SettingsResolved
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import loop
from raytrainer.train.between_steps import ActionRunner
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.context import use_context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import ControlSync, RegroupError
from raytrainer.train.deterministic_mode import DeterministicMode
from raytrainer.train.early_validation import EarlyValidation
from raytrainer.train.error_sync import ErrorSync, WorkerExitError
from raytrainer.train.loss_planner import LossPlanner
from raytrainer.train.profiler import Profiler
from raytrainer.train.rank_consistency import ConsistencyChecker
from raytrainer.train.step import TrainStep
from raytrainer.train.update_review import UpdateReview


class ResumeAttempt(NamedTuple):
    """Says whether training could continue from the state in the surviving workers' memory.

    If not, it rolls back to `replica`, an in-memory snapshot, or to a checkpoint if that is None.
    """

    has_resumed: bool
    replica: ReplicaFallback | None = None  # Without a replica, the state comes from storage.


class FitSession:
    """Builds and runs one worker's training loop, until the fit ends or workers join or leave.

    Call `resume_from_survivors`, then `start` unless training has resumed, then `run`. All three
    are collectives.
    """

    def __init__(
        self,
        components: Components,
        generation: Generation,
        mesh: Mesh,
        error_sync: ErrorSync,
        checkpoint_manager: CheckpointManager,
        peer_rpc: PeerRpc,
        client: ControlClient,
        event_buffer: EventBuffer,
        timer: ActivityTimer,
    ) -> None:
        assert components.state is not None
        state, config, learner = components.state, components.job.config, components.job.learner
        context, user_requests = components.context, components.user_requests
        self._components, self._generation = components, generation
        self._mesh, self._state = mesh, state
        self._error_sync, self._client = error_sync, client
        self._checkpoint_manager = checkpoint_manager
        self._event_buffer, self._timer = event_buffer, timer
        strategy = config.strategy if components.fits_strategy else "ddp"
        if not components.fits_strategy and mesh.data.size > 1:
            event_buffer.warn(
                "The optimizer is not shown to update each parameter on its own, so "
                f"{config.strategy!r} could change its result. Every worker keeps all its state."
            )
        self._parallel = parallel = data_parallel_class(strategy, mesh.data.size, state.layout)(
            mesh,
            state.layout,
            state.optimizers.by_phase,
            state.strategy,
            deterministic=config.deterministic,
            arrival=state.gradient_order,
        )
        self._distributed_state = distributed_state = DistributedState(state, parallel)
        self._callbacks = callbacks = CallbackRunner(
            state, config, context, user_requests, error_sync, event_buffer, mesh
        )
        consistency_checker = ConsistencyChecker(
            state=state, parallel=parallel, error_sync=error_sync, event_buffer=event_buffer
        )
        self._state_sync = StateSync(
            components=components,
            state=state,
            distributed_state=distributed_state,
            peer_rpc=peer_rpc,
            parallel=parallel,
            error_sync=error_sync,
            callbacks=callbacks,
            checkpoint_manager=checkpoint_manager,
            event_buffer=event_buffer,
            first=generation.first,
        )
        every = config.spare_every if generation.replaceable and mesh.world.size > 1 else None
        needed = partial(_needs_replica, state, parallel)
        self._replication_timer = ReplicationTimer(every, state.progress, needed=needed)
        lockstep = components.lockstep and mesh.world.size > 1
        make_forward_backward = partial(
            components.build_forward_backward,
            state=state,
            parallel=parallel,
            error_sync=error_sync,
            consistency_checker=consistency_checker,
            user_step=components.user_step,
            batch_norm=components.build_batch_norm(parallel),
            learner=learner,
            seed=config.seed,
            lockstep=lockstep,
            deterministic_mode=DeterministicMode(
                config.deterministic and not lockstep, event_buffer
            ),
            planner=LossPlanner(event_buffer) if components.probes_loss else None,
            event_buffer=event_buffer,
        )
        self._train_step = TrainStep(
            state=state,
            parallel=parallel,
            make_forward_backward=make_forward_backward,
            consistency_checker=consistency_checker,
            error_sync=error_sync,
            callbacks=callbacks,
            review=UpdateReview(
                state, parallel, error_sync, config.callbacks, context, user_requests
            ),
            config=config,
            context=context,
            user_requests=user_requests,
            timer=timer,
            event_buffer=event_buffer,
        )
        assert components.job.files is not None
        run = client.resolve_files(components.job.files)
        self._resume_check = components.description and ResumeCheck(
            components.description,
            state,
            run,
            BatchSplitter(mesh.data.rank, mesh.data.size),
            error_sync,
            client.raise_if_replaced,
            event_buffer,
        )
        self._profiler = Profiler(
            config.profile, run, context.device, timer, event_buffer, client.raise_if_replaced
        )
        control_sync = ControlSync(
            state=state,
            parallel=parallel,
            error_sync=error_sync,
            callbacks=callbacks,
            checkpoint_manager=checkpoint_manager,
            distributed_state=distributed_state,
            replication_timer=self._replication_timer,
            early_stopping=StoppingEvaluator(config.early_stopping),
            control_client=client,
            user_requests=user_requests,
            event_buffer=event_buffer,
            timer=timer,
            profiler=self._profiler,
        )
        self._actions = ActionRunner(
            state=state,
            parallel=parallel,
            error_sync=error_sync,
            callbacks=callbacks,
            control_sync=control_sync,
            consistency_checker=consistency_checker,
            checkpoint_manager=checkpoint_manager,
            distributed_state=distributed_state,
            evaluator=components.build_evaluator(mesh, error_sync, client, timer),
            valid_loaders=[
                loader for loader in components.loaders.values() if loader is not state.loader
            ],
            monitor=config.monitor,
            context=context,
            control_client=client,
            event_buffer=event_buffer,
            waits_for_sweep=generation.pauses_after_rows,
        )
        is_tried = generation.first and not config.fast_dev_run
        early_validation = EarlyValidation(
            state=state,
            evaluator=self._actions.evaluator,
            control_sync=control_sync,
            loaders=self._actions.valid_loaders if is_tried else (),
            callbacks=config.callbacks,
            lockstep=lockstep,
            has_loop=config.loop is not None,
        )
        self._training = loop.Training(
            state, self._train_step, self._actions, control_sync, early_validation
        )

    def resume_from_survivors(self, carried: CarriedState) -> ResumeAttempt:
        """Try to resume from the training state in the workers' memory, after some join or leave.

        If that is impossible, every rank must call `start` with the result's `replica`, which names
        the in-memory snapshot to roll back to, if any.
        """
        if self._generation.first:
            return ResumeAttempt(has_resumed=False)
        rank_states = self._state_sync.all_gather_rank_states(carried)
        # A writer that was lost may have left the checkpoints unpruned.
        has_begun = not self._generation.announces_start or any(
            rank_state.workers for rank_state in rank_states
        )
        in_storage = self._error_sync.broadcast_result(
            partial(self._checkpoint_manager.scan_storage, prune=has_begun)
        )
        if (reason := rollback_reason(rank_states, in_storage)) is None:
            with use_context(self._components.context):
                self._state_sync.resume_from_survivors(rank_states, carried, in_storage)
            return ResumeAttempt(has_resumed=True)
        replica = choose_replica(rank_states, in_storage)
        loses_steps = (
            replica is None or replica.replica.snapshot.change_count != rank_states[0].change_count
        )
        if loses_steps and any(rank_state.workers for rank_state in rank_states):
            source = "in-memory replica" if replica else "checkpoint"
            self._event_buffer.note(f"{reason}: going back to the last {source}")
        return ResumeAttempt(has_resumed=False, replica=replica)

    def start(self, replica: ReplicaFallback | None) -> None:
        """Load the training state from `replica`, else from a checkpoint, else initialize it.

        `replica` names a snapshot in the workers' memory, to roll back to after a worker is lost.
        """
        job = self._components.job
        source = None if job.start_from is None else self._client.resolve_files(job.start_from)
        self._components.place_frozen(self._mesh)  # The check compares their weights.
        if self._resume_check and self._generation.announces_start and replica is None:
            self._resume_check.check()
        with use_context(self._components.context):
            if replica is None:
                self._state_sync.start(source, job.new_data)
            else:
                self._state_sync.restore_replica(replica)

    def run(self, carried: CarriedState) -> JobFinished:
        """Train until the run stops, and return its result.

        Raises `RegroupError` if workers are to join or leave, after preserving the training state
        for the next set of workers.
        """
        state, progress = self._state, self._state.progress
        is_recovering = not self._generation.first
        self._components.connect_loaders(self._mesh, self._error_sync, is_recovering)
        state.loader.broadcast_fingerprints(self._mesh.world)
        self._mesh.world.barrier()  # All ranks have the state, so `handover` can be freed.
        carried.workers, carried.handover = self._mesh.world.size, None
        with use_context(self._components.context):
            if self._generation.first:
                self._train_step.seek_data()
            else:  # The steps since the last checkpoint are saved if the data cannot go on.
                self._error_sync.run_saving_on_failure(
                    self._train_step.seek_data, self._actions.save_if_consistent, self._event_buffer
                )
        if self._resume_check:
            self._check_reloaded_frozen(self._resume_check)
            self._resume_check.record(is_starting=self._generation.announces_start)
        self._replication_timer.restart(0.0)
        if not self._generation.first:
            self._replication_timer.expire()
        if self._generation.announces_start:
            self._announce_start()
        state.history.report_all()
        state.clock.check_units(state.optimizers, self._event_buffer.warn)
        with use_context(self._components.context), self._timer("computing"):
            try:
                stop = self._error_sync.run_saving_on_failure(
                    self._train, self._actions.save_if_consistent, self._event_buffer
                )
            except RegroupError as regroup:
                self._hand_over(carried, regroup.save_first)
                raise
            except (GroupBrokenError, WorkerExitError):
                self._callbacks.resolve_locally()
                raise
            finally:
                self._profiler.close()
                self._train_step.close_data()
                self._parallel.close()
        weights = self._final_weights() if self._components.job.returns_weights else None
        return JobFinished(
            stop=stop,
            change_count=progress.change_count,
            steps=progress.step,
            epochs=progress.epoch,
            history=state.history.rows,
            callback_states=self._components.callback_states(),
            weights=weights,
            extra_state=state.extra_state.state_dict() if weights else None,
        )

    def _hand_over(self, carried: CarriedState, save_first: bool) -> None:
        """Preserve the training state for the next set of workers, before workers join or leave.

        Each rank gathers the whole state into `carried`. A sharded model's state would not fit, so
        each shard is copied to a peer's memory instead. With `save_first`, or if that copy is not
        made, a checkpoint is saved too.
        """
        sharded = self._state.layout.needs_group
        if not sharded:
            carried.handover = self._distributed_state.gather_state_dict(to_all=True)
        if save_first:
            self._actions.save_if_consistent()
        if sharded and not self._checkpoint_manager.replicate(
            self._distributed_state, self._client.is_leaving
        ):
            self._actions.save_if_consistent()

    def _final_weights(self) -> dict[str, Any] | None:
        """Return the trained weights for the caller, or None if a checkpoint will supply them.

        For a sharded model this is a collective that all-gathers the weights.
        """
        components, layout = self._components, self._state.layout
        if not layout.is_sharded:
            return self._state.weights.published_state_dict()
        weight_bytes = sum(
            math.prod(layout.full_shape(p)) * p.itemsize for p in components.model.parameters()
        )
        # Under torchrun every rank returns a `Result`, and some may not see the storage.
        must_gather = components.borrowed and (
            weight_bytes <= SMALL_WEIGHTS or components.job.learner.model is components.model
        )
        if components.job.config.checkpoints is not None and not must_gather:
            return None
        return layout.all_gather_weights(
            self._state.weights.published_state_dict(),
            keep=components.borrowed or self._mesh.world.rank == 0,
        )

    def _train(self) -> StopRequest:
        """Set up gradient all-reduce buckets, run the training loop, and return why it stopped.

        The ranks first compare checksums of the model's buffers, to choose the large ones to treat
        as constant, which need not be copied in each optimizer step.
        """
        self._error_sync.restore_earlier_failure()
        if not self._components.job.config.deterministic:  # That mode restores the buffers itself.
            self._state.buffers.choose_constant_buffers(self._mesh.world)
        self._train_step.sync_buckets()
        return loop.run_loop(self._training, self._components.job.config.loop)

    def _check_reloaded_frozen(self, resume_check: ResumeCheck) -> None:
        """After a recovery, save the run and raise if a frozen module's files have changed."""
        loaded = self._components.frozen_from_files
        if loaded and not self._generation.first:
            with use_context(self._components.context):
                self._error_sync.run_saving_on_failure(
                    partial(resume_check.check_reloaded, loaded),
                    self._actions.save_if_consistent,
                    self._event_buffer,
                )

    def _announce_start(self) -> None:
        """Send the driver the events that announce the run's start and its optimizer settings.

        Also warns if the way the data is split among workers leaves some idle, or defeats
        `deterministic=True`.
        """
        job, loader, model = self._components.job, self._state.loader, self._state.model
        world, data = self._mesh.world, self._mesh.data
        assert job.files is not None
        sizes = {p: math.prod(self._state.layout.full_shape(p)) for p in model.parameters()}
        transport = f", {world.transport}" if world.size > 1 else ""
        started = RunStarted(
            name=job.files.name,
            step=self._state.progress.step,
            epochs=job.config.epochs,
            workers=world.size,
            peers=self._mesh.peers.size,
            device=self._components.context.device.type + transport,
            batch_size=loader.batch_size,
            model=type(model).__name__,
            parameters=sum(sizes.values()),
            trainable=sum(size for p, size in sizes.items() if p.requires_grad),
        )
        self._event_buffer.announce(SettingsResolved(settings=self._state.optimizers.describe()))
        self._event_buffer.announce(started)
        if job.config.deterministic and loader.is_presharded:
            text = "This data decides its own split, so other worker counts will give other bits"
            self._event_buffer.note(text, "WARNING")
        if (
            not (loader.is_presharded or loader.sliceable)
            and data.size > job.learner.grad_accumulation
        ):
            text = "The batches arrive collated and cannot be split, so some workers sit idle"
            self._event_buffer.note(
                f"{text}. Use rt.Shards, or raise grad_accumulation.", "WARNING"
            )


def _needs_replica(state: TrainState, parallel: DataParallel) -> bool:
    """Return whether each worker's state must be backed up in a peer's memory.

    That is so if a worker may hold state that no other has, such as an optimizer shard, unless the
    data could not resume from a backup.
    """
    if state.loader.resumes_only_between_epochs:
        return False
    has_local_state = state.loader.is_presharded or state.worker_state.in_use
    return parallel.shards_optimizer_state or (has_local_state and parallel.survives_worker_loss)
