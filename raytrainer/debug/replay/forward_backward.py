"""The work of all of a run's workers, done by one process in turn, up to a chosen step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.debug.replay.batch_norm import InterleavedBatchNorm
from raytrainer.debug.replay.loader import AllRanksLoader
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.debug.replay.recorded_step import RecordedStep
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.learner import Output, StepFunction
from raytrainer.losses.plan import LossMethod
from raytrainer.optim import hyperparameters
from raytrainer.state.transaction import StepTransaction
from raytrainer.train.context import context
from raytrainer.train.forward_backward import Fetch, ForwardBackward
from raytrainer.train.grad_cache import GradCache
from raytrainer.train.loss_rescaling import LossRescaling
from raytrainer.train.output_gathering import OutputGathering
from raytrainer.train.user_step import UserStep
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.pytree import copy_batch


class StepReachedError(BaseException):
    """Unwinds the loop at the step, whose transaction is then taken back."""

    def __init__(self, work: ReplayForwardBackward, pieces: list[Microbatch]) -> None:
        self.work, self.pieces = work, pieces


class ReplayUserStep(UserStep):
    """The user's code sees the rank that had the piece."""

    states: RankStates

    def call(self, step: StepFunction, piece: Microbatch) -> Any:
        context().rank = piece.origin.rank
        self.states.turn_to(piece.origin.rank)
        return super().call(step, piece)


@dataclass(kw_only=True)
class ReplayForwardBackward(ForwardBackward):
    """`goal` is the phase to arrive at, in the past's step.

    If ranks are kept `apart`, each has gradients and buffers of its own, as in the run.
    """

    forward: ReplayUserStep
    crowd: AllRanksLoader
    past: RecordedStep
    goal: int
    apart: bool

    def begin(self, phase: int) -> None:
        super().begin(phase)
        self._is_goal = (self.state.position.step + 1, phase) == (self.past.step, self.goal)
        self.waits = True
        self.losses: list[
            tuple[Microbatch, float, float]
        ] = []  # With their weights, of those that count.

    def cut(self) -> BatchSplitter:
        return self.crowd.all_ranks(super().cut())

    def run(self, pieces: list[Microbatch], fetch: Fetch, transaction: StepTransaction) -> None:
        if self.crowd.is_stale:
            self.flags |= flags.AGAIN  # That opens the data anew.
            return
        kept = list(_copies(pieces, fetch)) if self._is_goal else []
        self.compute(pieces, fetch, transaction)
        if kept and not self.is_stopped:
            raise StepReachedError(self, kept)
        self._follow_record()

    def compute(self, pieces: list[Microbatch], fetch: Fetch, transaction: StepTransaction) -> None:
        """Leaves the sum of all ranks' gradients, and the buffers of the first that counts."""
        self.losses, buffers = [], self.state.buffers
        workers = self.past.cutting(self.state.position.step + 1).workers
        context().world_size = self.forward.data_size = workers
        self.forward.states.turn_to(0)
        self.forward.states.begin_step(workers)
        shares = [list(own) for _, own in groupby(pieces, lambda piece: piece.origin.rank)]
        together = (
            self.batch_norm.is_global or self.exchanges or self.plan.method > LossMethod.COUNT
        )
        if len(shares) < 2 or not self.apart or together:
            super().run(pieces, fetch, transaction)
        else:
            before, first, sums = buffers.copy(), None, dict[torch.Tensor, torch.Tensor]()
            for own in shares:
                self._restore(before)
                super().run(own, fetch, transaction)
                if first is None and self.losses:
                    first = buffers.copy()
                self._set_aside(sums)
            self._restore(first or before)
            for parameter, gradient in sums.items():
                parameter.grad = gradient
        context().rank = 0
        self.forward.states.end_step()

    def fetched(
        self, fetch: Fetch, pieces: list[Microbatch], index: int, again: bool
    ) -> Microbatch:
        self.forward.states.turn_to(pieces[index].origin.rank)  # Before a dry run copies the state.
        return super().fetched(fetch, pieces, index, again)

    def add_gradient(self, piece: Microbatch, output: Output, weight: Number, *rest: Any) -> None:
        self.losses.append((piece._replace(batch=None), output.loss.item(), float(weight)))
        super().add_gradient(piece, output, weight, *rest)

    def _restore(self, copies: list[torch.Tensor]) -> None:
        """Restore the buffers, except running statistics that go on from rank to rank."""
        norm = self.batch_norm
        chained = norm.chained if isinstance(norm, InterleavedBatchNorm) else BufferTracker.at([])
        kept = chained.copy()
        self.state.buffers.restore(copies)
        chained.restore(kept)

    def _follow_record(self) -> None:
        """Update as the run did. It may since have been made longer, or given another rate."""
        state, first = self.state, self.state.phases.each[0]
        step, optimizers = state.position.step + 1, state.optimization.by_phase[self.phase]
        recorded = self.past.hyperparameters(step, has_first_phase=not step % first.every)
        known = hyperparameters.write(optimizers, self.phase_name, recorded)
        if not (known or self.phase) and first.scheduler is not None:
            self._follow_first_rate(self.past.lr(step))

    def _follow_first_rate(self, rate: float | None) -> None:
        """Earlier runs recorded only the first group's. The others keep their ratios to it."""
        optimization = self.state.optimization
        groups = [group for each in optimization.by_phase[0] for group in each.param_groups]
        scheduled = groups[0].get("initial_lr") and all("initial_lr" in each for each in groups)
        if scheduled and rate is not None and rate != float(optimization.lr):
            for group in groups:
                set_rate(group, rate * float(group["initial_lr"] / groups[0]["initial_lr"]))

    def _set_aside(self, sums: dict[torch.Tensor, torch.Tensor]) -> None:
        for parameter in self.state.model.parameters():
            if (own := parameter.grad) is not None:
                so_far, parameter.grad = sums.get(parameter), None
                if so_far is not None:  # torch wants a dense term first.
                    own = own + so_far if so_far.is_sparse else so_far + own
                sums[parameter] = own


@dataclass(kw_only=True)
class ReplayLossRescaling(ReplayForwardBackward, LossRescaling):
    pass


@dataclass(kw_only=True)
class ReplayGradCache(ReplayForwardBackward, GradCache):
    pass


@dataclass(kw_only=True)
class ReplayOutputGathering(ReplayForwardBackward, OutputGathering):
    def microbatches_of(self, batches: list[Microbatch]) -> list[Microbatch]:
        lengths = [each.samples for each in batches]
        window = StepBatch(super().microbatches_of(batches), len(batches), lengths=lengths)
        return self.crowd.all_ranks(self.cut()).label(window).microbatches


RETRACING: dict[type[ForwardBackward], type[ReplayForwardBackward]] = {
    ForwardBackward: ReplayForwardBackward,
    LossRescaling: ReplayLossRescaling,
    GradCache: ReplayGradCache,
    OutputGathering: ReplayOutputGathering,
}


def _copies(pieces: list[Microbatch], fetch: Fetch) -> Iterator[Microbatch]:
    for index in range(len(pieces)):
        piece = fetch(pieces, index)
        yield piece._replace(batch=copy_batch(piece.batch))


def set_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
