"""How often something is due."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer import checks
from raytrainer.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Every:
    """Due whenever any of the given periods has passed."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        checks.whole("Every.epochs", self.epochs, optional=True)
        checks.whole("Every.steps", self.steps, optional=True)
        checks.positive("Every.seconds", self.seconds, optional=True)
        if self.epochs is None and self.steps is None and self.seconds is None:
            raise ConfigError("Every() names no period: give epochs, steps or seconds")


def falls_on(count: int, period: int | None) -> bool:
    return period is not None and count > 0 and count % period == 0
