"""Implements `Learner.init`, which fills in the weights of a model built on the meta device."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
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
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.model.build import load_state, plain_name
from raytrainer.serialization import safetensors_io
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.text import join_names, join_problems
from raytrainer.utils import validation
from raytrainer.utils.seeding import seed_everything

_SUFFIX = ".safetensors"
# What PEFT adds to the names of the model that it wraps.
_WRAPPING = re.compile(
    r"^base_model\.model\.|base_layer\.|original_module\.|modules_to_save\.\w+\."
)


def resolve_init(init: Any) -> Files | Callable[[nn.Module], Any] | None:
    """Return the `Files` location of the initial weights that the `Learner.init` setting names.

    An init function, or None, is returned unchanged. Call this on the driver, so that a relative
    path refers to the user's working directory.
    """
    if init is None or callable(init):
        return init  # type: ignore[no-any-return]
    is_path = isinstance(init, str | os.PathLike) and not hasattr(init, "filesystem")
    return Files.at(init) if is_path else checkpoint_folder(locate_checkpoint(init))


@dataclass(frozen=True)
class MetaInitializer:
    """Initializes a model that was built without weights, from an init function or from files.

    All ranks must call the same methods in the same order.

    Attributes:
        source: The init function, the location of the weight files, or None for no initialization.
        seed: The seed under which an init function runs.
        via_driver: Gives access to files that exist only on the driver's disk.
        note: Shows a message to the user.
    """

    source: Files | Callable[[nn.Module], Any] | None
    seed: int
    via_driver: Callable[[Files], Files] = lambda files: files
    note: Callable[[str], None] = lambda text: None

    @property
    def reads_files(self) -> bool:
        """Return whether the initial weights come from files."""
        return isinstance(self.source, Files)

    def place(self, model_layout: ModelLayout, mesh: Mesh) -> None:
        """Move or shard the model onto its devices, and run the init function if there is one.

        The init function runs even on a resume, since it may fill tensors that no checkpoint holds.
        """
        model_layout.place(mesh)
        if callable(self.source):
            self._fill_and_check(model_layout, self.source)

    def read(self, model_layout: ModelLayout, world: ProcessGroup | None = None) -> None:
        """Load the model's initial weights from the files that `Learner.init` names, if any.

        This is a collective of `world`, if given, whose ranks first check a checkpoint's files for
        damage. A caller that resumes from a checkpoint with all the weights need not call this.
        """
        if not isinstance(files := self.source, Files):
            return
        with wrap_storage_errors(files, "read"):
            reachable = files if files.exists() else self.via_driver(files)
            stored = _open_weights(reachable, world or ProcessGroup())
        weights, used = _match_names(model_layout, stored, str(files))
        load_state(model_layout.model, model_layout.take_all_shards(weights))
        self._fill_and_check(model_layout, _init_adapters)
        if unused := [name for name in stored if name not in used]:
            self.note(f"The model has no use for {join_names(unused)} in {files}")

    def _fill_and_check(self, model_layout: ModelLayout, fill: Callable[[nn.Module], Any]) -> None:
        """Run `fill` on the unsharded model, and raise if any parameter or buffer is still NaN."""
        seed_everything(self.seed)
        with model_layout.unsharded(), torch.no_grad():
            fill(model_layout.model)
        model_layout.sync_shards()
        model_layout.check_unchanged()
        named = [*model_layout.model.named_parameters(), *model_layout.model.named_buffers()]
        if unfilled := [name for name, tensor in named if tensor.isnan().any()]:
            raise ConfigError(
                f"init has not filled {join_names(unfilled)}. The model is built without values, "
                "so it must set every parameter, those of norms too."
            )


def _open_weights(files: Files, world: ProcessGroup) -> dict[str, Any]:
    """Return lazily read weights by name, from a safetensors file or a folder.

    The folder may hold a model's safetensors files, a checkpoint or a run. This is a collective, in
    which the ranks check a checkpoint's files for damage.
    """
    if not files.exists():
        validation.refuse("init", str(files), "there is no such file or folder. Download it first")
    names = files.list_names() if files.is_folder() else None
    checkpoint = None
    if names and (layout.RUN in names or MANIFEST in names):
        checkpoint = open_checkpoint(files) if MANIFEST in names else open_newest_checkpoint(files)
    is_verified = _sync_verified(checkpoint, world)
    if checkpoint is not None:
        return contents.read_contents(checkpoint, only_weights=True, verify=not is_verified).weights
    if names is None:
        return _open_safetensors(files)
    indices = [name for name in names if name.endswith(f"{_SUFFIX}.index.json")]
    weight_files = [name for name in names if name.endswith(_SUFFIX)]
    candidates = (
        [name for name in (f"model{_SUFFIX}", INDEX) if name in names] or indices or weight_files
    )
    if len(candidates) != 1 and candidates[:1] != [f"model{_SUFFIX}"]:
        problem = (
            f"it holds {join_names(candidates)}, so name one"
            if candidates
            else f"it holds no {_SUFFIX} file"
        )
        validation.refuse("init", str(files), problem)
    if candidates[0].endswith(_SUFFIX):
        return _open_safetensors(_file_in(files, candidates[0]))
    weight_map = _file_in(files, candidates[0]).read_json("").get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{files}/{candidates[0]} has no weight_map")
    if absent := sorted(set(map(str, weight_map.values())) - set(names)):
        raise CheckpointError(f"{files} lacks {join_names(absent)}, which its index names")
    parts = {name: _open_safetensors(_file_in(files, name)) for name in set(weight_map.values())}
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


def _open_safetensors(file: Files) -> dict[str, Any]:
    """Open a safetensors file's tensors lazily, or raise a `CheckpointError` if it is damaged."""
    try:
        return safetensors_io.open_tensors(partial(read_part, file, ""), file.size(""))
    except ValueError as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None


