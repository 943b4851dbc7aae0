"""Assigns ranks, monitors the workers, and regroups them when one is lost or gained.

A generation is the set of workers between two changes of membership. Its workers are its members.
Under context or tensor parallelism they are whole sets of peers, and other ready workers wait.
So do standby workers, which are those beyond the maximum count.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.recovery_config import Recovery
from raytrainer.distributed.factory import fsdp_of
from raytrainer.errors import MEMORY_REMEDIES, TrainingError
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.job import Generation, JobFinished, RegroupResult
from raytrainer.runtime.peer_layout import PeerLayout, choose_members, choose_savers
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.crash_trace import CrashTrace
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.hang_detection import HangDetector
from raytrainer.runtime.ray.preemption import DrainHandler
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_actor import RankAssignment
from raytrainer.runtime.ray.worker_group import (
    ActorPool,
    WorkerGroup,
    WorkerHandle,
    in_rank_order,
    threads_per_worker,
)
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.tracking.events import WorkersChanged
from raytrainer.train.error_sync import AgreedFailureError, WorkerFailure

_QUIET_WAIT_SECONDS = 5.0  # A longer wait for resources is reported to the user.
_CHECK_WAITING_SECONDS = 2.0


@dataclass(frozen=True)
class WorkerLost:
    """Takes the place of the result of a worker that died, stalled, or whose GPU failed."""

    reason: str


class Controller:
    """Supervises a job's workers from the driver, and recovers from their failures."""

    def __init__(
        self,
        pool: ActorPool,
        spec: ResourceSpec,
        worker_group: WorkerGroup,
        driver_client: DriverClient,
        session: DriverSession,
        recovery: Recovery,
        config: WorkerConfig,
    ) -> None:
        self._pool, self._spec, self._worker_group = pool, spec, worker_group
        self._driver_client, self._session, self._recovery = driver_client, session, recovery
        self._drain_handler = DrainHandler(pool, worker_group)
        self._min_workers = spec.min_workers
        self._peers = PeerLayout.of(config)
        self._is_sharded = self._peers.tensor > 1 or fsdp_of(config.strategy) is not None
        self._regroup_reason = ""  # Why the workers were asked to save and regroup.
        # Presharded data is split for a number of workers, which must then not change.
        self._is_size_fixed = False
        self._failures = 0
        self._furthest_step = -1
        self._fatal_error: BaseException | None = None  # Raised once the survivors have saved.
        self._crash_traces: list[CrashTrace] = []  # Not yet shown to the user.
        self._crash = ""  # The trace of the worker that died last.
        self._standby_to_start, self._checked_at = spec.standby_workers, 0.0
        self._tick_seconds = session.tick_seconds

    def run(self) -> JobFinished:
        """Run the job to its end, and return its result.

        Whenever a worker is lost or joins, the workers continue in a new process group. Raises the
        job's failure if recovery is impossible.
        """
        change_reason = None
        while members := self._wait_for_members():
            if change_reason is not None and self._fatal_error is None:
                self._session.post(WorkersChanged(workers=len(members), reason=change_reason))
            hang_detector = HangDetector(
                self._recovery, self._driver_client, self._session, gpus=bool(self._spec.gpu)
            )
            outcomes = self._run_generation(members, hang_detector, first=change_reason is None)
            results = [outcomes[member] for member in members]
            if failures := [result for result in results if isinstance(result, WorkerFailure)]:
                self._driver_client.catch_up()
                self._fail(AgreedFailureError(failures).failure, outcomes)
                change_reason = f"Worker {failures[0].rank} failed"
                continue
            if all(isinstance(result, JobFinished) for result in results):
                self._driver_client.catch_up()
                predictions = [part for result in results for part in result.predictions]
                return self._result_or_raise(replace(results[0], predictions=predictions))
            change_reason = self._review_generation(
                members, results, hang_detector.group_stall_reason
            )
        assert self._driver_client.command.stop is not None
        return self._result_or_raise(JobFinished(stop=self._driver_client.command.stop))

    def release_workers(self) -> None:
        """Make the workers available for another job: reset idle ones, and restart busy ones."""
        for member in self._worker_group.members:
            if member.rpc is None:
                member.slot.actor.finish.remote()
            else:
                self._pool.start_worker(member.slot)
        for slot in self._pool.slots:
            slot.inherited = True

    def _result_or_raise(self, finished: JobFinished) -> JobFinished:
        """Return the job's result `finished`, unless the run has failed.

        A fatal error is deferred while the surviving workers save a checkpoint. This method raises
        that error.
        """
        if self._fatal_error is not None:
            raise self._fatal_error
        return finished

    def _wait_for_members(self) -> list[WorkerHandle]:
        """Wait until enough workers are ready, and return them in rank order.

        The list is empty if the run is to stop and has nothing to save.
        """
        worker_group, began, has_logged = self._worker_group, time.monotonic(), False
        self._check_waiting_workers()  # One may have been lost together with a member.
        while True:
            self._driver_client.tick()
            self._start_standby_workers()
            self._drain_handler.move_workers()
            ready, waited = worker_group.ready, time.monotonic() - began
            members = self._choose_members()
            enough = len(members) >= self._min_workers
            has_state = any(member.change_count is not None for member in ready)
            if self._fatal_error is not None and not has_state:
                return []
            is_stopping = self._driver_client.command.stop is not None
            if is_stopping and not enough:
                members = [] if self._is_size_fixed else self._choose_savers()
            awaits_peers = waited <= self._recovery.start_seconds and self._awaits_peers(members)
            # If no worker has state yet, wait for all whose resources are reserved.
            if enough and not awaits_peers and (has_state or not self._is_any_starting()):
                break
            if is_stopping and not (has_state and awaits_peers):
                members = members if has_state else []
                break
            if waited > self._recovery.start_seconds:
                if enough:
                    break
                free = _describe_free_resources(self._spec)
                in_sets = f" in whole sets for {self._peers}" if self._peers.size > 1 else ""
                self._give_up(
                    f"Only {len(members)} of the {self._spec} were ready{in_sets} after "
                    f"start_seconds={self._recovery.start_seconds:g}. {free}"
                )
            elif waited > _QUIET_WAIT_SECONDS and not has_logged:
                has_logged = not all(member.slot.placed for member in worker_group.starting)
                if has_logged:
                    self._session.log(
                        f"Waiting for room for {self._spec}. {_describe_free_resources(self._spec)}"
                    )
            if self._admit(self._tick_seconds, enough) and enough:
                break
        if members and not self._is_size_fixed and members[0].info.is_presharded:
            self._is_size_fixed, self._min_workers = True, len(members)
        if self._driver_client.command.stop is None:
            # A waiting worker's state would go stale, and could pass for new after a rollback.
            for member in worker_group.ready:
                if member.has_trained and member not in members:
                    worker_group.replace(member)
        return in_rank_order(members, self._pool.node) if members else []

    def _start_standby_workers(self) -> None:
        """Start the standby workers once the others have their resources, which they might take."""
        required = self._pool.slots[: self._spec.min_workers]
        if self._standby_to_start and all(slot.placed for slot in required):
            self._worker_group.add_standby(self._standby_to_start)
            self._standby_to_start = 0

    def _check_waiting_workers(self) -> None:
        """Replace each ready worker that has had no rank yet, and could no longer take one."""
        self._worker_group.replace_unusable(
            [m for m in self._worker_group.ready if not m.has_trained]
        )
        self._checked_at = time.monotonic()

    def _choose_members(self) -> list[WorkerHandle]:
        """Return the ready workers that would form the next generation, in whole sets of peers."""
        ready = self._worker_group.ready
        ready = in_rank_order(ready, self._pool.node) if ready else []
        limit = self._min_workers if self._is_size_fixed else self._spec.max_workers
        return [ready[i] for i in choose_members([m.candidate for m in ready], self._peers, limit)]

    def _choose_savers(self) -> list[WorkerHandle]:
        """Return the ready workers that would save a last checkpoint, if too few can train."""
        ready = self._worker_group.ready
        return [ready[i] for i in choose_savers([m.candidate for m in ready], self._peers)]

    def _awaits_peers(self, members: Sequence[WorkerHandle]) -> bool:
        """Return whether to wait for starting workers, rather than go on with only `members`.

        Leaving out a lost worker's peers would lose their shards of the state and of its in-memory
        replica too. So the run waits for a replacement that has its resources already.
        """
        if self._peers.size == 1 or not self._is_sharded:
            return False
        left_out = set(self._worker_group.ready).difference(members)
        return any(member.has_trained for member in left_out) and self._is_any_starting()

    def _is_any_starting(self) -> bool:
        """Return whether a worker whose resources are reserved has yet to become ready."""
        return any(member.slot.placed for member in self._worker_group.starting)

    def _admit(self, seconds: float, enough: bool) -> bool:
        """Mark the workers that have started as ready, and return whether any failed to start.

        This waits up to `seconds`. `enough` says that the run has its minimum number of workers, in
        which case a worker that dies while starting does not count toward `max_failures`.
        """
        failures = self._worker_group.admit(seconds)
        for member, failure in failures.items():
            if isinstance(failure, WorkerFailure) and not failure.lost:
                if self._fatal_error is None:  # The other workers will report the same error.
                    self._fail_after_save(failure.to_error())
                continue
            if isinstance(failure, WorkerFailure):
                reason = f"A worker's device failed while starting: {_first_line(failure)}"
            else:
                self._crash_traces.append(CrashTrace(member.worker, None))
                reason = f"A worker died while starting: {_death_cause(failure)}"
            if enough:
                self._session.log(f"{reason}. The run goes on without it.", "WARNING")
            else:
                self._count_failure(reason, None)
        self._report_crashes()
        return bool(failures)

    def _report_crashes(self, seconds: float = 0.0) -> None:
        """Warn the user with the stack trace of each worker that has crashed in native code.

        This waits up to `seconds` for each trace to be fetched from the worker's node.
        """
        while self._crash_traces and (text := self._crash_traces[0].poll(seconds)) is not None:
            del self._crash_traces[0]
            self._crash = text
            if text:
                self._session.log(f"A worker crashed: {text}", "WARNING")

    def _run_generation(
        self, members: list[WorkerHandle], hang_detector: HangDetector, first: bool
    ) -> dict[WorkerHandle, Any]:
        """Run the job on the workers `members` as one process group, and return their outcomes.

        This monitors the workers until each has returned, died or stalled. `first` says that this
        is the job's first process group, not one formed after workers joined or left.
        """
        driver_client = self._driver_client
        self._assign_ranks(members, first)
        outcomes: dict[WorkerHandle, Any] = {}
        deadline = None
        while busy := [member for member in members if member not in outcomes]:
            for member, result in self._worker_group.collect(busy, self._tick_seconds).items():
                if isinstance(result, RayError):
                    result = WorkerLost(
                        f"Worker {members.index(member)} died ({_death_cause(result)})"
                    )
                    self._crash_traces.append(CrashTrace(member.worker, member.info.node))
                elif isinstance(result, WorkerFailure) and result.lost:
                    result = WorkerLost(
                        f"Worker {result.rank} lost its device ({_first_line(result)})"
                    )
                outcomes[member] = result
                if isinstance(result, WorkerFailure):
                    # The others may have a step to finish and save.
                    deadline = deadline or time.monotonic() + self._recovery.stall_seconds
            ranks = {m.worker: rank for rank, m in enumerate(members) if m not in outcomes}
            outcomes |= {
                members[rank]: WorkerLost(reason)
                for rank, reason in hang_detector.find_stalled(ranks).items()
            }
            if deadline is not None and time.monotonic() > deadline:
                return {member: outcomes.get(member, WorkerLost("")) for member in members}
            self._handle_losses(outcomes)
            driver_client.tick()
            self._admit(0, enough=True)
            if time.monotonic() - self._checked_at > _CHECK_WAITING_SECONDS:
                self._check_waiting_workers()
            if not outcomes and (reason := self._drain_handler.move_workers(members)):
                self._regroup_reason = reason
                driver_client.send_command(regroup=True, save_first=True)
            may_grow = len(self._worker_group.ready) > len(members) and not self._is_size_fixed
            is_quiet = not outcomes and not driver_client.command.regroup
            if may_grow and is_quiet and len(self._choose_members()) > len(members):
                driver_client.send_command(regroup=True)
        return outcomes

    def _assign_ranks(self, members: Sequence[WorkerHandle], first: bool) -> None:
        """Tell the coordinator the new set of workers, and start each of them with its rank.

        `first` says that they form the first process group of this `fit`, `evaluate` or `predict`.
        """
        number, session = next(self._pool.generations), self._session
        workers = frozenset(member.worker for member in members)
        self._regroup_reason = ""
        self._driver_client.send_command(
            generation=number, members=workers, aborted=False, regroup=False, save_first=False
        )
        cpus = {node: resources.get("CPU", 0) for node, resources in nodes.alive().items()}
        generation = Generation(
            number=number,
            first=first,
            announces_start=not session.started,
            pauses_after_rows=session.decided_step is not None,
            replaceable=True,
        )
        usable = {node: self._spec.cpus or count for node, count in cpus.items()}
        threads = self._spec.threads or threads_per_worker(members, usable)
        store = self._pool.store_address
        for rank, member in enumerate(members):
            assignment = RankAssignment(generation, rank, len(members), store, threads)
            member.rpc, member.has_trained = member.slot.actor.train.remote(assignment), True

    def _handle_losses(self, outcomes: dict[WorkerHandle, Any]) -> None:
        """Abort the process group if a worker has failed or is lost, and replace the lost workers.

        A lost worker, one that died or stalled, is also forbidden to write to the run's folder.
        """
        command = self._driver_client.command
        lost = {m.worker for m, result in outcomes.items() if isinstance(result, WorkerLost)}
        broken = any(
            isinstance(r, WorkerFailure) or getattr(r, "broken", False) for r in outcomes.values()
        )
        if lost & command.members or (broken and not command.aborted):
            self._driver_client.send_command(aborted=True, members=command.members - lost)
        for member in outcomes:
            if member.worker in lost and member in self._worker_group.members:
                self._worker_group.replace(member)

    def _review_generation(
        self, members: Sequence[WorkerHandle], results: Sequence[Any], stall_reason: str
    ) -> str:
        """Return why the workers' process group ended early, and prepare for the next group.

        This records how far each worker got, replaces the workers that were asked to leave, and
        counts an unplanned end toward `max_failures`.
        """
        reasons, culprit, step = [], None, self._session.step
        self._drain_handler.on_generation_end(results)
        for rank, (member, result) in enumerate(zip(members, results, strict=True)):
            if isinstance(result, WorkerLost):
                reasons.append(result.reason)
                culprit = rank if culprit is None else culprit
                continue
            member.change_count, step = result.change_count, max(step, result.steps)
            if isinstance(result, RegroupResult) and result.leaving:
                reasons.append(f"Worker {rank} was asked to leave")
                self._worker_group.replace(member)
        failing = [rank for rank, result in enumerate(results) if getattr(result, "failing", False)]
        if failing and culprit is None:
            return f"Worker {failing[0]} failed"
        broken = [
            result.cause
            for result in results
            if isinstance(result, RegroupResult) and result.broken
        ]
        # The worker that aborted the group knows more than those that only heard of it.
        broken.sort(key=lambda cause: "was aborted" in cause)
        planned = self._regroup_reason or "A worker joined"
        reason = "; ".join(reasons[:3]) or stall_reason or (broken[0] if broken else planned)
        if step > self._furthest_step:
            self._furthest_step, self._failures = step, 0
        if culprit is not None or broken:
            self._count_failure(reason, culprit)
        return reason

    def _count_failure(self, reason: str, rank: int | None) -> None:
        """Count a worker failure, and fail the run once the count exceeds `max_failures`.

        The count covers only the failures since training last made progress.
        """
        self._failures += 1
        if self._failures > self._recovery.max_failures:
            self._report_crashes(_QUIET_WAIT_SECONDS)
            limit_note = (
                f"That is more than max_failures={self._recovery.max_failures} without progress."
            )
            # The kernel's answer to a lack of memory is a kill, which leaves no trace.
            maybe_out_of_memory = "memory" in reason.lower() or (
                "died" in reason and not self._crash
            )
            hint = (
                f"It may have run out of memory. {MEMORY_REMEDIES}" if maybe_out_of_memory else ""
            )
            self._give_up(
                "\n".join(filter(None, [f"{reason}. {limit_note}", self._crash, hint])), rank
            )

    def _give_up(self, message: str, rank: int | None = None) -> None:
        """Fail the run with a `TrainingError`, after surviving workers have saved a checkpoint."""
        self._fail_after_save(TrainingError(message, rank, max(self._furthest_step, 0) + 1))

    def _fail(self, failure: WorkerFailure, outcomes: dict[WorkerHandle, Any]) -> None:
        """Fail the run with a worker's `failure`, after a checkpoint if one can still be saved.

        Workers that were told of the failure have saved already, and the error is then raised at
        once. If some workers only saw their process group break and still hold a training state,
        they are asked to save, and the error is raised later. `outcomes` has each worker's result.
        """
        unaware = {m: r for m, r in outcomes.items() if isinstance(r, RegroupResult)}
        busy = any(
            member.rpc is not None for member in outcomes if member in self._worker_group.members
        )
        if busy or all(result.change_count is None for result in unaware.values()):
            raise self._fatal_error or failure.to_error()
        self._fail_after_save(failure.to_error())
        for member, result in outcomes.items():
            if member in unaware:
                member.change_count = result.change_count
            elif member in self._worker_group.members:
                self._worker_group.drop(member)

    def _fail_after_save(self, error: BaseException) -> None:
        """Ask the surviving workers to save a checkpoint and stop, and defer `error` until then.

        If an earlier error is deferred already, that error is raised at once.
        """
        if self._fatal_error is not None:
            raise self._fatal_error
        self._fatal_error = error
        self._driver_client.send_command(stop=StopRequest("interrupted", str(error)))


def _describe_free_resources(spec: ResourceSpec) -> str:
    """Describe how much of each resource that the workers need is free in the cluster."""
    with contextlib.suppress(RayError):
        free, total = ray.available_resources(), ray.cluster_resources()
        parts = (
            f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in spec.resources
        )
        return f"Free now: {', '.join(parts)}."
    return ""


def _first_line(failure: WorkerFailure) -> str:
    """Return the first line of a failure's summary."""
    return failure.summary.partition("\n")[0]


def _death_cause(error: RayError) -> str:
    """Return Ray's explanation of an actor's death, without the ids that precede it."""
    lines = [line for line in str(error).strip().splitlines() if not line.startswith("\t")]
    return (
        lines[-1].removeprefix("The actor is dead because ").split(". ")[0][:300] if lines else ""
    )
