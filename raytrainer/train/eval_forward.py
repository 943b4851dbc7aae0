"""Gives a validation batch's own loss when `micro_batch_size` splits it on the rank that has it.

How a window's pieces reach the step, in a pass without updates.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from raytrainer.data.loader import Microbatch, StepBatch, StepLoader
from raytrainer.data.probe_samples import probe_candidates
from raytrainer.data.sample_matching import SampleOrigins
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.learner import StepFunction
from raytrainer.losses import model_calls
from raytrainer.losses.batch_loss import (
    BatchLoss,
    MicrobatchLossReport,
    UnknownLossError,
    build_loss_report,
)
from raytrainer.losses.formula import TracedLoss
from raytrainer.losses.model_calls import ModelCall
from raytrainer.losses.plan import LossMethod, LossPlan
from raytrainer.losses.tracer import ScalarNode, ScalarTracer
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.train import grad_cache
from raytrainer.train.errors import ErrorSync, is_out_of_memory
from raytrainer.train.loss_probe import LossProbe
from raytrainer.train.predictions import joined_origins, unknown_order
from raytrainer.train.prefetch import moved
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import CopyStream
from raytrainer.utils.seeding import Key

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
            encoded = grad_cache.encoded(self.forward, self.encode, piece)
            if self.tally is None:
                origins.append(_origins_of(piece, encoded))
            if encoded:
                own.append(encoded)
                if self.tally is not None:
                    self.forward.count_logged(self.tally, float(piece.samples))
        held = [each.rows for each in own]
        batch = grad_cache.all_gather_rows(
            self.group, self.faults, held, self.faults.sync_shards, stop, bool(window)
        )
        self._parted = batch.stopped or not batch.more
        if self._parted:
            return batch.stopped, batch.more
        origin = None
        if self.tally is None:  # Predictions need to know their samples.
            origin = joined_origins(
                [each for part in self.group.all_gather_object(origins) for each in part]
            )
        if batch.leader == self.group.rank:
            self.forward.generators.reseed(*key, device=self.device)
            whole = grad_cache.as_one_piece(own[0], batch.joined(self.device))
            self.visit(number, whole._replace(origin=origin))
        elif origin is not None and batch.leader is None and self.group.rank == 0:
            self.visit(number, Microbatch(0, 0, None, origin=origin))
        return batch.stopped, batch.more

    def end(self) -> None:
        """A worker that has broken off meets the others at their next exchange."""
        if not self._parted:
            grad_cache.all_gather_rows(
                self.group, self.faults, [], self.faults.sync_shards, stop=True
            )


def _origins_of(piece: Microbatch, encoded: grad_cache.EncodedMicrobatch | None) -> SampleOrigins:
    """Return the origins of the rows that `encode` has made of a microbatch."""
    origins: SampleOrigins = replace(piece.origin, single=None)
    if origins.alone:
        raise unknown_order("encode")
    if encoded is None:
        return replace(origins, order=())
    return (
        origins
        if piece.is_count_exact
        else SampleOrigins.unchanged(len(next(iter(encoded.rows.values()))))
    )


@dataclass(kw_only=True)
class WholeBatchEvalForward(EvalForward):
    """Each batch is on one rank, so it needs no collective. It lives for one validation pass."""

    step: StepFunction
    feed: StepLoader
    forward: UserStep
    tally: MetricAccumulator
    aside: MetricAccumulator  # For what a step logs that returns None.
    plan: LossPlan = field(default_factory=LossPlan)

    def take(
        self,
        number: int,
        window: StepBatch | None,
        pieces: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        if stop or window is None or len(window.microbatches) < 2 or not window.lengths:
            return super().take(number, window, pieces, key, stop=stop)
        seed = partial(self.forward.generators.reseed, *key, device=self.forward.context.device)
        probe = partial(self._probe, window, seed)
        self.tally.flush_committed()  # A rollback must forget only this batch.
        if self.plan.method == LossMethod.GATHER or not self._rescaled(number, pieces, probe):
            self.tally.rollback()
            self._gathered(number, window, seed, probe)
        self.tally.commit()
        return stop, True

    def _rescaled(
        self, number: int, pieces: Iterator[Microbatch], probe: Callable[[Microbatch], LossProbe]
    ) -> bool:
        """Combine the microbatches' reductions. Returns False if no formula holds for them."""
        measured: list[tuple[Microbatch, TracedLoss, list[tuple[str, Any]]]] = []
        fed, returned, only_logs = 0, set[bool](), False
        for piece in pieces:
            try:
                output, traced = self.forward.traced(self.step, piece, ScalarTracer())
            except (RuntimeError, ValueError, IndexError) as error:
                if is_out_of_memory(error):
                    raise
                return False  # It may need the whole batch. Any other error comes again.
            returned.add(output is not None and not (traced and traced.is_empty))
            logged = self.forward.take_logged()
            if output is None:
                _add(self.aside, logged, float(piece.samples))
                self.aside.commit()
                only_logs |= bool(logged)
                continue
            weight = float(piece.samples if output.weight is None else output.weight)
            if traced is not None:
                if not self._can_explain(traced, partial(probe, piece)):
                    return False
                measured.append((piece, traced, logged))
            else:
                _add(self.tally, logged, weight)
            if weight:
                self.forward.feed(self.tally, output, weight, piece, number)
                fed += 1
        if False in returned and (True in returned or not only_logs):
            # Only the whole batch can tell whether it is left out.
            return False
        try:
            reports = [
                build_loss_report(self.plan, piece.number, traced) for piece, traced, _ in measured
            ]
        except UnknownLossError:
            return False
        return self._add_loss(measured, [each for each in reports if each is not None], fed)

    def _can_explain(self, traced: TracedLoss, probe: Callable[[], LossProbe]) -> bool:
        counts = not traced.is_empty and (traced.weight is None or traced.weight)
        if counts and self.plan.match(traced) is None:
            try:
                probe().update(self.plan, traced)
            except ConfigError:  # The whole batch at once is right in any case.
                self.plan.method, self.plan.calls = LossMethod.GATHER, {}
        return self.plan.method != LossMethod.GATHER

    def _add_loss(
        self,
        measured: list[tuple[Microbatch, TracedLoss, list[tuple[str, Any]]]],
        reports: list[MicrobatchLossReport],
        fed: int,
    ) -> bool:
        batch = BatchLoss(self.plan, reports)
        if not batch.is_consistent:
            return False
        for piece, traced, logged in measured:
            if (weight := batch.microbatch_weight(piece.number)) and batch.formula is not None:
                nodes: list[ScalarNode] = batch.formula.match(traced) or []
                whole = batch.evaluate(nodes)
                self.tally.set_batch_loss(whole.number(), fed)
                self.tally.add_number("loss", whole.number(), weight)
                for name, value, own in batch.weighted_logs(piece.number, logged, whole):
                    self.tally.add_number(name, value, own)
        return True

    def _gathered(
        self,
        number: int,
        window: StepBatch,
        seed: Callable[..., None],
        probe: Callable[[Microbatch], LossProbe],
    ) -> None:
        """Run the step on the whole batch, and the model's calls on its microbatches."""
        if self.plan.calls is None:
            with contextlib.suppress(ConfigError):
                probe(window.microbatches[0]).update_calls(self.plan, needed=False)
        calls, size = self.plan.calls or {}, max(piece.samples for piece in window.microbatches)

        def split(call: ModelCall) -> Any:
            if (shared := calls.get(call.name)) is None:
                return call.run_unsplit()
            starts = range(0, call.samples, size)
            parts = [
                call.run_slice(start, min(start + size, call.samples), shared) for start in starts
            ]
            rows = model_calls.concatenate_rows(
                list(map(model_calls.tensors_by_path, parts)), shared
            )
            return model_calls.replace_tensors(parts[0], rows)

        seed()
        length = window.lengths[0]
        batch = self.feed.reload_samples(window, 0, 0, length)(0, length)
        batch = moved(batch, CopyStream(self.forward.context.device).move)
        step = self.forward.splitting(self.step, batch.samples, split)
        output, weight = self.forward.weighed(step, batch)
        self.forward.count(self.tally, output, weight, batch, number)

    def _probe(self, window: StepBatch, seed: Callable[..., None], piece: Microbatch) -> LossProbe:
        return LossProbe(
            forward=self.forward,
            context=self.forward.context,
            step=self.step,
            seed=seed,
            subsets=partial(probe_candidates, self.feed, window, piece, piece.samples, True),
        )


def _add(tally: MetricAccumulator, logged: list[tuple[str, Any]], weight: float) -> None:
    for name, value in logged if weight else ():
        tally.add_number(name, value, weight)
