"""Many tensors as a few flat ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch


def packs(tensors: Iterable[torch.Tensor], most: int) -> list[list[torch.Tensor]]:
    """Each of one type and device, and of at `most` so many bytes unless it has a single tensor."""
    found: dict[tuple[torch.dtype, torch.device], list[list[torch.Tensor]]] = defaultdict(list)
    room: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if not found[kind] or tensor.nbytes > room[kind]:
            found[kind].append([])
            room[kind] = most
        found[kind][-1].append(tensor)
        room[kind] -= tensor.nbytes
    return [pack for own in found.values() for pack in own]


def unpack(flat: torch.Tensor, pack: list[torch.Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in pack])
    torch._foreach_copy_(pack, [p.view(t.shape) for p, t in zip(parts, pack, strict=True)])
