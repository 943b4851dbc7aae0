"""Runs the control sync, in which all ranks get one decision from the coordinator at the same step.

The ranks pool their requests, such as to stop or save, and rank 0 asks for all. A control sync is
therefore one RPC for any number of workers, and no restart of the coordinator can give two ranks
different answers. A rank asks for a control sync with a flag in the step status, the record that is
all-reduced with each step's gradients.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.replication import ReplicationTimer
from raytrainer.control.coordinator import StopRequest, SyncDecision, SyncRequest, TraceRequest
from raytrainer.control.early_stopping import StoppingEvaluator
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.process_group import merge_distinct
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import TrainState
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.callbacks import CallbackRunner, HookOutcome
from raytrainer.train.context import UserRequests
from raytrainer.train.control_client import ControlClient
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.profiler import Profiler


class RegroupError(BaseException):
    """Unwinds the training loop on every rank, so that the workers can form a new process group.

    The coordinator decides on that, as when a worker joins or leaves.

    Attributes:
        save_first: The run must be saved before the workers regroup.
    """

    def __init__(self, save_first: bool = False) -> None:
        self.save_first = save_first


class _SyncStatus(NamedTuple):
    """Holds what some consecutive ranks bring to `ControlSync.sync_hooks_and_errors`."""

    requests: list[SyncRequest]  # Each distinct one once.
    hook: HookOutcome
    is_stateful: bool  # Whether `context().state` holds anything on any of these ranks.

    def merge(self, higher: _SyncStatus) -> _SyncStatus:
        """Return the status of this one's ranks together with the next higher ones."""
        return _SyncStatus(
            merge_distinct(self.requests, higher.requests),
            self.hook.merge(higher.hook),
            self.is_stateful or higher.is_stateful,
        )


