"""Merges the ranks' metric states, for training and for validation metrics."""

from __future__ import annotations

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.state_transfer import broadcast_state
from raytrainer.metrics.accumulator import ComputedMetrics, MetricAccumulator, MetricMemory
from raytrainer.train.error_sync import ErrorSync


def all_reduce_metrics(
    mesh: Mesh,
    error_sync: ErrorSync,
    accumulator: MetricAccumulator,
    prefix: str,
    memory: MetricMemory,
) -> ComputedMetrics:
    """Merge all ranks' metric states on rank 0, compute the metrics, and return them on all ranks.

    This is a collective. If a metric raises, all ranks do. `memory` has the attributes that metrics
    carry over from earlier computations, such as a best value so far.
    """
    group, aggregator, is_root = mesh.data, accumulator.aggregator, mesh.data.rank == 0
    if not accumulator.replicated and group.size > 1:
        aggregator.enforce_size_limit(group.all_gather_object(aggregator.store.sizes))
        local_state = None if is_root else aggregator.state_dict()
        for rank in range(1, group.size):
            state = broadcast_state(group, local_state, rank, is_root)
            if is_root:
                aggregator.merge(state)
    local_shares = accumulator.state_dict()
    shares_by_rank = [
        broadcast_state(group, local_shares, rank, is_root) for rank in range(group.size)
    ]
    shares = (share for rank_shares in shares_by_rank for share in rank_shares)
    return error_sync.broadcast_result(
        lambda: accumulator.compute(list(shares), prefix, memory), "in a metric"
    )
