"""Describes a loss as a function of reductions, each with a rule to combine it over microbatches.

A reduction is a scalar such as a sum or a mean over a tensor. Given the reductions of the whole
batch, that function gives the whole batch's loss. Its derivatives give the factor by which each
microbatch must scale the gradient of each of its own reductions. The reductions and constants are
the formula's "leaves". A probe finds the formula, by running the user's step function on a few
samples together and in parts.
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
    MEAN_BY_WEIGHT = "mean by weight"  # Weighted by the step function's `Output.weight`.

    @property
    def is_mean(self) -> bool:
        """Return whether microbatch values combine as a weighted mean, whatever the weights are."""
        return self.startswith("mean")

    @property
    def is_count(self) -> bool:
        """Return whether the rule is for a count, such as a mask's sum, or a count's reciprocal."""
        return self in (CombineRule.COUNT, CombineRule.RECIPROCAL)


class Term(NamedTuple):
    """Describes one scalar in a loss's expression tree, a `LossFormula`.

    It holds the operation that produced the scalar, the rule by which the scalar combines over
    microbatches, and the number of operands.
    """

    op: str
    rule: CombineRule
    operands: int = 0


def leaf_matches(term: Term, op: str) -> bool:
    """Return whether a scalar that the operation `op` produced matches `term` of a `LossFormula`.

    `term` is a leaf of the formula: a reduction or a constant. The operations must be equal, except
    that a count may be a tensor or a Python number, since `max(count, 1)` gives either.
    """
    return op == term.op or (term.rule == CombineRule.COUNT and NUMBER in (op, term.op))


@dataclass
class TracedLoss:
    """Holds one microbatch's loss, a trace of how it was computed, and counts it may divide by.

    Attributes:
        loss: The loss that the user's step function returned.
        tracer: The `ScalarTracer` that recorded the step function's scalar operations. Without
            one, only the root of the autograd graph is known.
        samples: The number of samples in the microbatch.
        weight: The loss weight that the step function gave, if any.
        labels: Counts the labels of a Hugging Face transformers batch, or returns None.
    """

    loss: Any
    tracer: ScalarTracer | None
    samples: int
    weight: Any = None
    labels: Callable[[], Any] = lambda: None

    @cached_property
    def root(self) -> ScalarNode:
        """Return the root of the expression tree that computed the loss.

        Without a tracer, this is a single `ScalarNode` that is built from the loss's `grad_fn`.
        """
        return self.tracer.node(self.loss) if self.tracer else node_from_graph(self.loss)

    @property
    def is_empty(self) -> bool:
        """Return whether the loss is a placeholder 0, as for a microbatch without valid labels.

        That is a tensor that was multiplied by the number 0, or a new zero that requires a
        gradient.
        """
        root = self.root
        times_zero = root.op == "mul" and any(n.op == NUMBER and not n.value for n in root.children)
        constant = torch.is_tensor(self.loss) and self.loss.grad_fn is None and root.op != OPAQUE
        return (times_zero or (constant and self.loss.requires_grad)) and root.number() == 0

    def count(self, rule: CombineRule, node: ScalarNode) -> Any:
        """Return this microbatch's count for one reduction in the loss, such as its label count.

        `node` is the reduction, and `rule` says how it combines over microbatches. For a mean, the
        count is this microbatch's weight in it. The result is None if `rule` uses no count or the
        count is unknown, and may be a tensor on the device.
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
    """Holds the numbers that one microbatch's loss is computed from, to be sent to other ranks.

    `values` has each sum, mean and constant at the leaves of the loss's expression tree, in the
    order of `LossFormula.leaves`. `counts` has the weight of each value in a mean over
    microbatches, such as its number of labels. `samples` is the size of the microbatch.
    """

    values: list[float]
    counts: list[float]
    samples: int


class CombinedReductions(NamedTuple):
    """Holds the sums and means in a loss, combined over all microbatches of a batch.

    `shares[m][i]` is the derivative of `values[i]` with respect to microbatch `m`'s own value.
    """

    values: list[float]
    shares: list[list[float]]


