"""Runs the forward and backward passes over one rank's microbatches, for one optimizer update.

A phase is one of a step's optimizer updates; most steps have one. An attempt is one try at a phase,
which the ranks drop and repeat if one of them sets a flag in the step status, the record that is
all-reduced with the gradients. A probe is the experiment that tests how microbatch losses combine,
and the loss plan is its result.

`ForwardBackward` gives each microbatch a loss of its own. Its subclasses `LossWeighting`,
`GradCache` and `OutputGathering` are the three ways to get the global batch's loss instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.batch_norm.layers import LocalBatchNorm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.peer_sync import PeerExit, raising_own_errors
from raytrainer.distributed.step_status import StepStatus
from raytrainer.errors import ConfigError
from raytrainer.global_loss.plan import LossPlan
from raytrainer.learner import Learner, Output, StepFunction
from raytrainer.metrics.report import MetricReport
from raytrainer.state.phases import LoggedSums
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import StepTransaction
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train import lockstep
from raytrainer.train.deterministic_mode import DeterministicMode
from raytrainer.train.error_sync import ErrorSync, is_out_of_memory, is_torch_input_error
from raytrainer.train.rank_consistency import ConsistencyChecker
from raytrainer.train.user_step import UserStep
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.pytree import copy_batch

if TYPE_CHECKING:
    from raytrainer.train.loss_planner import LossPlanner

T = TypeVar("T")
Fetch = Callable[[list[Microbatch], int], Microbatch]  # Returns a microbatch on the device.
Logged = tuple[str, Number, Number]  # A name, a value and its weight.


class LossMismatch(IntEnum):
    """Lists the ways in which a microbatch's loss can contradict the `LossPlan`.

    The `LossPlan` is the rule for combining microbatch losses into the global batch's loss.
    """

    STRUCTURE = auto()  # None of the plan's formulas has the loss's structure.
    GRAPH = auto()  # The forward pass has run another number of operations than ever before.
    COUNTS = auto()  # What the loss divides by is not proportional to the loss weight.
    EMPTY = auto()  # The loss divides by a count of 0, or by one that it has rounded up to 1.
    MICROBATCHES = auto()  # Two microbatches' losses differ in their structure or constants.


class MismatchReport(NamedTuple):
    """Says which microbatch's loss broke the rule for combining losses (`LossPlan`), and how."""

    microbatch: int
    kind: LossMismatch
    gives_weight: bool  # The step function has returned a loss weight of its own.


def phase_key(phase: int) -> tuple[int, ...]:
    """Return the extra seed key that gives each optimizer update of a step its own random numbers.

    `phase` is the update's index. The first update's key is empty, so that update gets the same
    random numbers as in a learner with one update per step.
    """
    return (phase,) if phase else ()


