"""What a worker is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from raytrainer.checkpoint.retention import Checkpoints
from raytrainer.control.coordinator import Request, Stop, Verdict
from raytrainer.control.every import Every
from raytrainer.control.monitor import Monitor, Row
from raytrainer.engine.context import Callback
from raytrainer.engine.failure import Failure
from raytrainer.engine.strategy import Strategy
from raytrainer.learner import Learner
from raytrainer.metrics.events import Paused
from raytrainer.metrics.recorder import Delivery
from raytrainer.storage.files import Files


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The trainer's settings that workers need, with every default resolved."""

    epochs: int | None
    max_steps: int | None
    seed: int
    deterministic: bool
    strategy: str | Strategy
    loop: Callable[[Any], None] | None
    metrics: Mapping[str, Any]
    monitor: Monitor
    bests: Sequence[Monitor]  # A new best in any of these is saved.
    watched: Mapping[str, str]  # Metrics that something must produce, and the setting naming each.
    validate_every: Every
    early_stopping: Callable[[Sequence[Row]], str | None] | None
    checkpoints: Checkpoints | None
    callbacks: Sequence[Callback]


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: str  # "fit", "evaluate" or "predict".
    plan: Plan
    learner: Learner
    data: Mapping[str, Any]
    files: Files | None = None  # The run's folder.
    start_from: Files | None = None  # A checkpoint's folder.


@dataclass(frozen=True, kw_only=True)
class Seat:
    """A worker's place in one generation."""

    generation: int = 0
    announce: bool = True  # The driver has not heard yet that the run started.
    gated: bool = False  # Somebody judges each row of the history before the run goes on.
    crowded: bool = False  # Ray Data would find no CPU outside the workers' own reservation.


@dataclass(frozen=True, kw_only=True)
class Finished:
    stop: Stop
    progress: int | None = None  # As in `Regroup`.
    steps: int = 0
    epochs: int = 0
    history: list[Row] = field(default_factory=list)
    weights: dict[str, Any] | None = None
    values: dict[str, float] = field(default_factory=dict)
    predictions: list[tuple[tuple[int, ...], Any]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Regroup:
    """The group is over, and this worker can take a seat in the next."""

    progress: int | None  # How advanced its state is. `None` if it has none.
    steps: int
    broken: bool  # As opposed to agreed at a meeting.
    leaving: bool = False
    cause: str = ""


Outcome = Finished | Regroup | Failure


class Link(Protocol):
    """A worker's line to the coordinator and the recorder."""

    call: str

    @property
    def meet(self) -> bool:
        """Whether the coordinator wants a meeting. Reading this waits for nothing."""

    @property
    def leaving(self) -> bool:
        """Whether this worker has been told that its machine is going away."""

    def alarm(self) -> None:
        """Have all workers break off what they are doing, and meet."""

    def verdict(self, requests: Sequence[Request]) -> Verdict: ...

    def guard(self) -> None:
        """Raise if this worker has been replaced."""

    def send(self, delivery: Delivery) -> str | None: ...

    def report(self, paused: Paused) -> None:
        """Hand a row and its checkpoint to a launcher. Every worker calls this."""

    def reach(self, files: Files) -> Files:
        """The driver's folder, as this worker can get at it."""
