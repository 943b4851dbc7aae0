"""Which tensors of users' own state lay on the device. Storage and peers give the host's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from raytrainer.checkpoint import codec
from raytrainer.checkpoint.lazy import read

# The other parts put their tensors where they belong by themselves.
_PARTS = ("optimization", "strategy", "callbacks", "remembered")


def note(captured: Mapping[str, Any], device: torch.device) -> dict[str, list[str]]:
    """By part, or by the key of a module's extra state: the codec's names for those tensors."""
    extra = {k: v for k, v in captured["weights"].items() if k.endswith("_extra_state")}
    states = {name: captured[name] for name in _PARTS} | extra
    found = {
        key: [name for name, tensor in codec.pack(state)[1].items() if not tensor.is_cpu]
        for key, state in (states.items() if device.type != "cpu" else ())
    }
    return {key: names for key, names in found.items() if names}


def put_back(captured: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    placed = {**captured, "weights": dict(captured["weights"])}
    for key, names in captured["on_device"].items():
        if key in (holder := placed if key in _PARTS else placed["weights"]):
            data, tensors = codec.pack(holder[key])
            holder[key] = codec.unpack(
                data, tensors | {n: read(tensors[n]).to(device) for n in names}
            )
    return placed
