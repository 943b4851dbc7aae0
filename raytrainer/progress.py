"""Where a run stands. With the seed, this stands in for every generator's state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from raytrainer.control.pending_actions import Intervals
from raytrainer.metrics.accumulator import NO_MEAN, Mean, add_to_mean

_UNSUMMED = 64


@dataclass
class Progress:
    """The same on every worker."""

    progress: int = 0  # Goes up with every change to the run's state.
    step: int = 0
    epoch: int = 0  # Finished ones.
    batches: int = 0  # Of the epoch in progress, like the next four.
    epoch_steps: int = 0
    trained: bool = False  # Its data has run out; it ends once it has been validated.
    loss: Mean = NO_MEAN
    partial: bool = False  # A share of the metric objects is lost, as with its worker.
    learnt_steps: int | None = None  # In the last epoch.
    validated: int = 0  # The step of the last validation.
    updates: int = 0  # Steps that were not skipped.

    def __post_init__(self) -> None:
        # Exact sums are slow, and several times less so when many are made in one go.
        self._unsummed: list[tuple[float, float]] = []

    def add_loss(self, total: float, weight: float) -> None:
        self._unsummed.append((total, weight))
        if len(self._unsummed) >= _UNSUMMED:
            self._sum_losses()

    def mean_loss(self) -> float | None:
        """Of the epoch so far."""
        self._sum_losses()
        return float(self.loss[0] / self.loss[1]) if self.loss[1] else None

    @property
    def last_epoch(self) -> int:
        """The epoch, from 1, that the last step belongs to."""
        return self.epoch + (self.epoch_steps > 0)

    def restart_epoch(self) -> None:
        self.batches = self.epoch_steps = 0
        self.trained = self.partial = False
        self.loss, self._unsummed = NO_MEAN, []

    def total_steps(self, calendar: Intervals, per_epoch: int | None) -> int | None:
        totals = [calendar.max_steps]
        if calendar.epochs is not None and per_epoch is not None:
            left = max(calendar.epochs - self.epoch, 0) * per_epoch
            totals.append(self.step - self.epoch_steps + left)
        return min((total for total in totals if total is not None), default=None)

    def total_epochs(self, calendar: Intervals, per_epoch: int | None) -> int | None:
        steps = self.total_steps(calendar, per_epoch)
        if steps is None or per_epoch is None:
            return calendar.epochs
        return self.epoch + math.ceil((steps - self.step + self.epoch_steps) / per_epoch)

    def state_dict(self) -> dict[str, Any]:
        self._sum_losses()
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Progress(**state)))

    def _sum_losses(self) -> None:
        if self._unsummed:
            self.loss = add_to_mean(self.loss, *map(_exact_sum, zip(*self._unsummed, strict=True)))
        self._unsummed = []


def _exact_sum(values: Sequence[float]) -> Fraction | float:
    """A float's denominator is a power of two, so the largest serves them all."""
    if not all(map(math.isfinite, values)):
        return sum(value for value in values if not math.isfinite(value))
    ratios = [value.as_integer_ratio() for value in values]
    common = max(below for _, below in ratios)
    return Fraction(sum(above * (common // below) for above, below in ratios), common)
