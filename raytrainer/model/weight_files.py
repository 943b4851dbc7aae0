"""Finds and opens the files that `Learner.init` names: a path, a checkpoint or a hub name."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from raytrainer.checkpoint import contents
from raytrainer.checkpoint.store import (
    INDEX,
    MANIFEST,
    StoredCheckpoint,
    checkpoint_folder,
    locate_checkpoint,
    manifest_of,
    open_checkpoint,
    open_newest_checkpoint,
    read_part,
)
from raytrainer.checkpoint.verification import sync_verification
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError
from raytrainer.model.checkpoint_adapter import CheckpointAdapter
from raytrainer.serialization import safetensors_io
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, wrap_storage_errors
from raytrainer.text import join_names
from raytrainer.utils import validation

_SUFFIX = ".safetensors"
_MODEL = f"model{_SUFFIX}"
_ADAPTER = f"adapter_model{_SUFFIX}"
_ADAPTER_CONFIG = "adapter_config.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)")


@dataclass(frozen=True)
class WeightSource:
    """Says where a model's initial weights are.

    Attributes:
        files: The file or the folder.
        name: The hub name, or else the path, by which `from_pretrained` finds the same weights.
        adapter: The folder of a PEFT adapter that was trained on these weights, if there is one.
        hub_error: Why the name could not be downloaded. A resume may not need the files.
        is_imported: Whether it is another trainer's file, which a `CheckpointAdapter` reads.
    """

    files: Files
    name: str
    adapter: Files | None = None
    hub_error: str | None = None
    is_imported: bool = False


@dataclass(frozen=True)
class StoredWeights:
    """Holds the tensors of a `WeightSource`, which are read lazily.

    Attributes:
        tensors: The tensors, under the names that the files have for them.
        is_checkpoint: Whether raytrainer stored them, and so under the model's own names.
        generation_config: The contents of the folder's `generation_config.json`, if it has one.
        adapter: The tensors of a PEFT adapter, under the names of PEFT's files.
        adapter_config: The contents of that adapter's config file.
        left_out: The names of the frozen weights that a checkpoint does not hold.
        extra_state: What a checkpoint holds of the model besides its state dict.
    """

    tensors: dict[str, Any]
    is_checkpoint: bool = False
    generation_config: dict[str, Any] | None = None
    adapter: dict[str, Any] = field(default_factory=dict)
    adapter_config: dict[str, Any] = field(default_factory=dict)
    left_out: Collection[str] = ()
    extra_state: dict[str, Any] | None = None


def is_imported(init: Any) -> bool:
    """Return whether a resolved `init` is another trainer's file.

    The model is then built with weights, since such a file may be meant to hold only some of them.
    """
    return isinstance(init, WeightSource) and init.is_imported


def resolve_init(
    init: Any, adapter: CheckpointAdapter
) -> WeightSource | Callable[[nn.Module], Any] | None:
    """Return the source of the initial weights that the `Learner.init` setting names.

    An init function, or None, is returned unchanged. Call this on the driver, so that a relative
    path refers to the user's working directory. It downloads a hub name to Hugging Face's cache.
    """
    if init is None or callable(init):
        return init  # type: ignore[no-any-return]
    if adapter.is_file(init):
        return WeightSource(files := Files.at(init), str(files), is_imported=True)
    if not isinstance(init, str | os.PathLike) or hasattr(init, "filesystem"):
        files = checkpoint_folder(locate_checkpoint(init))
        return WeightSource(files, str(files))
    source = _resolve_name(init)
    folder = source.files
    with wrap_storage_errors(folder, "read"):
        names = folder.list_names() if folder.is_folder() else []
        if _ADAPTER not in names or {MANIFEST, _MODEL, INDEX}.intersection(names):
            return source
        base = _file_in(folder, _ADAPTER_CONFIG).read_json("").get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        validation.refuse("init", source.name, f"its {_ADAPTER_CONFIG} names no base model")
    return replace(_resolve_name(base), adapter=folder)


def _resolve_name(name: str | os.PathLike[str]) -> WeightSource:
    """Return the source at a path or, like `from_pretrained` if there is none, on the hub."""
    files = Files.at(name)
    if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)) or os.path.exists(name):
        return WeightSource(files, str(files))
    try:
        return WeightSource(Files.at(_download(name)), name)
    except Exception as error:
        return WeightSource(files, name, hub_error=f"{type(error).__name__}: {error}")


def _download(name: str) -> str:
    """Download a hub model's weights, in one format only, and return their folder in the cache."""
    download = partial(importlib.import_module("huggingface_hub").snapshot_download, name)
    configs = ["config.json", "generation_config.json", _ADAPTER_CONFIG]
    folder: str = download(allow_patterns=[*configs, f"model*{_SUFFIX}", INDEX, _ADAPTER])
    if not any(file.endswith(_SUFFIX) for file in os.listdir(folder)):
        download(allow_patterns=["pytorch_model*.bin", *_PICKLES])
    return folder


