"""Defines `Result`, which `fit` returns, and `load_weights`, which loads a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents, read_contents
from raytrainer.checkpoint.retained_weights import RetainedWeights
from raytrainer.checkpoint.store import (
    CHECKSUM_ATTRIBUTE,
    CheckpointStore,
    ReplacedError,
    StoredCheckpoint,
    checkpoint_folder,
    locate_checkpoint,
    manifest_checksum,
    manifest_of,
    reopen_checkpoint,
)
from raytrainer.control.early_stopping import Row
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.export.ckpt_file import check_ckpt_destination, write_ckpt
from raytrainer.export.folder import check_destination
from raytrainer.export.launched import write_on_rank_zero
from raytrainer.export.skeleton import call_without_weights, skeleton_of
from raytrainer.export.trained_model import TrainedModel
from raytrainer.export.writer import resolve_dtype, write_export
from raytrainer.integrations.huggingface.model_export import adopt_inferred_settings
from raytrainer.lightning.ckpt import LightningCheckpoints
from raytrainer.model import load, ties
from raytrainer.model.build import build_model, load_state, on_cpu, plain_name
from raytrainer.model.meta_init import MetaInitializer
from raytrainer.model.weight_files import is_imported
from raytrainer.run import Run, folder_of, format_run_summary, read_run_status
from raytrainer.runtime.job import SMALL_WEIGHTS, Job, JobFinished
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import printable
from raytrainer.utils import validation
from raytrainer.utils.process_lock import TORCH_LOCK
from raytrainer.utils.seeding import preserve_rng_state

if TYPE_CHECKING:
    from ray.train import Checkpoint

_CPU = torch.device("cpu")
_ADAPTER = LightningCheckpoints()


def load_weights(model: nn.Module, checkpoint: Any) -> nn.Module:
    """Load a checkpoint's weights into `model`, in place.

    Args:
        model: A module with the architecture that was trained.
        checkpoint: A `StoredCheckpoint`, a `ray.train.Checkpoint`, or the path of a checkpoint, of
            a run or of Lightning's `.ckpt` file. A run's path means its last checkpoint.

    Returns:
        The same `model`.

    Raises:
        ConfigError: The checkpoint holds only the trainable weights, and the frozen weights of
            `model` differ from those used in training. The model is left unchanged.
        CheckpointError: The checkpoint cannot be found or read.
    """
    validation.check_instance("model", model, nn.Module, "an nn.Module")
    if _ADAPTER.is_file(checkpoint):
        weights = _ADAPTER.read_weights(Files.at(checkpoint), model, _warn)
        weights.load_into(ModelLayout(model, _CPU))
        return model
    return _load_contents(model, read_contents(locate_checkpoint(checkpoint), only_weights=True))


def _warn(text: str) -> None:
    """Log a warning for the user."""
    logging.getLogger("raytrainer").warning(printable(text))


def _load_contents(model: nn.Module, contents: CheckpointContents) -> nn.Module:
    """Load the weights of an opened checkpoint, `contents`, into `model`, and return the model."""
    model_layout = ModelLayout(model, _CPU)
    weights = load.matched_weights(model_layout, contents)
    ties.untie(model, ties.prefixed_modules(model), weights, contents.location)
    load.load_checkpoint_weights(model_layout, weights, contents)
    _ADAPTER.load_extra_state(model, contents.extra_state)
    return model


class Result:
    """Holds the outcome of `Trainer.fit`: its status, metrics, model and checkpoints.

    Attributes:
        status: `"completed"`, `"early_stopped"` or `"interrupted"`.
        reason: Why the run ended, in words.
        steps: The number of finished steps.
        epochs: The number of finished epochs.
        history: A row of metrics for each epoch's end or validation, across all resumes.
        best_epoch: The epoch with the best value of the trainer's `monitor`, if there is one.
        path: The run's folder.
        mlflow_run_id: The id of the run's MLflow run, if it has one.
        warnings: Warnings about what may have changed the result, across all resumes.
    """

    def __init__(self, job: Job, finished: JobFinished, run: Run) -> None:
        self._model_or_factory, self._learner, self._run = job.learner.model, job.learner, run
        self._init = MetaInitializer(job.config.init, job.config.seed, _ADAPTER)
        self._weights = finished.weights and on_cpu(finished.weights)
        self._extra_state = finished.extra_state
        self._checkpoints = run.checkpoints
        self._has_trained = bool(finished.change_count and finished.steps)
        # Under torchrun, perhaps only rank 0 can see the folder.
        has_run_file = folder_of(run).exists(layout.RUN)
        self._warnings = (read_run_status(run).warnings if has_run_file else {}) | finished.warnings
        self.warnings = list(self._warnings.values())
        self._best = job.config.monitor.best(
            [checkpoint.metrics for checkpoint in self._checkpoints]
        )
        self.status, self.reason = finished.stop.status, finished.stop.reason
        self.steps, self.epochs, self.history = finished.steps, finished.epochs, finished.history
        if finished.change_count is None and self._checkpoints:
            # The run stopped while no worker held its state.
            last = self._checkpoints[-1]
            self.steps, self.epochs = last.step, manifest_of(last)["epochs_done"]
            self.history = [row for row in run.history if row["step"] <= self.steps]
        best = job.config.monitor.best(self.history)
        self.best_epoch: int | None = self.history[best[0]]["epoch"] if best else None
        self.path, self.mlflow_run_id = run.path, run.mlflow_run_id
        self._best_error: str | None = None  # Why the best checkpoint cannot be returned.
        stored_steps = {stored.step for stored in self._checkpoints}
        if best and self.history[best[0]]["step"] not in stored_steps:
            try:
                CheckpointStore(folder_of(run)).best(job.config.monitor, self.history)
            except CheckpointError as error:
                self._best_error = str(error)
        self._ray_checkpoints: dict[str, Checkpoint] = {}
        self._retained: RetainedWeights | None = None
        if isinstance(self._model_or_factory, nn.Module):
            self._load_final_weights(self._model_or_factory)
        elif self._weights is None and self._checkpoints:
            # A later fit may prune that checkpoint before `model` is read.
            self._retained = RetainedWeights(self._checkpoints[-1], SMALL_WEIGHTS)

    def __repr__(self) -> str:
        return f"Result({self.status!r}, steps={self.steps}, metrics={self.metrics})"

    @property
    def metrics(self) -> Row:
        """Return the metrics of the last validation or epoch end, or `{}` if there is none."""
        return self.history[-1] if self.history else {}

    @cached_property
    def model(self) -> nn.Module:
        """Return the model with the final weights, on the CPU."""
        if not isinstance(self._model_or_factory, nn.Module):
            return self._load_final_weights(self._build_model())
        on_host = all(parameter.is_cpu for parameter in self._model_or_factory.parameters())
        return self._model_or_factory if on_host else self._build_model()

    @property
    def checkpoint_path(self) -> str | None:
        """Return the last checkpoint's folder, or `None` if none was saved.

        The path stays correct after a later fit with `if_exists="restart"` has renamed the run.
        """
        return _relocate(self._checkpoints[-1]).path if self._checkpoints else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Return the last checkpoint as a `ray.train.Checkpoint`, or `None` if none was saved."""
        return self._as_ray(self._checkpoints[-1]) if self._checkpoints else None

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """Return the best checkpoint by the trainer's `monitor`, or `None` if there is none.

        Raises:
            CheckpointError: The best checkpoint is damaged.
        """
        best = self._find_best()
        return None if best is None else self._as_ray(best)

    def summary(self) -> str:
        """Return the run's status, warnings and table of metrics as plain text."""
        return format_run_summary(
            self._run, replace(read_run_status(self._run), warnings=self._warnings)
        )

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        checkpoint: Any = "last",
        dtype: torch.dtype | str | None = None,
        merge_adapter: bool = False,
    ) -> str:
        """Write the trained model to a folder for serving, or to a file, and return the path.

        A Hugging Face model gets what its `save_pretrained` writes, and a PEFT model its adapter.
        Any other model gets its state dict as `model.safetensors`. The learner's `processor` is
        saved too. The weights are read, converted and written a layer at a time. Under torchrun
        rank 0 writes, and other ranks that call this wait for it.

        A path that ends in `.ckpt` gets Lightning's file instead, with the optimizers' state. That
        file is built in memory.

        Args:
            path: A folder or a URI. An earlier export in it is replaced, and other files stay.
            checkpoint: `"last"`, `"best"`, a checkpoint, or the path of a checkpoint or a run.
            dtype: The floating-point dtype to convert the weights to, such as `torch.bfloat16`.
            merge_adapter: Whether to write the base model with the PEFT adapter merged into it.

        Raises:
            ConfigError: An argument is invalid, or `path` holds another model. Nothing is changed.
            CheckpointError: The checkpoint cannot be read, or the folder cannot be written.
        """
        if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
            validation.refuse("path", path, "use a folder's path or a URI")
        validation.check_choice("merge_adapter", merge_adapter, (False, True))
        folder = Files.at(path)
        export = self._export_ckpt if _ADAPTER.is_file(path) else self._export
        write = partial(export, folder, checkpoint, resolve_dtype(dtype), merge_adapter)
        write_on_rank_zero(folder, write)
        return folder.uri

    def _export(
        self, folder: Files, checkpoint: Any, dtype: torch.dtype | None, merge_adapter: bool
    ) -> None:
        """Write an export in this process. See `export` for the arguments."""
        check_destination(folder, self._init.source)
        stored, skeleton = self._stored_for_export(checkpoint), self._build_skeleton()
        contents = (
            self._final_contents() if stored is None else read_contents(stored, only_weights=True)
        )
        if stored is not None or self._checkpoints:
            adopt_inferred_settings(skeleton, checkpoint_folder(stored or self._checkpoints[-1]))
        trained = TrainedModel(skeleton, contents, self._build_base, self._open_init)

        def load_model() -> nn.Module:
            return _load_contents(self._build_base(copies=True), contents)

        write_export(trained, folder, self._learner.processor, dtype, merge_adapter, load_model)

    def _export_ckpt(
        self, file: Files, checkpoint: Any, dtype: torch.dtype | None, merge_adapter: bool
    ) -> None:
        """Write a `.ckpt` file in this process. See `export` for the arguments."""
        if merge_adapter:
            validation.refuse("merge_adapter", True, "a .ckpt file must fit the module's class")
        check_ckpt_destination(file, self._init.source)
        stored = self._stored_for_export(checkpoint)
        if stored is None and self._checkpoints and self._checkpoints[-1].step == self.steps:
            with contextlib.suppress(CheckpointError):  # A later fit may have pruned it.
                stored = locate_checkpoint(self._checkpoints[-1])
        contents = self._final_contents() if stored is None else read_contents(stored)
        position = {"step": self.steps, "epoch": self.epochs}
        contents = replace(contents, manifest=position | contents.manifest)
        write_ckpt(
            file, _load_contents(self._build_model(), contents), contents, dtype, self._learner
        )

    def _stored_for_export(self, checkpoint: Any) -> StoredCheckpoint | None:
        """Return the checkpoint that `export`'s argument names, or None for the final weights."""
        if checkpoint == "best" and (checkpoint := self._find_best()) is None:
            fix = "no checkpoint has a value of the trainer's monitor. Pass validation data to fit"
            validation.refuse("checkpoint", "best", fix)
        return None if checkpoint == "last" else locate_checkpoint(checkpoint)

    def _final_contents(self) -> CheckpointContents:
        """Return the final weights, without reading those that are in files."""
        if self._retained is not None:
            return self._retained.contents()
        if self._weights is None and self._checkpoints:
            return read_contents(locate_checkpoint(self._checkpoints[-1]), only_weights=True)
        weights = self.model.state_dict() if self._weights is None else self._weights
        named = {plain_name(name): value for name, value in weights.items()}
        return CheckpointContents(
            named, {"extra_state": self._extra_state}, {"left_out": []}, "the trained weights"
        )

    def _build_skeleton(self) -> nn.Module:
        """Return a new model whose parameters are on the meta device, and need no memory."""
        model = self._model_or_factory
        if isinstance(model, nn.Module):
            return skeleton_of(model)
        build = self._call_model_function
        with TORCH_LOCK.acquire(brief=True), preserve_rng_state(_CPU):
            if self._learner.init is None:
                with contextlib.suppress(Exception):  # The function may need the weights' values.
                    return skeleton_of(call_without_weights(build))
            return skeleton_of(build())

    def _open_init(self) -> dict[str, Any]:
        """Return the weights in the files of `init`, unread, under all of the model's names."""
        if not self._init.reads_files:
            return {}
        with TORCH_LOCK.acquire(brief=True), preserve_rng_state(_CPU):
            model = self._call_model_function()
            weights = self._init.initial_weights(ModelLayout(model, _CPU), ProcessGroup())
        named = model.state_dict(keep_vars=True)
        by_tensor = {id(named[name]): value for name, value in weights.items()}
        return {plain_name(name): by_tensor.get(id(tensor)) for name, tensor in named.items()}

    def _build_base(self, *, copies: bool = False) -> nn.Module:
        """Return a model with the frozen weights. Unless `copies`, it may be the user's own."""
        model = self._model_or_factory
        is_shared = isinstance(model, nn.Module) and not copies
        return model if is_shared else self._build_model(reads_init=True)  # type: ignore[return-value]

    def _best_model(self) -> nn.Module:
        """Return a model with the best checkpoint's weights or, without one, the final model."""
        best = self._find_best()
        return self.model if best is None else load_weights(self._build_model(), best)

    def _find_best(self) -> StoredCheckpoint | None:
        """Return the best stored checkpoint, or raise a `CheckpointError` if it is damaged."""
        if self._best_error is not None:
            raise CheckpointError(self._best_error)
        return self._checkpoints[self._best[0]] if self._best else None

    def _as_ray(self, checkpoint: StoredCheckpoint) -> Checkpoint:
        """Return `checkpoint` as a `ray.train.Checkpoint`, the same object for the same path.

        The objects are cached because Ray's checkpoints compare by identity.
        """
        current = _relocate(checkpoint)
        if current.path not in self._ray_checkpoints:
            self._ray_checkpoints[current.path] = to_ray_checkpoint(current)
        return self._ray_checkpoints[current.path]

    def _build_model(self, *, reads_init: bool = False) -> nn.Module:
        """Return a new model on the CPU, into which trained weights can be loaded.

        If the learner's `model` is an `nn.Module`, it is copied. If it is a function, it is called,
        and the learner's `init` weights are loaded if the checkpoints omit frozen weights, if no
        step was trained, or with `reads_init`.
        """
        if isinstance(self._model_or_factory, nn.Module):
            return copy.deepcopy(self._model_or_factory).cpu()
        with TORCH_LOCK.acquire(brief=True), preserve_rng_state(_CPU):
            model_layout = ModelLayout(self._call_model_function(), _CPU)
            self._init.place(model_layout, Mesh())
            if (
                any(manifest_of(stored)["left_out"] for stored in self._checkpoints)
                or not self.steps
                or reads_init
            ):
                self._init.read(model_layout)
        return model_layout.model

    def _call_model_function(self) -> nn.Module:
        """Build the model as a worker does, up to where it gets its `init` weights."""
        model = build_model(
            self._learner, self._init.seed, with_weights=is_imported(self._init.source)
        )
        # If the files are gone, the trained weights are still there.
        with contextlib.suppress(CheckpointError, ConfigError):
            self._init.adapt(model, folder_of(self._run))
        return model

    def _load_final_weights(self, model: nn.Module) -> nn.Module:
        """Load the final weights into `model`, from memory or else from the last checkpoint."""
        if self._weights is not None:
            ties.untie(model, ties.prefixed_modules(model), self._weights, self.path)
            load_state(model, self._weights)
            _ADAPTER.load_extra_state(model, self._extra_state)
            self._weights = None
        elif self._retained is not None:
            _load_contents(model, self._retained.contents())
            self._retained = None
        elif self._checkpoints:
            load_weights(model, self._checkpoints[-1])
        elif self._has_trained:
            raise CheckpointError(
                f"This process finds no checkpoint in {self.path}, and the model is too large to "
                "be sent to every worker. Ask for result.model on worker 0."
            )
        return model


def to_ray_checkpoint(checkpoint: StoredCheckpoint) -> Checkpoint:
    """Return `checkpoint` as a `ray.train.Checkpoint`.

    The result carries the manifest's checksum, by which the checkpoint is found again if its run's
    folder is renamed.
    """
    from ray.train import Checkpoint

    ray_checkpoint = Checkpoint(
        checkpoint_folder(checkpoint).root, checkpoint_folder(checkpoint).fs
    )
    setattr(ray_checkpoint, CHECKSUM_ATTRIBUTE, manifest_checksum(checkpoint))
    return ray_checkpoint


def _relocate(checkpoint: StoredCheckpoint) -> StoredCheckpoint:
    """Return `checkpoint` with its path updated, in case its run's folder has been renamed.

    A later fit with `if_exists="restart"` renames the folder. A deleted checkpoint keeps its old
    path. Raises `ReplacedError` if a different checkpoint has taken that path.
    """
    try:
        return reopen_checkpoint(checkpoint)
    except ReplacedError:
        raise
    except CheckpointError:
        return checkpoint
