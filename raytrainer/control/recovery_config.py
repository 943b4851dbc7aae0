"""Defines the fault tolerance settings, and the heartbeat interval that follows from them."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.control.pending_actions import Every
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

# These activities of a worker last as long as the slowest worker makes them.
COLLECTIVE_ACTIVITIES = ("connecting", "exchanging")


@check_argument_names
@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Configures fault tolerance: how long to wait for workers and how often to replace them.

    Args:
        max_failures: How many lost workers the run recovers from without completing a step in
            between. After one more, `fit` raises.
        stall_seconds: A worker that is silent or stuck for this long is replaced.
        start_seconds: How long to wait for workers to be placed, to start and to build the model.
        exact_streams: Whether a resume must give exactly the batches that would have come next. If
            an `IterableDataset`'s own saved position loses or repeats samples, the dataset is then
            read again from its start. With False, an inexact resume continues with a warning.
        spare_every: How often state that only one worker holds is replicated to another worker's
            memory. `None` turns replication off.
        standby_workers: How many more workers wait with the model and the data built, to take a
            lost worker's place at once. Each reserves a worker's resources, and trains nothing.
    """

    max_failures: int = 3
    stall_seconds: float = 600
    start_seconds: float = 600
    exact_streams: bool = True
    spare_every: Every | None = Every(seconds=30)  # noqa: RUF009 - it is frozen.
    standby_workers: int = 0

    def __post_init__(self) -> None:
        validation.check_integer("Recovery.max_failures", self.max_failures, 0)
        validation.check_integer("Recovery.standby_workers", self.standby_workers, 0)
        validation.check_positive("Recovery.stall_seconds", self.stall_seconds)
        validation.check_positive("Recovery.start_seconds", self.start_seconds)
        validation.check_choice("Recovery.exact_streams", self.exact_streams, (False, True))
        validation.check_instance(
            "Recovery.spare_every", self.spare_every, (Every, type(None)), "rt.Every(...) or None"
        )


def heartbeat_interval(workers: int, stall_seconds: float) -> float:
    """Return the seconds between two heartbeats. The interval grows with the worker count."""
    return min(max(workers / 128, 2.0), stall_seconds / 4)