@dataclass
class LossFormula:
    """Describes a loss as an expression tree, and how its leaves combine over microbatches.

    The leaves are constants, and reductions such as sums and means. The formula is found by a
    probe, which runs the user's step function on a few samples, together and in parts. The field
    names are keys in checkpoints.

    Attributes:
        terms: The nodes of the tree, in pre-order.
        graph_op: For a loss that is one reduction, the name of the autograd node that identifies it
            without tracing.
        per_weight: Each count that the loss divides by, over the loss weight, as seen in the probe.
        linear: Whether the loss is a weighted mean of the microbatches' losses while the counts
            keep those ratios.
        has_floor: Whether `linear` holds only for counts of at least 1.
        logged: For each logged metric that equals a term, that term's index.
        logged_means: For each other logged metric that is a mean over the same count as a leaf,
            that leaf's index.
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
        """Check that a microbatch's loss was computed by the same operations as this formula.

        Return the node of `traced` that corresponds to each node of the formula, or None on a
        mismatch. With `any_leaves`, compare only the arithmetic that combines the loss's sums and
        means, since compiled and eager code record those sums and means differently.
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
    def varying_leaf_count(self) -> int:
        """Return how many of the loss's sums, means and other reductions depend on the samples.

        Mere counts, such as the sum of a mask, are not included.
        """
        return sum(rule != CombineRule.SAME and not rule.is_count for _, rule in self.leaves)

    @property
    def is_one_mean(self) -> bool:
        """Return whether the loss divides by exactly one count, and that count can be 0.

        A mean over the labels that are not ignored is an example. A mean over the samples is not.
        """
        terms = [self.terms[index] for index, _ in self._counted_leaves]
        return (
            len(terms) == 1
            and terms[0].rule != CombineRule.MEAN_BY_SAMPLES
            and terms[0].op != NUMBER
        )

    def counts(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> list[Any]:
        """Return every count that a microbatch's loss divides by, such as its number of labels.

        `nodes` is the result of `match`. A count may be a tensor on the device.
        """
        counts = (traced.count(rule, nodes[index]) for index, rule in self._counted_leaves)
        return [traced.samples if count is None else count for count in counts]

    def is_proportional(self, counts: Sequence[float], weight: float, first: bool = False) -> bool:
        """Return whether the `counts` that a microbatch's loss divides by scale with its weight.

        Only then can a weighted mean of the microbatches' losses be exact. Each count, such as a
        number of tokens, divided by `weight` must equal the ratio that `per_weight` has recorded.

        `first` says that the loss is weighted by its first count, so only the other counts are
        checked, relative to that one.
        """
        unit = (self.per_weight[0] or 1.0) if first else 1.0
        pairs = list(zip(counts, self.per_weight, strict=True))[first:]
        return all(
            math.isclose(count * unit, ratio * weight, rel_tol=1e-6) for count, ratio in pairs
        )

    def read_reductions(self, traced: TracedLoss, nodes: Sequence[ScalarNode]) -> Reductions:
        """Read the sums, means and counts in a microbatch's loss to the host, as floats.

        `nodes` is the result of `match`. This waits for the device.
        """
        counts = (traced.count(rule, nodes[index]) for index, rule in self.leaves)
        return Reductions(
            [nodes[index].number() for index, _ in self.leaves],
            [float(traced.samples if count is None else count) for count in counts],
            traced.samples,
        )

    def combine(self, microbatches: Sequence[Reductions]) -> CombinedReductions:
        """Combine the sums and means in the microbatches' losses into those of the whole batch."""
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
        """Return whether the values that this formula takes for constants are in fact constant.

        Each must be equal, up to rounding, in the losses of all `microbatches`.
        """
        first = microbatches[0].values
        return all(
            math.isclose(other.values[leaf], first[leaf], rel_tol=1e-4) or math.isnan(first[leaf])
            for leaf, (_, rule) in enumerate(self.leaves)
            if rule == CombineRule.SAME
            for other in microbatches
        )

    def evaluate(self, nodes: Sequence[ScalarNode], values: Sequence[float]) -> FormulaResult:
        """Replay the arithmetic that computed a loss, with `values` for its sums and means.

        `nodes` is the result of `match`. Given the whole batch's values, this gives that batch's
        loss.
        """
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
        """Return the tensor from which one microbatch runs backward, for its part of the gradient.

        Its value is the whole batch's loss, `batch_result`. Its gradient is `factor` times this
        microbatch's contribution to the gradient of that loss. `nodes` is the microbatch's traced
        loss, and `shares` has the derivative of each whole-batch reduction with respect to the
        microbatch's.
        """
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
    """Holds the values from recomputing a loss with `LossFormula.evaluate`.

    `results` has the value of each node of the expression tree, starting with the loss itself.
    `leaves` has the inputs: the sums, means and constants that the loss was computed from.
    """

    results: list[Any]
    leaves: list[Any]

    def number(self, term: int = 0) -> float:
        """Return the recomputed loss as a float, or its intermediate value with index `term`."""
        return ScalarNode("", self.results[term]).number()

    def leaf_gradients(self) -> Iterator[torch.Tensor | None]:
        """Yield the loss's gradient with respect to each of its inputs, such as sums and means.

        An input that has no gradient gives None.
        """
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
    """Combine the microbatches' `values` of one sum, mean or other reduction, following `rule`.

    `counts` are the weights for a mean. Return the whole batch's value, and its derivative with
    respect to each of `values`.
    """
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
    """Return a detached stand-in for a traced scalar, as an input for recomputing the loss.

    Its value is `number`, or the scalar's own if `number` is None.
    """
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
    """Returns `value` unchanged, but sends its gradient to other tensors in the backward pass.

    Each of `tensors` gets the incoming gradient times its entry in `factors`.
    """

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, factors: Any, *tensors: torch.Tensor) -> Any:
        """Return a copy of `value` whose gradient will go to `tensors` instead of to `value`.

        In the backward pass, each tensor gets that gradient times its entry in `factors`.
        """
        ctx.factors = factors
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        """Return the gradient of each tensor given to `forward`: `gradient` times its factor.

        The `value` that `forward` returned a copy of gets no gradient.
        """
        scale = gradient.reshape(())
        return None, None, *(factor * scale.to(factor.device) for factor in ctx.factors)
