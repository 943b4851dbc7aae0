"""Where a run stands. With the seed, this stands in for every generator's state."""

from __future__ import annotations

import math
from dataclasses import dataclass

from raytrainer.metrics.tally import NO_MEAN, Mean

_GROWTH_STEPS = 2000
_SMALLEST_SCALE = 2.0**-14


@dataclass
class Position:
    """The same on every worker."""

    progress: int = 0  # Goes up with every change to the run's state.
    step: int = 0
    epoch: int = 0  # Finished ones.
    batches: int = 0  # Of the epoch in progress, like the next four.
    epoch_steps: int = 0
    trained: bool = False  # Its data has run out; it ends once it has been validated.
    loss: Mean = NO_MEAN
    partial: bool = False  # A lost worker took its share of the train metrics with it.
    learnt_steps: int | None = None  # In the last epoch.
    validated: int = 0  # The step of the last validation.
    updates: int = 0  # Steps that were not skipped.
    nonfinite: int = 0  # In a row.
    ref: float = 1.0  # A power of two near a step's weight, which keeps gradients in range.
    scale: float = 2.0**16  # fp16's loss scale.
    scale_steps: int = 0

    @property
    def last_epoch(self) -> int:
        """The epoch, from 1, that the last step belongs to."""
        return self.epoch + (self.epoch_steps > 0)

    def restart_epoch(self) -> None:
        self.batches = self.epoch_steps = 0
        self.trained = self.partial = False
        self.loss = NO_MEAN

    def shrink_scale(self) -> bool:
        """After an overflow. False if the scale is so small that it cannot be the cause."""
        if self.scale <= _SMALLEST_SCALE:
            return False
        self.scale, self.scale_steps = self.scale / 2, 0
        return True

    def grow_scale(self) -> None:
        self.scale_steps += 1
        if self.scale_steps == _GROWTH_STEPS:
            self.scale, self.scale_steps = self.scale * 2, 0


def power_of_two(weight: float) -> float:
    return math.ldexp(1.0, round(math.log2(weight)))
