"""Seats the workers, watches them, and forms a new group whenever one is lost or gained."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.recovery import Recovery
from raytrainer.errors import MEMORY_REMEDIES, TrainingError
from raytrainer.runtime.job import Generation, JobFinished, RegroupResult
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.crash_trace import CrashTrace
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.hang_detection import HangDetector
from raytrainer.runtime.ray.node_drain import DrainHandler
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_actor import RankAssignment
from raytrainer.runtime.ray.worker_group import (
    ActorPool,
    WorkerGroup,
    WorkerHandle,
    fair_threads,
    in_rank_order,
)
from raytrainer.runtime.session import DriverSession
from raytrainer.tracking.events import WorkersChanged
from raytrainer.train.errors import AgreedFailureError, WorkerFailure

_PATIENCE_SECONDS = 5.0  # Before we say what we are waiting for.


@dataclass(frozen=True)
class WorkerLost:
    reason: str


class Controller:
    def __init__(
        self,
        pool: ActorPool,
        shape: ResourceSpec,
        roster: WorkerGroup,
        link: DriverClient,
        session: DriverSession,
        recovery: Recovery,
    ) -> None:
        self._pool, self._shape, self._roster = pool, shape, roster
        self._link, self._session, self._recovery = link, session, recovery
        self._moves = DrainHandler(pool, roster)
        self._least = shape.least
        self._parting = ""  # Why the group was asked to save and part.
        self._fixed = False  # The data is split for a number of workers, which must not change.
        self._failures = 0
        self._furthest = -1
        self._doom: BaseException | None = None  # Raised once the survivors have saved.
        self._last_words: list[CrashTrace] = []  # Those that the user has not been told yet.
        self._crash = ""  # Those of the worker that died last.
        self._tick_seconds = session.tick_seconds

    def run(self) -> JobFinished:
        change = None
        while members := self._assemble():
            if change is not None and self._doom is None:
                self._session.post(WorkersChanged(workers=len(members), reason=change))
            stalls = HangDetector(self._recovery, self._link, self._session, bool(self._shape.gpu))
            outcomes = self._watch(members, stalls, first=change is None)
            results = [outcomes[member] for member in members]
            if failures := [result for result in results if isinstance(result, WorkerFailure)]:
                self._link.catch_up()
                self._fail(AgreedFailureError(failures).failure, outcomes)
                change = f"Worker {failures[0].rank} failed"
                continue
            if all(isinstance(result, JobFinished) for result in results):
                self._link.catch_up()
                found = [part for result in results for part in result.predictions]
                return self._unless_doomed(replace(results[0], predictions=found))
            change = self._review(members, results, stalls.jam)
        assert self._link.orders.stop is not None
        return self._unless_doomed(JobFinished(stop=self._link.orders.stop))

    def dismiss(self) -> None:
        """Leave the pool's workers idle, and fit for another run."""
        for member in self._roster.members:
            if member.call is None:
                member.slot.actor.finish.remote()
            else:
                self._pool.fill(member.slot)
        for slot in self._pool.slots:
            slot.inherited = True

    def _unless_doomed(self, finished: JobFinished) -> JobFinished:
        if self._doom is not None:
            raise self._doom
        return finished

    def _assemble(self) -> list[WorkerHandle]:
        """The next group in rank order, or nobody if the run is to stop and has nothing to save."""
        roster, began, said = self._roster, time.monotonic(), False
        while True:
            self._link.tick()
            self._moves.tend()
            ready, waited = roster.ready, time.monotonic() - began
            enough = len(ready) >= self._least
            veterans = [member for member in ready if member.progress is not None]
            if self._doom is not None and not veterans:
                return []
            # With no work in hand, it is worth waiting for all who have been given room.
            if enough and (veterans or not any(m.slot.placed for m in roster.starting)):
                break
            if self._link.orders.stop is not None:
                ready = [] if self._fixed else veterans
                break
            if waited > self._recovery.start_seconds:
                if enough:
                    break
                self._give_up(
                    f"Only {len(ready)} of the {self._shape} were ready after "
                    f"start_seconds={self._recovery.start_seconds:g}. {_free(self._shape)}"
                )
            elif waited > _PATIENCE_SECONDS and not said:
                said = not all(member.slot.placed for member in roster.starting)
                if said:
                    self._session.say(f"Waiting for room for {self._shape}. {_free(self._shape)}")
            if self._admit(self._tick_seconds, enough) and enough:
                break
        if ready and not self._fixed and ready[0].place.own_split:
            self._fixed, self._least = True, len(ready)
        ordered = in_rank_order(ready, self._pool.node) if ready else []
        return ordered[: self._least] if self._fixed else ordered

    def _admit(self, seconds: float, enough: bool) -> bool:
        """Returns whether a worker could not start. With `enough` others that is no failure."""
        setbacks = self._roster.admit(seconds)
        for member, setback in setbacks.items():
            if isinstance(setback, WorkerFailure) and not setback.lost:
                if self._doom is None:  # The others will say the same.
                    self._doom_with(setback.error())
                continue
            if isinstance(setback, WorkerFailure):
                reason = f"A worker's device failed while starting: {_first_line(setback)}"
            else:
                self._last_words.append(CrashTrace(member.worker, None))
                reason = f"A worker died while starting: {_cause(setback)}"
            if enough:
                self._session.say(f"{reason}. The run goes on without it.", "WARNING")
            else:
                self._count_failure(reason, None)
        self._hear_last_words()
        return bool(setbacks)

    def _hear_last_words(self, seconds: float = 0.0) -> None:
        while self._last_words and (text := self._last_words[0].hear(seconds)) is not None:
            del self._last_words[0]
            self._crash = text
            if text:
                self._session.say(f"A worker crashed: {text}", "WARNING")

    def _watch(
        self, members: list[WorkerHandle], stalls: HangDetector, first: bool
    ) -> dict[WorkerHandle, Any]:
        """Run one generation, until every member has returned or is lost."""
        link = self._link
        self._seat(members, first)
        outcomes: dict[WorkerHandle, Any] = {}
        deadline = None
        while busy := [member for member in members if member not in outcomes]:
            for member, result in self._roster.collect(busy, self._tick_seconds).items():
                if isinstance(result, RayError):
                    result = WorkerLost(f"Worker {members.index(member)} died ({_cause(result)})")
                    self._last_words.append(CrashTrace(member.worker, member.place.node))
                elif isinstance(result, WorkerFailure) and result.lost:
                    result = WorkerLost(
                        f"Worker {result.rank} lost its device ({_first_line(result)})"
                    )
                outcomes[member] = result
                if isinstance(
                    result, WorkerFailure
                ):  # The others may have a step to finish and save.
                    deadline = deadline or time.monotonic() + self._recovery.stall_seconds
            ranks = {m.worker: rank for rank, m in enumerate(members) if m not in outcomes}
            outcomes |= {members[rank]: WorkerLost(why) for rank, why in stalls.find(ranks).items()}
            if deadline is not None and time.monotonic() > deadline:
                return {member: outcomes.get(member, WorkerLost("")) for member in members}
            self._react(outcomes)
            link.tick()
            self._admit(0, enough=True)
            if not outcomes and (why := self._moves.tend(members)):
                self._parting = why
                link.direct(regroup=True, save_first=True)
            growing = len(self._roster.ready) > len(members) and not self._fixed
            if growing and not outcomes and not link.orders.regroup:
                link.direct(regroup=True)
        return outcomes

    def _seat(self, members: Sequence[WorkerHandle], first: bool) -> None:
        number, session = next(self._pool.generations), self._session
        workers = frozenset(member.worker for member in members)
        self._parting = ""
        self._link.direct(
            generation=number, members=workers, aborted=False, regroup=False, save_first=False
        )
        cpus = {node: resources.get("CPU", 0) for node, resources in nodes.alive().items()}
        generation = Generation(
            number=number,
            first=first,
            announce=not session.started,
            gated=session.released is not None,
            replaceable=True,
        )
        usable = {node: self._shape.cpus or count for node, count in cpus.items()}
        threads = self._shape.threads or fair_threads(members, usable)
        store = self._pool.store_address
        for rank, member in enumerate(members):
            assignment = RankAssignment(generation, rank, len(members), store, threads)
            member.call = member.slot.actor.train.remote(assignment)

    def _react(self, outcomes: dict[WorkerHandle, Any]) -> None:
        """Free those who wait for a lost worker, and take its right to write away."""
        orders = self._link.orders
        lost = {m.worker for m, result in outcomes.items() if isinstance(result, WorkerLost)}
        broken = any(
            isinstance(r, WorkerFailure) or getattr(r, "broken", False) for r in outcomes.values()
        )
        if lost & orders.members or (broken and not orders.aborted):
            self._link.direct(aborted=True, members=orders.members - lost)
        for member in outcomes:
            if member.worker in lost and member in self._roster.members:
                self._roster.replace(member)

    def _review(self, members: Sequence[WorkerHandle], results: Sequence[Any], jam: str) -> str:
        """After a group has parted. Returns the reason."""
        reasons, culprit, step = [], None, self._session.step
        self._moves.parted(results)
        for rank, (member, result) in enumerate(zip(members, results, strict=True)):
            if isinstance(result, WorkerLost):
                reasons.append(result.reason)
                culprit = rank if culprit is None else culprit
                continue
            member.progress, step = result.progress, max(step, result.steps)
            if isinstance(result, RegroupResult) and result.leaving:
                reasons.append(f"Worker {rank} was asked to leave")
                self._roster.replace(member)
        failing = [r for r, result in enumerate(results) if getattr(result, "failing", False)]
        if failing and culprit is None:
            return f"Worker {failing[0]} failed"
        broken = [
            result.cause
            for result in results
            if isinstance(result, RegroupResult) and result.broken
        ]
        planned = self._parting or "A worker joined"
        reason = "; ".join(reasons[:3]) or jam or (broken[0] if broken else planned)
        if step > self._furthest:
            self._furthest, self._failures = step, 0
        if culprit is not None or broken:
            self._count_failure(reason, culprit)
        return reason

    def _count_failure(self, reason: str, rank: int | None) -> None:
        self._failures += 1
        if self._failures > self._recovery.max_failures:
            self._hear_last_words(_PATIENCE_SECONDS)
            more = f"That is more than max_failures={self._recovery.max_failures} without progress."
            # The kernel's answer to a lack of memory is a kill, which leaves no last words.
            starved = "memory" in reason.lower() or ("died" in reason and not self._crash)
            hint = f"It may have run out of memory. {MEMORY_REMEDIES}" if starved else ""
            self._give_up("\n".join(filter(None, [f"{reason}. {more}", self._crash, hint])), rank)

    def _give_up(self, message: str, rank: int | None = None) -> None:
        self._doom_with(TrainingError(message, rank, max(self._furthest, 0) + 1))

    def _fail(self, failure: WorkerFailure, outcomes: dict[WorkerHandle, Any]) -> None:
        """Workers that agree on a failure have saved. Any that did not hear of it have yet to."""
        unaware = {m: r for m, r in outcomes.items() if isinstance(r, RegroupResult)}
        busy = any(member.call is not None for member in outcomes if member in self._roster.members)
        if busy or all(result.progress is None for result in unaware.values()):
            raise self._doom or failure.error()
        self._doom_with(failure.error())
        for member, result in outcomes.items():
            if member in unaware:
                member.progress = result.progress
            elif member in self._roster.members:
                self._roster.drop(member)

    def _doom_with(self, error: BaseException) -> None:
        """Have the survivors save, once; then fail."""
        if self._doom is not None:
            raise self._doom
        self._doom = error
        self._link.direct(stop=StopRequest("interrupted", str(error)))


def _free(shape: ResourceSpec) -> str:
    with contextlib.suppress(RayError):
        free, total = ray.available_resources(), ray.cluster_resources()
        parts = (
            f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in shape.resources
        )
        return f"Free now: {', '.join(parts)}."
    return ""


def _first_line(failure: WorkerFailure) -> str:
    return failure.summary.partition("\n")[0]


def _cause(error: RayError) -> str:
    """Ray's explanation of a death, without the ids that come before it."""
    lines = [line for line in str(error).strip().splitlines() if not line.startswith("\t")]
    return (
        lines[-1].removeprefix("The actor is dead because ").split(". ")[0][:300] if lines else ""
    )
