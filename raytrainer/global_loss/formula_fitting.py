"""Finds how a loss combines over microbatches, by comparing it on a few samples and their parts.

Running the user's step function on those samples, together and in two parts, is called a probe. The
result is a `LossFormula`: an expression tree whose leaves are the loss's constants and its
reductions, such as sums and means.

This module also decides from a formula's structure whether the loss is linear, that is, a weighted
mean of its microbatches' losses. While all counts are proportional to the loss weights, that holds
if the loss is affine in the reductions that depend on the samples, and does not grow with the
batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from raytrainer.global_loss.formula import (
    CombineRule,
    LossFormula,
    Term,
    TracedLoss,
    combine_leaf,
    leaf_matches,
)
from raytrainer.global_loss.tracer import NUMBER, ScalarNode, node_from_graph

_ADDITIVE_OPS = frozenset({"add", "sub", "rsub", "stack", "cat", "lerp"})
# These operations are linear in their one varying operand.
_PASS_THROUGH_OPS = frozenset(
    {
        *("neg", "sum", "mean", "getitem", "clone", "detach", "contiguous", "to", "type_as"),
        *("float", "double", "half", "bfloat16", "view", "reshape", "squeeze", "unsqueeze"),
    }
)
_FLOOR_OPS = frozenset({"clamp", "clamp_min", "clip", "max", "maximum"})
_EPSILON = 1e-5
NOISE_MARGIN = 16  # How many times the measured rounding noise two values may differ by.
_MAX_DEPTH = 100
_MEAN_RULES = (
    CombineRule.MEAN,
    CombineRule.MEAN_BY_LABELS,
    CombineRule.MEAN_BY_WEIGHT,
    CombineRule.MEAN_BY_SAMPLES,
)
_EXTREME_RULES = {
    "max": CombineRule.MAX,
    "amax": CombineRule.MAX,
    "min": CombineRule.MIN,
    "amin": CombineRule.MIN,
}


@dataclass
class ProbeTraces:
    """Finds the formula, such as a mean or a ratio of sums, that combines microbatches' losses.

    The step function is run on a few probe samples together, and on two parts of them. Each run
    gives a `TracedLoss`, which records the operations that computed the loss.

    Attributes:
        real: The loss of a microbatch as training computes it, with compiled code and randomness.
        whole: The loss of the probe samples together.
        parts: The losses of the same samples in two parts.
        tolerance: The relative difference up to which two values count as equal.
        noisy: The loss of the probe samples together, with noise added to matrix products to
            measure the effect of rounding. None if that has not been measured.
    """

    real: TracedLoss
    whole: TracedLoss
    parts: Sequence[TracedLoss]
    tolerance: float
    noisy: TracedLoss | None = None

    @property
    def all_traces(self) -> list[TracedLoss]:
        """Return the `TracedLoss` of each trial run, in the order that other methods rely on.

        That order is `real`, `whole`, `noisy` (or `whole` again if there is none), and then
        `parts`.
        """
        return [self.real, self.whole, self.noisy or self.whole, *self.parts]

    def fit(self) -> LossFormula | None:
        """Find a `LossFormula` that gives the probe samples' loss from runs on parts of them.

        The formula says how each sum or mean in the loss combines over the parts. Return None if no
        formula reproduces the loss of all the samples as one microbatch.
        """
        eager = self._fit_node([traced.root for traced in (self.whole, *self.all_traces[1:])], 0)
        # Code that is opaque in training must hold term by term too, or a small term could hide.
        terms = eager and self._fit_node([traced.root for traced in self.all_traces], 0)
        return LossFormula(terms) if terms else None

    def confirm(self, formula: LossFormula) -> bool:
        """Return whether a `formula` that was found earlier also holds for these probe samples.

        It must reproduce each sum or mean in their loss from the runs on parts of the samples.
        """
        matches = [
            nodes for traced in self.all_traces if (nodes := formula.match(traced, any_leaves=True))
        ]
        return len(matches) == len(self.all_traces) and all(
            self._rule_holds(rule, [nodes[index] for nodes in matches])
            for index, rule in formula.leaves
        )

    def is_repeatable(self) -> bool:
        """Return whether two runs of the step function on the same samples gave the same loss.

        Every traced scalar inside the loss is compared too. The attribute `whole` must hold the
        first run's trace, and the attribute `parts` only the second run's.
        """
        stack = [[traced.root for traced in self.all_traces]]
        while stack:
            nodes = stack.pop()
            if not self._rule_holds(CombineRule.SAME, nodes):
                return False
            if len({len(node.children) for node in nodes}) == 1:
                stack += map(list, zip(*(node.children for node in nodes), strict=True))
        return True

    def pools_samples(self) -> bool:
        """Return whether the loss sorts or normalizes across the samples of a batch.

        Splitting a batch can change such a loss, even if it made no difference for these probe
        samples.
        """
        whole, *parts = (t.tracer.pooled if t.tracer else [] for t in (self.whole, *self.parts))
        return any(size > max(others) for size, *others in zip(whole, *parts, strict=False))

    def rescaled_loss(self, formula: LossFormula) -> Any:
        """Return a loss whose gradient is the one that `formula` gives for the two microbatches.

        It sums `LossFormula.rescaled_loss` over `parts`. If the formula is right, its gradient
        equals that of the same samples' loss as one microbatch. Return None if the loss is not a
        tensor.
        """
        trees = [formula.match(part, any_leaves=True) or [] for part in self.parts]
        parts = [formula.read_reductions(*pair) for pair in zip(self.parts, trees, strict=True)]
        values, shares = formula.combine(parts)
        if not torch.is_tensor(self.whole.loss):
            return None
        return sum(
            formula.rescaled_loss(nodes, formula.evaluate(nodes, values), part_shares)
            for nodes, part_shares in zip(trees, shares, strict=True)
        )

    def _fit_node(self, nodes: Sequence[ScalarNode], depth: int) -> list[Term] | None:
        """Return `LossFormula` terms that combine one scalar of the loss, as by a sum or a mean.

        `nodes` has that scalar from each run in `all_traces`. Recomputing it from its operands is
        preferred to a rule for the scalar itself, since the operands' rules hold for other batches
        too.

        Return None if a reduction within the scalar depends on several samples in a way that no
        rule fits. Return an empty list if a rule can only fit an enclosing expression, as for one
        of the additions in a loop over the samples.
        """
        first = nodes[0]
        same_op = all((n.op, len(n.children)) == (first.op, len(first.children)) for n in nodes)
        if same_op and first.children and depth < _MAX_DEPTH:
            operands = zip(*(node.children for node in nodes), strict=True)
            fitted = [self._fit_node(operand, depth + 1) for operand in operands]
            if all(fitted):
                terms = [term for operand_terms in fitted for term in operand_terms or ()]
                if all(term.rule in (CombineRule.OPERATION, CombineRule.SAME) for term in terms):
                    return [Term(first.op, CombineRule.SAME)]
                return [Term(first.op, CombineRule.OPERATION, len(first.children)), *terms]
            if [] not in fitted:
                return None
        rule = next(
            (rule for rule in _candidate_rules(nodes) if self._rule_holds(rule, nodes)), None
        )
        if rule is None:
            return None if same_op and not first.children and first.op != NUMBER else []
        matches = all(leaf_matches(Term(nodes[1].op, rule), node.op) for node in nodes[1:])
        return [Term(first.op, rule)] if matches or not depth else []

    def _rule_holds(self, rule: CombineRule, nodes: Sequence[ScalarNode]) -> bool:
        """Return whether `rule` gives a scalar's whole-batch value from its microbatch values.

        `nodes` has that scalar of the loss from each trial run in `all_traces`.
        """
        _, whole, noisy, *parts = nodes
        values, expected = [part.number() for part in parts], whole.number()
        noise = abs(noisy.number() - expected)
        if rule == CombineRule.SAME:
            return all(self.is_close(value, expected, noise) for value in values)
        if any(torch.is_tensor(node.value) and node.value.numel() != 1 for node in nodes):
            return False
        counts = [
            traced.count(rule, node) for traced, node in zip(self.all_traces, nodes, strict=True)
        ]
        if rule.is_mean and any(count is None for count in counts):
            return False
        weights = [float(count) if rule.is_mean else 1.0 for count in counts[3:]]
        return self.is_close(combine_leaf(rule, values, weights)[0], expected, noise)

    def is_close(self, actual: float, expected: float, noise: float = 0.0) -> bool:
        """Return whether two values are equal, within the relative `tolerance` plus rounding.

        `noise` is the measured effect of rounding, of which `NOISE_MARGIN` times is allowed.
        """
        if not (math.isfinite(actual) and math.isfinite(expected)):
            return repr(actual) == repr(expected)
        return abs(actual - expected) <= self.tolerance * abs(expected) + NOISE_MARGIN * noise

    def with_logged(
        self, formula: LossFormula, logged: Sequence[Mapping[str, float]]
    ) -> LossFormula:
        """Return a copy of `formula` that matches logged metrics to the loss's sums and means.

        `logged` has the metrics from the run on all probe samples, and then those from the run on
        each part of them.
        """
        runs = [self.whole, *self.parts]
        trees = [formula.match(traced, any_leaves=True) or [] for traced in runs]
        whole, *parts = (formula.read_reductions(*pair) for pair in zip(runs, trees, strict=True))
        terms, means = {}, {}
        for name in sorted(set(logged[0]).intersection(*logged[1:])):
            expected, *values = numbers = [run_values[name] for run_values in logged]
            equal_terms = [
                index
                for index, nodes in enumerate(zip(*trees, strict=True))
                if nodes[0].op != NUMBER
                and all(map(self.is_close, map(ScalarNode.number, nodes), numbers))
            ]
            mean_leaves = [
                leaf
                for leaf in range(len(formula.leaves))
                if self.is_close(
                    combine_leaf(CombineRule.MEAN, values, [p.counts[leaf] for p in parts])[0],
                    expected,
                )
            ]
            if self.is_close(
                combine_leaf(CombineRule.MEAN, values, [p.samples for p in parts])[0], expected
            ):
                # These samples cannot tell the counts apart. Keep the earlier finding, or else use
                # the count that the trace divides by.
                known = [formula.logged_means[name]] if name in formula.logged_means else []
                divisors = self.whole.tracer.divisors_of(expected) if self.whole.tracer else []
                mean_leaves = known or [
                    leaf for leaf in mean_leaves if whole.counts[leaf] in divisors
                ]
            if equal_terms and (expected or name in formula.logged):
                terms[name] = (
                    formula.logged[name]
                    if formula.logged.get(name) in equal_terms
                    else equal_terms[0]
                )
            elif mean_leaves:
                means[name] = mean_leaves[0]
        return replace(formula, logged=formula.logged | terms, logged_means=means)


def _candidate_rules(nodes: Sequence[ScalarNode]) -> list[CombineRule]:
    """List the rules by which a reduction might combine over microbatches, the likeliest first.

    The order matters, since equal values satisfy several rules.
    """
    real, whole, _, *parts = nodes
    additive = CombineRule.SUM if real.requires_grad else CombineRule.COUNT
    extreme = [_EXTREME_RULES[real.op]] if real.op in _EXTREME_RULES else []
    if real.count is None or real.children:  # The node is not known to be a reduction.
        is_constant = not real.requires_grad or real.value.is_leaf
        inverse = [CombineRule.RECIPROCAL] * (real.op == NUMBER)
        return [
            *[CombineRule.SAME] * is_constant,
            *_MEAN_RULES[1:],
            additive,
            *inverse,
            CombineRule.SAME,
        ]
    # A reduction over equally many elements in each run is not over the samples.
    has_fixed_size = all(type(n.count) is int and n.count == whole.count != 0 for n in parts)
    rules = [additive, *_MEAN_RULES[1:]] if real.op.endswith("sum") else [*_MEAN_RULES, additive]
    return [*[CombineRule.SAME] * has_fixed_size, *extreme, *rules, CombineRule.SAME]


def guess_formula(traced: TracedLoss) -> LossFormula:
    """Guess how a loss combines over microbatches, from the names of its traced operations.

    This is the fallback for a loss that cannot be tested on a batch and its parts. A reduction
    counts as a sum over the batch only if it is in a ratio of two sums, or is the whole loss and
    has `reduction="sum"`.
    """

    def has_sum(node: ScalarNode, depth: int) -> bool:
        if not node.children or depth > _MAX_DEPTH:
            return node.op.endswith("sum")
        return any(has_sum(child, depth + 1) for child in node.children)

    def guess(node: ScalarNode, depth: int, in_ratio: bool) -> list[Term]:
        sums = [has_sum(child, depth) for child in node.children]
        in_ratio |= node.op == "div" and sums == [True, True]
        should_expand = in_ratio or node.op in ("add", "sub") or not any(sums)
        if node.children and should_expand and depth < _MAX_DEPTH:
            operands = (t for child in node.children for t in guess(child, depth + 1, in_ratio))
            return [Term(node.op, CombineRule.OPERATION, len(node.children)), *operands]
        if node.op.endswith("sum") and in_ratio:
            return [Term(node.op, CombineRule.SUM if node.requires_grad else CombineRule.COUNT)]
        if not depth and node.op.endswith(" sum"):
            return [Term(node.op, CombineRule.SUM)]
        if depth and (node.op == NUMBER or node.value.numel() > 1):
            return [Term(node.op, CombineRule.SAME)]
        is_mean = not node.children and node.op.endswith(("mean", "_loss", "entropy", "logits"))
        rules = _MEAN_RULES if is_mean else _MEAN_RULES[1:]
        return [Term(node.op, next(r for r in rules if traced.count(r, node) is not None))]

    return LossFormula(guess(traced.root, 0, False), verified=False)


def with_weighting(formula: LossFormula, traced: TracedLoss, may_skip_tracing: bool) -> LossFormula:
    """Return a copy of `formula` that says whether the loss is a weighted mean over microbatches.

    That holds only while each count that the loss divides by keeps its ratio to the loss weight, so
    the ratios in `traced` are recorded too.

    With `may_skip_tracing`, a loss that is a single reduction also gets the name of its autograd
    node recorded, so that later steps can recognize it without tracing.
    """
    nodes = formula.match(traced)
    assert nodes is not None
    weight = float(traced.samples if traced.weight is None else traced.weight)
    counts = list(map(float, formula.counts(traced, nodes)))
    formula = replace(formula, per_weight=[count / weight if weight else 1.0 for count in counts])
    formula.linear, formula.has_floor = analyze_linearity(formula, nodes)
    if may_skip_tracing and formula.linear and len(formula.terms) == 1 and nodes[0].requires_grad:
        root = node_from_graph(traced.loss)
        uses_own_count = formula.terms[0].rule == CombineRule.MEAN
        if not uses_own_count or (
            root.count is not None and _counts_match(float(root.count), counts[0])
        ):
            formula.graph_op = root.op
    return formula


def _counts_match(left: float, right: float) -> bool:
    """Return whether two counts are equal up to rounding."""
    return math.isclose(left, right, rel_tol=1e-5)


class _BatchDependence(NamedTuple):
    """Describes how one scalar in the computation of a loss depends on the batch.

    Attributes:
        degree: The power of the batch size with which the scalar grows: 1 for a sum, 0 for a mean.
        has_data: Whether it depends on the samples other than through a count.
        is_constant: Whether it does not depend on the batch at all.
    """

    degree: int = 0
    has_data: bool = False
    is_constant: bool = False


class Linearity(NamedTuple):
    """Says whether a loss is a weighted mean of its microbatches' losses."""

    is_linear: bool
    has_floor: bool  # The loss is linear only for counts of at least 1, as with `clamp(min=1)`.