def _match_names(
    model_layout: ModelLayout, stored: Mapping[str, Any], where: str
) -> tuple[dict[str, Any], set[str]]:
    """Match a weight file's tensors to the model's names, or raise if they do not fit the model.

    Return the tensors under the model's names, and the set of the file's names that were used.
    """
    model, tied = model_layout.model, defaultdict(list)
    current = model.state_dict(keep_vars=True)
    for name, value in current.items():
        tied[id(value) if torch.is_tensor(value) else name].append(name)
    weights, used, problems = {}, set(), []
    for names in tied.values():
        matches = [key for name in names for key in _candidate_names(model, name) if key in stored]
        used.update(matches)
        if not matches:
            is_optional = ".lora_" in names[0] or not torch.is_tensor(current[names[0]])
            problems += [] if is_optional else [f"it has no {names[0]}"]
            continue
        weights[names[0]] = value = stored[matches[0]]
        target = current[names[0]]
        if torch.is_tensor(target) and model_layout.full_shape(target) != tuple(value.shape):
            shapes = f"{model_layout.full_shape(target)} here and {tuple(value.shape)} there"
            problems.append(f"{names[0]} has shape {shapes}")
    if problems:
        raise ConfigError(f"init: the model does not fit {where}: {join_problems(problems)}")
    return weights, used


def _candidate_names(model: nn.Module, name: str) -> Iterator[str]:
    """Yield the names under which a weight file may store the model's tensor `name`.

    These are the name itself, the name without PEFT's wrappers, and that name without and with
    Hugging Face's `base_model_prefix`.
    """
    yield (name := plain_name(name))
    yield (name := _WRAPPING.sub("", name))
    if prefix := getattr(model, "base_model_prefix", ""):
        yield from (name.removeprefix(f"{prefix}."), f"{prefix}.{name}")


def _init_adapters(model: nn.Module) -> None:
    """Initialize the PEFT LoRA adapters that got no values from the loaded weight files."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters") and _is_unfilled(module, adapter):
                module.reset_lora_parameters(adapter, config.init_lora_weights)  # type: ignore[operator]


def _is_unfilled(module: nn.Module, adapter: str) -> bool:
    """Return whether a module's parameters for this LoRA adapter are still NaN."""
    parameters = (
        p for name, p in module.named_parameters() if name.startswith("lora_") and adapter in name
    )
    return any(parameter.detach().isnan().any() for parameter in parameters)
