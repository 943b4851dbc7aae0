"""Guards that leave out steps for their data: those that spike, and those that the user names.

Guards judge each step by its loss and its gradient's norm, which all workers know alike.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.learner import SkipSpikes

_NONFINITE_IN_A_ROW = 10
_GROWTH_STEPS = 2000
_SMALLEST_SCALE = 2.0**-14
_LEFT_OUT = (
    "Steps were skipped, since `step` returned None or weight=0 for all of their samples. If that "
    "is not meant, check that it returns its loss."
)
_NAMED = 20  # Steps in one warning.
_ROUNDING = 1e-6  # The least deviation, as a share of the mean.


class GuardAction(Enum):
    SKIP = auto()  # The step counts, without its update.
    REDO = auto()
    FAIL = auto()


@dataclass(frozen=True)
class GuardResult:
    action: GuardAction
    text: str = ""
    topic: str | None = None  # Of the run's warning, unless it is routine.


class Guard:
    stored: ClassVar[tuple[str, ...]] = ()  # Its attributes that must survive.

    @property
    def factor(self) -> float:
        """What it has each loss multiplied by, until the gradients are summed."""
        return 1.0

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        raise NotImplementedError

    def passed(self, gradient: ReducedGradient) -> None:
        """The update was applied."""


class EmptyStepGuard(Guard):
    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        return None if gradient.weight else GuardResult(GuardAction.SKIP, _LEFT_OUT, "left out")


class LossNormalizer(Guard):
    """Divides the weights by a power of two near a step's, which keeps gradients in range."""

    stored = ("ref",)

    def __init__(self, weight: float) -> None:
        self.ref = _power_of_two(weight)

    @property
    def factor(self) -> float:
        return 1 / self.ref

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if _overflowed(gradient) and gradient.weight > 2 * self.ref:
            self.ref = _power_of_two(gradient.weight)
            return GuardResult(GuardAction.REDO)  # Our own guess was the cause.
        return None

    def passed(self, gradient: ReducedGradient) -> None:
        self.ref = _power_of_two(gradient.weight)


class LossScaler(Guard):
    """fp16's."""

    stored = ("scale", "scale_steps")

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.scale, self.scale_steps = 2.0**16, 0

    @property
    def factor(self) -> float:
        return self.scale if self._enabled else 1.0

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if self._enabled and _overflowed(gradient) and self.scale > _SMALLEST_SCALE:
            self.scale, self.scale_steps = self.scale / 2, 0
            text = f"Step {step} overflowed; the loss scale is {self.scale:g}"
            return GuardResult(GuardAction.SKIP, text)
        return None

    def passed(self, gradient: ReducedGradient) -> None:
        self.scale_steps += self._enabled
        if self.scale_steps == _GROWTH_STEPS:
            self.scale, self.scale_steps = self.scale * 2, 0


class NonFiniteGuard(Guard):
    stored = ("nonfinite", "skips")

    def __init__(self, may_skip: bool, phase: str) -> None:
        self._may_skip, self._phase = may_skip, phase
        self.nonfinite = 0  # In a row.
        self.skips = 0

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if math.isfinite(gradient.loss) and math.isfinite(gradient.norm):
            return None
        what = f"The {'gradient' if math.isfinite(gradient.loss) else 'loss'} is not finite"
        hint = how_to_replay(step, self._phase)
        if self._may_skip and self.nonfinite + 1 < _NONFINITE_IN_A_ROW:
            self.nonfinite, self.skips = self.nonfinite + 1, self.skips + 1
            count = f" ({self.skips:,} so far)" if self.skips > 1 else ""
            text = f"{what} in step {step}: the update is skipped{count}. {hint}"
            return GuardResult(GuardAction.SKIP, text, "not finite")
        run = f", {self.nonfinite + 1} steps in a row" if self.nonfinite else ""
        return GuardResult(GuardAction.FAIL, f"{what}{run}. {hint}")

    def passed(self, gradient: ReducedGradient) -> None:
        self.nonfinite = 0


