"""Reduces and applies a step's gradients across the data-parallel ranks.

A `DataParallel` serves one generation, the set of workers between two changes of membership. A
phase is one of the optimizer updates in a step. The step status is the outcome of a phase on every
rank, which the ranks exchange so that all apply the update or all drop it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.data.loader import Microbatch
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.buffer_broadcast import BufferBroadcast
from raytrainer.distributed.buffers import StepBufferTracker
from raytrainer.distributed.deterministic_all_reduce import DeterministicReducer
from raytrainer.distributed.grad_all_reduce import FIRST_BUCKET_BYTES, BucketedReducer, GradReducer
from raytrainer.distributed.grad_buckets import ParameterOrder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.step_status import Mergeable, RankStatus, StepStatus
from raytrainer.distributed.strategy import Peers, Strategy, optimized_parameters
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.hashing import fingerprint

Backward = Callable[[torch.Tensor], Any]
# The losses of context or tensor peers may differ by so much. A device may sum in any order.
_PEER_TOLERANCE, _PEER_TOLERANCE_ON_DEVICES = 1e-5, 1e-2


class ReducedGradient(NamedTuple):
    """Holds the global loss and gradient norm of a step, which are the same on all ranks."""

    weight: float = 0.0
    weighted_loss: float = math.nan  # The loss times its loss weight.
    norm: float = math.nan
    factor: float = 1.0  # Scales the summed gradient to the mean gradient.

    @property
    def loss(self) -> float:
        """Return the step's mean loss over all ranks, or NaN if no sample contributed to it."""
        return self.weighted_loss / self.weight if self.weight else math.nan


@dataclass
class PhaseGradients:
    """Holds the `GradReducer` and parameter lists for one of a step's optimizer updates.

    Such an update is called a phase.

    Attributes:
        reducer: All-reduces the phase's gradients.
        trained_ids: The ids of the parameters that `reducer` was built for, or None if it must be
            rebuilt.
        untrained: Parameters that require a gradient, but that this phase does not train.
        foreign: Parameters that only other phases train.
        unordered_names: The names of the phase's parameters, if the order in which backward
            produces their gradients has yet to be observed.
        observed_order: Each gradient's observed position in that order, by parameter name. The
            next update stores it with the run.
    """

    reducer: GradReducer
    trained_ids: list[int] | None = None
    untrained: list[nn.Parameter] = field(default_factory=list)
    foreign: list[nn.Parameter] = field(default_factory=list)
    unordered_names: list[str] = field(default_factory=list)
    observed_order: dict[str, int | None] = field(default_factory=dict)


