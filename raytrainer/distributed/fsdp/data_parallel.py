"""The step's seam, for a sharded model."""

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
from raytrainer.distributed.strategy import Peers, optimized
from raytrainer.utils.deferred_scalar import Number


class FullyShardedDataParallel(DataParallel):
    """Each piece's backward pass leaves the sums with the workers whose rows they are."""

    sharding: ShardedModel
    spreads_state = True
    may_overlap = False  # The backward pass has collectives of its own, in no fixed order.
    _checked: frozenset[int] = frozenset()  # Phases.

    @property
    def survives_loss(self) -> bool:
        return False

    def saves(self, parameter: torch.Tensor) -> bool:
        if self.sharding.splits(parameter):
            return self.mesh.replicate.rank == 0
        return super().saves(parameter)

    def run_backward(self, backward: Callable[[], Any], last: bool, plain: bool) -> None:
        if not self.sharding.is_split:
            super().run_backward(backward, last, plain)
            return
        with self.sharding.backward(without=self.phase_gradients.foreign):
            super().run_backward(backward, last, plain)

    def make_reducer(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        whole = super().make_reducer([p for p in trained if not self.sharding.splits(p)])
        if not self.sharding.is_split:
            return whole
        return _ShardReducer([p for p in trained if self.sharding.splits(p)], self, whole)

    def apply_gradients(self, peers: Peers) -> None:
        super().apply_gradients(peers)
        # An optimizer may treat large tensors unlike those it was tried on.
        if self.phase not in self._checked:
            self._checked |= {self.phase}
            for optimizer in peers.optimizers:
                for parameter in optimized([optimizer]):
                    self.sharding.marked(parameter, getattr(optimizer, "state", {}).get(parameter))


class _ShardReducer(GradReducer):
    """`whole` sums the gradients of the parameters that are not split, and takes the vote."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        parallel: FullyShardedDataParallel,
        whole: GradReducer,
    ) -> None:
        super().__init__(parameters, parallel.mesh.data)
        self._sharding, self._whole = parallel.sharding, whole

    @property
    def is_kept(self) -> bool:
        return self._whole.is_kept

    def begin(self) -> None:
        super().begin()
        self._whole.begin()

    def start_all_reduce(self, ballot: RankStatus) -> Number | None:
        self._whole.start_all_reduce(ballot)
        self._sharding.wait()
        return None

    def all_reduce_status(
        self, ballot: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        return self._whole.all_reduce_status(ballot, totals)

    def finish_all_reduce(self, vote: StepStatus) -> None:
        self._whole.finish_all_reduce(vote)
        if (replicate := self._sharding.mesh.replicate).size > 1:
            everyones = replicate.all_gather_object([p.grad is not None for p in self.parameters])
            for parameter, *used in zip(self.parameters, *everyones, strict=True):
                if any(used) and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            replicate.all_reduce_coalesced([p.grad for p in self.parameters if p.grad is not None])
            self._sharding.wait()  # The norm's exchange is then the proof.
        self.tensors = [p.grad for p in self.parameters if p.grad is not None]

    def all_reduce_norm(self) -> float:
        counts = self._sharding.mesh.replicate.rank == 0 and self.tensors
        squares = self._group.all_gather_object(float(self.norm()) ** 2 if counts else 0.0)
        return math.sqrt(sum(squares) + float(self._whole.norm()) ** 2)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self._whole.scale(factor)

    def copy_out(self) -> None:
        self._whole.copy_out()

    def close(self) -> None:
        super().close()
        self._whole.close()
