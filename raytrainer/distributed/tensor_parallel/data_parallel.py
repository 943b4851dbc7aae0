"""Completes a step's gradients, and their norm, for a model whose layers are split."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from raytrainer.distributed.fsdp.data_parallel import FullyShardedDataParallel
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.grad_all_reduce import GradReducer
from raytrainer.distributed.sharded_data_parallel import ShardedDataParallel
from raytrainer.distributed.step_status import StepStatus
from raytrainer.distributed.tensor_parallel.model import TensorParallelModel


class DDPWithTensorPeers(ShardedDataParallel):
    """Trains a model whose layers are split over tensor peers.

    The gradients of each slice are reduced as without tensor parallelism. Of a parameter that is
    not split, every peer then still has only a part of the gradient, and so they sum those.
    """

    layout: TensorParallelModel

    def run_backward(self, backward: Callable[[], Any], last: bool, is_plain: bool) -> None:
        def with_whole_weights() -> None:
            with self.layout.recomputing():
                backward()

        super().run_backward(with_whole_weights, last, is_plain)

    def finish_all_reduce(self, status: StepStatus) -> float:
        self._reducer.finish_all_reduce(status)
        unsplit = (p for p in self._reducer.parameters if not self.layout.is_parameter_split(p))
        self.mesh.tensor.all_reduce_coalesced([p.grad for p in unsplit if p.grad is not None])
        return self._all_reduce_norm()

    def all_reduce_changed_norm(self) -> float:
        self._reducer.adopt_gradients()
        return self._all_reduce_norm()

    def _all_reduce_norm(self) -> float:
        """Return the norm of the whole model's gradient, in which each element counts once."""
        counted = list(filter(self.layout.holds_first_copy, self._reducer.parameters))
        squares = GradReducer(counted, self.mesh.world).adopt_gradients() ** 2
        return math.sqrt(self.mesh.world.all_reduce_object(squares, operator.add))


class FSDPWithTensorPeers(DDPWithTensorPeers, FullyShardedDataParallel):
    """Trains a model whose layers are split over tensor peers, and then sharded by FSDP."""

    @property
    def fsdp(self) -> ShardedModel:
        assert isinstance(self.layout.inner, ShardedModel)
        return self.layout.inner
