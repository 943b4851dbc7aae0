"""Where all workers, at the same step, get one verdict from the coordinator.

They pool their requests and worker 0 asks for all. So a meeting is one actor call at any size,
and no restart of the coordinator can give two workers different answers.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.replication import ReplicationTimer
from raytrainer.control.coordinator import StopRequest, SyncDecision, SyncRequest, TraceRequest
from raytrainer.control.early_stopping import StoppingEvaluator
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.context import UserRequests
from raytrainer.train.control_client import ControlClient
from raytrainer.train.errors import ErrorSync
from raytrainer.train.profiler import Profiler


class RegroupError(BaseException):
    """The verdict is to form a new group. This unwinds the loop, on every worker."""

    def __init__(self, parting: bool = False) -> None:
        self.parting = parting


@dataclass(kw_only=True)
class ControlSync:
    state: TrainState
    parallel: DataParallel
    faults: ErrorSync
    hooks: CallbackRunner
    saver: CheckpointManager
    distributed_state: DistributedState
    spares: ReplicationTimer
    judge: StoppingEvaluator
    link: ControlClient
    inbox: UserRequests
    outbox: EventBuffer
    activity: ActivityTimer
    profiler: Profiler
    stop: StopRequest | None = None  # The verdict's, once there is one.

    def wanted(self) -> bool:
        """Whether this worker should call a meeting in its next vote."""
        if self.link.meet or self.link.leaving:
            return True
        if self.parallel.mesh.world.rank != 0:
            return False
        if self.outbox.is_full:  # The recorder is away, and no step may go unrecorded.
            with self.activity("waiting"):
                self.outbox.flush()
        rings = self.state.agenda.timer_expired
        failed = self.saver.error or self.saver.cut_short
        spare = self.spares.is_due(ahead=1, busy=self.saver.is_writing)
        return (
            rings(PendingAction.TIMED_SAVE)
            or rings(PendingAction.VALIDATE)
            or bool(spare or failed or self._trace())
        )

    def sync_hooks_and_errors(self, request: SyncRequest | None = None) -> list[SyncRequest | None]:
        """Settle the tentative hook, and raise if any worker has failed.

        Whatever the loop calls begins its collectives with this. So a worker whose loop has raised
        comes here, and finds the others wherever they have got to.
        """
        self.saver.raise_if_cut_short()
        if self.saver.error is not None:
            self.faults.hold(self.saver.error, "in a save")
        with self.faults.held("in a metric"):
            self.state.tally.flush()
        told = self.faults.sync_errors(
            (request, self.hooks.outcome, self.state.worker_state.is_empty),
            hear=lambda told: self.hooks.settle([outcome for _, outcome, _ in told]),
        )
        self.state.worker_state.in_use |= not all(empty for *_, empty in told)
        return [request for request, *_ in told]

    def sync_decision(self, *, timed: bool = False, paused_at: int | None = None) -> None:
        """Every worker calls this at the same point. Timers count only if it is `timed`."""
        agenda = self.state.agenda
        timed = timed and self.parallel.mesh.world.rank == 0
        own = SyncRequest(
            stop=self.inbox.stop,
            save=timed and agenda.timer_expired(PendingAction.TIMED_SAVE),
            validate=timed and agenda.timer_expired(PendingAction.VALIDATE),
            replicate=timed and self.spares.is_due(busy=self.saver.is_writing),
            leaving=self.link.leaving,
            paused_at=paused_at,
            trace=self._trace() if timed else None,
        )
        requests = [request for request in self.sync_hooks_and_errors(own) if request is not None]
        verdict = self.faults.broadcast_result(lambda: self._ask(requests), "in early_stopping")
        if verdict.stop is not None:
            self.stop = self.inbox.stop = verdict.stop  # The next generation asks for it again.
        if verdict.save:
            agenda.on_timer(PendingAction.TIMED_SAVE)
        if verdict.validate:
            agenda.on_timer(PendingAction.VALIDATE)
        if verdict.regroup:
            self.parallel.sync_weights(self.state.position.step)
            raise RegroupError(verdict.save_first)
        if verdict.replicate:
            self._sync_replica()
        if (trace := requests[0].trace) is not None:
            self.profiler.serve(trace, self.state.position.step)

    def _trace(self) -> TraceRequest | None:
        asked = self.link.trace
        return None if asked == self.profiler.served else asked

    def _sync_replica(self) -> None:
        """Make an in-memory replica if any rank holds what no other does. This is a collective."""
        began, state, world = time.monotonic(), self.distributed_state, self.parallel.mesh.world
        if state.is_sharded or any(world.all_gather_object(state.has_rank_local_state)):
            self.saver.replicate(state)
        self.spares.restart(time.monotonic() - began)

    def _ask(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        judging = (
            self.state.agenda.next_automatic(has_monitor_value=False)
            is PendingAction.EARLY_STOPPING
        )
        if judging and (reason := self.judge(self.state.history.rows)):
            requests = [*requests, SyncRequest(stop=StopRequest("early_stopped", reason))]
        return ask(self.link, self.activity, requests)


def ask(
    link: ControlClient, activity: ActivityTimer, requests: Sequence[SyncRequest]
) -> SyncDecision:
    with activity("waiting"):
        return link.verdict(list(dict.fromkeys(requests)))
