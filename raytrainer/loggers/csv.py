"""Exports a run's stored metrics as `metrics.csv` in the run's folder."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.utils import validation


@dataclass(frozen=True)
class CSV:
    """Writes `metrics.csv` in the run's folder. Pass it in the `Trainer`'s `loggers`.

    The file has a column `step`, and a column for each metric.

    Attributes:
        every_steps: The interval, in steps, at which the `step/...` values are written.
    """

    every_steps: int = 10

    def __post_init__(self) -> None:
        validation.check_integer("CSV.every_steps", self.every_steps)
