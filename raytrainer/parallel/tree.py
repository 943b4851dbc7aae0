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
from raytrainer.parallel import vote as flags
from raytrainer.parallel.flat import lay_out, take
from raytrainer.parallel.sums import Sums
from raytrainer.parallel.vote import Ballot, Vote


@dataclass
class _Node:
    """The sum of pieces `first` to `first + width`. Without `flats`, they were all left out."""

    first: int
    width: int
    flats: list[torch.Tensor] | None


class TreeSums(Sums):
    counts_loss = True

    def __init__(
        self, parameters: Sequence[nn.Parameter], group: Group, sparse: Collection[int]
    ) -> None:
        super().__init__(parameters, group)
        self._buckets = lay_out(parameters, sparse, math.inf)
        self.begin()

    def begin(self) -> None:
        super().begin()
        self._nodes: list[_Node] = []
        self._used: set[int] = set()
        self._totals: list[tuple[float, float]] = []
        self._strays: list[tuple[int, torch.Tensor]] = []

    def after_piece(self, piece: Piece, weight: float, loss: float | torch.Tensor) -> None:
        flats = None
        if weight:
            flats = self._zeros()
            for bucket, flat in zip(self._buckets, flats, strict=True):
                self._used.update(
                    take(bucket, bucket.views(flat, self.parameters), self.parameters)
                )
            self._totals.append((weight, float(loss)))
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None and weight:
                self._strays.append((index, parameter.grad))
            parameter.grad = None
        _push(self._nodes, _Node(piece.number, 1, flats))

    def vote(self, ballot: Ballot) -> Vote:
        stray = flags.STRAYS if self._strays else 0
        return super().vote(ballot._replace(flags=ballot.flags | stray))

    def collect(self, vote: Vote) -> None:
        shape = [(node.first, node.width, node.flats is not None) for node in self._nodes]
        workers = self._group.gather((shape, self._used, self._totals))
        nodes: list[_Node] = []
        for rank, (theirs, _, _) in enumerate(workers):
            for place, (first, width, filled) in enumerate(theirs):
                own = rank == self._group.rank
                flats = self._nodes[place].flats if own else self._zeros() if filled else None
                for flat in flats or ():
                    self._group.broadcast(flat, rank)
                _push(nodes, _Node(first, width, flats))
        total = None
        for node in reversed(nodes):
            total = _add(node.flats, total)
        self._nodes = []
        self.tensors = list(total or ())
        used = set().union(*(used for _, used, _ in workers))
        for bucket, flat in zip(self._buckets, self.tensors, strict=False):
            for index, view in zip(
                bucket.offsets, bucket.views(flat, self.parameters), strict=True
            ):
                self.parameters[index].grad = view if index in used else None
        self._add_strays(vote, self._strays)
        totals = [total for _, _, theirs in workers for total in theirs]
        vote.weight = math.fsum(weight for weight, _ in totals)
        vote.loss = sum(loss for _, loss in totals)

    def _zeros(self) -> list[torch.Tensor]:
        return [self.parameters[0].new_zeros(b.numel, dtype=b.dtype) for b in self._buckets]


def _push(nodes: list[_Node], node: _Node) -> None:
    while nodes:
        left = nodes[-1]
        if (left.width, left.first + left.width) != (node.width, node.first):
            break
        if left.first % (2 * left.width):
            break
        node = _Node(left.first, 2 * left.width, _add(nodes.pop().flats, node.flats))
    nodes.append(node)


def _add(
    left: list[torch.Tensor] | None, right: list[torch.Tensor] | None
) -> list[torch.Tensor] | None:
    if left and right:
        torch._foreach_add_(left, right)
    return left or right
