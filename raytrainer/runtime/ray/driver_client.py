"""Connects the driver to the actors that coordinate the workers and record the run's metrics."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from raytrainer.control.coordinator import DriverCommand, WorkerHealth
from raytrainer.errors import RaytrainerError, TrainingError
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.ray.job_pickling import PickledJob
from raytrainer.runtime.ray.worker_group import ActorPool
from raytrainer.tracking.events import Event

_START_SECONDS = 0.25
_CLOSE_SECONDS = 300.0  # The metrics actor bounds its own wait. This is for when it hangs.


class DriverClient:
    """Connects the driver to the coordinator actor and the metrics actor, by polling.

    Commands for the workers, such as to stop, go to the coordinator, which replies with the
    workers' health. The driver's log events go to the metrics actor, which replies with events to
    display. Only `catch_up` and `close` block.
    """

    def __init__(
        self, pool: ActorPool, session: DriverSession, recording: PickledJob, stall_seconds: float
    ):
        self._pool, self._session, self._recording = pool, session, recording
        self._stall_seconds = stall_seconds
        self.command = DriverCommand(session.recording.call, next(pool.generations))
        self.health: list[WorkerHealth] = []
        self._command_rpc: Any = None
        self._command_time = 0.0
        self._exchange_rpc: Any = None
        self._exchange_time = 0.0
        self._posted: list[Event] = []
        self._open_rpc: Any = self._open()
        self.send_command()

    def send_command(self, **changes: Any) -> None:
        """Update the driver's instructions for the workers, and send them to the coordinator actor.

        `changes` are fields of `DriverCommand`, which says which workers take part, and whether to
        stop, abort or form a new process group.
        """
        self.command, self.health = replace(self.command, **changes), []
        self._command_time = time.monotonic()
        self._command_rpc = self._pool.coordinator.set_command.remote(
            self.command, self._stall_seconds / 2
        )

    def tick(self) -> None:
        """Send due commands and events to the coordinator and metrics actors, and read replies.

        This never blocks.
        """
        session, now = self._session, time.monotonic()
        session.check_lock()
        stop = self.command.stop or session.stop_request()
        wanted = replace(
            self.command, stop=stop, decided_step=session.decided_step, trace=session.trace
        )
        if wanted != self.command:
            self.send_command(**vars(wanted))
        elif self._command_rpc is None:
            if now - self._command_time > min(self._stall_seconds / 4, 2.0):
                self.send_command()  # Repeat it, since the coordinator may have been restarted.
        elif _is_done(self._command_rpc):
            self.health, self._command_rpc = _result(self._command_rpc, "coordinator"), None
        if self._open_rpc is not None and _is_done(self._open_rpc):
            self._open_rpc = _result(self._open_rpc, "metrics actor")
        if self._exchange_rpc is not None and _is_done(self._exchange_rpc):
            self._receive()
        if self._exchange_rpc is None and now - self._exchange_time > self._exchange_interval:
            self._posted += session.take_posted()
            self._exchange_rpc = self._pool.metrics.exchange.remote(self._posted)
            self._exchange_time = now

    def catch_up(self) -> None:
        """Fetch and display all metric and log events that the metrics actor has so far."""
        for _ in range(2):
            if self._exchange_rpc is not None and ray.wait([self._exchange_rpc], timeout=30)[0]:
                self._receive()
            self._exchange_time = 0.0
            self.tick()

    def close(self, last: Sequence[Event], short_wait: bool) -> list[Event]:
        """Forbid all workers to write to the run, and have the metrics actor close the run's logs.

        `last` holds the driver's final log events, which are recorded first. With `short_wait`, as
        after a second Ctrl-C, the loggers get only a moment to finish. Returns the events not yet
        displayed.
        """
        self.send_command(members=frozenset(), aborted=True)
        unseen: list[Event] = []
        timeout = 2 if short_wait else _CLOSE_SECONDS
        if self._session.has_lost_lock:
            self._pool.metrics.abandon.remote()
        try:
            if self._exchange_rpc is not None:
                unseen += ray.get(self._exchange_rpc, timeout=timeout) or []
            for _ in range(3):
                closing = self._pool.metrics.close.remote(last, self._may_write, short_wait)
                if (rest := ray.get(closing, timeout=timeout)) is not None:
                    return [*unseen, *rest]
                self._open()
        except RayError:
            pass  # The run's status is stored, and `raytrainer sync` can send the rest.
        finally:
            # Without this wait, Ray would report the RPC that killing the actor interrupts.
            ray.wait([self._command_rpc], timeout=2)
        return unseen

    def _receive(self) -> None:
        """Display the events in the metrics actor's reply.

        If that actor has restarted, ask it instead to start recording this job again.
        """
        events, self._exchange_rpc = _result(self._exchange_rpc, "metrics actor"), None
        if events is None:
            self._open_rpc = self._open()
        else:
            self._posted = []
            self._session.show(events)

    def _open(self) -> Any:
        """Ask the metrics actor to start recording this job's events, and return the RPC."""
        call_id, started = self.command.call, self._session.started
        return self._pool.metrics.open.remote(call_id, self._recording, self._may_write, started)

    @property
    def _exchange_interval(self) -> float:
        """The seconds between polls of the metrics actor, a shorter time before the first step."""
        session = self._session
        return (
            session.event_delay_seconds
            if session.step
            else min(session.event_delay_seconds, _START_SECONDS)
        )

    @property
    def _may_write(self) -> bool:
        """Whether the metrics actor may write to the run's folder.

        That is so once this driver has created or started the run, while it holds the run's lock.
        """
        folder = self._session.folder
        return folder is not None and folder.is_written and not self._session.has_lost_lock


def _is_done(rpc: Any) -> bool:
    """Return whether an RPC to an actor has finished, without waiting."""
    return bool(ray.wait([rpc], timeout=0)[0])


def _result(rpc: Any, actor: str) -> Any:
    """Return the result of an RPC to an actor, translating Ray's errors into raytrainer's."""
    try:
        return ray.get(rpc)
    except RayTaskError as error:
        if isinstance(error.cause, RaytrainerError):
            raise error.cause from None
        raise TrainingError(f"The {actor} failed: {error.cause!r}") from error
    except RayActorError as error:
        raise TrainingError(f"The {actor} is gone, and Ray will not restart it") from error
