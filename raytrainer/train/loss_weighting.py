"""Gives the global batch's gradient by scaling each microbatch's loss, or each term of that loss.

The `LossPlan` says how to scale. `LossProbe` finds that plan by running the user's step function on
a few samples, whole and in parts. A reduction is a sum or a mean inside the loss.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch._C._autograd import _get_sequence_nr

from raytrainer.data.loader import Microbatch
from raytrainer.errors import ConfigError
from raytrainer.global_loss.batch_loss import (
    BatchLoss,
    MicrobatchLossReport,
    UnknownLossError,
    build_loss_report,
)
from raytrainer.global_loss.formula import LossFormula, TracedLoss
from raytrainer.global_loss.plan import LossMethod, LossPlan
from raytrainer.global_loss.tracer import ScalarTracer, graph_root
from raytrainer.learner import Output
from raytrainer.state.transaction import StepTransaction
from raytrainer.train.dry_run import DryRun
from raytrainer.train.forward_backward import Fetch, ForwardBackward, LossMismatch
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar

_LEFT_OUT = -1  # Stands for the graph size if the step function returns None or an early 0.
_MAX_GRAPH_SIZES = 8  # With more, the size follows the data, as in a loop over tokens.
_UNREPEATED = (
    "The step computes its loss in another way when it sees the same microbatch again. Keep its "
    'state in buffers or in rt.context().state, or pass Learner(batch_scope="local").'
)


class _TracedForward(NamedTuple):
    """Holds a microbatch's step function output, loss trace and number of autograd nodes."""

    output: Output
    loss: TracedLoss | None
    graph_size: int  # The number of autograd nodes that the pass has made, or `_LEFT_OUT`.


