"""A loss as a function of a few reductions, each with a rule that combines it over microbatches.

With the reductions of the whole batch, that function gives the whole batch's loss. Its derivatives
give the factor by which each microbatch must scale the gradient of each of its own reductions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from raytrainer.losses.tracer import NUMBER, OPAQUE, ScalarNode, ScalarTracer, node_from_graph


class CombineRule(StrEnum):
    """How a value for the whole batch follows from the microbatches' values."""

    OPERATION = "operation"  # It is computed again from its operands.
    SAME = "same"  # It does not depend on the samples.
    SUM = "sum"
    COUNT = "count"  # A sum without a gradient, such as that of a mask.
    RECIPROCAL = "reciprocal"  # A Python number that is one over a count.
    MAX = "max"
    MIN = "min"
    MEAN = "mean"  # Weighted by the reduction's own count.
    MEAN_BY_SAMPLES = "mean by samples"
    MEAN_BY_LABELS = "mean by labels"
    MEAN_BY_WEIGHT = "mean by weight"  # By the step's `Output.weight`.

    @property
    def is_mean(self) -> bool:
        return self.startswith("mean")

    @property
    def is_count(self) -> bool:
        return self in (CombineRule.COUNT, CombineRule.RECIPROCAL)


class Term(NamedTuple):
    """What a formula expects at one node of a traced loss."""

    op: str
    rule: CombineRule
    operands: int = 0


def fits(term: Term, op: str) -> bool:
    """Whether a leaf may come from this operation. `max(count, 1)` gives a tensor or a number."""
    return op == term.op or (term.rule == CombineRule.COUNT and NUMBER in (op, term.op))


@dataclass
class TracedLoss:
    """One microbatch's loss, with everything that it may be a mean over.

    `weight` is the step's own loss weight, if it gave one. `labels` counts the labels of a
    transformers batch. Without a `tracer`, only the root of the autograd graph is known.
    """

    loss: Any
    tracer: ScalarTracer | None
    samples: int
    weight: Any = None
    labels: Callable[[], Any] = lambda: None

    @cached_property
    def root(self) -> ScalarNode:
        return self.tracer.node(self.loss) if self.tracer else node_from_graph(self.loss)

    @property
    def is_empty(self) -> bool:
        """Whether it is a constant 0, as a step returns early when no label counts."""
        root = self.root
        times_zero = root.op == "mul" and any(n.op == NUMBER and not n.value for n in root.children)
        constant = torch.is_tensor(self.loss) and self.loss.grad_fn is None and root.op != OPAQUE
        return (times_zero or (constant and self.loss.requires_grad)) and root.number() == 0

    def count(self, rule: CombineRule, node: ScalarNode) -> Any:
        """Return the count that goes with a leaf under a rule, or None. It may be on the device."""
        match rule:
            case CombineRule.MEAN:
                return node.count
            case CombineRule.COUNT:
                return 0 if node.floored else node.value
            case CombineRule.RECIPROCAL:
                return 1 / node.value if node.value else 0
            case CombineRule.MEAN_BY_SAMPLES:
                return self.samples
            case CombineRule.MEAN_BY_LABELS:
                return self.labels()
            case CombineRule.MEAN_BY_WEIGHT:
                return self.weight
        return None


class Reductions(NamedTuple):
    """One microbatch's leaves on the host, in a formula's order. This is what ranks exchange."""

    values: list[float]
    counts: list[float]
    samples: int


class CombinedReductions(NamedTuple):
    """The whole batch's leaves, and the share that each microbatch has in each leaf's gradient."""

    values: list[float]
    shares: list[list[float]]


