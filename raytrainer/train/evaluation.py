"""A pass over data without updates: each sample once. The workers meet only at its end.

Brings every rank's part of a split's metrics to rank 0, which computes them for all.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from raytrainer.data import rank_agreement
from raytrainer.data.factory import data_mismatch_error, empty_data_error
from raytrainer.data.loader import Microbatch, StepBatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.sample_indices import SampleIndexer
from raytrainer.distributed.mesh import Mesh
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface import from_model_output
from raytrainer.learner import Learner, Output, valid_step_of
from raytrainer.metrics.accumulator import (
    ComputedMetrics,
    MetricAccumulator,
    MetricMemory,
    ValidationSetMetrics,
)
from raytrainer.model.build import keeping_modes, keeping_trained
from raytrainer.state.microbatch_size import MicrobatchSize
from raytrainer.state.worker_state import WorkerState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import BatchesDone, SplitStarted
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import lockstep
from raytrainer.train.context import Context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.errors import ErrorSync, is_out_of_memory
from raytrainer.train.eval_forward import (
    EncodedEvalForward,
    EvalForward,
    Visit,
    WholeBatchEvalForward,
)
from raytrainer.train.prediction_writer import PredictionWriter
from raytrainer.train.predictions import IndexedPredictor
from raytrainer.train.prefetch import BatchPrefetcher
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import map_tensors
from raytrainer.utils.seeding import derive_seed

Predictions = list[tuple[tuple[int, ...], Any]]  # Each with its place in the data's order.
_PROGRESS_SECONDS = 0.2


def all_reduce_metrics(
    mesh: Mesh, faults: ErrorSync, tally: MetricAccumulator, prefix: str, memory: MetricMemory
) -> ComputedMetrics:
    """Return the values on every rank. It is a collective, and all raise if a metric does."""
    group, ledger, is_root = mesh.data, tally.aggregator, mesh.data.rank == 0
    if not tally.replicated and group.size > 1:
        ledger.enforce_size_limit(group.all_gather_object(ledger.store.sizes))
        own = None if is_root else ledger.state_dict()
        for rank in range(1, group.size):
            state = group.broadcast_state(own, rank, is_root)
            if is_root:
                ledger.merge(state)
    own_shares = tally.state_dict()
    held = [group.broadcast_state(own_shares, rank, is_root) for rank in range(group.size)]
    shares = (share for each in held for share in each)
    return faults.broadcast_result(
        lambda: tally.compute(list(shares), prefix, memory), "in a metric"
    )


@dataclass
class _EvalPass:
    windows: int = 0
    whole: bool = False
    paused: bool = False  # At the end of a leg.
    fingerprint: int = 0
    evidence: rank_agreement.BatchEvidence | None = None  # Of its first batch.
    too_large: int = 0  # The samples in a piece that did not fit in memory.


@dataclass(kw_only=True)
class Evaluator:
    """A pass gives `None` if it was broken off for a meeting. `where` names it in an error."""

    mesh: Mesh
    faults: ErrorSync
    forward: UserStep
    learner: Learner
    metrics: Mapping[str, Any]
    sets: Sequence[str]  # The names of the job's data.
    piece_size: MicrobatchSize
    context: Context
    worker_state: WorkerState
    link: ControlClient
    outbox: EventBuffer
    activity: ActivityTimer
    where: str
    in_fit: bool

    def __post_init__(self) -> None:
        self._has_state, kind = False, accelerator_for(self.context.device)
        self._indices: SampleIndexer | None = None  # Only for predictions.
        self._metrics = ValidationSetMetrics(self.metrics, self.sets)
        self._own_size = MicrobatchSize(
            "auto", False, kind, self.outbox, "a validation's microbatch size"
        )

    def measure(
        self, feed: StepLoader, run_total: int | None = None, memory: MetricMemory | None = None
    ) -> ComputedMetrics | None:
        """The metrics over `feed`, on every worker."""
        metrics, local = self._metrics.for_set(feed.name), self.learner.batch_scope == "local"
        tally = MetricAccumulator(
            metrics, self.context.device, Output, replicated=False, plain_means=local
        )
        step = valid_step_of(self.learner)
        # For what the calls have logged that returned None.
        aside = MetricAccumulator(
            {}, self.context.device, Output, replicated=False, plain_means=local
        )

        def start_over() -> None:
            tally.reset()
            aside.reset()

        def visit(window: int, piece: Microbatch) -> None:
            output, weight = self.forward.weighed(step, piece)
            self.forward.count(tally, output, weight, piece, window)
            tally.commit()
            if not weight and output.weight is None:
                self.forward.count_logged(aside, float(piece.samples))
                aside.commit()

        route, take_state_back = self._route(visit, tally), self.worker_state.mark()
        if self._takes_turns(feed):
            route = WholeBatchEvalForward(
                visit, step=step, feed=feed, forward=self.forward, tally=tally, aside=aside
            )
        if not self._cover(feed, route, start_over, run_total):
            return None
        with self.faults.held(self.where):
            tally.flush()
            aside.flush()
        is_stateful = any(self.faults.sync_errors(not self.worker_state.is_empty))
        if is_stateful and isinstance(route, WholeBatchEvalForward) and self.mesh.data.size > 1:
            self._has_state = True
            take_state_back()
            return self.measure(feed, run_total, memory)
        merge = partial(all_reduce_metrics, self.mesh, self.faults)
        computed = merge(tally, feed.name, memory or {})
        # A step that returns None for every batch leaves none out: it only logs.
        return computed if computed.values else merge(aside, feed.name, {})

    def predict(self, feed: StepLoader) -> Predictions | None:
        """This worker's predictions."""
        found: Predictions = []
        indices, labeller = self._labelling(feed, stored=False)

        def visit(window: int, piece: Microbatch) -> None:
            if (predicted := labeller(piece)).preds is not None:
                found.append(
                    ((self.mesh.data.rank * feed.is_presharded, window, piece.number), predicted)
                )

        if not self._cover(feed, self._route(visit), found.clear, None):
            return None
        if not self.faults.broadcast_result(indices.is_shuffled, self.where):
            return [(place, predicted._replace(keys=None)) for place, predicted in found]
        return found

    def predict_into(self, feed: StepLoader, output: PredictionWriter) -> Predictions | None:
        """Write the predictions to `output`, so that none are left to return."""
        indices, labeller = self._labelling(feed, stored=True)

        def visit(window: int, piece: Microbatch) -> None:
            if window >= output.done:
                output.add(window, piece, labeller(piece))
            else:
                output.recheck(window, piece)

        self.faults.broadcast_result(indices.check)
        if output.open(by_position=indices.indices_are_positions):
            if not self._cover(feed, self._route(visit), output.start_over, None, output):
                return None
            output.end_leg()
            output.finish()
        return []

    def _labelling(
        self, feed: StepLoader, *, stored: bool
    ) -> tuple[SampleIndexer, IndexedPredictor]:
        self._indices = SampleIndexer(feed, stored)
        together = self.learner.lockstep and self.mesh.world.size > 1
        return self._indices, IndexedPredictor(self._preds, self.context, stored, together)

    def _preds(self, piece: Microbatch) -> Any:
        step = self.learner.predict_step or valid_step_of(self.learner)
        if (output := self.forward.call(step, piece)) is None:
            return None
        if self.learner.predict_step is None and not isinstance(output, Output):
            wrapped = from_model_output(output, piece.batch)
            if wrapped and getattr(wrapped.loss, "ndim", None) == 0:  # Else it is a prediction too.
                output = wrapped
        preds = output.preds if isinstance(output, Output) else output
        is_scalar = torch.is_tensor(preds) and preds.ndim == 0
        if is_scalar and piece.samples == 1 and self.learner.predict_step is not None:
            preds, is_scalar = preds[None], False  # It has squeezed the batch's dimension away.
        if preds is None or is_scalar:
            raise ConfigError(
                "predict found no predictions: return rt.Output(preds=...) from the step, or "
                "give the learner a predict_step"
            )
        return map_tensors(preds, lambda tensor: tensor.to("cpu", copy=True))

    def _route(self, visit: Visit, tally: MetricAccumulator | None = None) -> EvalForward:
        """A `predict_step` of the user's own gets the pieces as they are."""
        encode = self.learner.encode
        if encode is None or (tally is None and self.learner.predict_step is not None):
            return EvalForward(visit)
        return EncodedEvalForward(
            visit, encode, self.mesh.data, self.faults, self.forward, tally, self.context.device
        )

    def _takes_turns(self, feed: StepLoader) -> bool:
        """Whether each batch is measured on one rank, so that no value depends on their number."""
        learner = self.learner
        splits = learner.batch_scope == "local" or learner.lockstep or learner.encode is not None
        # What goes on from batch to batch in `context().state` must stay with its rows.
        has_state = self.mesh.data.size > 1 and (self._has_state or self.worker_state.in_use)
        return not (splits or has_state or feed.is_presharded)

    def _size_for(self, route: EvalForward) -> MicrobatchSize:
        """A whole batch is more than a rank's share in training, so it is split if it must be."""
        whole = isinstance(route, WholeBatchEvalForward) and self.mesh.data.size > 1
        return (
            self._own_size if whole and self.learner.micro_batch_size is None else self.piece_size
        )

    def _cut(self, route: EvalForward) -> BatchSplitter:
        cut = self._size_for(route).cut(self.mesh.data.rank, self.mesh.data.size)
        if self._indices is not None:
            return replace(cut, with_indices=True, with_origins=True)
        return replace(cut, round_robin=isinstance(route, WholeBatchEvalForward))

    def _cover(
        self,
        feed: StepLoader,
        route: EvalForward,
        start_over: Callable[[], None],
        run_total: int | None,
        legs: PredictionWriter | None = None,
    ) -> bool:
        """Visit this worker's pieces. Returns, alike on all, whether every worker got through.

        With `legs`, the workers also meet on the way, and starting over goes back only that far.
        """
        self.context.split = feed.name.removeprefix("valid/") if self.in_fit else feed.name
        at = {"epoch": self.context.epoch, "step": self.context.step}
        take_state_back = self.worker_state.mark()
        while True:
            own = _EvalPass(legs.start if legs else 0)
            self.outbox.announce(
                SplitStarted(
                    split=feed.name,
                    done=own.windows,
                    total=feed.batches_per_epoch,
                    run_total=run_total,
                    **at,
                )
            )
            passes = self._walk(feed, route, own, legs)
            if not (largest := max(each.too_large for each in passes)):
                break
            with self.faults.held(self.where):
                self._size_for(route).halve(largest, feed.sliceable)
            self.faults.sync_errors()
            start_over()
            take_state_back()
        if not all(each.whole for each in passes):
            return False
        evidence = [each.evidence for each in passes if each.evidence]
        if feed.source and not rank_agreement.is_identical(evidence):
            with self.faults.held(self.where):
                rank_agreement.check_same_samples(evidence, feed.source)
            self.faults.sync_errors()
        if not any(each.windows for each in passes):
            self.faults.hold(empty_data_error(feed.name), self.where)
        elif not feed.is_presharded and len({each.fingerprint for each in passes}) > 1:
            self.faults.hold(data_mismatch_error(feed.name), self.where)
        else:
            return True
        self.faults.sync_errors()
        return False

    def _walk(
        self, feed: StepLoader, route: EvalForward, own: _EvalPass, legs: PredictionWriter | None
    ) -> list[_EvalPass]:
        cut = self._cut(route)
        reader = BatchPrefetcher(
            partial(feed.open_limited, 0, own.windows, cut), self.context.device, self.activity
        )
        while True:
            self._try_leg(feed, route, own, reader, legs)
            passes: list[_EvalPass] = self.faults.sync_errors(own)
            got_there = all(each.whole or each.paused for each in passes)
            if not (legs and got_there and any(each.paused for each in passes)):
                return passes
            legs.end_leg()

    def _try_leg(
        self,
        feed: StepLoader,
        route: EvalForward,
        own: _EvalPass,
        reader: BatchPrefetcher,
        legs: PredictionWriter | None,
    ) -> None:
        own.paused, model = False, self.context.model
        route.begin()
        phased = keeping_trained(model) if self.learner.phases else contextlib.nullcontext()
        with self.faults.held(self.where), keeping_modes(model), phased, torch.no_grad():
            model.eval()
            try:
                self._visit_all(feed, route, own, reader, legs)
            except Exception as error:
                adapts = self._size_for(route).adapts and not self.learner.lockstep
                if not (adapts and own.too_large and is_out_of_memory(error)):
                    raise
        if self.faults.failure:
            self.link.alarm()
        route.end()

    def _visit_all(
        self,
        feed: StepLoader,
        route: EvalForward,
        own: _EvalPass,
        reader: BatchPrefetcher,
        legs: PredictionWriter | None,
    ) -> None:
        cut, shown = self._cut(route), time.monotonic()
        together = self.learner.lockstep and self.mesh.world.size > 1
        if together:
            lockstep.check_feed(feed, cut)
        end = legs.start + legs.length if legs else math.inf
        while own.windows < end:
            window: StepBatch | None = reader.current()
            if legs and window:
                legs.see(own.windows, window)
            self.context.batch_index = own.windows
            leave = self.link.meet or self.link.leaving
            if together:
                leave = lockstep.sync_microbatch_counts(
                    self.mesh.world,
                    feed.name,
                    leave,
                    window.microbatches if window else [],
                    self.outbox,
                )
            self.mesh.world.raise_if_aborted()
            pieces = self._seeded(feed, window, own, reader) if window and not leave else iter(())
            stops = leave and (together or window is not None)
            key = (*feed.key, "batch", own.windows)
            if window and window.evidence and not own.evidence:
                own.evidence = window.evidence()
            own.too_large = (
                max((p.samples for p in window.microbatches), default=0) if window else 0
            )
            stops, more = route.take(own.windows, window, pieces, key, stop=stops)
            own.too_large = 0
            self.forward.generators.restore()
            if stops or not more:
                own.whole = not stops
                if leave and window is not None:
                    self.link.alarm()
                return
            if window is None:  # Another worker's data goes on.
                own.windows += 1
                continue
            reader.load_ahead()
            reader.advance()
            own.windows, own.fingerprint = (
                own.windows + 1,
                derive_seed(own.fingerprint, window.fingerprint),
            )
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                self.outbox.announce(BatchesDone(done=own.windows))
        own.paused = True

    def _seeded(
        self, feed: StepLoader, window: StepBatch, own: _EvalPass, reader: BatchPrefetcher
    ) -> Iterator[Microbatch]:
        for index in range(len(window.microbatches)):
            piece = reader.on_device(window.microbatches, index)
            if self._indices is not None:
                piece = self._indices.with_origins(own.windows, window, piece)
            key = (*feed.key, "step", own.windows, piece.number)
            self.forward.generators.reseed(*key, device=self.context.device)
            yield piece
