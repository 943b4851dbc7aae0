"""What training needs of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from raytrainer.control.coordinator import SyncDecision, SyncRequest, TraceRequest
from raytrainer.storage.files import Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tracking.recorder import EventBatch


class ControlClient(Protocol):
    """A worker's line to the coordinator and the recorder."""

    call: str
    machine: str  # Equal on the workers that would be lost together.

    @property
    def meet(self) -> bool:
        """Whether the coordinator wants a meeting. Reading this waits for nothing."""

    @property
    def leaving(self) -> bool:
        """Whether this worker has been told that its machine is going away."""

    @property
    def trace(self) -> TraceRequest | None:
        """What the driver has last been asked to have traced."""

    def alarm(self) -> None:
        """Have all workers break off what they are doing, and meet."""

    def verdict(self, requests: Sequence[SyncRequest]) -> SyncDecision: ...

    def guard(self) -> None:
        """Raise if this worker has been replaced."""

    def send(self, delivery: EventBatch) -> str | None: ...

    def report(self, paused: TrialPaused) -> None:
        """Hand a row and its checkpoint to a launcher. Every worker calls this."""

    def reach(self, files: Files) -> Files:
        """The driver's folder, as this worker can get at it."""
