"""Gradient sums whose bits do not depend on the number of workers.

Pieces are summed along a fixed binary tree over their numbers. Each worker holds a run of
pieces, sums the whole subtrees within it, and passes those on. Whoever adds them, the same
pairs are added in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from raytrainer.comm.group import Group
from raytrainer.data.feed import Piece
from raytrainer.devices.later import Number
from raytrainer.parallel import vote as flags
from raytrainer.parallel.buckets import Order, lay_out, take
from raytrainer.parallel.sums import Sums
from raytrainer.parallel.vote import Ballot, Vote


@dataclass
class _Node:
    """The sum of pieces `first` to `first + width`. Without `flats`, they were all left out."""

    first: int
    width: int
    flats: list[torch.Tensor] | None


class TreeSums(Sums):
    def __init__(
        self, parameters: Sequence[nn.Parameter], group: Group, sparse: Collection[int]
    ) -> None:
        super().__init__(parameters, group)
        self._buckets = lay_out(parameters, Order.plain(len(parameters)).late, sparse)
        self.begin()

    def begin(self) -> None:
        super().begin()
        self._nodes: list[_Node] = []
        self._used: set[int] = set()
        self._strays: list[tuple[int, torch.Tensor]] = []

    def after_piece(self, piece: Piece, counts: bool) -> None:
        node = _Node(piece.number, 1, None)
        if counts:
            # A piece that is added to its left twin at once needs no memory of its own.
            twin = self._nodes[-1].flats if self._nodes and _pair(self._nodes[-1], node) else None
            node.flats = None if twin else self._zeros()
            for bucket, flat in zip(self._buckets, twin or node.flats or (), strict=True):
                views = bucket.views(flat, self.parameters)
                self._used.update(take(bucket, views, self.parameters, add=bool(twin)))
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None and counts:
                self._strays.append((index, parameter.grad))
            parameter.grad = None
        _push(self._nodes, node)

    def send(self, ballot: Ballot) -> Number | None:
        own, self._nodes = self._nodes, []
        shape = [(node.first, node.width, node.flats is not None) for node in own]
        shapes, used, found = zip(
            *self._group.gather((shape, self._used, ballot.flags)), strict=True
        )
        if any(each & flags.DROPPED for each in found):
            return self.norm()
        nodes: list[_Node] = []
        for rank, theirs in enumerate(shapes):
            for first, width, filled in theirs:
                mine = rank == self._group.rank
                _push(nodes, self._from(rank, own.pop(0) if mine else None, first, width, filled))
        total = None
        while nodes:
            total = _add(nodes.pop().flats, total)
        self.tensors, self._used = list(total or ()), set().union(*used)
        return self.norm()

    def vote(self, ballot: Ballot, totals: Sequence[tuple[float, float]]) -> Vote:
        ballot = ballot._replace(flags=ballot.flags | (flags.STRAYS if self._strays else 0))
        ballots, everyones = zip(*self._group.gather((ballot, totals)), strict=True)
        vote, pieces = Vote(list(ballots)), [piece for own in everyones for piece in own]
        vote.weight = math.fsum(weight for weight, _ in pieces)
        vote.loss = sum(loss for _, loss in pieces)
        return vote

    def collect(self, vote: Vote) -> None:
        for bucket, flat in zip(self._buckets, self.tensors, strict=False):
            views = bucket.views(flat, self.parameters)
            for index, view in zip(bucket.offsets, views, strict=True):
                self.parameters[index].grad = view if index in self._used else None
        self._add_strays(vote, self._strays)

    def _from(self, rank: int, own: _Node | None, first: int, width: int, filled: bool) -> _Node:
        node = own or _Node(first, width, self._zeros() if filled else None)
        for flat in node.flats or ():
            self._group.broadcast(flat, rank)
        return node

    def _zeros(self) -> list[torch.Tensor]:
        return [self.parameters[0].new_zeros(b.numel, dtype=b.dtype) for b in self._buckets]


def _pair(left: _Node, right: _Node) -> bool:
    beside = (left.width, left.first + left.width) == (right.width, right.first)
    return beside and not left.first % (2 * left.width)


def _push(nodes: list[_Node], node: _Node) -> None:
    while nodes and _pair(nodes[-1], node):
        left = nodes.pop()
        node = _Node(left.first, 2 * left.width, _add(left.flats, node.flats))
    nodes.append(node)


def _add(
    left: list[torch.Tensor] | None, right: list[torch.Tensor] | None
) -> list[torch.Tensor] | None:
    if left and right:
        torch._foreach_add_(left, right)
    return left or right
