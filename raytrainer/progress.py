"""Counts a run's steps and epochs. Random seeds are derived from these counts and `seed`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from raytrainer.control.pending_actions import Intervals
from raytrainer.metrics.means import NO_MEAN, Mean, add_to_mean

_MAX_BUFFERED_LOSSES = 64
_STORED_KEYS = {
    "change_count": "progress",
    "is_data_exhausted": "trained",
    "has_lost_metric_state": "partial",
    "last_epoch_steps": "learnt_steps",
}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}


@dataclass
class Progress:
    """Holds a run's step and epoch counters and the epoch's mean loss, equal on all ranks.

    The field names are keys in checkpoints, except where `_STORED_KEYS` gives another key.
    """

    change_count: int = 0  # It rises with every change to the state, so shows which copy is newer.
    step: int = 0
    epoch: int = 0  # The number of finished epochs.
    batches: int = 0  # This field and the next four describe the epoch in progress.
    epoch_steps: int = 0
    is_data_exhausted: bool = False  # The epoch ends after its validation.
    loss: Mean = NO_MEAN
    has_lost_metric_state: bool = False  # That happens when a worker dies.
    last_epoch_steps: int | None = None  # The number of steps that the last epoch had.
    validated: int = 0  # The step of the last validation.
    updates: int = 0  # The number of steps that were not skipped.
    # The epoch of the last `on_epoch_start`, and the steps of `on_validation_start` and `on_end`.
    hook_positions: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Exact sums are slow, and several times less so when many are made in one go.
        self._buffered_losses: list[tuple[float, float]] = []

    def add_loss(self, total: float, weight: float) -> None:
        """Add an optimizer step's loss to the epoch's weighted mean loss.

        `total` is the weighted sum of the step's losses, and `weight` is the sum of their weights,
        by default the number of samples.
        """
        self._buffered_losses.append((total, weight))
        if len(self._buffered_losses) >= _MAX_BUFFERED_LOSSES:
            self._sum_losses()

    def mean_loss(self) -> float | None:
        """Return the epoch's mean loss so far, or None if its total loss weight is zero."""
        self._sum_losses()
        return float(self.loss[0] / self.loss[1]) if self.loss[1] else None

    @property
    def last_epoch(self) -> int:
        """Return the number, from 1, of the epoch that the last step belongs to."""
        return self.epoch + (self.epoch_steps > 0)

    def restart_epoch(self) -> None:
        """Reset the counters and the mean loss of the epoch in progress."""
        self.batches = self.epoch_steps = 0
        self.is_data_exhausted = self.has_lost_metric_state = False
        self.loss, self._buffered_losses = NO_MEAN, []

    def total_steps(self, intervals: Intervals, steps_per_epoch: int | None) -> int | None:
        """Return the number of steps that the run will have in all, or None if it is unknown."""
        totals = [intervals.max_steps]
        if intervals.epochs is not None and steps_per_epoch is not None:
            remaining = max(intervals.epochs - self.epoch, 0) * steps_per_epoch
            totals.append(self.step - self.epoch_steps + remaining)
        return min((total for total in totals if total is not None), default=None)

    def total_epochs(self, intervals: Intervals, steps_per_epoch: int | None) -> int | None:
        """Return the number of epochs that the run will have in all, or None if it is unknown."""
        steps = self.total_steps(intervals, steps_per_epoch)
        if steps is None or steps_per_epoch is None:
            return intervals.epochs
        return self.epoch + math.ceil((steps - self.step + self.epoch_steps) / steps_per_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields as a dict for a checkpoint, with the epoch's mean loss up to date."""
        self._sum_losses()
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the fields from a saved dict. Missing fields get their defaults."""
        vars(self).update(vars(Progress.from_state_dict(state)))
        self.hook_positions = dict(self.hook_positions)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Progress:
        """Build the counters from what `state_dict` returned. Missing fields get their defaults."""
        return cls(**{_FIELD_NAMES.get(key, key): value for key, value in state.items()})

    def _sum_losses(self) -> None:
        """Add the losses that `add_loss` has buffered to the epoch's mean, without rounding."""
        if self._buffered_losses:
            self.loss = add_to_mean(
                self.loss, *map(_exact_sum, zip(*self._buffered_losses, strict=True))
            )
        self._buffered_losses = []


def _exact_sum(values: Sequence[float]) -> Fraction | float:
    """Sum floats without rounding.

    A float's denominator is a power of two, so the largest one is a common denominator.
    """
    if not all(map(math.isfinite, values)):
        return sum(value for value in values if not math.isfinite(value))
    ratios = [value.as_integer_ratio() for value in values]
    common = max(denominator for _, denominator in ratios)
    return Fraction(
        sum(numerator * (common // denominator) for numerator, denominator in ratios), common
    )
