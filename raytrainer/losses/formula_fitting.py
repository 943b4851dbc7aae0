"""Finds the formula of a loss from its traces on a few samples and on two parts of them.

Decides from its structure whether a loss is a weighted mean of its microbatches' losses.

That holds, while all counts are proportional to the loss weights, if the loss is affine in the
reductions that depend on the samples, and does not grow with the batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from raytrainer.losses.formula import CombineRule, LossFormula, Term, TracedLoss, combine, fits
from raytrainer.losses.tracer import NUMBER, ScalarNode, node_from_graph

_ADDING = frozenset({"add", "sub", "rsub", "stack", "cat", "lerp"})
_KEEPING = frozenset(
    {
        *("neg", "sum", "mean", "getitem", "clone", "detach", "contiguous", "to", "type_as"),
        *("float", "double", "half", "bfloat16", "view", "reshape", "squeeze", "unsqueeze"),
    }
)
_FLOORS = frozenset({"clamp", "clamp_min", "clip", "max", "maximum"})
_EPSILON = 1e-5
NOISE_MARGIN = 16  # How many times the measured rounding noise two values may differ by.
_MAX_DEPTH = 100
_MEANS = (
    CombineRule.MEAN,
    CombineRule.MEAN_BY_LABELS,
    CombineRule.MEAN_BY_WEIGHT,
    CombineRule.MEAN_BY_SAMPLES,
)
_EXTREMES = {
    "max": CombineRule.MAX,
    "amax": CombineRule.MAX,
    "min": CombineRule.MIN,
    "amin": CombineRule.MIN,
}


class _Kind(NamedTuple):
    """`degree` is the power of the batch's size with which a value grows."""

    degree: int = 0
    has_data: bool = False  # It depends on the samples otherwise than through a count.
    is_constant: bool = False


class Linearity(NamedTuple):
    is_linear: bool
    has_floor: bool  # It is linear only for counts of at least 1, as with `clamp(min=1)`.


def linearity(formula: LossFormula, nodes: Sequence[ScalarNode]) -> Linearity:
    operands: list[_Kind] = []
    has_floor = False
    for term, node in zip(reversed(formula.terms), reversed(nodes), strict=True):
        kind: _Kind | None
        if term.rule == CombineRule.OPERATION:
            own = [operands.pop() for _ in range(term.operands)]
            if _is_floor(node, own):
                kind, has_floor = _Kind(1), True
            else:
                kind = _of_operation(node, own)
        else:
            kind = _of_leaf(term.rule)
        if kind is None:
            return Linearity(False, False)
        operands.append(kind)
    return Linearity(operands[0].degree == 0, has_floor)


def _of_leaf(rule: CombineRule) -> _Kind | None:
    if rule in (CombineRule.MAX, CombineRule.MIN):
        return None
    if rule == CombineRule.SAME:
        return _Kind(is_constant=True)
    if rule == CombineRule.RECIPROCAL:
        return _Kind(-1)
    return _Kind(0 if rule.is_mean else 1, has_data=rule != CombineRule.COUNT)


def _is_floor(node: ScalarNode, operands: Sequence[_Kind]) -> bool:
    """Whether the node keeps a count from 0, and leaves any count of at least 1 as it is."""
    if sorted(operands) != [_Kind(is_constant=True), _Kind(1)]:
        return False
    bound = node.children[operands.index(_Kind(is_constant=True))].number()
    if node.op == "add":
        return abs(bound) <= _EPSILON
    return node.op in _FLOORS and bound <= 1 and "max" not in (node.call or (0, 0, {}))[2]


def _of_operation(node: ScalarNode, operands: Sequence[_Kind]) -> _Kind | None:
    varying = [each for each in operands if not each.is_constant]
    if not varying:
        return _Kind(is_constant=True)
    # Such a number may follow from the samples in a way that no trace shows.
    pairs = zip(node.children, operands, strict=True)
    if node.op not in _ADDING and any(n.after_read and kind.is_constant for n, kind in pairs):
        return None
    has_data = any(each.has_data for each in varying)
    if node.op in _KEEPING:
        return operands[0] if len(varying) == 1 else None
    if node.op in _ADDING:
        alike = len({each.degree for each in operands}) == 1
        weighs = node.op == "lerp" and not operands[-1].is_constant
        return _Kind(operands[0].degree, has_data) if alike and not weighs else None
    if node.op == "mul" and sum(each.has_data for each in operands) < 2:
        return _Kind(sum(each.degree for each in operands), has_data)
    if node.op in ("div", "rdiv") and len(operands) == 2:
        above, below = operands if node.op == "div" else reversed(operands)
        return None if below.has_data else _Kind(above.degree - below.degree, has_data)
    return None


