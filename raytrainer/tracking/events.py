"""Defines the events that a run emits, and the `Listener` protocol that receives them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base class of all events. Events are frozen dataclasses."""


@runtime_checkable
class Listener(Protocol):
    """Receives a run's events. Pass one in the `Trainer`'s `loggers`, or as its `progress`.

    A listener should ignore event types that it does not know.
    """

    def handle(self, events: Sequence[Event]) -> None:
        """Process the events that happened since the last call.

        Args:
            events: The new events, oldest first.
        """

    def close(self) -> None:
        """Release the listener's resources, after the last event of a `fit`."""


@dataclass(frozen=True, kw_only=True)
class RunStarted(Event):
    """Emitted once per `fit`, when training begins or resumes.

    Attributes:
        name: The run's name.
        step: The number of steps already done, which is above 0 on a resume.
        epochs: The number of epochs to train for, if that is set.
        workers: The number of workers.
        peers: How many of them share each sample, under context or tensor parallelism.
        device: The type of device that the workers train on. With several workers, the name of
            their communication backend follows after a comma.
        batch_size: The global batch size, if it is known.
        model: The name of the model's class.
        parameters: The model's number of parameters.
        trainable: The number of parameters that require a gradient.
    """

    name: str
    step: int
    epochs: int | None
    workers: int
    peers: int = 1
    device: str
    batch_size: int | None
    model: str
    parameters: int
    trainable: int


@dataclass(frozen=True, kw_only=True)
class RunDescribed(Event):
    """Emitted after `RunStarted`, with the settings of this `fit`. Secrets are redacted.

    Attributes:
        settings: The trainer's, learner's, optimizers' and schedulers' settings by name.
        params: The trainer's `params`, as dicts, lists and plain values.
        versions: The versions of Python and the main packages.
        git_commit: The commit of the script's repository, if it has one.
    """

    settings: dict[str, Any]
    params: dict[str, Any]
    versions: dict[str, str]
    git_commit: str | None


@dataclass(frozen=True, kw_only=True)
class SplitStarted(Event):
    """Emitted when the loop enters a split, such as training or validation.

    Attributes:
        split: The split's name, such as `"train"` or `"valid"`.
        epoch: The current epoch.
        step: The number of training steps done so far.
        done: The number of the split's steps or batches that are already done.
        total: The number of steps or batches in the split, if it is known.
        run_total: The number of steps in the whole run, if it is known.
    """

    split: str
    epoch: int
    step: int
    done: int
    total: int | None
    run_total: int | None


class StepRecord(NamedTuple):
    """The measurements of one training step, such as its loss, as stored in the run's files."""

    step: int
    epoch: int
    time: float
    loss: float
    lr: float
    grad_norm: float
    samples: int
    samples_per_second: float
    skipped: bool
    weight: float = math.nan  # The step's loss weight, such as its number of tokens.


STEP_METRICS = ("loss", "lr", "grad_norm", "samples_per_second")  # The fields that are plotted.


class StepValues(NamedTuple):
    """The numbers that user code logged in one training step, and the step's token throughput.

    `late` is true if they were logged in the `on_step_end` hook, not in the step function.
    """

    step: int
    late: bool
    time: float
    values: dict[str, float]


class BatchSplit(NamedTuple):
    """Records the worker count and microbatch size limit that a run used from `first_step` on.

    These decide how each batch is divided over ranks and into microbatches. `max_microbatch_size`
    is `None` if there was no limit.
    """

    first_step: int
    workers: int
    max_microbatch_size: int | None


BatchSplits = tuple[BatchSplit, ...]
Hyperparameters = Mapping[str, bytes]  # Each name has one packed double per parameter group.


