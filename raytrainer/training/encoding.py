"""Training on a loss over the whole batch, with the memory of one piece.

All encode their pieces. The worker with the first one runs the step on all rows, and so alone
gives a gradient to what only the step uses. Each then takes its rows' gradients back through
`encode`, which it runs again, under the same seeds, unless it has kept its only graph.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import torch

from raytrainer.data.feed import Piece
from raytrainer.errors import ConfigError
from raytrainer.parallel.buffers import Buffers
from raytrainer.record.outbox import Outbox
from raytrainer.state.transaction import Transaction
from raytrainer.training import lockstep, rows
from raytrainer.training.rows import Encoded, Gathered, Rows
from raytrainer.training.work import Fetch, Work

_UNREPEATED = (
    "encode gives other rows when it sees a piece again, so the gradient is not that of the loss. "
    "Draw from torch's, NumPy's or random's global generator, and keep state in buffers."
)
_ALL_TRAINED = (
    "In the step, all floating-point rows from encode require a gradient. Detach those that have "
    "none, such as weights or targets."
)


@dataclass(kw_only=True)
class Encoding(Work):
    """Every worker makes the same exchanges, whatever has become of its pieces."""

    deterministic: bool
    outbox: Outbox

    def run(self, pieces: list[Piece], fetch: Fetch, transaction: Transaction) -> None:
        self.waits, self._fetch = True, fetch
        counts = Counter(piece.of for piece in pieces if piece.samples or not self.lockstep)
        told = self.parallel.group.gather(None if self.is_stopped else counts)
        batches = [] if None in told else sorted(set().union(*told))  # type: ignore[arg-type]
        with self.faults.held():
            for batch in batches if self.lockstep else ():
                lockstep.check_counts("train", [each[batch] for each in told if each is not None])
        self._buffers = Buffers(self.state.model)
        # Under `deterministic`, every piece begins with these, and only the first one's count.
        self._origin = self._counted = self._buffers.copy() if self.deterministic else []
        for batch in batches:
            own = [piece for piece in pieces if piece.of == batch]
            if not self._learn_from_batch(own, last=batch == batches[-1]):
                return

    def _learn_from_batch(self, pieces: list[Piece], last: bool) -> bool:
        """Returns, alike on all, whether to go on."""
        group, buffers = self.parallel.group, self._buffers
        twice = len(pieces) > 1 or self.deterministic or self.state.sharding.is_split
        before = buffers.copy() if twice and not self.deterministic else []
        own = self._encode_all(pieces, twice)
        self.batch_norm.serve()
        batch = rows.gather(group, self.faults, list(own.values()), stop=self.is_stopped)
        if batch.stopped:
            return False
        gradients = self._gradients(batch, own)
        if twice and (not self.deterministic or (own and pieces[min(own)].number == 0)):
            self._counted = buffers.copy()
        buffers.restore(before)
        dealt: dict[int, Rows] = {}
        if gradients is not None:
            dealt = dict(zip(own, batch.dealt(gradients, group.rank), strict=True))

        def carry(index: int) -> None:
            if self.is_stopped:
                return
            with self._trying(piece := pieces[index]):
                if dealt.get(index):
                    again = self._encode_again(pieces, index, own[index]) if twice else own[index]
                    self._carry(again, dealt[index], last and index == max(dealt))
                self.parallel.end_piece(piece, counts=bool(dealt))

        self.batch_norm.for_each(pieces, carry)
        self.batch_norm.serve()
        if twice:
            buffers.restore(self._counted)
        return True

    def _encode_all(self, pieces: list[Piece], twice: bool) -> dict[int, Encoded]:
        """By their indices. Under `deterministic` the first comes last, and leaves its buffers."""
        found = {}

        def encode(turn: int) -> None:
            index = len(pieces) - 1 - turn if self.deterministic else turn
            if self.is_stopped:
                return
            with self._trying(pieces[index]), torch.set_grad_enabled(not twice):
                encoded = self._encode(pieces, index)
                Work._agree_on(self, left_out=encoded is None)
                if encoded:
                    found[index] = encoded
                    self._note_logged(float(pieces[index].samples))

        self.batch_norm.for_each(pieces, encode)
        return dict(sorted(found.items()))

    def _encode(self, pieces: list[Piece], index: int) -> Encoded | None:
        assert self.learner.encode is not None
        again = not torch.is_grad_enabled() or self.state.phases.next(self._phase) is not None
        piece = self._fetched(self._fetch, pieces, index, again)
        self._buffers.restore(self._origin)
        self._seed(piece.number)
        with self.parallel.forwarding():
            return rows.encoded(self.forward, self.learner.encode, piece)

    def _encode_again(self, pieces: list[Piece], index: int, first: Encoded) -> Encoded:
        again = self._encode(pieces, index)
        assert again is not None, _UNREPEATED
        if self.audit.is_due:
            tolerance = 1e-2 if self.learner.precision == "fp32" else 5e-2
            for path, tensor in first.rows.items():
                one, other = tensor.double(), again.rows[path].detach().double()
                if (one - other).norm() > tolerance * one.norm():
                    self.outbox.warn(_UNREPEATED)
        return again

    def _gradients(self, batch: Gathered, own: dict[int, Encoded]) -> Rows | None:
        """Those of the joined rows. `None` if the batch is left out, or its step fails."""
        group, found = self.parallel.group, None
        if batch.leader is None:
            return None
        if batch.leader == group.rank:
            first = own[min(own)]
            with self._trying(first.piece._replace(samples=0)), self.batch_norm.local():
                found = self._step_on(first, batch.joined(self.state.sharding.device))
        self.faults.serve()
        return group.tell(found, batch.leader)

    def _step_on(self, first: Encoded, leaves: Rows) -> Rows | None:
        for leaf in leaves.values():
            leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex())
        self._seed("batch", first.piece.of)
        whole = rows.as_one_piece(first, {path: leaf.clone() for path, leaf in leaves.items()})
        try:
            if not self._learn_from(whole, last=False):
                return None
        except RuntimeError as error:
            if re.search("requires.grad|differentiable", str(error)):
                raise ConfigError(f"{error} {_ALL_TRAINED}") from error
            raise
        found = {path: leaf.grad for path, leaf in leaves.items() if leaf.grad is not None}
        return rows.sendable(self.parallel.group, found)

    def _carry(self, encoded: Encoded, gradients: Rows, last: bool) -> None:
        products = [
            (tensor * gradients[path].to(tensor.device).conj()).real.sum().float()
            for path, tensor in encoded.rows.items()
            if path in gradients and tensor.requires_grad
        ]
        if products:
            self.parallel.carry(torch.stack(products).sum(), last=last, run=self.learner.backward)

    def _agree_on(self, *, left_out: bool) -> None:
        """The step runs on one worker."""
