"""For a strategy that does not share gradients: each worker updates from its own samples.

How parameters and gradients lie over one generation's workers: the seam that the step uses.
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
from raytrainer.distributed.buffers import BufferTracker, StepBufferTracker
from raytrainer.distributed.deterministic_all_reduce import DeterministicReducer
from raytrainer.distributed.grad_all_reduce import (
    FIRST_BYTES,
    BucketedReducer,
    GradReducer,
    ParameterOrder,
)
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.distributed.strategy import Peers, Strategy, optimized
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import fingerprint

Backward = Callable[[torch.Tensor], Any]


class ReducedGradient(NamedTuple):
    """What all workers know of a step once its gradients are summed."""

    weight: float = 0.0
    total: float = math.nan  # The loss times the weight.
    norm: float = math.nan
    factor: float = 1.0  # From the sums to the mean gradient.

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else math.nan


@dataclass
class PhaseGradients:
    """Holds one phase's gradient reducer, and what its layout depends on."""

    sums: GradReducer
    ids: list[int] | None = None
    untrained: list[nn.Parameter] = field(default_factory=list)
    foreign: list[nn.Parameter] = field(default_factory=list)  # Those that other phases train.
    unplaced: list[str] = field(default_factory=list)  # Its keys, until `arrival` has them.
    placed: dict[str, int | None] = field(default_factory=dict)


