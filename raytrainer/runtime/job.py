"""Defines `Job`, the work that the driver sends to a worker, and the outcomes that come back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.learner import Learner
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.storage.files import Files
from raytrainer.train.error_sync import WorkerFailure

SMALL_WEIGHTS = 256 << 20  # Bytes. Larger weights return through a checkpoint if possible.
NO_SOURCE = "not given"


@dataclass(frozen=True, kw_only=True)
class ResumeInfo:
    """Holds what a worker needs to decide whether to continue a stored run or stored predictions.

    They are continued only if they came from the same code, model and data, unless `if_exists` is
    `"resume"`.

    Attributes:
        if_exists: The trainer's `if_exists` setting.
        is_named: Whether the user chose the run's name, which an unrelated fit may then reuse.
        settings: The trainer's and the learner's settings and the params, in comparable form.
        source: A description of the checkpoint that `resume_from` names, if that is known.
    """

    if_exists: str
    is_named: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None

    @property
    def accepts_changes(self) -> bool:
        """Whether to resume even if the code, model or data has changed (`if_exists="resume"`)."""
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
    imports: bool = False  # `start_from` is another trainer's file instead.
    # What `Learner.processor` has saved. The workers get these files, and not the processor.
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    # The driver's calls of transformers' `register_for_auto_class`, which pickling does not carry.
    auto_classes: Mapping[str, str] = field(default_factory=dict)
    output: Files | None = None  # The folder that predictions are written to.
    new_data: bool = False  # The loader state in the `start_from` checkpoint is ignored.
    returns_weights: bool = True
    # A scratch run has no resume info, and its identity is not checked.
    resume_info: ResumeInfo | None = None
    # This limits the steps of an epoch, for each named data set.
    step_limits: Mapping[str, int] = field(default_factory=dict)

    @property
    def accepts_changes(self) -> bool:
        """Whether to resume even if the code, model or data has changed (`if_exists="resume"`)."""
        return self.resume_info is not None and self.resume_info.accepts_changes


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Describes a generation: the set of workers between two changes of membership."""

    number: int = 0
    first: bool = True  # This is the trainer call's first generation.
    announces_start: bool = True  # The driver has not heard yet that the run started.
    # A sweep or Ray Train must see each history row before the run goes on.
    pauses_after_rows: bool = False
    replaceable: bool = False  # If a worker is lost, another generation follows.


@dataclass(frozen=True, kw_only=True)
class JobFinished:
    """Holds a worker's result of a `fit`, `evaluate` or `predict` that ended without an error."""

    stop: StopRequest
    change_count: int | None = None  # See `RegroupResult.change_count`.
    steps: int = 0
    epochs: int = 0
    history: list[Row] = field(default_factory=list)
    weights: dict[str, Any] | None = None
    callback_states: list[Any] = field(default_factory=list)  # Those of the learner's callbacks.
    extra_state: dict[str, Any] | None = None  # It belongs to `weights`.
    values: dict[str, float] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)  # The driver adds these, by topic.
    predictions: list[tuple[tuple[int, ...], Any]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RegroupResult:
    """Reports that a worker's process group has ended, and that it can join the next group."""

    change_count: (
        int | None
    )  # How advanced the worker's state is, or None if it has no consistent one.
    steps: int
    broken: bool  # The group broke, instead of ending by agreement at a control sync.
    leaving: bool = False  # This worker was asked to leave, as by SIGTERM.
    save_first: bool = False  # The control sync decided to save before regrouping.
    saved: bool = False  # A checkpoint holds this worker's training state.
    failing: bool = False  # The worker will report a failure to the next group, which then saves.
    cause: str = ""


Outcome = JobFinished | RegroupResult | WorkerFailure
