"""Reduces and applies a step's gradients for a model that FSDP has sharded."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer.distributed import step_status as flags
from raytrainer.distributed.data_parallel import ReducedGradient
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.grad_all_reduce import GradReducer
from raytrainer.distributed.sharded_data_parallel import ShardedDataParallel
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar


class FullyShardedDataParallel(ShardedDataParallel):
    """Trains a sharded model, whose backward passes reduce-scatter the gradients to the shards."""

    may_overlap = False  # The backward pass has collectives of its own, in no fixed order.

    @property
    def fsdp(self) -> ShardedModel:
        """Return the layout that holds FSDP's shards."""
        assert isinstance(self.layout, ShardedModel)
        return self.layout

    def run_backward(self, backward: Callable[[], Any], last: bool, is_plain: bool) -> None:
        if not self.fsdp.is_sharded:
            super().run_backward(backward, last, is_plain)
            return
        with self.fsdp.backward(without=self.phase_gradients.foreign):
            super().run_backward(backward, last, is_plain)

    def begin_passes(self) -> None:
        if self.fsdp.is_sharded:
            self.fsdp.begin_passes(self.phase)

    def end_passes(self) -> None:
        if self.fsdp.is_sharded:
            self.fsdp.end_passes()

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        if self.fsdp.is_sharded:
            return _ShardReducer(trained, self.fsdp)
        return super().make_reducer(trained)

    def update(self, gradient: ReducedGradient, clip_norm: float | None, step: int) -> None:
        super().update(gradient, clip_norm, step)
        self.fsdp.commit_passes()

    def skip(self, gradient: ReducedGradient) -> None:
        super().skip(gradient)
        self.fsdp.commit_passes()


class _PhaseSummary(NamedTuple):
    """Holds what one or more ranks send in the one host exchange of a quiet step.

    Attributes:
        status: The ranks' losses and failure flags.
        squares: The squared norm of their shards of the gradient.
        dense: A bit for each parameter that is not sharded, and has a dense gradient on any rank.
    """

    status: StepStatus
    squares: float
    dense: int

    def merge(self, higher: _PhaseSummary) -> _PhaseSummary:
        """Return the summary of these ranks together with some higher ranks."""
        return _PhaseSummary(
            self.status.merge(higher.status),
            self.squares + higher.squares,
            self.dense | higher.dense,
        )


class _ShardReducer(GradReducer):
    """Exchanges the step status under FSDP, and completes the reduce-scattered gradients.

    After the status it all-reduces, on the device, the shards' gradients across the replicas of
    hybrid sharding, and the gradients of the parameters that are not sharded across all ranks.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], layout: ShardedModel) -> None:
        super().__init__(parameters, layout.mesh.gradient)
        self._layout, self._mesh = layout, layout.mesh
        self._sharded = [p for p in parameters if layout.is_parameter_sharded(p)]
        self._replicated = GradReducer(
            [p for p in parameters if not layout.is_parameter_sharded(p)], layout.mesh.gradient
        )

    def begin(self) -> None:
        super().begin()
        self._replicated.begin()

    def start_all_reduce(self, rank_status: RankStatus) -> Number | None:
        return None

    def all_reduce_status(
        self, rank_status: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        gradients = [p.grad for p in self._replicated.parameters]
        dense = sum(1 << n for n, g in enumerate(gradients) if g is not None and not g.is_sparse)
        if any(g is not None and g.is_sparse for g in gradients):
            rank_status = rank_status._replace(flags=rank_status.flags | flags.UNBUCKETED)
        status = StepStatus.of_rank(self._group.rank, rank_status)

        def summarize(shards: dict[int, torch.Tensor]) -> _PhaseSummary:
            self.tensors = [shards[id(p)] for p in self._sharded if id(p) in shards]
            is_complete = self._mesh.replicate.size == 1
            return _PhaseSummary(status, float(self.norm()) ** 2 if is_complete else 0.0, dense)

        self._summary = self._layout.all_reduce_after_passes(summarize, _PhaseSummary.merge)
        return self._summary.status

    def finish_all_reduce(self, status: StepStatus) -> None:
        self.tensors = [p.grad for p in self._sharded if p.grad is not None]
        if self._mesh.replicate.size > 1:
            self._mesh.replicate.all_reduce_coalesced(self.tensors)
        self._all_reduce_replicated(status)

    def all_reduce_norm(self) -> float:
        replicated = self._replicated.norm() if self._replicated.tensors else 0.0
        squares = self._summary.squares
        if self._mesh.replicate.size > 1:
            norm = self.norm()
            local = (
                norm.tensor
                if isinstance(norm, DeferredScalar)
                else torch.tensor(norm, dtype=torch.float64)
            )
            self._mesh.shard.all_reduce(total := local.square().reshape(1))
            squares = float(defer_scalar(total))
        return math.sqrt(squares + float(replicated) ** 2)

    def adopt_gradients(self) -> float:
        self.tensors = [p.grad for p in self._sharded if p.grad is not None]
        squares = self._mesh.shard.all_reduce_object(float(self.norm()) ** 2, operator.add)
        return math.sqrt(squares + self._replicated.adopt_gradients() ** 2)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self._replicated.scale(factor)

    def _all_reduce_replicated(self, status: StepStatus) -> None:
        """Sum the gradients of the parameters that are not sharded."""
        sparse, dense = [], []
        for index, parameter in enumerate(self._replicated.parameters):
            if parameter.grad is not None and parameter.grad.is_sparse:
                sparse.append((index, parameter.grad))
                parameter.grad = None
            if self._summary.dense >> index & 1:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dense.append(parameter.grad)
        self._group.all_reduce_coalesced(dense)
        self._replicated.tensors = dense
        if status.flags & flags.UNBUCKETED:
            self._replicated.all_reduce_unbucketed(status, sparse)
