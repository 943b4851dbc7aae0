"""Connects the driver to the coordinator actor and the metrics actor."""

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
    """Sends the driver's commands and events to the service actors, and polls for replies.

    Only `catch_up` and `close` block.
    """

    def __init__(
        self, pool: ActorPool, session: DriverSession, recording: PickledJob, stall_seconds: float
    ):
        self._pool, self._session, self._recording = pool, session, recording
        self._stall_seconds = stall_seconds
        self.command = DriverCommand(session.recording.call, next(pool.generations))
        self.health: list[WorkerHealth] = []
        self._command_call: Any = None
        self._command_time = 0.0
        self._exchange_call: Any = None
        self._exchange_time = 0.0
        self._posted: list[Event] = []
        self._open_call: Any = self._open()
        self.send_command()

    def send_command(self, **changes: Any) -> None:
        """Apply `changes` to the driver command, and send it to the coordinator."""
        self.command, self.health = replace(self.command, **changes), []
        self._command_time = time.monotonic()
        self._command_call = self._pool.coordinator.set_command.remote(
            self.command, self._stall_seconds / 2
        )

    def tick(self) -> None:
        """Send what is due to both actors, and handle the replies that have arrived."""
        session, now = self._session, time.monotonic()
        session.check_lock()
        stop = self.command.stop or session.stop_request()
        wanted = replace(self.command, stop=stop, released=session.released, trace=session.trace)
        if wanted != self.command:
            self.send_command(**vars(wanted))
        elif self._command_call is None:
            if now - self._command_time > min(self._stall_seconds / 4, 2.0):
                self.send_command()  # Repeat it, since the coordinator may have been restarted.
        elif _is_done(self._command_call):
            self.health, self._command_call = _result(self._command_call, "coordinator"), None
        if self._open_call is not None and _is_done(self._open_call):
            self._open_call = _result(self._open_call, "metrics actor")
        if self._exchange_call is not None and _is_done(self._exchange_call):
            self._receive()
        if self._exchange_call is None and now - self._exchange_time > self._exchange_interval:
            self._posted += session.take_posted()
            self._exchange_call = self._pool.metrics.exchange.remote(self._posted)
            self._exchange_time = now

    def catch_up(self) -> None:
        """Show all events that the metrics actor has received so far."""
        for _ in range(2):
            if self._exchange_call is not None and ray.wait([self._exchange_call], timeout=30)[0]:
                self._receive()
            self._exchange_time = 0.0
            self.tick()

    def close(self, last: Sequence[Event], hurry: bool) -> list[Event]:
        """Revoke all workers' right to write, close the recording, and return unshown events."""
        self.send_command(members=frozenset(), aborted=True)
        unseen: list[Event] = []
        if self._session.disowned:
            self._pool.metrics.abandon.remote()
        try:
            if self._exchange_call is not None:
                unseen += ray.get(self._exchange_call, timeout=2 if hurry else _CLOSE_SECONDS) or []
            for _ in range(3):
                closing = self._pool.metrics.close.remote(last, self._active, hurry)
                if (rest := ray.get(closing, timeout=2 if hurry else _CLOSE_SECONDS)) is not None:
                    return [*unseen, *rest]
                self._open()
        except RayError:
            pass  # The run's status is stored, and `raytrainer sync` can send the rest.
        finally:
            # Else Ray reports the call that a kill cuts off.
            ray.wait([self._command_call], timeout=2)
        return unseen

    def _receive(self) -> None:
        """Show the metrics actor's reply, or reopen the recording if the actor has restarted."""
        events, self._exchange_call = _result(self._exchange_call, "metrics actor"), None
        if events is None:
            self._open_call = self._open()
        else:
            self._posted = []
            self._session.show(events)

    def _open(self) -> Any:
        """Ask the metrics actor to open this call's recording, and return the pending call."""
        call, started = self.command.call, self._session.started
        return self._pool.metrics.open.remote(call, self._recording, self._active, started)

    @property
    def _exchange_interval(self) -> float:
        """The seconds between requests for events. It is short until the first step is done."""
        session = self._session
        return (
            session.event_delay_seconds
            if session.step
            else min(session.event_delay_seconds, _START_SECONDS)
        )

    @property
    def _active(self) -> bool:
        """Whether the run's folder may be written to."""
        folder = self._session.folder
        return folder is not None and folder.touched and not self._session.disowned


def _is_done(call: Any) -> bool:
    """Return whether an actor call has finished, without waiting."""
    return bool(ray.wait([call], timeout=0)[0])


def _result(call: Any, actor: str) -> Any:
    """Return an actor call's result, translating Ray's errors into raytrainer's."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, RaytrainerError):
            raise error.cause from None
        raise TrainingError(f"The {actor} failed: {error.cause!r}") from error
    except RayActorError as error:
        raise TrainingError(f"The {actor} is gone, and Ray will not restart it") from error
