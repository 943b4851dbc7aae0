"""Checks what the training assumes: in the first steps, then seldom, and before each save."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.errors import ConfigError
from raytrainer.parallel import replicas
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.record.outbox import Outbox
from raytrainer.state.train_state import TrainState
from raytrainer.training.faults import Faults

_FIRST_STEPS = 8
_PERIOD = 512
_OTHER_CONTENTS = (
    "The workers get different batches from {}'s own __iter__. If only their augmentation differs, "
    "the run is merely not repeatable. If their order does, samples are repeated and missed. Take "
    "the randomness from torch, NumPy or random, outside any thread."
)


@dataclass(kw_only=True)
class Audit:
    """Every worker makes the same calls. A healed rounding aside, it changes nothing."""

    state: TrainState
    parallel: Parallelism
    faults: Faults
    outbox: Outbox
    contents: int = 0  # Of its window.

    def __post_init__(self) -> None:
        self._compared = -1  # The progress at which the replicas last agreed.

    @property
    def is_due(self) -> bool:
        """By the run's steps, so that a resume heals where an unbroken run would."""
        done = self.state.position.step
        return done < _FIRST_STEPS or not done % _PERIOD or not done & (done - 1)

    def before_update(self) -> None:
        """An owner's update would overwrite what the step itself did to the others' weights."""
        contents = self.parallel.group.gather(self.contents)
        if len(set(contents)) > 1:
            self.outbox.warn(_OTHER_CONTENTS.format(self.state.feed.name), "contents")
        self._compare()

    def at_rest(self) -> None:
        """Before the weights are validated, saved or returned."""
        if self._compared != self.state.position.progress:
            self._compare()
            self._compared = self.state.position.progress

    def _compare(self) -> None:
        group, strategy = self.parallel.group, self.state.strategy
        if group.size == 1 or not (strategy.replicated and strategy.shares_gradients):
            return
        splits = self.state.sharding.splits
        whole = [(name, p) for name, p in self.state.model.named_parameters() if not splits(p)]
        if (drift := replicas.compare(group, whole)) is None:
            return
        what = f"The workers' copies of {drift.name} differ by {drift.gap:.2g}"
        if drift.healed:
            self.outbox.warn(f"{what}, as rounding would. All have taken worker 0's.", "drift")
            return
        self.state.whole = False
        self.faults.hold(
            ConfigError(
                f"{what}. Something other than the optimizer changes it, on each worker in its own "
                "way: a forward pass such as Embedding(max_norm=...), an optimizer that the step "
                "itself steps, or a callback. Make that change alike on all workers, or use one."
            )
        )
        self.faults.agree()
