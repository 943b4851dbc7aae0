"""Tests whether a metric function's value on a batch is the mean of its values on the parts.

If so, the metric can be averaged over microbatches and needs no stored outputs. There are two kinds
of mean: weighted by sample count, and by loss weight. One mismatch rules a kind out for good. A
match confirms a kind only if the parts' values differ enough: an F1 of 0 on a batch and on both its
halves shows nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from raytrainer.metrics.concatenation import IGNORED_LABEL, slice_rows
from raytrainer.metrics.functions import DATA_FIELDS, ConcatenatedResult, MetricFunction
from raytrainer.metrics.means import CandidateMeans

# These are field names of `CandidateMeans`, and keys in checkpoints.
BY_LOSS_WEIGHT, BY_SAMPLES = KINDS = ("by_loss_weight", "by_samples")
REFUTED = -1
# This maps the name of a metric value, then a weighting in `KINDS`, to `REFUTED` or to the number
# of tests that confirmed that the value is such a mean.
Evidence = dict[str, dict[str, int]]

_TOLERANCE = 1e-4
# This is relative to the values' size. At this deviation, the square root of a mean differs from
# the mean of the square roots by ten times the tolerance.
_INFORMATIVE_DEVIATION = 0.05
_MIN_CONFIRMATIONS = 2
_MAX_ROWS = 64


def merge(evidence: Evidence, more: Evidence) -> None:
    """Add the test results in `more` to those in `evidence`, in place.

    The tests check whether a metric is a mean over samples. Counts of confirmations add up, and one
    `REFUTED` is final.
    """
    for key, kinds in more.items():
        counts = evidence.setdefault(key, {})
        for kind, count in kinds.items():
            before = counts.get(kind, 0)
            counts[kind] = REFUTED if REFUTED in (before, count) else before + count


def is_refuted(kinds: Mapping[str, int]) -> bool:
    """Return whether tests rule out averaging a metric, by sample count and by loss weight."""
    return all(kinds.get(kind) == REFUTED for kind in KINDS)


def is_confirmed(kinds: Mapping[str, int]) -> bool:
    """Return whether enough tests confirm that a metric can be averaged over microbatches.

    `kinds` has the number of confirmations for each weighting: by sample count, and by loss weight.
    """
    return any(count >= _MIN_CONFIRMATIONS for count in kinds.values())


def kind_of_mean(kinds: Mapping[str, int], averages: CandidateMeans) -> str | None:
    """Return how to weight a metric's per-microbatch values when averaging them, or None.

    The result is `BY_LOSS_WEIGHT` or `BY_SAMPLES`. According to the test results in `kinds`, that
    weighting must have been tested and never refuted. If the per-microbatch values differ much, it
    must also have been confirmed.
    """
    min_confirmations = int(_is_informative(averages))
    return next((kind for kind in KINDS if kinds.get(kind, REFUTED) >= min_confirmations), None)


def compare(
    result: ConcatenatedResult, averages: Mapping[str, CandidateMeans], kinds: Iterable[str] = KINDS
) -> Evidence:
    """Test whether a metric's values on a whole batch equal the averages over the batch's parts.

    `result` has the values on the whole batch, and `averages` the averages. Returns a number of
    confirmations, or `REFUTED`, for each value and each weighting in `kinds` (by sample count or by
    loss weight).
    """
    evidence: Evidence = {}
    for key, value in result.values.items():
        means = averages.get(key, CandidateMeans())
        if key in result.scalar_dependent:
            evidence[key] = {BY_LOSS_WEIGHT: _MIN_CONFIRMATIONS}
        else:
            evidence[key] = {
                kind: _score_match(value, getattr(means, kind).value, means) for kind in kinds
            }
    return evidence


def candidate_means(
    parts: Iterable[tuple[Mapping[str, float], int, float]],
) -> dict[str, CandidateMeans]:
    """Average metric values over parts of a batch, both by samples and by loss weight.

    Each part is given as its values, its number of samples and its loss weight.
    """
    averages: dict[str, CandidateMeans] = {}
    for values, samples, loss_weight in parts:
        for key, value in values.items():
            averages[key] = averages.get(key, CandidateMeans()).plus(value, samples, loss_weight)
    return averages


def probe_rows(
    function: MetricFunction,
    fields: Mapping[str, Any],
    reads: set[str],
    samples: int,
    loss_weight: float,
) -> Evidence:
    """Test whether a metric's value on a microbatch is the mean of its values on slices.

    The slices are views, so nothing is copied. Returns the verdict for each value and weighting, or
    an empty dict if the metric function raises on a slice, or reads the loss, which cannot be
    sliced.
    """
    if samples < 2 or not reads <= DATA_FIELDS:
        return {}
    count = min(samples, _MAX_ROWS)
    size = 2 if count >= 6 else 1  # Code that squeezes fails on a single row.
    starts = range(0, count - size + 1, size)
    slices = [slice(start, count if start == starts[-1] else start + size) for start in starts]

    def values_on(rows: slice) -> dict[str, float]:
        return function.values({name: slice_rows(fields[name], samples, rows) for name in reads})

    try:
        row_weights = _row_weights(fields.get("targets"), samples, loss_weight)
        weights = row_weights or [1.0] * samples
        unsplit = ConcatenatedResult(values_on(slice(count)))
        parts = [(values_on(rows), rows.stop - rows.start, sum(weights[rows])) for rows in slices]
    except Exception:
        return {}
    return compare(unsplit, candidate_means(parts), KINDS if row_weights else [BY_SAMPLES])


def _row_weights(targets: Any, samples: int, loss_weight: float) -> list[float] | None:
    """Return how much each sample contributes to a microbatch's loss weight, or None if unknown.

    This is known if `loss_weight` equals the number of samples, or the number of labels in
    `targets` that are not ignored.
    """
    if loss_weight == samples:
        return [1.0] * samples
    if torch.is_tensor(targets) and targets.ndim > 1 and len(targets) == samples:
        for labels in (targets, targets[..., 1:]):  # A causal model never predicts the first label.
            counts: list[float] = (labels != IGNORED_LABEL).flatten(1).sum(1).tolist()
            if sum(counts) == loss_weight:
                return counts
    return None


def _score_match(value: float, mean: float | None, averages: CandidateMeans) -> int:
    """Score whether a metric's `value` on a batch equals `mean`, its mean over that batch's parts.

    A mismatch gives `REFUTED`. A match gives 1, or 0 if the parts' values are too alike for a match
    to prove anything.
    """
    if not math.isfinite(value):
        return 0 if mean is None or not math.isfinite(mean) else REFUTED
    if mean is None or not abs(value - mean) <= _TOLERANCE * max(averages.scale, abs(value)):
        return REFUTED
    return int(_is_informative(averages))


def _is_informative(averages: CandidateMeans) -> bool:
    """Return whether a metric's values on the parts of a batch differ enough to test averaging.

    If the values are all alike, even a metric that is not a mean equals their average.
    """
    return averages.deviation > _INFORMATIVE_DEVIATION * averages.scale
