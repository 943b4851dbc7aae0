"""`Learner.encode`: each piece's rows, and their way to the one worker that sees the whole batch.

They go by the hosts, where an exchange is whole or raises, also between GPUs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.comm.group import Group
from raytrainer.data.feed import Piece
from raytrainer.data.nested import map_tensors
from raytrainer.errors import ConfigError
from raytrainer.learner import StepFunction
from raytrainer.training.faults import Faults
from raytrainer.training.forward import Forward

Rows = list[torch.Tensor]  # A nest's tensors, in its order.


class Encoded(NamedTuple):
    piece: Piece
    nest: Any
    rows: Rows


class Gathered(NamedTuple):
    """What all workers know of a batch."""

    stopped: bool  # Some worker will not go on.
    more: bool  # Some worker had a window.
    held: list[list[Rows]]  # By rank, each piece's.

    @property
    def leader(self) -> int | None:
        """The worker with the batch's first piece."""
        return next((rank for rank, own in enumerate(self.held) if own), None)

    def joined(self, device: torch.device) -> Rows:
        pieces = [rows for own in self.held for rows in own]
        forms = [[(tuple(t.shape[1:]), t.dtype) for t in rows] for rows in pieces]
        if other := next((form for form in forms if form != forms[0]), None):
            raise ConfigError(
                f"encode gives rows of {forms[0]} for one piece and of {other} for another. Give "
                "them one shape, as by pooling, or by padding to a fixed length."
            )
        return [torch.cat([t.to(device) for t in same]) for same in zip(*pieces, strict=True)]

    def dealt(self, whole: Sequence[torch.Tensor | None], rank: int) -> list[list[Any]]:
        """Of values for the joined rows, those for each of a worker's pieces."""
        lengths = [len(rows[0]) for own in self.held for rows in own]
        first = sum(map(len, self.held[:rank]))
        parts = [[None] * len(lengths) if each is None else each.split(lengths) for each in whole]
        return [[each[first + n] for each in parts] for n in range(len(self.held[rank]))]


def encoded(forward: Forward, encode: StepFunction, piece: Piece) -> Encoded | None:
    """`None` for a piece that is left out."""
    rows: Rows = []

    def take(tensor: torch.Tensor) -> torch.Tensor:
        wanted = piece.samples if piece.counted or not rows else len(rows[0])
        if not tensor.ndim or (len(tensor) != wanted and (piece.counted or rows)):
            raise ConfigError(
                f"encode gives a tensor of shape {tuple(tensor.shape)} for {wanted} samples. Each "
                "must have one row for each sample. Use anything else, such as a temperature, in "
                "the step."
            )
        # Without a graph, a view must not keep all that it is a view of.
        rows.append(tensor if torch.is_grad_enabled() else tensor.clone())
        return rows[-1]

    if (given := forward.call(encode, piece)) is None:
        return None
    nest = map_tensors(given, take, _refuse)
    if not rows:
        raise ConfigError(
            "encode returned no tensor. Return one or more, with a row for each sample."
        )
    return Encoded(piece._replace(batch=None), nest, rows)


def gather(
    group: Group, faults: Faults, own: Sequence[Encoded], *, stop: bool, more: bool = True
) -> Gathered:
    """All call this."""
    held: list[Rows] = []
    with faults.held():
        held = [] if stop else [[sendable(group, t) for t in each.rows] for each in own]
    faults.serve()
    told = group.gather((stop or faults.failure is not None, more, held))
    stops, mores, everyones = zip(*told, strict=True)
    return Gathered(any(stops), any(mores), list(everyones))


def sendable(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if group.size == 1 else tensor.detach().to("cpu", copy=True)


def as_one_piece(first: Encoded, rows: Rows) -> Piece:
    """The whole batch, in the form that `encode` gave its first piece."""
    each = iter(rows)
    batch = map_tensors(first.nest, lambda _: next(each))
    return first.piece._replace(samples=len(rows[0]), batch=batch, counted=True)


def _refuse(value: Any) -> None:
    if value is not None:
        raise ConfigError(
            f"encode returned a {type(value).__name__}, which cannot be joined over the pieces. "
            "Return tensors with a row for each sample, in dicts, tuples or lists."
        )
