"""Implements `fast_dev_run`: a fit of one step and one validation batch that leaves no trace."""

from __future__ import annotations

import contextlib
import copy
import io
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from torch import nn

from raytrainer.config import TrainerConfig, make_fit_job
from raytrainer.data.resume.previous_fit import preserving_previous_fit
from raytrainer.debug.isolation import RestorableModel
from raytrainer.errors import ConfigError
from raytrainer.introspection.restore_point import RestorePoint
from raytrainer.launch import Launch
from raytrainer.learner import Learner, frozen_of, phases_of
from raytrainer.result import Result
from raytrainer.runtime.job import Job
from raytrainer.text import printable
from raytrainer.ui.display import print_line


class DevRunResult(Result):
    """Holds the status and metrics of a `fast_dev_run`, which has no folder and no weights."""

    def __init__(self, result: Result, learner: Learner) -> None:
        vars(self).update(vars(result))
        self._learner, self._model_or_factory = learner, learner.model
        self.path = None  # type: ignore[assignment]

    @cached_property
    def model(self) -> nn.Module:
        """Return the learner's model as it was before the step."""
        model = self._model_or_factory
        return model if isinstance(model, nn.Module) else self._build_model(reads_init=True)

    def summary(self) -> str:
        """Return the status, warnings and metrics as plain text."""
        values = [f"{name}: {value:.4g}" for name, value in self.metrics.items() if "/" in name]
        title = f"fast_dev_run {self.status}, and stored nothing."
        return printable("\n".join([title, *self.warnings, *values]))


def dev_run(config: TrainerConfig, learner: Learner, train: Any, valid: Any) -> Result:
    """Train for one step and validate on one batch of each set, in temporary storage.

    The caller's modules, data and callbacks are restored afterward. Schedulers get the total of the
    whole run, since some cannot be built for a single step.
    """
    with contextlib.ExitStack() as undo:
        settings = replace(
            TrainerConfig(**{f.name: getattr(config, f.name) for f in fields(TrainerConfig)}),
            name="fast_dev_run",
            storage_path=undo.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-")),
            storage_filesystem=None,
            loggers=[],
            log_file=False,
            progress="none",
        )
        job = _isolated(_shortened(make_fit_job(settings, learner, train, valid, None)), undo)
        with Launch(settings) as launch:
            result = DevRunResult(launch.fit(job), learner)
    if config.progress != "none":
        print_line(result.summary(), sys.stdout)
    return result


def _shortened(job: Job) -> Job:
    """Return the job cut down to one short epoch, without what judges or keeps its results."""
    config = replace(
        job.config,
        fast_dev_run=True,
        checkpoints=None,
        early_stopping=None,
        required_metrics={},
        skip_steps=frozenset(),
        profile=None,
    )
    steps = max(phase.every for phase in phases_of(job.learner))  # Each phase gets its turn.
    limits = dict.fromkeys(job.data, 1) | {"train": steps}
    return replace(job, config=config, step_limits=limits, returns_weights=False)


def _isolated(job: Job, undo: contextlib.ExitStack) -> Job:
    """Return a job whose changes to the caller's objects are undone when `undo` closes."""
    learner, config = job.learner, job.config
    frozen = frozen_of(learner)
    data = {name: _rereadable(name, value) for name, value in job.data.items()}
    parts = [learner, config, *learner.phases, *frozen.values()]
    roots = [value for part in parts for value in vars(part).values()]
    undo.callback(RestorePoint(roots).restore)
    undo.callback(RestorePoint(data.values()).restore)
    undo.enter_context(preserving_previous_fit())
    learner = replace(
        learner,
        model=RestorableModel(learner.model, undo),
        frozen={
            name: replace(source, model=RestorableModel(source.model, undo))
            for name, source in frozen.items()
        },
    )
    return replace(job, learner=learner, data=data)


def _rereadable(name: str, data: Any) -> Any:
    """Return the data or, if it draws from an iterator, a copy with an iterator of its own."""
    if not (iterators := _iterators(data)):
        return data
    with contextlib.suppress(Exception):  # Few iterators can be copied.
        copied = copy.deepcopy(data)
        if iterators.keys().isdisjoint(_iterators(copied)):
            return copied
    kind = type(next(iter(iterators.values()))).__name__
    raise ConfigError(
        f"fast_dev_run would use up batches of {name}, which draws from a {kind} that can be read "
        "only once. Create that in the data's __iter__, or pass a function that builds the data."
    )


def _iterators(data: Any) -> dict[int, Any]:
    """Return by id the iterators that reading the data may advance for good."""
    found = RestorePoint([data]).irreversible
    return {id(v): v for v in found if isinstance(v, Iterator) and not isinstance(v, io.IOBase)}
