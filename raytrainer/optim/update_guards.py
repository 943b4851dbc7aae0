"""Decides whether each step's update is applied, skipped or redone, or the run fails.

Each `Guard` is one check, such as for a NaN loss. Guards judge a step by its loss and its gradient
norm, which are equal on all ranks.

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
    """Lists what can happen to a step whose loss or gradient fails a `Guard`'s check."""

    SKIP = auto()  # The step counts, without its update.
    REDO = auto()
    FAIL = auto()


@dataclass(frozen=True)
class GuardResult:
    """Holds a `Guard`'s verdict to skip, redo or fail a step, and the message for the user."""

    action: GuardAction
    text: str = ""
    topic: str | None = None  # The topic of the run's warning, or None for a routine event.


class Guard:
    """Serves as the base class for checks that can veto an optimizer update, as on a NaN loss."""

    # The attributes to save. Their names are stored keys.
    stored_attributes: ClassVar[tuple[str, ...]] = ()
    # Whether it judges the gradient as `on_before_update` has left it, and not as it was computed.
    follows_hooks: ClassVar[bool] = False

    @property
    def loss_factor(self) -> float:
        """Return the factor by which each loss is multiplied before backward. The default is 1."""
        return 1.0

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        """Return a verdict to skip, redo or fail this step, or None to allow its update."""
        raise NotImplementedError

    def record_update(self, gradient: ReducedGradient) -> None:
        """Update this guard's statistics after an optimizer update. The default does nothing."""


class EmptyStepGuard(Guard):
    """Skips the update of a step in which no sample counts, since every loss weight is zero.

    This happens if the step function returns None or `weight=0` for every microbatch.
    """

    def check_step(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        return (
            None
            if gradient.weight
            else GuardResult(GuardAction.SKIP, _EMPTY_STEP_WARNING, "left out")
        )


class LossNormalizer(Guard):
    """Divides each loss before backward, to keep the summed gradients in floating-point range.

    Each microbatch's loss is multiplied by its loss weight, such as its token count, and the step's
    total weight is not yet known then. So the divisor is a power of two near the last step's total.
    If that divisor was too small and the gradient overflowed, the step is redone.
    """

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
    """Skips a step with a NaN or infinite loss or gradient, or else fails the run.

    The run fails if `may_skip` is False, or after too many such steps in a row.
    """

    stored_attributes = ("nonfinite", "skips")
    follows_hooks = True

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
    """Runs several `Guard`s, the checks that can veto an optimizer update, in order.

    The first guard that objects decides whether the step is skipped, is redone or fails.
    """

    def __init__(self, *guards: Guard) -> None:
        self._guards = guards

    @property
    def loss_scale(self) -> float:
        """Return the factor for each loss before backward: the product of all `Guard`s' factors.

        One such factor is the fp16 loss scale.
        """
        scale = 1.0
        for guard in self._guards:
            scale *= guard.loss_factor
        return scale

    def check_step(
        self, step: int, gradient: ReducedGradient, *, after_hooks: bool | None = None
    ) -> GuardResult | None:
        """Return the first verdict to skip, redo or fail this step, or None if all checks pass.

        `after_hooks` selects the guards that run before or after `on_before_update`, or else all.
        """
        for guard in self._guards:
            is_selected = after_hooks in (None, guard.follows_hooks)
            if is_selected and (objection := guard.check_step(step, gradient)):
                return objection
        return None

    def record_update(self, gradient: ReducedGradient) -> None:
        """Let every `Guard` update its statistics after an optimizer update was applied."""
        for guard in self._guards:
            guard.record_update(gradient)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every `Guard`, such as the fp16 loss scale, in one flat dict."""
        return {
            key: getattr(guard, key) for guard in self._guards for key in guard.stored_attributes
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore each `Guard`'s state, such as the fp16 loss scale. Missing keys are skipped."""
        for guard in self._guards:
            vars(guard).update({key: state[key] for key in guard.stored_attributes if key in state})


def replay_hint(step: int, phase: str) -> str:
    """Return a hint that shows the `trainer.replay` call which reproduces a step."""
    named = f", phase={phase!r}" if phase else ""
    return f"To look into it: trainer.replay(learner, train, {step}{named})"


def has_overflowed(gradient: ReducedGradient) -> bool:
    """Return whether the gradient norm is NaN or infinite while the loss is finite."""
    return not math.isfinite(gradient.norm) and math.isfinite(gradient.loss)


def _power_of_two(weight: float) -> float:
    """Return the power of two that is nearest to a loss weight."""
    return math.ldexp(1.0, round(math.log2(weight)))


class SpikeGuard(Guard):
    """Skips steps whose loss or gradient norm is far above the mean over a window of recent steps.

    A skipped step is left out of the mean, because it would hide the next spike. Once a quarter of
    the window has been skipped, the skipped steps count toward the mean after all. Without
    `shared_norm`, each rank has its own gradient, so only the loss is checked, which all ranks
    know.
    """

    stored_attributes = ("recent", "spiked")
    follows_hooks = True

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
        """Describe a loss or gradient norm far above its recent mean, or return "" if none is."""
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
    """Skips the updates of the steps that the user has listed in `skip_steps`.

    No rank runs a forward or backward pass for those steps.
    """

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
