"""One step, as a transaction: all workers commit it, or it leaves no trace on any."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import torch

from raytrainer.control.agenda import Duty
from raytrainer.data.kinds import disagreement, empty
from raytrainer.data.seeding import reseed_torch
from raytrainer.parallel import vote as flags
from raytrainer.parallel.parallelism import Gradient, Parallelism
from raytrainer.parallel.vote import Vote
from raytrainer.record.events import Step
from raytrainer.record.outbox import Outbox
from raytrainer.state.guards import Action
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import Transaction
from raytrainer.training.audit import Audit
from raytrainer.training.decision import Decision, decide
from raytrainer.training.faults import Faults
from raytrainer.training.hooks import Hooks
from raytrainer.training.pieces import Pieces


@dataclass(kw_only=True)
class Stepper:
    state: TrainState
    parallel: Parallelism
    pieces: Pieces
    audit: Audit
    faults: Faults
    hooks: Hooks
    outbox: Outbox
    device: torch.device
    seed: int
    clip_norm: float | None
    clock: float = 0.0  # When the step in progress began.

    def attempt(self, meet: bool) -> bool:
        """Try one step. Returns whether the workers must meet before the next."""
        with self.state.transaction() as transaction:
            ballot = self.pieces.compute(transaction, meet)  # A worker that fails still votes.
            lr = self.state.optimization.lr
            vote = self.parallel.vote(ballot, self.state.buffers)  # Every worker reaches this line.
            if not vote.halted:
                self.hooks.settle()  # So the last step's hook has returned on all.
            match decide(vote, same_data=not self.state.feed.own_split):
                case Decision.WHOLE:
                    self._conclude(vote, transaction, float(lr))
                case Decision.NO_DATA:
                    self._end_data()
                case Decision.RELAYOUT:
                    self.pieces.lay_out()
                case Decision.OUT_OF_MEMORY:
                    self.pieces.shrink()
                case Decision.TOO_SMALL:
                    self.pieces.widen()
                case Decision.AGAIN:
                    self.pieces.slow_down()
                case Decision.DISAGREEMENT:
                    self.faults.hold(disagreement(self.state.feed.name))
        return vote.wants_meeting

    def _conclude(self, vote: Vote, transaction: Transaction, lr: float) -> None:
        state, step = self.state, self.state.position.step + 1
        gradient = self.parallel.gradient(vote, state.guards.scale)
        if (objection := state.guards.judge(step, gradient)) is None:
            if self.audit.is_due:
                self.audit.before_update()
            self.parallel.share_buffers(state.buffers, vote)
            with state.changing():
                self._update(gradient)
                self._advance(vote, gradient, lr, skipped=False)
            with self.faults.held():
                transaction.commit()
        elif objection.action is Action.SKIP:
            if objection.topic:
                self.outbox.warn(objection.text, objection.topic)
            else:
                self.outbox.note(objection.text, "INFO")
            with state.changing():
                self.parallel.skip(gradient)
                self._advance(vote, gradient, lr, skipped=True)
        elif objection.action is Action.REDO:
            self.pieces.reload()
        else:
            culprits = (rank for rank, b in enumerate(vote.ballots) if not math.isfinite(b.loss))
            self.faults.hold(FloatingPointError(objection.text), rank=next(culprits, 0))

    def _update(self, gradient: Gradient) -> None:
        state, at = self.state, self.state.position
        reseed_torch(self.seed, "update", at.step, device=self.device)
        self.parallel.update(gradient, self.clip_norm, at.step + 1)
        state.ema.update(at.updates)
        state.guards.passed(gradient)
        at.updates += 1
        at.add_loss(gradient.total, gradient.weight)

    def _advance(self, vote: Vote, gradient: Gradient, lr: float, *, skipped: bool) -> None:
        state, at, loss, norm = self.state, self.state.position, gradient.loss, gradient.norm
        self.pieces.advance()
        at.step, at.epoch_steps = at.step + 1, at.epoch_steps + 1
        if vote.flags & flags.LAST:
            at.trained = True
            self.pieces.close()
        state.last_step.record(loss, norm, skipped)
        state.agenda.stepped(at, applied=not skipped)
        began, self.clock = self.clock, time.perf_counter()
        speed = vote.samples / (self.clock - began)
        self.outbox.step(
            Step(at.step, at.epoch + 1, time.time(), loss, lr, norm, vote.samples, speed, skipped)
        )

    def _end_data(self) -> None:
        if self.state.position.epoch_steps == 0:
            self.faults.hold(empty(self.state.feed.name))
            return
        with self.state.changing():
            self.state.position.trained = True
            self.state.agenda.owe(Duty.TURN)
        self.pieces.close()
