"""The work of all of a run's workers, done by one process in turn, up to a chosen step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from raytrainer.data.feed import Piece
from raytrainer.data.nested import copied
from raytrainer.devices.later import Number
from raytrainer.explaining.crowd import Crowd
from raytrainer.explaining.past import Past
from raytrainer.explaining.rank_states import RankStates
from raytrainer.learner import Output, StepFunction
from raytrainer.parallel import vote as flags
from raytrainer.state.transaction import Transaction
from raytrainer.training.context import context
from raytrainer.training.encoding import Encoding
from raytrainer.training.forward import Forward
from raytrainer.training.work import Fetch, Work


class ArrivedError(BaseException):
    """Unwinds the loop at the step, whose transaction is then taken back."""

    def __init__(self, work: Retracing, pieces: list[Piece]) -> None:
        self.work, self.pieces = work, pieces


class Noting(Forward):
    """The user's code sees the rank that had the piece."""

    losses: list[tuple[Piece, float, float]]  # With their weights, of the pieces that count.
    states: RankStates

    def call(self, step: StepFunction, piece: Piece) -> Any:
        context().rank = piece.origin.rank
        self.states.turn_to(piece.origin.rank)
        return super().call(step, piece)

    def __call__(self, step: StepFunction, piece: Piece, *, waits: bool) -> tuple[Output, Number]:
        output, weight = super().__call__(step, piece, waits=True)
        if weight and torch.is_tensor(output.loss):
            self.losses.append((piece._replace(batch=None), output.loss.item(), float(weight)))
        return output, weight


@dataclass(kw_only=True)
class Retracing(Work):
    """`goal` is the phase to arrive at, in the past's step.

    If ranks are kept `apart`, each has gradients and buffers of its own, as in the run.
    """

    forward: Noting
    crowd: Crowd
    past: Past
    goal: int
    apart: bool

    def begin(self, phase: int) -> None:
        super().begin(phase)
        self._is_goal = (self.state.position.step + 1, phase) == (self.past.step, self.goal)

    def run(self, pieces: list[Piece], fetch: Fetch, transaction: Transaction) -> None:
        if self.crowd.is_stale:
            self.flags |= flags.AGAIN  # That opens the data anew.
            return
        kept = list(_copies(pieces, fetch)) if self._is_goal else []
        self.compute(pieces, fetch, transaction)
        if kept and not self.is_stopped:
            raise ArrivedError(self, kept)
        if self.learner.scheduler is not None and not self.learner.phases:
            self._take_recorded_rate()

    def compute(self, pieces: list[Piece], fetch: Fetch, transaction: Transaction) -> None:
        """Leaves the sum of all ranks' gradients, and the buffers of the first that counts."""
        self.forward.losses, buffers = [], self.state.buffers
        context().world_size = self.past.cutting(self.state.position.step + 1).workers
        self.forward.states.begin_step(context().world_size)
        shares = [list(own) for _, own in groupby(pieces, lambda piece: piece.origin.rank)]
        if len(shares) < 2 or not self.apart:
            super().run(pieces, fetch, transaction)
        else:
            before, first, sums = buffers.copy(), None, dict[torch.Tensor, torch.Tensor]()
            for own in shares:
                buffers.restore(before)
                super().run(own, fetch, transaction)
                if first is None and self.forward.losses:
                    first = buffers.copy()
                self._set_aside(sums)
            buffers.restore(first or before)
            for parameter, gradient in sums.items():
                parameter.grad = gradient
        context().rank = 0
        self.forward.states.end_step()

    def _take_recorded_rate(self) -> None:
        """A schedule depends on the run's length, which may have been raised since."""
        optimization, rate = self.state.optimization, self.past.lr(self.state.position.step + 1)
        groups = [group for each in optimization.optimizers for group in each.param_groups]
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
class RetracingEncoded(Retracing, Encoding):
    pass


def _copies(pieces: list[Piece], fetch: Fetch) -> Iterator[Piece]:
    for index in range(len(pieces)):
        piece = fetch(pieces, index)
        yield piece._replace(batch=copied(piece.batch))


def set_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