@dataclass(kw_only=True)
class ControlSync:
    """Lets all ranks decide together, between steps, to stop, save or validate.

    They may also decide to back up their state in each other's memory, or to form a new process
    group.
    """

    state: TrainState
    parallel: DataParallel
    error_sync: ErrorSync
    callbacks: CallbackRunner
    checkpoint_manager: CheckpointManager
    distributed_state: DistributedState
    replication_timer: ReplicationTimer
    early_stopping: StoppingEvaluator
    control_client: ControlClient
    user_requests: UserRequests
    event_buffer: EventBuffer
    timer: ActivityTimer
    profiler: Profiler
    stop: StopRequest | None = None  # The stop that was decided, once there is one.

    def is_wanted(self) -> bool:
        """Return whether this rank needs a decision from the coordinator after the next step.

        The reason may be the coordinator's request, a departing machine, an expired timer, a failed
        save or a request for a trace.
        """
        if self.control_client.wants_sync or self.control_client.is_leaving:
            return True
        if self.parallel.mesh.world.rank != 0:
            return False
        if self.event_buffer.is_full:  # The metrics actor is away, and no step may be lost.
            with self.timer("waiting"):
                self.event_buffer.flush()
        has_expired = self.state.pending_actions.timer_expired
        failed = self.checkpoint_manager.error or self.checkpoint_manager.interruption
        replica_due = self.replication_timer.is_due(
            ahead=1, busy=self.checkpoint_manager.is_writing
        )
        return (
            has_expired(PendingAction.TIMED_SAVE)
            or has_expired(PendingAction.VALIDATE)
            or bool(replica_due or failed or self._new_trace_request())
        )

    def sync_hooks_and_errors(self, request: SyncRequest | None = None) -> list[SyncRequest]:
        """Raise on all ranks if any has failed, and otherwise return their distinct requests.

        This also makes the last callback hook's effects final, or undoes them if a rank failed in
        it.

        Everything that a training loop can call begins with this collective. A rank whose loop has
        raised therefore finds the others here, whichever call they have reached.
        """
        self.checkpoint_manager.raise_if_interrupted()
        if self.checkpoint_manager.error is not None:
            self.error_sync.capture(self.checkpoint_manager.error, "in a save")
        with self.error_sync.capturing("in a metric"):
            self.state.accumulator.flush()
        local = _SyncStatus(
            [] if request is None else [request],
            self.callbacks.outcome,
            not self.state.worker_state.is_empty,
        )
        status = self.error_sync.all_reduce_or_raise(
            local, _SyncStatus.merge, lambda status: self.callbacks.commit_or_roll_back(status.hook)
        )
        self.state.worker_state.in_use |= status.is_stateful
        return status.requests

    def sync_decision(self, *, timed: bool = False, paused_at: int | None = None) -> None:
        """Ask the coordinator whether to stop, save, validate or regroup, and act on its decision.

        Every rank calls this at the same point. Actions that are due by the clock are requested
        only if `timed` is set. `paused_at` is the step at which a sweep's trial waits to be
        continued or stopped. Raises `RegroupError` if the workers are to form a new process group.
        """
        pending_actions = self.state.pending_actions
        timed = timed and self.parallel.mesh.world.rank == 0
        local_request = SyncRequest(
            stop=self.user_requests.stop,
            save=timed and pending_actions.timer_expired(PendingAction.TIMED_SAVE),
            validate=timed and pending_actions.timer_expired(PendingAction.VALIDATE),
            replicate=timed
            and self.replication_timer.is_due(busy=self.checkpoint_manager.is_writing),
            leaving=self.control_client.is_leaving,
            paused_at=paused_at,
            trace=self._new_trace_request() if timed else None,
        )
        requests = self.sync_hooks_and_errors(local_request)
        decision = self.error_sync.broadcast_result(
            lambda: self._decide(requests), "in early_stopping"
        )
        if decision.stop is not None:
            # After a regroup, the workers request this stop again.
            self.stop = self.user_requests.stop = decision.stop
        if decision.save:
            pending_actions.on_timer(PendingAction.TIMED_SAVE)
        if decision.validate:
            pending_actions.on_timer(PendingAction.VALIDATE)
        if decision.regroup:
            self.parallel.sync_weights(self.state.progress.step)
            raise RegroupError(decision.save_first)
        if decision.replicate:
            self._sync_in_memory_replica()
        if (trace := requests[0].trace) is not None:
            self.profiler.accept_request(trace, self.state.progress.step)

    def _new_trace_request(self) -> TraceRequest | None:
        """Return the request for a profiler trace, unless the profiler has accepted it already."""
        request = self.control_client.trace_request
        return None if request == self.profiler.accepted_request else request

    def _sync_in_memory_replica(self) -> None:
        """Back up each rank's training state in a peer's memory, if any of it is unique to a rank.

        This is a collective.
        """
        began, state, world = time.monotonic(), self.distributed_state, self.parallel.mesh.world
        if state.is_sharded or world.all_reduce_any(state.has_rank_local_state):
            self.checkpoint_manager.replicate(state)
        self.replication_timer.restart(time.monotonic() - began)

    def _decide(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        """On rank 0, send the coordinator the ranks' requests, and return its decision.

        A request to stop is added first if the early-stopping check is due and calls for it.
        """
        checks_early_stopping = (
            self.state.pending_actions.next_automatic(has_monitor_value=False)
            is PendingAction.EARLY_STOPPING
        )
        if checks_early_stopping and (reason := self.early_stopping(self.state.history.rows)):
            requests = [*requests, SyncRequest(stop=StopRequest("early_stopped", reason))]
        return ask_coordinator(self.control_client, self.timer, requests)


def ask_coordinator(
    control_client: ControlClient, timer: ActivityTimer, requests: Sequence[SyncRequest]
) -> SyncDecision:
    """Send the coordinator the ranks' requests, such as to stop or save, and return its decision.

    Duplicate requests are sent once.
    """
    with timer("waiting"):
        return control_client.request_decision(list(dict.fromkeys(requests)))
