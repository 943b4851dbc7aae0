"""`Learner.init`: a model that is built without memory, and filled once it is in its place."""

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
    files_of,
    locate,
    newest_of,
    open_checkpoint,
    read_part,
)
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.model.build import plain_name, put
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


def resolved(given: Any) -> Files | Callable[[nn.Module], Any] | None:
    """On the driver, whose working folder a path is relative to."""
    if given is None or callable(given):
        return given  # type: ignore[no-any-return]
    is_path = isinstance(given, str | os.PathLike) and not hasattr(given, "filesystem")
    return Files.at(given) if is_path else files_of(locate(given))


@dataclass(frozen=True)
class MetaInitializer:
    """Every worker makes the same calls. `reach` gives the driver's disk."""

    given: Files | Callable[[nn.Module], Any] | None
    seed: int
    reach: Callable[[Files], Files] = lambda files: files
    note: Callable[[str], None] = lambda text: None

    @property
    def reads(self) -> bool:
        return isinstance(self.given, Files)

    def place(self, sharding: ModelLayout, mesh: Mesh) -> None:
        """A function runs in any case, since it may fill what no checkpoint holds."""
        sharding.place(mesh)
        if callable(self.given):
            self._run(sharding, self.given)

    def read(self, sharding: ModelLayout, verify: bool = True) -> None:
        """The files are needed only for weights that nothing else will give."""
        if not isinstance(files := self.given, Files):
            return
        with wrap_storage_errors(files, "read"):
            stored = _weights_in(files if files.exists() else self.reach(files), verify)
        weights, used = _matched(sharding, stored, str(files))
        put(sharding.model, sharding.cut_all(weights))
        self._run(sharding, _start_adapters)
        if unused := [name for name in stored if name not in used]:
            self.note(f"The model has no use for {join_names(unused)} in {files}")

    def _run(self, sharding: ModelLayout, fill: Callable[[nn.Module], Any]) -> None:
        seed_everything(self.seed)
        with sharding.lent(), torch.no_grad():
            fill(sharding.model)
        sharding.sync_shards()
        named = [*sharding.model.named_parameters(), *sharding.model.named_buffers()]
        if unfilled := [name for name, tensor in named if tensor.isnan().any()]:
            raise ConfigError(
                f"init has not filled {join_names(unfilled)}. The model is built without values, so "
                "it must set every parameter, those of norms too."
            )


def _weights_in(files: Files, verify: bool) -> dict[str, Any]:
    if not files.exists():
        validation.refuse("init", str(files), "there is no such file or folder. Download it first")
    if not files.is_folder():
        return _tensors(files)
    names = files.list_names()
    if layout.RUN in names or MANIFEST in names:
        return _checkpoints(files, verify)
    indices = [name for name in names if name.endswith(f"{_SUFFIX}.index.json")]
    singles = [name for name in names if name.endswith(_SUFFIX)]
    found = [name for name in (f"model{_SUFFIX}", INDEX) if name in names] or indices or singles
    if len(found) != 1 and found[:1] != [f"model{_SUFFIX}"]:
        has = (
            f"it holds {join_names(found)}, so name one" if found else f"it holds no {_SUFFIX} file"
        )
        validation.refuse("init", str(files), has)
    if found[0].endswith(_SUFFIX):
        return _tensors(_member(files, found[0]))
    places = _member(files, found[0]).read_json("").get("weight_map")
    if not isinstance(places, dict):
        raise CheckpointError(f"{files}/{found[0]} has no weight_map")
    if absent := sorted(set(map(str, places.values())) - set(names)):
        raise CheckpointError(f"{files} lacks {join_names(absent)}, which its index names")
    parts = {name: _tensors(_member(files, name)) for name in set(places.values())}
    return {key: parts[name][key] for key, name in places.items() if key in parts[name]}


def _checkpoints(files: Files, verify: bool) -> dict[str, Any]:
    checkpoint = open_checkpoint(files) if files.exists(MANIFEST) else newest_of(files)
    return contents.contents_of(checkpoint, only_weights=True, verify=verify).weights


def _member(folder: Files, name: str) -> Files:
    """It may be a link that leads out of the folder, as all in Hugging Face's cache are."""
    return replace(folder, root=f"{folder.root}/{name}", uri=f"{folder}/{name}")


def _tensors(file: Files) -> dict[str, Any]:
    try:
        return safetensors_io.open_tensors(partial(read_part, file, ""), file.size(""))
    except ValueError as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None


def _matched(
    sharding: ModelLayout, stored: Mapping[str, Any], where: str
) -> tuple[dict[str, Any], set[str]]:
    """The weights under the model's names, and the stored names that they had."""
    model, tied = sharding.model, defaultdict(list)
    own = model.state_dict(keep_vars=True)
    for name, value in own.items():
        tied[id(value) if torch.is_tensor(value) else name].append(name)
    weights, used, problems = {}, set(), []
    for names in tied.values():
        found = [key for name in names for key in _spellings(model, name) if key in stored]
        used.update(found)
        if not found:
            excused = ".lora_" in names[0] or not torch.is_tensor(own[names[0]])
            problems += [] if excused else [f"it has no {names[0]}"]
            continue
        weights[names[0]] = value = stored[found[0]]
        if torch.is_tensor(mine := own[names[0]]) and sharding.shape(mine) != tuple(value.shape):
            shapes = f"{sharding.shape(mine)} here and {tuple(value.shape)} there"
            problems.append(f"{names[0]} has shape {shapes}")
    if problems:
        raise ConfigError(f"init: the model does not fit {where}: {join_problems(problems)}")
    return weights, used


def _spellings(model: nn.Module, name: str) -> Iterator[str]:
    """Hugging Face's files may be of the model with its head, or of the one inside."""
    yield (name := plain_name(name))
    yield (name := _WRAPPING.sub("", name))
    if prefix := getattr(model, "base_model_prefix", ""):
        yield from (name.removeprefix(f"{prefix}."), f"{prefix}.{name}")


def _start_adapters(model: nn.Module) -> None:
    """PEFT's, unless the files had them."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters") and _is_unfilled(module, adapter):
                module.reset_lora_parameters(adapter, config.init_lora_weights)  # type: ignore[operator]


def _is_unfilled(module: nn.Module, adapter: str) -> bool:
    own = (
        p for name, p in module.named_parameters() if name.startswith("lora_") and adapter in name
    )
    return any(parameter.detach().isnan().any() for parameter in own)
