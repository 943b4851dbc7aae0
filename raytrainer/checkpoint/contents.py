"""Reads a checkpoint's contents lazily, and plans which rank writes which file of a new one."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raytrainer.checkpoint.store import (
    INDEX,
    MANIFEST,
    STATE,
    StoredCheckpoint,
    is_editable,
    read_part,
    tensor_files,
)
from raytrainer.checkpoint.verification import find_errors
from raytrainer.errors import CheckpointError
from raytrainer.serialization import nested_state, safetensors_io
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, TensorShard, materialize
from raytrainer.storage.files import Data, Files, check_file_size
from raytrainer.utils import validation

Reader = Callable[[str, int, int], Data]  # Takes a file's name, an offset and a length.
FileAssignment = dict[str, list[ByteRange]]  # The files that one worker writes.

_MAX_FILE_BYTES = 1 << 30


@dataclass
class CheckpointContents:
    """Holds a checkpoint's weights, its other training state and its manifest's metadata.

    Large tensors may be `LazyTensor`s, which are read only when needed.
    """

    weights: dict[str, Any]
    state: dict[str, Any]
    manifest: dict[str, Any]  # The manifest's entries, such as the step and the metrics.
    location: str  # Names the checkpoint in messages.
    history: str | None = None  # The history as JSON, if it is not in `state`.

    @property
    def extra_state(self) -> dict[str, Any] | None:
        """Read what the model has saved besides its state dict, if anything."""
        saved: dict[str, Any] | None = self.state.get("extra_state")
        return nested_state.map_state_tensors(saved, materialize) if saved else None


def open_contents(
    manifest: dict[str, Any], location: str, read: Reader, *, only_weights: bool = False
) -> CheckpointContents:
    """Return the weights and other training state of a checkpoint that was already verified.

    `read(name, offset, length)` returns bytes of the checkpoint's files, and `location` names the
    checkpoint in error messages. With `only_weights`, the other training state may be left out.
    Tensors are `LazyTensor`s, which are read only when needed.
    """

    def tensors(kind: str) -> dict[str, LazyTensor]:
        by_name: dict[str, LazyTensor] = {}
        for name in tensor_files(manifest, kind):
            by_name |= safetensors_io.open_tensors(
                partial(read, name), manifest["files"][name]["size"]
            )
        return by_name

    with _report_damage(location):
        if only_weights and not manifest["other_weights"]:
            return CheckpointContents(tensors("model"), {}, manifest, location)
        text = bytes(read(STATE, 0, manifest["files"][STATE]["size"]))
        state = nested_state.unpack(json.loads(text), tensors("state"))
        return CheckpointContents(
            tensors("model") | state.pop("other_weights"), state, manifest, location
        )


def files_to_read(manifest: Mapping[str, Any], *, only_weights: bool = False) -> list[str]:
    """Return the names of the files that must be verified before `open_contents` may use them.

    The files for other loaders, such as a tokenizer's, are not among them, so they may be edited.
    """
    if only_weights and not manifest["other_weights"]:
        return tensor_files(manifest, "model")
    return [name for name in manifest["files"] if not is_editable(name)]


def read_contents(
    checkpoint: StoredCheckpoint, *, only_weights: bool = False, verify: bool = True
) -> CheckpointContents:
    """Return a stored checkpoint's weights and other training state, with tensors read lazily.

    With `only_weights`, the other training state may be left out. With `verify`, the files to be
    read are first compared with their checksums, so that damage is found before anything has been
    loaded.
    """
    manifest, files = checkpoint._manifest, checkpoint._files
    names = files_to_read(manifest, only_weights=only_weights) if verify else []
    for error in find_errors(files, manifest, names).values():
        raise error
    return open_contents(manifest, str(files), partial(read_part, files), only_weights=only_weights)


def assign_files(
    contents: CheckpointContents,
    folder: Files,
    writers: Sequence[int],
    holder: Callable[[LazyTensor], int | None],
) -> dict[int, FileAssignment]:
    """Split a checkpoint's contents into files, and return the files that each rank writes.

    `holder(tensor)` returns the rank that has the whole tensor in memory, or None if it is sharded.
    """
    weights = {
        key: LazyTensor.of(value)
        for key, value in contents.weights.items()
        if fits_safetensors(value)
    }
    other_weights = {key: value for key, value in contents.weights.items() if key not in weights}
    state = {**contents.state, "other_weights": other_weights}
    exports = state.pop("exports", {})
    data, tensors = nested_state.pack(state)
    pairs = [*map(json.dumps, data["dict"]), f'["history", {contents.history}]']
    text = f'{{"dict": [{", ".join(pairs)}]}}'.encode()
    files_by_rank: dict[int, FileAssignment] = {rank: {} for rank in writers}
    files_by_rank[0][STATE] = [
        ByteRange.of(check_file_size(text, folder / STATE, validation.STATE_BYTES))
    ]
    for name, content in exports.get("files", {}).items():
        if name not in (STATE, MANIFEST):
            files_by_rank[0][name] = [*LazyTensor.of(content).extents]
    if adapter := {key: weights[name] for key, name in exports.get("adapter", {}).items()}:
        files_by_rank[0]["adapter_model.safetensors"] = safetensors_io.serialize(adapter)
    bytes_by_rank = dict.fromkeys(writers, 0)
    for kind, table in (
        ("model", weights),
        ("state", {k: LazyTensor.of(v) for k, v in tensors.items()}),
    ):
        if all(holder(tensor) == 0 for tensor in table.values()):
            parts = [(0, table)]
        else:
            parts = _group_into_files(table, bytes_by_rank, holder)
        numbers = [f"-{n + 1:05d}-of-{len(parts):05d}" for n in range(len(parts))]
        names = [f"{kind}{number * (len(parts) > 1)}.safetensors" for number in numbers]
        for name, (rank, part) in zip(names, parts, strict=True):
            files_by_rank[rank][name] = safetensors_io.serialize(part)
        if kind == "model" and len(parts) > 1:
            weight_map = {key: n for n, (_, part) in zip(names, parts, strict=True) for key in part}
            total = sum(tensor.nbytes for tensor in table.values())
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            files_by_rank[0][INDEX] = [ByteRange.of(json.dumps(index, indent=1).encode())]
    return files_by_rank


def fits_safetensors(weight: Any) -> bool:
    """Return whether safetensors can store a value of a model's state dict.

    Other values, such as sparse tensors, are saved with the rest of the training state.
    """
    if not isinstance(weight, torch.Tensor) or weight.is_meta or weight.is_nested:
        return isinstance(weight, LazyTensor | TensorShard)
    return weight.layout == torch.strided and weight.dtype in nested_state.SAFETENSORS_DTYPES


def _group_into_files(
    table: Mapping[str, LazyTensor],
    bytes_by_rank: dict[int, int],
    holder: Callable[[LazyTensor], int | None],
) -> list[tuple[int, dict[str, LazyTensor]]]:
    """Group tensors into files of limited size, and return each file with its writer's rank.

    A tensor is never split across files. It is written by the rank that has all of it in memory,
    which `holder` returns, or else by the rank with the fewest bytes to write so far.
    """
    parts: list[tuple[int, dict[str, LazyTensor]]] = []
    open_files: dict[int, dict[str, LazyTensor]] = {}
    free_bytes = dict.fromkeys(bytes_by_rank, 0)
    for name, tensor in table.items():
        if (rank := holder(tensor)) is None or rank not in bytes_by_rank:
            rank = min(bytes_by_rank, key=bytes_by_rank.__getitem__)
        if rank not in open_files or tensor.nbytes > free_bytes[rank]:
            open_files[rank], free_bytes[rank] = {}, _MAX_FILE_BYTES
            parts.append((rank, open_files[rank]))
        open_files[rank][name] = tensor
        free_bytes[rank] -= tensor.nbytes
        bytes_by_rank[rank] += tensor.nbytes
    return parts


@contextlib.contextmanager
def _report_damage(location: str) -> Iterator[None]:
    """Re-raise a parsing error in the block as a `CheckpointError`: "<location> is damaged"."""
    try:
        yield
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{location} is damaged: {error!r}") from error