class DataParallel:
    """As it stands, every worker holds everything, and `strategy` updates it.

    Each phase of a step calls `begin`, `backward` and `end_piece` for each piece, and then
    `all_reduce_status`. If all have done their part it calls `all_reduce_gradients`, and then
    `update` or `skip`.

    `phases` has each one's optimizers. `arrival` is the run's table of the order in which
    gradients come. The first update fills it.
    """

    spreads_state = False  # No worker has all of the optimizer's.
    may_overlap = True  # Buckets may leave during the backward pass.
    defers_buckets = False  # For now they may not, since that pass has other collectives.

    def __init__(
        self,
        mesh: Mesh,
        sharding: ModelLayout,
        phases: Sequence[Sequence[Optimizer]],
        strategy: Strategy,
        *,
        deterministic: bool,
        arrival: dict[str, int | None],
    ) -> None:
        self.mesh, self.sharding = mesh, sharding
        self._model, self._phases, self._strategy = sharding.model, phases, strategy
        self._deterministic, self._arrival = deterministic, arrival
        # So that one wait covers the buffers too.
        self._shares_early = not accelerator_for(sharding.device).on_host
        self._layouts = [PhaseGradients(GradReducer([], mesh.data)) for _ in phases]
        self._turn_to(0)
        self._switches: list[tuple[nn.Parameter, bool]] = []  # Other phases', as this one began.
        self._pieces: list[tuple[Number, Number]] = []  # Each one's weight and loss.
        self._assumptions: list[Callable[[], bool]] = []
        self._totals: list[tuple[float, float]] = []
        self._norm: float | None = None
        self._copies_out = False  # The user's code has kept a gradient, and may well do so again.

    @property
    def survives_loss(self) -> bool:
        """Whether each worker holds all the state after every step."""
        return self._strategy.replicated

    def owns(self, parameter: torch.Tensor) -> bool:
        """Whether this worker holds the optimizer's state for `parameter`."""
        return True

    def saves(self, parameter: torch.Tensor) -> bool:
        """Whether that state goes into a checkpoint from this worker."""
        return self.mesh.world.rank == 0

    @property
    def is_laid_out(self) -> bool:
        return self._trained_ids() == self.phase_gradients.ids and not self._sums.is_kept

    def sync_layout(self) -> list[str]:
        """Make room for the trained parameters' gradients, and return their names. All call it."""
        self.close()
        # The old buckets go before the new ones come.
        self._layouts = [PhaseGradients(GradReducer([], self.mesh.data)) for _ in self._phases]
        return [
            name for phase in range(len(self._phases)) for name in self._sync_phase_layout(phase)
        ]

    def begin(self, phase: int) -> None:
        self._turn_to(phase)
        self._sums.begin()
        self._copies_out |= self._sums.is_kept
        self._pieces, self._assumptions = [], []
        for parameter in self.phase_gradients.untrained:
            parameter.grad = None
        self._switches = [(each, each.requires_grad) for each in self.phase_gradients.foreign]

    def forwarding(self) -> AbstractContextManager[None]:
        """Around a piece's forward pass."""
        return self._sums.forwarding()

    def backward(
        self, loss: torch.Tensor, weight: Number, *, scale: float, last: bool, run: Backward
    ) -> None:
        """Add a loss's gradient, times `weight` and `scale`. `run` is the learner's backward."""
        loss = loss.float() if loss.itemsize < 4 else loss
        self._pieces.append((weight, defer_scalar(loss)))
        if isinstance(weight, DeferredScalar):
            self.carry(loss * (weight.tensor * scale).to(loss), last=last, run=run)
        elif run is torch.Tensor.backward:  # Two operations fewer than with a product.
            self.run_backward(
                partial(loss.backward, torch.full_like(loss, weight * scale)), last, True
            )
        else:
            self.carry(loss if weight * scale == 1 else loss * (weight * scale), last=last, run=run)

    def carry(self, value: torch.Tensor, *, last: bool, run: Backward) -> None:
        """Add the gradient of a value that is scaled already, and counts as no loss."""
        self.run_backward(partial(run, value), last, run is torch.Tensor.backward)

    def assume(self, holds: Callable[[], bool]) -> None:
        """Check `holds` after the step's wait for the device, and flag `REPLAN` if it fails."""
        self._assumptions.append(holds)

    def end_piece(self, piece: Microbatch, *, counts: bool) -> None:
        self._sums.after_piece(piece, counts)

    def all_reduce_status(self, ballot: RankStatus, buffers: StepBufferTracker) -> StepStatus:
        """Every worker calls this once for each `begin`, whatever became of its pieces.

        The vote comes after the step's one wait for the device. A worker whose group was aborted
        by then casts none, so a whole vote proves that no sum was cut short on any worker.
        """
        self._leave_others_as_they_were()
        ballot = ballot._replace(weight=len(self._pieces))
        stirred = buffers.stirred()
        norm = self._sums.start_all_reduce(
            ballot
        )  # First, since workers differ in what has left already.
        if self._shares_early and buffers and self.mesh.data.size > 1:
            self._broadcast_from_first(
                buffers, StepStatus(self.mesh.data.all_gather_object(ballot))
            )
        self._norm = None if norm is None else float(norm)
        self.mesh.data.mark_device_synchronized()
        if float(stirred):
            ballot = ballot._replace(flags=ballot.flags | flags.STIRRED)
        return self._sums.all_reduce_status(self._filled(ballot), self._totals)

    def all_reduce_gradients(self, vote: StepStatus, scale: float) -> ReducedGradient:
        if not vote.weight:
            return ReducedGradient()
        self._sums.finish_all_reduce(vote)
        if (norm := self._norm) is None or vote.flags & flags.STRAYS:
            norm = self._sums.all_reduce_norm()
        if self.phase_gradients.unplaced:
            self._all_gather_arrival()
        factor = 1 / scale / self._weight_in_sums(vote)
        norm = math.nan if vote.flags & flags.NONFINITE else norm
        return ReducedGradient(vote.weight, vote.loss, norm * factor, factor)

    def broadcast_buffers(self, buffers: StepBufferTracker, vote: StepStatus) -> None:
        """Before the update. Afterwards all workers have the same."""
        if not self._shares_early and buffers:
            self._broadcast_from_first(buffers, vote)
        if vote.flags & flags.STIRRED:
            changed = sorted(
                {
                    index
                    for own in self.mesh.data.all_gather_object(buffers.changed())
                    for index in own
                }
            )
            self._broadcast_from_first(buffers.resting(changed), vote, flags.STIRRED)
            self.mesh.data.confirm_collectives()
            buffers.wake(changed)

    def update(self, gradient: ReducedGradient, clip_norm: float | None, step: int) -> None:
        clip = 1.0 if clip_norm is None else min(clip_norm / (gradient.norm + 1e-6), 1.0)
        self._scale(gradient.factor * clip)
        self.apply_gradients(Peers(self.mesh.data, self._model, self._phases[self.phase], step))
        if (
            self.mesh.data.unconfirmed and self.survives_loss
        ):  # Else a loss discards this state anyway.
            self.mesh.data.confirm_collectives()
        if (layout := self.phase_gradients).placed:
            self._arrival.update(layout.placed)
            layout.placed, layout.ids = {}, None

    def skip(self, gradient: ReducedGradient) -> None:
        """Leave the mean gradient in place for the hooks, without applying it."""
        self._scale(gradient.factor)

    def sync_weights(self, step: int) -> None:
        """Give all workers the same weights, before validating, saving and parting."""
        self._strategy.agree(Peers(self.mesh.data, self._model, self._optimizers, step))
        self.mesh.data.confirm_collectives()

    def close(self) -> None:
        self._leave_others_as_they_were()
        for layout in self._layouts:
            layout.sums.close()

    @property
    def _optimizers(self) -> list[Optimizer]:
        return [optimizer for own in self._phases for optimizer in own]

    def _turn_to(self, phase: int) -> None:
        self.phase, self.phase_gradients = phase, self._layouts[phase]
        self._sums = self.phase_gradients.sums

    def _sync_phase_layout(self, phase: int) -> list[str]:
        self._turn_to(phase)
        layout, own = self.phase_gradients, optimized(self._phases[phase])
        layout.ids, members = self._trained_ids(), set(map(id, own))
        layout.foreign = [p for p in optimized(self._optimizers) if id(p) not in members]
        chosen, named = set(layout.ids), dict(self._model.named_parameters())
        layout.untrained = [p for p in named.values() if id(p) not in chosen and p.requires_grad]
        names = sorted(name for name, parameter in named.items() if id(parameter) in chosen)
        if len(set(self.mesh.data.all_gather_object(fingerprint(names)))) > 1:
            raise ConfigError("The workers train different parameters: freeze the same on all")
        self._sums = layout.sums = self.make_reducer([p for p in own if p.requires_grad])
        return names

    def _scale(self, factor: float) -> None:
        self._sums.scale(factor)
        if self._copies_out:
            self._sums.copy_out()

    def run_backward(self, backward: Callable[[], Any], last: bool, plain: bool) -> None:
        """Run a backward pass. It is `plain` unless the learner has a `backward` of its own."""
        self._sums.before_backward(last and not self.defers_buckets, plain)
        backward()

    def _leave_others_as_they_were(self) -> None:
        """A phase may freeze another's parameters, on those workers that have a piece."""
        for parameter, trained in self._switches:
            parameter.grad, parameter.requires_grad = None, trained
        self._switches = []

    def _trained_ids(self) -> list[int]:
        return [
            id(parameter)
            for optimizer in self._phases[self.phase]
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        ]

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        """Build what all-reduces these parameters' gradients. This is a collective."""
        if self._deterministic:
            return DeterministicReducer(trained, self.mesh.data, _sparse_parameters(self._model))
        if self.mesh.data.size == 1:
            return GradReducer(trained, self.mesh.data)
        order, prefix = ParameterOrder.plain(len(trained)), f"{self.phase}:" if self.phase else ""
        large = sum(parameter.nbytes for parameter in trained) > FIRST_BYTES
        if self.may_overlap and self.mesh.data.overlaps and large:
            by_id = {id(parameter): name for name, parameter in self._model.named_parameters()}
            names = [prefix + by_id.get(id(parameter), "") for parameter in trained]
            if self._arrival.keys() >= set(names):
                order = ParameterOrder.learnt(names, self._arrival)
            else:
                order, self.phase_gradients.unplaced = (
                    ParameterOrder.plain(len(trained), watched=True),
                    names,
                )
        return BucketedReducer(trained, self.mesh.data, _sparse_parameters(self._model), order)

    def _all_gather_arrival(self) -> None:
        seen = max(self.mesh.data.all_gather_object(self._sums.arrivals()), key=len)
        names = self.phase_gradients.unplaced
        places = {names[index]: place for place, index in enumerate(seen)}
        self.phase_gradients.placed = dict.fromkeys(names) | places

    def _filled(self, ballot: RankStatus) -> RankStatus:
        """With the numbers that have been read by now."""
        self._totals = [
            (float(weight), float(loss) * float(weight)) for weight, loss in self._pieces
        ]
        found, weight, loss = ballot.flags, 0.0, 0.0
        if self._assumptions and not all(holds() for holds in self._assumptions):
            return RankStatus(found | flags.REPLAN)
        for own, total in self._totals:
            if not 0 < own < math.inf:  # That piece should have been left out, or refused.
                return RankStatus(found | flags.AGAIN)
            weight, loss = weight + own, loss + total
        return RankStatus(found, weight, loss, ballot.samples, ballot.fingerprint)

    def _broadcast_from_first(
        self, buffers: BufferTracker, vote: StepStatus, reshaped: int = flags.RESHAPED
    ) -> None:
        """The buffers of the first worker that has a piece win, and all take them."""
        if self.mesh.data.size > 1 and vote.weight and not vote.flags & flags.DROPPED:
            first = next(rank for rank, ballot in enumerate(vote.ballots) if ballot.weight)
            first = 0 if self._deterministic else first
            if vote.flags & reshaped:
                buffers.reshape(self.mesh.data.broadcast_object(buffers.forms(), first))
            self.mesh.data.broadcast_from_owners({first: buffers.tensors()})

    def _weight_in_sums(self, vote: StepStatus) -> float:
        return vote.weight

    def apply_gradients(self, peers: Peers) -> None:
        """Step the optimizers on the reduced and clipped gradients, through the strategy."""
        self._strategy.update(peers)


def broadcast_model(mesh: Mesh, sharding: ModelLayout) -> None:
    """Give every worker the weights of worker 0. Split ones had them before they were split."""
    model = sharding.model
    tensors = [*(p for p in model.parameters() if not sharding.splits(p)), *model.buffers()]
    mesh.data.broadcast_from_owners(
        {0: [each.detach() for each in tensors if each.layout == torch.strided]}
    )
    mesh.data.confirm_collectives()


def _sparse_parameters(model: nn.Module) -> set[int]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight) for table in tables if table.sparse}


class LocalGradients(DataParallel):
    def _filled(self, ballot: RankStatus) -> RankStatus:
        # No sum would show the others that this worker's gradient is not finite.
        if ballot.weight and not math.isfinite(self._norm or 0.0):
            ballot = ballot._replace(flags=ballot.flags | flags.NONFINITE)
        return super()._filled(ballot)

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        return GradReducer(trained, self.mesh.data)

    def _weight_in_sums(self, vote: StepStatus) -> float:
        return vote.ballots[self.mesh.data.rank].weight or 1.0