@dataclass
class ProbeTraces:
    """The losses that a probe has traced.

    Attributes:
        real: Of a microbatch as training computes it, with its compiled code and random draws.
        whole: Of the probe's samples together.
        parts: Of the same samples in two parts.
        noisy: As `whole`, but with rounding noise added, if that has been measured.
    """

    real: TracedLoss
    whole: TracedLoss
    parts: Sequence[TracedLoss]
    tolerance: float
    noisy: TracedLoss | None = None

    @property
    def all(self) -> list[TracedLoss]:
        return [self.real, self.whole, self.noisy or self.whole, *self.parts]

    def fit(self) -> LossFormula | None:
        """Return the formula that gives the whole's loss from the parts', if there is one."""
        eager = self._fit([traced.root for traced in (self.whole, *self.all[1:])], 0)
        # Code that is opaque in training must hold term by term too, or a small term could hide.
        terms = eager and self._fit([traced.root for traced in self.all], 0)
        return LossFormula(terms) if terms else None

    def confirm(self, formula: LossFormula) -> bool:
        """Whether a formula that is known already holds for these traces too."""
        matches = [nodes for traced in self.all if (nodes := formula.match(traced, True))]
        return len(matches) == len(self.all) and all(
            self._holds(rule, [nodes[index] for nodes in matches]) for index, rule in formula.leaves
        )

    def are_equal(self) -> bool:
        """Whether the only part, which has all the samples, equals the whole in every reduction."""
        waiting = [[traced.root for traced in self.all]]
        while waiting:
            nodes = waiting.pop()
            if not self._holds(CombineRule.SAME, nodes):
                return False
            if len({len(node.children) for node in nodes}) == 1:
                waiting += map(list, zip(*(node.children for node in nodes), strict=True))
        return True

    def pool_samples(self) -> bool:
        """Whether an operation ranks or normalises over the samples, even to no effect so far."""
        whole, *parts = (t.tracer.pooled if t.tracer else [] for t in (self.whole, *self.parts))
        return any(size > max(others) for size, *others in zip(whole, *parts, strict=False))

    def rescaled(self, formula: LossFormula) -> Any:
        """Return the loss whose gradient the formula would make of the parts' together."""
        trees = [formula.match(part, True) or [] for part in self.parts]
        parts = [formula.read(*pair) for pair in zip(self.parts, trees, strict=True)]
        values, shares = formula.combine(parts)
        if not torch.is_tensor(self.whole.loss):
            return None
        return sum(
            formula.rescaled(nodes, formula.evaluate(nodes, values), own)
            for nodes, own in zip(trees, shares, strict=True)
        )

    def _fit(self, nodes: Sequence[ScalarNode], depth: int) -> list[Term] | None:
        """Explain a node by its operands if possible, since their rules hold for other batches too.

        Returns None if a reduction within it relates the samples. Returns no terms if only a larger
        expression can be explained, as for one of the additions in a loop over the samples.
        """
        first = nodes[0]
        alike = all((n.op, len(n.children)) == (first.op, len(first.children)) for n in nodes)
        if alike and first.children and depth < _MAX_DEPTH:
            operands = zip(*(node.children for node in nodes), strict=True)
            found = [self._fit(each, depth + 1) for each in operands]
            if all(found):
                terms = [term for own in found for term in own or ()]
                if all(term.rule in (CombineRule.OPERATION, CombineRule.SAME) for term in terms):
                    return [Term(first.op, CombineRule.SAME)]
                return [Term(first.op, CombineRule.OPERATION, len(first.children)), *terms]
            if [] not in found:
                return None
        rule = next((rule for rule in _candidates(nodes) if self._holds(rule, nodes)), None)
        if rule is None:
            return None if alike and not first.children and first.op != NUMBER else []
        matches = all(fits(Term(nodes[1].op, rule), node.op) for node in nodes[1:])
        return [Term(first.op, rule)] if matches or not depth else []

    def _holds(self, rule: CombineRule, nodes: Sequence[ScalarNode]) -> bool:
        _, whole, noisy, *parts = nodes
        values, expected = [part.number() for part in parts], whole.number()
        noise = abs(noisy.number() - expected)
        if rule == CombineRule.SAME:
            return all(self.close(value, expected, noise) for value in values)
        if any(torch.is_tensor(node.value) and node.value.numel() != 1 for node in nodes):
            return False
        counts = [traced.count(rule, node) for traced, node in zip(self.all, nodes, strict=True)]
        if rule.is_mean and any(count is None for count in counts):
            return False
        weights = [float(count) if rule.is_mean else 1.0 for count in counts[3:]]
        return self.close(combine(rule, values, weights)[0], expected, noise)

    def close(self, found: float, expected: float, noise: float = 0.0) -> bool:
        if not (math.isfinite(found) and math.isfinite(expected)):
            return repr(found) == repr(expected)
        return abs(found - expected) <= self.tolerance * abs(expected) + NOISE_MARGIN * noise

    def with_logged(
        self, formula: LossFormula, logged: Sequence[Mapping[str, float]]
    ) -> LossFormula:
        """Note how each logged number combines. `logged` has the whole's, then each part's."""
        runs = [self.whole, *self.parts]
        trees = [formula.match(traced, True) or [] for traced in runs]
        whole, *parts = (formula.read(*pair) for pair in zip(runs, trees, strict=True))
        terms, means = {}, {}
        for name in sorted(set(logged[0]).intersection(*logged[1:])):
            expected, *values = numbers = [each[name] for each in logged]
            same = [
                index
                for index, nodes in enumerate(zip(*trees, strict=True))
                if nodes[0].op != NUMBER
                and all(map(self.close, map(ScalarNode.number, nodes), numbers))
            ]
            fitting = [
                leaf
                for leaf in range(len(formula.leaves))
                if self.close(
                    combine(CombineRule.MEAN, values, [p.counts[leaf] for p in parts])[0], expected
                )
            ]
            if self.close(
                combine(CombineRule.MEAN, values, [p.samples for p in parts])[0], expected
            ):
                # These samples cannot tell. The earlier finding stands, or else what it divides by.
                known = [formula.logged_means[name]] if name in formula.logged_means else []
                divisors = self.whole.tracer.divisors_of(expected) if self.whole.tracer else []
                fitting = known or [leaf for leaf in fitting if whole.counts[leaf] in divisors]
            if same and (expected or name in formula.logged):
                terms[name] = formula.logged[name] if formula.logged.get(name) in same else same[0]
            elif fitting:
                means[name] = fitting[0]
        return replace(formula, logged=formula.logged | terms, logged_means=means)