@dataclass(kw_only=True)
class LossWeighting(ForwardBackward):
    """Scales microbatch losses so that they add up to the global batch's loss.

    It follows the `LossPlan`, the rule for combining those losses. A loss that contradicts the rule
    is reported as a `LossMismatch`, and the step is redone.
    """

    _graph_sizes: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    _plain_mean: object = None  # The signature of the last loss that passed as a plain mean.
    _checked_plan: LossPlan | None = None  # The plan under which that loss was checked.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_on_cpu = self.user_step.context.device.type == "cpu"  # Reading a count is free.

    def run(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Run each microbatch's forward and backward pass, with its loss scaled for the batch.

        If the scale depends on the other microbatches, the ranks all-gather the sums and counts
        inside their losses before the backward passes.
        """
        plan = self.plan
        if plan is not self._checked_plan or self.is_replanning:
            self._checked_plan, self._plain_mean = plan, None
        method = LossMethod.RESCALE if self.exchanges_reductions else plan.method
        self.weighs_by_count = method == LossMethod.COUNT
        if method != LossMethod.RESCALE:
            super().run(microbatches, fetch, transaction)
            return
        for batch in range(self.learner.grad_accumulation):
            batch_microbatches = [
                microbatch for microbatch in microbatches if microbatch.batch_index == batch
            ]
            if not self._rescale_batch(
                batch_microbatches,
                bool(batch_microbatches) and batch_microbatches[-1] is microbatches[-1],
                fetch,
                transaction,
            ):
                return

    def _train_microbatch(self, microbatch: Microbatch, last: bool) -> bool:
        """Run one microbatch's forward and backward pass, without waiting for other ranks' losses.

        The loss is scaled by a weight that this microbatch alone determines, such as its number of
        samples or tokens. If that cannot give the global batch's gradient, report a `LossMismatch`,
        which makes all ranks redo the step. Return whether the microbatch adds to the gradient.
        `last` marks this rank's last microbatch before the optimizer update.
        """
        if not self.is_split(microbatch):
            return super()._train_microbatch(microbatch, last)
        tracer = ScalarTracer() if not self._plain_mean and self.plan.needs_tracer else None
        output, weight, graph_size = self._call(microbatch, tracer)
        signature = None
        if output is not None and tracer is None and output.weight is None and self._is_on_cpu:
            signature = microbatch.samples, graph_size, graph_root(output.loss)
            if signature == self._plain_mean:  # The checks would find what they found then.
                self.add_gradient(microbatch, output, weight, last)
                return True
        result = _TracedForward(*self._loss_of(microbatch, output, weight, tracer), graph_size)
        is_counted = self._check_and_backward(microbatch, result, last)
        if is_counted and self.plan.method == LossMethod.WEIGHT:
            self._plain_mean = signature
        return is_counted

    def _check_and_backward(
        self, microbatch: Microbatch, result: _TracedForward, last: bool
    ) -> bool:
        """Backpropagate a microbatch's weighted loss, after checking it against the `LossPlan`.

        The `LossPlan` is the rule for combining microbatch losses. If the loss contradicts the
        rule, make all ranks redo the step instead. Return whether the microbatch adds to the
        gradient. `last` marks this rank's last microbatch before the optimizer update.
        """
        plan, (output, traced, graph_size) = self.plan, result
        if traced is None:
            return self._has_known_graph(microbatch, graph_size) and self._leave_out(last)
        if (match := plan.match(traced)) is None:
            if traced.weight is not None and not float(traced.weight):
                return self._leave_out(last)
            is_empty = traced.root.number() == 0  # A retry with all-gathered counts looks closer.
            self.report_mismatch(
                LossMismatch.EMPTY if is_empty else LossMismatch.STRUCTURE, microbatch
            )
            return False
        if not self._has_known_graph(microbatch, graph_size):
            return False
        formula = plan.formulas[match[0]]
        counts = [defer_scalar(count) for count in formula.counts(traced, match[1])]
        default_weight: Number = (
            float(microbatch.samples) if traced.weight is None else traced.weight
        )
        by_count = plan.method == LossMethod.COUNT and bool(counts)
        if by_count and (traced.weight is not None or self.learner.grad_accumulation > 1):
            # A resume has changed the step function or the learner.
            self.report_mismatch(LossMismatch.COUNTS, microbatch)
            return False
        weight = counts[0] if by_count else default_weight
        waits = self.waits_for_weights or self.is_replanning
        if not waits and any(isinstance(item, DeferredScalar) for item in (weight, *counts)):
            self.parallel.defer_check(
                lambda: _find_mismatch(formula, counts, weight, by_count) is None
            )
        elif mismatch := _find_mismatch(formula, counts, weight, by_count):
            self.report_mismatch(mismatch, microbatch, gives_weight=traced.weight is not None)
            return False
        elif not (weight := float(weight)):
            return self._leave_out(last)
        like_loss = formula.logged.keys() | formula.logged_means.keys()
        logged = [
            (n, v, weight if n in like_loss else default_weight)
            for n, v in self.user_step.take_logged()
        ]
        self.add_gradient(microbatch, output, weight, last, logged)
        return True

    def _rescale_batch(
        self,
        microbatches: list[Microbatch],
        is_last: bool,
        fetch: Fetch,
        transaction: StepTransaction,
    ) -> bool:
        """Run a batch's forward passes, all-gather the losses' sums and counts, then backpropagate.

        With several microbatches on this rank, each forward pass runs twice, so that only one
        autograd graph exists at a time. Under synchronized BatchNorm, all graphs stay in memory
        instead. `is_last` marks the last batch before the optimizer update.

        This is a collective. It returns False on all ranks if any has failed or needs a retry after
        the forward passes.
        """
        reports: list[MicrobatchLossReport] = []
        graphs: dict[int, _TracedForward] = {}
        keeps_graph = len(microbatches) == 1 or self.batch_norm.is_global

        def forward(index: int) -> None:
            if self.is_step_abandoned or not self.is_split(microbatch := microbatches[index]):
                return
            with self.attempting(microbatch):
                self.reseed(microbatch.number)
                microbatch = self.fetch_microbatch(
                    fetch, microbatches, index, self.reuses_data or not keeps_graph
                )
                if keeps_graph:
                    result = graphs[index] = self._trace(microbatch, ScalarTracer())
                else:
                    with DryRun(self.user_step.context, self.user_step.is_sharded) as dry_run:
                        result = self._trace(microbatch, dry_run.tracer)
                logged[index] = self.user_step.take_logged()
                reports.extend(self._build_reports(microbatch, result))

        def backward(index: int) -> None:
            if self.is_step_abandoned:
                return
            microbatch, last = microbatches[index], is_last and index == len(microbatches) - 1
            with self.attempting(microbatch):
                is_counted = bool(batch_loss.microbatch_weight(microbatch.number))
                is_split = self.is_split(microbatch)
                if index not in graphs and (is_counted or not is_split):
                    self._begin_microbatch(microbatch)
                    microbatch = self.fetch_microbatch(fetch, microbatches, index, self.reuses_data)
                if not is_split:
                    is_counted = self._train_microbatch(microbatch, last)
                elif is_counted:
                    result = graphs.pop(index, None) or self._trace(microbatch, ScalarTracer())
                    self._backward_rescaled(
                        batch_loss, microbatch, result.output, result.loss, logged[index], last
                    )
                else:
                    self._leave_out(last)
                self.parallel.end_microbatch(microbatch, counts=is_counted)
                transaction.after_microbatch(microbatch, last)

        logged: dict[int, list[tuple[str, Number]]] = {}
        self.batch_norm.for_each(microbatches, forward)
        reports_by_rank = self.all_gather(None if self.is_step_abandoned else reports)
        if None in reports_by_rank:
            return False
        batch_loss = BatchLoss(
            self.plan, [item for rank_reports in reports_by_rank for item in rank_reports or ()]
        )
        if not batch_loss.is_consistent:
            self.report_mismatch(
                LossMismatch.MICROBATCHES, microbatches[0] if microbatches else None
            )
            return False
        self.batch_norm.for_each(microbatches, backward)
        return True

    def _build_reports(
        self, microbatch: Microbatch, result: _TracedForward
    ) -> list[MicrobatchLossReport]:
        """Return the sums and counts inside a microbatch's loss, for the ranks to all-gather.

        The list has one report, or none if the microbatch has no loss or an unexpected one.
        """
        _, traced, graph_size = result
        try:
            report = traced and build_loss_report(self.plan, microbatch.number, traced)
        except UnknownLossError:
            self.report_mismatch(LossMismatch.STRUCTURE, microbatch)
            return []
        if report and report.formula is None:
            graph_size = _LEFT_OUT
        is_known = self._has_known_graph(microbatch, graph_size)
        return [report] if report and is_known else []

    def _backward_rescaled(
        self,
        batch_loss: BatchLoss,
        microbatch: Microbatch,
        output: Output,
        traced: TracedLoss | None,
        logged: list[tuple[str, Number]],
        last: bool,
    ) -> None:
        """Backpropagate a microbatch's share of the global batch's loss.

        `last` marks this rank's last microbatch before the optimizer update.
        """
        weight = batch_loss.microbatch_weight(microbatch.number)
        if batch_loss.formula is None:  # Every microbatch has returned a loss of 0 early.
            self.add_gradient(
                microbatch, output, weight, last, [(*item, weight) for item in logged]
            )
            return
        if traced is None or (nodes := batch_loss.formula.match(traced)) is None:
            raise ConfigError(_UNREPEATED)
        batch_value = batch_loss.evaluate(nodes)
        output = replace(
            output, loss=batch_loss.rescaled_loss(microbatch.number, nodes, batch_value)
        )
        self.add_gradient(
            microbatch,
            output,
            weight,
            last,
            list(batch_loss.weighted_logs(microbatch.number, logged, batch_value)),
        )

    def _trace(self, microbatch: Microbatch, tracer: ScalarTracer | None) -> _TracedForward:
        """Run a microbatch's forward pass while `tracer` records how the loss is computed.

        Return the output, that record and the number of autograd nodes.
        """
        output, weight, graph_size = self._call(microbatch, tracer)
        return _TracedForward(*self._loss_of(microbatch, output, weight, tracer), graph_size)

    def _call(
        self, microbatch: Microbatch, tracer: ScalarTracer | None
    ) -> tuple[Output | None, Number, int]:
        """Call the step function on a microbatch, and return its output and its loss weight.

        The third result is the number of autograd nodes that the call has created. A change in that
        number shows that the function may now compute its loss in another way.
        """
        waits = self.waits_for_weights or self.is_replanning
        with self.parallel.forward_context():
            before = _get_sequence_nr()
            output, weight = self.user_step.call_under_tracer(
                tracer, self.step_function, microbatch, waits
            )
        return output, weight, _LEFT_OUT if output is None else _get_sequence_nr() - before

    def _loss_of(
        self,
        microbatch: Microbatch,
        output: Output | None,
        weight: Number,
        tracer: ScalarTracer | None,
    ) -> tuple[Output, TracedLoss | None]:
        """Return the step function's output with a `TracedLoss`, the record of its loss's terms.

        Raise a `ConfigError` if the loss has no gradient, unless its weight is 0.
        """
        if output is None:
            return Output(), None
        traced = self.user_step.loss_of(output, weight, microbatch, tracer)
        if output.weight is None or (traced.weight if traced else float(output.weight)):
            self._check_loss(output.loss)
        return output, traced

    def _has_known_graph(self, microbatch: Microbatch, graph_size: int) -> bool:
        """Return whether a forward pass's autograd graph has a node count that was seen before.

        A new count may mean that the step function has begun to make one sample's loss depend on
        other samples. All ranks then redo the step, after `LossProbe` has tested again how
        microbatch losses combine. A new count is accepted right after such a test, or once many
        different counts have been seen.
        """
        known = self._graph_sizes[self.phase]
        if graph_size not in known and len(known) < _MAX_GRAPH_SIZES:
            if graph_size == _LEFT_OUT:  # No scheduled probe tests a skipped microbatch.
                known.add(_LEFT_OUT)
                self.report_mismatch(LossMismatch.GRAPH, microbatch)
                return False
            if known - {_LEFT_OUT} and not self.was_probed:
                self.report_mismatch(LossMismatch.GRAPH, microbatch)
                return False
            known.add(graph_size)
        return True


def _find_mismatch(
    formula: LossFormula, counts: Sequence[Number], weight: Number, by_count: bool
) -> LossMismatch | None:
    """Return why weighting a microbatch's loss by `weight` would give a wrong gradient.

    Return None if the gradient would be right. `counts` are the numbers that the loss divides by,
    which must be proportional to `weight`. `by_count` says that `weight` is itself the first of
    `counts`, such as the number of tokens.
    """
    known, weight = list(map(float, counts)), float(weight)
    if by_count and not weight:
        return LossMismatch.EMPTY
    if formula.has_floor and any(0 < count < 1 for count in known):
        return LossMismatch.EMPTY
    if not weight and all(known):  # The step function has left the microbatch out.
        return None
    return None if formula.is_proportional(known, weight, by_count) else LossMismatch.COUNTS
