"""The loss of one global batch, from the reductions that its microbatches have reported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.losses.formula import FormulaResult, LossFormula, Reductions, TracedLoss
from raytrainer.losses.plan import LossPlan
from raytrainer.losses.tracer import ScalarNode


class MicrobatchLossReport(NamedTuple):
    """What one microbatch tells the others after its forward pass.

    Without `reductions` it adds nothing to the loss, as when the step returns early because no
    label counts. `weight` is the step's own loss weight, or else its samples.
    """

    number: int
    samples: int
    weight: float
    formula: int | None = None
    reductions: Reductions | None = None


class UnknownLossError(Exception):
    """No formula of the plan has the structure of a microbatch's loss."""


def report(plan: LossPlan, number: int, traced: TracedLoss) -> MicrobatchLossReport | None:
    """Return a microbatch's report, or None if the step has left it out with `weight=0`."""
    weight = float(traced.samples if traced.weight is None else traced.weight)
    if (found := plan.match(traced)) is None:
        if not weight:
            return None
        if traced.is_empty:
            return MicrobatchLossReport(number, traced.samples, weight)
        raise UnknownLossError
    index, nodes = found
    formula = plan.formulas[index]
    # If the loss weight is one of the loss's counts, 0 means only that this one term is empty.
    if not weight and all(map(float, formula.counts(traced, nodes))):
        return None
    return MicrobatchLossReport(number, traced.samples, weight, index, formula.read(traced, nodes))


class BatchLoss:
    """Combines the reports of all microbatches of a batch, which come in the data's order."""

    def __init__(self, plan: LossPlan, reports: Sequence[MicrobatchLossReport]) -> None:
        self.weight = sum(each.weight for each in reports)
        self._samples = {each.number: each.samples for each in reports}
        self._reductions = {each.number: each.reductions for each in reports if each.reductions}
        indices = {each.formula for each in reports if each.formula is not None}
        self.formula: LossFormula | None = plan.formulas[min(indices)] if indices else None
        self.agrees = len(indices) < 2  # Whether one formula holds for all of them.
        if self.formula is not None and self.agrees:
            everyones = list(self._reductions.values())
            may_omit = self.formula.is_one_mean or len(everyones) == len(reports)
            self.agrees = may_omit and self.formula.constants_agree(everyones)
            self._values, shares = self.formula.combine(everyones)
            self._shares = dict(zip(self._reductions, shares, strict=True))

    def weight_of(self, number: int) -> float:
        """Return a microbatch's share of the batch's loss weight, or 0 if it is left out."""
        if number not in self._samples:
            return 0.0
        if self.formula is not None and number not in self._reductions:
            return 0.0
        counted = sum(self._samples[each] for each in self._reductions or self._samples)
        return self.weight * self._samples[number] / counted

    def evaluate(self, nodes: Sequence[ScalarNode]) -> FormulaResult:
        assert self.formula is not None
        return self.formula.evaluate(nodes, self._values)

    def rescaled(
        self, number: int, nodes: Sequence[ScalarNode], whole: FormulaResult
    ) -> torch.Tensor:
        """Return the batch's loss. Its gradient times `weight_of` is this microbatch's part."""
        assert self.formula is not None
        factor = self.weight / self.weight_of(number)
        return self.formula.rescaled(nodes, whole, self._shares[number], factor)

    def logged(
        self, number: int, logged: Iterable[tuple[str, Any]], whole: FormulaResult
    ) -> Iterator[tuple[str, Any, float]]:
        """Yield a microbatch's logged numbers, with weights that make their mean the batch's."""
        assert self.formula is not None
        for name, value in logged:
            if (term := self.formula.logged.get(name)) is not None:
                yield name, whole.number(term), self.weight_of(number)
            elif (leaf := self.formula.logged_means.get(name)) is None:
                yield name, value, self.weight_of(number)
            elif own := self._reductions[number].counts[leaf]:
                total = sum(each.counts[leaf] for each in self._reductions.values())
                yield name, value, self.weight * own / total
