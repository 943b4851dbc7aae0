"""Records how microbatch losses are combined to get the gradient of the global batch.

Losses that are means are weighted and averaged. Others are rescaled, or computed on a whole batch.

Each phase, one of the optimizer updates in a step, has its own `LossPlan`. A probe chooses the
plan's method, by running the user's step function on a few samples together and in parts. The plans
are saved in checkpoints, so that a resumed run rounds as an uninterrupted one does.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

from raytrainer.global_loss.formula import LossFormula, TracedLoss
from raytrainer.global_loss.tracer import ScalarNode

_MAX_FORMULAS = 64


class LossMethod(IntEnum):
    """Lists the ways to get the global batch's gradient from microbatches, the cheapest first.

    A run only ever moves to a costlier method. Checkpoints store the members' names.
    """

    WEIGHT = 0  # Weight each microbatch's loss by its samples, or by the user's `Output.weight`.
    COUNT = 1  # Weight each microbatch's loss by the count that it divides by.
    RESCALE = 2  # Exchange the loss's reductions before the backward pass.
    GATHER = 3  # Split only the model's calls, and run the step function on the whole batch.


_DESCRIPTIONS = {
    LossMethod.WEIGHT: "is a mean, so the microbatches' gradients are averaged",
    LossMethod.COUNT: "is a mean over a count such as tokens, which weights each microbatch",
    LossMethod.RESCALE: "is rescaled term by term, with the sums and counts of the global batch",
    LossMethod.GATHER: (
        "relates samples, so the step runs on the global batch, with gathered outputs"
    ),
}
_UNSPLIT_DESCRIPTION = (
    "relates samples, and no call of the model can be split by rows, so each worker computes the "
    "whole batch. To share the work, use Learner(encode=...)"
)


@dataclass
class LossPlan:
    """Holds how the microbatch losses of one optimizer update combine into the global batch's.

    The methods range from a weighted mean of the losses to computing the loss on the gathered
    outputs of the whole batch.

    The field names are keys in checkpoints.

    Attributes:
        method: The cheapest method that is known to give the right gradient.
        formulas: A `LossFormula` for each expression tree that the loss has had, the newest first.
        calls: Under `GATHER`, the names of the modules whose calls are split into microbatches.
            Each maps to the paths of its arguments and outputs that have no batch dimension. None
            until the calls have been tested.
        call_buffers: The names of the model buffers that change once in each model call, whatever
            its samples.
        reductions: For each number given to `Context.collect`, the reductions over microbatches
            that have given the whole batch's value in every probe.
    """

    method: LossMethod = LossMethod.WEIGHT
    formulas: list[LossFormula] = field(default_factory=list)
    calls: dict[str, list[str]] | None = None
    call_buffers: list[str] = field(default_factory=list)
    reductions: dict[str, list[str]] = field(default_factory=dict)

    @property
    def needs_tracer(self) -> bool:
        """Return whether each call of the step function must be recorded by a `ScalarTracer`.

        That is unnecessary only if the loss's `grad_fn` alone tells how to weight the microbatch.
        """
        return self.method == LossMethod.RESCALE or not all(f.graph_op for f in self.formulas)

    def match(self, traced: TracedLoss) -> tuple[int, list[ScalarNode]] | None:
        """Find the known `LossFormula` that describes how a microbatch's loss was computed.

        Return the formula's index in `formulas`, and the node of `traced` that corresponds to each
        of the formula's terms. Return None if no formula matches.
        """
        for index, formula in enumerate(self.formulas):
            if (nodes := formula.match(traced)) is not None:
                return index, nodes
        return None

    def add(self, formula: LossFormula, replacing: LossFormula | None) -> None:
        """Add a `LossFormula`, the rule for combining one form of the loss over microbatches.

        The new formula takes the place of `replacing`, if that is given. If a weighted mean of the
        microbatches' losses can no longer be exact, `method` becomes at least `RESCALE`, under
        which the ranks exchange the loss's sums and counts before the backward pass.
        """
        others = [known for known in self.formulas if known is not replacing]
        self.formulas = [formula, *others][:_MAX_FORMULAS]
        # Only `RESCALE` can notice a loss term that some microbatches of a batch lack.
        has_other_terms = len({known.varying_leaf_count for known in self.formulas}) > 1
        if not formula.linear or has_other_terms or (others and self.method == LossMethod.COUNT):
            self.method = max(self.method, LossMethod.RESCALE)

    def method_for_uneven_counts(self, may_count: bool) -> LossMethod:
        """Return the `LossMethod` to use once a weighted mean of microbatch losses proves inexact.

        That happens if the loss divides by a count, such as the number of tokens, that is not
        proportional to the loss weight. `may_count` allows `COUNT`, which weights each microbatch
        by that count instead. Otherwise the method is at least `RESCALE`, under which the ranks
        exchange their losses' sums and counts.
        """
        if self.method == LossMethod.WEIGHT and may_count and len(self.formulas) == 1:
            return LossMethod.COUNT
        return max(self.method, LossMethod.RESCALE)

    def describe(self) -> str:
        """Return text for the log that says how microbatch losses are combined.

        It continues a sentence whose subject is the loss, as in "is a mean, so ...".
        """
        text = _DESCRIPTIONS[self.method]
        if self.method == LossMethod.GATHER:
            return f"{text} of {', '.join(self.calls)}" if self.calls else _UNSPLIT_DESCRIPTION
        return text

    def state_dict(self) -> dict[str, Any]:
        """Return this `LossPlan`'s fields as plain data for a checkpoint."""
        formulas = [
            asdict(formula) | {"terms": [[t.op, t.rule.value, t.operands] for t in formula.terms]}
            for formula in self.formulas
        ]
        return vars(self) | {"method": self.method.name, "formulas": formulas}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> LossPlan:
        """Rebuild a `LossPlan` from the result of its `state_dict`."""
        formulas = [LossFormula(**fields) for fields in state["formulas"]]
        method, reductions = LossMethod[state["method"]], state.get("reductions", {})
        return cls(method, formulas, state["calls"], state["call_buffers"], reductions)


class LossPlans(defaultdict[str, LossPlan]):
    """Maps the name of each optimizer update in a step (a phase) to its `LossPlan`.

    A `LossPlan` says how microbatch losses combine into the global batch's, and is created on first
    use.
    """

    def __init__(self) -> None:
        super().__init__(LossPlan)

    @property
    def needs_whole_batch(self) -> bool:
        """Return whether any optimizer update's step function needs the unsplit global batch.

        All of a step's updates then get that batch, since they share the data.
        """
        return any(plan.method == LossMethod.GATHER for plan in self.values())

    def state_dict(self) -> dict[str, Any]:
        """Return each optimizer update's `LossPlan`, by name, as plain data for a checkpoint."""
        return {name: plan.state_dict() for name, plan in self.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace every `LossPlan` with those in `state`, an earlier result of `state_dict`."""
        self.clear()
        self.update({name: LossPlan.from_state_dict(saved) for name, saved in state.items()})
