"""Finds how a number of a whole batch follows from the same number of each of its microbatches."""

from __future__ import annotations

import math
from collections.abc import Sequence

REDUCTIONS = ("mean", "sum", "max", "min")  # The most likely comes first.


def reduce_parts(reduction: str, values: Sequence[float], samples: Sequence[float]) -> float:
    """Combine the microbatches' `values`. A mean weights them by their `samples`."""
    if reduction == "mean":
        return sum(v * n for v, n in zip(values, samples, strict=True)) / sum(samples)
    if reduction == "sum":
        return sum(values)
    return max(values) if reduction == "max" else min(values)


def matching_reductions(
    candidates: Sequence[str], whole: float, values: Sequence[float], samples: Sequence[int]
) -> list[str]:
    """Return the `candidates` that combine the microbatches' `values` to the batch's, `whole`."""
    if not all(map(math.isfinite, (whole, *values))):
        return list(candidates)
    rounding = 2e-5 * max(map(abs, values))
    return [c for c in candidates if abs(reduce_parts(c, values, samples) - whole) <= rounding]
