"""Training on a loss over the whole batch, with the memory of one piece.

All encode their pieces. The worker with the first one runs the step on all rows, and so alone
gives a gradient to what only the step uses. Each then takes its rows' gradients back through
`encode`, which it runs again, under the same seeds, unless it has kept its only graph.

`Learner.encode`: each piece's rows, and their way to the one worker that sees the whole batch.

They go by the hosts, where an exchange is whole or raises, also between GPUs.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.learner import StepFunction
from raytrainer.losses import model_calls
from raytrainer.state.transaction import StepTransaction
from raytrainer.train import lockstep
from raytrainer.train.errors import ErrorSync
from raytrainer.train.forward_backward import Fetch, ForwardBackward
from raytrainer.train.user_step import UserStep
from raytrainer.utils.pytree import leaves_with_paths, map_tensors

Rows = dict[str, torch.Tensor]  # A nest's tensors, by their paths, in its order.
UNREPEATED_ROWS = (
    "gives other rows when it sees a piece again, so the gradient is not that of the loss. "
    "Draw from a global generator or from one that exists before the fit, and keep state in "
    "buffers or in rt.context().state."
)
_ALL_TRAINED = (
    "In the step, all floating-point rows from encode require a gradient. Detach those that have "
    "none, such as weights or targets."
)


class EncodedMicrobatch(NamedTuple):
    piece: Microbatch
    nest: Any
    rows: Rows


class GatheredEncodings(NamedTuple):
    """What all workers know of a batch."""

    stopped: bool  # Some worker will not go on.
    more: bool  # Some worker had a window.
    held: list[list[Rows]]  # By rank, each piece's.

    @property
    def leader(self) -> int | None:
        """The worker with the batch's first piece."""
        return next((rank for rank, own in enumerate(self.held) if own), None)

    def joined(self, device: torch.device, shared: Collection[str] = ()) -> Rows:
        """Concatenate all ranks' rows. The first microbatch gives those at the `shared` paths."""
        pieces = [rows for own in self.held for rows in own]
        forms = [
            {k: (tuple(t.shape[1:]), t.dtype) for k, t in rows.items() if k not in shared}
            for rows in pieces
        ]
        if other := next((form for form in forms if form != forms[0]), None):
            raise ConfigError(
                f"encode gives rows of {_said(forms[0])} for one piece and of {_said(other)} for "
                "another. Give them the same keys, and one shape, as by pooling, or by padding to "
                "a fixed length."
            )
        moved = [{path: each.detach().to(device) for path, each in own.items()} for own in pieces]
        return model_calls.concatenate_rows(moved, shared)

    def dealt(self, whole: Rows, rank: int, shared: Collection[str] = ()) -> list[Rows]:
        """Of values for the joined rows, those for each of a worker's pieces."""
        pieces = [rows for own in self.held for rows in own]
        parts = {
            path: [each] if path in shared else each.split([len(rows[path]) for rows in pieces])
            for path, each in whole.items()
        }
        first = sum(map(len, self.held[:rank]))
        own = range(first, first + len(self.held[rank]))
        return [{path: each[n] for path, each in parts.items() if n < len(each)} for n in own]


def encoded(forward: UserStep, encode: StepFunction, piece: Microbatch) -> EncodedMicrobatch | None:
    """`None` for a piece that is left out."""
    if (given := forward.call(encode, piece)) is None:
        return None
    # Without a graph, a view must not keep all that it is a view of.
    nest = map_tensors(given, lambda t: t if torch.is_grad_enabled() else t.clone(), _refuse)
    if not (rows := {path: leaf for path, leaf in leaves_with_paths(nest) if leaf is not None}):
        raise ConfigError(
            "encode returned no tensor. Return one or more, with a row for each sample."
        )
    wanted = (piece.samples,) if piece.is_count_exact else next(iter(rows.values())).shape[:1]
    for tensor in rows.values():
        if not tensor.ndim or tensor.shape[:1] != wanted:
            raise ConfigError(
                f"encode gives a tensor of shape {tuple(tensor.shape)} for "
                f"{wanted[0] if wanted else piece.samples} samples. Each must have one row for "
                "each sample. Use anything else, such as a temperature, in the step."
            )
    return EncodedMicrobatch(piece._replace(batch=None), nest, rows)


