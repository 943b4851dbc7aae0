"""Reads Lightning's `.ckpt` files, without importing Lightning or running their pickled code."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import CheckpointError
from raytrainer.learner import Learner
from raytrainer.lightning import ckpt_hooks, ckpt_resume
from raytrainer.lightning.ckpt_objects import find_unbuilt
from raytrainer.lightning.support import overrides
from raytrainer.model import ties
from raytrainer.model.build import check_weights_fit, name_translator, plain_name
from raytrainer.model.checkpoint_adapter import ImportedTraining, ImportedWeights, Warn
from raytrainer.serialization.torch_file import load_torch_file
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.text import join_names

SUFFIX = ".ckpt"


def has_suffix(path: Any) -> bool:
    """Return whether `path` is a path or a URI whose last component ends in `.ckpt`."""
    if not isinstance(path, str | os.PathLike) or hasattr(path, "filesystem"):
        return False
    text = str(os.fspath(path))
    return (text.partition("?")[0] if "://" in text else text).endswith(SUFFIX)


def read_ckpt(file: Files) -> dict[str, Any]:
    """Return the dict in a `.ckpt` file, or raise a `CheckpointError` that says what is wrong."""
    checkpoint = load_torch_file(file)
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get("state_dict"), dict)):
        raise CheckpointError(
            f'{file} is not a Lightning checkpoint: it has no "state_dict". If it is a state dict '
            "itself, pass torch.load(path) to the model's load_state_dict."
        )
    return dict(checkpoint)


def describe_ckpt(file: Files) -> str:
    """Return a description of a `.ckpt` file's contents, for the identity of a run that uses it."""
    with wrap_storage_errors(file, "read"):
        return f"a {SUFFIX} file with the checksum {file.sha256('')[:8]}"


def check_resumable(file: Files, learner: Learner, *, new_data: bool) -> None:
    """Raise, before any worker starts, if a fit is known not to be able to continue from a file."""
    ckpt_resume.check_training(read_ckpt(file), file, learner, new_data=new_data)


def restore_datamodule(datamodule: Any, resume_from: Any) -> None:
    """Give a data module its state from a `.ckpt` file, before it is asked for its loaders.

    Nothing happens for another `resume_from`, or a missing file, which a resumed run does not need.
    """
    if datamodule is None or not LightningCheckpoints().is_file(resume_from):
        return
    with wrap_storage_errors(file := Files.at(resume_from), "read"):
        if not (overrides(datamodule, "load_state_dict") and file.exists()):
            return
    if state := ckpt_resume.datamodule_state(read_ckpt(file), datamodule, file):
        datamodule.load_state_dict(state)


class LightningCheckpoints:
    """Implements `CheckpointAdapter` for `.ckpt` files and a `LightningModule`'s hooks."""

    def is_file(self, checkpoint: Any) -> bool:
        """Return whether `checkpoint` is the path of a `.ckpt` file, which may be missing."""
        if not has_suffix(checkpoint):
            return False
        with wrap_storage_errors(files := Files.at(checkpoint), "read"):
            return not files.is_folder()

    def read_weights(self, file: Files, model: nn.Module, warn: Warn) -> ImportedWeights:
        """Return a file's weights, after the model's `on_load_checkpoint` has seen the file."""
        return _match_weights(read_ckpt(file), file, model, warn)

    def read_training(
        self, file: Files, model: nn.Module, callbacks: Sequence[Any], warn: Warn, *, new_data: bool
    ) -> ImportedTraining:
        """Return a file's training state, after the model's `on_load_checkpoint` has seen it."""
        checkpoint = ckpt_resume.migrate(read_ckpt(file), model)
        ckpt_resume.find_position(checkpoint, file, new_data=new_data)  # The model is unchanged.
        adapter = ckpt_resume.adapter_in(callbacks)
        # Later workers must get what the hook sets, although no `on_save_checkpoint` saves it.
        is_tracked = adapter and not ckpt_hooks.has_hook(model, "on_save_checkpoint")
        with (
            adapter.runner.tracking_changes(modes=False) if is_tracked else contextlib.nullcontext()
        ):
            weights = _match_weights(checkpoint, file, model, warn)
        training = ckpt_resume.training_of(
            checkpoint, weights, file, model, warn, new_data=new_data
        )
        ckpt_resume.restore_schedulers(checkpoint, file, adapter)
        if adapter and not model.automatic_optimization:
            adapter.runner.optimizer_steps = checkpoint["global_step"]
            order = adapter.runner.plan.update_order
            if len(training.optimizers) == len(order):  # The engine refuses any other number.
                training = replace(training, optimizers=[training.optimizers[n] for n in order])
        return training

    def extra_state(self, layout: ModelLayout) -> ckpt_hooks.HookState:
        """Return the object that saves what the model's `on_save_checkpoint` adds."""
        return ckpt_hooks.HookState(layout)

    def load_extra_state(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Pass what `on_save_checkpoint` has added to the model's `on_load_checkpoint`."""
        ckpt_hooks.load_hook_state(model, state)


def _match_weights(
    checkpoint: dict[str, Any], file: Files, model: nn.Module, warn: Warn
) -> ImportedWeights:
    """Call the model's hook, and return the weights that it has left in `checkpoint`."""
    if ckpt_hooks.has_hook(model, "on_load_checkpoint"):
        # The module may keep these tensors, which must not depend on the mapped file.
        others = {
            k: v for k, v in checkpoint.items() if k not in ("state_dict", "optimizer_states")
        }
        checkpoint |= copy.deepcopy(others)
        ckpt_hooks.call_load_hook(model, checkpoint, file, warn)
    stored, translate = checkpoint["state_dict"], name_translator(model)
    weights = {translate(str(name)): value for name, value in stored.items()}
    current, checked, missing = model.state_dict(), weights, []
    if not getattr(model, "strict_loading", True):
        missing = [name for name in current if name not in weights]
        checked = {name: value for name, value in weights.items() if name in current}
    for path, name in find_unbuilt(checked, "state_dict"):
        raise CheckpointError(f"{file} has a pickled {name} as {path}, and its code is not run")
    for name, value in checked.items():
        if torch.is_tensor(current.get(name)) and not torch.is_tensor(value):
            raise CheckpointError(f"{file} is damaged: {name} is no tensor")
    metadata = getattr(stored, "_metadata", None)
    versions = metadata and {plain_name(f"{name}."): entry for name, entry in metadata.items()}
    check_weights_fit(model, checked, {"left_out": missing, "versions": versions}, str(file))
    ties.check_ties(ties.prefixed_modules(model), weights, str(file))
    if missing:
        warn(f"{file} has no {join_names(missing)}, which strict_loading=False allows")
    if unused := [name for name in weights if name not in checked]:
        warn(f"The model has no use for {join_names(unused)} in {file}")
    return ImportedWeights(tensors=weights, versions=versions, is_complete=not missing)
