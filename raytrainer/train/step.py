"""One step. Each of its phases is a transaction: all workers commit it, or it leaves no trace.

What follows from a vote. It is pure, so all workers take the same branch.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from raytrainer.control.pending_actions import PendingAction
from raytrainer.data.factory import disagreement, empty
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.data_parallel import DataParallel, ReducedGradient
from raytrainer.distributed.step_status import StepStatus
from raytrainer.state.guards import GuardAction
from raytrainer.state.phases import PhaseResult, Sums
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import StepTransaction
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import StepRecord, StepValues
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.consistency import ConsistencyChecker
from raytrainer.train.errors import ErrorSync
from raytrainer.train.forward_backward import phase_key
from raytrainer.train.microbatch import MicrobatchRunner
from raytrainer.utils.seeding import reseed_torch


class StepDecision(Enum):
    WHOLE = auto()  # Every worker has done its part of a step.
    HALT = auto()  # One has failed, or was asked to stop before it began.
    RELAYOUT = auto()
    OUT_OF_MEMORY = auto()
    TOO_SMALL = auto()
    AGAIN = auto()
    REPLAN = auto()
    DISAGREEMENT = auto()  # They should have read the same data, and have not.
    NO_DATA = auto()


def decide(vote: StepStatus, *, same_data: bool) -> StepDecision:
    if vote.flags & flags.HALT:
        return StepDecision.HALT
    if vote.flags & flags.RELAYOUT:
        return StepDecision.RELAYOUT
    if vote.flags & flags.OUT_OF_MEMORY:
        return StepDecision.OUT_OF_MEMORY
    if vote.flags & flags.TOO_SMALL:
        return StepDecision.TOO_SMALL
    if vote.flags & flags.REPLAN:
        return StepDecision.REPLAN
    if vote.flags & flags.AGAIN:
        return StepDecision.AGAIN
    if same_data and not vote.agreed:
        return StepDecision.DISAGREEMENT
    return StepDecision.WHOLE if vote.flags & flags.DATA else StepDecision.NO_DATA


@dataclass(kw_only=True)
class TrainStep:
    state: TrainState
    parallel: DataParallel
    pieces: MicrobatchRunner
    audit: ConsistencyChecker
    faults: ErrorSync
    hooks: CallbackRunner
    outbox: EventBuffer
    device: torch.device
    seed: int
    deterministic: bool
    clock: float = 0.0  # When the step in progress began.

    def take(self, meet: bool) -> bool:
        """Try one step. Returns whether the workers must meet before the next.

        Once a phase is done, only an error keeps the others from following.
        """
        vote = self._attempt(meet)
        meet = vote.wants_meeting
        while self.state.phases.done and not vote.halted:
            vote = self._attempt(meet)
            meet = vote.wants_meeting
        return meet

    def _attempt(self, meet: bool) -> StepStatus:
        phase = self.state.phases.next() or 0
        with StepTransaction(self.state, self.deterministic) as transaction:
            ballot = self.pieces.compute(phase, transaction, meet)  # One that fails still votes.
            if self.hooks.has_logged or self.state.tally.has_report:
                ballot = ballot._replace(flags=ballot.flags | flags.LOGGED)
            if not self.state.worker_state.is_empty:
                ballot = ballot._replace(flags=ballot.flags | flags.STATEFUL)
            lr, optimizers = self.state.optimization.lr, self.state.optimization.by_phase[phase]
            reading = self.state.hyperparameters.read(
                optimizers, self.state.phases.each[phase].name
            )
            vote = self.parallel.vote(ballot, self.state.buffers)  # Every worker reaches this line.
            self.state.worker_state.in_use |= bool(vote.flags & flags.STATEFUL)
            logged = () if vote.halted else self._hear(vote)
            match decide(vote, same_data=not self.state.feed.own_split):
                case StepDecision.WHOLE:
                    self.pieces.computed()
                    self.state.hyperparameters.add(reading)
                    self.audit.share_fingerprints()
                    self._conclude(phase, vote, transaction, float(lr), logged)
                case StepDecision.NO_DATA:
                    self._end_data()
                case StepDecision.RELAYOUT:
                    self.pieces.lay_out()
                case StepDecision.OUT_OF_MEMORY:
                    self.pieces.shrink(phase)
                case StepDecision.TOO_SMALL:
                    self.pieces.widen()
                case StepDecision.REPLAN:
                    self.pieces.replan()
                case StepDecision.AGAIN:
                    self.pieces.slow_down()
                case StepDecision.DISAGREEMENT:
                    self.faults.hold(disagreement(self.state.feed.name))
        return vote

    def _hear(self, vote: StepStatus) -> Sequence[Sums]:
        """The last step's hook has returned on all. Returns what each one's pieces have logged."""
        outcomes, logged = (), ()
        if vote.flags & flags.LOGGED:
            self.pieces.work.report_by_samples(vote)
            own = self.hooks.outcome, self.pieces.work.logged_sums(), self.state.tally.report()
            outcomes, logged, reports = zip(
                *self.parallel.mesh.data.all_gather_object_fast(own), strict=True
            )
            self.state.tally.receive(reports)
        self.hooks.settle(outcomes)
        return logged

    def _conclude(
        self,
        phase: int,
        vote: StepStatus,
        transaction: StepTransaction,
        lr: float,
        logged: Sequence[Sums],
    ) -> None:
        state, guards = self.state, self.state.phases.guards[phase]
        gradient = self.parallel.gradient(vote, guards.scale)
        objection = guards.judge(state.position.step + 1, gradient)
        applies, name = objection is None, state.phases.each[phase].name
        with self.faults.held():
            state.effects.note_step(phase, state.position.step + 1, gradient, applies)
        done = PhaseResult(
            phase, applies, gradient.total, gradient.weight, gradient.norm, lr, vote.samples
        )
        if self.pieces.work.weighs_by_count and vote.weight:  # As on one worker, report by samples.
            done = done._replace(total=gradient.loss * vote.samples, weight=float(vote.samples))
        if objection is None:
            self.audit.compare_batches()
            if self.audit.is_due:
                self.audit.before_update()
            self.parallel.share_buffers(state.buffers, vote)
            with state.changing():
                self._update(phase, gradient)
                self._advance(vote, done, logged)
            with self.faults.held():
                transaction.commit()
            return
        text = f"In the phase {name!r}: {objection.text}" if name else objection.text
        if objection.action is GuardAction.SKIP:
            if objection.topic:
                self.outbox.warn(text, objection.topic + name)
            else:
                self.outbox.note(text, "INFO")
            with state.changing():
                # Before the average reads the buffers.
                transaction.skip(spoilt=bool(gradient.weight) and not math.isfinite(gradient.loss))
                self.parallel.skip(gradient)
                self._advance(vote, done, logged)
        elif objection.action is GuardAction.REDO:
            self.pieces.reload()
        else:
            culprits = (rank for rank, b in enumerate(vote.ballots) if not math.isfinite(b.loss))
            self.faults.hold(FloatingPointError(text), rank=next(culprits, 0))

    def _update(self, phase: int, gradient: ReducedGradient) -> None:
        phases, step = self.state.phases, self.state.position.step
        reseed_torch(self.seed, "update", step, *phase_key(phase), device=self.device)
        self.parallel.update(gradient, phases.each[phase].clip_norm, step + 1)
        phases.guards[phase].passed(gradient)

    def _advance(self, vote: StepStatus, done: PhaseResult, logged: Sequence[Sums]) -> None:
        phases = self.state.phases
        phases.add(done, logged)
        if len(phases.each) > 1:
            self.state.gradients.hold()
        if phases.next() is None:
            self._end_step(phases.done, last=bool(vote.flags & flags.LAST))

    def _end_step(self, done: Sequence[PhaseResult], last: bool) -> None:
        """The first phase speaks for the step, unless it is not due."""
        state, at, values = self.state, self.state.position, self.state.phases.end_step()
        first, applied = done[0] if done[0].phase == 0 else PhaseResult(), [d.applied for d in done]
        if any(applied):
            state.ema.update(at.updates)
            at.updates += 1
        if first.applied:
            at.add_loss(first.total, first.weight)
        self.pieces.advance()
        at.step, at.epoch_steps = at.step + 1, at.epoch_steps + 1
        if last:
            at.trained = True
            self.pieces.close()
        loss, skipped, (*_, weight, _, lr, samples) = first.loss, not all(applied), done[0]
        state.last_step.record(loss, first.norm, skipped)
        state.agenda.stepped(at, applied=any(applied))
        began, self.clock, now = self.clock, time.perf_counter(), time.time()
        speed = samples / (self.clock - began)
        row = StepRecord(
            at.step, at.epoch + 1, now, loss, lr, first.norm, samples, speed, skipped, weight
        )
        state.cuts.add(at.step, self.parallel.mesh.data.size, state.piece_size.most)
        self.outbox.step(row, state.cuts.all, state.hyperparameters.last)
        if values:
            self.outbox.values(StepValues(at.step, False, now, values))

    def _end_data(self) -> None:
        self.state.phases.done.clear()  # Data that was opened anew between two phases may be empty.
        if self.state.position.epoch_steps == 0:
            self.faults.hold(empty(self.state.feed.name))
            return
        with self.state.changing():
            self.state.position.trained = True
            self.state.agenda.owe(PendingAction.TURN)
        self.pieces.close()
