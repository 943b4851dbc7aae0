"""Runs the forward and backward passes of all of a run's ranks in turn, in one process.

"The target" below is the step that the user asked to replay. If that step has several optimizer
updates (phases), the target is one of these updates.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.debug.replay.batch_norm import InterleavedBatchNorm
from raytrainer.debug.replay.loader import AllRanksLoader
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.debug.replay.recorded_step import RecordedStep
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.global_loss.plan import LossMethod
from raytrainer.learner import Output, StepFunction
from raytrainer.optim import hyperparameters
from raytrainer.state.transaction import StepTransaction
from raytrainer.train.context import context
from raytrainer.train.forward_backward import Fetch, ForwardBackward
from raytrainer.train.grad_cache import GradCache
from raytrainer.train.loss_weighting import LossWeighting
from raytrainer.train.output_gathering import OutputGathering
from raytrainer.train.user_step import UserStep
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.pytree import copy_batch


class StepReachedError(BaseException):
    """Ends the training loop once the step to replay is computed, and carries its microbatches.

    As the loop unwinds, that step's changes to buffers, metrics and `context().state` are undone.
    """

    def __init__(
        self, forward_backward: ReplayForwardBackward, microbatches: list[Microbatch]
    ) -> None:
        self.forward_backward, self.microbatches = forward_backward, microbatches


class ReplayUserStep(UserStep):
    """Calls the user's step function as the rank that computed the microbatch in the stored run.

    The function sees that rank in `context().rank`, and that rank's `context().state`.
    """

    rank_states: RankStates

    def call(self, step: StepFunction, microbatch: Microbatch) -> Any:
        context().rank = microbatch.origin.rank
        self.rank_states.switch_to(microbatch.origin.rank)
        return super().call(step, microbatch)


@dataclass(kw_only=True)
class ReplayForwardBackward(ForwardBackward):
    """Runs all ranks' forward and backward passes in one process, to replay a stored run.

    It ends the training loop at the step that the user asked to replay.
    """

    user_step: ReplayUserStep
    all_ranks_loader: AllRanksLoader
    record: RecordedStep
    target_phase: int  # The index of the phase to stop at, in the recorded step.
    isolates_ranks: bool  # Whether each rank has gradients and buffers of its own, as in the run.

    def begin(self, phase: int) -> None:
        super().begin(phase)
        step = self.state.progress.step + 1
        self._is_target = (step, phase) == (self.record.step, self.target_phase)
        self.waits_for_weights = True
        # Each microbatch that was not left out, with its loss and its loss weight.
        self.losses: list[tuple[Microbatch, float, float]] = []

    def make_splitter(self) -> BatchSplitter:
        """Return a `BatchSplitter` that cuts this step's batches into every rank's microbatches."""
        return self.all_ranks_loader.make_all_ranks_splitter(super().make_splitter())

    def run(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Compute a step's gradients, and raise `StepReachedError` if it is the step to replay.

        In an earlier step, the optimizers are then set to the hyperparameters that the stored run
        recorded, so that the weight update matches that run's.
        """
        if self.all_ranks_loader.is_stale:
            self.flags |= flags.RETRY  # The retry reopens the data, split as in the stored run.
            return
        copies = list(_copy_microbatches(microbatches, fetch)) if self._is_target else []
        self.compute(microbatches, fetch, transaction)
        if copies and not self.is_step_abandoned:
            raise StepReachedError(self, copies)
        self._apply_recorded_hyperparameters()

    def compute(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Run every rank's forward and backward passes, in rank order.

        The model is left with the sum of all ranks' gradients, and with the buffers of the first
        rank that contributed a loss.
        """
        self.losses, buffers = [], self.state.buffers
        workers = self.record.batch_split(self.state.progress.step + 1).workers
        context().world_size = self.user_step.data_size = workers
        self.user_step.rank_states.switch_to(0)
        self.user_step.rank_states.begin_step(workers)
        by_rank = [
            list(share)
            for _, share in groupby(microbatches, lambda microbatch: microbatch.origin.rank)
        ]
        are_ranks_coupled = (
            self.batch_norm.is_global
            or self.exchanges_reductions
            or self.plan.method > LossMethod.COUNT
        )
        if len(by_rank) < 2 or not self.isolates_ranks or are_ranks_coupled:
            super().run(microbatches, fetch, transaction)
        else:
            initial_buffers, first_buffers = buffers.copy(), None
            sums: dict[torch.Tensor, torch.Tensor] = {}
            for share in by_rank:
                self._restore_buffers(initial_buffers)
                super().run(share, fetch, transaction)
                if first_buffers is None and self.losses:
                    first_buffers = buffers.copy()
                self._move_gradients(sums)
            self._restore_buffers(first_buffers or initial_buffers)
            for parameter, gradient in sums.items():
                parameter.grad = gradient
        context().rank = 0
        self.user_step.rank_states.end_step()

    def fetch_microbatch(
        self, fetch: Fetch, microbatches: list[Microbatch], index: int, needs_copy: bool
    ) -> Microbatch:
        """Return microbatch `index` on the device, after swapping in its rank's `context().state`.

        With `needs_copy` the microbatch's data is copied, since user code may change it in place.
        """
        # The switch must come before a dry run copies `context().state`.
        self.user_step.rank_states.switch_to(microbatches[index].origin.rank)
        return super().fetch_microbatch(fetch, microbatches, index, needs_copy)

    def add_gradient(
        self, microbatch: Microbatch, output: Output, weight: Number, *rest: Any
    ) -> None:
        """Record a microbatch's loss and loss weight, and accumulate its gradient."""
        self.losses.append((microbatch._replace(batch=None), output.loss.item(), float(weight)))
        super().add_gradient(microbatch, output, weight, *rest)

    def _restore_buffers(self, copies: list[torch.Tensor]) -> None:
        """Reset the model's buffers to `copies`, so that no rank sees another rank's changes.

        BatchNorm running statistics that the ranks must update one after another are left as they
        are.
        """
        batch_norm = self.batch_norm
        chained = (
            batch_norm.chained_buffers
            if isinstance(batch_norm, InterleavedBatchNorm)
            else BufferTracker.from_slots([])
        )
        statistics = chained.copy()
        self.state.buffers.restore(copies)
        chained.restore(statistics)

    def _apply_recorded_hyperparameters(self) -> None:
        """Give the optimizers the hyperparameters that the stored run recorded for this step.

        The scheduler passed to `replay` may give other values, if the run has since been extended
        or given another learning rate.
        """
        state, first_phase = self.state, self.state.phases.definitions[0]
        step, optimizers = state.progress.step + 1, state.optimizers.by_phase[self.phase]
        recorded = self.record.hyperparameters(step, has_first_phase=not step % first_phase.every)
        was_applied = hyperparameters.set_hyperparameters(optimizers, self.phase_name, recorded)
        if not (was_applied or self.phase) and first_phase.scheduler is not None:
            self._apply_recorded_lr(self.record.lr(step))

    def _apply_recorded_lr(self, rate: float | None) -> None:
        """Set the first parameter group's learning rate to `rate`, and scale the other groups'.

        Each group keeps the ratio of its initial learning rate to the first group's. This serves
        stored runs that recorded only the first group's learning rate.
        """
        optimizers = self.state.optimizers
        groups = [group for optimizer in optimizers.by_phase[0] for group in optimizer.param_groups]
        is_scheduled = groups[0].get("initial_lr") and all(
            "initial_lr" in group for group in groups
        )
        if is_scheduled and rate is not None and rate != float(optimizers.lr):
            for group in groups:
                set_learning_rate(
                    group, rate * float(group["initial_lr"] / groups[0]["initial_lr"])
                )

    def _move_gradients(self, sums: dict[torch.Tensor, torch.Tensor]) -> None:
        """Add each parameter's gradient to `sums`, and clear it for the next rank."""
        for parameter in self.state.model.parameters():
            if (gradient := parameter.grad) is not None:
                total, parameter.grad = sums.get(parameter), None
                if total is not None:  # torch cannot add a dense tensor to a sparse one.
                    gradient = gradient + total if total.is_sparse else total + gradient
                sums[parameter] = gradient


@dataclass(kw_only=True)
class ReplayLossWeighting(ReplayForwardBackward, LossWeighting):
    """Runs all ranks' forward and backward passes in a replay of a run with per-microbatch losses.

    As in that run, the losses are weighted or rescaled so that they add up to the global batch's
    loss.
    """


@dataclass(kw_only=True)
class ReplayGradCache(ReplayForwardBackward, GradCache):
    """Runs all ranks' forward and backward passes in a replay of a run with gradient caching.

    Such a run has `Learner(encode=...)`: it encodes each microbatch, and then computes one loss
    over all the encodings.
    """


@dataclass(kw_only=True)
class ReplayOutputGathering(ReplayForwardBackward, OutputGathering):
    """Replays a run that gathered the model's outputs, to compute the loss on the whole batch."""

    def microbatches_of(self, batches: list[Microbatch]) -> list[Microbatch]:
        """Split whole batches into all ranks' microbatches, each labelled with its rank."""
        lengths = [batch.samples for batch in batches]
        step_batch = StepBatch(super().microbatches_of(batches), len(batches), lengths=lengths)
        return (
            self.all_ranks_loader.make_all_ranks_splitter(self.make_splitter())
            .label_origins(step_batch)
            .microbatches
        )


REPLAY_CLASSES: dict[type[ForwardBackward], type[ReplayForwardBackward]] = {
    ForwardBackward: ReplayForwardBackward,
    LossWeighting: ReplayLossWeighting,
    GradCache: ReplayGradCache,
    OutputGathering: ReplayOutputGathering,
}


def _copy_microbatches(microbatches: list[Microbatch], fetch: Fetch) -> Iterator[Microbatch]:
    """Yield a copy of each microbatch on the device, safe from edits by the step function."""
    for index in range(len(microbatches)):
        microbatch = fetch(microbatches, index)
        yield microbatch._replace(batch=copy_batch(microbatch.batch))


def set_learning_rate(group: dict[str, Any], rate: float) -> None:
    """Set a parameter group's learning rate, in place if it is a tensor."""
    group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
