"""Finds out by experiment whether a metric function is a mean, and by which weights.

Each experiment compares the function's value on some samples with the means of its values on
parts of them. A mismatch refutes a kind of mean for good. A match confirms it only if the parts'
values differ enough: an F1 of 0 on a batch and on both its halves shows nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from raytrainer.metrics.concatenation import IGNORED_LABEL, rows_of
from raytrainer.metrics.functions import DATA_FIELDS, ConcatenatedResult, MetricFunction
from raytrainer.metrics.means import CandidateMeans

BY_LOSS_WEIGHT, BY_SAMPLES = KINDS = ("by_loss_weight", "by_samples")
REFUTED = -1
# For each of a function's numbers, and each kind that was tested: `REFUTED`, or its confirmations.
Evidence = dict[str, dict[str, int]]

_TOLERANCE = 1e-4
# Of the values' size. At this deviation a square root is off by ten times the tolerance.
_INFORMATIVE_DEVIATION = 0.05
_CONFIRMATIONS = 2
_ROWS = 64


def merge(evidence: Evidence, more: Evidence) -> None:
    for key, kinds in more.items():
        own = evidence.setdefault(key, {})
        for kind, count in kinds.items():
            before = own.get(kind, 0)
            own[kind] = REFUTED if REFUTED in (before, count) else before + count


def is_no_mean(kinds: Mapping[str, int]) -> bool:
    return all(kinds.get(kind) == REFUTED for kind in KINDS)


def is_confirmed(kinds: Mapping[str, int]) -> bool:
    return any(count >= _CONFIRMATIONS for count in kinds.values())


def kind_of_mean(kinds: Mapping[str, int], averages: CandidateMeans) -> str | None:
    """Return a kind that was tested and never refuted, if there is one.

    Where the values on the microbatches differ much, it must also have been confirmed.
    """
    least = int(_is_informative(averages))
    return next((kind for kind in KINDS if kinds.get(kind, REFUTED) >= least), None)


def compare(
    joined: ConcatenatedResult, averages: Mapping[str, CandidateMeans], kinds: Iterable[str] = KINDS
) -> Evidence:
    """Judge the values on some samples against the means over their parts."""
    found: Evidence = {}
    for key, value in joined.values.items():
        own = averages.get(key, CandidateMeans())
        if key in joined.unjoined:
            found[key] = {BY_LOSS_WEIGHT: _CONFIRMATIONS}
        else:
            found[key] = {kind: _judge(value, getattr(own, kind).value, own) for kind in kinds}
    return found


def averages_of(
    parts: Iterable[tuple[Mapping[str, float], int, float]],
) -> dict[str, CandidateMeans]:
    """Average the values of parts, each of which comes with its samples and its loss weight."""
    found: dict[str, CandidateMeans] = {}
    for values, samples, loss_weight in parts:
        for key, value in values.items():
            found[key] = found.get(key, CandidateMeans()).plus(value, samples, loss_weight)
    return found


def probe_rows(
    function: MetricFunction,
    fields: Mapping[str, Any],
    reads: set[str],
    samples: int,
    loss_weight: float,
) -> Evidence:
    """Test the function on slices of one microbatch, which copies nothing.

    There is no evidence if it reads the loss, which cannot be sliced, or raises on a slice.
    """
    if samples < 2 or not reads <= DATA_FIELDS:
        return {}
    count = min(samples, _ROWS)
    size = 2 if count >= 6 else 1  # Code that squeezes fails on a single row.
    starts = range(0, count - size + 1, size)
    slices = [slice(start, count if start == starts[-1] else start + size) for start in starts]

    def on(rows: slice) -> dict[str, float]:
        return function.values({name: rows_of(fields[name], samples, rows) for name in reads})

    try:
        known = _row_weights(fields.get("targets"), samples, loss_weight)
        weights = known or [1.0] * samples
        whole = ConcatenatedResult(on(slice(count)))
        parts = [(on(rows), rows.stop - rows.start, sum(weights[rows])) for rows in slices]
    except Exception:
        return {}
    return compare(whole, averages_of(parts), KINDS if known else [BY_SAMPLES])


def _row_weights(targets: Any, samples: int, loss_weight: float) -> list[float] | None:
    """Return each sample's share of the loss weight, if that counts samples or labels."""
    if loss_weight == samples:
        return [1.0] * samples
    if torch.is_tensor(targets) and targets.ndim > 1 and len(targets) == samples:
        for labels in (targets, targets[..., 1:]):  # A causal model never predicts the first.
            counts: list[float] = (labels != IGNORED_LABEL).flatten(1).sum(1).tolist()
            if sum(counts) == loss_weight:
                return counts
    return None


def _judge(value: float, mean: float | None, averages: CandidateMeans) -> int:
    if not math.isfinite(value):
        return 0 if mean is None or not math.isfinite(mean) else REFUTED
    if mean is None or not abs(value - mean) <= _TOLERANCE * max(averages.scale, abs(value)):
        return REFUTED
    return int(_is_informative(averages))


def _is_informative(averages: CandidateMeans) -> bool:
    return averages.deviation > _INFORMATIVE_DEVIATION * averages.scale