def _candidates(nodes: Sequence[ScalarNode]) -> list[CombineRule]:
    """List a leaf's possible rules, with the likeliest first: equal values satisfy several."""
    real, whole, _, *parts = nodes
    adds = CombineRule.SUM if real.requires_grad else CombineRule.COUNT
    extreme = [_EXTREMES[real.op]] if real.op in _EXTREMES else []
    if real.count is None or real.children:  # It is no reduction, as far as is known.
        constant = not real.requires_grad or real.value.is_leaf
        inverse = [CombineRule.RECIPROCAL] * (real.op == NUMBER)
        return [*[CombineRule.SAME] * constant, *_MEANS[1:], adds, *inverse, CombineRule.SAME]
    # A reduction over equally many elements in each run is not over the samples.
    fixed = all(type(n.count) is int and n.count == whole.count != 0 for n in parts)
    rules = [adds, *_MEANS[1:]] if real.op.endswith("sum") else [*_MEANS, adds]
    return [*[CombineRule.SAME] * fixed, *extreme, *rules, CombineRule.SAME]


def guess_formula(traced: TracedLoss) -> LossFormula:
    """Return a formula by the operations' names, for a loss on which no experiment can be run.

    It takes nothing for a sum over the batch unless that is divided by another sum, or is the
    whole loss and has `reduction="sum"`.
    """

    def has_sum(node: ScalarNode, depth: int) -> bool:
        if not node.children or depth > _MAX_DEPTH:
            return node.op.endswith("sum")
        return any(has_sum(child, depth + 1) for child in node.children)

    def guess(node: ScalarNode, depth: int, in_ratio: bool) -> list[Term]:
        sums = [has_sum(child, depth) for child in node.children]
        in_ratio |= node.op == "div" and sums == [True, True]
        expands = in_ratio or node.op in ("add", "sub") or not any(sums)
        if node.children and expands and depth < _MAX_DEPTH:
            operands = (t for child in node.children for t in guess(child, depth + 1, in_ratio))
            return [Term(node.op, CombineRule.OPERATION, len(node.children)), *operands]
        if node.op.endswith("sum") and in_ratio:
            return [Term(node.op, CombineRule.SUM if node.requires_grad else CombineRule.COUNT)]
        if not depth and node.op.endswith(" sum"):
            return [Term(node.op, CombineRule.SUM)]
        if depth and (node.op == NUMBER or node.value.numel() > 1):
            return [Term(node.op, CombineRule.SAME)]
        is_mean = not node.children and node.op.endswith(("mean", "_loss", "entropy", "logits"))
        rules = _MEANS if is_mean else _MEANS[1:]
        return [Term(node.op, next(r for r in rules if traced.count(r, node) is not None))]

    return LossFormula(guess(traced.root, 0, False), verified=False)


def with_weighting(formula: LossFormula, traced: TracedLoss, may_skip_tracing: bool) -> LossFormula:
    """Note whether, and under which counts, a weighted mean of the microbatches' losses will do."""
    nodes = formula.match(traced)
    assert nodes is not None
    weight = float(traced.samples if traced.weight is None else traced.weight)
    counts = list(map(float, formula.counts(traced, nodes)))
    formula = replace(formula, per_weight=[count / weight if weight else 1.0 for count in counts])
    formula.linear, formula.has_floor = linearity(formula, nodes)
    if may_skip_tracing and formula.linear and len(formula.terms) == 1 and nodes[0].requires_grad:
        root = node_from_graph(traced.loss)
        own_count = formula.terms[0].rule == CombineRule.MEAN
        if not own_count or (root.count is not None and _near(float(root.count), counts[0])):
            formula.graph_op = root.op
    return formula


def _near(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-5)
