"""Writes a trained model, with the state of its training, as Lightning's `.ckpt` file."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.migrate import upgrade_state
from raytrainer.control.pending_actions import PendingAction
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.learner import Learner
from raytrainer.lightning import ckpt_hooks, ckpt_resume
from raytrainer.lightning.ckpt import read_ckpt
from raytrainer.lightning.trainer_view import RunPosition, TrainerView
from raytrainer.model.build import materialize_all, plain_name
from raytrainer.model.weight_files import WeightSource
from raytrainer.progress import Progress
from raytrainer.storage.files import CHUNK_BYTES, Files, wrap_storage_errors
from raytrainer.utils import validation

_MARK = "raytrainer_export"  # This key tells an export from a file of the user's.
_TRAINING_KEYS = ("loops", "callbacks", "optimizer_states", "lr_schedulers")


def check_ckpt_destination(file: Files, init: object) -> None:
    """Raise `ConfigError` unless `file` is new, or an earlier export other than `init`."""
    if isinstance(init, WeightSource) and init.files.root == file.root:
        validation.refuse("path", str(file), "the initial weights are there, so use another name")
    with wrap_storage_errors(file, "read"):
        if not file.exists():
            return
    with contextlib.suppress(CheckpointError):
        if _MARK in read_ckpt(file):
            return
    raise ConfigError(
        f"{file} exists, and no export has written it. Use another name, or move that file away."
    )


def write_ckpt(
    file: Files,
    model: nn.Module,
    contents: CheckpointContents,
    dtype: torch.dtype | None,
    learner: Learner,
) -> None:
    """Write `model`, which has the weights of `contents`, to `file` atomically.

    If `contents` has the state of the training, Lightning can continue from the file.
    """
    manifest = contents.manifest
    checkpoint = ckpt_hooks.new_checkpoint(model, manifest["step"], max(manifest["epoch"] - 1, 0))
    plan = (adapter := ckpt_resume.adapter_in(learner.callbacks)) and adapter.runner.plan
    checkpoint |= (training := _training_entries(contents, model, plan and plan.datamodule))
    if plan:
        epoch, step = checkpoint["epoch"], checkpoint["global_step"]
        model.trainer = TrainerView(model, plan, RunPosition(current_epoch=epoch, global_step=step))  # type: ignore[assignment]
        checkpoint |= ckpt_hooks.hparams_entries(plan.datamodule)
    weights, cast = checkpoint["state_dict"], dict[Any, torch.Tensor]()
    for name, value in weights.items():
        if dtype is not None and torch.is_tensor(value) and value.is_floating_point():
            place = value.data_ptr(), value.shape, value.stride()  # Tied weights stay one tensor.
            weights[name] = cast[place] = cast[place] if place in cast else value.to(dtype)
    checkpoint = ckpt_hooks.call_save_hook(model, checkpoint, contents.extra_state)
    if not training:
        checkpoint = {key: value for key, value in checkpoint.items() if key not in _TRAINING_KEYS}
    with wrap_storage_errors(file, "write the export to"), tempfile.TemporaryFile() as scratch:
        try:
            torch.save(checkpoint | {_MARK: 1}, scratch)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Cannot write {file}, since pickling fails: {error}. Leave that object out, with "
                "save_hyperparameters(ignore=...) or in on_save_checkpoint."
            ) from error
        file.write("", lambda: _chunks(scratch))


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's contents from its start."""
    stream.seek(0)
    while chunk := stream.read(CHUNK_BYTES):
        yield chunk


def _training_entries(
    contents: CheckpointContents, model: nn.Module, datamodule: Any
) -> dict[str, Any]:
    """Return the entries from which Lightning continues, or none if that would not be exact.

    It would not be if the exported weights are an average, or if the engine owns a scheduler.
    """
    if "optimization" not in contents.state:
        return {}
    state = upgrade_state(contents.state, [], lambda text: None)
    saved = materialize_all(state["optimization"])
    has_schedulers = any(any(p["driven"]) or p["plateaus"] for p in (saved, *saved["later_phases"]))
    is_wrapped = any(len(parts) > 1 for parts in saved["parts"])
    if state["raw"] or has_schedulers or is_wrapped or "names" not in saved:
        return {}
    adapter = materialize_all(dict(state["callbacks"]).get(ckpt_resume.ADAPTER, {}))
    progress = Progress.from_state_dict(
        {k: v for k, v in state["position"].items() if k in Progress().state_dict()}
    )
    optimizers = [
        _optimizer_state(saved, number, materialize_all(states))
        for number, states in enumerate(state["parameter_states"])
    ]
    loop, step = _fit_loop(progress), progress.step
    if not getattr(model, "automatic_optimization", True):  # Lightning counts every update.
        step = adapter.get("optimizer_steps", step)
        order = adapter.get("update_order", range(len(optimizers)))
        optimizers = [optimizers[order.index(number)] for number in range(len(optimizers))]
        updates = loop.pop(ckpt_resume.UPDATES)["optimizer"]["step"]
        loop[ckpt_resume.MANUAL_UPDATES] = updates | {"total": {"ready": step, "completed": step}}
    data_state = datamodule and adapter.get("datamodule")
    return ({type(datamodule).__qualname__: data_state} if data_state else {}) | {
        "global_step": step,
        "loops": {"fit_loop": loop},
        "optimizer_states": _without_numpy(optimizers),
        "lr_schedulers": _without_numpy(adapter.get("schedulers", [])),
    }


def _without_numpy(state: Any) -> Any:
    """Replace NumPy's numbers, which `weights_only=True` refuses, with Python's."""
    if isinstance(state, np.generic):
        return state.item()
    if type(state) is dict:
        return {key: _without_numpy(value) for key, value in state.items()}
    return type(state)(map(_without_numpy, state)) if type(state) in (list, tuple) else state


def _optimizer_state(
    saved: Mapping[str, Any], number: int, states: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `state_dict` of one optimizer, whose parameters' `states` are stored by name."""
    loose, other_entries = saved["parts"][number][""]
    states = {plain_name(name): state for name, state in states.items()}
    groups, by_index, count = [], dict[Any, Any](), 0
    for names, settings in zip(saved["names"][number], saved["current"][number], strict=True):
        indices = list(range(count, count := count + len(names)))
        groups.append({**settings, "params": indices})
        named = zip(indices, (plain_name(name or "") for name in names), strict=True)
        by_index |= {index: states[name] for index, name in named if name in states}
    return {"state": by_index | loose, "param_groups": groups, **other_entries}


def _fit_loop(progress: Progress) -> dict[str, Any]:
    """Return the counters of Lightning's fit loop for a run's `progress`."""

    def counted(total: int, current: int, *stages: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    stages = ("ready", "started", "processed", "completed")
    step, in_epoch = progress.step, progress.epoch_steps
    epochs = counted(progress.epoch, progress.epoch, *stages)
    # Lightning takes an epoch that `max_steps` has cut short for finished.
    has_ended = progress.hook_positions.get(PendingAction.END_HOOK.value) == step
    for counts in epochs.values() if in_epoch else ():
        counts.update(dict.fromkeys(stages if has_ended else stages[:2], progress.epoch + 1))
    updates = {
        "step": counted(step, in_epoch, "ready", "completed"),
        "zero_grad": counted(step, in_epoch, "ready", "started", "completed"),
    }
    return {
        "epoch_progress": epochs,
        ckpt_resume.BATCHES: counted(step, progress.batches, *stages)
        | {"is_last_batch": progress.is_data_exhausted},
        ckpt_resume.UPDATES: {"optimizer": updates},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
    }
