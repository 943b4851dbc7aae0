"""One generation of a `fit`: puts the training together, joins the others, and runs the loop."""

from __future__ import annotations

from functools import partial

from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.group import Group
from raytrainer.control.coordinator import Stop
from raytrainer.control.early_stopping import Judge
from raytrainer.parallel.choose import parallelism
from raytrainer.record.events import RunStarted
from raytrainer.record.outbox import Outbox
from raytrainer.record.system import Activity
from raytrainer.state.saving import Saver
from raytrainer.training import loop
from raytrainer.training.audit import Audit
from raytrainer.training.context import entered
from raytrainer.training.duties import Duties
from raytrainer.training.faults import Faults, LeavingError
from raytrainer.training.hooks import Hooks
from raytrainer.training.link import WorkerLink
from raytrainer.training.meeting import Meetings, RegroupError
from raytrainer.training.pieces import Pieces
from raytrainer.training.rigor import Rigor
from raytrainer.training.step import Stepper
from raytrainer.worker.build import Build
from raytrainer.worker.job import Finished, Generation
from raytrainer.worker.joining import Joining, Memory, why_go_back


class Fitting:
    def __init__(
        self,
        build: Build,
        generation: Generation,
        group: Group,
        faults: Faults,
        saver: Saver,
        link: WorkerLink,
        outbox: Outbox,
        activity: Activity,
    ) -> None:
        assert build.state is not None
        state, plan, learner = build.state, build.job.plan, build.job.learner
        context, inbox = build.context, build.inbox
        self._build, self._generation, self._group, self._state = build, generation, group, state
        self._faults, self._saver, self._link = faults, saver, link
        self._outbox, self._activity = outbox, activity
        strategy = plan.strategy if state.separable else "ddp"
        if not state.separable and group.size > 1:
            outbox.warn(
                "The optimizer is not shown to update each parameter on its own, so "
                f"{plan.strategy!r} could change its result. Every worker keeps all its state."
            )
        self._parallel = parallel = parallelism(strategy, group.size)(
            group,
            state.model,
            state.optimization.optimizers,
            state.strategy,
            device=context.device,
            deterministic=plan.deterministic,
            arrival=state.arrival,
        )
        self._hooks = hooks = Hooks(state, plan, context, inbox, faults)
        audit = Audit(state=state, parallel=parallel, faults=faults, outbox=outbox)
        self._joining = Joining(
            state=state, parallel=parallel, faults=faults, hooks=hooks, saver=saver
        )
        lockstep = build.lockstep and group.size > 1
        self._pieces = Pieces(
            state=state,
            parallel=parallel,
            faults=faults,
            audit=audit,
            forward=build.forward,
            learner=learner,
            context=context,
            inbox=inbox,
            activity=activity,
            outbox=outbox,
            seed=plan.seed,
            lockstep=lockstep,
            rigor=Rigor(plan.deterministic and not lockstep, outbox),
        )
        stepper = Stepper(
            state=state,
            parallel=parallel,
            pieces=self._pieces,
            audit=audit,
            faults=faults,
            hooks=hooks,
            outbox=outbox,
            device=context.device,
            seed=plan.seed,
            clip_norm=learner.clip_norm,
        )
        meetings = Meetings(
            state=state,
            parallel=parallel,
            faults=faults,
            hooks=hooks,
            saver=saver,
            judge=Judge(plan.early_stopping),
            link=link,
            inbox=inbox,
            outbox=outbox,
            activity=activity,
        )
        self._duties = Duties(
            state=state,
            parallel=parallel,
            faults=faults,
            hooks=hooks,
            meetings=meetings,
            audit=audit,
            saver=saver,
            evaluator=build.evaluator(group, faults, link, activity),
            valid=build.feeds.get("valid"),
            monitor=plan.monitor,
            context=context,
            link=link,
            outbox=outbox,
            gated=generation.gated,
        )
        self._training = loop.Training(state, stepper, self._duties, meetings)

    def take_over(self, memory: Memory) -> bool:
        """Go on from the survivors' state. False, on all, if they must `start` instead."""
        if self._generation.first:
            return False
        standings = self._joining.compare(memory)
        # A writer that was lost may have left the checkpoints unpruned.
        begun = not self._generation.announce or any(each.workers for each in standings)
        in_storage = self._faults.on_first(partial(self._saver.survey, prune=begun))
        if (why := why_go_back(standings, in_storage)) is None:
            with entered(self._build.context):
                self._joining.take_over(standings, memory, in_storage)
        elif any(each.workers for each in standings):
            self._outbox.note(f"{why}: going back to the last checkpoint")
        return why is None

    def start(self) -> None:
        job = self._build.job
        source = None if job.start_from is None else self._link.reach(job.start_from)
        with entered(self._build.context):
            self._joining.start(source, job.new_data)

    def run(self, memory: Memory) -> Finished:
        state, at = self._state, self._state.position
        self._build.split_feeds(self._generation, self._group, self._faults)
        self._group.gather(None)  # All have the state, so nobody needs the handover again.
        memory.workers, memory.handover = self._group.size, None
        if not state.feed.resumable and not at.trained:
            state.restart_epoch()
        with entered(self._build.context):
            self._pieces.seek()
        if self._generation.announce:
            self._announce()
        state.history.announce()
        with entered(self._build.context), self._activity("computing"):
            try:
                stop = self._faults.saving(
                    self._train, self._duties.save_as_it_stands, self._outbox
                )
            except RegroupError as regroup:
                memory.handover = state.capture(self._parallel, everywhere=True)
                if regroup.parting:
                    self._duties.save_as_it_stands()
                raise
            except (GroupBrokenError, LeavingError):
                self._hooks.abandon()
                raise
            finally:
                self._pieces.close()
                self._parallel.close()
        return Finished(
            stop=stop,
            progress=at.progress,
            steps=at.step,
            epochs=at.epoch,
            history=state.history.rows,
            weights=state.weights(),
        )

    def _train(self) -> Stop:
        self._faults.recall()
        self._state.rest_buffers(self._group)
        self._pieces.lay_out()
        return loop.run(self._training, self._build.job.plan.loop)

    def _announce(self) -> None:
        job, feed, group, model = self._build.job, self._state.feed, self._group, self._state.model
        assert job.files is not None
        parameters = list(model.parameters())
        transport = f", {group.transport}" if group.size > 1 else ""
        started = RunStarted(
            name=job.files.name,
            step=self._state.position.step,
            epochs=job.plan.epochs,
            workers=group.size,
            device=self._build.context.device.type + transport,
            batch_size=feed.batch_size,
            model=type(model).__name__,
            parameters=sum(parameter.numel() for parameter in parameters),
            trainable=sum(p.numel() for p in parameters if p.requires_grad),
        )
        self._outbox.announce(started)
        if job.plan.deterministic and feed.own_split:
            text = "This data decides its own split, so other worker counts will give other bits"
            self._outbox.note(text, "WARNING")
        if not (feed.own_split or feed.sliceable) and group.size > job.learner.grad_accumulation:
            text = "The batches arrive collated and cannot be split, so some workers sit idle"
            self._outbox.note(f"{text}. Use rt.Shards, or raise grad_accumulation.", "WARNING")
