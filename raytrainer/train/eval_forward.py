"""Passes each evaluation batch's microbatches to the user's step function, in one of three ways.

`EvalForward` passes them one by one. `EncodedEvalForward` runs `Learner.encode` on each, and passes
the joined encodings. `WholeBatchEvalForward` gives a batch's exact loss when one rank has all of
the batch's microbatches.

A step batch is the data of one step. A probe is the experiment that tests how microbatch losses
combine (`loss_probe.py`).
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
from raytrainer.global_loss import model_calls
from raytrainer.global_loss.batch_loss import (
    BatchLoss,
    MicrobatchLossReport,
    UnknownLossError,
    build_loss_report,
)
from raytrainer.global_loss.formula import TracedLoss
from raytrainer.global_loss.model_calls import ModelCall
from raytrainer.global_loss.plan import LossMethod, LossPlan
from raytrainer.global_loss.tracer import ScalarNode, ScalarTracer
from raytrainer.learner import StepFunction
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.train import grad_cache
from raytrainer.train.error_sync import ErrorSync, is_out_of_memory
from raytrainer.train.loss_probe import LossProbe
from raytrainer.train.predictions import joined_origins, unknown_order_error
from raytrainer.train.prefetch import move_microbatch
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import CopyStream
from raytrainer.utils.seeding import Key

Visit = Callable[[int, Microbatch], None]  # It also gets the batch's number in the pass.


@dataclass
class EvalForward:
    """Evaluates each microbatch by itself, without waiting for any other rank."""

    visit: Visit

    def begin(self) -> None:
        """Prepare for a sequence of `run_batch` calls. This base class has nothing to prepare."""

    def run_batch(
        self,
        number: int,
        step_batch: StepBatch | None,
        microbatches: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        """Evaluate one batch, by passing each of this rank's microbatches to the `visit` function.

        Return two flags for the evaluation loop: whether to stop early, which here is just `stop`,
        and whether there was a batch, which is False once the data has run out.
        """
        for microbatch in microbatches:
            self.visit(number, microbatch)
        return stop, step_batch is not None

    def end(self) -> None:
        """Clean up after a sequence of `run_batch` calls. This base class has nothing to clean."""


@dataclass
class EncodedEvalForward(EvalForward):
    """Runs `Learner.encode` on all ranks, and the step function on all encodings on one rank.

    That rank, the leader, has the batch's first microbatch. The all-gather of the encodings also
    tells the ranks when to stop, so all stop at the same batch.
    """

    encode: StepFunction
    group: ProcessGroup
    error_sync: ErrorSync
    user_step: UserStep
    accumulator: MetricAccumulator | None
    device: torch.device

    def begin(self) -> None:
        self._has_ended = False

    def run_batch(
        self,
        number: int,
        step_batch: StepBatch | None,
        microbatches: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        """Encode this rank's microbatches, all-gather the encodings, and evaluate them on one rank.

        Return two flags for the evaluation loop: whether any rank has failed or passed `stop`, and
        whether any rank had a batch, which is False once the data has run out.
        """
        encodings, origins = [], []
        for microbatch in microbatches:
            encoded = grad_cache.encode_microbatch(self.user_step, self.encode, microbatch)
            if self.accumulator is None:
                origins.append(_origins_of(microbatch, encoded))
            if encoded:
                encodings.append(encoded)
                if self.accumulator is not None:
                    self.user_step.record_logged(self.accumulator, float(microbatch.samples))
        local_rows = [item.rows for item in encodings]
        batch = grad_cache.all_gather_rows(
            self.group,
            self.error_sync,
            local_rows,
            self.error_sync.sync_shards,
            stop=stop,
            more=bool(step_batch),
        )
        self._has_ended = batch.stopped or not batch.has_more
        if self._has_ended:
            return batch.stopped, batch.has_more
        origin = None
        if self.accumulator is None:  # Predictions need to know their samples.
            origin = joined_origins(
                [item for part in self.group.all_gather_object(origins) for item in part]
            )
        if batch.leader == self.group.rank:
            self.user_step.generators.reseed(*key, device=self.device)
            joined = grad_cache.as_one_microbatch(encodings[0], batch.concatenate(self.device))
            self.visit(number, joined._replace(origin=origin))
        elif origin is not None and batch.leader is None and self.group.rank == 0:
            self.visit(number, Microbatch(0, 0, None, origin=origin))
        return batch.stopped, batch.has_more

    def end(self) -> None:
        """Tell the other ranks to stop evaluating, if this rank has left the loop before them.

        It does so by joining their next all-gather of encodings, where they would otherwise hang.
        """
        if not self._has_ended:
            grad_cache.all_gather_rows(
                self.group, self.error_sync, [], self.error_sync.sync_shards, stop=True
            )


def _origins_of(
    microbatch: Microbatch, encoded: grad_cache.EncodedMicrobatch | None
) -> SampleOrigins:
    """Return which loaded sample each row of a microbatch's encodings belongs to."""
    origins: SampleOrigins = replace(microbatch.origin, single=None)
    if origins.alone:
        raise unknown_order_error("encode")
    if encoded is None:
        return replace(origins, order=())
    return (
        origins
        if microbatch.is_count_exact
        else SampleOrigins.unchanged(len(next(iter(encoded.rows.values()))))
    )


