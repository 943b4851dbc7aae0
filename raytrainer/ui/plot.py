"""Fits curves into the unit square, with round ticks. A terminal or a browser draws the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer.ui.curves import Curve

Ticks = list[tuple[float, str]]  # (place from 0 to 1, label)

_HUGE = 1e300  # Beyond this a range's width would overflow.


@dataclass(frozen=True)
class Scales:
    log_ratio: float = 100.0  # Values that span more than this get a logarithmic axis.
    log_x: bool = False


USUAL, LINEAR = Scales(), Scales(math.inf)


@dataclass(frozen=True)
class Plot:
    curves: list[Curve]
    x_ticks: Ticks
    y_ticks: Ticks
    log: bool


def fit(curves: Sequence[Curve], points: int, x_ticks: int, y_ticks: int, scales: Scales) -> Plot:
    """Each curve gets at most `points` points, and each axis about so many ticks."""
    log_x = scales.log_x
    curves = [curve._replace(x=np.log10(curve.x)) for curve in curves] if log_x else curves
    left, right = min(c.x[0] for c in curves), max(c.x[-1] for c in curves)
    if left <= 0.02 * right and not log_x:
        left = 0.0
    elif left == right:
        left, right = left - 1, right + 1
    curves = [_thinned(c._replace(y=c.y.clip(-_HUGE, _HUGE)), points) for c in curves]
    low, high = min(c.y.min() for c in curves), max(c.y.max() for c in curves)
    if log := bool(low > 0 and high > scales.log_ratio * low):
        curves = [curve._replace(y=np.log10(curve.y)) for curve in curves]
        low, high = math.log10(low), math.log10(high)
        powers = _round_values(low, high, y_ticks, whole=True)
        marks = [(power, f"{10.0**power:g}") for power in powers]
    else:
        if high - low <= 1e-7 * abs(high) + 1 / _HUGE:
            margin = abs(high) / 10 if abs(high) > 1e-100 else 1.0
            low, high = low - margin, high + margin
        marks = _labelled(_round_values(low, high, y_ticks))
    along = _round_values(left, right, x_ticks, whole=not log_x or right - left >= 2)
    steps = [(power, f"{10.0**power:.2g}") for power in along] if log_x else _labelled(along)
    return Plot(
        [Curve(c.split, (c.x - left) / (right - left), (c.y - low) / (high - low)) for c in curves],
        [((value - left) / (right - left), label) for value, label in steps],
        [((value - low) / (high - low), label) for value, label in marks],
        log,
    )


def _thinned(curve: Curve, points: int) -> Curve:
    if len(curve.x) <= points:
        return curve
    starts = np.arange(points) * len(curve.x) // points
    counts = np.diff(starts, append=len(curve.x))
    x, y = (np.add.reduceat(values, starts) / counts for values in (curve.x, curve.y))
    return Curve(curve.split, x, y)


def _round_values(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten: `most` at most, unless that leaves just one."""
    least = (high - low) / (most + 1)
    power = 10.0 ** math.floor(math.log10(least))
    found: list[float] = []
    for factor in (1, 2, 5, 10, 20):
        gap = max(factor * power, 1) if whole else factor * power
        first, last = math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9)
        if found and last <= first:
            break
        found = [n * gap for n in range(first, last + 1)]
        if len(found) <= most:
            break
    return found


def _labelled(values: Sequence[float]) -> Ticks:
    """Labels with the fewest digits that tell the values apart."""
    size = max(map(abs, values), default=0.0)
    gap = values[1] - values[0] if len(values) > 1 else size or 1.0
    place = math.floor(math.log10(gap) + 1e-6)
    if size >= 1e9 or 0 < size < 1e-3:
        digits = math.floor(math.log10(size) + 1e-6) - place
        return [(value, f"{value:.{digits}e}" if value else "0") for value in values]
    for suffix, power in (("M", 6), ("k", 3)):
        if size >= 10 ** (power + 1) and place >= power:
            return [(v, f"{v / 10**power:.0f}{suffix}" if v else "0") for v in values]
    return [(value, f"{value:,.{max(-place, 0)}f}") for value in values]
