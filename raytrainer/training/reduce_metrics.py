"""Brings every rank's part of a split's metrics to rank 0, which computes them for all."""

from __future__ import annotations

from raytrainer.comm.group import ProcessGroup
from raytrainer.metrics.tally import ComputedMetrics, Memory, MetricAccumulator
from raytrainer.training.faults import ErrorSync


def reduce_metrics(
    group: ProcessGroup, faults: ErrorSync, tally: MetricAccumulator, prefix: str, memory: Memory
) -> ComputedMetrics:
    """Return the values on every rank. It is a collective, and all raise if a metric does."""
    ledger, is_root = tally.ledger, group.rank == 0
    if not tally.replicated and group.size > 1:
        ledger.fit_limit(group.gather(ledger.store.sizes))
        own = None if is_root else ledger.state_dict()
        for rank in range(1, group.size):
            state = group.spread(own, rank, is_root)
            if is_root:
                ledger.merge(state)
    own_shares = tally.state_dict()
    held = [group.spread(own_shares, rank, is_root) for rank in range(group.size)]
    shares = (share for each in held for share in each)
    return faults.on_first(lambda: tally.compute(list(shares), prefix, memory), "in a metric")
