"""One generation of a `fit`: puts the training together, joins the others, and runs the loop."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.replication import ReplicationTimer
from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import StoppingEvaluator
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.factory import parallelism
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.runtime.builder import Components
from raytrainer.runtime.job import SMALL_WEIGHTS, Generation, JobFinished
from raytrainer.runtime.resume_check import ResumeCheck
from raytrainer.runtime.state_sync import (
    CarriedState,
    ReplicaFallback,
    StateSync,
    fallback,
    why_go_back,
)
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import RunStarted, SettingsResolved
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import loop
from raytrainer.train.actions import ActionRunner
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.consistency import ConsistencyChecker
from raytrainer.train.context import entered
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import ControlSync, RegroupError
from raytrainer.train.errors import ErrorSync, WorkerExitError
from raytrainer.train.forward_backward import DeterministicMode
from raytrainer.train.loss_planner import LossPlanner
from raytrainer.train.profiler import Profiler
from raytrainer.train.step import TrainStep


class FitSession:
    def __init__(
        self,
        build: Components,
        generation: Generation,
        mesh: Mesh,
        faults: ErrorSync,
        saver: CheckpointManager,
        board: PeerRpc,
        link: ControlClient,
        outbox: EventBuffer,
        activity: ActivityTimer,
    ) -> None:
        assert build.state is not None
        state, plan, learner = build.state, build.job.plan, build.job.learner
        context, inbox = build.context, build.inbox
        self._build, self._generation, self._mesh, self._state = build, generation, mesh, state
        self._faults, self._saver, self._link = faults, saver, link
        self._outbox, self._activity = outbox, activity
        strategy = plan.strategy if build.fits_strategy else "ddp"
        if not build.fits_strategy and mesh.data.size > 1:
            outbox.warn(
                "The optimizer is not shown to update each parameter on its own, so "
                f"{plan.strategy!r} could change its result. Every worker keeps all its state."
            )
        self._parallel = parallel = parallelism(strategy, mesh.data.size)(
            mesh,
            state.sharding,
            state.optimization.by_phase,
            state.strategy,
            deterministic=plan.deterministic,
            arrival=state.arrival,
        )
        self._distributed_state = distributed_state = DistributedState(state, parallel)
        self._hooks = hooks = CallbackRunner(state, plan, context, inbox, faults, outbox, mesh)
        audit = ConsistencyChecker(state=state, parallel=parallel, faults=faults, outbox=outbox)
        self._joining = StateSync(
            build=build,
            state=state,
            distributed_state=distributed_state,
            board=board,
            parallel=parallel,
            faults=faults,
            hooks=hooks,
            saver=saver,
            outbox=outbox,
            first=generation.first,
        )
        every = plan.spare_every if generation.replaceable and mesh.world.size > 1 else None
        needed = partial(_needs_replica, state, parallel)
        self._spares = ReplicationTimer(every, state.position, needed=needed)
        lockstep = build.lockstep and mesh.world.size > 1
        make_work = partial(
            build.work,
            state=state,
            parallel=parallel,
            faults=faults,
            audit=audit,
            forward=build.forward,
            batch_norm=build.batch_norm(parallel),
            learner=learner,
            seed=plan.seed,
            lockstep=lockstep,
            rigor=DeterministicMode(plan.deterministic and not lockstep, outbox),
            planner=LossPlanner(outbox) if build.probes else None,
            event_buffer=outbox,
        )
        self._train_step = TrainStep(
            state=state,
            parallel=parallel,
            make_forward_backward=make_work,
            consistency=audit,
            error_sync=faults,
            callbacks=hooks,
            config=plan,
            context=context,
            user_requests=inbox,
            timer=activity,
            event_buffer=outbox,
        )
        assert build.job.files is not None
        run = link.reach(build.job.files)
        self._resumption = build.described and ResumeCheck(
            build.described,
            state,
            run,
            BatchSplitter(mesh.data.rank, mesh.data.size),
            faults,
            link.guard,
            outbox,
        )
        self._profiler = Profiler(plan.profile, run, context.device, activity, outbox, link.guard)
        meetings = ControlSync(
            state=state,
            parallel=parallel,
            faults=faults,
            hooks=hooks,
            saver=saver,
            distributed_state=distributed_state,
            spares=self._spares,
            judge=StoppingEvaluator(plan.early_stopping),
            link=link,
            inbox=inbox,
            outbox=outbox,
            activity=activity,
            profiler=self._profiler,
        )
        self._duties = ActionRunner(
            state=state,
            parallel=parallel,
            faults=faults,
            hooks=hooks,
            meetings=meetings,
            audit=audit,
            saver=saver,
            distributed_state=distributed_state,
            evaluator=build.evaluator(mesh, faults, link, activity),
            valid=[feed for feed in build.feeds.values() if feed is not state.feed],
            monitor=plan.monitor,
            context=context,
            link=link,
            outbox=outbox,
            gated=generation.gated,
        )
        self._training = loop.Training(state, self._train_step, self._duties, meetings)

    def take_over(self, memory: CarriedState) -> bool | ReplicaFallback:
        """Go on from the survivors' state. Else, on all, what they must `start` from."""
        if self._generation.first:
            return False
        standings = self._joining.all_gather_rank_states(memory)
        # A writer that was lost may have left the checkpoints unpruned.
        begun = not self._generation.announce or any(each.workers for each in standings)
        in_storage = self._faults.broadcast_result(partial(self._saver.scan_storage, prune=begun))
        if (why := why_go_back(standings, in_storage)) is None:
            with entered(self._build.context):
                self._joining.take_over(standings, memory, in_storage)
            return True
        to = fallback(standings, in_storage)
        loses = to is None or to.spare.label.progress != standings[0].progress
        if loses and any(each.workers for each in standings):
            self._outbox.note(
                f"{why}: going back to the last {'spare copy' if to else 'checkpoint'}"
            )
        return to or False

    def start(self, to: ReplicaFallback | None) -> None:
        job = self._build.job
        source = None if job.start_from is None else self._link.reach(job.start_from)
        if self._resumption and self._generation.announce and to is None:
            self._resumption.check()
        with entered(self._build.context):
            if to is None:
                self._joining.start(source, job.new_data)
            else:
                self._joining.go_back(to)

    def run(self, memory: CarriedState) -> JobFinished:
        state, at = self._state, self._state.position
        self._build.connect_feeds(self._mesh, self._faults, not self._generation.first)
        state.feed.broadcast_fingerprints(self._mesh.data)
        self._mesh.world.barrier()  # All have the state, so nobody needs the handover again.
        memory.workers, memory.handover = self._mesh.world.size, None
        with entered(self._build.context):
            if self._generation.first:
                self._train_step.seek_data()
            else:  # The steps since the last checkpoint are saved if the data cannot go on.
                self._faults.saving(
                    self._train_step.seek_data, self._duties.save_as_it_stands, self._outbox
                )
        if self._resumption:
            self._resumption.record(is_starting=self._generation.announce)
        self._spares.restart(0.0)
        if not self._generation.first:
            self._spares.hurry()
        if self._generation.announce:
            self._announce()
        state.history.announce()
        state.clock.check_units(state.optimization, self._outbox.warn)
        with entered(self._build.context), self._activity("computing"):
            try:
                stop = self._faults.saving(
                    self._train, self._duties.save_as_it_stands, self._outbox
                )
            except RegroupError as regroup:
                self._hand_over(memory, regroup.parting)
                raise
            except (GroupBrokenError, WorkerExitError):
                self._hooks.abandon()
                raise
            finally:
                self._profiler.close()
                self._train_step.close_data()
                self._parallel.close()
        return JobFinished(
            stop=stop,
            progress=at.progress,
            steps=at.step,
            epochs=at.epoch,
            history=state.history.rows,
            weights=self._weights() if self._build.job.returns_weights else None,
        )

    def _hand_over(self, memory: CarriedState, parting: bool) -> None:
        """No worker could hold all of a sharded model, so that goes by a spare copy."""
        sharded = self._state.sharding.needs_group
        if not sharded:
            memory.handover = self._distributed_state.gather_state_dict(to_all=True)
        if parting:
            self._duties.save_as_it_stands()
        if sharded and not self._saver.replicate(self._distributed_state, self._link.leaving):
            self._duties.save_as_it_stands()

    def _weights(self) -> dict[str, Any] | None:
        """A sharded model is put together only where no checkpoint would give it to the caller."""
        build, sharding = self._build, self._state.sharding
        if not sharding.is_split:
            return self._state.weights.published_state_dict()
        size = sum(math.prod(sharding.shape(p)) * p.itemsize for p in build.model.parameters())
        # Under a launcher every worker is a caller, and may not see the storage.
        wanted = build.borrowed and (
            size <= SMALL_WEIGHTS or build.job.learner.model is build.model
        )
        if build.job.plan.checkpoints is not None and not wanted:
            return None
        return sharding.all_gather_weights(
            self._state.weights.published_state_dict(),
            keep=build.borrowed or self._mesh.world.rank == 0,
        )

    def _train(self) -> StopRequest:
        self._faults.recall()
        if not self._build.job.plan.deterministic:  # That restores buffers after each microbatch.
            self._state.buffers.sync_constant_buffers(self._mesh.data)
        self._train_step.sync_layout()
        return loop.run(self._training, self._build.job.plan.loop)

    def _announce(self) -> None:
        job, feed, model = self._build.job, self._state.feed, self._state.model
        world, data = self._mesh.world, self._mesh.data
        assert job.files is not None
        sizes = {p: math.prod(self._state.sharding.shape(p)) for p in model.parameters()}
        transport = f", {world.transport}" if world.size > 1 else ""
        started = RunStarted(
            name=job.files.name,
            step=self._state.position.step,
            epochs=job.plan.epochs,
            workers=world.size,
            device=self._build.context.device.type + transport,
            batch_size=feed.batch_size,
            model=type(model).__name__,
            parameters=sum(sizes.values()),
            trainable=sum(size for p, size in sizes.items() if p.requires_grad),
        )
        self._outbox.announce(SettingsResolved(settings=self._state.optimization.described()))
        self._outbox.announce(started)
        if job.plan.deterministic and feed.is_presharded:
            text = "This data decides its own split, so other worker counts will give other bits"
            self._outbox.note(text, "WARNING")
        if not (feed.is_presharded or feed.sliceable) and data.size > job.learner.grad_accumulation:
            text = "The batches arrive collated and cannot be split, so some workers sit idle"
            self._outbox.note(f"{text}. Use rt.Shards, or raise grad_accumulation.", "WARNING")


def _needs_replica(state: TrainState, parallel: DataParallel) -> bool:
    """Whether a worker may hold something that an in-memory replica would keep from being lost."""
    own = state.feed.is_presharded or state.worker_state.in_use
    return parallel.spreads_state or (own and parallel.survives_loss)