def analyze_linearity(formula: LossFormula, nodes: Sequence[ScalarNode]) -> Linearity:
    """Decide from a formula's structure whether the loss is a weighted mean over microbatches."""
    stack: list[_BatchDependence] = []
    has_floor = False
    for term, node in zip(reversed(formula.terms), reversed(nodes), strict=True):
        dependence: _BatchDependence | None
        if term.rule == CombineRule.OPERATION:
            inputs = [stack.pop() for _ in range(term.operands)]
            if _is_floor(node, inputs):
                dependence, has_floor = _BatchDependence(1), True
            else:
                dependence = _operation_dependence(node, inputs)
        else:
            dependence = _leaf_dependence(term.rule)
        if dependence is None:
            return Linearity(is_linear=False, has_floor=False)
        stack.append(dependence)
    return Linearity(stack[0].degree == 0, has_floor)


def _leaf_dependence(rule: CombineRule) -> _BatchDependence | None:
    """Return how a sum, mean or other input of a loss scales with the batch, given its `rule`.

    Return None for a maximum or a minimum, with which the loss cannot be a weighted mean of the
    microbatches' losses.
    """
    if rule in (CombineRule.MAX, CombineRule.MIN):
        return None
    if rule == CombineRule.SAME:
        return _BatchDependence(is_constant=True)
    if rule == CombineRule.RECIPROCAL:
        return _BatchDependence(-1)
    return _BatchDependence(0 if rule.is_mean else 1, has_data=rule != CombineRule.COUNT)


