"""Runs one rank's forward and backward passes over its microbatches, in one attempt at a phase.

`ForwardBackward` gives each microbatch a loss of its own. Its subclasses `LossRescaling`,
`GradCache` and `OutputGathering` are the ways to the global batch's loss.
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
from raytrainer.distributed.batch_norm.scope import LocalBatchNorm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.step_status import StepStatus
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner, Output, StepFunction
from raytrainer.losses.plan import LossPlan
from raytrainer.state.phases import Sums
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import StepTransaction
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train import lockstep
from raytrainer.train.consistency import ConsistencyChecker
from raytrainer.train.errors import ErrorSync, is_out_of_memory, is_torchs
from raytrainer.train.user_step import UserStep
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.pytree import copy_batch

if TYPE_CHECKING:
    from raytrainer.train.loss_planner import LossPlanner

T = TypeVar("T")
Fetch = Callable[[list[Microbatch], int], Microbatch]  # One of the pieces, on the device.
Logged = tuple[str, Number, Number]  # A name, a value and its weight.


class DeterministicMode:
    """Has torch insist on deterministic kernels while a microbatch is computed.

    If torch may merely warn, fused attention keeps its racy backward pass. But insisting raises
    where no deterministic kernel exists, so after such an error torch only warns again.
    """

    def __init__(self, wanted: bool, outbox: EventBuffer) -> None:
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        self._on = wanted and lenient and torch.are_deterministic_algorithms_enabled()
        self._outbox = outbox

    def __enter__(self) -> None:
        if self._on:
            torch.use_deterministic_algorithms(True)

    def __exit__(self, *error: object) -> None:
        if self._on:
            torch.use_deterministic_algorithms(True, warn_only=True)

    def relents(self, error: Exception) -> bool:
        """Whether `error` came of insisting, and will not come again."""
        if not self._on or "use_deterministic_algorithms(True)" not in str(error):
            return False
        self._on = False
        what = str(error).partition(", but ")[0]
        self._outbox.warn(f"{what}, so two runs may differ in their last bits.", "kernels")
        return True


class LossMismatch(IntEnum):
    """How a loss can fail to fit the plan for the global batch."""

    STRUCTURE = auto()  # No formula has its structure.
    GRAPH = auto()  # The forward pass has run another number of operations than ever before.
    COUNTS = auto()  # What it divides by is not proportional to its loss weight.
    EMPTY = auto()  # It divides by a count of 0, or by one that it has rounded up to 1.
    MICROBATCHES = auto()  # It has another structure, or other constants, than another one.


class MismatchReport(NamedTuple):
    microbatch: int
    kind: LossMismatch
    gives_weight: bool


def phase_key(phase: int) -> tuple[int, ...]:
    """For a seed. The first phase draws as a learner without phases does."""
    return (phase,) if phase else ()


@dataclass(kw_only=True)
class ForwardBackward:
    """Gives each microbatch a loss of its own. It raises nothing of the user's.

    Attributes:
        window: The step's data on this rank.
        is_replanning: The last attempt at this phase has ended with the flag `REPLAN`.
        was_probed: This phase has been probed in this step.
        exchanges: In this attempt the ranks exchange their reductions, whatever the plan's method.
        weighs_by_count: The loss weights are counts that the user has not asked for.
    """

    state: TrainState
    parallel: DataParallel
    faults: ErrorSync
    audit: ConsistencyChecker
    forward: UserStep
    batch_norm: LocalBatchNorm
    learner: Learner
    seed: int
    lockstep: bool
    rigor: DeterministicMode
    planner: LossPlanner | None  # None if each microbatch has a loss of its own.
    event_buffer: EventBuffer
    least: int = 1  # Samples in a piece.
    window: StepBatch | None = None
    is_replanning: bool = False
    exchanges: bool = False
    was_probed: bool = False
    weighs_by_count: bool = False

    def __post_init__(self) -> None:
        self.waits = False  # For each piece's weight.
        self._mismatch: MismatchReport | None = None
        self.begin(0)

    def begin(self, phase: int) -> None:
        self.phase, self.phase_name = phase, self.state.phases.each[phase].name
        self.step: StepFunction = self.state.phases.each[phase].step
        self.flags = self.samples = self.largest = 0
        self.logged: list[Logged] = []
        self._at_batch_start: tuple[int, BufferTracker, list[torch.Tensor]] | None = None

    def forward_backward(
        self,
        step_batch: StepBatch | None,
        microbatches: list[Microbatch],
        fetch: Fetch,
        transaction: StepTransaction,
    ) -> None:
        """Accumulate the microbatches' gradients. Every rank calls this, also one without any.

        If the attempt must be dropped, `flags` says why, or an error has been captured.
        """
        self.window = step_batch
        if self.planner is not None:
            self.planner.prepare(self, microbatches, fetch)
        if self.lockstep:
            microbatches = self._sync_microbatch_counts(microbatches)
        with self.normalising(microbatches):
            self.run(microbatches, fetch, transaction)
        self.is_replanning = False
        self.forward.generators.restore()

    def mark_complete(self) -> None:
        """Log the loss plan if it is new, once every rank has done its part of the phase."""
        if self.planner is not None:
            self.planner.describe(self)

    def give_up(self, flag: int) -> None:
        """Have all ranks drop this attempt, for the reason that a step status flag names."""
        self.flags |= flag

    def request_replan(self) -> None:
        """Have the next attempt begin by answering the loss mismatch that ended this one."""
        self.is_replanning = True

    def avoid_shortcuts(self) -> None:
        """Read each loss weight before its backward pass, at the cost of waiting for the device."""
        self.waits = True

    def avoid_single_samples(self) -> None:
        """Split batches into microbatches of at least two samples, after torch has refused one."""
        self.least = 2

    def allow_single_samples(self) -> None:
        """Undo `avoid_single_samples`, which holds for only one step."""
        self.least = 1

    def _sync_microbatch_counts(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Under lockstep, return no microbatches unless all ranks go on, with equally many."""
        filled = [microbatch for microbatch in microbatches if microbatch.samples]
        world, name = self.parallel.mesh.world, self.state.feed.name
        with self.faults.held():
            if not lockstep.sync_microbatch_counts(
                world, name, self.is_stopped, filled, self.event_buffer
            ):
                return filled
        return []

    @property
    def is_stopped(self) -> bool:
        return bool(self.flags or self.faults.failure)

    @property
    def plan(self) -> LossPlan:
        return self.state.loss_plans[self.phase_name]

    @property
    def reuses_data(self) -> bool:
        """Whether a later phase would get these very tensors."""
        return self.state.phases.next(after=self.phase) is not None

    def cut(self) -> BatchSplitter:
        """Return how this step's batches are split into this rank's microbatches."""
        data, batches = self.parallel.mesh.data, self.learner.grad_accumulation
        return self.state.piece_size.cut(data.rank, data.size, batches, self.least)

    def is_split(self, piece: Microbatch) -> bool:
        """Whether the piece is only a part of its global batch."""
        if (window := self.window) is None or not piece.samples:
            return False
        if window.per_rank:
            others = (
                each.batch_index == piece.batch_index and each.number != piece.number
                for each in window.microbatches
            )
            return self.forward.data_size > 1 or any(others)
        return bool(window.lengths) and piece.samples < window.lengths[piece.batch_index]

    def probe_size(self, piece: Microbatch) -> int:
        """Return the samples in a microbatch of the piece's batch, or 0 if that is not split."""
        return piece.samples if self.is_split(piece) else 0

    def run(self, pieces: list[Microbatch], fetch: Fetch, transaction: StepTransaction) -> None:
        again = self.reuses_data

        def learn(index: int) -> None:
            if self.is_stopped:
                return
            with self.trying(piece := pieces[index]):
                self._begin_microbatch(piece)
                last = piece is pieces[-1]
                counts = self._learn_from(self.fetched(fetch, pieces, index, again), last)
                self.parallel.end_piece(piece, counts=counts)
                transaction.after_piece(piece, last)

        self.batch_norm.for_each(pieces, learn)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value. It may be called between a forward and a backward pass."""
        self._sync_passes()
        return self.parallel.mesh.data.all_gather_object_fast(value)

    def normalising(self, pieces: list[Microbatch]) -> contextlib.AbstractContextManager[None]:
        """Enclose `run`, so that BatchNorm sees the global batch. Both ends are collectives."""
        return self.batch_norm.step(pieces, lambda: self.is_stopped)

    def report(
        self, kind: LossMismatch, piece: Microbatch | None, gives_weight: bool = False
    ) -> None:
        """Give the attempt up, so that the planner can answer this mismatch before the next."""
        self.flags |= flags.REPLAN
        if piece is not None:
            self._mismatch = MismatchReport(piece.number, kind, gives_weight)

    def take_mismatch(self) -> MismatchReport | None:
        found, self._mismatch = self._mismatch, None
        return found if self.is_replanning else None

    def report_by_samples(self, vote: StepStatus) -> None:
        """With the step's totals, give the metrics what they would find in one process."""
        if self.weighs_by_count and vote.weight:
            (formula,), tally = self.plan.formulas, self.state.tally
            tally.scale_weights(
                [*formula.logged, *formula.logged_means], vote.samples / vote.weight
            )
            tally.set_batch_loss(vote.loss / vote.weight, self.samples)

    def logged_sums(self) -> Sums:
        sums: Sums = {}
        for name, value, weight in self.logged:
            total, before = sums.get(name := self.state.tally.redacted_name(name), (0.0, 0.0))
            sums[name] = total + float(value) * float(weight), before + float(weight)
        return sums

    def fetched(
        self, fetch: Fetch, pieces: list[Microbatch], index: int, again: bool
    ) -> Microbatch:
        """If it is needed `again`, what the user's code changes in place is a copy."""
        piece = fetch(pieces, index)
        self.forward.context.batch_index = self.state.position.batches + piece.batch_index
        return piece._replace(batch=copy_batch(piece.batch)) if again else piece

    def reseed(self, *key: int | str) -> None:
        step, device = self.state.position.step, self.state.sharding.device
        key = (self.seed, "step", step, *key, *phase_key(self.phase))
        self.forward.generators.reseed(*key, device=device)

    def _begin_microbatch(self, piece: Microbatch) -> None:
        """Seed it, and let it start from the buffers that its batch's first microbatch found."""
        self.reseed(piece.number)
        if names := self.plan.call_buffers:
            if self._at_batch_start is None or self._at_batch_start[0] != piece.batch_index:
                buffers = BufferTracker(self.state.model, names)
                self._at_batch_start = piece.batch_index, buffers, buffers.copy()
            else:
                self._at_batch_start[1].restore(self._at_batch_start[2])

    @contextlib.contextmanager
    def trying(self, piece: Microbatch) -> Iterator[None]:
        """An error that another attempt can avoid becomes a flag, and any other is held."""
        self.largest = max(self.largest, piece.samples)
        with self.faults.held():
            try:
                with self.rigor:
                    yield
            except Exception as error:
                if self.lockstep or not (remedy := self._remedy(error, piece)):
                    raise
                self.flags |= remedy

    def _remedy(self, error: Exception, piece: Microbatch) -> int:
        if self.rigor.relents(error):
            return flags.AGAIN
        if self.state.piece_size.adapts and is_out_of_memory(error):
            return flags.OUT_OF_MEMORY
        alone = piece.samples == self.least == 1 and self.state.feed.sliceable
        return flags.TOO_SMALL if alone and is_torchs(error) else 0

    def _learn_from(self, piece: Microbatch, last: bool) -> bool:
        """Returns whether it counts."""
        return self._learn_from_step(self.step, piece, last)

    def _learn_from_step(self, step: StepFunction, piece: Microbatch, last: bool) -> bool:
        with self.parallel.forwarding():
            output, weight = self.forward(step, piece, waits=self.waits)
        self._sync_left_out(left_out=not weight)
        if not weight:
            return self._leave_out(last)
        self._check_loss(output.loss)
        self.add_gradient(piece, output, weight, last)
        return True

    def _leave_out(self, last: bool) -> bool:
        """Pass on the gradient that other ranks have through this one's BatchNorm statistics."""
        if (zero := self.batch_norm.zero_loss()) is not None:
            self.parallel.carry(zero, last=last, run=torch.Tensor.backward)
        return False

    def _sync_passes(self) -> None:
        """Join the collectives that the other ranks' passes still need, until all are here."""
        self.batch_norm.sync_statistics()
        self.state.sharding.barrier()

    def _check_loss(self, loss: Any) -> None:
        own_backward = self.learner.backward is not torch.Tensor.backward
        if not torch.is_tensor(loss) or not (loss.requires_grad or own_backward):
            raise ConfigError(
                "The step's loss has no gradient. Return the tensor that the model's trained "
                "parameters led to, without .item(), .detach() or no_grad."
            )

    def add_gradient(
        self,
        piece: Microbatch,
        output: Output,
        weight: Number,
        last: bool,
        logged: Sequence[Logged] | None = None,
    ) -> None:
        """Add the loss's gradient, and feed the metrics. By default logged numbers get `weight`."""
        scale = self.state.phases.guards[self.phase].scale
        self.state.effects.inspect_loss(self.phase, output.loss)
        self.parallel.backward(
            output.loss, weight, scale=scale, last=last, run=self.learner.backward
        )
        self._note_logged(weight, logged)
        if self.phase == 0:
            shown = float(piece.samples) if self.weighs_by_count else weight
            self.forward.feed(self.state.tally, output, shown, piece)
        self.samples += piece.samples

    def _sync_left_out(self, *, left_out: bool) -> None:
        if self.lockstep:
            self.batch_norm.sync_statistics()
            lockstep.sync_left_out(self.parallel.mesh.world, left_out)

    def _note_logged(self, weight: Number, logged: Sequence[Logged] | None = None) -> None:
        if logged is None:
            logged = [(name, value, weight) for name, value in self.forward.take_logged()]
        for each in logged:
            self.state.tally.add_number(*each)
        self.logged += logged
