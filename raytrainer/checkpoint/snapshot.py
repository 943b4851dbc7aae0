"""A training's state as the bytes of a checkpoint's files, and back."""

from __future__ import annotations

import contextlib
import json
import mmap
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch

from raytrainer.checkpoint import codec
from raytrainer.checkpoint.store import MODEL, STATE, TENSORS, StoredCheckpoint
from raytrainer.errors import CheckpointError
from raytrainer.storage.files import Data


def encode(
    weights: Mapping[str, Any], state: Mapping[str, Any], encoded: Mapping[str, str]
) -> dict[str, Data]:
    """Copy everything once. Training may go on as soon as this returns.

    `encoded` has more of the state, which is the codec's JSON already.
    """
    plain = {key: value for key, value in weights.items() if is_plain(value)}
    other = {key: value for key, value in weights.items() if key not in plain}
    data, tensors = codec.pack({**state, "other_weights": other})
    pairs = [*map(json.dumps, data["dict"]), *(f'["{k}", {v}]' for k, v in encoded.items())]
    text = f'{{"dict": [{", ".join(pairs)}]}}'
    return {MODEL: image(plain), TENSORS: image(tensors), STATE: text.encode()}


def decode(checkpoint: StoredCheckpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the rest of the state."""
    with _readable(checkpoint):
        tensors = safetensors.torch.load(checkpoint._read(TENSORS))
        state = codec.unpack(json.loads(checkpoint._read(STATE)), tensors)
        weights = safetensors.torch.load(checkpoint._read(MODEL))
        return {**weights, **state.pop("other_weights")}, state


def read_weights(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    with _readable(checkpoint):
        if checkpoint._manifest["other_weights"]:
            return decode(checkpoint)[0]
        return safetensors.torch.load(checkpoint._read(MODEL))


def is_plain(weight: Any) -> bool:
    """Whether it can go in `model.safetensors`. A module's extra state goes with the rest."""
    if not isinstance(weight, torch.Tensor) or weight.is_meta or weight.is_nested:
        return False
    return weight.layout == torch.strided and weight.dtype in codec.DTYPES


@contextlib.contextmanager
def _readable(checkpoint: StoredCheckpoint) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{checkpoint._files} is damaged: {error!r}") from error


def image(tensors: Mapping[str, torch.Tensor]) -> memoryview:
    """A whole safetensors file in memory.

    The library would serialise a second copy while holding the GIL, and refuses tied weights.
    Laying the file out here makes the one copy that training waits for the only one.
    """
    # Wider types first keeps every tensor aligned without gaps, which the format forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": codec.DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    base = 8 + len(text)
    memory = mmap.mmap(-1, base + end, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults cost more than the copy itself.
    memory[:base] = struct.pack("<Q", len(text)) + text
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    for name, tensor in ordered:
        start, end = header[name]["data_offsets"]
        if end > start:
            target = raw[base + start : base + end].view(tensor.dtype).view(tensor.shape)
            target.copy_(tensor.detach())
    return memoryview(memory)
