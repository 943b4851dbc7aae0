"""One worker's forward and backward passes, in one attempt at one phase."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from raytrainer.data.feed import Piece
from raytrainer.data.nested import copied
from raytrainer.data.seeding import reseed
from raytrainer.devices.later import Number
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.parallel import vote as flags
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.state.phases import Sums
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import Transaction
from raytrainer.training import lockstep
from raytrainer.training.audit import Audit
from raytrainer.training.failure import is_out_of_memory, is_torchs
from raytrainer.training.faults import Faults
from raytrainer.training.forward import Forward
from raytrainer.training.losses import reduction_of
from raytrainer.training.rigor import Rigor

Fetch = Callable[[list[Piece], int], Piece]  # One of the pieces, on the device.


def phase_key(phase: int) -> tuple[int, ...]:
    """For a seed. The first phase draws as a learner without phases does."""
    return (phase,) if phase else ()


@dataclass(kw_only=True)
class Work:
    """Each piece is a loss of its own. It raises nothing of the user's."""

    state: TrainState
    parallel: Parallelism
    faults: Faults
    audit: Audit
    forward: Forward
    learner: Learner
    seed: int
    lockstep: bool
    rigor: Rigor
    least: int = 1  # Samples in a piece.

    def __post_init__(self) -> None:
        self.waits = not self.state.feed.resumable  # For each piece's weight.
        self.begin(0)

    def begin(self, phase: int) -> None:
        self._phase = phase
        self.flags = self.samples = self.largest = 0
        self.logged: list[tuple[str, Number, Number]] = []  # Each with its weight.

    @property
    def is_stopped(self) -> bool:
        return bool(self.flags or self.faults.failure)

    def run(self, pieces: list[Piece], fetch: Fetch, transaction: Transaction) -> None:
        again = self.state.phases.next(after=self._phase) is not None
        for index, piece in enumerate(pieces):
            if self.is_stopped:
                return
            with self._trying(piece):
                self._seed(piece.number)
                last = piece is pieces[-1]
                counts = self._learn_from(self._fetched(fetch, pieces, index, again), last)
                self.parallel.end_piece(piece, counts=counts)
                transaction.after_piece(piece, last)

    def logged_sums(self) -> Sums:
        sums: Sums = {}
        for name, value, weight in self.logged:
            total, before = sums.get(name := self.state.tally.hidden(name), (0.0, 0.0))
            sums[name] = total + float(value) * float(weight), before + float(weight)
        return sums

    def _fetched(self, fetch: Fetch, pieces: list[Piece], index: int, again: bool) -> Piece:
        """If it is needed `again`, what the user's code changes in place is a copy."""
        piece = fetch(pieces, index)
        return piece._replace(batch=copied(piece.batch)) if again else piece

    def _seed(self, *key: int | str) -> None:
        step, device = self.state.position.step, self.state.sharding.device
        reseed(self.seed, "step", step, *key, *phase_key(self._phase), device=device)

    @contextlib.contextmanager
    def _trying(self, piece: Piece) -> Iterator[None]:
        """An error that another attempt can avoid becomes a flag, and any other is held."""
        self.largest = max(self.largest, piece.samples)
        with self.faults.held():
            try:
                with self.rigor:
                    yield
            except Exception as error:
                if self.lockstep or not (remedy := self._remedy(error, piece)):
                    raise
                self.flags |= remedy

    def _remedy(self, error: Exception, piece: Piece) -> int:
        if self.rigor.relents(error):
            return flags.AGAIN
        if self.state.piece_size.adapts and is_out_of_memory(error):
            return flags.OUT_OF_MEMORY
        alone = piece.samples == self.least == 1 and self.state.feed.sliceable
        return flags.TOO_SMALL if alone and is_torchs(error) else 0

    def _learn_from(self, piece: Piece, last: bool) -> bool:
        """Returns whether it counts."""
        state, backward = self.state, self.learner.backward
        step, scale = state.phases.each[self._phase].step, state.phases.guards[self._phase].scale
        with self.parallel.forwarding():
            output, weight = self.forward(step, piece, waits=self.waits)
        self._agree_on(left_out=not weight)
        if not weight:
            return False
        loss, own_backward = output.loss, backward is not torch.Tensor.backward
        if not torch.is_tensor(loss) or not (loss.requires_grad or own_backward):
            raise ConfigError(
                "The step's loss has no gradient. Return the tensor that the model's trained "
                "parameters led to, without .item(), .detach() or no_grad."
            )
        if output.weight is None and self.audit.is_due:
            self.audit.reductions.append(reduction_of(loss, piece.samples))
        self.parallel.backward(loss, weight, scale=scale, last=last, run=backward)
        self._note_logged(weight)
        if self._phase == 0:
            self.forward.feed(state.tally, output, weight, piece)
        self.samples += piece.samples
        return True

    def _agree_on(self, *, left_out: bool) -> None:
        if self.lockstep:
            lockstep.check_all_or_none(self.parallel.group, left_out)

    def _note_logged(self, weight: Number) -> None:
        for name, value in self.forward.count_logged(self.state.tally, weight):
            self.logged.append((name, value, weight))
