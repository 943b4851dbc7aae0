"""What `fit` returns, and the way from a checkpoint back to a model."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.pinned_weights import PinnedWeights
from raytrainer.checkpoint.store import (
    SEAL,
    CheckpointStore,
    ReplacedError,
    StoredCheckpoint,
    files_of,
    find_again,
    locate,
    manifest_of,
    seal_of,
)
from raytrainer.control.early_stopping import Row
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import CheckpointError
from raytrainer.model import load
from raytrainer.model.build import build_model, on_cpu, put
from raytrainer.model.meta_init import MetaInitializer
from raytrainer.run import Run, folder_of, format_run_summary, read_run_status
from raytrainer.runtime.job import SMALL_WEIGHTS, Job, JobFinished
from raytrainer.storage import layout
from raytrainer.utils import validation
from raytrainer.utils.process_lock import TORCH_LOCK
from raytrainer.utils.seeding import preserve_rng_state

if TYPE_CHECKING:
    from ray.train import Checkpoint

_CPU = torch.device("cpu")


def load_weights(model: nn.Module, checkpoint: Any) -> nn.Module:
    """Fill `model` in place from a checkpoint, or from a checkpoint's or a run's path.

    Raises a `ConfigError`, and changes nothing, if the checkpoint holds only trained weights and
    the model's others are not those that they were trained with.
    """
    validation.check_instance("model", model, nn.Module, "an nn.Module")
    return _filled(model, contents_of(locate(checkpoint), only_weights=True))


def _filled(model: nn.Module, contents: CheckpointContents) -> nn.Module:
    sharding = ModelLayout(model, _CPU)
    load.fill(sharding, load.fitted(sharding, contents), contents)
    return model


class Result:
    """
    Attributes:
        status: `"completed"`, `"early_stopped"` or `"interrupted"`.
        epochs: The finished ones.
        history: A row for each epoch's end or validation, over all calls of this run.
        best_epoch: By the trainer's `monitor`.
        warnings: What may have changed the result, over all calls of this run.
    """

    def __init__(self, job: Job, finished: JobFinished, run: Run) -> None:
        self._source, self._learner, self._run = job.learner.model, job.learner, run
        self._init = MetaInitializer(job.plan.init, job.plan.seed)
        self._weights = finished.weights and on_cpu(finished.weights)
        self._kept, self._trained = run.checkpoints, bool(finished.progress and finished.steps)
        seen = folder_of(run).exists(layout.RUN)  # Under a launcher, perhaps only by worker 0.
        self._warnings = (read_run_status(run).warnings if seen else {}) | finished.warnings
        self.warnings = list(self._warnings.values())
        self._best = job.plan.monitor.best([checkpoint.metrics for checkpoint in self._kept])
        self.status, self.reason = finished.stop.status, finished.stop.reason
        self.steps, self.epochs, self.history = finished.steps, finished.epochs, finished.history
        if finished.progress is None and self._kept:  # It stopped while no worker had the state.
            self.steps, self.epochs = (
                self._kept[-1].step,
                manifest_of(self._kept[-1])["epochs_done"],
            )
            self.history = [row for row in run.history if row["step"] <= self.steps]
        best = job.plan.monitor.best(self.history)
        self.best_epoch: int | None = self.history[best[0]]["epoch"] if best else None
        self.path, self.mlflow_run_id = run.path, run.mlflow_run_id
        self._damage: str | None = None  # Why the best checkpoint cannot be given.
        if best and self.history[best[0]]["step"] not in {each.step for each in self._kept}:
            try:
                CheckpointStore(folder_of(run)).best(job.plan.monitor, self.history)
            except CheckpointError as error:
                self._damage = str(error)
        self._for_ray: dict[str, Checkpoint] = {}
        self._pinned: PinnedWeights | None = None
        if isinstance(self._source, nn.Module):
            self._load(self._source)
        elif self._weights is None and self._kept:  # A later fit may prune that checkpoint.
            self._pinned = PinnedWeights(self._kept[-1], SMALL_WEIGHTS)

    def __repr__(self) -> str:
        return f"Result({self.status!r}, steps={self.steps}, metrics={self.metrics})"

    @property
    def metrics(self) -> Row:
        """The history's last row."""
        return self.history[-1] if self.history else {}

    @cached_property
    def model(self) -> nn.Module:
        """The model with the last weights, on the CPU."""
        if not isinstance(self._source, nn.Module):
            return self._load(self._blank())
        on_host = all(parameter.is_cpu for parameter in self._source.parameters())
        return self._source if on_host else self._blank()

    @property
    def checkpoint_path(self) -> str | None:
        """The last checkpoint's folder. It follows the run if a restart moves that aside."""
        return _current(self._kept[-1]).path if self._kept else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self._as_ray(self._kept[-1]) if self._kept else None

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        best = self._find_best()
        return None if best is None else self._as_ray(best)

    def summary(self) -> str:
        return format_run_summary(
            self._run, replace(read_run_status(self._run), warnings=self._warnings)
        )

    def _best_model(self) -> nn.Module:
        best = self._find_best()
        return self.model if best is None else load_weights(self._blank(), best)

    def _find_best(self) -> StoredCheckpoint | None:
        if self._damage is not None:
            raise CheckpointError(self._damage)
        return self._kept[self._best[0]] if self._best else None

    def _as_ray(self, checkpoint: StoredCheckpoint) -> Checkpoint:
        """Ray's checkpoints are equal only to themselves, so each is made once."""
        current = _current(checkpoint)
        if current.path not in self._for_ray:
            self._for_ray[current.path] = as_ray(current)
        return self._for_ray[current.path]

    def _blank(self) -> nn.Module:
        if isinstance(self._source, nn.Module):
            return copy.deepcopy(self._source).cpu()
        with TORCH_LOCK.acquire(brief=True), preserve_rng_state(_CPU):
            sharding = ModelLayout(build_model(self._learner, self._init.seed), _CPU)
            self._init.place(sharding, Mesh())
            if any(manifest_of(each)["left_out"] for each in self._kept) or not self.steps:
                self._init.read(sharding)
        return sharding.model

    def _load(self, model: nn.Module) -> nn.Module:
        if self._weights is not None:
            put(model, self._weights)
            self._weights = None
        elif self._pinned is not None:
            _filled(model, self._pinned.contents())
            self._pinned = None
        elif self._kept:
            load_weights(model, self._kept[-1])
        elif self._trained:
            raise CheckpointError(
                f"This process finds no checkpoint in {self.path}, and the model is too large to "
                "be given to every worker. Ask for result.model on worker 0."
            )
        return model


def as_ray(checkpoint: StoredCheckpoint) -> Checkpoint:
    from ray.train import Checkpoint

    given = Checkpoint(files_of(checkpoint).root, files_of(checkpoint).fs)
    setattr(given, SEAL, seal_of(checkpoint))
    return given


def _current(checkpoint: StoredCheckpoint) -> StoredCheckpoint:
    """Return it where it is now. One that is gone keeps its path, unless another has taken that."""
    try:
        return find_again(checkpoint)
    except ReplacedError:
        raise
    except CheckpointError:
        return checkpoint
