"""Describes a loss as a function of reductions, each with a rule to combine it over microbatches.

With the reductions of the whole batch, that function gives the whole batch's loss. Its derivatives
give the factor by which each microbatch must scale the gradient of each of its own reductions. The
reductions and constants are the formula's "leaves". A probe finds the formula, by running the step
on a few samples together and in parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from raytrainer.global_loss.tracer import NUMBER, OPAQUE, ScalarNode, ScalarTracer, node_from_graph


class CombineRule(StrEnum):
    """Names how a value for the whole batch follows from the microbatches' values.

    Checkpoints store the enum's values.
    """

    OPERATION = "operation"  # The value is computed again from its operands.
    SAME = "same"  # The value does not depend on the samples.
    SUM = "sum"
    COUNT = "count"  # A sum without a gradient, such as that of a mask.
    RECIPROCAL = "reciprocal"  # A Python number that is one over a count.
    MAX = "max"
    MIN = "min"
    MEAN = "mean"  # Weighted by the reduction's own count.
    MEAN_BY_SAMPLES = "mean by samples"
    MEAN_BY_LABELS = "mean by labels"
    MEAN_BY_WEIGHT = "mean by weight"  # Weighted by the step's `Output.weight`.

    @property
    def is_mean(self) -> bool:
        """Return whether the rule is a weighted mean, by any count."""
        return self.startswith("mean")

    @property
    def is_count(self) -> bool:
        """Return whether the rule is for a count, such as a mask's sum, or for one over a count."""
        return self in (CombineRule.COUNT, CombineRule.RECIPROCAL)


class Term(NamedTuple):
    """Describes one node of a loss formula: its operation, combine rule and number of operands."""

    op: str
    rule: CombineRule
    operands: int = 0


def leaf_matches(term: Term, op: str) -> bool:
    """Return whether a traced value from the operation `op` can fill a formula's leaf `term`.

    A count may be a tensor or a Python number, since `max(count, 1)` gives either.
    """
    return op == term.op or (term.rule == CombineRule.COUNT and NUMBER in (op, term.op))


@dataclass
class TracedLoss:
    """Holds one microbatch's loss, the trace of how it was computed, and its possible divisors.

    Attributes:
        loss: The loss that the step returned.
        tracer: The tracer that saw the step. Without one, only the root of the autograd graph is
            known.
        samples: The number of samples in the microbatch.
        weight: The step's own loss weight, if it gave one.
        labels: Counts the labels of a transformers batch, or returns None.
    """

    loss: Any
    tracer: ScalarTracer | None
    samples: int
    weight: Any = None
    labels: Callable[[], Any] = lambda: None

    @cached_property
    def root(self) -> ScalarNode:
        """Return the loss's own `ScalarNode`, from the trace or else from the autograd graph."""
        return self.tracer.node(self.loss) if self.tracer else node_from_graph(self.loss)

    @property
    def is_empty(self) -> bool:
        """Return whether the loss is a constant 0, as from a step that found no label to count."""
        root = self.root
        times_zero = root.op == "mul" and any(n.op == NUMBER and not n.value for n in root.children)
        constant = torch.is_tensor(self.loss) and self.loss.grad_fn is None and root.op != OPAQUE
        return (times_zero or (constant and self.loss.requires_grad)) and root.number() == 0

    def count(self, rule: CombineRule, node: ScalarNode) -> Any:
        """Return the count, such as of samples or labels, by which `rule` weights a reduction.

        It is None if the rule uses no count or the count is unknown. It may be on the device.
        """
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
    """Holds the values and counts of one microbatch's reductions, to be sent to other ranks.

    They are in the order of the formula's leaves.
    """

    values: list[float]
    counts: list[float]
    samples: int


class CombinedReductions(NamedTuple):
    """Holds the whole batch's reductions, and each microbatch's share of their gradients."""

    values: list[float]
    shares: list[list[float]]


