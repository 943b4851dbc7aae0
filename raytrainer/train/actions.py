"""Does what the agenda says is owed. Every worker makes the same calls.

Each duty ends its collectives before it changes the state, and is struck off with that change.
So a lost worker leaves it either done or still owed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.control.early_stopping import Monitor, Row, rows_for_sweep
from raytrainer.control.pending_actions import PendingAction
from raytrainer.data.loader import StepLoader
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.metrics.accumulator import ComputedMetrics, validation_set_of
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import TrainState
from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.consistency import ConsistencyChecker
from raytrainer.train.context import Context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import ControlSync
from raytrainer.train.errors import ErrorSync
from raytrainer.train.evaluation import Evaluator, all_reduce_metrics


@dataclass(kw_only=True)
class ActionRunner:
    """`gated`: somebody judges each row of the history before the run goes on."""

    state: TrainState
    parallel: DataParallel
    faults: ErrorSync
    hooks: CallbackRunner
    meetings: ControlSync
    audit: ConsistencyChecker
    saver: CheckpointManager
    distributed_state: DistributedState
    evaluator: Evaluator
    valid: Sequence[StepLoader]
    monitor: Monitor
    context: Context
    link: ControlClient
    outbox: EventBuffer
    gated: bool

    def catch_up(self) -> None:
        """All that waits for no call of the loop's."""
        agenda = self.state.agenda
        while duty := agenda.next_automatic(has_monitor_value=self.monitor.metric in self._row):
            match duty:
                case PendingAction.PLATEAU:
                    self._step_plateaus()
                case PendingAction.END_EPOCH:
                    self._end_epoch()
                case PendingAction.EARLY_STOPPING:
                    self.meetings.sync_decision()
                    agenda.mark_done(duty)
                case _:
                    self.hooks.run(duty)
                    self.meetings.sync_hooks_and_errors()

    def pass_turn(self, *, leaving: bool = False) -> None:
        """The loop goes on from its chance to validate, whether or not it took it."""
        stopping = self.meetings.stop is not None
        self.state.agenda.on_turn_passed(self.state.position, stopping=stopping, leaving=leaving)
        self.catch_up()

    def after_step(self) -> None:
        """Its hook is settled by the next vote or meeting, so this waits for nobody."""
        if self.state.agenda.is_pending(PendingAction.STEP_HOOK) and not self.hooks.is_tentative:
            self.hooks.run(PendingAction.STEP_HOOK)

    def start_training(self) -> None:
        state, at = self.state, self.state.position
        self.meetings.sync_hooks_and_errors()
        self.outbox.announce(
            ev.SplitStarted(
                split="train",
                epoch=at.epoch + 1,
                step=at.step,
                done=at.epoch_steps,
                total=state.clock.epoch_steps or at.learnt_steps,
                run_total=state.clock.total_steps,
            )
        )

    def end_training(self) -> None:
        self.meetings.sync_hooks_and_errors()
        if self.state.position.trained:
            self._announce_end("train", self._all_reduce_train_metrics())

    def validate(self) -> None:
        """It stays owed if the pass is broken off."""
        state, at = self.state, self.state.position
        self.context.epoch, self.context.step = at.last_epoch, at.step
        train_values = self._all_reduce_train_metrics()
        self.sync_weights()
        computed, take_state_back = None, state.worker_state.mark()
        try:
            with state.weights.published():
                computed = self._measure_all()
        finally:
            if computed is None:
                take_state_back()
        source = state.feed.source
        if source and not at.trained and any(source.shares_epochs(f.source) for f in self.valid):
            with self.faults.held("in set_epoch"):
                source.set_epoch(at.epoch)
        if computed is not None:
            with state.changing():
                state.history.write(at, train_values | computed.values)
                state.remembered.update(computed.memory)
                at.validated = at.step
                state.agenda.on_validated(at)
            self._announce_end("valid", computed.values)

    def sync_weights(self) -> None:
        """Make sure that all workers have the same weights."""
        self.parallel.sync_weights(self.state.position.step)
        self.audit.sync_replicas_if_changed()

    def check_effects(self) -> None:
        """Refuse a run that is about to finish without having trained or measured anything."""
        effects, stop = self.state.effects, self.meetings.stop
        if stop is None or stop.status in ("completed", "early_stopped"):
            everyones = self.faults.sync_errors(effects.state_dict())
            with self.faults.held():
                effects.check(everyones)
            self.faults.sync_errors()

    def add_last_row(self) -> None:
        """For a run without validation that completes within an epoch."""
        state, at = self.state, self.state.position
        if not self.valid and at.epoch_steps and not self._row:
            values = self._all_reduce_train_metrics()
            with state.changing():
                state.history.write(at, values)

    def save(self) -> None:
        agenda = self.state.agenda
        if self.saver.needs_save(self.state.position.progress):
            self.meetings.sync_hooks_and_errors()
            self.sync_weights()
            self.saver.save(
                self.distributed_state, is_required=agenda.is_pending(PendingAction.SAVE)
            )
        agenda.mark_done(PendingAction.SAVE, PendingAction.TIMED_SAVE)

    def save_and_wait(self) -> None:
        self.save()
        self.saver.wait()
        self.meetings.sync_hooks_and_errors()

    def store_record(self) -> None:
        self.faults.broadcast_result(self.saver.store_record, "in a save")

    def report(self) -> None:
        """Hand the last row, with its checkpoint, to whoever judges this run."""
        state, at = self.state, self.state.position
        if self.gated and state.agenda.is_pending(PendingAction.REPORT):
            self.save_and_wait()
            rows = rows_for_sweep(state.history.rows)
            paused = ev.TrialPaused(
                row=dict(rows[-1]), number=len(rows), folder=self.saver.newest_folder
            )
            self.link.report(paused)
            if self.meetings.stop is None and not state.agenda.is_finished(at):
                self.outbox.announce(paused)
                self.outbox.flush()
                self.meetings.sync_decision(paused_at=at.step)
        state.agenda.mark_done(PendingAction.REPORT)

    def save_as_it_stands(self) -> None:
        """Only if the state is whole on all. What is owed is saved as owed."""
        state = self.state
        self.hooks.abandon()
        told = self.parallel.mesh.world.all_gather_object(
            (
                state.whole,
                self.saver.needs_save(state.position.progress),
                state.tally.has_lost_updates,
            )
        )
        whole, lacking, lossy = zip(*told, strict=True)
        if not all(whole) or state.phases.done:
            what = "A step" if all(whole) else "An update or a hook"
            text = f"{what} is left half done, so the state is not saved"
            self.outbox.note(text, "WARNING")
        elif any(lacking):
            state.position.partial |= any(lossy)
            self.sync_weights()
            self.saver.save(self.distributed_state, is_required=False)
        self.saver.wait()

    @property
    def _row(self) -> Row:
        return self.state.history.row_at(self.state.position.step)

    def _measure_all(self) -> ComputedMetrics | None:
        """The first set's values are also under `valid/` alone."""
        state, values, memory = self.state, dict[str, float](), dict[str, Any]()
        for feed in self.valid:
            if (
                own := self.evaluator.measure(feed, state.clock.total_steps, state.remembered)
            ) is None:
                return None
            if feed is self.valid[0]:
                values = {f"valid{k.removeprefix(feed.name)}": v for k, v in own.values.items()}
                sets = set(self.evaluator.sets)
                values = {k: v for k, v in values.items() if not validation_set_of(k, sets)}
            values |= own.values
            memory |= own.memory
        for feed in self.valid:
            feed.end_eval_pass()
        return ComputedMetrics(values, memory)

    def _step_plateaus(self) -> None:
        state, optimization = self.state, self.state.optimization
        with self.faults.held("in the scheduler"):
            optimization.step_plateaus(self._row[self.monitor.metric])
            state.agenda.mark_done(PendingAction.PLATEAU)
            state.position.progress += optimization.has_plateaus
        if optimization.has_plateaus:
            self.meetings.sync_hooks_and_errors()

    def _end_epoch(self) -> None:
        state, at = self.state, self.state.position
        self.meetings.sync_hooks_and_errors()
        values = self._all_reduce_train_metrics()
        with state.changing():
            row = state.history.write(at, values)
            at.epoch, at.learnt_steps = at.epoch + 1, at.epoch_steps
            at.restart_epoch()
            state.phases.restart_epoch()
            state.tally.reset()
            state.agenda.on_epoch_ended(at)
        self.outbox.announce(ev.EpochEnded(epoch=at.epoch, step=at.step, metrics=dict(row)))

    def _all_reduce_train_metrics(self) -> Row:
        """The train metrics of the epoch so far. Once merged, no lost worker can take any."""
        state, at = self.state, self.state.position
        if (values := state.last_step.train_values) is None:
            mesh, known = self.parallel.mesh, state.remembered
            values, memory, objects = all_reduce_metrics(
                mesh, self.faults, state.tally, "train", known
            )
            partial: Row = {"partial": list(objects)} if at.partial and objects else {}
            loss = {} if (mean := at.mean_loss()) is None else {"train/loss": mean}
            with state.changing():
                state.last_step.train_values = values = (
                    loss | state.phases.mean_losses() | values | partial
                )
                state.remembered.update(memory)
        return values

    def _announce_end(self, split: str, values: Row) -> None:
        at = self.state.position
        event = ev.SplitEnded(split=split, epoch=at.last_epoch, step=at.step, metrics=dict(values))
        self.outbox.announce(event)
