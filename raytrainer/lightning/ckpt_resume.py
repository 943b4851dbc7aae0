"""Finds in a `.ckpt` file what a fit needs to continue as Lightning's `fit(ckpt_path=)` would."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import nn

from raytrainer.errors import ConfigError
from raytrainer.learner import Learner, phases_of
from raytrainer.lightning.ckpt_hooks import VERSION_KEY, has_hook
from raytrainer.lightning.ckpt_objects import find_unbuilt
from raytrainer.lightning.support import is_module, lightning_import
from raytrainer.model.checkpoint_adapter import (
    WEIGHTS_ONLY,
    ImportedTraining,
    ImportedWeights,
    Warn,
)
from raytrainer.storage.files import Files
from raytrainer.text import join_names, plural

BATCHES = "epoch_loop.batch_progress"
UPDATES = "epoch_loop.automatic_optimization.optim_progress"
MANUAL_UPDATES = "epoch_loop.manual_optimization.optim_step_progress"
SCALER = "MixedPrecision"
ADAPTER = "LightningAdapter"

# These callbacks only save files, measure or display, so a training does not depend on their state.
_PASSIVE_CALLBACKS = ("ModelCheckpoint", "Timer", "ProgressBar")


class Position(NamedTuple):
    """Holds the numbers of finished steps and epochs, and whether the last epoch's hook has run."""

    step: int
    epoch: int
    has_ended: bool


def migrate(checkpoint: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return a file's dict in the layout of the model's Lightning, by Lightning's own migration."""
    if not is_module(model) or VERSION_KEY not in checkpoint:
        return checkpoint
    migration = lightning_import(model, "utilities.migration")
    return dict(migration.migrate_checkpoint(checkpoint)[0])


def check_training(
    checkpoint: Mapping[str, Any], file: Files, learner: Learner, *, new_data: bool
) -> None:
    """Raise `ConfigError` for the obstacles to a resume that can be seen without the model."""
    if any(phase.scheduler for phase in phases_of(learner)):
        _refuse(file, "Learner(scheduler=) cannot take its state. Fit the LightningModule itself")
    if not str(checkpoint.get(VERSION_KEY)).startswith(("0.", "1.")):  # Those need migrating.
        find_position(checkpoint, file, new_data=new_data)


def find_position(checkpoint: Mapping[str, Any], file: Files, *, new_data: bool) -> Position:
    """Return where a file's training stands, or raise `ConfigError` if it cannot go on from there.

    With `new_data`, an unfinished epoch starts again.
    """
    if not {"optimizer_states", "lr_schedulers"} <= checkpoint.keys():
        _refuse(file, "it has no optimizer state, as when it is saved with save_weights_only=True")
    try:
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"]["current"], loop[BATCHES]
        done, in_epoch = int(epochs["processed"]), int(batches["current"]["processed"])
        # With manual optimization a batch is a step, however many optimizers it has updated.
        updates = loop.get(UPDATES, {}).get("optimizer", {}).get("step", {}).get("total", {})
        step = int(updates.get("completed") or batches["total"]["processed"])
        is_open, is_at_end = epochs["started"] > done, bool(batches["is_last_batch"])
    except (AttributeError, LookupError, TypeError, ValueError):
        _refuse(file, 'its "loops" do not say where in an epoch it was saved')
    if in_epoch and not is_at_end and not new_data:
        _refuse(
            file,
            f"it was saved within an epoch, after batch {in_epoch:,}, and does not say which "
            "samples are left. Use a file from an epoch's end, or pass new_data=True to start a "
            "new epoch",
        )
    ends_now = is_open and is_at_end and bool(in_epoch)
    return Position(step, done + ends_now, has_ended=not ends_now)


def training_of(
    checkpoint: Mapping[str, Any],
    weights: ImportedWeights,
    file: Files,
    model: nn.Module,
    warn: Warn,
    *,
    new_data: bool,
) -> ImportedTraining:
    """Return a file's training state, or raise `ConfigError` if it cannot be continued exactly."""
    position = find_position(checkpoint, file, new_data=new_data)
    if not position.has_ended and has_hook(model, "on_train_epoch_end"):
        _refuse(
            file,
            "it was saved before the module's on_train_epoch_end had run, and what that hook needs "
            "of the epoch is gone. Save with ModelCheckpoint(save_on_train_epoch_end=True)",
        )
    for key in ("optimizer_states", "lr_schedulers"):
        _check_built(checkpoint[key], key, file)
    names = (getattr(key, "__name__", str(key)) for key in checkpoint.get("callbacks") or ())
    kinds = [name.partition("{")[0] for name in names]
    if active := [kind for kind in kinds if not kind.endswith(_PASSIVE_CALLBACKS)]:
        warn(f"The state of Lightning's callbacks in {file} is not continued: {join_names(active)}")
    scaler = checkpoint.get(SCALER) or checkpoint.get(f"{SCALER}Plugin")
    return ImportedTraining(
        weights=weights,
        step=position.step,
        epoch=position.epoch,
        optimizers=checkpoint["optimizer_states"],
        guards={"scale": scaler["scale"], "scale_steps": scaler["_growth_tracker"]}
        if scaler
        else {},
    )


def adapter_in(callbacks: Iterable[Any]) -> Any:
    """Return the `LightningAdapter` among a run's callbacks, or None. It is slow to import."""
    return next((c for c in callbacks if type(c).__name__ == ADAPTER), None)


def datamodule_state(checkpoint: Mapping[str, Any], datamodule: Any, file: Files) -> Any:
    """Return the file's state of a data module, which is empty if there is none."""
    state = checkpoint.get(name := type(datamodule).__qualname__, {})
    _check_built(state, name, file)
    return copy.deepcopy(state)


def restore_schedulers(checkpoint: Mapping[str, Any], file: Files, adapter: Any) -> None:
    """Give the schedulers that the module builds next their state. `adapter` may be None."""
    states = copy.deepcopy(checkpoint["lr_schedulers"])
    if adapter is None:
        if states:
            _refuse(file, "a Learner cannot take its schedulers' state. Fit the LightningModule")
        return
    schedulers = adapter.runner.schedulers
    if len(states) != schedulers.count:
        problem = (
            f"it has {plural(len(states), 'scheduler')}, and the module has {schedulers.count}"
        )
        _refuse(file, problem)
    schedulers.load_state_dict(states)


def _check_built(value: Any, key: str, file: Files) -> None:
    """Raise `ConfigError` if the file's entry `key` holds an object that was left unbuilt."""
    for path, name in find_unbuilt(value, key):
        _refuse(file, f"{path} is a pickled {name}, and no code in the file is run")


def _refuse(file: Files, problem: str) -> NoReturn:
    """Raise the error for a file whose training cannot be continued."""
    raise ConfigError(f"Cannot resume {file}: {problem}. {WEIGHTS_ONLY}") from None
