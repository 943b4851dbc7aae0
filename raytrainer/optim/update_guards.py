"""Decides whether each step's update is applied, skipped or redone, or the run fails.

Guards judge a step by its loss and its gradient norm, which are equal on all ranks.

The guard for fp16 loss scaling is in `mixed_precision.py`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.learner import SkipSpikes

_MAX_CONSECUTIVE_NONFINITE = 10
_EMPTY_STEP_WARNING = (
    "Steps were skipped, since `step` returned None or weight=0 for all of their samples. If that "
    "is not meant, check that it returns its loss."
)
_MAX_LISTED_STEPS = 20  # A warning lists at most this many steps.
_MIN_RELATIVE_DEVIATION = 1e-6  # The floor of the standard deviation, relative to the mean.


class GuardAction(Enum):
    """Lists what a guard can do with a step instead of applying its update."""

    SKIP = auto()  # The step counts, without its update.
    REDO = auto()
    FAIL = auto()


@dataclass(frozen=True)
class GuardResult:
    """Holds a guard's objection to a step, and the message for the user."""

    action: GuardAction
    text: str = ""
    topic: str | None = None  # The topic of the run's warning, or None for a routine event.


class Guard:
    """Checks each step's loss and gradient before the update. This is the base class."""

    # The attributes to save. Their names are stored keys.
    stored_attributes: ClassVar[tuple[str, ...]] = ()

    @property
    def loss_factor(self) -> float:
        """Return 1. Guards that scale each loss before its backward pass override this."""
        return 1.0

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        """Return an objection to the step, or None if its update may be applied."""
        raise NotImplementedError

    def record_update(self, gradient: ReducedGradient) -> None:
        """Do nothing. Guards with state override this to learn of each update that was applied."""


class EmptyStepGuard(Guard):
    """Skips a step whose total loss weight is zero."""

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        return (
            None
            if gradient.weight
            else GuardResult(GuardAction.SKIP, _EMPTY_STEP_WARNING, "left out")
        )


class LossNormalizer(Guard):
    """Keeps gradients in range by dividing loss weights by a power of two near a step's total."""

    stored_attributes = ("ref",)

    def __init__(self, weight: float) -> None:
        self.ref = _power_of_two(weight)  # It divides each loss weight. Its name is stored.

    @property
    def loss_factor(self) -> float:
        return 1 / self.ref

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if has_overflowed(gradient) and gradient.weight > 2 * self.ref:
            self.ref = _power_of_two(gradient.weight)
            return GuardResult(GuardAction.REDO)  # Too small a divisor caused the overflow.
        return None

    def record_update(self, gradient: ReducedGradient) -> None:
        self.ref = _power_of_two(gradient.weight)


class NonFiniteGuard(Guard):
    """Skips steps with a NaN or infinite loss or gradient if allowed, and fails after too many."""

    stored_attributes = ("nonfinite", "skips")

    def __init__(self, may_skip: bool, phase: str) -> None:
        self._may_skip, self._phase = may_skip, phase
        self.nonfinite = 0  # The number of consecutive steps that were not finite.
        self.skips = 0

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if math.isfinite(gradient.loss) and math.isfinite(gradient.norm):
            return None
        description = f"The {'gradient' if math.isfinite(gradient.loss) else 'loss'} is not finite"
        hint = replay_hint(step, self._phase)
        if self._may_skip and self.nonfinite + 1 < _MAX_CONSECUTIVE_NONFINITE:
            self.nonfinite, self.skips = self.nonfinite + 1, self.skips + 1
            count = f" ({self.skips:,} so far)" if self.skips > 1 else ""
            text = f"{description} in step {step}: the update is skipped{count}. {hint}"
            return GuardResult(GuardAction.SKIP, text, "not finite")
        run = f", {self.nonfinite + 1} steps in a row" if self.nonfinite else ""
        return GuardResult(GuardAction.FAIL, f"{description}{run}. {hint}")

    def record_update(self, gradient: ReducedGradient) -> None:
        self.nonfinite = 0


