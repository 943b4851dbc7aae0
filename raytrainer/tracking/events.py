"""What a `Listener` is told. Listeners should ignore kinds of event that they do not know."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events."""


@runtime_checkable
class Listener(Protocol):
    def handle(self, events: Sequence[Event]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class RunStarted(Event):
    """Once per `fit`. `step` is above 0 when the run resumes."""

    name: str
    step: int
    epochs: int | None
    workers: int
    device: str
    batch_size: int | None
    model: str
    parameters: int
    trainable: int


@dataclass(frozen=True, kw_only=True)
class SplitStarted(Event):
    """`done` and `total` count the split's steps or batches, `run_total` the run's steps."""

    split: str
    epoch: int
    step: int
    done: int
    total: int | None
    run_total: int | None


class StepRecord(NamedTuple):
    step: int
    epoch: int
    time: float
    loss: float
    lr: float
    grad_norm: float
    samples: int
    samples_per_second: float
    skipped: bool
    weight: float = math.nan


STEP_METRICS = ("loss", "lr", "grad_norm", "samples_per_second")  # Those that have a curve.


class StepValues(NamedTuple):
    """The numbers that were logged in a step, or `late`, in its hook."""

    step: int
    late: bool
    time: float
    values: dict[str, float]


class BatchSplit(NamedTuple):
    """From the step `first` on, batches went to so many workers, in pieces of at `most` so many."""

    first: int
    workers: int
    most: int | None


Cuts = tuple[BatchSplit, ...]
Hyperparameters = Mapping[str, bytes]  # By name, a packed double for each parameter group.


@dataclass(frozen=True, kw_only=True)
class StepsDone(Event):
    steps: tuple[StepRecord, ...]
    batch_splits: Cuts = field(
        default=(), repr=False
    )  # Of these steps, and of all that led to them.
    hyperparameters: tuple[Hyperparameters, ...] = field(default=(), repr=False)  # For each step.


@dataclass(frozen=True, kw_only=True)
class SplitEnded(Event):
    split: str
    epoch: int
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class EpochEnded(Event):
    epoch: int
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    step: int
    epoch: int
    path: str


@dataclass(frozen=True, kw_only=True)
class WorkersChanged(Event):
    workers: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class TextLogged(Event):
    name: str
    text: str
    step: int
    rank: int


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    status: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ValuesLogged(Event):
    rows: tuple[StepValues, ...]


@dataclass(frozen=True, kw_only=True)
class MediaLogged(Event):
    """`kind` is `"image"`, with a PNG, or `"histogram"`, with JSON. Only the record gets it."""

    name: str
    kind: str
    data: bytes
    step: int


@dataclass(frozen=True, kw_only=True)
class SettingsResolved(Event):
    """Settings that only a worker knows."""

    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class BatchesDone(Event):
    """How far a split without steps, such as validation, has come."""

    done: int


@dataclass(frozen=True, kw_only=True)
class HistoryChanged(Event):
    """`history[start:] = rows`."""

    start: int
    rows: tuple[dict[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class WorkerReport(Event):
    """`seconds` is the time in each phase since the last report."""

    rank: int
    host: str
    device: str
    seconds: dict[str, float]
    readings: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class LogLine(Event):
    """A log record or a printed line. `rank` is `None` for the driver."""

    rank: int | None
    level: str  # A logging level's name, "PRINT", "TRACEBACK", or "NOTE" for what we tell.
    text: str
    time: float
    shown: bool = False  # The user's own logging set-up has dealt with it.
    topic: str | None = None  # Makes it one of the run's warnings, in place of the topic's last.


@dataclass(frozen=True, kw_only=True)
class TrialPaused(Event):
    """A trial waits for Tune's judgement of `row`. `folder` names its checkpoint, if any."""

    row: dict[str, Any]
    number: int  # Among the rows that are judged, from 1.
    folder: str | None


@dataclass(frozen=True, kw_only=True)
class FailureHint(Event):
    """The likely cause, if the work that is about to begin fails."""

    text: str
