"""Defines the job that a worker receives, and the outcomes that it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.learner import Learner
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.storage.files import Files
from raytrainer.train.errors import WorkerFailure

SMALL_WEIGHTS = 256 << 20  # Bytes. Larger weights return through a checkpoint if possible.
NO_SOURCE = "not given"


@dataclass(frozen=True, kw_only=True)
class ResumeInfo:
    """Holds what a worker needs to tell whether a stored result belongs to this job.

    Attributes:
        if_exists: The trainer's setting.
        is_named: The user chose the name, so another job may choose it too.
        settings: The facts of the trainer's and the learner's settings, and of the params.
        source: The fact of the checkpoint that `resume_from` names, if that is known.
    """

    if_exists: str
    is_named: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None

    @property
    def accepts_changes(self) -> bool:
        """Whether the user has asked to continue a stored result whatever has changed."""
        return self.if_exists == "resume"


@dataclass(frozen=True, kw_only=True)
class Job:
    """Holds everything that a worker needs to run one `fit`, `evaluate` or `predict` call."""

    kind: str  # "fit", "evaluate" or "predict".
    config: WorkerConfig
    learner: Learner
    data: Mapping[str, Any]
    files: Files | None = None  # The run's folder.
    start_from: Files | None = None  # A checkpoint's folder.
    output: Files | None = None  # For predictions.
    new_data: bool = False  # What that checkpoint says of its data does not apply.
    returns_weights: bool = True
    resume_info: ResumeInfo | None = (
        None  # A scratch run has none, and its identity is not checked.
    )
    step_limits: Mapping[str, int] = field(
        default_factory=dict
    )  # Step limit of an epoch, by data name.

    @property
    def accepts_changes(self) -> bool:
        """Whether the user has asked to continue a stored result whatever has changed."""
        return self.resume_info is not None and self.resume_info.accepts_changes


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Describes a generation: the set of workers between two changes of membership."""

    number: int = 0
    first: bool = True  # This is the call's first generation.
    announce: bool = True  # The driver has not heard yet that the run started.
    gated: bool = False  # A sweep or Ray Train must see each history row before the run goes on.
    replaceable: bool = False  # If a worker is lost, another generation follows.


@dataclass(frozen=True, kw_only=True)
class JobFinished:
    """Holds a worker's result of a call that has ended without an error."""

    stop: StopRequest
    progress: int | None = None  # As in `RegroupResult`.
    steps: int = 0
    epochs: int = 0
    history: list[Row] = field(default_factory=list)
    weights: dict[str, Any] | None = None
    values: dict[str, float] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)  # This call's, which the driver adds.
    predictions: list[tuple[tuple[int, ...], Any]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RegroupResult:
    """Reports that a generation has ended, and that this worker can join the next one."""

    progress: int | None  # How advanced its state is. `None` if it has no consistent one.
    steps: int
    broken: bool  # The group broke, instead of ending by agreement at a control sync.
    leaving: bool = False  # This worker was asked to leave, as by SIGTERM.
    parting: bool = False  # The control sync decided to save before regrouping.
    saved: bool = False  # A checkpoint holds its state.
    failing: bool = False  # It will report a failure to the next group, which then saves.
    cause: str = ""


Outcome = JobFinished | RegroupResult | WorkerFailure