class GuardChain:
    """Runs several guards in order. The first objection decides."""

    def __init__(self, *guards: Guard) -> None:
        self._guards = guards

    @property
    def loss_scale(self) -> float:
        """Return the product of the guards' loss factors."""
        scale = 1.0
        for guard in self._guards:
            scale *= guard.loss_factor
        return scale

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        """Return the first guard's objection to the step, or None if there is none."""
        for guard in self._guards:
            if objection := guard.check_step(step, gradient):
                return objection
        return None

    def record_update(self, gradient: ReducedGradient) -> None:
        """Tell every guard that a step's update was applied."""
        for guard in self._guards:
            guard.record_update(gradient)

    def state_dict(self) -> dict[str, Any]:
        """Return the stored attributes of all guards in one dict."""
        return {
            key: getattr(guard, key) for guard in self._guards for key in guard.stored_attributes
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore those of the guards' attributes that the saved state has."""
        for guard in self._guards:
            vars(guard).update({key: state[key] for key in guard.stored_attributes if key in state})


def replay_hint(step: int, phase: str) -> str:
    """Return a hint that shows the `trainer.replay` call which reproduces a step."""
    named = f", phase={phase!r}" if phase else ""
    return f"To look into it: trainer.replay(learner, train, {step}{named})"


def has_overflowed(gradient: ReducedGradient) -> bool:
    """Return whether the gradient is not finite although the loss is."""
    return not math.isfinite(gradient.norm) and math.isfinite(gradient.loss)


def _power_of_two(weight: float) -> float:
    """Return the power of two that is nearest to a loss weight."""
    return math.ldexp(1.0, round(math.log2(weight)))


class SpikeGuard(Guard):
    """Skips steps whose loss or gradient norm is far above the recent mean.

    A spike stays out of the mean, or it would hide the next one. Once a quarter of the window has
    been skipped, those steps count as the new level. Where ranks have gradients of their own, only
    the loss is checked, because only it is known to all.
    """

    stored_attributes = ("recent", "spiked")

    def __init__(self, settings: SkipSpikes, phase: str, *, shared_norm: bool) -> None:
        self._sigmas, self._window, self._phase = settings.sigmas, settings.window, phase
        self._measures = ("loss", "gradient norm")[: 1 + shared_norm]
        self.recent: list[tuple[float, float, bool]] = []  # Loss, norm, and whether it was skipped.
        self.spiked: list[int] = []  # The last few steps that spiked.

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if not (description := self._describe_spike(gradient)):
            return None
        self._record_step(gradient, skipped=True)
        earlier, self.spiked = self.spiked, [*self.spiked[1 - _MAX_LISTED_STEPS :], step]
        text = f"Step {step} spiked, with {description}: the update is skipped"
        text += f" (as in {_format_steps(earlier)})" if earlier else ""
        return GuardResult(GuardAction.SKIP, f"{text}. {replay_hint(step, self._phase)}", "spike")

    def record_update(self, gradient: ReducedGradient) -> None:
        self._record_step(gradient, skipped=False)

    def _describe_spike(self, gradient: ReducedGradient) -> str:
        """Describe how a step spikes, or return an empty string if it does not."""
        unskipped = [row for row in self.recent[-self._window :] if not row[2]]
        if 2 * len(self.recent) < self._window or not unskipped:
            return ""
        current = gradient.loss, gradient.norm
        for name, value, values in zip(
            self._measures, current, zip(*unskipped, strict=True), strict=False
        ):
            mean = math.fsum(values) / len(values)
            deviation = math.dist(values, [mean] * len(values)) / math.sqrt(len(values))
            if value > mean + self._sigmas * max(deviation, _MIN_RELATIVE_DEVIATION * abs(mean)):
                return f"a {name} of {value:.4g} against a mean of {mean:.4g}"
        return ""

    def _record_step(self, gradient: ReducedGradient, *, skipped: bool) -> None:
        """Add a step's loss and gradient norm to the window of recent steps.

        Once a quarter of the window has been skipped, the skipped steps count toward the mean too,
        so that a lasting rise in the loss or the norm stops being a spike.
        """
        self.recent = [*self.recent[1 - self._window :], (gradient.loss, gradient.norm, skipped)]
        if skipped and sum(row[2] for row in self.recent) >= max(self._window // 4, 2):
            self.recent = [(loss, norm, False) for loss, norm, _ in self.recent]


class SkipListGuard(Guard):
    """Skips the steps listed in `skip_steps`, for which no rank has computed anything."""

    def __init__(self, steps: Collection[int]) -> None:
        self._steps = steps

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if step not in self._steps:
            return None
        so_far = sorted(listed for listed in self._steps if listed <= step)
        text = f"skip_steps has passed over {_format_steps(so_far[-_MAX_LISTED_STEPS:])}"
        text += (
            f", and {len(so_far) - _MAX_LISTED_STEPS:,} before"
            if len(so_far) > _MAX_LISTED_STEPS
            else ""
        )
        return GuardResult(GuardAction.SKIP, text, "skip_steps")


def _format_steps(numbers: Sequence[int]) -> str:
    """Format step numbers for a message, as in "steps 3, 7"."""
    return f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
