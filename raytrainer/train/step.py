"""Runs one training step: forward and backward over the microbatches, all-reduce, update.

A step has one phase for each optimizer update in it, and usually just one. Each attempt (one try at
a phase) is a transaction: all ranks commit it, or it leaves no trace. Along with the gradients, the
ranks all-reduce a small record of flags and sums, the step status. They decide what to do next from
that record alone, so they all decide alike.

A step batch is all the data of one step. A control sync is the collective in which all ranks get
the coordinator's decision, such as to stop or save.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from raytrainer.control.pending_actions import PendingAction
from raytrainer.data.factory import data_mismatch_error, empty_data_error
from raytrainer.data.loader import StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.batch_norm.running_stats import RunningStatistics
from raytrainer.distributed.data_parallel import DataParallel, ReducedGradient
from raytrainer.distributed.peer_sync import different_losses_error
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.errors import ConfigError
from raytrainer.optim.update_guards import GuardAction, GuardResult
from raytrainer.state.phases import LoggedSums, PhaseResult
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import StepTransaction
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import StepRecord, StepValues
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import lockstep
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.context import Context, UserRequests
from raytrainer.train.data_scope import TrainDataScope
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.forward_backward import ForwardBackward, phase_key
from raytrainer.train.prefetch import BatchPrefetcher
from raytrainer.train.rank_consistency import ConsistencyChecker
from raytrainer.train.step_report import StepReport
from raytrainer.train.throughput import ThroughputMeter
from raytrainer.train.update_review import UpdateReview, read_settings
from raytrainer.utils.seeding import reseed_torch


class StepDecision(Enum):
    """Says whether all ranks keep the gradients just computed (`COMPLETE`), or why they do not."""

    COMPLETE = auto()  # Every rank has done its part.
    HALT = auto()  # A rank has failed, or was asked to stop before it began.
    RELAYOUT = auto()  # The gradient buckets must be laid out anew.
    OUT_OF_MEMORY = auto()
    TOO_SMALL = auto()  # torch has refused a microbatch of one sample.
    RETRY = auto()  # A rank has wrongly assumed a loss weight or a deterministic kernel.
    REPLAN = auto()  # A loss contradicts the `LossPlan`, the rule for combining losses.
    DISAGREEMENT = auto()  # The ranks should have read the same data, and have not.
    PEERS_DIFFER = auto()  # Context or tensor peers should have the same loss, and have not.
    NO_DATA = auto()


def decide(status: StepStatus, *, same_data: bool) -> StepDecision:
    """Return whether the ranks keep the gradients that they have just computed, or why not.

    `status` has all ranks' flags, such as "out of memory" or "failed", so all decide alike.
    `same_data` says that the ranks read copies of one loader, so their batches must agree.
    """
    if status.flags & flags.HALT:
        return StepDecision.HALT
    if status.flags & flags.RELAYOUT:
        return StepDecision.RELAYOUT
    if status.flags & flags.OUT_OF_MEMORY:
        return StepDecision.OUT_OF_MEMORY
    if status.flags & flags.TOO_SMALL:
        return StepDecision.TOO_SMALL
    if status.flags & flags.REPLAN:
        return StepDecision.REPLAN
    if status.flags & flags.RETRY:
        return StepDecision.RETRY
    if status.flags & flags.PEERS_DIFFER:
        return StepDecision.PEERS_DIFFER
    if same_data and not status.has_same_data:
        return StepDecision.DISAGREEMENT
    return StepDecision.COMPLETE if status.flags & flags.HAS_DATA else StepDecision.NO_DATA


@dataclass(kw_only=True)
class TrainStep:
    """Runs the training steps while the set of workers is fixed. All ranks make the same calls."""

    state: TrainState
    parallel: DataParallel
    make_forward_backward: Callable[..., ForwardBackward]  # It follows the current loss plans.
    consistency_checker: ConsistencyChecker
    error_sync: ErrorSync
    callbacks: CallbackRunner
    review: UpdateReview
    config: WorkerConfig
    context: Context
    user_requests: UserRequests
    timer: ActivityTimer
    event_buffer: EventBuffer

    def __post_init__(self) -> None:
        self._data = TrainDataScope(self.state.loader, self.state.layout, self.context)
        self._prefetcher = BatchPrefetcher(
            self._open_data, self.context.device, self.timer, self._data.loading
        )
        self._forward_backward = self.make_forward_backward()
        self._gathers_outputs = False  # The passes get whole batches, and split only model calls.
        self._step_batch: StepBatch | None = None
        self._step_began = 0.0
        learner, context = self._forward_backward.learner, self.context
        self._throughput = ThroughputMeter(learner, context.model, context.device)

    def restart_clock(self) -> None:
        """Restart the step timer, so that a pause such as a validation is not timed as a step."""
        self._step_began = time.perf_counter()

    def train_step(self, wants_sync: bool) -> bool:
        """Try one training step, and return whether the ranks must then consult the coordinator.

        `wants_sync` says that this rank asks them to, as for a decision to stop or save.

        This is a collective. A step has one or more optimizer updates. If the ranks discard the
        gradients for the first update, as after running out of memory, the next call tries again.
        Once the first update is done, the others follow in the same call, unless there is an error.
        """
        status = self._run_phase(wants_sync)
        while self.state.phases.completed and not status.halted:
            status = self._run_phase(status.wants_control_sync)
        return status.wants_control_sync

    def _run_phase(self, wants_sync: bool) -> StepStatus:
        """Try the step's next optimizer update once: forward, backward, all-reduce and update.

        Return the `StepStatus`, which holds all ranks' flags and loss sums. If the ranks discard
        the gradients, the same update is still due. `wants_sync` sets the flag that asks all ranks
        to consult the coordinator after the step.
        """
        state, parallel = self.state, self.parallel
        phase = state.phases.next_due() or 0
        with (
            StepTransaction(state, self.config.deterministic) as transaction,
            self.review.in_phase(phase),
        ):
            # Forward and backward. A rank whose code has raised goes on, with a flag in its status.
            rank_status = self._accumulate_gradients(phase, transaction, wants_sync)

            # These may be on the device. Requesting them here adds no GPU sync to the step.
            settings = read_settings(state, phase)

            # Reduce. Every rank gets here, whatever became of its microbatches.
            running = self._forward_backward.batch_norm.take_running_statistics()
            take_report = partial(self._take_report, rank_status, running)
            status = parallel.all_reduce_status(rank_status, state.buffers, take_report)
            state.worker_state.in_use |= bool(status.flags & flags.STATEFUL)
            logged = {} if status.halted else self._receive_report(status, running)
            decision = decide(status, same_data=not state.loader.is_presharded)
            if decision is not StepDecision.COMPLETE:
                self._drop_attempt(phase, decision)
                return status
            self._forward_backward.log_loss_method()
            self.consistency_checker.all_gather_fingerprints()
            self._throughput.all_gather_peaks(parallel.mesh.world)
            gradient = parallel.all_reduce_gradients(status, state.phases.guards[phase].loss_scale)

            # Update, unless a guard objects to the loss or the gradient.
            objection, gradient, lr, logged = self.review.review(gradient, settings, logged, status)
            result = self._note_result(phase, status, gradient, lr, objection is None)
            if objection is None:
                self._update(status, gradient, result, logged, transaction)
            elif objection.action is GuardAction.SKIP:
                self._skip_update(objection, status, gradient, result, logged, transaction)
            elif objection.action is GuardAction.REDO:
                self.close_data()
            else:
                self._fail(objection, phase, status)
        return status

    # Forward and backward.

    def _accumulate_gradients(
        self, phase: int, transaction: StepTransaction, wants_sync: bool
    ) -> RankStatus:
        """Accumulate this rank's gradients, and return the `RankStatus` to all-reduce with them.

        That record has flags such as "out of memory" or "failed". `wants_sync` sets the flag that
        asks all ranks to consult the coordinator after the step. An error in the user's code is not
        raised here, but recorded for all ranks to raise together.
        """
        if self._forward_backward.flags & flags.REPLAN:  # These are the last attempt's flags.
            self._follow_loss_plans()
        state, passes, context = self.state, self._forward_backward, self.context
        progress = state.progress
        context.epoch, context.step, context.split = progress.epoch + 1, progress.step + 1, "train"
        self.parallel.begin(phase)
        passes.begin(phase)
        context.batch_index = progress.batches
        self._data.begin_step(progress.epoch)
        self._step_batch = step_batch = self._read_step_batch()
        if self._data.sync_after_loading():
            self.parallel.begin(phase)  # The data code may have called backward().
        self.consistency_checker.observe_batch(step_batch)
        is_computed = context.step not in self.config.skip_steps
        microbatches = step_batch.microbatches if step_batch and is_computed else []
        passes.forward_backward(step_batch, microbatches, self._prefetcher.on_device, transaction)
        if not self._data.needs_training:
            self._prefetcher.load_ahead()
        try:
            self.parallel.end_passes()
        except ConfigError as error:
            self.error_sync.capture(error)

        rank_flags = passes.flags | (flags.RESHAPED if transaction.has_reshaped_buffers else 0)
        if step_batch is not None:
            rank_flags |= flags.HAS_DATA | (flags.ENDS_EPOCH if step_batch.is_last else 0)
        if self.error_sync.failure:
            rank_flags |= flags.HALT
        elif wants_sync or self.user_requests.stop:
            rank_flags |= flags.CONTROL_SYNC
        if not state.worker_state.is_empty:
            rank_flags |= flags.STATEFUL
        fingerprint = step_batch.fingerprint if step_batch else 0
        return RankStatus(rank_flags, samples=passes.samples, fingerprint=fingerprint)

    def _follow_loss_plans(self) -> None:
        """Switch between computing a loss per microbatch and one from gathered model outputs.

        The outputs are gathered if any `LossPlan`, the rule for getting the global batch's loss,
        says that the step function needs the whole batch.
        """
        gathers = self.state.loss_plans.needs_whole_batch
        if self._forward_backward.planner is not None and gathers != self._gathers_outputs:
            self._gathers_outputs = gathers
            self._forward_backward = self.make_forward_backward(
                min_samples=self._forward_backward.min_samples
            )
            self.close_data()

    # Reduce.

    def _take_report(
        self, rank_status: RankStatus, running: RunningStatistics | None
    ) -> StepReport | None:
        """Return the numbers that this rank adds to the step status, or None if there are none."""
        if rank_status.flags & flags.HALT:
            return None
        report = StepReport(
            self.callbacks.outcome if self.callbacks.has_logged else None,
            self._forward_backward.logged_sums(),
            self.state.accumulator.take_report(),
            None if running is None else running.local_update(),
            self._forward_backward.user_step.total_tokens(),
            tuple(self._forward_backward.user_step.collector.take("train", self.context.phase)),
        )
        return report if any(report) or report.tokens is not None else None

    def _receive_report(self, status: StepStatus, running: RunningStatistics | None) -> LoggedSums:
        """Take over all ranks' metrics and running statistics, and return their logged numbers.

        This also commits the previous step's `on_step_end` call, since `status` shows that no rank
        has failed in that hook.
        """
        hook, logged, metrics, batch_norm, *_ = status.report or StepReport()
        self.callbacks.commit_or_roll_back(hook)
        if metrics is not None:
            metrics = self._forward_backward.report_by_samples(metrics, status)
            self.state.accumulator.receive_report(metrics)
        if running is not None and batch_norm is not None:
            running.apply(batch_norm)
        return logged or {}

    def _drop_attempt(self, phase: int, decision: StepDecision) -> None:
        """Act on the reason, `decision`, for which all ranks have discarded a step's gradients.

        Usually this prepares a retry, such as with smaller microbatches after running out of
        memory. It ends the epoch if the data has run out, and records an error if the ranks have
        read different data.
        """
        match decision:
            case StepDecision.NO_DATA:
                self._end_data()
            case StepDecision.RELAYOUT:
                self.sync_buckets()
            case StepDecision.OUT_OF_MEMORY:
                self._shrink_microbatches(phase)
            case StepDecision.TOO_SMALL:
                self._forward_backward.avoid_single_samples()
                self.close_data()
            case StepDecision.REPLAN:
                self._forward_backward.request_replan()
                self.close_data()
            case StepDecision.RETRY:
                self._forward_backward.wait_for_loss_weights()
                self.close_data()
            case StepDecision.DISAGREEMENT:
                self.error_sync.capture(data_mismatch_error(self.state.loader.name))
            case StepDecision.PEERS_DIFFER:
                self.error_sync.capture(different_losses_error())

    def sync_buckets(self) -> None:
        """Rebuild the all-reduce buckets for the parameters now trained. This is a collective."""
        # If only another rank asked for the layout, this one has already used its data.
        if self._forward_backward.largest_microbatch:
            self.close_data()
        try:
            self.state.ever_trained.update(self.parallel.sync_buckets())
            if self._forward_backward.lockstep:
                lockstep.check_loader(self.state.loader, self._splitter())
        except ConfigError as error:  # All ranks raise it alike.
            self.error_sync.capture(error)
            self.error_sync.sync_errors()

    def _shrink_microbatches(self, phase: int) -> None:
        """Halve the microbatch size after some rank ran out of memory. This is a collective."""
        self.parallel.begin(phase)  # This frees the gradients.
        largest = self.parallel.mesh.world.all_reduce_object(
            self._forward_backward.largest_microbatch, max
        )
        self.close_data()
        with self.error_sync.capturing():
            self.state.microbatch_size.halve(largest, self.state.loader.sliceable)

    # Update.

    def _note_result(
        self, phase: int, status: StepStatus, gradient: ReducedGradient, lr: float, applies: bool
    ) -> PhaseResult:
        """Return an optimizer update's loss, gradient norm and learning rate as a `PhaseResult`.

        Also report the update to `EmptyRunCheck`, which detects a run that never trains anything.
        `applies` is False if a check of the loss or gradient, such as for NaN, has rejected the
        update.
        """
        with self.error_sync.capturing():
            self.state.empty_run_check.record_step(
                phase, self.state.progress.step + 1, gradient, applies
            )
        total, loss_weight = gradient.weighted_loss, gradient.weight
        if (
            self._forward_backward.weighs_by_count and status.weight
        ):  # Report by samples, as one worker does.
            total, loss_weight = gradient.loss * status.samples, float(status.samples)
        samples, tokens = status.samples, (status.report or StepReport()).tokens
        return PhaseResult(phase, applies, total, loss_weight, gradient.norm, lr, samples, tokens)

    def _update(
        self,
        status: StepStatus,
        gradient: ReducedGradient,
        result: PhaseResult,
        logged: LoggedSums,
        transaction: StepTransaction,
    ) -> None:
        """Clip the all-reduced gradient, and step the optimizers of the current update.

        Then commit `transaction`, which would otherwise undo the side effects of the forward
        passes, such as changes to the model's buffers.
        """
        state, phase, step = self.state, result.phase, self.state.progress.step
        self.consistency_checker.sync_batch_check()
        if (
            self.consistency_checker.is_due
        ):  # Broadcasting an update would hide the step function's changes to the weights.
            self.consistency_checker.sync_replicas()
        self.parallel.broadcast_buffers(state.buffers, status)
        with state.changing():
            reseed_torch(state.seed, "update", step, *phase_key(phase), device=self.context.device)
            self.parallel.update(gradient, state.phases.definitions[phase].clip_norm, step + 1)
            state.phases.guards[phase].record_update(gradient)
            self._end_phase(status, result, logged)
        with self.error_sync.capturing():
            transaction.commit()

    def _skip_update(
        self,
        objection: GuardResult,
        status: StepStatus,
        gradient: ReducedGradient,
        result: PhaseResult,
        logged: LoggedSums,
        transaction: StepTransaction,
    ) -> None:
        """Skip an optimizer update, count the skip, and tell the user why.

        `objection` comes from a guard, a check of the loss and gradient for values such as NaN.
        """
        text = self._describe(objection, result.phase)
        if objection.topic:
            self.event_buffer.warn(
                text, objection.topic + self.state.phases.definitions[result.phase].name
            )
        else:
            self.event_buffer.note(text, "INFO")
        with self.state.changing():
            # The buffers are rolled back first, because the EMA reads them.
            transaction.skip(
                is_corrupted=bool(gradient.weight) and not math.isfinite(gradient.loss)
            )
            self.parallel.skip(gradient)
            self._end_phase(status, result, logged)

    def _fail(self, objection: GuardResult, phase: int, status: StepStatus) -> None:
        """Make the run fail because a check of the loss or gradient has rejected the update.

        The error is recorded for all ranks to raise later. It names the first rank whose loss is
        not finite, or else rank 0.
        """
        error = FloatingPointError(self._describe(objection, phase))
        self.error_sync.capture(error, rank=status.first_nonfinite or 0)

    def _describe(self, objection: GuardResult, phase: int) -> str:
        """Return the message of a failed loss or gradient check, naming the update if possible.

        A `phase` is one of a step's optimizer updates, and may have a name.
        """
        name = self.state.phases.definitions[phase].name
        return f"In the phase {name!r}: {objection.text}" if name else objection.text

    def _end_phase(self, status: StepStatus, result: PhaseResult, logged: LoggedSums) -> None:
        """Record one optimizer update's result, and end the step if no other update is due."""
        phases = self.state.phases
        phases.record_phase(result, logged)
        if status.report is not None:
            self.state.collected.add(status.report.collected)
        self.review.commit(result.applied)
        if len(phases.definitions) > 1:
            self.state.gradients.keep_references()
        if phases.next_due() is None:
            self._end_step(phases.completed, ends_epoch=bool(status.flags & flags.ENDS_EPOCH))

    def _end_step(self, results: Sequence[PhaseResult], ends_epoch: bool) -> None:
        """Finish a step: update the EMA, advance the counters and the loader, and log the step.

        The logged loss and gradient norm are those of the learner's first phase (optimizer update),
        or NaN if that phase was not due in this step.
        """
        state, progress, values = self.state, self.state.progress, self.state.phases.end_step()
        first = results[0] if results[0].phase == 0 else PhaseResult()
        applied = [result.applied for result in results]
        if any(applied):
            state.ema.update(progress.updates)
            progress.updates += 1
        if first.applied:
            progress.add_loss(first.loss_sum, first.loss_weight)
        self._advance_data()
        progress.step, progress.epoch_steps = progress.step + 1, progress.epoch_steps + 1
        if ends_epoch:
            progress.is_data_exhausted = True
            self.close_data()
        loss, skipped = first.loss, not all(applied)
        loss_weight, lr, samples = results[0].loss_weight, results[0].lr, results[0].samples
        state.last_step.record(loss, first.norm, skipped)
        state.pending_actions.on_step(progress, applied=any(applied))

        began, self._step_began, now = self._step_began, time.perf_counter(), time.time()
        step, epoch, seconds = progress.step, progress.epoch + 1, self._step_began - began
        speed = samples / seconds
        row = StepRecord(
            step, epoch, now, loss, lr, first.norm, samples, speed, skipped, loss_weight
        )
        state.batch_splits.add(
            step, self.parallel.mesh.data.size, state.microbatch_size.max_samples
        )
        self.event_buffer.record_step(row, state.batch_splits.splits, state.hyperparameters.last)
        # All phases see the same batch, whose tokens count once.
        tokens = max((r.tokens for r in results if r.tokens is not None), default=None)
        if values := self._throughput.metrics(tokens, seconds) | values:
            self.event_buffer.record_values(StepValues(step, late=False, time=now, values=values))

    # The training data.

    def seek_data(self) -> None:
        """Move the loader to the run's next batch, and raise on all ranks if the data has changed.

        Call this before the run counts as started, so that a resume with the wrong data leaves the
        stored run as it was.
        """
        loader, progress = self.state.loader, self.state.progress
        self._follow_loss_plans()
        start = 0 if progress.is_data_exhausted else progress.batches
        has_moved = start or (progress.step and loader.source)
        if has_moved and not self.state.pending_actions.intervals.reached_limit(progress):
            with self.error_sync.capturing(), self._data.with_model():
                loader.seek(progress.epoch + progress.is_data_exhausted, start, self._splitter())
            self.error_sync.sync_errors()

    def close_data(self) -> None:
        """Drop the prefetched batches, so that the loader reopens at the run's current batch.

        A step that is redone needs this, since it may have changed its microbatches in place.
        """
        self._step_batch = None
        self._prefetcher.reset()

    def _open_data(self) -> Iterator[StepBatch]:
        """Open the loader, and return an iterator over the data of the epoch's remaining steps."""
        progress = self.state.progress
        return self.state.loader.open_limited(progress.epoch, progress.batches, self._splitter())

    def _splitter(self) -> BatchSplitter:
        """Return the `BatchSplitter` that picks this rank's microbatches from each global batch.

        It picks no samples for the steps that the user has listed in `skip_steps`.
        """
        splitter, progress = self._forward_backward.make_splitter(), self.state.progress
        steps_ahead = (step - progress.step - 1 for step in self.config.skip_steps)
        unused = frozenset(
            progress.batches + ahead * splitter.batches_per_step for ahead in steps_ahead
        )
        return replace(splitter, skipped_steps=unused, unsplit=self._gathers_outputs)

    def _read_step_batch(self) -> StepBatch | None:
        """Return this rank's data for the current step, or None if the epoch's data has run out.

        Also return None, and make all ranks give up the step, after an error or a stop request, or
        if the gradient all-reduce buckets must first be rebuilt.
        """
        if self.error_sync.failure or (self.user_requests.stop and not self.state.phases.completed):
            self._forward_backward.give_up(flags.HALT)
        elif not self.parallel.has_valid_buckets:
            self._forward_backward.give_up(flags.RELAYOUT)
        else:
            try:
                return self._prefetcher.current()
            except Exception as error:
                self.error_sync.capture(error)  # No rank is in the user's own collectives yet.
        return None

    def _advance_data(self) -> None:
        """Advance the run's batch counter and the loader past the data of the finished step."""
        step_batch, self._step_batch = self._step_batch, None
        batches = (
            step_batch.num_batches
            if step_batch
            else self._forward_backward.learner.grad_accumulation
        )
        self.state.progress.batches += batches
        self.state.loader.advance(batches)
        self._prefetcher.advance()
        self._data.end_step()
        if self._forward_backward.min_samples > 1:
            self._forward_backward.allow_single_samples()
            self.close_data()

    def _end_data(self) -> None:
        """Mark the epoch's training data as used up, or record an error if it had no batch."""
        # Data that was reopened between two phases may be empty.
        self.state.phases.completed.clear()
        if self.state.progress.epoch_steps == 0:
            self.error_sync.capture(empty_data_error(self.state.loader.name))
            return
        with self.state.changing():
            self.state.progress.is_data_exhausted = True
            self.state.pending_actions.add(PendingAction.YIELD_TO_LOOP)
        self.close_data()