@dataclass
class LossFormula:
    """The structure of a loss.

    Attributes:
        terms: Its nodes in pre-order.
        graph_op: For a loss that is one reduction, the autograd node that tells it without tracing.
        per_weight: Each count over the loss weight, as the probe saw them.
        linear: The loss is a weighted mean of the microbatches' while the counts keep those ratios.
        has_floor: That holds only for counts of at least 1.
        logged: For each logged name, the index of the term that it equals.
        logged_means: For each other logged name that is a mean over a leaf's count, that leaf.
        verified: The probe has compared it with the loss of an unsplit batch.
    """

    terms: list[Term]
    graph_op: str = ""
    per_weight: list[float] = field(default_factory=list)
    linear: bool = False
    has_floor: bool = False
    logged: dict[str, int] = field(default_factory=dict)
    logged_means: dict[str, int] = field(default_factory=dict)
    verified: bool = True

    def __post_init__(self) -> None:
        self.terms = [Term(op, CombineRule(rule), operands) for op, rule, operands in self.terms]
        self.leaves = [
            (i, t.rule) for i, t in enumerate(self.terms) if t.rule != CombineRule.OPERATION
        ]
        self._counted = [(i, rule) for i, rule in self.leaves if rule.is_mean or rule.is_count]

    def match(self, traced: TracedLoss, any_leaves: bool = False) -> list[ScalarNode] | None:
        """Return the node for each term, or None if this loss has another structure.

        With `any_leaves` only the operations must match, as when compiled code is run eagerly.
        """
        if traced.tracer is None:
            return [traced.root] if traced.root.op == self.graph_op else None
        nodes, waiting = [], [traced.root]
        for term in self.terms:
            nodes.append(node := waiting.pop())
            if term.rule == CombineRule.OPERATION:
                if (node.op, len(node.children)) != (term.op, term.operands):
                    return None
                waiting += reversed(node.children)
            elif not (any_leaves or fits(term, node.op)):
                return None
        return nodes

    @property
    def varying_leaves(self) -> int:
        return sum(rule != CombineRule.SAME and not rule.is_count for _, rule in self.leaves)

    @property
    def is_one_mean(self) -> bool:
        """Whether it divides by a single count, which can be 0 for a microbatch with samples."""
        terms = [self.terms[index] for index, _ in self._counted]
        return (
            len(terms) == 1
            and terms[0].rule != CombineRule.MEAN_BY_SAMPLES
            and terms[0].op != NUMBER
        )

    def counts(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> list[Any]:
        """Return all that the loss divides by. These may be on the device."""
        found = (traced.count(rule, nodes[index]) for index, rule in self._counted)
        return [traced.samples if count is None else count for count in found]

    def is_proportional(self, counts: Sequence[float], weight: float, first: bool = False) -> bool:
        """Whether the counts are the known multiples of the loss weight, or of the `first` one."""
        unit = (self.per_weight[0] or 1.0) if first else 1.0
        pairs = list(zip(counts, self.per_weight, strict=True))[first:]
        return all(math.isclose(n * unit, ratio * weight, rel_tol=1e-6) for n, ratio in pairs)

    def read(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> Reductions:
        counts = (traced.count(rule, nodes[index]) for index, rule in self.leaves)
        return Reductions(
            [nodes[index].number() for index, _ in self.leaves],
            [float(traced.samples if count is None else count) for count in counts],
            traced.samples,
        )

    def combine(self, microbatches: Sequence[Reductions]) -> CombinedReductions:
        values, shares = [], []
        for leaf, (_, rule) in enumerate(self.leaves):
            value, share = combine(
                rule, [m.values[leaf] for m in microbatches], [m.counts[leaf] for m in microbatches]
            )
            values.append(value)
            shares.append(share)
        return CombinedReductions(values, [list(own) for own in zip(*shares, strict=True)])

    def constants_agree(self, microbatches: Sequence[Reductions]) -> bool:
        """Whether each leaf that should not depend on the samples has one value."""
        first = microbatches[0].values
        return all(
            math.isclose(other.values[leaf], first[leaf], rel_tol=1e-4) or math.isnan(first[leaf])
            for leaf, (_, rule) in enumerate(self.leaves)
            if rule == CombineRule.SAME
            for other in microbatches
        )

    def evaluate(self, nodes: Sequence[ScalarNode], values: Sequence[float]) -> FormulaResult:
        """Compute the loss again, with these values for its leaves."""
        leaves = [
            _like(nodes[index], None if rule == CombineRule.SAME else value)
            for (index, rule), value in zip(self.leaves, values, strict=True)
        ]
        remaining, operands, results = list(leaves), list[Any](), []
        for term, node in zip(reversed(self.terms), reversed(nodes), strict=True):
            if term.rule == CombineRule.OPERATION:
                operands.append(node.recompute([operands.pop() for _ in range(term.operands)]))
            else:
                operands.append(remaining.pop())
            results.append(operands[-1])
        return FormulaResult(results[::-1], leaves)

    def rescaled(
        self,
        nodes: Sequence[ScalarNode],
        whole: FormulaResult,
        shares: Sequence[float],
        factor: float = 1.0,
    ) -> torch.Tensor:
        """Return the batch's loss, with `factor` times this microbatch's part of its gradient."""
        tensors, factors = [], []
        for (index, _), slope, share in zip(self.leaves, whole.slopes(), shares, strict=True):
            # Class weights that sum to 0 would turn even a gradient of 0 into NaN.
            if slope is not None and (share or not nodes[index].op.startswith("weighted")):
                tensors.append(nodes[index].value)
                factors.append(slope * (share * factor))
        loss = whole.results[0].detach().requires_grad_(not tensors)
        return _WithGradient.apply(loss, factors, *tensors)  # type: ignore[no-any-return, no-untyped-call]


class FormulaResult(NamedTuple):
    """A formula's result for each term, from the loss on, and the leaves that led to them."""

    results: list[Any]
    leaves: list[Any]

    def number(self, term: int = 0) -> float:
        return ScalarNode("", self.results[term]).number()

    def slopes(self) -> Iterator[torch.Tensor | None]:
        """Yield the loss's derivative by each leaf, or None where there is none."""
        wanted = [torch.is_tensor(leaf) and leaf.requires_grad for leaf in self.leaves]
        inputs = [leaf for leaf, on in zip(self.leaves, wanted, strict=True) if on]
        found: Iterator[torch.Tensor | None] = iter(())
        if inputs and self.results[0].requires_grad:
            loss = self.results[0].sum()
            found = iter(torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=True))
        return (next(found, None) if on else None for on in wanted)


def combine(
    rule: CombineRule, values: Sequence[float], counts: Sequence[float]
) -> tuple[float, list[float]]:
    """Return one leaf's value for the whole batch, and its derivative by each microbatch's."""
    if rule in (CombineRule.SUM, CombineRule.COUNT):
        return sum(values), [1.0] * len(values)
    if rule == CombineRule.RECIPROCAL:
        total = sum(1 / value for value in values if value)
        return 1 / total if total else 0.0, [0.0] * len(values)
    if rule in (CombineRule.MAX, CombineRule.MIN):
        best = max(values) if rule == CombineRule.MAX else min(values)
        return best, [(value == best) / max(values.count(best), 1) for value in values]
    if not (total := sum(counts)):
        return values[0], [0.0] * len(values)
    shares = [count / total for count in counts]
    return sum(v * share for v, share in zip(values, shares, strict=True) if share), shares


def _like(node: ScalarNode, number: float | None) -> Any:
    """Return a new leaf of the node's type, which holds `number` or else the node's own value."""
    own = node.value
    if not isinstance(own, torch.Tensor):
        if number is None or (node.floored and not number):
            return own
        return int(number) if isinstance(own, int) and number.is_integer() else number
    leaf = own.detach()
    if own.is_floating_point() and own.itemsize < 4:
        leaf = leaf.float()
    if number is not None:
        leaf = torch.full_like(leaf, number)
    return leaf.requires_grad_(own.requires_grad)


class _WithGradient(torch.autograd.Function):
    """Returns `value`, and passes its gradient on to each tensor, times that tensor's factor."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, factors: Any, *tensors: torch.Tensor) -> Any:
        ctx.factors = factors
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        scale = gradient.reshape(())
        return None, None, *(factor * scale.to(factor.device) for factor in ctx.factors)
