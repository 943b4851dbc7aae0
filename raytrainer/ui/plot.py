"""Scales curves to the unit square and chooses round ticks, for a terminal or browser to draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer.ui.curves import Curve

Ticks = list[tuple[float, str]]  # Each is a position from 0 to 1 and its label.

_HUGE = 1e300  # Beyond this a range's width would overflow.


@dataclass(frozen=True)
class Scales:
    """Holds the settings that decide whether a plot's axes are logarithmic."""

    log_ratio: float = 100.0  # Values that span more than this get a logarithmic axis.
    log_x: bool = False


DEFAULT_SCALES, LINEAR_SCALES = Scales(), Scales(math.inf)


@dataclass(frozen=True)
class Plot:
    """Holds curves that are scaled to the unit square, and the ticks of both axes."""

    curves: list[Curve]
    x_ticks: Ticks
    y_ticks: Ticks
    log: bool  # Whether the y axis is logarithmic.


def fit_curves(
    curves: Sequence[Curve], points: int, x_ticks: int, y_ticks: int, scales: Scales
) -> Plot:
    """Scale curves to the unit square, with at most `points` points each, and choose axis ticks.

    `x_ticks` and `y_ticks` are the approximate numbers of ticks. `scales` decides which axes are
    logarithmic.
    """
    log_x = scales.log_x
    curves = [curve._replace(x=np.log10(curve.x)) for curve in curves] if log_x else curves
    left, right = min(c.x[0] for c in curves), max(c.x[-1] for c in curves)
    if left <= 0.02 * right and not log_x:
        left = 0.0
    elif left == right:
        left, right = left - 1, right + 1
    curves = [_downsample(c._replace(y=c.y.clip(-_HUGE, _HUGE)), points) for c in curves]
    low, high = min(c.y.min() for c in curves), max(c.y.max() for c in curves)
    if log := bool(low > 0 and high > scales.log_ratio * low):
        curves = [curve._replace(y=np.log10(curve.y)) for curve in curves]
        low, high = math.log10(low), math.log10(high)
        powers = _round_ticks(low, high, y_ticks, integers=True)
        y_labels = [(power, f"{10.0**power:g}") for power in powers]
    else:
        if high - low <= 1e-7 * abs(high) + 1 / _HUGE:
            margin = abs(high) / 10 if abs(high) > 1e-100 else 1.0
            low, high = low - margin, high + margin
        y_labels = _label_ticks(_round_ticks(low, high, y_ticks))
    x_values = _round_ticks(left, right, x_ticks, integers=not log_x or right - left >= 2)
    x_labels = (
        [(power, f"{10.0**power:.2g}") for power in x_values] if log_x else _label_ticks(x_values)
    )
    return Plot(
        [Curve(c.split, (c.x - left) / (right - left), (c.y - low) / (high - low)) for c in curves],
        [((value - left) / (right - left), label) for value, label in x_labels],
        [((value - low) / (high - low), label) for value, label in y_labels],
        log,
    )


def _downsample(curve: Curve, points: int) -> Curve:
    """Reduce a curve to at most `points` points by averaging neighbours."""
    if len(curve.x) <= points:
        return curve
    starts = np.arange(points) * len(curve.x) // points
    counts = np.diff(starts, append=len(curve.x))
    x, y = (np.add.reduceat(values, starts) / counts for values in (curve.x, curve.y))
    return Curve(curve.split, x, y)


def _round_ticks(low: float, high: float, max_count: int, integers: bool = False) -> list[float]:
    """Return axis ticks between `low` and `high`, spaced by 1, 2 or 5 times a power of ten.

    There are at most `max_count`, unless that would leave only one. With `integers`, all ticks are
    whole numbers.
    """
    min_gap = (high - low) / (max_count + 1)
    power = 10.0 ** math.floor(math.log10(min_gap))
    ticks: list[float] = []
    for factor in (1, 2, 5, 10, 20):
        gap = max(factor * power, 1) if integers else factor * power
        first, last = math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9)
        if ticks and last <= first:
            break
        ticks = [n * gap for n in range(first, last + 1)]
        if len(ticks) <= max_count:
            break
    return ticks


def _label_ticks(values: Sequence[float]) -> Ticks:
    """Pair tick values with labels that have the fewest digits that tell them apart."""
    size = max(map(abs, values), default=0.0)
    gap = values[1] - values[0] if len(values) > 1 else size or 1.0
    exponent = math.floor(math.log10(gap) + 1e-6)
    if size >= 1e9 or 0 < size < 1e-3:
        digits = math.floor(math.log10(size) + 1e-6) - exponent
        return [(value, f"{value:.{digits}e}" if value else "0") for value in values]
    for suffix, power in (("M", 6), ("k", 3)):
        if size >= 10 ** (power + 1) and exponent >= power:
            return [(v, f"{v / 10**power:.0f}{suffix}" if v else "0") for v in values]
    return [(value, f"{value:,.{max(-exponent, 0)}f}") for value in values]