def _is_floor(node: ScalarNode, operands: Sequence[_BatchDependence]) -> bool:
    """Return whether an operation in the loss only guards a count against division by zero.

    Examples are `count.clamp(min=1)` and `count + 1e-8`, which leave a count of at least 1
    practically unchanged.
    """
    if sorted(operands) != [_BatchDependence(is_constant=True), _BatchDependence(1)]:
        return False
    bound = node.children[operands.index(_BatchDependence(is_constant=True))].number()
    if node.op == "add":
        return abs(bound) <= _EPSILON
    _, _, kwargs = node.call or (None, None, {})
    return node.op in _FLOOR_OPS and bound <= 1 and "max" not in kwargs


def _operation_dependence(
    node: ScalarNode, operands: Sequence[_BatchDependence]
) -> _BatchDependence | None:
    """Return how an operation's result scales with the batch, given how its `operands` do.

    Return None if the operation keeps the loss from being a weighted mean of the microbatches'
    losses, as a product of two means does.
    """
    varying = [operand for operand in operands if not operand.is_constant]
    if not varying:
        return _BatchDependence(is_constant=True)
    # A Python number used after a host read may depend on the samples in a way no trace shows.
    pairs = zip(node.children, operands, strict=True)
    if node.op not in _ADDITIVE_OPS and any(
        n.after_read and operand.is_constant for n, operand in pairs
    ):
        return None
    has_data = any(operand.has_data for operand in varying)
    if node.op in _PASS_THROUGH_OPS:
        return operands[0] if len(varying) == 1 else None
    if node.op in _ADDITIVE_OPS:
        same_degree = len({operand.degree for operand in operands}) == 1
        has_varying_weight = node.op == "lerp" and not operands[-1].is_constant
        return (
            _BatchDependence(operands[0].degree, has_data)
            if same_degree and not has_varying_weight
            else None
        )
    if node.op == "mul" and sum(operand.has_data for operand in operands) < 2:
        return _BatchDependence(sum(operand.degree for operand in operands), has_data)
    if node.op in ("div", "rdiv") and len(operands) == 2:
        numerator, denominator = operands if node.op == "div" else reversed(operands)
        return (
            None
            if denominator.has_data
            else _BatchDependence(numerator.degree - denominator.degree, has_data)
        )
    return None
