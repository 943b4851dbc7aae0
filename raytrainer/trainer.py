"""The trainer."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from raytrainer.checkpoint.store import files_of
from raytrainer.config import TrainerConfig, fit_job, resuming
from raytrainer.data.factory import check_data
from raytrainer.debug.check.report import Report
from raytrainer.errors import TrainingError
from raytrainer.launch import Launch
from raytrainer.learner import Learner, valid_step_of
from raytrainer.redaction import redact
from raytrainer.result import Result
from raytrainer.run import Run, folder_of
from raytrainer.runtime.checkpoint_selection import choose_checkpoint
from raytrainer.runtime.job import Job, JobFinished, ResumeInfo
from raytrainer.storage.files import Files
from raytrainer.train.predictions import concatenate
from raytrainer.ui.display import say
from raytrainer.utils import validation

if TYPE_CHECKING:
    from ray.tune import ResultGrid, Trainable

    from raytrainer.debug.lr_finder import LRFinderResult
    from raytrainer.debug.replay.runner import Replay


@dataclass(kw_only=True, repr=False)
class Trainer(TrainerConfig):
    """How long to train, where, and what is recorded. `docs/api.md` describes each field."""

    _last_run: Files | None = field(default=None, init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        return redact(super().__repr__())

    def fit(
        self,
        learner: Learner,
        train: Any,
        valid: Any = None,
        *,
        resume_from: Any = None,
        new_data: bool = False,
    ) -> Result:
        """Train, or go on with the run of this name if it is the same job's.

        `resume_from` branches from another run's checkpoint, while this run has none of its own.
        With `new_data`, the branch begins a new epoch, on any data.
        """
        job = fit_job(self, learner, train, valid, resume_from, new_data)
        job = replace(job, resuming=resuming(self, learner, resume_from))
        with Launch(self) as call:
            result = call.fit(job)
        self._last_run = folder_of(result._run)
        return result

    def check(self, learner: Learner, train: Any, valid: Any = None, *, steps: int = 4) -> Report:
        """Try in `steps` steps whether the promise holds for this code, and print what breaks it.

        It works on copies, and stores nothing.
        """
        from raytrainer.debug.check.checks import check

        report = check(self, learner, train, valid, steps)
        say(str(report), sys.stdout)
        return report

    def evaluate(
        self, learner: Learner, data: Mapping[str, Any], *, checkpoint: Any = None
    ) -> dict[str, float]:
        """The loss and the validation metrics on each named data set.

        `checkpoint` may be `"best"` or `"last"`, for this trainer's run. Without it, that run's
        last is used. Before the run's first checkpoint, the model is used as it is given.
        """
        named = isinstance(data, Mapping) and all(isinstance(name, str) and name for name in data)
        if not named or not data:
            validation.refuse("data", type(data).__name__, "name each data set: {'test': loader}")
        return self._infer("evaluate", learner, data, checkpoint).values

    def predict(
        self,
        learner: Learner,
        data: Any,
        *,
        checkpoint: Any = None,
        output: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Every sample's `preds`, in the data's order. The weights are chosen as in `evaluate`.

        With `output`, the workers write them to that folder as Parquet, and its path is returned.
        """
        if output is None:
            parts = self._infer("predict", learner, {"data": data}, checkpoint).predictions
            return concatenate([preds for _, preds in sorted(parts, key=lambda part: part[0])])
        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            validation.refuse("output", output, "use a folder or a URI")
        self._infer("predict", learner, {"data": data}, checkpoint, folder := Files.at(output))
        return folder.uri

    def replay(
        self, learner: Learner, train: Any, step: int, *, phase: str | None = None
    ) -> Replay:
        """Rebuild that step of this trainer's run in this process. Nothing stored is changed.

        Of several phases it rebuilds the first, or the one that is named.
        """
        from raytrainer.debug.replay.runner import replay

        if (run := self._own_run(self._last_run)) is None:
            validation.refuse(
                "name", None, "replay needs the name of a run, or a fit by this trainer"
            )
        return replay(self, Run(run), learner, train, step, phase)

    def find_lr(
        self, learner: Learner, train: Any, *, low: float = 1e-7, high: float = 10, steps: int = 100
    ) -> LRFinderResult:
        """Raise the learning rate step by step, print the loss's curve, and suggest a rate.

        It leaves no run, and the model as it was.
        """
        from raytrainer.debug.lr_finder import find_lr

        return find_lr(self, learner, train, low, high, steps)

    def sweep(
        self,
        build: Callable[[dict[str, Any]], tuple[Any, ...]],
        space: Mapping[str, Any],
        *,
        samples: int = 1,
        scheduler: Any = None,
        search: Any = None,
        settings: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> ResultGrid:
        """Run a trial of this trainer on `build(config)` for each config from `space`.

        `settings(config)` gives the fields in which that trial's trainer differs.
        """
        from raytrainer.tuning.sweep import sweep

        return sweep(self, build, space, samples, scheduler, search, settings)

    def as_trainable(
        self,
        build: Callable[[dict[str, Any]], tuple[Any, ...]],
        settings: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> type[Trainable]:
        """A Tune trainable, with its resources declared, for your own `Tuner`."""
        from raytrainer.tuning.sweep import trainable

        return trainable(self, build, settings)

    def _infer(
        self,
        kind: str,
        learner: Learner,
        data: Mapping[str, Any],
        checkpoint: Any,
        output: Files | None = None,
    ) -> JobFinished:
        plan = self._plan(learner)
        if kind == "evaluate":
            valid_step_of(learner)  # A learner without one is refused.
        for name, each in data.items():
            check_data(name, each)
        weights = choose_checkpoint(
            checkpoint,
            self._own_run(self._last_run),
            None if self.monitor == TrainerConfig.monitor and self.mode is None else plan.monitor,
            is_module=isinstance(learner.model, torch.nn.Module),
            has_init=plan.init is not None,
        )
        start = None if weights is None else files_of(weights)
        with Launch(self) as call:
            finished = call.conduct(
                Job(
                    kind=kind,
                    plan=plan,
                    learner=learner,
                    data=dict(data),
                    start_from=start,
                    output=output,
                    resuming=None if output is None else ResumeInfo(if_exists=self.if_exists),
                )
            )
        if finished.stop.status != "completed":
            raise TrainingError(f"{kind} was stopped before its end: {finished.stop.reason}")
        return finished
