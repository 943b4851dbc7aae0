"""Computes weighted means with exact sums, which do not depend on the order of their terms."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

_UNIT_BITS = 1075  # Every finite float is a whole multiple of 2 ** -1074.
Mean = tuple[Fraction | float, Fraction]  # A weighted sum and its weight.
NO_MEAN: Mean = (Fraction(0), Fraction(0))


def _to_fixed_point(number: float) -> int:
    """Return a finite float exactly, as an integer multiple of 2 ** -1074."""
    numerator, denominator = float(number).as_integer_ratio()
    return numerator << (_UNIT_BITS - denominator.bit_length())


class ExactMean(NamedTuple):
    """Holds a weighted mean as two exact sums.

    The sums are fixed-point integers, which add ten times as fast as fractions do. Checkpoints
    store the fields in this order.
    """

    total: int = 0
    weight: int = 0
    nonfinite: float = 0.0  # The sum of the terms that are infinite or NaN.

    @classmethod
    def of_sums(cls, total: float, weight: float) -> ExactMean:
        """Build a mean from a weighted sum and its total weight."""
        if math.isfinite(total):
            return cls(_to_fixed_point(total), _to_fixed_point(weight))
        return cls(0, _to_fixed_point(weight), total)

    def plus(self, value: float, weight: float) -> ExactMean:
        """Return a new weighted mean that also includes `value`, with the given `weight`.

        A value of weight 0 is ignored, even if it is NaN.
        """
        return self.merged(self.of_sums(value * weight, weight)) if weight else self

    def merged(self, other: ExactMean) -> ExactMean:
        """Return the mean over the values of both this mean and `other`."""
        return ExactMean(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def scaled(self, factor: float) -> ExactMean:
        """Return the same mean with every weight multiplied by the positive `factor`."""
        numerator, denominator = factor.as_integer_ratio()
        total, weight = (part * numerator // denominator for part in self[:2])
        return ExactMean(total, weight, self.nonfinite)

    @property
    def weighted_sum(self) -> float:
        """The sum of the values times their weights, as a float."""
        try:
            return self.nonfinite or self.total / _to_fixed_point(1)
        except OverflowError:
            return math.inf if self.total > 0 else -math.inf

    @property
    def value(self) -> float | None:
        """The mean as a float, or None if the total weight is 0."""
        return (self.nonfinite or self.total / self.weight) if self.weight else None

    @property
    def total_weight(self) -> float:
        """The sum of the weights, as a float."""
        return self.weight / _to_fixed_point(1)


def merge_means(
    first: Mapping[str, ExactMean], second: Mapping[str, ExactMean]
) -> dict[str, ExactMean]:
    """Return each name's mean over its values in both `first` and `second`."""
    merged = dict(first)
    for name, mean in second.items():
        merged[name] = merged[name].merged(mean) if name in merged else mean
    return merged


class CandidateMeans(NamedTuple):
    """Holds two running means of a metric over microbatches: by sample count and by loss weight.

    Either weighting may turn out to give the metric's value on the whole split. Checkpoints store
    the fields in this order.
    """

    by_samples: ExactMean = ExactMean()
    by_loss_weight: ExactMean = ExactMean()
    # The last three fields cover only the finite values, and measure how much those vary.
    samples: int = 0
    total: float = 0.0
    squares: float = 0.0

    def plus(self, value: float, samples: int, loss_weight: float) -> CandidateMeans:
        """Return a copy of these running means that includes one more microbatch's metric value."""
        means = self.by_samples.plus(value, samples), self.by_loss_weight.plus(value, loss_weight)
        if not math.isfinite(value):
            return CandidateMeans(*means, self.samples, self.total, self.squares)
        term = value * samples
        return CandidateMeans(
            *means, self.samples + samples, self.total + term, self.squares + term * value
        )

    def merged(self, other: CandidateMeans) -> CandidateMeans:
        """Return a metric's running means over the microbatches of `self` and `other` combined."""
        return CandidateMeans(
            self.by_samples.merged(other.by_samples),
            self.by_loss_weight.merged(other.by_loss_weight),
            self.samples + other.samples,
            self.total + other.total,
            self.squares + other.squares,
        )

    @property
    def scale(self) -> float:
        """The root mean square of the metric's per-microbatch values."""
        return math.sqrt(self.squares / max(self.samples, 1))

    @property
    def deviation(self) -> float:
        """The standard deviation of the metric's per-microbatch values."""
        mean = self.total / max(self.samples, 1)
        return math.sqrt(max(self.scale * self.scale - mean * mean, 0.0))


def add_to_mean(mean: Mean, total: float | Fraction, weight: float | Fraction) -> Mean:
    """Add `total` and `weight` to a running mean, held as a (weighted sum, weight) pair.

    Returns a new pair. The sums are exact, so they do not depend on how the samples were split
    among ranks.
    """
    exact_total = Fraction(total) if isinstance(total, Fraction) or math.isfinite(total) else total
    return mean[0] + exact_total, mean[1] + Fraction(weight)
