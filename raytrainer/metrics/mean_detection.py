"""Tests whether a metric's value on a batch equals the mean of its values on parts of that batch.

If so, the metric function can be averaged over microbatches, and the model's outputs need not be
stored for it. There are two kinds of mean: weighted by sample count, and by loss weight. One
mismatch rules a kind out for good. A match confirms a kind only if the parts' values differ enough:
an F1 of 0 on a batch and on both its halves shows nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrainer.metrics import mean_detection
from raytrainer.metrics.concatenation import IGNORED_LABEL, slice_rows
from raytrainer.metrics.functions import DATA_FIELDS, ConcatenatedResult, MetricFunction
from raytrainer.metrics.means import CandidateMeans, ExactMean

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
_ROUNDING = 1e-6  # A relative difference up to this counts as rounding error.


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
    """Return whether tests show that averaging a metric over microbatches gives a wrong value.

    `kinds` has the test result for each way of weighting the average: by sample count, and by loss
    weight. Both results must be `REFUTED`.
    """
    return all(kinds.get(kind) == REFUTED for kind in KINDS)


def is_confirmed(kinds: Mapping[str, int]) -> bool:
    """Return whether enough tests confirm that a metric can be averaged over microbatches.

    `kinds` has the number of confirmations for each weighting: by sample count, and by loss weight.
    """
    return any(count >= _MIN_CONFIRMATIONS for count in kinds.values())


def kind_of_mean(kinds: Mapping[str, int], averages: CandidateMeans) -> str | None:
    """Return the weighting with which a metric can be averaged over microbatches, if there is one.

    The result is `BY_LOSS_WEIGHT`, `BY_SAMPLES`, or None if neither qualifies. `kinds` has each
    weighting's test result. To qualify, a weighting must have been tested and never refuted. If
    `averages` shows that the per-microbatch values differ much, it must also have been confirmed.
    """
    min_confirmations = int(_is_informative(averages))
    return next((kind for kind in KINDS if kinds.get(kind, REFUTED) >= min_confirmations), None)


def compare(
    result: ConcatenatedResult, averages: Mapping[str, CandidateMeans], kinds: Iterable[str] = KINDS
) -> Evidence:
    """Test whether a metric's values on a whole batch equal the averages over the batch's parts.

    `result` has the values on the whole batch, and `averages` the averages. `kinds` names the
    weightings to test: by sample count, by loss weight, or both. For each value and weighting, the
    returned dict has `REFUTED` for a mismatch, and otherwise the number of confirmations that the
    test counts as.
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
    """Average a metric's values over parts of a batch, weighted by sample count and by loss weight.

    Each part is given as its metric values by name, its number of samples and its loss weight.
    Returns the two averages for each name.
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


@dataclass
class FunctionState:
    """Tracks one metric function's running means over a split, and whether averaging is valid.

    Averaging per-microbatch values is right for accuracy, but not for F1. `evidence` holds the
    results of the tests that tell the two cases apart. The field names are keys in checkpoints.
    """

    reads: set[str] = field(default_factory=set)  # The output fields that the function has read.
    averages: dict[str, CandidateMeans] = field(default_factory=dict)
    evidence: mean_detection.Evidence = field(default_factory=dict)
    error: str = ""  # The first error that the function raised on a microbatch.
    # The function has no value for this split: its outputs grew too large to store before a resume,
    # or it was first added at a resume in the middle of the split.
    refused: bool = False

    @property
    def needs_outputs(self) -> bool:
        """Whether the metric function must run on the whole split's concatenated outputs.

        It must if it raised on a microbatch, or if tests show that averaging its per-microbatch
        values is wrong.
        """
        return bool(self.error) or any(map(mean_detection.is_refuted, self.evidence.values()))

    @property
    def needs_calls(self) -> bool:
        """Whether the metric function should still be called on each microbatch.

        The calls stop once tests show that none of the function's values can be averaged over
        microbatches. They also stop once the function has been given up for this split, because it
        needs outputs that are too large to store.
        """
        all_refuted = self.evidence and all(map(mean_detection.is_refuted, self.evidence.values()))
        return not (all_refuted or self.refused)

    @property
    def is_mean(self) -> bool:
        """Whether tests confirm that all the metric function's values are means over samples."""
        confirmed = (
            mean_detection.is_confirmed(self.evidence.get(key, {})) for key in self.averages
        )
        return bool(self.averages) and all(confirmed) and not self.needs_outputs

    @property
    def is_constant(self) -> bool:
        """Whether the metric function has returned the same values on every microbatch.

        Such a function may have returned early each time, so on the whole split it may read more
        `Output` fields than it has so far.
        """
        return all(means.deviation <= _ROUNDING * means.scale for means in self.averages.values())

    @property
    def has_two_candidates(self) -> bool:
        """Whether a metric may still be a mean weighted either by sample count or by loss weight.

        This is true if, for some value that the metric function returns, tests have ruled out
        neither way of averaging over microbatches.
        """
        return any(
            mean_detection.REFUTED not in self.evidence.get(key, {}).values()
            for key in self.averages
        )

    @property
    def is_in_doubt(self) -> bool:
        """Whether tests have not settled how to average one of the metric function's values.

        Either the value is not yet shown to be a mean over microbatches, or weighting by sample
        count and by loss weight give different results and neither is ruled out.
        """
        for key, means in self.averages.items():
            kinds = self.evidence.get(key, {})
            differ = not is_close(means.by_samples.value, means.by_loss_weight.value)
            if not mean_detection.kind_of_mean(kinds, means) or (
                differ and mean_detection.REFUTED not in kinds.values()
            ):
                return True
        return False

    def merge(self, other: FunctionState) -> None:
        """Add another rank's running means for the same metric function, in place.

        Its evidence on whether the function is a mean over samples is added too.
        """
        self.reads |= other.reads
        self.error, self.refused = self.error or other.error, self.refused or other.refused
        mean_detection.merge(self.evidence, other.evidence)
        for key, means in other.averages.items():
            self.averages[key] = self.averages.get(key, CandidateMeans()).merged(means)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this object's attributes, for a checkpoint or for another rank."""
        evidence = {key: dict(kinds) for key, kinds in self.evidence.items()}
        copies = {"reads": sorted(self.reads), "averages": dict(self.averages)}
        return vars(self) | copies | {"evidence": evidence}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> FunctionState:
        """Rebuild a metric function's running means from a `state_dict`.

        The evidence on whether the function is a mean over samples is restored too.
        """
        averages = {
            key: CandidateMeans(ExactMean(*by_samples), ExactMean(*by_loss_weight), *rest)
            for key, (by_samples, by_loss_weight, *rest) in state["averages"].items()
        }
        evidence = {key: dict(kinds) for key, kinds in state["evidence"].items()}
        return cls(set(state["reads"]), averages, evidence, state["error"], state["refused"])


def proven_means(
    state: FunctionState, evidence: mean_detection.Evidence
) -> dict[str, float | None] | None:
    """Return a metric function's values, each averaged over the split's microbatches.

    Each average is weighted by sample count or by loss weight, whichever the test results in
    `evidence` support. Returns None if any value is not shown to be such a mean.
    """
    kinds = {
        key: mean_detection.kind_of_mean(evidence.get(key, {}), means)
        for key, means in state.averages.items()
    }
    if state.needs_outputs or None in kinds.values():
        return None
    return {key: getattr(state.averages[key], str(kind)).value for key, kind in kinds.items()}


def is_close(one: float | None, other: float | None) -> bool:
    """Return whether both numbers exist and differ by no more than rounding error."""
    return one is not None and other is not None and math.isclose(one, other, rel_tol=_ROUNDING)
