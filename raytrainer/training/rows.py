"""`Learner.encode`: each piece's rows, and their way to the one worker that sees the whole batch.

They go by the hosts, where an exchange is whole or raises, also between GPUs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.comm.group import ProcessGroup
from raytrainer.data.feed import Microbatch
from raytrainer.data.nested import map_tensors, paths
from raytrainer.errors import ConfigError
from raytrainer.learner import StepFunction
from raytrainer.losses import model_calls
from raytrainer.training.faults import ErrorSync
from raytrainer.training.forward import UserStep

Rows = dict[str, torch.Tensor]  # A nest's tensors, by their paths, in its order.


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
        return model_calls.joined(moved, shared)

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
    if not (rows := {path: leaf for path, leaf in paths(nest) if leaf is not None}):
        raise ConfigError(
            "encode returned no tensor. Return one or more, with a row for each sample."
        )
    wanted = (piece.samples,) if piece.counted else next(iter(rows.values())).shape[:1]
    for tensor in rows.values():
        if not tensor.ndim or tensor.shape[:1] != wanted:
            raise ConfigError(
                f"encode gives a tensor of shape {tuple(tensor.shape)} for "
                f"{wanted[0] if wanted else piece.samples} samples. Each must have one row for "
                "each sample. Use anything else, such as a temperature, in the step."
            )
    return EncodedMicrobatch(piece._replace(batch=None), nest, rows)


def gather(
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
    told = group.gather((stop or faults.failure is not None, more, held))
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
    return first.piece._replace(samples=_length(rows), batch=batch, counted=True)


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
