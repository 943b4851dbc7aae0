"""Calls a module's `on_save_checkpoint` and `on_load_checkpoint`, for files and for a run's state.

A run's state holds what the first hook has added to a checkpoint's dict, or changed in it. The
second hook gets that back after a resume, on a new worker, and wherever the weights are loaded.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import ConfigError
from raytrainer.lightning import ckpt_objects as objects
from raytrainer.lightning.support import lightning_base
from raytrainer.model.checkpoint_adapter import Warn
from raytrainer.storage.files import Files
from raytrainer.text import join_names

VERSION_KEY = "pytorch-lightning_version"

_ROOT = "checkpoint"
_UNBUILT = (
    "{path} is a pickled {name}, and no code in {file} is run. If you trust the file, load it with "
    "the class's load_from_checkpoint."
)


def has_hook(model: nn.Module, hook: str) -> bool:
    """Return whether a model, of any class, has this hook, and not just Lightning's empty one."""
    method = getattr(model, hook, None)
    return callable(method) and not getattr(method, "__module__", "").endswith(".core.hooks")


def new_checkpoint(model: nn.Module, step: int, epoch: int) -> dict[str, Any]:
    """Return the dict that Lightning passes to `on_save_checkpoint`, with no optimizer's state.

    `epoch` counts from 0, as in Lightning.
    """
    base = lightning_base(model, "LightningModule")
    checkpoint: dict[str, Any] = {
        "epoch": epoch,
        "global_step": step,
        # Lightning reads any file of the second major version without migrating it.
        VERSION_KEY: sys.modules[base.__module__.partition(".")[0]].__version__
        if base
        else "2.0.0",
        "state_dict": model.state_dict(),
        "loops": {},
        "callbacks": {},
        "optimizer_states": [],
        "lr_schedulers": [],
    }
    return checkpoint | hparams_entries(model if base else None)


def hparams_entries(owner: Any) -> dict[str, Any]:
    """Return a checkpoint's entries for the `hparams` of a module or a data module, if any."""
    if not (hparams := getattr(owner, "hparams", None)):
        return {}
    entries = {owner.CHECKPOINT_HYPER_PARAMS_NAME: getattr(owner, "_hparams_name", None)}
    if isinstance(hparams, dict):
        return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(hparams)}
    # `load_from_checkpoint` makes OmegaConf's container again.
    entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(hparams)
    return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: copy.copy(hparams)}


def _editable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a checkpoint's dict in which a hook may edit each entry."""
    return {k: copy.copy(v) if isinstance(v, dict | list) else v for k, v in checkpoint.items()}


def _as_built(model: nn.Module, base: dict[str, Any]) -> dict[str, Any]:
    """Return what `on_save_checkpoint` makes of `base`, as far as it gets before any training."""
    checkpoint = _editable(base)
    with contextlib.suppress(Exception):
        model.on_save_checkpoint(checkpoint)  # type: ignore[operator]
    return checkpoint


def call_load_hook(model: nn.Module, checkpoint: dict[str, Any], file: Files, warn: Warn) -> None:
    """Call `on_load_checkpoint` with a file's contents, in which some objects may be unbuilt.

    The module's own objects take their places, if `on_save_checkpoint` shows which those are.
    Raises `ConfigError` if the hook needs any other.
    """
    if not has_hook(model, "on_load_checkpoint"):
        return
    differing: list[str] = []
    if any(objects.find_unbuilt(checkpoint, _ROOT)):
        own = _as_built(model, new_checkpoint(model, 0, 0))
        checkpoint |= objects.replace_unbuilt(checkpoint, own, _ROOT, model, differing)
    before = [(module, dict(vars(module))) for module in model.modules()]
    try:
        model.on_load_checkpoint(checkpoint)  # type: ignore[operator]
    except Exception as error:
        if unbuilt := next(objects.find_unbuilt(checkpoint, _ROOT), None):
            error.add_note(_UNBUILT.format(file=file, path=unbuilt[0], name=unbuilt[1]))
        raise
    for module, _ in before:
        for path, name in objects.find_unbuilt(vars(module), f"vars({type(module).__name__})"):
            for changed, attributes in before:
                vars(changed).clear()
                vars(changed).update(attributes)
            reason = _UNBUILT.format(file=file, path=path, name=name)
            raise ConfigError(f"on_load_checkpoint keeps an object that is not built. {reason}")
    if differing:
        warn(
            f"{file} has other objects than the module as {join_names(differing)}. They were not "
            "unpickled, so the module keeps its own."
        )


