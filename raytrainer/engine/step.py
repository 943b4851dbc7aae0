"""One step, as a transaction: all workers commit it, or it leaves no trace on any."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any

import torch

from raytrainer.data.feed import Piece, Window
from raytrainer.data.kinds import disagreement, empty
from raytrainer.data.nested import fingerprint
from raytrainer.data.seeding import reseed, reseed_torch
from raytrainer.engine import lockstep, vote as flags
from raytrainer.engine.buffers import Buffers
from raytrainer.engine.failure import is_out_of_memory
from raytrainer.engine.flat import FlatSums
from raytrainer.engine.model import sparse_parameters
from raytrainer.engine.position import power_of_two
from raytrainer.engine.reader import Reader
from raytrainer.engine.replica import Replica
from raytrainer.engine.sums import Sums
from raytrainer.engine.tree import TreeSums
from raytrainer.engine.vote import Ballot, Vote
from raytrainer.errors import ConfigError
from raytrainer.metrics.events import Step
from raytrainer.metrics.tally import add

NONFINITE_IN_A_ROW = 10


class Stepper:
    """Lives as long as one group of workers does."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._site = replica, replica.site
        self._buffers = Buffers(self._site.model)
        self._reader: Reader | None = None
        self._on_host = self._site.device.type == "cpu"
        self._local = not replica.strategy.shares_gradients and self._site.group.size > 1
        self._lockstep = self._site.lockstep and self._site.group.size > 1
        self._loss: Any = 0.0  # This worker's, times the weight. On a GPU it stays there.
        self._largest = 0
        self.clock = time.perf_counter()
        self._lay_out()
        if self._lockstep:
            lockstep.check_feed(replica.feed, self._site.cut(self._site.learner.grad_accumulation))

    def attempt(self, meet: bool) -> bool:
        """Try one step. Returns whether the workers must meet before the next."""
        site, replica = self._site, self._replica
        site.context.epoch = replica.position.epoch + 1
        site.context.step = replica.position.step + 1
        site.pulse.enter("computing")
        before = self._buffers.copy()
        applied = False
        try:
            window, ballot = self._compute(meet, before)
            vote = self._sums.vote(ballot)  # Every worker reaches this line.
            if self._may_go_on(vote):
                applied = self._conclude(window, vote)
        finally:
            if not applied:
                self._buffers.restore(before)
                replica.tally.rollback()
                self._sums.begin()
        if site.context.step == replica.position.step and site.plan.callbacks:
            reseed(site.plan.seed, "callbacks", site.context.step, device=site.device)
            replica.call_back("on_step_end")
            for name, value in site.context._take_logged():
                replica.tally.add_number(name, value, 1 / site.group.size)  # Steps weigh alike.
            replica.tally.commit()
        return bool(vote.flags & (flags.MEET | flags.HALT))

    def close(self) -> None:
        self._reader = None
        self._sums.close()

    def _compute(self, meet: bool, buffers: list[torch.Tensor]) -> tuple[Window | None, Ballot]:
        """This worker's part. It raises nothing of the user's, since the others await its vote."""
        site, context = self._site, self._site.context
        self._sums.begin()
        for parameter in self._untrained:
            parameter.grad = None
        self._loss, self._largest = 0.0, 0
        window, found, weight, samples = None, 0, 0.0, 0
        if context._failure or context._stop:
            found = flags.HALT
        elif list(map(id, self._replica.optimization.trained())) != self._layout:
            found = flags.RELAYOUT
        else:
            try:
                window = self._read().current()
            except Exception as error:
                context._fail(error)
        pieces = window.pieces if window else []
        try:
            halt = bool(found or context._failure)
            if self._lockstep and lockstep.agree(self._replica.feed.name, halt, len(pieces)):
                pieces = []
            first_buffers = buffers
            for piece in pieces:
                self._largest = max(self._largest, piece.samples)
                counted = self._train_on(piece, piece is pieces[-1])
                weight, samples = weight + counted, samples + (piece.samples if counted else 0)
                if site.plan.deterministic and buffers:  # Only the first piece updates them.
                    first_buffers = self._buffers.copy() if piece.number == 0 else first_buffers
                    self._buffers.restore(first_buffers if piece is pieces[-1] else buffers)
        except Exception as error:
            if site.learner.micro_batch_size == "auto" and is_out_of_memory(error):
                found |= flags.OUT_OF_MEMORY
            if not found & flags.OUT_OF_MEMORY or self._lockstep:
                site.fail(error)
        if self._local and weight and not found and not context._failure:
            self._sums.collect(Vote([]))
            found |= 0 if math.isfinite(self._sums.norm()) else flags.NONFINITE
        if not self._on_host and self._reader is not None:
            self._reader.load_ahead()
        if window is not None:
            found |= flags.DATA | (flags.LAST if window.last else 0)
        found |= flags.HALT if context._failure else flags.MEET if meet or context._stop else 0
        loss = self._loss if self._on_host else 0.0
        return window, Ballot(found, weight, loss, samples, window.fingerprint if window else 0)

    def _train_on(self, piece: Piece, last: bool) -> float:
        site, at = self._site, self._replica.position
        reseed(site.plan.seed, "step", at.step, piece.number, device=site.device)
        output, weight = site.forward(site.learner.step, piece)
        if self._lockstep:
            lockstep.check_all_or_none(not weight)
        total: Any = 0.0
        if weight:
            loss = output.loss
            if not torch.is_tensor(loss) or not (loss.requires_grad or self._own_backward):
                raise ConfigError(
                    "The step's loss has no gradient. Return the tensor that the model's trained "
                    "parameters led to, without .item(), .detach() or no_grad."
                )
            loss = loss.float() if loss.itemsize < 4 else loss
            factor = weight / at.ref * (at.scale if site.learner.precision == "fp16" else 1.0)
            self._sums.before_backward(last)
            site.learner.backward(loss if factor == 1 else loss * factor)
            total = (loss.item() if self._on_host else loss.detach().reshape(())) * weight
            self._loss = self._loss + total
            site.forward.count(self._replica.tally, output, weight)
        self._sums.after_piece(piece, weight, total)
        return weight

    def _may_go_on(self, vote: Vote) -> bool:
        """Whether the vote is on a whole step. If not, prepare for the next attempt."""
        site, feed, at = self._site, self._replica.feed, self._replica.position
        if vote.flags & flags.HALT:
            return False
        if vote.flags & flags.RELAYOUT:
            self._sums.close()
            self._lay_out()
        elif vote.flags & flags.OUT_OF_MEMORY:
            self._sums.begin()
            site.halve(max(site.group.gather(self._largest)), feed.sliceable)
            self._reader = None
        elif not feed.own_split and not vote.agreed:
            site.context._fail(disagreement(feed.name))
        elif vote.flags & flags.DATA:
            return True
        elif at.epoch_steps == 0:
            site.context._fail(empty(feed.name))
        else:
            at.trained, at.progress, self._reader = True, at.progress + 1, None
        return False

    def _conclude(self, window: Window | None, vote: Vote) -> bool:
        """Commit the step. Returns whether its update was applied, rather than skipped."""
        site, replica, at = self._site, self._replica, self._replica.position
        lr, loss, norm = replica.optimization.lr, math.nan, math.nan
        own_weight = vote.ballots[site.group.rank].weight
        if vote.weight:
            self._sums.collect(vote)
            total, norm = self._fetch(vote)
            scale = at.scale if site.learner.precision == "fp16" else 1.0
            factor = at.ref / scale / ((own_weight or 1.0) if self._local else vote.weight)
            loss, norm = total / vote.weight, norm * factor
            if math.isfinite(loss) and not math.isfinite(norm) and vote.weight > 2 * at.ref:
                at.ref = power_of_two(vote.weight)  # Our own guess overflowed: do it again.
                self._reader = None if replica.feed.sliceable else self._reader
                return False
        applied = math.isfinite(loss) and math.isfinite(norm)
        if applied:
            self._apply(vote, factor, norm)
            at.loss = add(at.loss, total, vote.weight)
        elif vote.weight and not self._may_skip(vote, loss):
            return False
        at.progress, at.step, at.epoch_steps = at.progress + 1, at.step + 1, at.epoch_steps + 1
        at.batches += window.batches if window else site.learner.grad_accumulation
        at.trained = bool(vote.flags & flags.LAST)
        replica.stream = window.state if window else None
        if self._reader is not None:
            self._reader.advance()
        if at.trained:
            self._reader = None
        began, self.clock = self.clock, time.perf_counter()
        speed = vote.samples / (self.clock - began)
        site.outbox.step(
            Step(
                at.step, at.epoch + 1, time.time(), loss, lr, norm, vote.samples, speed, not applied
            )
        )
        return applied

    def _fetch(self, vote: Vote) -> tuple[float, float]:
        """The summed loss and the gradient's norm: the one wait for the device in a step."""
        group, norm = self._site.group, self._sums.norm()
        if vote.flags & flags.NONFINITE:
            norm = math.nan
        if self._on_host or isinstance(self._sums, TreeSums):
            total, norm = vote.loss, float(norm)
            group.check()
            return total, norm
        both = torch.zeros(2, device=self._site.device)
        both[0] += self._loss
        group.all_reduce(both)
        both[1] += norm
        total, norm = group.fetch(both)
        return total, norm

    def _apply(self, vote: Vote, factor: float, norm: float) -> None:
        site, replica, at = self._site, self._replica, self._replica.position
        if self._buffers and site.group.size > 1:
            # The buffers of the first worker that has a piece win, and all take them.
            first = next(rank for rank, ballot in enumerate(vote.ballots) if ballot.weight)
            self._buffers.broadcast(site.group, 0 if site.plan.deterministic else first)
        if site.learner.clip_norm is not None:
            factor *= min(site.learner.clip_norm / (norm + 1e-6), 1.0)
        self._sums.scale(factor)
        reseed_torch(site.plan.seed, "update", at.step, device=site.device)
        replica.strategy.update(replica.peers())
        if site.learner.schedule_every == "step":
            replica.optimization.schedule()
        if replica.ema:
            replica.ema.update(at.updates)
        replica.tally.commit()
        at.updates, at.nonfinite, at.ref = at.updates + 1, 0, power_of_two(vote.weight)
        if site.learner.precision == "fp16":
            at.grow_scale()

    def _may_skip(self, vote: Vote, loss: float) -> bool:
        """After a non-finite loss or gradient. If not, the run fails."""
        site, at = self._site, self._replica.position
        if site.learner.precision == "fp16" and math.isfinite(loss) and at.shrink_scale():
            site.outbox.note(
                f"Step {at.step + 1} overflowed; the loss scale is {at.scale:g}", "INFO"
            )
            return True
        what = f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if site.learner.on_nonfinite == "skip" and at.nonfinite + 1 < NONFINITE_IN_A_ROW:
            at.nonfinite += 1
            site.outbox.note(f"{what} in step {at.step + 1}: the update is skipped", "WARNING")
            return True
        culprits = (rank for rank, b in enumerate(vote.ballots) if not math.isfinite(b.loss))
        run = f", {at.nonfinite + 1} steps in a row" if at.nonfinite else ""
        site.context._fail(FloatingPointError(what + run), next(culprits, 0))
        return False

    def _read(self) -> Reader:
        if self._reader is None:
            site, replica, at = self._site, self._replica, self._replica.position
            cut = site.cut(site.learner.grad_accumulation)
            opening = partial(replica.feed.open, at.epoch, at.batches, cut, replica.stream)
            self._reader = Reader(opening, site.device, site.pulse)
        return self._reader

    def _lay_out(self) -> None:
        site, replica = self._site, self._replica
        trained = replica.optimization.trained()
        self._layout = list(map(id, trained))
        self._own_backward = site.learner.backward is not torch.Tensor.backward
        chosen = set(self._layout)
        named = dict(site.model.named_parameters())
        self._untrained = [p for p in named.values() if id(p) not in chosen and p.requires_grad]
        names = sorted(name for name, parameter in named.items() if id(parameter) in chosen)
        replica.ever_trained.update(names)
        if len(set(site.group.gather(fingerprint(names)))) > 1:
            raise ConfigError("The workers train different parameters: freeze the same on all")
        if site.plan.deterministic and not self._local:
            self._sums: Sums = TreeSums(trained, site.group, sparse_parameters(site.model))
        elif site.group.size > 1 and not self._local:
            self._sums = FlatSums(trained, site.group, sparse_parameters(site.model))
        else:
            self._sums = Sums(trained, site.group)
