"""The method by which each phase gets the global batch's gradient. It is part of a run's state."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

from raytrainer.losses.formula import LossFormula, TracedLoss
from raytrainer.losses.tracer import ScalarNode

_MAX_FORMULAS = 64


class LossMethod(IntEnum):
    """The methods, from the cheapest. A run only ever moves to a later one."""

    WEIGHT = 0  # Weight each microbatch's loss by its samples, or by the step's own loss weight.
    COUNT = 1  # Weight it by what it divides by.
    RESCALE = 2  # Exchange the loss's reductions before the backward pass.
    GATHER = 3  # Split only the model's calls, and run the step on the whole batch.


_DESCRIPTIONS = {
    LossMethod.WEIGHT: "is a mean, so the microbatches' gradients are averaged",
    LossMethod.COUNT: "is a mean over a count such as tokens, which weights each microbatch",
    LossMethod.RESCALE: "is rescaled term by term, with the sums and counts of the global batch",
    LossMethod.GATHER: "relates samples, so the step runs on the global batch, with gathered outputs",
}
_UNSPLIT = (
    "relates samples, and no call of the model can be split by rows, so each worker computes the "
    "whole batch. To share the work, use Learner(encode=...)"
)


@dataclass
class LossPlan:
    """What the probes of one phase have found.

    Attributes:
        formulas: One for each structure that the loss has had.
        calls: Under `GATHER`, the modules whose calls are split. Each has the paths of the
            arguments and outputs that have no row for each sample. None until it is probed.
        call_buffers: Buffers that change once in each call, whatever its samples.
    """

    method: LossMethod = LossMethod.WEIGHT
    formulas: list[LossFormula] = field(default_factory=list)
    calls: dict[str, list[str]] | None = None
    call_buffers: list[str] = field(default_factory=list)

    @property
    def needs_tracer(self) -> bool:
        return self.method == LossMethod.RESCALE or not all(f.graph_op for f in self.formulas)

    def match(self, traced: TracedLoss) -> tuple[int, list[ScalarNode]] | None:
        """Return the index of the formula that has this loss's structure, and its nodes."""
        for index, formula in enumerate(self.formulas):
            if (nodes := formula.match(traced)) is not None:
                return index, nodes
        return None

    def add(self, formula: LossFormula, replacing: LossFormula | None) -> None:
        others = [each for each in self.formulas if each is not replacing]
        self.formulas = [formula, *others][:_MAX_FORMULAS]
        # A term that only some microbatches of a batch have shows only in an exchange.
        has_other_terms = len({each.varying_leaves for each in self.formulas}) > 1
        if not formula.linear or has_other_terms or (others and self.method == LossMethod.COUNT):
            self.method = max(self.method, LossMethod.RESCALE)

    def after_uneven_counts(self, may_count: bool) -> LossMethod:
        """Return the next method, once the counts were not proportional to the loss weights."""
        if self.method == LossMethod.WEIGHT and may_count and len(self.formulas) == 1:
            return LossMethod.COUNT
        return max(self.method, LossMethod.RESCALE)

    def describe(self) -> str:
        text = _DESCRIPTIONS[self.method]
        if self.method == LossMethod.GATHER:
            return f"{text} of {', '.join(self.calls)}" if self.calls else _UNSPLIT
        return text

    def state_dict(self) -> dict[str, Any]:
        formulas = [
            asdict(each) | {"terms": [[t.op, t.rule.value, t.operands] for t in each.terms]}
            for each in self.formulas
        ]
        return vars(self) | {"method": self.method.name, "formulas": formulas}

    @classmethod
    def of(cls, state: dict[str, Any]) -> LossPlan:
        formulas = [LossFormula(**each) for each in state["formulas"]]
        return cls(LossMethod[state["method"]], formulas, state["calls"], state["call_buffers"])


class LossPlans(defaultdict[str, LossPlan]):
    """The plan of each phase, by the phase's name."""

    def __init__(self) -> None:
        super().__init__(LossPlan)

    @property
    def gathers(self) -> bool:
        """Whether any phase needs the whole batch. All then get it, as they share the data."""
        return any(plan.method == LossMethod.GATHER for plan in self.values())

    def state_dict(self) -> dict[str, Any]:
        return {name: plan.state_dict() for name, plan in self.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.update({name: LossPlan.of(each) for name, each in state.items()})
