"""One worker's own part of a step: its window, forward and backward, up to its ballot."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Piece, Window
from raytrainer.data.seeding import reseed
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.parallel import vote as flags
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.parallel.vote import Ballot
from raytrainer.record.outbox import Outbox
from raytrainer.record.system import Activity
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import Transaction
from raytrainer.training import lockstep
from raytrainer.training.audit import Audit
from raytrainer.training.context import Context, Inbox
from raytrainer.training.failure import is_out_of_memory, is_torchs
from raytrainer.training.faults import Faults
from raytrainer.training.forward import Forward
from raytrainer.training.losses import reduction_of
from raytrainer.training.reader import Reader
from raytrainer.training.rigor import Rigor


@dataclass(kw_only=True)
class Pieces:
    state: TrainState
    parallel: Parallelism
    faults: Faults
    audit: Audit
    forward: Forward
    learner: Learner
    context: Context
    inbox: Inbox
    activity: Activity
    outbox: Outbox
    seed: int
    lockstep: bool
    rigor: Rigor

    def __post_init__(self) -> None:
        self._reader = Reader(self._open, self.context.device, self.activity)
        self._window: Window | None = None
        self._flags, self._samples = 0, 0
        self._waits = not self.state.feed.resumable  # For each piece's weight.
        self._largest, self._least = 0, 1

    def seek(self) -> None:
        """Before the run counts as started, so that other data leaves no trace. All call this."""
        state, at = self.state, self.state.position
        if at.batches and not at.trained and not state.agenda.calendar.limit(at):
            with self.faults.held():
                state.feed.seek(at.epoch, at.batches, self._cut())
            self.faults.agree()

    def lay_out(self) -> None:
        """At the start, and when the trained parameters have changed. All workers call this."""
        try:
            self.state.ever_trained.update(self.parallel.lay_out())
            if self.lockstep:
                lockstep.check_feed(self.state.feed, self._cut())
        except ConfigError as error:  # On all alike.
            self.faults.hold(error)
            self.faults.agree()

    def compute(self, transaction: Transaction, meet: bool) -> Ballot:
        """It raises nothing of the user's, since the others await its vote."""
        at = self.state.position
        self.context.epoch, self.context.step = at.epoch + 1, at.step + 1
        self.parallel.begin()
        self._flags, self._samples, self._largest = 0, 0, 0
        self.audit.reductions.clear()
        self._window = window = self._read()
        self.audit.contents = window.contents if window else 0
        with self.faults.held():
            self._train_on(window.pieces if window else [], transaction)
        self._reader.load_ahead()
        self.faults.serve()
        found = self._flags | (flags.RESHAPED if transaction.reshaped else 0)
        if window is not None:
            found |= flags.DATA | (flags.LAST if window.last else 0)
        found |= flags.HALT if self.faults.failure else flags.MEET if meet or self.inbox.stop else 0
        mark = window.fingerprint if window else 0
        return Ballot(found, samples=self._samples, fingerprint=mark)

    def advance(self) -> None:
        """The window has been used."""
        window, at = self._window, self.state.position
        batches = window.batches if window else self.learner.grad_accumulation
        at.batches += batches
        self.state.feed.advance(batches)
        self._window = None
        self._reader.advance()
        if self._least > 1:
            self._least = 1
            self.close()

    def shrink(self) -> None:
        """After some worker ran out of memory. All call this."""
        self.parallel.begin()
        largest = max(self.parallel.group.gather(self._largest))
        self.close()
        with self.faults.held():
            self.state.piece_size.halve(largest, self.state.feed.sliceable)

    def reload(self) -> None:
        """Before a step is redone: it may have changed its pieces in place."""
        if self.state.feed.resumable:
            self.close()

    def slow_down(self) -> None:
        """After a weight that was read too late, or a kernel that `rigor` refused."""
        self._waits = True
        self.reload()

    def widen(self) -> None:
        """After torch refused some worker's piece of one sample. It holds for this step."""
        self._least = 2
        self.close()

    def close(self) -> None:
        """Let go of the data. It is opened again, at the position, when it is needed."""
        self._window = None
        self._reader.reset()

    def _read(self) -> Window | None:
        if self.faults.failure or self.inbox.stop:
            self._flags = flags.HALT
        elif not self.parallel.is_laid_out:
            self._flags = flags.RELAYOUT
        else:
            try:
                return self._reader.current()
            except Exception as error:
                self.faults.hold(error)  # No worker is in the step's own collectives yet.
        return None

    def _train_on(self, pieces: list[Piece], transaction: Transaction) -> None:
        if self.lockstep:
            pieces = [piece for piece in pieces if piece.samples]  # Only these are counted.
            halt = bool(self._flags or self.faults.failure)
            if lockstep.agree(self.parallel.group, self.state.feed.name, halt, pieces, self.outbox):
                return
        try:
            for index, piece in enumerate(pieces):
                self._largest, last = max(self._largest, piece.samples), piece is pieces[-1]
                with self.rigor:
                    self._learn_from(self._reader.on_device(pieces, index), last)
                transaction.after_piece(piece, last)
        except Exception as error:
            if self.lockstep:
                raise
            if self.rigor.relents(error):
                self._flags |= flags.AGAIN
            elif self.state.piece_size.adapts and is_out_of_memory(error):
                self._flags |= flags.OUT_OF_MEMORY
            elif (
                piece.samples == self._least == 1 and self.state.feed.sliceable and is_torchs(error)
            ):
                self._flags |= flags.TOO_SMALL
            else:
                raise

    def _learn_from(self, piece: Piece, last: bool) -> None:
        state, backward = self.state, self.learner.backward
        reseed(self.seed, "step", state.position.step, piece.number, device=self.context.device)
        with self.parallel.forwarding():
            output, weight = self.forward(self.learner.step, piece, waits=self._waits)
        if self.lockstep:
            lockstep.check_all_or_none(self.parallel.group, not weight)
        if not weight:
            self.parallel.leave_out(piece)
            return
        loss, own_backward = output.loss, backward is not torch.Tensor.backward
        if not torch.is_tensor(loss) or not (loss.requires_grad or own_backward):
            raise ConfigError(
                "The step's loss has no gradient. Return the tensor that the model's trained "
                "parameters led to, without .item(), .detach() or no_grad."
            )
        if output.weight is None and self.audit.is_due:
            self.audit.reductions.append(reduction_of(loss, piece.samples))
        scale = state.guards.scale
        self.parallel.backward(piece, loss, weight, scale=scale, last=last, run=backward)
        self.forward.count(state.tally, output, weight)
        self._samples += piece.samples

    def _cut(self) -> Cut:
        rank, size = self.parallel.data_rank, self.parallel.data_size
        cut = self.state.piece_size.cut(rank, size, self.learner.grad_accumulation)
        return replace(cut, least=self._least)

    def _open(self) -> Iterator[Window]:
        state, at = self.state, self.state.position
        return state.feed.read(at.epoch, at.batches, self._cut())
