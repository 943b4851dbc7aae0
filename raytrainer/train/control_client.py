"""Defines the interface through which a worker reaches the coordinator and the metrics actor.

A control sync is the collective in which all ranks get one decision from the coordinator. A
launcher is a framework that starts the workers, such as Ray Train.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from raytrainer.control.coordinator import SyncDecision, SyncRequest, TraceRequest
from raytrainer.storage.files import Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tracking.recorder import EventBatch


class ControlClient(Protocol):
    """Connects a worker to the coordinator and the metrics actor.

    The coordinator decides when all workers stop, save or regroup. The metrics actor writes the
    run's metrics and feeds the loggers.
    """

    call: str  # Identifies this invocation of fit, evaluate or predict.
    machine: str  # Equal on the workers that would be lost together.

    @property
    def wants_sync(self) -> bool:
        """Return whether the ranks have been asked to pause for a decision by the coordinator.

        The decision may be to stop, save or validate, for example. This never blocks.
        """

    @property
    def is_leaving(self) -> bool:
        """Return whether this worker has been told that its machine is going away."""

    @property
    def trace_request(self) -> TraceRequest | None:
        """Return the latest request for a profiler trace that the driver has received."""

    def request_sync(self) -> None:
        """Ask all workers to pause and get the coordinator's decision, such as to stop or save."""

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        """Send the coordinator the ranks' requests, such as to stop, and return its decision.

        The one decision holds for all ranks.
        """

    def raise_if_replaced(self) -> None:
        """Raise if another worker has taken this one's place, so this one must write no files."""

    def send(self, batch: EventBatch) -> str | None:
        """Send a batch of events to the metrics actor, and return its acknowledgement."""

    def report(self, paused: TrialPaused) -> None:
        """Report a trial's newest metrics and checkpoint to Ray Train, if it launched the workers.

        `paused` has those metrics and the checkpoint's folder. Every worker calls this.
        """

    def resolve_files(self, files: Files) -> Files:
        """Return a `Files` object through which this worker can read and write the folder `files`.

        The result may differ from `files` if the folder is on the local disk of the driver, the
        process that called `fit`, and this worker is on another machine.
        """
