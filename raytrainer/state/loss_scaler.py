"""Implements dynamic loss scaling for fp16 mixed precision, as `torch.amp.GradScaler` does."""

from __future__ import annotations

from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.state.update_guards import Guard, GuardAction, GuardResult, has_overflowed

_GROWTH_STEPS = 2000  # The scale doubles after this many updates without an overflow.
_SMALLEST_SCALE = 2.0**-14


class LossScaler(Guard):
    """Scales fp16 losses so that gradients do not underflow, and skips the steps that overflow.

    An overflow halves the scale, and a long run of updates doubles it. Unless `enabled`, this guard
    does nothing.
    """

    stored_attributes = ("scale", "scale_steps")

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.scale, self.scale_steps = 2.0**16, 0

    @property
    def loss_factor(self) -> float:
        return self.scale if self._enabled else 1.0

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if self._enabled and has_overflowed(gradient) and self.scale > _SMALLEST_SCALE:
            self.scale, self.scale_steps = self.scale / 2, 0
            text = f"Step {step} overflowed; the loss scale is {self.scale:g}"
            return GuardResult(GuardAction.SKIP, text)
        return None

    def record_update(self, gradient: ReducedGradient) -> None:
        self.scale_steps += self._enabled
        if self.scale_steps == _GROWTH_STEPS:
            self.scale, self.scale_steps = self.scale * 2, 0