class DataParallel:
    """Trains a model that every rank holds in full, as DDP does.

    Subclasses shard the optimizer state or the parameters.

    A phase is one of the optimizer updates in a step. For each phase, the caller runs `begin`, then
    `backward` and `end_microbatch` for every microbatch, and then `all_reduce_status`. If all ranks
    succeeded it runs `all_reduce_gradients`, and then `update` or `skip`.

    `phases` has each phase's optimizers. `arrival` maps parameter names to the order in which
    backward produces their gradients. The first update fills it, and it is stored with the run.
    """

    shards_optimizer_state = False  # Whether no rank has the complete optimizer state.
    may_overlap = True  # Whether buckets may be all-reduced during the backward pass.
    defers_buckets = False  # Suspends that overlap while the backward pass has other collectives.

    def __init__(
        self,
        mesh: Mesh,
        layout: ModelLayout,
        phases: Sequence[Sequence[Optimizer]],
        strategy: Strategy,
        *,
        deterministic: bool,
        arrival: dict[str, int | None],
    ) -> None:
        self.mesh, self.layout = mesh, layout
        self._model, self._phases, self._strategy = layout.model, phases, strategy
        self._deterministic, self._arrival_order = deterministic, arrival
        self._buffer_broadcast = BufferBroadcast(mesh.gradient, deterministic)
        self._is_on_host = accelerator_for(layout.device).on_host
        self._by_phase = [PhaseGradients(GradReducer([], mesh.gradient)) for _ in phases]
        self._select_phase(0)
        # The `requires_grad` of other phases' parameters when this phase began.
        self._foreign_flags: list[tuple[nn.Parameter, bool]] = []
        # Each microbatch's loss weight and loss.
        self._microbatch_losses: list[tuple[Number, Number]] = []
        self._deferred_checks: list[Callable[[], bool]] = []
        self._loss_totals: list[tuple[float, float]] = []
        self._norm: float | None = None
        # This is set once user code has kept a gradient, since it may well do so again.
        self._clones_gradients = False

    @property
    def survives_worker_loss(self) -> bool:
        """Return whether training can go on from the other workers' memory if one is lost.

        That requires every rank to hold the complete weights and optimizer state after each step.
        """
        return self._strategy.replicated

    def owns(self, parameter: torch.Tensor) -> bool:
        """Return whether this rank holds the optimizer state of `parameter`. In DDP, all do."""
        return True

    def saves(self, parameter: torch.Tensor) -> bool:
        """Return whether this rank writes the optimizer state of `parameter` to checkpoints."""
        return self.mesh.world.rank == 0

    def has_sharded_state(self, parameter: torch.Tensor) -> bool:
        """Return whether the optimizer state of `parameter` is sharded as the parameter is."""
        return False

    @property
    def has_valid_buckets(self) -> bool:
        """Return whether the gradient buckets can be reused. If not, `sync_buckets` rebuilds them.

        They are unusable once the set of trained parameters has changed, or user code has kept a
        gradient that lies in a bucket.
        """
        return (
            self._trained_ids() == self.phase_gradients.trained_ids
            and not self._reducer.has_retained_gradients
        )

    def sync_buckets(self) -> list[str]:
        """Allocate the gradient buckets anew, and return the names of the parameters to be trained.

        This is a collective, which raises `ConfigError` if the ranks train different parameters.
        """
        self.close()
        # Free the old buckets before allocating the new ones.
        self._by_phase = [PhaseGradients(GradReducer([], self.mesh.gradient)) for _ in self._phases]
        return [
            name for phase in range(len(self._phases)) for name in self._sync_phase_buckets(phase)
        ]

    def begin(self, phase: int) -> None:
        """Clear the gradients and losses, to start the optimizer update with index `phase`."""
        self._select_phase(phase)
        self._reducer.begin()
        self._clones_gradients |= self._reducer.has_retained_gradients
        self._microbatch_losses, self._deferred_checks = [], []
        for parameter in self.phase_gradients.untrained:
            parameter.grad = None
        self._foreign_flags = [
            (parameter, parameter.requires_grad) for parameter in self.phase_gradients.foreign
        ]

    def begin_passes(self) -> None:
        """Mark the start of the phase's own forward and backward passes, which follow any probe."""

    def forward_context(self) -> AbstractContextManager[None]:
        """Return the context manager to put around a microbatch's forward pass.

        It may make `torch.compile` split its graphs at gradient bucket boundaries, so that the
        all-reduce can overlap with the backward pass.
        """
        return self._reducer.forward_context()

    def backward(
        self, loss: torch.Tensor, weight: Number, *, scale: float, last: bool, run: Backward
    ) -> None:
        """Run a microbatch's backward pass on `loss * weight * scale`, and record its loss.

        `weight` is how much the microbatch counts in the batch's mean loss, and `scale` is the
        mixed-precision loss scale. `run` is `Tensor.backward` or the user's replacement for it.
        `last` marks this rank's last microbatch.
        """
        loss = loss.float() if loss.itemsize < 4 else loss
        scale /= self.mesh.peers.size  # They all backpropagate this loss, and sum their gradients.
        self._microbatch_losses.append((weight, defer_scalar(loss)))
        if isinstance(weight, DeferredScalar):
            self.backward_prescaled(loss * (weight.tensor * scale).to(loss), last=last, run=run)
        elif run is torch.Tensor.backward:
            # Passing the factor as the gradient takes two operations fewer than a product.
            gradient = torch.full_like(loss, weight * scale)
            self.run_backward(partial(loss.backward, gradient), last, is_plain=True)
        else:
            self.backward_prescaled(
                loss if weight * scale == 1 else loss * (weight * scale), last=last, run=run
            )

    def backward_prescaled(self, value: torch.Tensor, *, last: bool, run: Backward) -> None:
        """Backpropagate from the scalar `value`, without counting it in the reported loss.

        `value` is not multiplied by a loss weight or a loss scale, so the caller must have applied
        any scaling. `run` is `Tensor.backward` or the user's replacement for it. `last` marks this
        rank's last microbatch.
        """
        self.run_backward(partial(run, value), last, is_plain=run is torch.Tensor.backward)

    def defer_check(self, holds: Callable[[], bool]) -> None:
        """Register `holds`, a check that a microbatch's loss was weighted correctly, to run later.

        The check reads values from the device, so it runs in `all_reduce_status`, which waits for
        the device anyway. If it returns False, all ranks drop the step, and the `REPLAN` flag tells
        them to revise the `LossPlan`, the rule for combining microbatch losses.
        """
        self._deferred_checks.append(holds)

    def end_microbatch(self, microbatch: Microbatch, *, counts: bool) -> None:
        """Let the `GradReducer` collect a finished microbatch's gradients, to all-reduce them.

        `counts` is false if the microbatch is left out of the batch's loss and gradient.
        """
        self._reducer.after_microbatch(microbatch, counts)

    def end_passes(self) -> None:
        """End this rank's forward and backward passes, before `all_reduce_status`.

        Raises `ConfigError` if the step function did something that the strategy does not allow.
        """

    def all_reduce_status(
        self,
        rank_status: RankStatus,
        buffers: StepBufferTracker,
        take_report: Callable[[], Mergeable | None] = lambda: None,
    ) -> StepStatus:
        """Exchange each rank's loss and failure flags, so that all apply the update or all drop it.

        This first launches the gradient all-reduces and waits for the device, which is the step's
        one device sync. A rank whose process group was aborted by then does not join the exchange.
        Getting a `StepStatus` thus proves that no all-reduce was cut short on any rank.

        Every rank calls this once for each `begin`, even if its microbatches failed. `take_report`
        is called after the device sync, and its result is merged into the status's `report`.
        """
        self._restore_foreign_parameters()
        rank_status = rank_status._replace(weight=len(self._microbatch_losses))
        constant_changed = buffers.has_constant_changed()
        # This collective goes first, since ranks differ in the buckets that they have sent.
        norm = self._reducer.start_all_reduce(rank_status)
        buffer_flags = 0
        # Under FSDP, other ranks may ask for shards until the status is complete.
        if not (self._is_on_host or self.layout.is_sharded) and self.mesh.gradient.size > 1:
            buffer_flags = self._buffer_broadcast.broadcast_early(buffers)
        self._norm = None if norm is None else float(norm)
        self.mesh.gradient.mark_device_synchronized()
        buffer_flags |= flags.CONSTANT_CHANGED if float(constant_changed) else 0
        rank_status = self._with_loss(rank_status)
        rank_status = rank_status._replace(
            flags=rank_status.flags | buffer_flags, report=take_report()
        )
        status = self._reducer.all_reduce_status(self._count_once(rank_status), self._loss_totals)
        self._buffer_broadcast.keep_early(buffers, status)
        return status

    def all_reduce_gradients(self, status: StepStatus, scale: float) -> ReducedGradient:
        """Finish the gradient all-reduce, and return the global loss and gradient norm.

        This is a collective. `scale` is the loss scale that was passed to `backward`, and is
        divided out of the norm.
        """
        if not status.weight:
            return ReducedGradient()
        norm = self.finish_all_reduce(status)
        if self.phase_gradients.unordered_names:
            self._all_reduce_arrival()
        factor = 1 / scale / self._gradient_weight(status)
        norm = math.nan if status.flags & flags.NONFINITE else norm
        return ReducedGradient(status.weight, status.loss, norm * factor, factor)

    def finish_all_reduce(self, status: StepStatus) -> float:
        """Give each parameter its summed gradient, and return their norm. This is a collective."""
        self._reducer.finish_all_reduce(status)
        if self._norm is None or status.flags & flags.UNBUCKETED:
            return self._reducer.all_reduce_norm()
        return self._norm

    def unscale(self, gradient: ReducedGradient) -> ReducedGradient:
        """Turn the summed gradients into those of the batch's loss, for user code to see."""
        self._scale(gradient.factor)
        return gradient._replace(factor=1.0)

    def all_reduce_changed_norm(self) -> float:
        """Return the gradient norm after user code has changed or replaced gradients.

        This is a collective. All ranks get the largest norm, so that they decide alike.
        """
        return self.mesh.gradient.all_reduce_object(self._reducer.adopt_gradients(), _larger_norm)

    def broadcast_buffers(self, buffers: StepBufferTracker, status: StepStatus) -> None:
        """Overwrite all ranks' model buffers, such as running statistics, with those of one rank.

        This is a collective, and runs before the optimizer update.
        """
        # State that cannot survive a lost worker is discarded anyway, and needs no confirmation.
        self._buffer_broadcast.broadcast_remaining(
            buffers, status, confirms=self.survives_worker_loss
        )

    def update(self, gradient: ReducedGradient, clip_norm: float | None, step: int) -> None:
        """Average and clip the gradients, and step the optimizers. This is a collective."""
        clip = 1.0 if clip_norm is None else min(clip_norm / (gradient.norm + 1e-6), 1.0)
        self._scale(gradient.factor * clip)
        self.apply_gradients(Peers(self.mesh.gradient, self._model, self._phases[self.phase], step))
        # State that cannot survive a lost worker is discarded anyway, and needs no confirmation.
        if self.mesh.gradient.unconfirmed and self.survives_worker_loss:
            self.mesh.gradient.confirm_collectives()
        if (gradients := self.phase_gradients).observed_order:
            self._arrival_order.update(gradients.observed_order)
            gradients.observed_order, gradients.trained_ids = {}, None

    def skip(self, gradient: ReducedGradient) -> None:
        """Skip the optimizer update, but average the summed gradients for callbacks to read."""
        self._scale(gradient.factor)

    def sync_weights(self, step: int) -> None:
        """Let the `Strategy` make the ranks' weights equal, for example by averaging them.

        Under DDP the weights are already equal, and are not sent. This is a collective. It runs
        before validating, saving, a change of workers and the end of training.
        """
        self._strategy.agree(Peers(self.mesh.gradient, self._model, self._optimizers, step))
        self.mesh.gradient.confirm_collectives()

    def close(self) -> None:
        """Release the gradient buckets, and remove the gradient hooks from the parameters."""
        self._restore_foreign_parameters()
        for gradients in self._by_phase:
            gradients.reducer.close()

    @property
    def _optimizers(self) -> list[Optimizer]:
        """Return all of the run's optimizers, not only those of the update in progress."""
        return [optimizer for optimizers in self._phases for optimizer in optimizers]

    def _select_phase(self, phase: int) -> None:
        """Make later calls act on the step's optimizer update with index `phase`.

        This selects that update's optimizers and `GradReducer`.
        """
        self.phase, self.phase_gradients = phase, self._by_phase[phase]
        self._reducer = self.phase_gradients.reducer

    def _sync_phase_buckets(self, phase: int) -> list[str]:
        """Build the `GradReducer` for the step's optimizer update with index `phase`.

        Return the names of the parameters that this update trains. This is a collective, and raises
        `ConfigError` if the names differ between ranks.
        """
        self._select_phase(phase)
        gradients, parameters = self.phase_gradients, optimized_parameters(self._phases[phase])
        gradients.trained_ids, member_ids = self._trained_ids(), set(map(id, parameters))
        gradients.foreign = [
            p for p in optimized_parameters(self._optimizers) if id(p) not in member_ids
        ]
        trained_ids, named = set(gradients.trained_ids), dict(self._model.named_parameters())
        gradients.untrained = [
            p for p in named.values() if id(p) not in trained_ids and p.requires_grad
        ]
        names = sorted(name for name, parameter in named.items() if id(parameter) in trained_ids)
        if not self.mesh.world.all_reduce_equal(fingerprint(names)):
            raise ConfigError("The workers train different parameters: freeze the same on all")
        self._reducer = gradients.reducer = self.make_reducer(
            [p for p in parameters if p.requires_grad]
        )
        return names

    def _scale(self, factor: float) -> None:
        """Multiply the gradients by `factor`, in place.

        If user code has ever held on to a gradient, also copy the gradients out of the all-reduce
        buckets, which the next step overwrites.
        """
        self._reducer.scale(factor)
        if self._clones_gradients:
            self._reducer.clone_gradients()

    def run_backward(self, backward: Callable[[], Any], last: bool, is_plain: bool) -> None:
        """Prepare the gradient all-reduce for a backward pass, and run that pass with `backward`.

        `last` marks this rank's last microbatch. `is_plain` is false if the user has replaced
        `Tensor.backward` with a function of their own.
        """
        self._reducer.before_backward(last and not self.defers_buckets, is_plain)
        backward()

    def _restore_foreign_parameters(self) -> None:
        """Clear `grad` and restore `requires_grad` on parameters that this update does not train.

        A step may consist of several optimizer updates, as in a GAN, and these parameters belong to
        the other updates. User code may have frozen them for the current update, but only on the
        ranks that had a microbatch.
        """
        for parameter, requires_grad in self._foreign_flags:
            parameter.grad, parameter.requires_grad = None, requires_grad
        self._foreign_flags = []

    def _trained_ids(self) -> list[int]:
        """Return the ids of the parameters that the optimizer update in progress trains."""
        return [
            id(parameter)
            for optimizer in self._phases[self.phase]
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        ]

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        """Build the `GradReducer` that all-reduces the gradients of `trained`. A collective."""
        if self._deterministic:
            return DeterministicReducer(
                trained, self.mesh.gradient, _sparse_parameters(self._model)
            )
        if self.mesh.gradient.size == 1:
            return GradReducer(trained, self.mesh.gradient)
        order = ParameterOrder.last_to_first(len(trained))
        prefix = f"{self.phase}:" if self.phase else ""
        is_large = sum(parameter.nbytes for parameter in trained) > FIRST_BUCKET_BYTES
        if self.may_overlap and self.mesh.gradient.overlaps and is_large:
            by_id = {id(parameter): name for name, parameter in self._model.named_parameters()}
            names = [prefix + by_id.get(id(parameter), "") for parameter in trained]
            if self._arrival_order.keys() >= set(names):
                order = ParameterOrder.from_arrival(names, self._arrival_order)
            else:
                order = ParameterOrder.last_to_first(len(trained), watched=True)
                self.phase_gradients.unordered_names = names
        return BucketedReducer(trained, self.mesh.gradient, _sparse_parameters(self._model), order)

    def _all_reduce_arrival(self) -> None:
        """Agree on the order in which backward produces the gradients. This is a collective.

        The ranks adopt the longest order that any of them has observed.
        """
        longest = self.mesh.gradient.all_reduce_object(
            self._reducer.arrivals(), partial(max, key=len)
        )
        names = self.phase_gradients.unordered_names
        positions = {names[index]: position for position, index in enumerate(longest)}
        self.phase_gradients.observed_order = dict.fromkeys(names) | positions

    def _with_loss(self, rank_status: RankStatus) -> RankStatus:
        """Return `rank_status` with the total loss and loss weight of this rank's microbatches.

        If a loss-weighting check that was registered with `defer_check` fails, or a loss weight is
        not positive and finite, return instead a `RankStatus` that asks all ranks to run the step
        again.
        """
        self._loss_totals = [
            (float(weight), float(loss) * float(weight)) for weight, loss in self._microbatch_losses
        ]
        status_flags, weight, loss = rank_status.flags, 0.0, 0.0
        if self._deferred_checks and not all(holds() for holds in self._deferred_checks):
            return RankStatus(status_flags | flags.REPLAN)
        for microbatch_weight, total in self._loss_totals:
            # A loss weight of 0 should have left the microbatch out, and others here are invalid.
            if not 0 < microbatch_weight < math.inf:
                return RankStatus(status_flags | flags.RETRY)
            weight, loss = weight + microbatch_weight, loss + total
        return RankStatus(status_flags, weight, loss, rank_status.samples, rank_status.fingerprint)

    def _count_once(self, rank_status: RankStatus) -> RankStatus:
        """Return this rank's term of the step status, in which context and tensor peers count once.

        This is a collective of those peers.
        """
        tolerance = _PEER_TOLERANCE if self._is_on_host else _PEER_TOLERANCE_ON_DEVICES
        shared = self.mesh.peer_sync.all_reduce_status(rank_status, tolerance)
        if self.mesh.context.rank == 0:
            return shared
        return RankStatus(shared.flags, fingerprint=shared.fingerprint)

    def _gradient_weight(self, status: StepStatus) -> float:
        """Return the divisor that turns this rank's summed gradients into a mean.

        That is the total loss weight, by default the number of samples, behind those gradients.
        """
        return status.weight

    def apply_gradients(self, peers: Peers) -> None:
        """Step the optimizers on the reduced and clipped gradients, through the strategy."""
        self._strategy.update(peers)


