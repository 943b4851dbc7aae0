"""Training on a loss over the whole batch, with the memory of one piece.

All encode their pieces. The worker with the first one runs the step on all rows, and so alone
gives a gradient to what only the step uses. Each then takes its rows' gradients back through
`encode`, which it runs again, under the same seeds, unless it has kept its only graph.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from raytrainer.data.feed import Microbatch
from raytrainer.errors import ConfigError
from raytrainer.parallel.buffers import BufferTracker
from raytrainer.state.transaction import StepTransaction
from raytrainer.training import lockstep, rows
from raytrainer.training.rows import EncodedMicrobatch, GatheredEncodings, Rows
from raytrainer.training.work import Fetch, ForwardBackward

UNREPEATED_ROWS = (
    "gives other rows when it sees a piece again, so the gradient is not that of the loss. "
    "Draw from a global generator or from one that exists before the fit, and keep state in "
    "buffers or in rt.context().state."
)
_ALL_TRAINED = (
    "In the step, all floating-point rows from encode require a gradient. Detach those that have "
    "none, such as weights or targets."
)


@dataclass
class SplitCall:
    """A computation that runs on each microbatch, and whose rows are gathered.

    Attributes:
        first: Returns the rows for the microbatch with this index, or None to leave it out.
        again: Does the same for the backward pass.
        shared: The paths of the results that have no rows, and are equal for all microbatches.
        own: What `first` has returned on this rank.
        buffers: The model's buffers before each of those calls, if it must be repeated.
    """

    first: Callable[[int], Rows | None]
    again: Callable[[int], Rows | None]
    shared: Collection[str] = ()
    own: dict[int, Rows] = field(default_factory=dict)
    buffers: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    gathered: GatheredEncodings = field(init=False)


@dataclass(kw_only=True)
class GradCache(ForwardBackward):
    """Every worker makes the same exchanges, whatever has become of its pieces."""

    deterministic: bool

    def run(self, pieces: list[Microbatch], fetch: Fetch, transaction: StepTransaction) -> None:
        self._fetch = fetch
        counts = Counter(piece.of for piece in pieces if piece.samples or not self.lockstep)
        told = self.parallel.group.gather(None if self.is_stopped else counts)
        batches = [] if None in told else sorted(set().union(*told))  # type: ignore[arg-type]
        with self.faults.held():
            for batch in batches if self.lockstep else ():
                lockstep.check_counts("train", [each[batch] for each in told if each is not None])
        self._begin_batches()
        for batch in batches:
            own = [piece for piece in pieces if piece.of == batch]
            if not self._learn_from_batch(own, last=batch == batches[-1]):
                return

    def _begin_batches(self) -> None:
        self.waits, self._buffers = True, BufferTracker(self.state.model)
        # Under `deterministic`, every batch begins with these, and only the first one's count.
        self._origin = self._counted = self._buffers.copy() if self.deterministic else []

    def _learn_from_batch(self, pieces: list[Microbatch], last: bool) -> bool:
        """Returns, alike on all, whether to go on."""
        self._twice = len(pieces) > 1 or self.deterministic or self.state.sharding.is_split
        self._calls: list[SplitCall] = []
        self._buffers.restore(self._origin)
        if (found := self._forward(pieces)) is None:
            return False
        leader, gradients = found
        self.faults.serve()
        gradients = None if leader is None else self.parallel.group.tell(gradients, leader)
        if self._twice and (not self.deterministic or (pieces and pieces[0].number == 0)):
            self._counted = self._buffers.copy()
        dealt = [
            dict(
                zip(
                    call.own,
                    call.gathered.dealt(own, self.parallel.group.rank, call.shared),
                    strict=True,
                )
            )
            for call, own in zip(self._calls, gradients or (), strict=False)
        ]
        counts = gradients is not None and bool(pieces)
        final = max((index for own in dealt for index in own), default=-1)

        def carry(index: int) -> None:
            if not self.is_stopped:
                with self.trying(pieces[index]):
                    self._carry(index, dealt, last and index == final)
                    self.parallel.end_piece(pieces[index], counts=counts)

        self.batch_norm.for_each(pieces, carry)
        self.batch_norm.serve()
        if self._twice:
            self._buffers.restore(self._counted)
        return True

    def _forward(self, pieces: list[Microbatch]) -> tuple[int | None, list[Rows] | None] | None:
        """Run the batch's split calls and its step. It is a collective.

        Returns the rank that has run the step, and on that rank the gradients of each call's
        joined rows, unless the step has left the batch out. Returns None on all if any has stopped.
        """
        first: dict[int, EncodedMicrobatch] = {}

        def encode(index: int) -> Rows | None:
            found = self._encode(pieces, index)
            ForwardBackward._agree_on(self, left_out=found is None)
            if found is None:
                return None
            first[index] = found
            self._note_logged(float(pieces[index].samples))
            return found.rows

        def again(index: int) -> Rows | None:
            return (found := self._encode(pieces, index)) and found.rows

        batch = self._split(SplitCall(encode, again), pieces).gathered
        if batch.stopped:
            return None
        if batch.leader == self.parallel.group.rank:
            with (
                self.trying((own := first[min(first)]).piece._replace(samples=0)),
                self.batch_norm.local(),
            ):
                return batch.leader, self._step_on(own, batch.joined(self.state.sharding.device))
        return batch.leader, None

    def _split(self, call: SplitCall, pieces: list[Microbatch]) -> SplitCall:
        """Run the call on this rank's microbatches, and all-gather the rows.

        Under `deterministic` the first microbatch comes last, and so leaves its buffers.
        """
        repeated = (
            self._buffers
            if self.deterministic
            else BufferTracker(self.state.model, self.plan.call_buffers)
        )
        start, keeps_graph = repeated.copy(), torch.is_grad_enabled() and not self._twice

        def run(turn: int) -> None:
            index = len(pieces) - 1 - turn if self.deterministic else turn
            if self.is_stopped:
                return
            with self.trying(pieces[index]), torch.set_grad_enabled(keeps_graph):
                if turn:
                    repeated.restore(start)
                if self._twice:
                    call.buffers[index] = start if self.deterministic else self.state.buffers.copy()
                if (found := call.first(index)) is not None:
                    call.own[index] = found

        self.batch_norm.for_each(pieces, run)
        call.own = dict(sorted(call.own.items()))
        call.gathered = self._exchange(list(call.own.values()), more=True)
        self._calls.append(call)
        return call

    def _exchange(self, own: list[Rows], more: bool) -> GatheredEncodings:
        return rows.gather(
            self.parallel.group, self.faults, own, self._serve, self.is_stopped, more
        )

    def _encode(self, pieces: list[Microbatch], index: int) -> EncodedMicrobatch | None:
        assert self.learner.encode is not None
        piece = self.fetched(
            self._fetch, pieces, index, self.reuses_data or not torch.is_grad_enabled()
        )
        self.reseed(piece.number)
        with self.parallel.forwarding():
            return rows.encoded(self.forward, self.learner.encode, piece)

    def _step_on(self, first: EncodedMicrobatch, joined: Rows) -> list[Rows] | None:
        leaves = rows.as_leaves(joined)
        self.reseed("batch", first.piece.of)
        whole = rows.as_one_piece(first, {path: leaf.clone() for path, leaf in leaves.items()})
        try:
            if not self._learn_from(whole, last=False):
                return None
        except RuntimeError as error:
            if re.search("requires.grad|differentiable", str(error)):
                raise ConfigError(f"{error} {_ALL_TRAINED}") from error
            raise
        return [rows.gradients_of(self.parallel.group, leaves)]

    def _carry(self, index: int, dealt: list[dict[int, Rows]], last: bool) -> None:
        """Take the gradients of one microbatch's rows back through the calls that gave them."""
        products = []
        for call, by_index in zip(self._calls, dealt, strict=False):
            if gradients := by_index.get(index):
                found = self._repeat(call, index) if self._twice else call.own[index]
                products += [
                    (tensor * gradients[path].to(tensor.device).conj()).real.sum().float()
                    for path, tensor in found.items()
                    if path in gradients and tensor.requires_grad
                ]
        if products:
            self.parallel.carry(torch.stack(products).sum(), last=last, run=self.learner.backward)

    def _repeat(self, call: SplitCall, index: int) -> Rows:
        self.state.buffers.restore(call.buffers[index])
        culprit = "The model" if self.learner.encode is None else "encode"
        if (again := call.again(index)) is None:
            raise ConfigError(f"{culprit} {UNREPEATED_ROWS}")
        if self.audit.is_due:
            tolerance = 1e-2 if self.learner.precision == "fp32" else 5e-2
            for path, tensor in call.own[index].items():
                one, other = tensor.double(), again[path].detach().double()
                if (one - other).norm() > tolerance * one.norm():
                    raise ConfigError(f"{culprit} {UNREPEATED_ROWS}")
        return again

    def _agree_on(self, *, left_out: bool) -> None:
        """The step runs on one worker."""