@dataclass(frozen=True, kw_only=True)
class StepsDone(Event):
    """Emitted for one or more training steps that have finished.

    Attributes:
        steps: A record for each step, with `step`, `epoch`, `time`, `loss`, `lr`, `grad_norm`,
            `samples`, `samples_per_second`, `skipped` and `weight`.
        batch_splits: How batches were divided over ranks and into microbatches, in these steps and
            all earlier steps. The run records this for `replay`.
        hyperparameters: For each step, the optimizers' settings by name, as packed doubles with one
            for each parameter group. The run records these for `replay`.
    """

    steps: tuple[StepRecord, ...]
    batch_splits: BatchSplits = field(default=(), repr=False)
    hyperparameters: tuple[Hyperparameters, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class SplitEnded(Event):
    """Emitted when a split, such as training or validation, has its metrics computed.

    Attributes:
        split: The split's name.
        epoch: The current epoch.
        step: The number of training steps done so far.
        metrics: The split's metrics by name, such as `"valid/loss"`.
    """

    split: str
    epoch: int
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class EpochEnded(Event):
    """Emitted at the end of each epoch.

    Attributes:
        epoch: The epoch that ended.
        step: The number of training steps done so far.
        metrics: The epoch's metrics by name.
    """

    epoch: int
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """Emitted when a checkpoint has been written completely.

    Attributes:
        step: The step after which it was taken.
        epoch: The epoch in which it was taken.
        path: The checkpoint's folder.
    """

    step: int
    epoch: int
    path: str


@dataclass(frozen=True, kw_only=True)
class WorkersChanged(Event):
    """Emitted when training continues with a different set of workers.

    Attributes:
        workers: The new number of workers.
        reason: Why the set changed, such as the loss of a worker.
    """

    workers: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class TextLogged(Event):
    """Emitted when user code logs a text.

    Attributes:
        name: The name under which it was logged.
        text: The text, with secrets redacted.
        step: The step at which it was logged.
        rank: The rank that logged it.
    """

    name: str
    text: str
    step: int
    rank: int


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    """Emitted when the run ends, for any reason.

    Attributes:
        status: The run's final status, such as `"completed"` or `"failed"`.
        reason: Why the run ended.
    """

    status: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ValuesLogged(Event):
    """Emitted for the numbers that user code logged in one or more training steps.

    Attributes:
        rows: Records with `step`, `time`, `values` by name, and `late`, which says that they were
            logged in `on_step_end`. The values include the token throughput.
    """

    rows: tuple[StepValues, ...]


@dataclass(frozen=True, kw_only=True)
class MediaLogged(Event):
    """Emitted for each image or histogram that user code logs and the run stores.

    Attributes:
        name: The name under which it was logged.
        kind: `"image"` or `"histogram"`.
        data: A PNG file, or a JSON object with the bins' `edges` and `counts`.
        step: The step at which it was logged.
    """

    name: str
    kind: str
    data: bytes = field(repr=False)
    step: int


@dataclass(frozen=True, kw_only=True)
class SettingsResolved(Event):
    """Carries the optimizer settings, which only a worker knows, for the driver to store."""

    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class BatchesDone(Event):
    """Emitted as a pass without optimizer steps, such as validation, advances.

    Attributes:
        done: The number of the pass's batches that are done.
    """

    done: int


@dataclass(frozen=True, kw_only=True)
class HistoryChanged(Event):
    """Emitted for new or revised rows of the run's epoch and validation metrics.

    A receiver updates its copy of that history with `history[start:] = rows`.

    Attributes:
        start: The index of the first row that has changed.
        rows: All rows from that index on.
    """

    start: int
    rows: tuple[dict[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class WorkerReport(Event):
    """Emitted at intervals by each worker, with its system readings and its use of time.

    Attributes:
        rank: The worker's rank.
        host: The name of its machine.
        device: Its device.
        seconds: The time spent loading, computing and waiting since its last report.
        readings: Its CPU, memory and GPU readings by name, such as `"memory_mb"`.
    """

    rank: int
    host: str
    device: str
    seconds: dict[str, float]
    readings: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class LogLine(Event):
    """Emitted for a log record or a printed line.

    Attributes:
        rank: The rank that wrote it, or `None` for the driver.
        level: A logging level's name, `"PRINT"`, `"TRACEBACK"`, or `"NOTE"` for raytrainer's notes.
        text: The text, with secrets redacted.
        time: When it was written, in seconds since 1970.
        shown: Whether the user has seen it already, so that no display need repeat it.
        topic: If set, the run keeps this line as the topic's current warning.
    """

    rank: int | None
    level: str
    text: str
    time: float
    shown: bool = False
    topic: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrialPaused(Event):
    """Tells the driver that a Ray Tune trial is waiting to hear whether to continue or stop.

    `row` has the metrics for Tune to decide on. `folder` names the trial's checkpoint, if there is
    one.
    """

    row: dict[str, Any]
    number: int  # The row's position among those reported to Tune, from 1.
    folder: str | None


@dataclass(frozen=True, kw_only=True)
class FailureHint(Event):
    """Carries a likely cause of failure, sent ahead of an operation that may crash a worker.

    The user sees `text` only if the crash happens.
    """

    text: str


InternalEvent = SettingsResolved | TrialPaused | FailureHint


def public_events(events: Sequence[Event]) -> list[Event]:
    """Return the events that a user's listener receives, which are all but the internal ones."""
    return [event for event in events if not isinstance(event, InternalEvent)]
