"""Gradient sums whose bits do not depend on the number of workers.

Pieces are summed along a fixed binary tree over their numbers. Each worker holds a run of
pieces, sums the whole subtrees within it, and passes those on. Whoever adds them, the same
pairs are added in the same order.

On one machine those subtrees lie in shared memory, and each worker adds a slice of them all.
Elsewhere each is broadcast, and every worker adds them whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.grad_all_reduce import GradReducer, ParameterOrder, lay_out, take
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.utils.deferred_scalar import Number

Shape = tuple[int, int, bool]  # A node's first piece, its width, and whether it has a sum.


class _Node(NamedTuple):
    """Of pieces `first` to `first + width`. Without a `total`, they were all left out."""

    first: int
    width: int
    total: Any


class _Room(NamedTuple):
    """For one sum of gradients: each bucket's buffer, and the parameters' views of it."""

    flats: list[torch.Tensor]
    views: list[list[torch.Tensor]]


class DeterministicReducer(GradReducer):
    def __init__(
        self, parameters: Sequence[nn.Parameter], group: ProcessGroup, sparse: Collection[int]
    ) -> None:
        super().__init__(parameters, group)
        self._buckets = lay_out(parameters, ParameterOrder.plain(len(parameters)).late, sparse)
        self._shared: list[_Room] = []  # For this worker's first sums of a step, in their order.
        self._shares = bool(parameters) and parameters[0].is_cpu
        self.begin()

    def begin(self) -> None:
        super().begin()
        self._nodes: list[_Node] = []
        self._used: set[int] = set()
        self._strays: list[tuple[int, torch.Tensor]] = []

    def after_piece(self, piece: Microbatch, counts: bool) -> None:
        node = _Node(piece.number, 1, None)
        if counts:
            # A piece that is added to its left twin at once needs no memory of its own.
            twin = self._nodes[-1].total if self._nodes and _pair(self._nodes[-1], node) else None
            room = twin or self._next_room()
            for bucket, views in zip(self._buckets, room.views, strict=True):
                self._used.update(take(bucket, views, self.parameters, add=bool(twin)))
            node = node if twin else _Node(piece.number, 1, room)
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self._strays += [(index, parameter.grad)] if counts else []
                parameter.grad = None
        _push(self._nodes, node, _add_rooms)

    def start_all_reduce(self, ballot: RankStatus) -> Number | None:
        own = [node.total.flats for node in self._nodes if node.total]
        shape = [(node.first, node.width, bool(node.total)) for node in self._nodes]
        self._nodes = []
        shapes, used, found = zip(
            *self._group.all_gather_object_fast((shape, self._used, ballot.flags)), strict=True
        )
        counts = [sum(filled for *_, filled in theirs) for theirs in shapes]
        if any(counts) and not any(each & flags.DROPPED for each in found):
            add = partial(_add_up, [node for theirs in shapes for node in theirs])
            places = [(rank, n) for rank, count in enumerate(counts) for n in range(count)]
            shared = self._sync_shared_memory(own, max(counts))
            self._used = set().union(*used)
            self.tensors = [
                self._group.all_reduce_shared(
                    [(rank, self._shared[n].flats[at]) for rank, n in places], add
                )
                if shared
                else add(self._broadcast(at, own, places))
                for at in range(len(self._buckets))
            ]
        return self.norm()

    def all_reduce_status(
        self, ballot: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        ballot = ballot._replace(flags=ballot.flags | (flags.STRAYS if self._strays else 0))
        ballots, everyones = zip(
            *self._group.all_gather_object_fast((tuple(ballot), totals)), strict=True
        )
        vote = StepStatus([RankStatus(*fields) for fields in ballots])
        pieces = [piece for own in everyones for piece in own]
        vote.weight = math.fsum(weight for weight, _ in pieces)
        vote.loss = sum(loss for _, loss in pieces)
        return vote

    def finish_all_reduce(self, vote: StepStatus) -> None:
        for bucket, flat in zip(self._buckets, self.tensors, strict=False):
            for index, view in zip(bucket.offsets, bucket.views(flat), strict=True):
                self.parameters[index].grad = view if index in self._used else None
        self._all_reduce_strays(vote, self._strays)

    def _next_room(self) -> _Room:
        taken = sum(bool(node.total) for node in self._nodes)
        if taken < len(self._shared):
            return self._shared[taken]
        like = self.parameters[0] if self._buckets else torch.empty(0)
        return self._room([like.new_zeros(each.numel, dtype=each.dtype) for each in self._buckets])

    def _room(self, flats: list[torch.Tensor]) -> _Room:
        return _Room(flats, [b.views(flat) for b, flat in zip(self._buckets, flats, strict=True)])

    def _sync_shared_memory(self, own: list[list[torch.Tensor]], most: int) -> bool:
        """Whether all workers' sums lie in shared memory, once it has grown to hold the `most`."""
        while self._shares and (taken := len(self._shared)) < most:
            made = [self._group.shared_buffer(each.numel, each.dtype) for each in self._buckets]
            flats = [flat for flat in made if flat is not None]
            self._buffers += flats
            if not flats or len(flats) < len(made):
                self._shares, self._shared = False, []
                break
            if taken < len(own):
                torch._foreach_copy_(flats, own[taken])
            self._shared.append(self._room(flats))
        return self._shares

    def _broadcast(
        self, at: int, own: list[list[torch.Tensor]], places: list[tuple[int, int]]
    ) -> Iterator[torch.Tensor]:
        """One at a time, so that few are held at once."""
        bucket, like = self._buckets[at], self.parameters[0]
        for rank, number in places:
            if rank == self._group.rank:
                flat = own[number].pop(0)
            else:
                flat = like.new_empty(bucket.numel, dtype=bucket.dtype)
            self._group.broadcast(flat, rank)
            yield flat
            del flat


def _add_rooms(left: _Room, right: _Room) -> None:
    for own, other in zip(left.flats, right.flats, strict=True):
        own.add_(other)


def _add_up(shapes: Sequence[Shape], terms: Iterable[torch.Tensor]) -> torch.Tensor:
    """Into the first of the `terms`, which are the sums of the nodes that have one."""
    nodes: list[_Node] = []
    terms = iter(terms)
    for first, width, filled in shapes:
        _push(nodes, _Node(first, width, next(terms) if filled else None), torch.Tensor.add_)
    total: Any = None
    while nodes:
        total = _added(nodes.pop().total, total, torch.Tensor.add_)
    return total  # type: ignore[no-any-return]


def _pair(left: _Node, right: _Node) -> bool:
    beside = (left.width, left.first + left.width) == (right.width, right.first)
    return beside and not left.first % (2 * left.width)


def _push(nodes: list[_Node], node: _Node, add: Callable[[Any, Any], object]) -> None:
    while nodes and _pair(nodes[-1], node):
        left = nodes.pop()
        node = _Node(left.first, 2 * left.width, _added(left.total, node.total, add))
    nodes.append(node)


def _added(left: Any, right: Any, add: Callable[[Any, Any], object]) -> Any:
    if left is not None and right is not None:
        add(left, right)
    return right if left is None else left
