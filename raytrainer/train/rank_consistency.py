"""Checks that the ranks read the same batches and hold the same weights.

The checks run in the first steps, then rarely, and before each validation and save.

A step batch is all the data of one step. A generation is the set of workers between two changes of
membership.
"""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.data import rank_agreement
from raytrainer.data.loader import StepBatch
from raytrainer.distributed import replica_check
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.errors import ConfigError
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.error_sync import ErrorSync

_FIRST_STEPS = 8
_FINGERPRINTED_STEPS = 4
_PERIOD = 512
_DIFFERENT_BATCHES_WARNING = (
    "The workers get different batches from {}'s own __iter__. They hold the same samples, but the "
    "run is not repeatable. Take the augmentation's randomness from torch, NumPy or random, "
    "outside any thread."
)


@dataclass(kw_only=True)
class ConsistencyChecker:
    """Compares the ranks' batches and weights. Every rank must make the same calls.

    It changes no state, except that it repairs rounding differences between the replicas.
    """

    state: TrainState
    parallel: DataParallel
    error_sync: ErrorSync
    event_buffer: EventBuffer

    def __post_init__(self) -> None:
        self._compared_at = -1  # The state's change count when the replicas last agreed.
        self._generation_start: int | None = None  # The step at which this generation began.
        self._evidence: rank_agreement.BatchEvidence | None = None

    @property
    def is_due(self) -> bool:
        """Return whether the ranks' batches and weights are compared in this step.

        They are in the first steps, at powers of two, and then periodically.

        A comparison may overwrite rounding differences between the ranks' weights. The schedule
        depends only on the step's number, so a resumed run does that in the same steps as an
        uninterrupted one.
        """
        done = self.state.progress.step
        return done < _FIRST_STEPS or not done % _PERIOD or not done & (done - 1)

    def observe_batch(self, step_batch: StepBatch | None) -> None:
        """Fingerprint this step's samples, for `sync_batch_check` to compare across the ranks.

        Call this before the step function, which may change the samples in place.
        """
        progress, self._evidence = self.state.progress, None
        self._generation_start = (
            progress.step if self._generation_start is None else self._generation_start
        )
        if step_batch is None or step_batch.evidence is None or self.parallel.mesh.world.size == 1:
            return
        if (
            self.is_due
            or min(progress.batches, progress.step - self._generation_start) < _FIRST_STEPS
        ):
            with self.error_sync.capturing():
                self._evidence = step_batch.evidence()

    def all_gather_fingerprints(self) -> None:
        """Share hashes of each rank's batch, to check later that a replacement reads the same data.

        A replacement is the worker that takes over from a lost one. This is a collective in the
        first steps of each epoch and after each change of workers, and otherwise does nothing.
        """
        progress, group = self.state.progress, self.parallel.mesh.data
        steps = min(progress.epoch_steps, progress.step - (self._generation_start or 0))
        if steps < _FINGERPRINTED_STEPS and group.size > 1:
            self.state.loader.all_gather_fingerprints(progress.epoch, group)

    def sync_batch_check(self) -> None:
        """Raise if the ranks' copies of the loader have given them different global batches.

        This is a collective in the steps that `observe_batch` has fingerprinted, and otherwise does
        nothing.
        """
        if self._evidence is None:
            return
        distinct = self.parallel.mesh.world.all_gather_distinct(self._evidence)
        source = self.state.loader.source
        if source is not None and not rank_agreement.is_identical(distinct):
            with self.error_sync.capturing():
                rank_agreement.check_same_samples(distinct, source)
            self.error_sync.sync_errors()
            self.event_buffer.warn(_DIFFERENT_BATCHES_WARNING.format(source.name), "contents")

    def sync_replicas_if_changed(self) -> None:
        """Compare the ranks' parameters, unless nothing has run since the last comparison.

        Rank 0's values overwrite differences that are due to rounding, and a larger difference
        raises on all ranks. Call this collective before the weights are validated, saved or
        returned.
        """
        if self._compared_at != self.state.progress.change_count:
            self.sync_replicas()
            self._compared_at = self.state.progress.change_count

    def sync_replicas(self) -> None:
        """Compare the ranks' parameters, and copy rank 0's over any rounding differences.

        A larger difference raises on all ranks. This is a collective.
        """
        group, strategy = self.parallel.mesh.world, self.state.strategy
        if group.size == 1 or not (strategy.replicated and strategy.shares_gradients):
            return
        is_sharded = self.state.layout.is_parameter_sharded
        replicated = [
            (name, p) for name, p in self.state.model.named_parameters() if not is_sharded(p)
        ]
        if (drift := replica_check.sync_parameters(group, replicated)) is None:
            return
        text = f"The workers' copies of {drift.name} differ by {drift.gap:.2g}"
        if drift.healed:
            self.event_buffer.warn(
                f"{text}, as rounding would. All have taken worker 0's.", "drift"
            )
            return
        self.state.is_consistent = False
        self.error_sync.capture(
            ConfigError(
                f"{text}. Something other than the optimizer changes it, on each worker in its own "
                "way: a forward pass such as Embedding(max_norm=...), an optimizer that the step "
                "itself steps, or a callback. Make that change alike on all workers, or use one."
            )
        )
        self.error_sync.sync_errors()