def all_gather_rows(
    group: ProcessGroup,
    faults: ErrorSync,
    own: Sequence[Rows],
    serve: Callable[[], None],
    stop: bool,
    more: bool = True,
) -> GatheredEncodings:
    """All-gather each rank's rows. `serve` first finishes what the other ranks' passes need."""
    held: list[Rows] = []
    with faults.held():
        held = [] if stop else [sendable(group, each) for each in own]
    serve()
    told = group.all_gather_object((stop or faults.failure is not None, more, held))
    stops, mores, everyones = zip(*told, strict=True)
    return GatheredEncodings(any(stops), any(mores), list(everyones))


def sendable(group: ProcessGroup, rows: Rows) -> Rows:
    rows = {path: tensor.detach() for path, tensor in rows.items()}
    return rows if group.size == 1 else {k: t.to("cpu", copy=True) for k, t in rows.items()}


def as_leaves(rows: Rows) -> Rows:
    """Let the rows that can have a gradient collect one."""
    return {k: t.requires_grad_(t.is_floating_point() or t.is_complex()) for k, t in rows.items()}


def gradients_of(group: ProcessGroup, leaves: Rows) -> Rows:
    return sendable(group, {path: t.grad for path, t in leaves.items() if t.grad is not None})


def as_one_piece(first: EncodedMicrobatch, rows: Rows) -> Microbatch:
    """The whole batch, in the form that `encode` gave its first piece."""
    each = map(rows.__getitem__, first.rows)
    batch = map_tensors(first.nest, lambda _: next(each))
    return first.piece._replace(samples=_length(rows), batch=batch, is_count_exact=True)


def _length(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def _said(form: dict[str, Any]) -> str:
    return ", ".join(f"{path} {shape} {dtype}".lstrip() for path, (shape, dtype) in form.items())


def _refuse(value: Any) -> None:
    if value is not None:
        raise ConfigError(
            f"encode returned a {type(value).__name__}, which cannot be joined over the pieces. "
            "Return tensors with a row for each sample, in dicts, tuples or lists."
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
        counts = Counter(
            piece.batch_index for piece in pieces if piece.samples or not self.lockstep
        )
        told = self.parallel.mesh.data.all_gather_object(None if self.is_stopped else counts)
        batches = [] if None in told else sorted(set().union(*told))  # type: ignore[arg-type]
        with self.faults.held():
            for batch in batches if self.lockstep else ():
                lockstep.check_counts("train", [each[batch] for each in told if each is not None])
        self._begin_batches()
        for batch in batches:
            own = [piece for piece in pieces if piece.batch_index == batch]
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
        self.faults.sync_shards()
        gradients = (
            None if leader is None else self.parallel.mesh.data.broadcast_object(gradients, leader)
        )
        if self._twice and (not self.deterministic or (pieces and pieces[0].number == 0)):
            self._counted = self._buffers.copy()
        dealt = [
            dict(
                zip(
                    call.own,
                    call.gathered.dealt(own, self.parallel.mesh.data.rank, call.shared),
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
        self.batch_norm.sync_statistics()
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
            ForwardBackward._sync_left_out(self, left_out=found is None)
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
        if batch.leader == self.parallel.mesh.data.rank:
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
        call.gathered = self._all_gather_rows(list(call.own.values()), more=True)
        self._calls.append(call)
        return call

    def _all_gather_rows(self, own: list[Rows], more: bool) -> GatheredEncodings:
        return all_gather_rows(
            self.parallel.mesh.data, self.faults, own, self._sync_passes, self.is_stopped, more
        )

    def _encode(self, pieces: list[Microbatch], index: int) -> EncodedMicrobatch | None:
        assert self.learner.encode is not None
        piece = self.fetched(
            self._fetch, pieces, index, self.reuses_data or not torch.is_grad_enabled()
        )
        self.reseed(piece.number)
        with self.parallel.forwarding():
            return encoded(self.forward, self.learner.encode, piece)

    def _step_on(self, first: EncodedMicrobatch, joined: Rows) -> list[Rows] | None:
        leaves = as_leaves(joined)
        self.reseed("batch", first.piece.batch_index)
        whole = as_one_piece(first, {path: leaf.clone() for path, leaf in leaves.items()})
        try:
            if not self._learn_from(whole, last=False):
                return None
        except RuntimeError as error:
            if re.search("requires.grad|differentiable", str(error)):
                raise ConfigError(f"{error} {_ALL_TRAINED}") from error
            raise
        return [gradients_of(self.parallel.mesh.data, leaves)]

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

    def _sync_left_out(self, *, left_out: bool) -> None:
        """The step runs on one worker."""
