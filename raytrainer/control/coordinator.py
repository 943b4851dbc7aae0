"""Decides, for all workers at once, when they stop, save, validate or change membership.

The `Coordinator` holds nothing that cannot be sent again: the driver repeats its `DriverCommand`,
and each worker repeats its `SyncRequest` to stop, save or validate. So a restarted coordinator has
recovered as soon as it hears from the driver.

A control sync is a point between steps at which all workers send their requests and get one shared
decision. A generation is the set of workers between two changes of membership, and to regroup is to
end one generation and form the next.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

PROFILE_FAILED_PREFIX = "A profile has failed"  # The command line looks for this warning prefix.


@dataclass(frozen=True)
class StopRequest:
    """Holds a request to end a run: its final status, such as `"interrupted"`, and the reason."""

    status: str
    reason: str


@dataclass(frozen=True)
class TraceRequest:
    """Holds a request from `raytrainer profile` to trace the next `steps` steps."""

    id: str
    steps: int


@dataclass(frozen=True)
class DriverCommand:
    """Holds the driver's current instructions to all workers, such as to stop or to abort.

    It also says which workers belong to the run, and whether that set is about to change.
    """

    call: str = ""  # Identifies one invocation of `fit`, `evaluate` or `predict`.
    generation: int = 0  # The number goes up with every change of membership.
    members: frozenset[str] = frozenset()  # The workers that may write to storage.
    aborted: bool = False
    regroup: bool = False
    save_first: bool = False  # Save before regrouping, which may remove every current worker.
    stop: StopRequest | None = None
    decided_step: int | None = None  # In a sweep, the last step whose result Tune has decided on.
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class SyncRequest:
    """Holds what one worker asks all workers to do between steps, such as stop or save."""

    stop: StopRequest | None = None
    save: bool = False
    validate: bool = False
    replicate: bool = False  # It is time to back up the worker's state in a peer's memory.
    leaving: bool = False  # The worker is about to leave the group.
    paused_at: int | None = None  # In a sweep, the step at which the worker waits for Tune.
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class SyncDecision:
    """Holds what all workers must do before the next step, such as stop, save or validate."""

    stop: StopRequest | None = None
    save: bool = False
    validate: bool = False
    replicate: bool = False  # Back up each worker's unique state in a peer's memory.
    regroup: bool = False
    save_first: bool = False  # Save before regrouping.


@dataclass(frozen=True)
class HeartbeatReply:
    """Holds the answer to a worker's periodic heartbeat: whether the worker must act.

    It may have to abort, start a profiler trace, or meet the other workers between steps for a
    shared decision, such as to stop.
    """

    wants_sync: bool = False  # The worker should ask for a control sync.
    abort: bool = False  # The worker's generation has been aborted or replaced.
    trace: TraceRequest | None = None


@dataclass(frozen=True)
class Heartbeat:
    """Holds a worker's periodic report that it is alive, and of what it is doing."""

    worker: str
    generation: int
    activity: str = "waiting"  # The worker's current activity; see `ActivityTimer`.
    seconds: float = 0.0  # The time that the worker has spent in that activity.
    stacks: str = ""  # Stack traces, for diagnosing a hang.
    urgent_sync: bool = False  # The worker needs a control sync that no step will trigger soon.


@dataclass(frozen=True)
class WorkerHealth:
    """Holds a worker's last heartbeat and that heartbeat's age."""

    silent_seconds: float  # Seconds since the last heartbeat.
    heartbeat: Heartbeat


@dataclass
class Coordinator:
    """Decides for all workers at once whether to stop, save, validate or change membership.

    It combines the driver's instructions with what each worker asks for between steps, and tracks
    the workers' heartbeats.
    """

    command: DriverCommand | None = None
    _stop: StopRequest | None = None
    _urgent_sync_requested: bool = False
    _heartbeats: dict[str, tuple[float, Heartbeat]] = field(default_factory=dict)

    def set_command(self, command: DriverCommand) -> None:
        """Store the driver's latest instructions to the workers, such as to stop.

        If they are for a new `fit`, `evaluate` or `predict` call, or for a new set of workers, the
        recorded heartbeats and any earlier request to stop are cleared.
        """
        previous, self.command = self.command, command
        new_generation = command.call, command.generation
        if previous is None or (previous.call, previous.generation) != new_generation:
            # Workers that are still at the step where they asked to stop will ask again.
            # Workers that were rolled back must first reach that step.
            self._stop, self._urgent_sync_requested = None, False
            now = time.monotonic()
            self._heartbeats = {w: (now, Heartbeat(w, command.generation)) for w in command.members}
        self._stop = self._stop or command.stop

    def record_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Record a worker's heartbeat and its arrival time, to detect dead or hung workers.

        The heartbeat is ignored unless it is from the set of workers that the driver last
        announced.
        """
        if self.command and heartbeat.generation == self.command.generation:
            self._heartbeats[heartbeat.worker] = (time.monotonic(), heartbeat)
            self._urgent_sync_requested |= heartbeat.urgent_sync

    def heartbeat_reply(self, generation: int) -> HeartbeatReply:
        """Return the answer to a worker's heartbeat, which says whether the worker must act.

        The worker may have to start a profiler trace, or meet the other workers between steps for a
        shared decision, such as to stop. `generation` is the sequence number of the set of workers
        that the sender belongs to. The sender must abort if the driver has aborted or replaced that
        set.
        """
        command = self.command
        if command is None or generation > command.generation:
            return HeartbeatReply()
        return HeartbeatReply(
            wants_sync=self._stop is not None or command.regroup or self._urgent_sync_requested,
            abort=command.aborted or generation < command.generation,
            trace=command.trace,
        )

    def decide(self, generation: int, requests: Sequence[SyncRequest]) -> SyncDecision | None:
        """Merge all workers' requests to stop, save or validate into one shared decision.

        The first request to stop overrides all other requests. `generation` is the sequence number
        of the set of workers that is asking. Returns None if the workers must ask again later,
        either because the driver's last announcement was of another set, or because Ray Tune has
        yet to decide whether the trial continues.
        """
        if self.command is None or generation != self.command.generation:
            return None
        for request in requests:
            self._stop = self._stop or request.stop
        if self._stop is not None:
            return SyncDecision(stop=self._stop)
        decided_step = self.command.decided_step
        if decided_step is not None and any((r.paused_at or 0) > decided_step for r in requests):
            return None
        self._urgent_sync_requested = False
        return SyncDecision(
            save=any(request.save for request in requests),
            validate=any(request.validate for request in requests),
            replicate=any(request.replicate for request in requests),
            regroup=self.command.regroup or any(request.leaving for request in requests),
            save_first=self.command.save_first or all(request.leaving for request in requests),
        )

    def may_write(self, worker: str, generation: int) -> bool | None:
        """Return whether a worker still belongs to the run, and so may write to the run's storage.

        `generation` is the sequence number of the set of workers that `worker` has joined. The
        answer is None, meaning not yet known, until the driver has announced that set or a later
        one.
        """
        if self.command is None or self.command.generation < generation:
            return None
        return worker in self.command.members

    def slow_workers(self, at_least_seconds: float) -> list[WorkerHealth]:
        """Return the workers that may be dead or hung, with their last heartbeats.

        For `at_least_seconds`, each has either sent no heartbeat or stayed in one activity, such as
        a collective.
        """
        now = time.monotonic()
        return [
            WorkerHealth(now - received, heartbeat)
            for received, heartbeat in self._heartbeats.values()
            if max(now - received, heartbeat.seconds) >= at_least_seconds
        ]
