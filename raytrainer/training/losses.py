"""Reads from a loss's graph what it is a mean over. Pieces that differ in that need a weight."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_MEAN, _SUM = 1, 2  # torch's codes for a `reduction`.
_ADDING = ("AddBackward", "ToCopyBackward")
_SCALING = ("MulBackward", "DivBackward")


class Reduction(NamedTuple):
    samples: int
    summed: bool
    divisors: tuple[float, ...]  # One for each term.


def reduction_of(loss: torch.Tensor, samples: int) -> Reduction:
    """Before the backward pass, which frees what this reads."""
    root: Any = loss.grad_fn
    summed, divisors = type(root).__name__ == "SumBackward0", []
    if type(root).__name__ == "MeanBackward0":
        divisors.append(float(root._saved_self_sym_numel))
    nodes = [(root, False)]
    for node, scaled in nodes:
        name = type(node).__name__
        if name.startswith(_ADDING + _SCALING) and len(nodes) < 32:
            nodes += [
                (each, scaled or name.startswith(_SCALING)) for each, _ in node.next_functions
            ]
            continue
        with contextlib.suppress(AttributeError, RuntimeError):  # It is none of torch's losses.
            summed |= node._saved_reduction == _SUM and not scaled
            if node._saved_reduction == _MEAN:
                weighs = name.startswith("NllLoss")
                divisors.append(
                    float(node._saved_total_weight if weighs else node._saved_self.numel())
                )
    return Reduction(samples, summed, tuple(divisors))


def misweighing(pieces: Sequence[Reduction]) -> str | None:
    """What is wrong with weighing these pieces of one step by their samples, if anything."""
    if len(pieces) < 2:
        return None
    if all(piece.summed for piece in pieces):
        return (
            "The step's loss is a sum, but the pieces of a batch are averaged, so its gradient "
            "depends on how many there are. Return the mean, or "
            "rt.Output(loss / count, weight=count), and scale the learning rate."
        )
    for term in zip(*(piece.divisors for piece in pieces), strict=False):
        shares = [divisor / piece.samples for divisor, piece in zip(term, pieces, strict=True)]
        if max(term) > min(term) and max(shares) > min(shares) * (1 + 1e-4):
            return (
                "The step's loss is a mean over something other than samples, such as class "
                "weights or the tokens that count, so a batch in pieces gives another gradient "
                "than the whole. Return rt.Output(loss, weight=what the mean divides by)."
            )
    return None
