"""Merges the ranks' metric states, for training and for validation metrics."""

from __future__ import annotations

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.state_transfer import gather_state
from raytrainer.metrics.accumulator import ComputedMetrics, MetricAccumulator, MetricMemory
from raytrainer.metrics.output_store import StoreSizes
from raytrainer.train.error_sync import ErrorSync

IN_A_METRIC = "in a metric"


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
    group, aggregator, totals = mesh.data, accumulator.aggregator, None
    if not accumulator.replicated and group.size > 1:
        sizes = group.all_reduce_object(StoreSizes.of(aggregator.store), StoreSizes.merge)
        aggregator.enforce_size_limit(sizes)
        totals = aggregator.state_dict() if group.rank else None
    shares = []
    for rank_totals, rank_shares in gather_state(group, (totals, accumulator.state_dict())):
        if rank_totals is not None:
            aggregator.merge(rank_totals)
        shares += rank_shares
    return error_sync.broadcast_result(
        lambda: accumulator.compute(shares, prefix, memory), IN_A_METRIC, unsharded=True
    )
