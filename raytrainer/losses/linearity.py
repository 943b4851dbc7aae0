"""Decides from its structure whether a loss is a weighted mean of its microbatches' losses.

That holds, while all counts are proportional to the loss weights, if the loss is affine in the
reductions that depend on the samples, and does not grow with the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from raytrainer.losses.formula import CombineRule, LossFormula
from raytrainer.losses.trace import ScalarNode

_ADDING = frozenset({"add", "sub", "rsub", "stack", "cat", "lerp"})
_KEEPING = frozenset(
    {
        *("neg", "sum", "mean", "getitem", "clone", "detach", "contiguous", "to", "type_as"),
        *("float", "double", "half", "bfloat16", "view", "reshape", "squeeze", "unsqueeze"),
    }
)
_FLOORS = frozenset({"clamp", "clamp_min", "clip", "max", "maximum"})
_EPSILON = 1e-5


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
