"""How a window's pieces reach the step, in a pass without updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from raytrainer.comm.group import ProcessGroup
from raytrainer.data.feed import Microbatch, StepBatch
from raytrainer.data.origins import SampleOrigins
from raytrainer.data.seeding import Key
from raytrainer.learner import StepFunction
from raytrainer.metrics.tally import MetricAccumulator
from raytrainer.training import rows
from raytrainer.training.faults import ErrorSync
from raytrainer.training.forward import UserStep
from raytrainer.training.predictions import joined_origins, unknown_order

Visit = Callable[[int, Microbatch], None]  # With the window's number.


@dataclass
class EvalForward:
    """Each piece by itself. No worker waits for another."""

    visit: Visit

    def begin(self) -> None:
        """Before a run of windows."""

    def take(
        self,
        number: int,
        window: StepBatch | None,
        pieces: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        """Visit a window's pieces. Returns whether this worker stops, and whether data is left."""
        for piece in pieces:
            self.visit(number, piece)
        return stop, window is not None

    def end(self) -> None:
        """After that run, however it has ended."""


@dataclass
class EncodedEvalForward(EvalForward):
    """The whole batch, on the worker with its first piece. All leave at the same exchange."""

    encode: StepFunction
    group: ProcessGroup
    faults: ErrorSync
    forward: UserStep
    tally: MetricAccumulator | None
    device: torch.device

    def begin(self) -> None:
        self._parted = False

    def take(
        self,
        number: int,
        window: StepBatch | None,
        pieces: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        own, origins = [], []
        for piece in pieces:
            encoded = rows.encoded(self.forward, self.encode, piece)
            if self.tally is None:
                origins.append(_origins_of(piece, encoded))
            if encoded:
                own.append(encoded)
                if self.tally is not None:
                    self.forward.count_logged(self.tally, float(piece.samples))
        held = [each.rows for each in own]
        batch = rows.gather(self.group, self.faults, held, self.faults.serve, stop, bool(window))
        self._parted = batch.stopped or not batch.more
        if self._parted:
            return batch.stopped, batch.more
        origin = None
        if self.tally is None:  # Predictions need to know their samples.
            origin = joined_origins([each for part in self.group.gather(origins) for each in part])
        if batch.leader == self.group.rank:
            self.forward.generators.reseed(*key, device=self.device)
            whole = rows.as_one_piece(own[0], batch.joined(self.device))
            self.visit(number, whole._replace(origin=origin))
        elif origin is not None and batch.leader is None and self.group.rank == 0:
            self.visit(number, Microbatch(0, 0, None, origin=origin))
        return batch.stopped, batch.more

    def end(self) -> None:
        """A worker that has broken off meets the others at their next exchange."""
        if not self._parted:
            rows.gather(self.group, self.faults, [], self.faults.serve, stop=True)


def _origins_of(piece: Microbatch, encoded: rows.EncodedMicrobatch | None) -> SampleOrigins:
    """Return the origins of the rows that `encode` has made of a microbatch."""
    origins: SampleOrigins = replace(piece.origin, single=None)
    if origins.alone:
        raise unknown_order("encode")
    if encoded is None:
        return replace(origins, order=())
    return (
        origins
        if piece.counted
        else SampleOrigins.unchanged(len(next(iter(encoded.rows.values()))))
    )