class LocalUpdateDataParallel(DataParallel):
    """Skips the gradient all-reduce, for a strategy in which each rank uses its own gradients."""

    def _with_loss(self, rank_status: RankStatus) -> RankStatus:
        # No all-reduce would show the others that this rank's gradient is not finite.
        if rank_status.weight and not math.isfinite(self._norm or 0.0):
            rank_status = rank_status._replace(flags=rank_status.flags | flags.NONFINITE)
        return super()._with_loss(rank_status)

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        return GradReducer(trained, self.mesh.gradient)

    def all_reduce_changed_norm(self) -> float:
        norm = self._reducer.adopt_gradients()
        return math.nan if self.mesh.gradient.all_reduce_any(not math.isfinite(norm)) else norm

    def _gradient_weight(self, status: StepStatus) -> float:
        return sum(weight for weight, _ in self._loss_totals) or 1.0


def broadcast_model(mesh: Mesh, layout: ModelLayout) -> None:
    """Broadcast rank 0's model buffers, and those of its parameters that are not sharded.

    FSDP makes the other parameters equal on all ranks before it shards them.
    """
    model = layout.model
    tensors = [
        *(p for p in model.parameters() if not layout.is_parameter_sharded(p)),
        *model.buffers(),
    ]
    mesh.world.broadcast_from_owners(
        {0: [tensor.detach() for tensor in tensors if tensor.layout == torch.strided]}
    )
    mesh.world.confirm_collectives()


def _larger_norm(first: float, second: float) -> float:
    """Return the larger of two norms, or NaN if either is NaN."""
    return second if math.isnan(second) or second > first else first


def _sparse_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the embedding weights that get sparse gradients."""
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(embedding.weight) for embedding in embeddings if embedding.sparse}
