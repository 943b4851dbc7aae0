"""Defines the interface through which a worker's training reaches its back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from raytrainer.control.coordinator import SyncDecision, SyncRequest, TraceRequest
from raytrainer.storage.files import Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tracking.recorder import EventBatch


class ControlClient(Protocol):
    """Connects a worker to the coordinator and the metrics actor."""

    call: str  # Identifies this invocation of fit, evaluate or predict.
    machine: str  # Equal on the workers that would be lost together.

    @property
    def wants_sync(self) -> bool:
        """Return whether the coordinator wants a control sync. Reading this never blocks."""

    @property
    def is_leaving(self) -> bool:
        """Return whether this worker has been told that its machine is going away."""

    @property
    def trace_request(self) -> TraceRequest | None:
        """Return the latest request for a profiler trace that the driver has received."""

    def request_sync(self) -> None:
        """Ask all workers to interrupt what they are doing and join a control sync."""

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        """Send the ranks' requests to the coordinator, and return its decision for all of them."""

    def raise_if_replaced(self) -> None:
        """Raise if this worker has been replaced, and so may write nothing more."""

    def send(self, delivery: EventBatch) -> str | None:
        """Send a batch of events to the metrics actor, and return its acknowledgement."""

    def report(self, paused: TrialPaused) -> None:
        """Hand a history row and its checkpoint to a launcher. Every worker calls this."""

    def resolve_files(self, files: Files) -> Files:
        """Return a folder of the driver's in a form that this worker can access."""
