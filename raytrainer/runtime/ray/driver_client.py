"""The driver's traffic with the coordinator and the metrics actor. It never waits for either."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from raytrainer.control.coordinator import DriverCommand, WorkerHealth
from raytrainer.errors import RaytrainerError, TrainingError
from raytrainer.runtime.ray.job_pickling import PickledJob
from raytrainer.runtime.ray.worker_group import ActorPool
from raytrainer.runtime.session import DriverSession
from raytrainer.tracking.events import Event

_START_SECONDS = 0.25
_CLOSE_SECONDS = 300.0  # The metrics actor bounds its own wait. This is for when it hangs.


class DriverClient:
    def __init__(
        self, pool: ActorPool, session: DriverSession, recording: PickledJob, stall_seconds: float
    ):
        self._pool, self._session, self._recording = pool, session, recording
        self._stall_seconds = stall_seconds
        self.orders = DriverCommand(session.recording.call, next(pool.generations))
        self.health: list[WorkerHealth] = []
        self._directing: Any = None
        self._directed = 0.0
        self._exchanging: Any = None
        self._exchanged = 0.0
        self._posted: list[Event] = []
        self._opening: Any = self._open()
        self.direct()

    def direct(self, **changes: Any) -> None:
        self.orders, self.health = replace(self.orders, **changes), []
        self._directed = time.monotonic()
        self._directing = self._pool.coordinator.direct.remote(self.orders, self._stall_seconds / 2)

    def tick(self) -> None:
        session, now = self._session, time.monotonic()
        session.check_claim()
        stop = self.orders.stop or session.stop_request()
        wanted = replace(self.orders, stop=stop, released=session.released, trace=session.trace)
        if wanted != self.orders:
            self.direct(**vars(wanted))
        elif self._directing is None:
            if now - self._directed > min(self._stall_seconds / 4, 2.0):
                self.direct()  # Again and again: the coordinator may have been restarted.
        elif _is_done(self._directing):
            self.health, self._directing = _result(self._directing, "coordinator"), None
        if self._opening is not None and _is_done(self._opening):
            self._opening = _result(self._opening, "metrics actor")
        if self._exchanging is not None and _is_done(self._exchanging):
            self._receive()
        if self._exchanging is None and now - self._exchanged > self._period:
            self._posted += session.take_posted()
            self._exchanging = self._pool.metrics.exchange.remote(self._posted)
            self._exchanged = now

    def catch_up(self) -> None:
        """Show all that the metrics actor has taken in so far."""
        for _ in range(2):
            if self._exchanging is not None and ray.wait([self._exchanging], timeout=30)[0]:
                self._receive()
            self._exchanged = 0.0
            self.tick()

    def close(self, last: Sequence[Event], hurry: bool) -> list[Event]:
        self.direct(members=frozenset(), aborted=True)
        unseen: list[Event] = []
        if self._session.disowned:
            self._pool.metrics.abandon.remote()
        try:
            if self._exchanging is not None:
                unseen += ray.get(self._exchanging, timeout=2 if hurry else _CLOSE_SECONDS) or []
            for _ in range(3):
                closing = self._pool.metrics.close.remote(last, self._active, hurry)
                if (rest := ray.get(closing, timeout=2 if hurry else _CLOSE_SECONDS)) is not None:
                    return [*unseen, *rest]
                self._open()
        except RayError:
            pass  # The run's status is stored, and `raytrainer sync` can send the rest.
        finally:
            # Else Ray reports the call that a kill cuts off.
            ray.wait([self._directing], timeout=2)
        return unseen

    def _receive(self) -> None:
        events, self._exchanging = _result(self._exchanging, "metrics actor"), None
        if events is None:
            self._opening = self._open()
        else:
            self._posted = []
            self._session.show(events)

    def _open(self) -> Any:
        call, started = self.orders.call, self._session.started
        return self._pool.metrics.open.remote(call, self._recording, self._active, started)

    @property
    def _period(self) -> float:
        """Between two requests for news. That of the start is not left waiting."""
        session = self._session
        return session.news_seconds if session.step else min(session.news_seconds, _START_SECONDS)

    @property
    def _active(self) -> bool:
        """Whether the run's folder may be written to."""
        folder = self._session.folder
        return folder is not None and folder.touched and not self._session.disowned


def _is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def _result(call: Any, actor: str) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, RaytrainerError):
            raise error.cause from None
        raise TrainingError(f"The {actor} failed: {error.cause!r}") from error
    except RayActorError as error:
        raise TrainingError(f"The {actor} is gone, and Ray will not restart it") from error