@dataclass(kw_only=True)
class ForwardBackward:
    """Accumulates the gradients of a rank's microbatches, each with a loss of its own.

    An error in the user's code is not raised here, but recorded for all ranks to raise together.

    Attributes:
        step_batch: The step's data on this rank.
        is_replanning: This optimizer update is being redone, because a loss contradicted the
            `LossPlan`, the rule for combining microbatch losses.
        was_probed: For this update, `LossProbe` has tested how microbatch losses combine.
        exchanges_reductions: For this update, the ranks all-gather the sums and counts inside their
            losses, whatever the `LossPlan` says.
        weighs_by_count: Each microbatch's loss is weighted by the count that it divides by, such as
            of tokens, although the user has given no weight.
    """

    state: TrainState
    parallel: DataParallel
    error_sync: ErrorSync
    consistency_checker: ConsistencyChecker
    user_step: UserStep
    batch_norm: LocalBatchNorm
    learner: Learner
    seed: int
    lockstep: bool
    deterministic_mode: DeterministicMode
    planner: LossPlanner | None  # None if each microbatch has a loss of its own.
    event_buffer: EventBuffer
    min_samples: int = 1  # The fewest samples that a microbatch may have.
    step_batch: StepBatch | None = None
    is_replanning: bool = False
    exchanges_reductions: bool = False
    was_probed: bool = False
    weighs_by_count: bool = False

    def __post_init__(self) -> None:
        self.waits_for_weights = False  # Read each loss weight before its backward pass.
        self._mismatch: MismatchReport | None = None
        self.begin(0)

    def begin(self, phase: int) -> None:
        """Reset the retry flags, sample counts and logged numbers before an optimizer update.

        `phase` is the update's index within the step, and selects the step function to call.
        """
        self.phase, self.phase_name = phase, self.state.phases.definitions[phase].name
        self.step_function: StepFunction = self.state.phases.definitions[phase].step
        self.flags = self.samples = self.largest_microbatch = 0
        self.logged: list[Logged] = []
        self.user_step.collector.clear()
        self._at_batch_start: tuple[int, BufferTracker, list[torch.Tensor]] | None = None

    def forward_backward(
        self,
        step_batch: StepBatch | None,
        microbatches: list[Microbatch],
        fetch: Fetch,
        transaction: StepTransaction,
    ) -> None:
        """Accumulate the microbatches' gradients. Even a rank with no microbatch must call this.

        If the gradients must be discarded, either `self.flags` has the reason, such as running out
        of memory, or `error_sync` has recorded an error.
        """
        self.step_batch = step_batch
        with self.state.layout.splitting(self.parallel.mesh):
            self._sync_peers(PeerExit.MICROBATCH)  # A peer may have given up the step already.
            self._run_passes(microbatches, fetch, transaction)
            self._sync_peers(PeerExit.PASSES)

    def _run_passes(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Probe the loss if that is due, and run the microbatches' forward and backward passes."""
        if self.planner is not None:
            self.planner.prepare(self, microbatches, fetch)
        if self.lockstep:
            microbatches = self._sync_microbatch_counts(microbatches)
        self.user_step.reset_tokens()
        self.parallel.begin_passes()
        tests_run = self.user_step.tests_run
        with self.syncing_batch_norm(microbatches):
            self.run(microbatches, fetch, transaction)
        if self.user_step.is_sharded and self.user_step.tests_run > tests_run:
            # A test's passes leave FSDP's recorded order, and a resumed run would round otherwise.
            self.give_up(flags.REPLAN)
        self.is_replanning = False
        self.user_step.generators.restore()

    def _sync_peers(self, point: PeerExit) -> None:
        """Give up the step if a context or tensor peer has, so that they all take the same path."""
        self.flags = self.error_sync.sync_peers(point, self.flags)

    def log_loss_method(self) -> None:
        """Log whether losses are averaged, rescaled or gathered, once and after each change.

        Call this once the forward and backward passes have succeeded on all ranks.
        """
        if self.planner is not None:
            self.planner.log_method(self)

    def give_up(self, flag: int) -> None:
        """Make all ranks discard the gradients of the optimizer update in progress.

        `flag` is the reason, such as `OUT_OF_MEMORY`. The other ranks learn of it when the flags
        are all-reduced after the backward passes.
        """
        self.flags |= flag

    def request_replan(self) -> None:
        """Have the next attempt at this step begin by finding a new `LossPlan`.

        The `LossPlan` is the rule for combining microbatch losses into the global batch's loss.
        Call this when a microbatch's loss has contradicted it.
        """
        self.is_replanning = True

    def wait_for_loss_weights(self) -> None:
        """Make later microbatches read their loss weight to the host before the backward pass.

        This costs a GPU sync, but lets a microbatch whose weight is 0 be skipped. Until this is
        called, a weight that is a tensor on the device is assumed to be positive.
        """
        self.waits_for_weights = True

    def avoid_single_samples(self) -> None:
        """Split batches into microbatches of at least two samples from now on.

        Call this after torch has rejected a microbatch of a single sample, as BatchNorm does.
        """
        self.min_samples = 2

    def allow_single_samples(self) -> None:
        """Allow microbatches of one sample again, after the step in which torch rejected one."""
        self.min_samples = 1

    def _sync_microbatch_counts(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Return this rank's nonempty microbatches, after checking that all ranks have as many.

        Return an empty list if the counts differ, which is recorded as an error, or if any rank has
        given up the step. This is a collective. Only `lockstep` needs it, where the user's step
        function runs collectives of its own.
        """
        filled = [microbatch for microbatch in microbatches if microbatch.samples]
        world, name = self.parallel.mesh.world, self.state.loader.name
        with self.error_sync.capturing():
            if not lockstep.sync_microbatch_counts(
                world, name, self.is_step_abandoned, filled, self.event_buffer
            ):
                return filled
        return []

    @property
    def is_step_abandoned(self) -> bool:
        """Return whether this rank has failed or needs a retry, and so drops its gradients."""
        return bool(self.flags or self.error_sync.failure)

    @property
    def plan(self) -> LossPlan:
        """Return the rule for combining microbatch losses in the current optimizer update."""
        return self.state.loss_plans[self.phase_name]

    @property
    def reuses_data(self) -> bool:
        """Return whether a later optimizer update of this step will get the same input tensors."""
        return self.state.phases.next_due(after=self.phase) is not None

    def make_splitter(self) -> BatchSplitter:
        """Return the splitter that divides this step's batches into this rank's microbatches."""
        data, batches = self.parallel.mesh.data, self.learner.grad_accumulation
        return self.state.microbatch_size.make_splitter(
            data.rank, data.size, batches, self.min_samples
        )

    def is_split(self, microbatch: Microbatch) -> bool:
        """Return whether a microbatch is only a part of its global batch."""
        if (step_batch := self.step_batch) is None or not microbatch.samples:
            return False
        if step_batch.per_rank:
            others = (
                other.batch_index == microbatch.batch_index and other.number != microbatch.number
                for other in step_batch.microbatches
            )
            return self.user_step.data_size > 1 or any(others)
        return (
            bool(step_batch.lengths)
            and microbatch.samples < step_batch.lengths[microbatch.batch_index]
        )

    def probe_size(self, microbatch: Microbatch) -> int:
        """Return the microbatch size at which to test if the loss is a mean, a sum or neither.

        That is this microbatch's number of samples. The result is 0 if the microbatch is a whole
        global batch, since an unsplit batch needs no test.
        """
        return microbatch.samples if self.is_split(microbatch) else 0

    def run(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Run each microbatch's forward and backward pass, until one fails or calls for a retry."""
        needs_copy = self.reuses_data

        def train_one(index: int) -> None:
            if self.is_step_abandoned:
                return
            with self.attempting(microbatch := microbatches[index]):
                self._begin_microbatch(microbatch)
                last = microbatch is microbatches[-1]
                is_counted = self._train_microbatch(
                    self.fetch_microbatch(fetch, microbatches, index, needs_copy), last
                )
                self.parallel.end_microbatch(microbatch, counts=is_counted)
                transaction.after_microbatch(microbatch, last)

        self.batch_norm.for_each(microbatches, train_one)

    def all_gather(self, value: T) -> list[T]:
        """All-gather `value` from every rank, safely even between a forward and a backward pass.

        This rank first joins the BatchNorm and FSDP collectives that slower ranks are waiting in.
        """
        self._sync_passes()
        return self.parallel.mesh.data.all_gather_object(value)

    def syncing_batch_norm(
        self, microbatches: list[Microbatch]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager in which synchronized BatchNorm shares statistics across ranks.

        Run the step's forward and backward passes inside it. Entering and leaving it are
        collectives.
        """
        return self.batch_norm.step(microbatches, lambda: self.is_step_abandoned)

    def report_mismatch(
        self, kind: LossMismatch, microbatch: Microbatch | None, gives_weight: bool = False
    ) -> None:
        """Have all ranks redo the step, because a microbatch's loss contradicts the `LossPlan`.

        The `LossPlan` is the rule for combining microbatch losses. The mismatch is recorded so that
        the retry can revise that rule. `gives_weight` says that the step function has returned a
        loss weight of its own.
        """
        self.flags |= flags.REPLAN
        if microbatch is not None:
            self._mismatch = MismatchReport(microbatch.number, kind, gives_weight)

    def take_mismatch(self) -> MismatchReport | None:
        """Return and clear the report of a microbatch whose loss contradicted the `LossPlan`.

        The `LossPlan` is the rule for combining microbatch losses. The result is None if this rank
        has no such report, or if the step is not being redone to revise the rule.
        """
        mismatch, self._mismatch = self._mismatch, None
        return mismatch if self.is_replanning else None

    def report_by_samples(self, report: MetricReport, status: StepStatus) -> MetricReport:
        """Return all ranks' `report` of this step, weighted by its samples instead of its tokens.

        This is needed only if the microbatch losses were weighted by a count such as tokens,
        although the user gave no weight. The metrics then equal what a single process would have
        reported. `status` has the step's loss, loss weight and sample count, summed over all ranks.
        """
        if not (self.weighs_by_count and status.weight):
            return report
        (formula,) = self.plan.formulas
        names = map(self.state.accumulator.redacted_name, [*formula.logged, *formula.logged_means])
        factors = dict.fromkeys(names, status.samples / status.weight)
        return report.with_scaled_weights(factors).with_loss(status.loss / status.weight)

    def logged_sums(self) -> LoggedSums:
        """Return the weighted sum and total weight of each number that the microbatches logged."""
        sums: LoggedSums = {}
        for name, value, weight in self.logged:
            total, before = sums.get(name := self.state.accumulator.redacted_name(name), (0.0, 0.0))
            sums[name] = total + float(value) * float(weight), before + float(weight)
        return sums

    def fetch_microbatch(
        self, fetch: Fetch, microbatches: list[Microbatch], index: int, needs_copy: bool
    ) -> Microbatch:
        """Return a microbatch on the device, and set the context's `batch_index` for it.

        With `needs_copy` its data is copied, since the user's code may change it in place.
        """
        microbatch = fetch(microbatches, index)
        self.user_step.context.batch_index = self.state.progress.batches + microbatch.batch_index
        return microbatch._replace(batch=copy_batch(microbatch.batch)) if needs_copy else microbatch

    def reseed(self, *key: int | str) -> None:
        """Seed the random generators from the run's seed, the step, the update index and `key`."""
        step, device = self.state.progress.step, self.state.layout.device
        phase = 0 if self.state.phases.definitions[self.phase].share_seed else self.phase
        key = (self.seed, "step", step, *key, *phase_key(phase))
        self.user_step.generators.reseed(*key, device=device)

    def _begin_microbatch(self, microbatch: Microbatch) -> None:
        """Seed the random generators for a microbatch, and rewind buffers such as call counters.

        Buffers that change in every call, whatever its samples, are reset to their values at the
        start of the batch. They then change once per batch, however the batch is split.
        """
        self.reseed(microbatch.number)
        if names := self.plan.call_buffers:
            if self._at_batch_start is None or self._at_batch_start[0] != microbatch.batch_index:
                buffers = BufferTracker(self.state.model, names)
                self._at_batch_start = microbatch.batch_index, buffers, buffers.copy()
            else:
                _, buffers, values = self._at_batch_start
                buffers.restore(values)

    @contextlib.contextmanager
    def attempting(self, microbatch: Microbatch) -> Iterator[None]:
        """Wrap one microbatch's forward or backward pass, and handle any error that it raises.

        If a retry can avoid the error, such as running out of memory, set a flag that makes all
        ranks redo the step. Record any other error in `ErrorSync`, for all ranks to raise together.
        """
        self.largest_microbatch = max(self.largest_microbatch, microbatch.samples)
        with self.error_sync.capturing():
            try:
                with self.deterministic_mode, raising_own_errors():
                    yield
            except Exception as error:
                if self.lockstep or not (remedy := self._retry_flag(error, microbatch)):
                    raise
                self.flags |= remedy
        self._sync_peers(PeerExit.MICROBATCH)

    def _retry_flag(self, error: Exception, microbatch: Microbatch) -> int:
        """Return the flag that makes all ranks redo the step in a way that avoids `error`.

        An example is `OUT_OF_MEMORY`, for smaller microbatches. Return 0 if no retry can help.
        """
        if self.deterministic_mode.relax_after(error):
            return flags.RETRY
        if self.state.microbatch_size.is_auto and is_out_of_memory(error):
            return flags.OUT_OF_MEMORY
        is_single_sample = (
            microbatch.samples == self.min_samples == 1 and self.state.loader.sliceable
        )
        return flags.TOO_SMALL if is_single_sample and is_torch_input_error(error) else 0

    def _train_microbatch(self, microbatch: Microbatch, last: bool) -> bool:
        """Run one microbatch's forward and backward pass, and return whether its loss was used.

        The loss is not used if the step function skips the microbatch, by returning None or a loss
        weight of 0. `last` marks this rank's last microbatch before the optimizer update.
        """
        return self._train_with_step(self.step_function, microbatch, last)

    def _train_with_step(self, step: StepFunction, microbatch: Microbatch, last: bool) -> bool:
        """Call the step function `step` on a microbatch, and backpropagate the loss.

        Return False if the function skips the microbatch, by returning None or a loss weight of 0.
        `last` marks this rank's last microbatch before the optimizer update.
        """
        with self.parallel.forward_context():
            output, weight = self.user_step(step, microbatch, waits=self.waits_for_weights)
        self._sync_left_out(left_out=not weight)
        if not weight:
            return self._leave_out(last)
        self._check_loss(output.loss)
        self.add_gradient(microbatch, output, weight, last)
        return True

    def _leave_out(self, last: bool) -> bool:
        """Skip a microbatch's loss, and return False to say that the loss was not used.

        Under synchronized BatchNorm the other ranks' losses still depend on the microbatch's
        samples, so a zero loss is backpropagated to take part in their backward pass. `last` marks
        this rank's last microbatch before the optimizer update.
        """
        if (zero := self.batch_norm.zero_loss()) is not None:
            self.parallel.backward_prescaled(zero, last=last, run=torch.Tensor.backward)
        return False

    def _sync_passes(self) -> None:
        """Join the BatchNorm and FSDP collectives of slower ranks, until all ranks arrive here."""
        self.batch_norm.join_remaining_all_reduces()
        self.state.layout.barrier()

    def _check_loss(self, loss: Any) -> None:
        """Raise a `ConfigError` if the step function's loss cannot be backpropagated."""
        has_custom_backward = self.learner.backward is not torch.Tensor.backward
        if not torch.is_tensor(loss) or not (loss.requires_grad or has_custom_backward):
            raise ConfigError(
                "The step's loss has no gradient. Return the tensor that the model's trained "
                "parameters led to, without .item(), .detach() or no_grad."
            )

    def add_gradient(
        self,
        microbatch: Microbatch,
        output: Output,
        weight: Number,
        last: bool,
        logged: Sequence[Logged] | None = None,
    ) -> None:
        """Backpropagate a microbatch's weighted loss, and give its output to the metrics.

        `last` marks this rank's last microbatch before the optimizer update. `logged` has the
        numbers to add to the metrics, each with its own weight. By default they are the numbers
        that the step function has just logged, weighted like the loss.
        """
        scale = self.state.phases.guards[self.phase].loss_scale
        self.state.empty_run_check.inspect_loss(self.phase, output.loss)
        self.parallel.backward(
            output.loss, weight, scale=scale, last=last, run=self.learner.backward
        )
        self._record_logged(microbatch, weight, logged)
        if self.phase == 0:
            metric_weight = float(microbatch.samples) if self.weighs_by_count else weight
            self.user_step.record_output(self.state.accumulator, output, metric_weight, microbatch)
        self.samples += microbatch.samples

    def _sync_left_out(self, *, left_out: bool) -> None:
        """Raise if the step function has skipped its microbatch on some ranks but not on all.

        This is checked only under `lockstep`, where the backward pass may run user collectives.
        """
        if self.lockstep:
            self.batch_norm.join_remaining_all_reduces()
            lockstep.sync_left_out(self.parallel.mesh.world, left_out)

    def _record_logged(
        self, microbatch: Microbatch, weight: Number, logged: Sequence[Logged] | None = None
    ) -> None:
        """Add a microbatch's logged numbers to the train metrics.

        `logged` has (name, value, weight) entries. Without it, take the numbers that the step
        function has just logged, and give each the weight `weight`.
        """
        if logged is None:
            logged = [(name, value, weight) for name, value in self.user_step.take_logged()]
        position = self.state.progress.batches + microbatch.batch_index, microbatch.number
        logged = self.user_step.collector.take_weighted(*position, logged)
        for entry in logged:
            self.state.accumulator.add_number(*entry)
        self.logged += logged