def open_weights(
    source: WeightSource, reach: Callable[[Files], Files], world: ProcessGroup | None
) -> StoredWeights:
    """Open a safetensors file, or a folder that holds a model, a checkpoint or a run.

    `reach` gives access to files that may be on another machine. With `world`, this is a
    collective, in which the ranks check a checkpoint's files for damage.
    """
    with wrap_storage_errors(source.files, "read"):
        if not (files := reach(source.files)).exists():
            problem = "there is no such file or folder"
            if source.hub_error is not None:
                problem += f", and the Hugging Face hub gives no such model: {source.hub_error}"
            validation.refuse("init", source.name, problem)
        names = files.list_names() if files.is_folder() else None
        checkpoint, extra_state = None, None
        if names and (layout.RUN in names or MANIFEST in names):
            open_folder = open_checkpoint if MANIFEST in names else open_newest_checkpoint
            checkpoint = open_folder(files)
        verify = world is not None and not _sync_verified(checkpoint, world)
        if checkpoint is not None:
            files = checkpoint_folder(checkpoint)
            opened = contents.read_contents(checkpoint, only_weights=True, verify=verify)
            tensors, extra_state = opened.weights, opened.extra_state
        elif names is None:
            return StoredWeights(_open_safetensors(files))
        elif (_read_json(files, "config.json") or {}).get("quantization_config"):
            fix = "it is quantized. Drop init, and call from_pretrained in the model's function"
            validation.refuse("init", source.name, fix)
        else:
            tensors = _open_folder(files, names)
        adapter = reach(source.adapter) if source.adapter else None
        return StoredWeights(
            tensors,
            is_checkpoint=checkpoint is not None,
            generation_config=_read_json(files, "generation_config.json"),
            adapter=_open_safetensors(_file_in(adapter, _ADAPTER)) if adapter else {},
            adapter_config=_file_in(adapter, _ADAPTER_CONFIG).read_json("") if adapter else {},
            left_out=manifest_of(checkpoint)["left_out"] if checkpoint else (),
            extra_state=extra_state,
        )


def _open_folder(files: Files, names: list[str]) -> dict[str, Any]:
    """Open the weights in a model's folder, which holds the files `names`."""
    candidates = (
        [name for name in (_MODEL, INDEX) if name in names][:1]
        or [name for name in names if name.endswith(f"{_SUFFIX}.index.json")]
        or [name for name in names if name.endswith(_SUFFIX)]
        or [name for name in _PICKLES if name in names][:1]
    )
    if len(candidates) != 1:
        problem = (
            f"it holds {join_names(candidates)}, so name one"
            if candidates
            else f"it holds no {_SUFFIX} file"
        )
        validation.refuse("init", str(files), problem)
    (chosen,) = candidates
    open_file = _open_pickle if chosen in _PICKLES else _open_safetensors
    if not chosen.endswith(".json"):
        return open_file(_file_in(files, chosen))
    weight_map = _file_in(files, chosen).read_json("").get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{files}/{chosen} has no weight_map")
    if absent := sorted(set(map(str, weight_map.values())) - set(names)):
        raise CheckpointError(f"{files} lacks {join_names(absent)}, which its index names")
    parts = {name: open_file(_file_in(files, name)) for name in set(weight_map.values())}
    return {key: parts[name][key] for key, name in weight_map.items() if key in parts[name]}


def _sync_verified(checkpoint: StoredCheckpoint | None, world: ProcessGroup) -> bool:
    """Verify the weights of rank 0's checkpoint, if any. This is a collective.

    Return whether that has shown this rank's `checkpoint` to be sound. Rank 0 raises if not.
    """
    if not (manifest := world.broadcast_object(manifest_of(checkpoint) if checkpoint else {})):
        return False
    names = contents.files_to_read(manifest, only_weights=True)
    folder = checkpoint_folder(checkpoint) if checkpoint else None
    verdict = sync_verification(world, folder, manifest, names)
    if verdict.error is not None:
        raise verdict.error
    return verdict.folder is not None


def _file_in(folder: Files, name: str) -> Files:
    """Return a handle for reading the file `name` in `folder`, even if that file is a symlink.

    A `Files` handle refuses to follow a link that leaves its root, so the new handle has the file
    itself as its root. Hugging Face's cache needs this, since its symlinks lead out of the model's
    folder.
    """
    return replace(folder, root=f"{folder.root}/{name}", uri=f"{folder}/{name}")


def _read_json(folder: Files, name: str) -> dict[str, Any] | None:
    """Return the contents of a JSON file in `folder`, or None if it is missing or damaged."""
    file = _file_in(folder, name)
    try:
        return file.read_json("") if file.exists() else None
    except DamagedError:
        return None


def _open_safetensors(file: Files) -> dict[str, Any]:
    """Open a safetensors file's tensors lazily, or raise a `CheckpointError` if it is damaged."""
    try:
        return safetensors_io.open_tensors(partial(read_part, file, ""), file.size(""))
    except ValueError as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None


def _open_pickle(file: Files) -> dict[str, Any]:
    """Map a `pytorch_model.bin` into memory, with transformers' reader, which runs no code."""
    if not file.is_local:
        fix = "a worker can read this format only from its own disk. Convert it to safetensors"
        validation.refuse("init", str(file), fix)
    modeling_utils = importlib.import_module("transformers.modeling_utils")
    try:
        return dict(modeling_utils.load_state_dict(file.root, weights_only=True))
    except Exception as error:
        raise CheckpointError(f"{file} is damaged, or holds more than tensors: {error}") from None
