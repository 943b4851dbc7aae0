"""Checks what the training assumes: in the first steps, then seldom, and before each save."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.data import rank_agreement
from raytrainer.data.loader import StepBatch
from raytrainer.distributed import replica_check
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.errors import ConfigError
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.errors import ErrorSync

_FIRST_STEPS = 8
_FINGERPRINTED_STEPS = 4
_PERIOD = 512
_OTHER_CONTENTS = (
    "The workers get different batches from {}'s own __iter__. They hold the same samples, but the "
    "run is not repeatable. Take the augmentation's randomness from torch, NumPy or random, "
    "outside any thread."
)


@dataclass(kw_only=True)
class ConsistencyChecker:
    """Every worker makes the same calls. A healed rounding aside, it changes nothing."""

    state: TrainState
    parallel: DataParallel
    faults: ErrorSync
    outbox: EventBuffer

    def __post_init__(self) -> None:
        self._compared = -1  # The progress at which the replicas last agreed.
        self._began: int | None = None  # The step at which this generation did.
        self._evidence: rank_agreement.BatchEvidence | None = None

    @property
    def is_due(self) -> bool:
        """By the run's steps, so that a resume heals where an unbroken run would."""
        done = self.state.position.step
        return done < _FIRST_STEPS or not done % _PERIOD or not done & (done - 1)

    def see(self, window: StepBatch | None) -> None:
        """Describe the step's batches for `sync_batch_check`, before the step can change them."""
        at, self._evidence = self.state.position, None
        self._began = at.step if self._began is None else self._began
        if window is None or window.evidence is None or self.parallel.mesh.data.size == 1:
            return
        if self.is_due or min(at.batches, at.step - self._began) < _FIRST_STEPS:
            with self.faults.held():
                self._evidence = window.evidence()

    def all_gather_fingerprints(self) -> None:
        """Keep what will verify a lost worker's replacement. It is a collective when due.

        That is in the first steps of each epoch and of each generation.
        """
        at, group = self.state.position, self.parallel.mesh.data
        steps = min(at.epoch_steps, at.step - (self._began or 0))
        if steps < _FINGERPRINTED_STEPS and group.size > 1:
            self.state.feed.all_gather_fingerprints(at.epoch, group)

    def sync_batch_check(self) -> None:
        """Refuse a loader that gives the ranks different samples. It is a collective when due."""
        if self._evidence is None:
            return
        everyones, source = (
            self.parallel.mesh.data.all_gather_object(self._evidence),
            self.state.feed.source,
        )
        if source is not None and not rank_agreement.is_identical(everyones):
            with self.faults.held():
                rank_agreement.check_same_samples(everyones, source)
            self.faults.sync_errors()
            self.outbox.warn(_OTHER_CONTENTS.format(source.name), "contents")

    def sync_replicas_if_changed(self) -> None:
        """Before the weights are validated, saved or returned."""
        if self._compared != self.state.position.progress:
            self.sync_replicas()
            self._compared = self.state.position.progress

    def sync_replicas(self) -> None:
        """Compare the data ranks' parameters: heal a rounding, and raise on all for more."""
        group, strategy = self.parallel.mesh.data, self.state.strategy
        if group.size == 1 or not (strategy.replicated and strategy.shares_gradients):
            return
        splits = self.state.sharding.splits
        whole = [(name, p) for name, p in self.state.model.named_parameters() if not splits(p)]
        if (drift := replica_check.sync_parameters(group, whole)) is None:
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
        self.faults.sync_errors()
