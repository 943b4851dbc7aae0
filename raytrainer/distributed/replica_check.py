"""Checks by checksum that all ranks hold the same parameters, and repairs rounding drift."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_COLUMNS = 1021
# A difference of this many units in the last place of a parameter's largest number is rounding.
_TOLERANCE_ULPS = 64


class ReplicaDrift(NamedTuple):
    """Describes a parameter whose values differ between ranks.

    `gap` is the largest absolute difference of any element from its value on rank 0.
    """

    name: str
    gap: float
    healed: bool  # Whether the gap was only rounding, so that all ranks took rank 0's values.


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return a position-weighted integer checksum of each tensor's bits, equal on any device."""
    sums = [
        (columns * _column_weights(columns.device)).sum() for columns in map(_column_sums, tensors)
    ]
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def all_reduce_checksums(
    group: ProcessGroup, shards: Iterable[tuple[torch.Tensor, int]]
) -> list[int]:
    """Return the checksum of each full tensor, computed from the ranks' shards of it.

    `shards` pairs each of this rank's shards with its offset along dimension 0 of the full tensor.
    This is a collective.
    """
    if not (local := [_column_sums(rows, first).cpu() for rows, first in shards]):
        return []
    columns = torch.stack(local)
    group.all_reduce(columns)
    return (columns * _column_weights(columns.device)).sum(1).tolist()


def _column_sums(tensor: torch.Tensor, first_row: int = 0) -> torch.Tensor:
    """Fold a tensor's bits into `_COLUMNS` integer sums, from which its checksum is computed.

    A shard gives its `first_row`, so that the shards' sums add up to those of the full tensor.
    """
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    flat = dense.reshape(-1).contiguous()
    words = flat.as_strided(flat.shape, (1,)).view(_WORD_DTYPES.get(dense.itemsize, torch.int32))
    aligned = len(words) - len(words) % _COLUMNS
    # Wrapping around is several times quicker than widening.
    columns = words[:aligned].view(-1, _COLUMNS).sum(0, dtype=torch.int32)
    columns[: len(words) - aligned] += words[aligned:]
    return columns.roll(first_row * (len(words) // max(len(dense), 1))) if first_row else columns


@cache
def _column_weights(device: torch.device) -> torch.Tensor:
    """Return the fixed, odd, pseudo-random factors that combine column sums into a checksum."""
    return torch.tensor([zlib.crc32(b"%d" % n) | 1 for n in range(_COLUMNS)], device=device)


def sync_tensors(group: ProcessGroup, tensors: Sequence[torch.Tensor]) -> None:
    """Broadcast rank 0's tensors if any rank's differ, which is rare. This is a collective."""
    local = checksums(tensors)
    if group.size > 1 and not group.all_reduce_equal(hash(tuple(local))):
        group.broadcast_from_owners({0: [tensor.detach() for tensor in tensors]})
        group.confirm_collectives()


def sync_parameters(
    group: ProcessGroup, named: Sequence[tuple[str, nn.Parameter]]
) -> ReplicaDrift | None:
    """Compare the parameters across ranks, and repair rounding differences by copying rank 0's.

    Return a `ReplicaDrift`, which names the parameter and the size of the difference, for the first
    parameter that differs by more than rounding. Failing that, return one for a repaired parameter,
    or None if all were equal. This is a collective.
    """
    local = checksums([parameter for _, parameter in named])
    if group.all_reduce_equal(hash(tuple(local))):
        return None
    drift = None
    for (name, parameter), *sums in zip(named, *group.all_gather_distinct(local), strict=False):
        if len(set(sums)) > 1:
            reference = parameter.detach().clone()
            group.broadcast(reference, 0)
            gap = (parameter.detach() - reference).abs().max().nan_to_num(torch.inf)
            drift = ReplicaDrift(name, group.all_reduce_object(float(gap), max), healed=True)
            if drift.gap > _rounding_tolerance(reference):
                return drift._replace(healed=False)
            parameter.detach().copy_(reference)
    return drift


def _rounding_tolerance(tensor: torch.Tensor) -> float:
    """Return by how much the ranks' copies of `tensor` may differ through rounding alone."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    ulps = _TOLERANCE_ULPS if tensor.itemsize > 2 else 1
    return ulps * torch.finfo(tensor.dtype).eps * float(tensor.abs().max())
