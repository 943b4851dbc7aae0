"""Guards that leave out steps for their data: those that spike, and those that the user names."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from raytrainer.learner import SkipSpikes
from raytrainer.parallel.parallelism import ReducedGradient
from raytrainer.state.guards import Guard, GuardAction, GuardResult, how_to_replay

_NAMED = 20  # Steps in one warning.
_ROUNDING = 1e-6  # The least deviation, as a share of the mean.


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