class GuardChain:
    """The first objection stands."""

    def __init__(self, *guards: Guard) -> None:
        self._guards = guards

    @property
    def scale(self) -> float:
        scale = 1.0
        for guard in self._guards:
            scale *= guard.factor
        return scale

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        for guard in self._guards:
            if objection := guard.judge(step, gradient):
                return objection
        return None

    def passed(self, gradient: ReducedGradient) -> None:
        for guard in self._guards:
            guard.passed(gradient)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(guard, key) for guard in self._guards for key in guard.stored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for guard in self._guards:
            vars(guard).update({key: state[key] for key in guard.stored if key in state})


def how_to_replay(step: int, phase: str) -> str:
    named = f", phase={phase!r}" if phase else ""
    return f"To look into it: trainer.replay(learner, train, {step}{named})"


def _overflowed(gradient: ReducedGradient) -> bool:
    return not math.isfinite(gradient.norm) and math.isfinite(gradient.loss)


def _power_of_two(weight: float) -> float:
    return math.ldexp(1.0, round(math.log2(weight)))


class SpikeGuard(Guard):
    """A spike stays out of the mean, or it would hide the next.

    Once a quarter of the window has been skipped, those steps are taken for the new level.
    Where workers have gradients of their own, only the loss is known to all.
    """

    stored = ("recent", "spiked")

    def __init__(self, settings: SkipSpikes, phase: str, *, shared_norm: bool) -> None:
        self._sigmas, self._window, self._phase = settings.sigmas, settings.window, phase
        self._measures = ("loss", "gradient norm")[: 1 + shared_norm]
        self.recent: list[tuple[float, float, bool]] = []  # Loss, norm, and whether it was skipped.
        self.spiked: list[int] = []  # The last few steps that were.

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if not (what := self._spike(gradient)):
            return None
        self._add(gradient, skipped=True)
        earlier, self.spiked = self.spiked, [*self.spiked[1 - _NAMED :], step]
        text = f"Step {step} spiked, with {what}: the update is skipped"
        text += f" (as in {_steps(earlier)})" if earlier else ""
        return GuardResult(GuardAction.SKIP, f"{text}. {how_to_replay(step, self._phase)}", "spike")

    def passed(self, gradient: ReducedGradient) -> None:
        self._add(gradient, skipped=False)

    def _spike(self, gradient: ReducedGradient) -> str:
        calm = [row for row in self.recent[-self._window :] if not row[2]]
        if 2 * len(self.recent) < self._window or not calm:
            return ""
        now = gradient.loss, gradient.norm
        for name, value, values in zip(self._measures, now, zip(*calm, strict=True), strict=False):
            mean = math.fsum(values) / len(values)
            deviation = math.dist(values, [mean] * len(values)) / math.sqrt(len(values))
            if value > mean + self._sigmas * max(deviation, _ROUNDING * abs(mean)):
                return f"a {name} of {value:.4g} against a mean of {mean:.4g}"
        return ""

    def _add(self, gradient: ReducedGradient, *, skipped: bool) -> None:
        self.recent = [*self.recent[1 - self._window :], (gradient.loss, gradient.norm, skipped)]
        if skipped and sum(row[2] for row in self.recent) >= max(self._window // 4, 2):
            self.recent = [(loss, norm, False) for loss, norm, _ in self.recent]


class SkipListGuard(Guard):
    """`skip_steps`. No worker has computed anything for them."""

    def __init__(self, steps: Collection[int]) -> None:
        self._steps = steps

    def judge(self, step: int, gradient: ReducedGradient) -> GuardResult | None:
        if step not in self._steps:
            return None
        so_far = sorted(each for each in self._steps if each <= step)
        text = f"skip_steps has passed over {_steps(so_far[-_NAMED:])}"
        text += f", and {len(so_far) - _NAMED:,} before" if len(so_far) > _NAMED else ""
        return GuardResult(GuardAction.SKIP, text, "skip_steps")


def _steps(numbers: Sequence[int]) -> str:
    return f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
