"""Finds how a number of a whole batch follows from the same number of each of its microbatches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

REDUCTIONS = ("mean", "sum", "max", "min")  # The most likely comes first.
# These give an RMSE, a norm and a perplexity. On similar values they cannot be told from a mean, so
# they are tried only once the others are ruled out.
_NONLINEAR_REDUCTIONS = ("root mean square", "norm", "geometric mean")
_FUNCTIONS_OF_A_LOSS = (math.exp, math.exp2, math.sqrt)  # These give a perplexity and an RMSE.


def reduce_parts(reduction: str, values: Sequence[float], samples: Sequence[float]) -> float:
    """Combine the microbatches' `values`. A mean weights them by their `samples`."""
    if reduction == "mean":
        return sum(v * n for v, n in zip(values, samples, strict=True)) / sum(samples)
    if reduction == "root mean square":
        return math.sqrt(reduce_parts("mean", [value * value for value in values], samples))
    if reduction == "geometric mean":
        logarithms = [math.log(value) if value else -math.inf for value in map(abs, values)]
        return math.exp(reduce_parts("mean", logarithms, samples))
    if reduction == "norm":
        return math.hypot(*values)
    if reduction == "sum":
        return sum(values)
    return max(values) if reduction == "max" else min(values)


def matching_reductions(
    candidates: Sequence[str], whole: float, values: Sequence[float], samples: Sequence[int]
) -> list[str]:
    """Return the `candidates` that combine the microbatches' `values` to the batch's, `whole`.

    If that rules out the last of `REDUCTIONS`, return the nonlinear reductions that do.
    """
    if not all(map(math.isfinite, (whole, *values))):
        return list(candidates)
    rounding = 2e-5 * max(map(abs, values))
    found = [c for c in candidates if abs(reduce_parts(c, values, samples) - whole) <= rounding]
    if not found and any(candidate in REDUCTIONS for candidate in candidates):
        return matching_reductions(_NONLINEAR_REDUCTIONS, whole, values, samples)
    return found


def apply_matching_function(
    whole_loss: float, losses: Sequence[float], values: Sequence[float]
) -> float | None:
    """Find the function, such as `exp`, that maps the microbatches' `losses` to their `values`.

    Return its result for the batch's loss, `whole_loss`, or None if there is no such function.
    """
    if all(loss.is_integer() for loss in losses):  # Counts may match by chance.
        return None
    for function in _FUNCTIONS_OF_A_LOSS:
        with contextlib.suppress(OverflowError, ValueError):
            pairs = zip(map(function, losses), values, strict=True)
            if all(math.isclose(expected, value, rel_tol=1e-6) for expected, value in pairs):
                return function(whole_loss)
    return None