class HookState:
    """Saves what a module's `on_save_checkpoint` adds to a checkpoint, as an `ExtraState`."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._model = layout, layout.model
        self._saves = has_hook(self._model, "on_save_checkpoint")
        self._loads = has_hook(self._model, "on_load_checkpoint")
        self._built: dict[str, Any] = {}
        if self._saves and self._loads:
            base = new_checkpoint(self._model, 0, 0)
            saved = _as_built(self._model, base)
            self._built = _objects_in(
                self._encode({"state_dict": base["state_dict"]}, saved)[1], _ROOT
            )

    def state_dict(self, step: int, epoch: int) -> dict[str, Any]:
        """Call the hook, and return its changes. See `ExtraState.state_dict`."""
        if not self._saves:
            return {}
        step, epoch = getattr(self._model, "global_step", 0) or step, max(epoch - 1, 0)
        base = new_checkpoint(self._model, step, epoch)
        saved = _editable(base)
        self._model.on_save_checkpoint(saved)  # type: ignore[operator]
        encoder, changes = self._encode(base, saved)
        if self._loads:
            self._check_restorable(encoder, changes)
        removed = [name for name in base["state_dict"] if name not in saved.get("state_dict", ())]
        if not changes[1]:
            return {}
        return {"step": step, "epoch": epoch, "changes": changes, "removed": removed}

    def _encode(self, base: dict[str, Any], saved: dict[str, Any]) -> tuple[objects.Encoder, Any]:
        """Encode the entries, and the weights, that the hook has added to `base` or replaced."""
        encoder, weights = objects.Encoder(self._model, base["state_dict"]), base["state_dict"]
        changes = {
            key: value
            for key, value in saved.items()
            if key != "state_dict" and not (key in base and _is_same(base[key], value))
        }
        after = saved.get("state_dict", {})
        if added := {k: v for k, v in after.items() if weights.get(k, objects.ABSENT) is not v}:
            changes["state_dict"] = added
        return encoder, encoder.encode(changes, _ROOT)

    def _check_restorable(self, encoder: objects.Encoder, changes: Any) -> None:
        """Raise `ConfigError` now if a new worker could not restore the encoded `changes`."""
        for path, built in _objects_in(changes, _ROOT).items():
            if self._built.get(path) != built:
                raise objects.unrestorable_error(path)
        layout = self._layout
        shapes = {p.shape for p in self._model.parameters() if layout.full_shape(p) != p.shape}
        for path, tensor in encoder.tensors.items():
            if tensor.shape in shapes:
                raise ConfigError(
                    f"on_save_checkpoint saves {path}, which has the shape of one worker's shard "
                    'of a parameter. Keep it in a buffer, or use strategy="zero1".'
                )


def _is_same(before: Any, after: Any) -> bool:
    """Return whether the hook has left an entry, of which it got a shallow copy, as it was."""
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(after[k] is v for k, v in before.items())
    return before is after or (type(before) is type(after) and bool(before == after))


def _objects_in(encoded: Any, path: str) -> dict[str, Any]:
    """Return what a new module must have at each path of an encoded value that holds an object."""
    tag, data = encoded
    if tag in ("dict", "items"):
        pairs = data.items() if tag == "dict" else enumerate(data)
        return {p: o for k, v in pairs for p, o in _objects_in(v, f"{path}[{k!r}]").items()}
    if tag in ("state", "attributes"):
        return _objects_in(data, path) | {path: tag}
    return {path: (tag, data)} if tag in ("own", "fixed") else {}


def load_hook_state(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Call `on_load_checkpoint` with the dict that `HookState.state_dict` describes, if any."""
    if not (state and has_hook(model, "on_load_checkpoint")):
        return
    checkpoint = new_checkpoint(model, state["step"], state["epoch"])
    weights, own = checkpoint["state_dict"], _as_built(model, checkpoint)
    changes = objects.decode(state["changes"], own, _ROOT, weights)
    for name in state["removed"]:
        weights.pop(name, None)
    weights.update(changes.pop("state_dict", {}))
    model.on_load_checkpoint(checkpoint | changes)  # type: ignore[operator]


def call_save_hook(
    model: nn.Module, checkpoint: dict[str, Any], state: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return what `on_save_checkpoint` makes of an export's dict.

    `state` is what the same hook gave on a worker. The entries that it added there have priority,
    since the hook may read the trainer, or attributes that only the workers' modules have.
    """
    if not has_hook(model, "on_save_checkpoint"):
        return checkpoint
    encoded, added = state["changes"][1] if state else {}, {}
    for key in encoded.keys() - checkpoint.keys():
        with contextlib.suppress(ConfigError):  # The entry holds an object.
            added[key] = objects.decode(
                encoded[key], objects.ABSENT, _ROOT, checkpoint["state_dict"]
            )
    edited = _editable(checkpoint)
    try:
        model.on_save_checkpoint(edited)  # type: ignore[operator]
    except Exception:
        if not state or state["removed"] or encoded.keys() - added.keys():
            raise
        edited = checkpoint
    return edited | added
