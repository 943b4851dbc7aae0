"""Reduces and applies a step's gradients for a model that FSDP has sharded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.grad_all_reduce import GradReducer
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.distributed.strategy import Peers, optimized_parameters
from raytrainer.utils.deferred_scalar import Number


class FullyShardedDataParallel(DataParallel):
    """Trains a sharded model, whose backward passes reduce-scatter the gradients to the shards."""

    layout: ShardedModel
    shards_optimizer_state = True
    may_overlap = False  # The backward pass has collectives of its own, in no fixed order.
    # The phases whose optimizer state has been found shardable.
    _checked_phases: frozenset[int] = frozenset()

    @property
    def survives_worker_loss(self) -> bool:
        return False

    def saves(self, parameter: torch.Tensor) -> bool:
        if self.layout.is_parameter_sharded(parameter):
            return self.mesh.replicate.rank == 0
        return super().saves(parameter)

    def run_backward(self, backward: Callable[[], Any], last: bool, is_plain: bool) -> None:
        if not self.layout.is_sharded:
            super().run_backward(backward, last, is_plain)
            return
        with self.layout.backward(without=self.phase_gradients.foreign):
            super().run_backward(backward, last, is_plain)

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        replicated = super().make_reducer(
            [p for p in trained if not self.layout.is_parameter_sharded(p)]
        )
        if not self.layout.is_sharded:
            return replicated
        return _ShardReducer(
            [p for p in trained if self.layout.is_parameter_sharded(p)], self, replicated
        )

    def apply_gradients(self, peers: Peers) -> None:
        super().apply_gradients(peers)
        # An optimizer may treat large tensors unlike those it was tried on.
        if self.phase not in self._checked_phases:
            self._checked_phases |= {self.phase}
            for optimizer in peers.optimizers:
                for parameter in optimized_parameters([optimizer]):
                    self.layout.wrap_shards(
                        parameter, getattr(optimizer, "state", {}).get(parameter)
                    )


class _ShardReducer(GradReducer):
    """All-reduces FSDP's reduce-scattered gradients across the replicas of hybrid sharding.

    It delegates to `replicated`, another `GradReducer`, for the parameters that are not sharded and
    for the exchange of the ranks' losses and failure flags.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        parallel: FullyShardedDataParallel,
        replicated: GradReducer,
    ) -> None:
        super().__init__(parameters, parallel.mesh.data)
        self._layout, self._replicated = parallel.layout, replicated

    @property
    def has_retained_gradients(self) -> bool:
        return self._replicated.has_retained_gradients

    def begin(self) -> None:
        super().begin()
        self._replicated.begin()

    def start_all_reduce(self, rank_status: RankStatus) -> Number | None:
        self._replicated.start_all_reduce(rank_status)
        self._layout.wait_for_device()
        return None

    def all_reduce_status(
        self, rank_status: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        return self._replicated.all_reduce_status(rank_status, totals)

    def finish_all_reduce(self, status: StepStatus) -> None:
        self._replicated.finish_all_reduce(status)
        if (replicate := self._layout.mesh.replicate).size > 1:
            used_by_rank = replicate.all_gather_object(
                [p.grad is not None for p in self.parameters]
            )
            for parameter, *used in zip(self.parameters, *used_by_rank, strict=True):
                if any(used) and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            replicate.all_reduce_coalesced([p.grad for p in self.parameters if p.grad is not None])
            # After this wait, the all-gather of the norm confirms that the all-reduce completed.
            self._layout.wait_for_device()
        self.tensors = [p.grad for p in self.parameters if p.grad is not None]

    def all_reduce_norm(self) -> float:
        contributes = self._layout.mesh.replicate.rank == 0 and self.tensors
        squares = self._group.all_gather_object(float(self.norm()) ** 2 if contributes else 0.0)
        return math.sqrt(sum(squares) + float(self._replicated.norm()) ** 2)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self._replicated.scale(factor)

    def clone_gradients(self) -> None:
        self._replicated.clone_gradients()

    def close(self) -> None:
        super().close()
        self._replicated.close()
