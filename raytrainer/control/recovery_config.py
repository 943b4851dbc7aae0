"""Defines the fault tolerance settings, and detects hung workers from their heartbeats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrainer.control.coordinator import WorkerHealth
from raytrainer.control.pending_actions import Every
from raytrainer.utils import validation

# These activities of a worker last as long as the slowest worker makes them.
COLLECTIVE_ACTIVITIES = ("connecting", "exchanging")


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Configures fault tolerance: how long to wait for workers and how often to replace them.

    Args:
        max_failures: The number of lost workers to recover from without a new step in between.
        stall_seconds: A worker that is silent or stuck for this long is replaced.
        start_seconds: How long to wait for workers to be placed, to start and to build the model.
        exact_streams: Whether a stream whose own saved position proves lossy is read again from its
            start, so that it resumes exactly.
        spare_every: How often state that only one worker holds is replicated to another worker's
            memory. `None` turns replication off.
    """

    max_failures: int = 3
    stall_seconds: float = 600
    start_seconds: float = 600
    exact_streams: bool = True
    spare_every: Every | None = Every(seconds=30)  # noqa: RUF009 - it is frozen.

    def __post_init__(self) -> None:
        validation.check_integer("Recovery.max_failures", self.max_failures, 0)
        validation.check_positive("Recovery.stall_seconds", self.stall_seconds)
        validation.check_positive("Recovery.start_seconds", self.start_seconds)
        validation.check_choice("Recovery.exact_streams", self.exact_streams, (False, True))
        validation.check_instance(
            "Recovery.spare_every", self.spare_every, (Every, type(None)), "rt.Every(...) or None"
        )


def heartbeat_interval(workers: int, stall_seconds: float) -> float:
    """Return the seconds between two heartbeats. The interval grows with the worker count."""
    return min(max(workers / 128, 2.0), stall_seconds / 4)


def find_hung_workers(
    recovery: Recovery, workers: Sequence[WorkerHealth], silent_only: bool = False
) -> list[WorkerHealth]:
    """Return the hung workers that should be replaced.

    If any are silent, only they are returned, since the rest may just be waiting for them.
    `silent_only` ignores all others. That is for GPUs, where a worker that waits for a peer looks
    busy.
    """
    silent = [worker for worker in workers if worker.silent_seconds >= recovery.stall_seconds]
    if silent or silent_only:
        return silent
    return [
        worker
        for worker in workers
        if worker.heartbeat.activity not in COLLECTIVE_ACTIVITIES and _is_overdue(recovery, worker)
    ]


def all_workers_stuck(recovery: Recovery, workers: Sequence[WorkerHealth]) -> bool:
    """Return whether every worker has been in its current activity for longer than allowed.

    After the group is aborted, only a worker that is at fault stays stuck.
    """
    return bool(workers) and all(_is_overdue(recovery, worker) for worker in workers)


def _is_overdue(recovery: Recovery, worker: WorkerHealth) -> bool:
    """Return whether a worker has been in one activity, such as loading, longer than allowed."""
    stall = recovery.stall_seconds
    start = max(recovery.start_seconds, stall)
    limits = {"waiting": math.inf, "starting": start, "connecting": start}
    return worker.heartbeat.seconds >= limits.get(worker.heartbeat.activity, stall)
