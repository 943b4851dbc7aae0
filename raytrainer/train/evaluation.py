"""Runs evaluation passes, which visit each sample once to compute metrics or predictions.

The ranks usually work independently, and synchronize only at the end of a pass.

A segment is the run of batches between two writes of predictions, or else the whole pass. A control
sync is the collective in which all ranks get the coordinator's decision. Data is called presharded
if it is already split by rank, so that each rank reads different batches.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from raytrainer.data import rank_agreement
from raytrainer.data.factory import data_mismatch_error, empty_data_error
from raytrainer.data.loader import Microbatch, StepBatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.sample_indices import SampleIndexer
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.peer_sync import PeerExit, raising_own_errors
from raytrainer.distributed.step_status import OUT_OF_MEMORY
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface.step import from_model_output
from raytrainer.learner import Learner, Output, valid_step_of
from raytrainer.metrics.accumulator import (
    ComputedMetrics,
    MetricAccumulator,
    MetricMemory,
    ValidationSetMetrics,
)
from raytrainer.model.build import preserving_modes, preserving_requires_grad
from raytrainer.state.collection import PendingRecords
from raytrainer.state.microbatch_size import MicrobatchSize
from raytrainer.state.worker_state import WorkerState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import BatchesDone, SplitStarted
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import lockstep
from raytrainer.train.context import Context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.data_scope import DataScope
from raytrainer.train.error_sync import ErrorSync, is_out_of_memory
from raytrainer.train.eval_forward import (
    EncodedEvalForward,
    EvalForward,
    Visit,
    WholeBatchEvalForward,
)
from raytrainer.train.metric_sync import all_reduce_metrics
from raytrainer.train.prediction_writer import PredictionWriter
from raytrainer.train.predictions import IndexedPredictor
from raytrainer.train.prefetch import BatchPrefetcher
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import map_tensors
from raytrainer.utils.seeding import derive_seed

Predictions = list[tuple[tuple[int, ...], Any]]  # Each with its place in the data's order.
_PROGRESS_SECONDS = 0.2


@dataclass
class _EvalPass:
    """Holds one rank's progress in an evaluation pass: its batches so far, and why it stopped."""

    batches: int = 0
    is_complete: bool = False
    is_paused: bool = False  # The rank has reached the end of a segment of written predictions.
    fingerprint: int = 0
    evidence: rank_agreement.BatchEvidence | None = None  # It describes the first batch.
    oom_microbatch_size: int = 0  # The samples in a microbatch that did not fit in memory.


