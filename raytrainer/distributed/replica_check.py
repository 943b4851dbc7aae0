"""Proves that the workers' copies of the model are still one model."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_COLUMNS = 1021
_ROUNDINGS = 64  # In units of the last place of a parameter's largest number.


class ReplicaDrift(NamedTuple):
    name: str
    gap: float
    healed: bool  # It was no more than rounding, so all have taken worker 0's.


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Sums of the bits, weighted by their place. Whole numbers add up alike on any device."""
    sums = [(columns * _weights(columns.device)).sum() for columns in map(_columns, tensors)]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def all_reduce_checksums(
    group: ProcessGroup, held: Iterable[tuple[torch.Tensor, int]]
) -> list[int]:
    """Those of whole tensors, from each worker's rows and the number of its first. All call it."""
    if not (own := [_columns(rows, first).cpu() for rows, first in held]):
        return []
    columns = torch.stack(own)
    group.all_reduce(columns)
    return (columns * _weights(columns.device)).sum(1).tolist()


def _columns(tensor: torch.Tensor, first_row: int = 0) -> torch.Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    flat = dense.reshape(-1).contiguous()
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(dense.itemsize, torch.int32))
    whole = len(words) - len(words) % _COLUMNS
    # Wrapping around is several times quicker than widening.
    columns = words[:whole].view(-1, _COLUMNS).sum(0, dtype=torch.int32)
    columns[: len(words) - whole] += words[whole:]
    return columns.roll(first_row * (len(words) // max(len(dense), 1))) if first_row else columns


@cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.tensor([zlib.crc32(b"%d" % n) | 1 for n in range(_COLUMNS)], device=device)


def sync_tensors(group: ProcessGroup, tensors: Sequence[torch.Tensor]) -> None:
    """Give every worker those of worker 0. Built from one seed, they nearly always have them."""
    own = checksums(tensors)
    if group.size > 1 and len(set(group.all_gather_object(hash(tuple(own))))) > 1:
        group.broadcast_from_owners({0: [tensor.detach() for tensor in tensors]})
        group.confirm_collectives()


def sync_parameters(
    group: ProcessGroup, named: Sequence[tuple[str, nn.Parameter]]
) -> ReplicaDrift | None:
    """The first parameter that differs by more than rounding, else any that does. All call it."""
    own = checksums([parameter for _, parameter in named])
    if len(set(group.all_gather_object(hash(tuple(own))))) == 1:
        return None
    found = None
    for (name, parameter), *sums in zip(named, *group.all_gather_object(own), strict=False):
        if len(set(sums)) > 1:
            first = parameter.detach().clone()
            group.broadcast(first, 0)
            gap = (parameter.detach() - first).abs().max().nan_to_num(torch.inf)
            found = ReplicaDrift(name, max(group.all_gather_object(float(gap))), healed=True)
            if found.gap > _rounding(first):
                return found._replace(healed=False)
            parameter.detach().copy_(first)
    return found


def _rounding(tensor: torch.Tensor) -> float:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    places = _ROUNDINGS if tensor.itemsize > 2 else 1
    return places * torch.finfo(tensor.dtype).eps * float(tensor.abs().max())
