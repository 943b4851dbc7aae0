"""Weighted means whose sums are exact, so that they do not depend on the order of their terms."""

from __future__ import annotations

import math
from typing import NamedTuple

_UNIT_BITS = 1075  # Every finite float is a whole multiple of 2 ** -1074.


def _units(number: float) -> int:
    numerator, denominator = float(number).as_integer_ratio()
    return numerator << (_UNIT_BITS - denominator.bit_length())


class ExactMean(NamedTuple):
    """The sums are integers, which add ten times as fast as fractions do."""

    total: int = 0
    weight: int = 0
    nonfinite: float = 0.0  # The sum of the terms that are infinite or NaN.

    @classmethod
    def of_sums(cls, total: float, weight: float) -> ExactMean:
        if math.isfinite(total):
            return cls(_units(total), _units(weight))
        return cls(0, _units(weight), total)

    def plus(self, value: float, weight: float) -> ExactMean:
        """Return the mean with one more value. A value of weight 0 is ignored, even if NaN."""
        return self.merged(self.of_sums(value * weight, weight)) if weight else self

    def merged(self, other: ExactMean) -> ExactMean:
        return ExactMean(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    @property
    def value(self) -> float | None:
        return (self.nonfinite or self.total / self.weight) if self.weight else None

    @property
    def total_weight(self) -> float:
        return self.weight / _units(1)


class CandidateMeans(NamedTuple):
    """The two means that one number of a metric function might be, over some microbatches."""

    by_samples: ExactMean = ExactMean()
    by_loss_weight: ExactMean = ExactMean()
    samples: int = 0  # These three cover the finite values, and tell how much they vary.
    total: float = 0.0
    squares: float = 0.0

    def plus(self, value: float, samples: int, loss_weight: float) -> CandidateMeans:
        means = self.by_samples.plus(value, samples), self.by_loss_weight.plus(value, loss_weight)
        if not math.isfinite(value):
            return CandidateMeans(*means, self.samples, self.total, self.squares)
        term = value * samples
        return CandidateMeans(
            *means, self.samples + samples, self.total + term, self.squares + term * value
        )

    def merged(self, other: CandidateMeans) -> CandidateMeans:
        return CandidateMeans(
            self.by_samples.merged(other.by_samples),
            self.by_loss_weight.merged(other.by_loss_weight),
            self.samples + other.samples,
            self.total + other.total,
            self.squares + other.squares,
        )

    @property
    def scale(self) -> float:
        """The root mean square of the values."""
        return math.sqrt(self.squares / max(self.samples, 1))

    @property
    def deviation(self) -> float:
        """The standard deviation of the values."""
        mean = self.total / max(self.samples, 1)
        return math.sqrt(max(self.scale * self.scale - mean * mean, 0.0))