@dataclass(kw_only=True)
class WholeBatchEvalForward(EvalForward):
    """Evaluates each batch wholly on one rank, with the loss that the unsplit batch would have.

    It uses no collectives, and an instance serves one pass over the data.
    """

    step: StepFunction
    loader: StepLoader
    user_step: UserStep
    accumulator: MetricAccumulator
    log_only_accumulator: MetricAccumulator  # It takes the logs of calls that return None.
    plan: LossPlan = field(default_factory=LossPlan)

    def run_batch(
        self,
        number: int,
        step_batch: StepBatch | None,
        microbatches: Iterator[Microbatch],
        key: Key,
        *,
        stop: bool,
    ) -> tuple[bool, bool]:
        """Evaluate one batch, so that its loss does not depend on the split into microbatches.

        Combine the microbatches' losses if a formula for that exists. Otherwise compute the loss
        once, from the joined model outputs.
        """
        if stop or step_batch is None or len(step_batch.microbatches) < 2 or not step_batch.lengths:
            return super().run_batch(number, step_batch, microbatches, key, stop=stop)
        seed = partial(self.user_step.generators.reseed, *key, device=self.user_step.context.device)
        probe = partial(self._make_probe, step_batch, seed)
        self.accumulator.flush_committed()  # A rollback must forget only this batch.
        if self.plan.method == LossMethod.GATHER or not self._try_rescaling(
            number, microbatches, probe
        ):
            self.accumulator.rollback()
            self.user_step.collector.drop_batch(number)
            self._run_gathered(number, step_batch, seed, probe)
        self.accumulator.commit()
        return stop, True

    def _try_rescaling(
        self,
        number: int,
        microbatches: Iterator[Microbatch],
        probe: Callable[[Microbatch], LossProbe],
    ) -> bool:
        """Evaluate each microbatch, and record the whole batch's loss as combined from theirs.

        Return False if their losses cannot be combined exactly.
        """
        measured: list[tuple[Microbatch, TracedLoss, list[tuple[str, Any]]]] = []
        num_outputs, returned, only_logs = 0, set[bool](), False
        for microbatch in microbatches:
            try:
                output, traced = self.user_step.call_traced(self.step, microbatch, ScalarTracer())
            except (RuntimeError, ValueError, IndexError) as error:
                if is_out_of_memory(error):
                    raise
                return False  # It may need the whole batch. Any other error comes again.
            if self.user_step.collector.has_batch(number):
                return False  # What it collects must be the whole batch's.
            returned.add(output is not None and not (traced and traced.is_empty))
            logged = self.user_step.take_logged()
            if output is None:
                _add_logged(self.log_only_accumulator, logged, float(microbatch.samples))
                self.log_only_accumulator.commit()
                only_logs |= bool(logged)
                continue
            weight = float(microbatch.samples if output.weight is None else output.weight)
            if traced is not None:
                if not self._ensure_formula(traced, partial(probe, microbatch)):
                    return False
                measured.append((microbatch, traced, logged))
            else:
                _add_logged(self.accumulator, logged, weight)
            if weight:
                self.user_step.record_output(self.accumulator, output, weight, microbatch, number)
                num_outputs += 1
        if False in returned and (True in returned or not only_logs):
            # Only the whole batch can tell whether it is left out.
            return False
        try:
            reports = [
                build_loss_report(self.plan, microbatch.number, traced)
                for microbatch, traced, _ in measured
            ]
        except UnknownLossError:
            return False
        return self._add_loss(
            measured, [report for report in reports if report is not None], num_outputs
        )

    def _ensure_formula(self, traced: TracedLoss, probe: Callable[[], LossProbe]) -> bool:
        """Return whether microbatch losses like `traced` can be combined into their batch's loss.

        A loss of a new structure is first tested with the `LossProbe` that `probe` returns.
        """
        is_counted = not traced.is_empty and (traced.weight is None or traced.weight)
        if is_counted and self.plan.match(traced) is None:
            try:
                probe().fit_plan(self.plan, traced)
            except ConfigError:  # The whole batch at once is right in any case.
                self.plan.method, self.plan.calls = LossMethod.GATHER, {}
        return self.plan.method != LossMethod.GATHER

    def _add_loss(
        self,
        measured: list[tuple[Microbatch, TracedLoss, list[tuple[str, Any]]]],
        reports: list[MicrobatchLossReport],
        num_outputs: int,
    ) -> bool:
        """Combine the microbatches' losses and logged numbers, and add them to the metrics.

        Return False if the losses differ in structure, so that no one formula combines them.
        """
        batch_loss = BatchLoss(self.plan, reports)
        if not batch_loss.is_consistent:
            return False
        for microbatch, traced, logged in measured:
            weight = batch_loss.microbatch_weight(microbatch.number)
            if weight and batch_loss.formula is not None:
                nodes: list[ScalarNode] = batch_loss.formula.match(traced) or []
                batch_value = batch_loss.evaluate(nodes)
                self.accumulator.set_batch_loss(batch_value.number(), num_outputs)
                self.accumulator.add_number("loss", batch_value.number(), weight)
                for name, value, log_weight in batch_loss.weighted_logs(
                    microbatch.number, logged, batch_value
                ):
                    self.accumulator.add_number(name, value, log_weight)
        return True

    def _run_gathered(
        self,
        number: int,
        step_batch: StepBatch,
        seed: Callable[..., None],
        probe: Callable[[Microbatch], LossProbe],
    ) -> None:
        """Call the step function on the unsplit batch, and add its output to the metrics.

        To save memory, each model call inside the function runs on one microbatch at a time where
        that is possible, and the outputs are concatenated.
        """
        if self.plan.calls is None:
            with contextlib.suppress(ConfigError):
                probe(step_batch.microbatches[0]).fit_model_calls(self.plan, needed=False)
        calls = self.plan.calls or {}
        size = max(microbatch.samples for microbatch in step_batch.microbatches)

        def split(call: ModelCall) -> Any:
            if (shared := calls.get(call.name)) is None:
                return call.run_unsplit()
            try:
                starts = range(0, call.samples, size)
                parts = [
                    call.run_slice(start, min(start + size, call.samples), shared)
                    for start in starts
                ]
                rows = model_calls.concatenate_rows(
                    list(map(model_calls.tensors_by_path, parts)), shared
                )
            except (RuntimeError, ValueError, IndexError) as error:
                if is_out_of_memory(error):
                    raise
                return call.run_unsplit()  # A slice may be padded beyond its longest sample.
            return model_calls.replace_tensors(parts[0], rows)

        seed()
        length = step_batch.lengths[0]
        batch = self.loader.reload(step_batch, 0, 0, length)(0, length)
        batch = move_microbatch(batch, CopyStream(self.user_step.context.device).move)
        step = self.user_step.with_intercepted_calls(self.step, batch.samples, split)
        output, weight = self.user_step.call_weighted(step, batch)
        self.user_step.record_validation(self.accumulator, output, weight, batch, number)

    def _make_probe(
        self, step_batch: StepBatch, seed: Callable[..., None], microbatch: Microbatch
    ) -> LossProbe:
        """Return a `LossProbe` that tests if this batch's loss is a mean, a sum or neither."""
        return LossProbe(
            user_step=self.user_step,
            context=self.user_step.context,
            step=self.step,
            seed=seed,
            subsets=partial(
                probe_candidates,
                self.loader,
                step_batch,
                microbatch,
                microbatch.samples,
                is_limit=True,
            ),
        )


def _add_logged(
    accumulator: MetricAccumulator, logged: list[tuple[str, Any]], weight: float
) -> None:
    """Add logged numbers to the metrics, unless their weight is 0."""
    for name, value in logged if weight else ():
        accumulator.add_number(name, value, weight)
