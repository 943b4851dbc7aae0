"""Runs the actions between steps: hooks, validation, the end of an epoch, saves and reports.

Each action finishes its collectives before it changes the `TrainState`, and is marked done as part
of that change. A lost worker therefore leaves an action either done or still pending.

A control sync is the collective in which all ranks get the coordinator's decision, such as to stop.
A step status is the record that the ranks all-reduce with each step's gradients.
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
from raytrainer.train.context import Context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.control_sync import ControlSync
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.evaluation import Evaluator
from raytrainer.train.metric_sync import all_reduce_metrics
from raytrainer.train.rank_consistency import ConsistencyChecker


@dataclass(kw_only=True)
class ActionRunner:
    """Runs what is due between training steps: callback hooks, validation, epoch ends and saves.

    Every rank must make the same calls.

    Attributes:
        waits_for_sweep: The run is a trial of a hyperparameter sweep, and pauses after each row of
            its metrics history until the sweep lets it go on.
    """

    state: TrainState
    parallel: DataParallel
    error_sync: ErrorSync
    callbacks: CallbackRunner
    control_sync: ControlSync
    consistency_checker: ConsistencyChecker
    checkpoint_manager: CheckpointManager
    distributed_state: DistributedState
    evaluator: Evaluator
    valid_loaders: Sequence[StepLoader]
    monitor: Monitor
    context: Context
    control_client: ControlClient
    event_buffer: EventBuffer
    waits_for_sweep: bool

    def run_automatic_actions(self) -> None:
        """Run any due hooks, `ReduceLROnPlateau` steps, epoch end and early-stopping check.

        These run between steps by themselves, whereas the training loop must ask to validate or
        save.
        """
        pending_actions = self.state.pending_actions
        while action := pending_actions.next_automatic(
            has_monitor_value=self.monitor.metric in self._current_row
        ):
            match action:
                case PendingAction.PLATEAU:
                    self._step_plateaus()
                case PendingAction.END_EPOCH:
                    self._end_epoch()
                case PendingAction.EARLY_STOPPING:
                    self.control_sync.sync_decision()
                    pending_actions.mark_done(action)
                case _:
                    self.callbacks.run(action)
                    self.control_sync.sync_hooks_and_errors()

    def leave_validation_point(self, *, leaving: bool = False) -> None:
        """Run the due callback hooks, and end the epoch if its data has run out.

        Call this once the training loop has had its chance to validate at the current step.
        `leaving` says that the loop function has returned.
        """
        stopping = self.control_sync.stop is not None
        self.state.pending_actions.on_loop_resumed(
            self.state.progress, stopping=stopping, leaving=leaving
        )
        self.run_automatic_actions()

    def after_step(self) -> None:
        """Step the learning rate schedulers and call `on_step_end`, at most once per training step.

        This does not wait for the other ranks. They learn whether the hook succeeded everywhere
        from the next gradient all-reduce, or the next exchange with the coordinator.
        """
        if (
            self.state.pending_actions.is_pending(PendingAction.STEP_HOOK)
            and not self.callbacks.is_tentative
        ):
            self.callbacks.run(PendingAction.STEP_HOOK)

    def begin_steps(self) -> None:
        """Call `on_epoch_start` if it is due, and tell the loggers that steps are about to run.

        This first raises on all ranks if any rank has recorded an error, so it is a collective.
        """
        state, progress = self.state, self.state.progress
        self.control_sync.sync_hooks_and_errors()
        self._run_hook_if_due(PendingAction.EPOCH_START_HOOK)
        self.event_buffer.announce(
            ev.SplitStarted(
                split="train",
                epoch=progress.epoch + 1,
                step=progress.step,
                done=progress.epoch_steps,
                total=state.clock.epoch_steps or progress.last_epoch_steps,
                run_total=state.clock.total_steps,
            )
        )

    def end_steps(self) -> None:
        """Send the loggers the epoch's train metrics, if the epoch's data has run out.

        Call this when `Training.train` stops taking steps. This is a collective, which raises on
        all ranks if any has failed.
        """
        self.control_sync.sync_hooks_and_errors()
        if self.state.progress.is_data_exhausted:
            self._announce_end("train", self._all_reduce_train_metrics())

    def validate(self) -> None:
        """Evaluate every validation set and write the metrics to the history. This is a collective.

        The validation stays pending if it is interrupted.
        """
        state, progress = self.state, self.state.progress
        self.context.epoch, self.context.step = progress.last_epoch, progress.step
        train_values = self._all_reduce_train_metrics()
        self.sync_weights()
        computed, roll_back_state = None, state.worker_state.snapshot()
        try:
            self._run_hook_if_due(PendingAction.VALIDATION_START_HOOK)
            self.evaluator.in_train_mode = self.callbacks.left_in_train_mode
            roll_back_state = state.worker_state.snapshot()
            with state.weights.published():
                computed = self._evaluate_all_sets()
        finally:
            if computed is None:
                roll_back_state()
                self.callbacks.end_validation(is_complete=False)
        source = state.loader.source
        if (
            source
            and not progress.is_data_exhausted
            and any(source.shares_epochs(loader.source) for loader in self.valid_loaders)
        ):
            with self.error_sync.capturing("in set_epoch"):
                source.set_epoch(progress.epoch)
        if computed is not None:
            with state.changing():
                state.history.write(progress, train_values | computed.values)
                self.callbacks.end_validation(is_complete=True)
                state.metric_memory.update(computed.memory)
                state.collected.extend(self.evaluator.collected)
                progress.validated = progress.step
                state.pending_actions.on_validated(progress)
            self.evaluator.collected.clear()
            self._announce_end("valid", computed.values)

    def sync_weights(self) -> None:
        """Make the ranks' weights equal, and raise if they have diverged. This is a collective.

        The strategy first synchronizes the weights, if it lets them differ between steps. The ranks
        then compare their parameters, if anything has run since the last comparison. Rank 0's
        values overwrite differences that are due to rounding, and a larger difference raises on all
        ranks.
        """
        self.parallel.sync_weights(self.state.progress.step)
        self.consistency_checker.sync_replicas_if_changed()

    def raise_if_run_is_empty(self) -> None:
        """Raise on all ranks if a finished run has trained nothing or validated nothing."""
        check = self.state.empty_run_check
        if self._has_finished:
            by_rank = self.error_sync.sync_errors(check.state_dict())
            with self.error_sync.capturing():
                check.check_run(by_rank)
            self.error_sync.sync_errors()

    def end_run(self) -> None:
        """Call `on_end`, unless the run was interrupted or has already ended at this step."""
        if self._has_finished and self.callbacks.is_due(PendingAction.END_HOOK):
            self.sync_weights()
            self._run_hook_if_due(PendingAction.END_HOOK)

    def add_last_row(self) -> None:
        """Add a history row of train metrics if a run without validation ends within an epoch."""
        state, progress = self.state, self.state.progress
        if not self.valid_loaders and progress.epoch_steps and not self._current_row:
            values = self._all_reduce_train_metrics()
            with state.changing():
                state.history.write(progress, values)

    def save(self) -> None:
        """Start writing a checkpoint, unless the current state is saved already.

        This is a collective.
        """
        pending_actions = self.state.pending_actions
        if self.checkpoint_manager.needs_save(self.state.progress.change_count):
            self.control_sync.sync_hooks_and_errors()
            self.sync_weights()
            self.checkpoint_manager.save(
                self.distributed_state, is_required=pending_actions.is_pending(PendingAction.SAVE)
            )
        pending_actions.mark_done(PendingAction.SAVE, PendingAction.TIMED_SAVE)

    def save_and_wait(self) -> None:
        """Save a checkpoint, wait until it is written, and raise on all ranks if that failed."""
        self.save()
        self.checkpoint_manager.wait()
        self.control_sync.sync_hooks_and_errors()

    def flush_events(self) -> None:
        """Wait for rank 0 to store the run's metrics and events. A failure raises on all ranks."""
        self.error_sync.broadcast_result(self.checkpoint_manager.flush_events, "in a save")

    def report_to_sweep(self) -> None:
        """If the run is a hyperparameter sweep's trial, save it and report its newest metrics.

        Unless the run is ending, then wait for the sweep to continue or stop the trial. This does
        nothing if no report is due.
        """
        state, progress = self.state, self.state.progress
        if self.waits_for_sweep and state.pending_actions.is_pending(PendingAction.REPORT):
            self.save_and_wait()
            rows = rows_for_sweep(state.history.rows)
            paused = ev.TrialPaused(
                row=dict(rows[-1]), number=len(rows), folder=self.checkpoint_manager.newest_folder
            )
            self.control_client.report(paused)
            if self.control_sync.stop is None and not state.pending_actions.is_finished(progress):
                self.event_buffer.announce(paused)
                self.event_buffer.flush()
                self.control_sync.sync_decision(paused_at=progress.step)
        state.pending_actions.mark_done(PendingAction.REPORT)

    def save_if_consistent(self) -> None:
        """Save after an interruption, unless a step, an update or a hook is half done on some rank.

        Actions that are due, such as a validation, are saved as due and run after a resume. This is
        a collective.
        """
        state = self.state
        self.callbacks.resolve_locally()
        distinct = self.parallel.mesh.world.all_gather_distinct(
            (
                state.is_consistent,
                self.checkpoint_manager.needs_save(state.progress.change_count),
                state.accumulator.has_lost_updates,
            )
        )
        is_consistent, needs_save, lost_updates = zip(*distinct, strict=True)
        if not all(is_consistent) or state.phases.completed:
            subject = "A step" if all(is_consistent) else "An update or a hook"
            text = f"{subject} is left half done, so the state is not saved"
            self.event_buffer.note(text, "WARNING")
        elif any(needs_save):
            state.progress.has_lost_metric_state |= any(lost_updates)
            self.sync_weights()
            self.checkpoint_manager.save(self.distributed_state, is_required=False)
        self.checkpoint_manager.wait()

    @property
    def _has_finished(self) -> bool:
        """Return whether the run, whose loop has returned, has completed or stopped early."""
        stop = self.control_sync.stop
        return stop is None or stop.status in ("completed", "early_stopped")

    def _run_hook_if_due(self, hook: PendingAction) -> None:
        """Call `on_epoch_start`, `on_validation_start` or `on_end`, and raise if any rank fails."""
        if self.callbacks.is_due(hook):
            self.callbacks.run(hook)
            self.control_sync.sync_hooks_and_errors()

    @property
    def _current_row(self) -> Row:
        """Return the metrics that the run's history has for the current step, or an empty dict."""
        return self.state.history.row_at(self.state.progress.step)

    def _evaluate_all_sets(self) -> ComputedMetrics | None:
        """Return the metrics of all validation sets, or None if an evaluation pass was interrupted.

        The first set's metrics also appear directly under `valid/`.
        """
        state, values, memory = self.state, dict[str, float](), dict[str, Any]()
        self.evaluator.collected.clear()
        for loader in self.valid_loaders:
            computed = self.evaluator.measure(loader, state.clock.total_steps, state.metric_memory)
            if computed is None:
                return None
            if loader is self.valid_loaders[0]:
                values = {
                    f"valid{k.removeprefix(loader.name)}": v for k, v in computed.values.items()
                }
                sets = set(self.evaluator.sets)
                values = {k: v for k, v in values.items() if not validation_set_of(k, sets)}
            values |= computed.values
            memory |= computed.memory
        for loader in self.valid_loaders:
            loader.end_eval_pass()
        return ComputedMetrics(values, memory)

    def _step_plateaus(self) -> None:
        """Step the `ReduceLROnPlateau` schedulers with the monitored metric."""
        state, optimizers = self.state, self.state.optimizers
        with self.error_sync.capturing("in the scheduler"):
            optimizers.step_plateaus(self._current_row[self.monitor.metric])
            state.pending_actions.mark_done(PendingAction.PLATEAU)
            state.progress.change_count += optimizers.has_plateaus
        if optimizers.has_plateaus:
            self.control_sync.sync_hooks_and_errors()

    def _end_epoch(self) -> None:
        """Write the epoch's train metrics to the history, and move on to the next epoch."""
        state, progress = self.state, self.state.progress
        self.control_sync.sync_hooks_and_errors()
        values = self._all_reduce_train_metrics()
        with state.changing():
            row = state.history.write(progress, values)
            progress.epoch, progress.last_epoch_steps = progress.epoch + 1, progress.epoch_steps
            progress.restart_epoch()
            state.phases.restart_epoch()
            state.accumulator.reset()
            state.pending_actions.on_epoch_ended(progress)
        self.event_buffer.announce(
            ev.EpochEnded(epoch=progress.epoch, step=progress.step, metrics=dict(row))
        )

    def _all_reduce_train_metrics(self) -> Row:
        """Return the train metrics of the epoch so far, merged over all ranks.

        Every rank caches the merged metrics until the next step. If a worker is lost in between,
        they therefore still include that worker's samples.
        """
        state, progress = self.state, self.state.progress
        if (values := state.last_step.train_values) is None:
            mesh, remembered = self.parallel.mesh, state.metric_memory
            values, memory, objects = all_reduce_metrics(
                mesh, self.error_sync, state.accumulator, "train", remembered
            )
            partial: Row = (
                {"partial": list(objects)} if progress.has_lost_metric_state and objects else {}
            )
            loss = {} if (mean := progress.mean_loss()) is None else {"train/loss": mean}
            with state.changing():
                state.last_step.train_values = values = (
                    loss | state.phases.mean_losses() | values | partial
                )
                state.metric_memory.update(memory)
        return values

    def _announce_end(self, split: str, values: Row) -> None:
        """Tell the loggers that an epoch's training or a validation has ended, with its metrics."""
        progress = self.state.progress
        event = ev.SplitEnded(
            split=split, epoch=progress.last_epoch, step=progress.step, metrics=dict(values)
        )
        self.event_buffer.announce(event)