@dataclass
class LossFormula:
    """Describes the structure of a loss, and how its reductions combine over microbatches.

    The field names are keys in checkpoints.

    Attributes:
        terms: The nodes of the loss, in pre-order.
        graph_op: For a loss that is one reduction, the name of the autograd node that identifies it
            without tracing.
        per_weight: Each count divided by the loss weight, as the probe saw them.
        linear: Whether the loss is a weighted mean of the microbatches' losses while the counts
            keep those ratios.
        has_floor: Whether `linear` holds only for counts of at least 1.
        logged: For each logged name, the index of the term that it equals.
        logged_means: For each other logged name that is a mean over a leaf's count, that leaf.
        verified: Whether the probe has compared the formula with the loss of an unsplit batch.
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
        self._counted_leaves = [
            (i, rule) for i, rule in self.leaves if rule.is_mean or rule.is_count
        ]

    def match(self, traced: TracedLoss, any_leaves: bool = False) -> list[ScalarNode] | None:
        """Return the traced node for each of the formula's terms, or None if the loss does not fit.

        With `any_leaves` only the operations must match, as when compiled code is run eagerly.
        """
        if traced.tracer is None:
            return [traced.root] if traced.root.op == self.graph_op else None
        nodes, stack = [], [traced.root]
        for term in self.terms:
            nodes.append(node := stack.pop())
            if term.rule == CombineRule.OPERATION:
                if (node.op, len(node.children)) != (term.op, term.operands):
                    return None
                stack += reversed(node.children)
            elif not (any_leaves or leaf_matches(term, node.op)):
                return None
        return nodes

    @property
    def varying_leaves(self) -> int:
        """Return how many of the loss's reductions depend on the samples, leaving out counts."""
        return sum(rule != CombineRule.SAME and not rule.is_count for _, rule in self.leaves)

    @property
    def is_one_mean(self) -> bool:
        """Return whether the loss divides by one count that can be 0, such as that of labels."""
        terms = [self.terms[index] for index, _ in self._counted_leaves]
        return (
            len(terms) == 1
            and terms[0].rule != CombineRule.MEAN_BY_SAMPLES
            and terms[0].op != NUMBER
        )

    def counts(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> list[Any]:
        """Return every count that a microbatch's loss divides by. They may be on the device."""
        counts = (traced.count(rule, nodes[index]) for index, rule in self._counted_leaves)
        return [traced.samples if count is None else count for count in counts]

    def is_proportional(self, counts: Sequence[float], weight: float, first: bool = False) -> bool:
        """Return whether a microbatch's counts have the expected ratios to its loss weight.

        The expected ratios are those in `per_weight`.

        With `first`, `weight` is the first count, and the other counts are compared with it.
        """
        unit = (self.per_weight[0] or 1.0) if first else 1.0
        pairs = list(zip(counts, self.per_weight, strict=True))[first:]
        return all(
            math.isclose(count * unit, ratio * weight, rel_tol=1e-6) for count, ratio in pairs
        )

    def read_reductions(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> Reductions:
        """Copy a microbatch's reductions and counts to the host. This waits for the device."""
        counts = (traced.count(rule, nodes[index]) for index, rule in self.leaves)
        return Reductions(
            [nodes[index].number() for index, _ in self.leaves],
            [float(traced.samples if count is None else count) for count in counts],
            traced.samples,
        )

    def combine(self, microbatches: Sequence[Reductions]) -> CombinedReductions:
        """Combine the microbatches' reductions into the whole batch's, each by its own rule."""
        values, shares = [], []
        for leaf, (_, rule) in enumerate(self.leaves):
            value, share = combine_leaf(
                rule,
                [microbatch.values[leaf] for microbatch in microbatches],
                [microbatch.counts[leaf] for microbatch in microbatches],
            )
            values.append(value)
            shares.append(share)
        return CombinedReductions(values, [list(row) for row in zip(*shares, strict=True)])

    def constants_agree(self, microbatches: Sequence[Reductions]) -> bool:
        """Return whether the loss's supposed constants have the same values in all microbatches."""
        first = microbatches[0].values
        return all(
            math.isclose(other.values[leaf], first[leaf], rel_tol=1e-4) or math.isnan(first[leaf])
            for leaf, (_, rule) in enumerate(self.leaves)
            if rule == CombineRule.SAME
            for other in microbatches
        )

    def evaluate(self, nodes: Sequence[ScalarNode], values: Sequence[float]) -> FormulaResult:
        """Recompute a traced loss, with `values` in place of its reductions."""
        leaves = [
            _new_leaf(nodes[index], None if rule == CombineRule.SAME else value)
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

    def rescaled_loss(
        self,
        nodes: Sequence[ScalarNode],
        batch_result: FormulaResult,
        shares: Sequence[float],
        factor: float = 1.0,
    ) -> torch.Tensor:
        """Return the batch's loss, with `factor` times this microbatch's part of its gradient."""
        tensors, factors = [], []
        for (index, _), slope, share in zip(
            self.leaves, batch_result.leaf_gradients(), shares, strict=True
        ):
            # Class weights that sum to 0 would turn even a gradient of 0 into NaN.
            if slope is not None and (share or not nodes[index].op.startswith("weighted")):
                tensors.append(nodes[index].value)
                factors.append(slope * (share * factor))
        loss = batch_result.results[0].detach().requires_grad_(not tensors)
        return _RouteGradient.apply(loss, factors, *tensors)  # type: ignore[no-any-return, no-untyped-call]


class FormulaResult(NamedTuple):
    """Holds every intermediate value of a recomputed loss, the loss first, and its inputs."""

    results: list[Any]
    leaves: list[Any]

    def number(self, term: int = 0) -> float:
        """Return a term's value as a float. The default term is the loss itself."""
        return ScalarNode("", self.results[term]).number()

    def leaf_gradients(self) -> Iterator[torch.Tensor | None]:
        """Yield the loss's derivative by each of its reductions, or None where there is none."""
        needs_grad = [torch.is_tensor(leaf) and leaf.requires_grad for leaf in self.leaves]
        inputs = [leaf for leaf, needed in zip(self.leaves, needs_grad, strict=True) if needed]
        gradients: Iterator[torch.Tensor | None] = iter(())
        if inputs and self.results[0].requires_grad:
            loss = self.results[0].sum()
            gradients = iter(
                torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=True)
            )
        return (next(gradients, None) if needed else None for needed in needs_grad)


def combine_leaf(
    rule: CombineRule, values: Sequence[float], counts: Sequence[float]
) -> tuple[float, list[float]]:
    """Return one reduction's value for the whole batch, and its derivative by each microbatch's."""
    if rule in (CombineRule.SUM, CombineRule.COUNT):
        return sum(values), [1.0] * len(values)
    if rule == CombineRule.RECIPROCAL:
        total = sum(1 / value for value in values if value)
        return 1 / total if total else 0.0, [0.0] * len(values)
    if rule in (CombineRule.MAX, CombineRule.MIN):
        extreme = max(values) if rule == CombineRule.MAX else min(values)
        return extreme, [(value == extreme) / max(values.count(extreme), 1) for value in values]
    if not (total := sum(counts)):
        return values[0], [0.0] * len(values)
    shares = [count / total for count in counts]
    return sum(v * share for v, share in zip(values, shares, strict=True) if share), shares


def _new_leaf(node: ScalarNode, number: float | None) -> Any:
    """Return a detached stand-in for a node's value, which holds `number` if that is given."""
    original = node.value
    if not isinstance(original, torch.Tensor):
        if number is None or (node.floored and not number):
            return original
        return int(number) if isinstance(original, int) and number.is_integer() else number
    leaf = original.detach()
    if original.is_floating_point() and original.itemsize < 4:
        leaf = leaf.float()
    if number is not None:
        leaf = torch.full_like(leaf, number)
    return leaf.requires_grad_(original.requires_grad)


class _RouteGradient(torch.autograd.Function):
    """Returns `value`, and in backward passes the gradient to each tensor, times its factor."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, factors: Any, *tensors: torch.Tensor) -> Any:
        """Return a copy of `value`, and save the factors for the backward pass."""
        ctx.factors = factors
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        """Give each tensor the incoming gradient times its factor."""
        scale = gradient.reshape(())
        return None, None, *(factor * scale.to(factor.device) for factor in ctx.factors)
