"""What a checkpoint holds, and which of its files holds what. Large tensors stay `LazyTensor`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raytrainer.checkpoint.store import INDEX, STATE, StoredCheckpoint, read_part, tensor_files
from raytrainer.errors import CheckpointError
from raytrainer.serialization import nested_state, safetensors_io
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, TensorShard
from raytrainer.storage.files import Data, Files, check_file_size
from raytrainer.utils import validation

Reader = Callable[[str, int, int], Data]  # From a file's name, an offset and a length.
Share = dict[str, list[ByteRange]]  # The files that one worker writes.

_PART_BYTES = 1 << 30


@dataclass
class CheckpointContents:
    weights: dict[str, Any]
    state: dict[str, Any]
    about: dict[str, Any]  # What the manifest says of it.
    where: str
    history: str | None = None  # As the codec's JSON, if it is not in `state`.


def opened(
    about: dict[str, Any], where: str, read: Reader, *, only_weights: bool = False
) -> CheckpointContents:
    """Of a checkpoint that has been verified, from its manifest."""

    def tensors(kind: str) -> dict[str, LazyTensor]:
        found: dict[str, LazyTensor] = {}
        for name in tensor_files(about, kind):
            found |= safetensors_io.open_tensors(partial(read, name), about["files"][name]["size"])
        return found

    with _readable(where):
        if only_weights and not about["other_weights"]:
            return CheckpointContents(tensors("model"), {}, about, where)
        text = bytes(read(STATE, 0, about["files"][STATE]["size"]))
        state = nested_state.unpack(json.loads(text), tensors("state"))
        return CheckpointContents(
            tensors("model") | state.pop("other_weights"), state, about, where
        )


def contents_of(
    checkpoint: StoredCheckpoint, *, only_weights: bool = False, verify: bool = True
) -> CheckpointContents:
    """Verifies what will be read, so that damage is found before anything has changed."""
    about, files = checkpoint._manifest, checkpoint._files
    enough = only_weights and not about["other_weights"]
    if verify:
        checkpoint._verify(tensor_files(about, "model") if enough else list(about["files"]))
    return opened(about, str(files), partial(read_part, files), only_weights=only_weights)


def deal(
    contents: CheckpointContents,
    folder: Files,
    writers: Sequence[int],
    holder: Callable[[LazyTensor], int | None],
) -> dict[int, Share]:
    """By rank, the files to write. `holder` is the worker that has all of a tensor, if one has."""
    weights = {
        key: LazyTensor.of(value) for key, value in contents.weights.items() if is_plain(value)
    }
    other = {key: value for key, value in contents.weights.items() if key not in weights}
    state = {**contents.state, "other_weights": other}
    exports = state.pop("exports", {})
    data, tensors = nested_state.pack(state)
    pairs = [*map(json.dumps, data["dict"]), f'["history", {contents.history}]']
    text = f'{{"dict": [{", ".join(pairs)}]}}'.encode()
    shares: dict[int, Share] = {rank: {} for rank in writers}
    shares[0][STATE] = [ByteRange.of(check_file_size(text, folder / STATE, validation.STATE_BYTES))]
    for name, content in exports.get("files", {}).items():
        shares[0][name] = [ByteRange.of(content.encode())]
    if adapter := {key: weights[name] for key, name in exports.get("adapter", {}).items()}:
        shares[0]["adapter_model.safetensors"] = safetensors_io.serialize(adapter)
    loads = dict.fromkeys(writers, 0)
    for kind, table in (
        ("model", weights),
        ("state", {k: LazyTensor.of(v) for k, v in tensors.items()}),
    ):
        if all(holder(tensor) == 0 for tensor in table.values()):
            parts = [(0, table)]
        else:
            parts = _parts(table, loads, holder)
        numbers = [f"-{n + 1:05d}-of-{len(parts):05d}" for n in range(len(parts))]
        names = [f"{kind}{number * (len(parts) > 1)}.safetensors" for number in numbers]
        for name, (rank, part) in zip(names, parts, strict=True):
            shares[rank][name] = safetensors_io.serialize(part)
        if kind == "model" and len(parts) > 1:
            places = {key: n for n, (_, part) in zip(names, parts, strict=True) for key in part}
            total = sum(tensor.nbytes for tensor in table.values())
            index = {"metadata": {"total_size": total}, "weight_map": places}
            shares[0][INDEX] = [ByteRange.of(json.dumps(index, indent=1).encode())]
    return shares


def is_plain(weight: Any) -> bool:
    """Whether it can go in the model's files. A module's extra state goes with the rest."""
    if not isinstance(weight, torch.Tensor) or weight.is_meta or weight.is_nested:
        return isinstance(weight, LazyTensor | TensorShard)
    return weight.layout == torch.strided and weight.dtype in nested_state.SAFETENSORS_DTYPES


def _parts(
    table: Mapping[str, LazyTensor],
    loads: dict[int, int],
    holder: Callable[[LazyTensor], int | None],
) -> list[tuple[int, dict[str, LazyTensor]]]:
    """Each tensor goes whole to one writer: its holder, or else the one with the least to do."""
    parts: list[tuple[int, dict[str, LazyTensor]]] = []
    filling: dict[int, dict[str, LazyTensor]] = {}
    room = dict.fromkeys(loads, 0)
    for name, tensor in table.items():
        if (rank := holder(tensor)) is None or rank not in loads:
            rank = min(loads, key=loads.__getitem__)
        if rank not in filling or tensor.nbytes > room[rank]:
            filling[rank], room[rank] = {}, _PART_BYTES
            parts.append((rank, filling[rank]))
        filling[rank][name] = tensor
        room[rank], loads[rank] = room[rank] - tensor.nbytes, loads[rank] + tensor.nbytes
    return parts


@contextlib.contextmanager
def _readable(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{where} is damaged: {error!r}") from error