@dataclass(kw_only=True)
class Evaluator:
    """Computes metrics or predictions over a loader, on all ranks together.

    Its methods return None if the coordinator interrupts them, as it does to stop or regroup the
    workers. `where` names the activity in error messages, such as "in validation".
    """

    mesh: Mesh
    layout: ModelLayout
    error_sync: ErrorSync
    user_step: UserStep
    learner: Learner
    metrics: Mapping[str, Any]
    sets: Sequence[str]  # The names of the job's data.
    microbatch_size: MicrobatchSize
    context: Context
    worker_state: WorkerState
    control_client: ControlClient
    event_buffer: EventBuffer
    timer: ActivityTimer
    where: str
    in_fit: bool
    announces: bool = True  # Whether loggers and displays hear of the passes.
    in_train_mode: Sequence[torch.nn.Module] = ()  # These are exempt from eval mode.

    def __post_init__(self) -> None:
        self._has_state, accelerator = False, accelerator_for(self.context.device)
        self.collected = PendingRecords()  # What `measure` has gathered. Its caller clears it.
        self._announce = self.event_buffer.announce if self.announces else lambda event: None
        self._indexer: SampleIndexer | None = None  # Only a prediction pass has one.
        self._metrics = ValidationSetMetrics(self.metrics, self.sets)
        self._whole_batch_microbatch_size = MicrobatchSize(
            "auto",
            deterministic=False,
            accelerator=accelerator,
            event_buffer=self.event_buffer,
            name="a validation's microbatch size",
        )

    def measure(
        self, loader: StepLoader, run_total: int | None = None, memory: MetricMemory | None = None
    ) -> ComputedMetrics | None:
        """Evaluate a loader and return its metrics on every rank, or None if interrupted.

        `run_total` is the training run's total number of steps, and is only passed on to the
        loggers. `memory` has the attributes that metrics carry over from earlier evaluations, such
        as a best value so far.
        """
        metrics = self._metrics.for_set(loader.name)
        is_local_scope = self.learner.batch_scope == "local"
        accumulator = MetricAccumulator(
            metrics, self.context.device, Output, replicated=False, plain_means=is_local_scope
        )
        step = valid_step_of(self.learner)
        # This collects the numbers that were logged by step function calls that returned None.
        log_only_accumulator = MetricAccumulator(
            {}, self.context.device, Output, replicated=False, plain_means=is_local_scope
        )

        def start_over() -> None:
            accumulator.reset()
            log_only_accumulator.reset()
            self.user_step.collector.clear()

        def visit(batch_number: int, microbatch: Microbatch) -> None:
            output, weight = self.user_step.call_weighted(step, microbatch)
            self.user_step.record_validation(accumulator, output, weight, microbatch, batch_number)
            accumulator.commit()
            if not weight and output.weight is None:
                self.user_step.record_logged(log_only_accumulator, float(microbatch.samples))
                log_only_accumulator.commit()

        self.user_step.collector.clear()
        eval_forward = self._choose_eval_forward(visit, accumulator)
        roll_back_state = self.worker_state.snapshot()
        if self._uses_whole_batches(loader):
            eval_forward = WholeBatchEvalForward(
                visit,
                step=step,
                loader=loader,
                user_step=self.user_step,
                accumulator=accumulator,
                log_only_accumulator=log_only_accumulator,
            )
        if not self._run_pass(loader, eval_forward, start_over, run_total):
            return None
        records = []
        with self.error_sync.capturing(self.where):
            accumulator.flush()
            log_only_accumulator.flush()
            records = self.user_step.collector.take(self.context.split, None)
        notes = self.error_sync.sync_errors((not self.worker_state.is_empty, bool(records)))
        is_stateful, has_collected = map(any, zip(*notes, strict=True))
        if (
            is_stateful
            and isinstance(eval_forward, WholeBatchEvalForward)
            and self.mesh.data.size > 1
        ):
            self._has_state = True
            roll_back_state()
            return self.measure(loader, run_total, memory)
        if has_collected:
            self.collected.add(chain(*self.mesh.data.all_gather_object(records)))
        merge = partial(all_reduce_metrics, self.mesh, self.error_sync)
        computed = merge(accumulator, loader.name, memory or {})
        # A step function that returns None for every batch leaves none out: it only logs.
        return computed if computed.values else merge(log_only_accumulator, loader.name, {})

    def predict(self, loader: StepLoader) -> Predictions | None:
        """Return this rank's predictions for a loader, or None if the pass was interrupted."""
        predictions: Predictions = []
        indices, predictor = self._make_predictor(loader, stored=False)

        def visit(batch_number: int, microbatch: Microbatch) -> None:
            if (predicted := predictor(microbatch)).preds is not None and not self.mesh.peers.rank:
                shard = self.mesh.data.rank * loader.is_presharded
                predictions.append(((shard, batch_number, microbatch.number), predicted))

        if not self._run_pass(loader, self._choose_eval_forward(visit), predictions.clear, None):
            return None
        if not self.error_sync.broadcast_result(indices.is_shuffled, self.where):
            return [(place, predicted._replace(keys=None)) for place, predicted in predictions]
        return predictions

    def predict_into(self, loader: StepLoader, output: PredictionWriter) -> Predictions | None:
        """Predict a loader's samples, and write the predictions to Parquet files through `output`.

        Return None if the pass was interrupted. Otherwise return an empty list, since no
        predictions stay in memory.
        """
        indices, predictor = self._make_predictor(loader, stored=True)

        def visit(batch_number: int, microbatch: Microbatch) -> None:
            if batch_number >= output.batches_done:
                output.add(batch_number, microbatch, predictor(microbatch))
            else:
                output.recheck(batch_number, microbatch)

        self.error_sync.broadcast_result(indices.check)
        if output.open(by_position=indices.indices_are_positions):
            if not self._run_pass(
                loader, self._choose_eval_forward(visit), output.start_over, None, output
            ):
                return None
            output.end_segment()
            output.finish()
        return []

    def _make_predictor(
        self, loader: StepLoader, *, stored: bool
    ) -> tuple[SampleIndexer, IndexedPredictor]:
        """Return the two helpers with which `predict` matches each prediction to its sample.

        The `SampleIndexer` finds which samples a microbatch holds, and the `IndexedPredictor`
        orders the predictions by those samples. `stored` says that the predictions go to files.
        """
        self._indexer = SampleIndexer(loader, stored)
        in_lockstep = self.learner.lockstep and self.mesh.world.size > 1
        return self._indexer, IndexedPredictor(
            self._predict_microbatch, self.context, stored, in_lockstep
        )

    def _predict_microbatch(self, microbatch: Microbatch) -> Any:
        """Call the user's step function on a microbatch, and return any predictions on the CPU."""
        step = self.learner.predict_step or valid_step_of(self.learner)
        if (output := self.user_step.call(step, microbatch)) is None:
            return None
        if self.learner.predict_step is None and not isinstance(output, Output):
            wrapped = from_model_output(output, microbatch.batch)
            # An output without a scalar loss is itself the prediction.
            if wrapped and getattr(wrapped.loss, "ndim", None) == 0:
                output = wrapped
        preds = output.preds if isinstance(output, Output) else output
        is_scalar = torch.is_tensor(preds) and preds.ndim == 0
        if is_scalar and microbatch.samples == 1 and self.learner.predict_step is not None:
            preds, is_scalar = preds[None], False  # It has squeezed the batch's dimension away.
        if preds is None or is_scalar:
            raise ConfigError(
                "predict found no predictions: return rt.Output(preds=...) from the step, or "
                "give the learner a predict_step"
            )
        return map_tensors(preds, lambda tensor: tensor.to("cpu", copy=True))

    def _choose_eval_forward(
        self, visit: Visit, accumulator: MetricAccumulator | None = None
    ) -> EvalForward:
        """Return an `EvalForward`, the object that passes each evaluation batch's data to `visit`.

        `visit` calls the user's step function. It normally gets each microbatch. If the learner has
        `encode`, it gets the whole batch's encodings instead, except when predicting with the
        user's own `predict_step`.
        """
        encode = self.learner.encode
        if encode is None or (accumulator is None and self.learner.predict_step is not None):
            return EvalForward(visit)
        return EncodedEvalForward(
            visit,
            encode,
            self.mesh.data,
            self.error_sync,
            self.user_step,
            accumulator,
            self.context.device,
        )

    def _uses_whole_batches(self, loader: StepLoader) -> bool:
        """Return whether to evaluate each batch wholly on one rank instead of splitting it.

        The metrics then do not depend on the number of workers.
        """
        learner = self.learner
        splits = learner.batch_scope == "local" or learner.lockstep or learner.encode is not None
        # What goes on from batch to batch in `context().state` must stay with its samples.
        has_state = self.mesh.data.size > 1 and (self._has_state or self.worker_state.in_use)
        return not (splits or has_state or loader.is_presharded)

    def _size_for(self, eval_forward: EvalForward) -> MicrobatchSize:
        """Return the `MicrobatchSize` that limits the microbatches of an evaluation pass.

        It is usually training's. But a rank that evaluates whole batches holds more samples than in
        training, so it gets a separate limit that shrinks when memory runs out.
        """
        gets_whole_batches = (
            isinstance(eval_forward, WholeBatchEvalForward) and self.mesh.data.size > 1
        )
        return (
            self._whole_batch_microbatch_size
            if gets_whole_batches and self.learner.micro_batch_size is None
            else self.microbatch_size
        )

    def _make_splitter(self, eval_forward: EvalForward) -> BatchSplitter:
        """Return the `BatchSplitter` that picks this rank's microbatches in an evaluation pass."""
        splitter = self._size_for(eval_forward).make_splitter(
            self.mesh.data.rank, self.mesh.data.size
        )
        if self._indexer is not None:
            return replace(splitter, with_indices=True, with_origins=True)
        return replace(splitter, round_robin=isinstance(eval_forward, WholeBatchEvalForward))

    def _run_pass(
        self,
        loader: StepLoader,
        eval_forward: EvalForward,
        start_over: Callable[[], None],
        run_total: int | None,
        writer: PredictionWriter | None = None,
    ) -> bool:
        """Evaluate this rank's share of a loader, and return whether every rank has finished.

        After running out of memory, the pass starts over with smaller microbatches. With a
        `writer`, the ranks write their predictions at intervals, and start over only from the last
        write.
        """
        self.context.split = loader.name.removeprefix("valid/") if self.in_fit else loader.name
        event_fields = {"epoch": self.context.epoch, "step": self.context.step}
        roll_back_state = self.worker_state.snapshot()
        while True:
            eval_pass = _EvalPass(writer.start if writer else 0)
            self._announce(
                SplitStarted(
                    split=loader.name,
                    done=eval_pass.batches,
                    total=loader.batches_per_epoch,
                    run_total=run_total,
                    **event_fields,
                )
            )
            passes = self._run_segments(loader, eval_forward, eval_pass, writer)
            if not (largest := max(rank_pass.oom_microbatch_size for rank_pass in passes)):
                break
            with self.error_sync.capturing(self.where):
                self._size_for(eval_forward).halve(largest, loader.sliceable)
            self.error_sync.sync_errors()
            start_over()
            roll_back_state()
        if not all(rank_pass.is_complete for rank_pass in passes):
            return False
        evidence = [rank_pass.evidence for rank_pass in passes if rank_pass.evidence]
        if loader.source and not rank_agreement.is_identical(evidence):
            with self.error_sync.capturing(self.where):
                rank_agreement.check_same_samples(evidence, loader.source)
            self.error_sync.sync_errors()
        if not any(rank_pass.batches for rank_pass in passes):
            self.error_sync.capture(empty_data_error(loader.name), self.where)
        elif not loader.is_presharded and len({rank_pass.fingerprint for rank_pass in passes}) > 1:
            self.error_sync.capture(data_mismatch_error(loader.name), self.where)
        else:
            return True
        self.error_sync.sync_errors()
        return False

    def _run_segments(
        self,
        loader: StepLoader,
        eval_forward: EvalForward,
        eval_pass: _EvalPass,
        writer: PredictionWriter | None,
    ) -> list[_EvalPass]:
        """Evaluate this rank's batches, pausing with all ranks to write out any predictions.

        A segment is the batches between two such pauses. Return the distinct ways in which the
        ranks have ended, since an interrupt or running out of memory can end the pass early.
        """
        splitter, scope = self._make_splitter(eval_forward), DataScope(loader, self.layout)
        prefetcher = BatchPrefetcher(
            partial(loader.open_limited, 0, eval_pass.batches, splitter),
            self.context.device,
            self.timer,
            lambda is_ahead: scope.with_model(),
        )
        while True:
            self._try_segment(loader, eval_forward, eval_pass, prefetcher, writer)
            # What may differ between all ranks, and is not compared, would make the list long.
            is_compared = eval_pass.is_complete and not loader.is_presharded
            ending = replace(
                eval_pass,
                batches=min(eval_pass.batches, 1),
                fingerprint=eval_pass.fingerprint if is_compared else 0,
            )
            passes = self.error_sync.sync_errors(ending)
            all_arrived = all(rank_pass.is_complete or rank_pass.is_paused for rank_pass in passes)
            if not (writer and all_arrived and any(rank_pass.is_paused for rank_pass in passes)):
                return passes
            writer.end_segment()

    def _try_segment(
        self,
        loader: StepLoader,
        eval_forward: EvalForward,
        eval_pass: _EvalPass,
        prefetcher: BatchPrefetcher,
        writer: PredictionWriter | None,
    ) -> None:
        """Evaluate batches in eval mode until the data ends or predictions are due to be written.

        Running out of memory is noted in `eval_pass`, if a retry with smaller microbatches is
        possible. Any other error is recorded for all ranks to raise together.
        """
        eval_pass.is_paused, model = False, self.context.model
        eval_forward.begin()
        preserving_flags = (
            preserving_requires_grad(model) if self.learner.phases else contextlib.nullcontext()
        )
        with (
            self._with_peers() as flags,
            self.error_sync.capturing(self.where),
            preserving_modes(model),
            preserving_flags,
            torch.no_grad(),
        ):
            model.eval()
            for module in self.in_train_mode:
                module.training = True
            try:
                with raising_own_errors():
                    self._visit_batches(loader, eval_forward, eval_pass, prefetcher, writer)
            except Exception as error:
                can_shrink = self._size_for(eval_forward).is_auto and not self.learner.lockstep
                if not (can_shrink and eval_pass.oom_microbatch_size and is_out_of_memory(error)):
                    raise
                flags.append(OUT_OF_MEMORY)
        if self.error_sync.failure:
            self.control_client.request_sync()
        eval_forward.end()

    @contextlib.contextmanager
    def _with_peers(self) -> Iterator[list[int]]:
        """Split the model's calls over the context and tensor peers, and wait for them on exit.

        A block that ends early without an error adds its reason to the list, as a status flag.
        """
        flags: list[int] = []
        with self.layout.splitting(self.mesh):
            yield flags
            self.error_sync.sync_peers(PeerExit.PASSES, sum(flags))
        self.mesh.confirm_peer_collectives()

    def _visit_batches(
        self,
        loader: StepLoader,
        eval_forward: EvalForward,
        eval_pass: _EvalPass,
        prefetcher: BatchPrefetcher,
        writer: PredictionWriter | None,
    ) -> None:
        """Evaluate batches until the data ends or the coordinator interrupts the pass.

        With a `writer`, also stop once that writer has enough batches' predictions for its next
        file.
        """
        splitter, announced_at = self._make_splitter(eval_forward), time.monotonic()
        in_lockstep = self.learner.lockstep and self.mesh.world.size > 1
        if in_lockstep:
            lockstep.check_loader(loader, splitter)
        end = writer.start + writer.length if writer else math.inf
        while eval_pass.batches < end:
            step_batch: StepBatch | None = prefetcher.current()
            if writer and step_batch:
                writer.observe_batch(eval_pass.batches, step_batch)
            self.context.batch_index = eval_pass.batches
            is_interrupted = self.control_client.wants_sync or self.control_client.is_leaving
            is_interrupted = bool(self.mesh.peer_sync.sync_intent("the next batch", is_interrupted))
            if in_lockstep:
                self.layout.barrier()  # Another rank's data code may be using the model.
                is_interrupted = lockstep.sync_microbatch_counts(
                    self.mesh.world,
                    loader.name,
                    is_interrupted,
                    step_batch.microbatches if step_batch else [],
                    self.event_buffer,
                )
            self.mesh.world.raise_if_aborted()
            microbatches = (
                self._seeded_microbatches(loader, step_batch, eval_pass, prefetcher)
                if step_batch and not is_interrupted
                else iter(())
            )
            stops = is_interrupted and (in_lockstep or step_batch is not None)
            key = (*loader.key, "batch", eval_pass.batches)
            if step_batch and step_batch.evidence and not eval_pass.evidence:
                eval_pass.evidence = step_batch.evidence()
            eval_pass.oom_microbatch_size = (
                max((p.samples for p in step_batch.microbatches), default=0) if step_batch else 0
            )
            stops, has_more = eval_forward.run_batch(
                eval_pass.batches, step_batch, microbatches, key, stop=stops
            )
            eval_pass.oom_microbatch_size = 0
            self.user_step.generators.restore()
            if stops or not has_more:
                eval_pass.is_complete = not stops
                if is_interrupted and step_batch is not None:
                    self.control_client.request_sync()
                return
            if step_batch is None:  # Another worker's data goes on.
                eval_pass.batches += 1
                continue
            prefetcher.load_ahead()
            prefetcher.advance()
            eval_pass.batches += 1
            eval_pass.fingerprint = derive_seed(eval_pass.fingerprint, step_batch.fingerprint)
            if time.monotonic() - announced_at > _PROGRESS_SECONDS:
                announced_at = time.monotonic()
                self._announce(BatchesDone(done=eval_pass.batches))
        eval_pass.is_paused = True

    def _seeded_microbatches(
        self,
        loader: StepLoader,
        step_batch: StepBatch,
        eval_pass: _EvalPass,
        prefetcher: BatchPrefetcher,
    ) -> Iterator[Microbatch]:
        """Yield a batch's microbatches on the device, seeding the random generators for each."""
        for index in range(len(step_batch.microbatches)):
            microbatch = prefetcher.on_device(step_batch.microbatches, index)
            if self._indexer is not None:
                microbatch = self._indexer.with_origins(eval_pass.batches, step_batch, microbatch)
            key = (*loader.key, "step", eval_pass.batches, microbatch.number)
            self.user_step.generators.reseed(*key, device=self.context.device)
            yield microbatch
