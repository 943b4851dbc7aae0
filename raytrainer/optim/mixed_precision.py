"""Implements mixed precision: autocast, and dynamic loss scaling as in `torch.amp.GradScaler`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.optim.update_guards import Guard, GuardAction, GuardResult, has_overflowed

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_STEPS = 2000  # The scale doubles after this many updates without an overflow.
_SMALLEST_SCALE = 2.0**-14


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the autocast context for `Learner.precision`. For fp32 it changes nothing."""
    dtype = _AUTOCAST_DTYPES.get(precision)
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


class LossScaler(Guard):
    """Scales fp16 losses so that gradients do not underflow, and skips the steps that overflow.

    An overflow halves the scale, and a long run of updates without one doubles the scale. If
    `enabled` is False, losses are not scaled and no step is skipped.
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
