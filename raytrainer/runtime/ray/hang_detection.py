"""Detects workers that have stopped making progress, from their heartbeats."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

from raytrainer.control.coordinator import WorkerHealth
from raytrainer.control.recovery_config import COLLECTIVE_ACTIVITIES, Recovery
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.ray.driver_client import DriverClient

_GRACE_SECONDS = 10.0  # The time for an abort to unblock workers that only waited for a peer.


def find_hung_workers(
    recovery: Recovery, workers: Sequence[WorkerHealth], silent_only: bool = False
) -> list[WorkerHealth]:
    """Return the hung workers that should be replaced.

    A worker is hung if its heartbeats have stopped, or if it has spent too long in an activity
    other than a collective. If any heartbeats have stopped, only those workers are returned, since
    the rest may just be waiting for them. `silent_only` counts stopped heartbeats alone. That is
    for GPUs, where a worker that waits for a peer looks busy.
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
    """Return whether every worker has been in one activity, such as a collective, for too long.

    The caller then aborts the process group, after which only a worker at fault stays stuck.
    """
    return bool(workers) and all(_is_overdue(recovery, worker) for worker in workers)


def _is_overdue(recovery: Recovery, worker: WorkerHealth) -> bool:
    """Return whether a worker has been in one activity, such as loading, longer than allowed."""
    stall = recovery.stall_seconds
    start = max(recovery.start_seconds, stall)
    limits = {"waiting": math.inf, "starting": start, "connecting": start}
    return worker.heartbeat.seconds >= limits.get(worker.heartbeat.activity, stall)


class HangDetector:
    """Finds stalled workers from their heartbeats, and aborts the process group if all are stuck.

    On GPUs, a worker that waits for a stalled peer inside a kernel looks stalled too. So the
    process group is aborted first, and only a worker that stays stuck is blamed.
    """

    def __init__(
        self, recovery: Recovery, driver_client: DriverClient, session: DriverSession, gpus: bool
    ) -> None:
        self._recovery, self._driver_client, self._session = recovery, driver_client, session
        self._peers_may_block_until = math.inf if gpus else 0.0
        self._quiet_until = 0.0
        self.group_stall_reason = ""  # Set if the group was aborted because all workers were stuck.

    def find_stalled(self, ranks: Mapping[str, int]) -> dict[int, str]:
        """Find the stalled workers that must be replaced, and return a message for each, by rank.

        Each message is also shown as a warning. `ranks` maps the ids of the workers that are still
        running to their ranks. If all workers are stuck and none can be blamed yet, this aborts
        their process group.
        """
        now, stall = time.monotonic(), self._recovery.stall_seconds
        if self._driver_client.command.aborted:
            self._peers_may_block_until = min(
                self._peers_may_block_until, now + min(stall, _GRACE_SECONDS)
            )
        if now < self._quiet_until:
            return {}
        health = [
            report for report in self._driver_client.health if report.heartbeat.worker in ranks
        ]
        reasons = {}
        for report in find_hung_workers(self._recovery, health, now < self._peers_may_block_until):
            rank, heartbeat = ranks[report.heartbeat.worker], report.heartbeat
            silent = report.silent_seconds >= stall
            activity, seconds = (
                ("silent", report.silent_seconds)
                if silent
                else (heartbeat.activity, heartbeat.seconds)
            )
            reasons[rank] = f"Worker {rank} stalled: it has been {activity} for {seconds:.0f} s"
            self._warn(reasons[rank], [report, *(h for h in health if h is not report)], ranks)
            self._quiet_until = now + stall
        all_heard = len(health) == len(ranks)
        if (
            not (reasons or self._driver_client.command.aborted)
            and all_heard
            and all_workers_stuck(self._recovery, health)
        ):
            seconds = min(report.heartbeat.seconds for report in health)
            self.group_stall_reason = (
                f"The workers stalled: none has made progress for {seconds:.0f} s"
            )
            self._warn(
                f"{self.group_stall_reason}. A kernel or a link between them may hang.",
                health,
                ranks,
            )
            self._driver_client.send_command(aborted=True)
        return reasons

    def _warn(self, text: str, health: Sequence[WorkerHealth], ranks: Mapping[str, int]) -> None:
        """Show a warning with the stacks of up to three workers."""
        heartbeats = [report.heartbeat for report in health if report.heartbeat.stacks]
        stacks = [
            f"Worker {ranks[heartbeat.worker]}:\n{heartbeat.stacks}" for heartbeat in heartbeats[:3]
        ]
        self._session.log("\n".join([text, *stacks]), "WARNING")
