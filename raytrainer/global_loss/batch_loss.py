"""Computes a global batch's loss from the sums, means and counts that its microbatches report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.global_loss.formula import FormulaResult, LossFormula, Reductions, TracedLoss
from raytrainer.global_loss.plan import LossPlan
from raytrainer.global_loss.tracer import ScalarNode


class MicrobatchLossReport(NamedTuple):
    """Holds what the other ranks need from one microbatch to compute the global batch's loss.

    Attributes:
        number: The microbatch's number within the global batch.
        samples: How many samples it has.
        weight: The loss weight that the step function gave, or else the number of samples.
        formula: The index, in `LossPlan.formulas`, of the `LossFormula` that describes how the
            microbatch's loss was computed.
        reductions: The values of the sums, means and constants in that formula. None if the
            microbatch adds nothing to the loss, as when the step function returns early because
            all labels are ignored.
    """

    number: int
    samples: int
    weight: float
    formula: int | None = None
    reductions: Reductions | None = None


class UnknownLossError(Exception):
    """Signals that a microbatch's loss was computed by operations that were not seen before.

    No known `LossFormula` matches them, so it is unknown how this loss combines over microbatches.
    """


class BatchLoss:
    """Computes the global batch's loss from the sums, means and counts of all its microbatches.

    `reports` has those values for the microbatches of every rank, in the data's order.
    """

    def __init__(self, plan: LossPlan, reports: Sequence[MicrobatchLossReport]) -> None:
        self.weight = sum(report.weight for report in reports)
        self._samples = {report.number: report.samples for report in reports}
        self._reductions = {
            report.number: report.reductions for report in reports if report.reductions
        }
        indices = {report.formula for report in reports if report.formula is not None}
        self.formula: LossFormula | None = plan.formulas[min(indices)] if indices else None
        self.is_consistent = len(indices) < 2  # Whether one formula holds for all microbatches.
        if self.formula is not None and self.is_consistent:
            reductions = list(self._reductions.values())
            may_omit = self.formula.is_one_mean or len(reductions) == len(reports)
            self.is_consistent = may_omit and self.formula.constants_agree(reductions)
            self._values, shares = self.formula.combine(reductions)
            self._shares = dict(zip(self._reductions, shares, strict=True))

    def microbatch_weight(self, number: int) -> float:
        """Return the part of the batch's total loss weight that goes to microbatch `number`.

        It is proportional to the microbatch's samples, or 0 if the microbatch adds nothing to the
        loss.
        """
        if number not in self._samples:
            return 0.0
        if self.formula is not None and number not in self._reductions:
            return 0.0
        counted = sum(self._samples[other] for other in self._reductions or self._samples)
        return self.weight * self._samples[number] / counted

    def evaluate(self, nodes: Sequence[ScalarNode]) -> FormulaResult:
        """Compute the global batch's loss, by replaying one microbatch's loss arithmetic.

        `nodes` is the trace of that arithmetic. The sums, means and counts of the global batch take
        the place of the microbatch's own.
        """
        assert self.formula is not None
        return self.formula.evaluate(nodes, self._values)

    def rescaled_loss(
        self, number: int, nodes: Sequence[ScalarNode], batch_result: FormulaResult
    ) -> torch.Tensor:
        """Return the tensor from which microbatch `number` runs its backward pass.

        Its value is the global batch's loss. Its gradient, times `microbatch_weight`, is this
        microbatch's contribution to the global batch's gradient.
        """
        assert self.formula is not None
        factor = self.weight / self.microbatch_weight(number)
        return self.formula.rescaled_loss(nodes, batch_result, self._shares[number], factor)

    def weighted_logs(
        self, number: int, logged: Iterable[tuple[str, Any]], batch_result: FormulaResult
    ) -> Iterator[tuple[str, Any, float]]:
        """Yield `(name, value, weight)` for the metrics that microbatch `number` has logged.

        The weighted mean over all microbatches is then the value that the unsplit batch would log.
        """
        assert self.formula is not None
        for name, value in logged:
            if (term := self.formula.logged.get(name)) is not None:
                yield name, batch_result.number(term), self.microbatch_weight(number)
            elif (leaf := self.formula.logged_means.get(name)) is None:
                yield name, value, self.microbatch_weight(number)
            elif count := self._reductions[number].counts[leaf]:
                total = sum(reductions.counts[leaf] for reductions in self._reductions.values())
                yield name, value, self.weight * count / total


def build_loss_report(
    plan: LossPlan, number: int, traced: TracedLoss
) -> MicrobatchLossReport | None:
    """Collect the sums, means and counts in a microbatch's loss, to send to the other ranks.

    Return None if the step function left the microbatch out with `weight=0`. Raises
    `UnknownLossError` if no `LossFormula` in `plan` matches the operations that computed the loss.
    """
    weight = float(traced.samples if traced.weight is None else traced.weight)
    if (match := plan.match(traced)) is None:
        if not weight:
            return None
        if traced.is_empty:
            return MicrobatchLossReport(number, traced.samples, weight)
        raise UnknownLossError
    index, nodes = match
    formula = plan.formulas[index]
    # If the loss weight is one of the loss's counts, 0 means only that this one term is empty.
    if not weight and all(map(float, formula.counts(traced, nodes))):
        return None
    return MicrobatchLossReport(
        number, traced.samples, weight, index, formula.read_reductions(traced, nodes)
    )
