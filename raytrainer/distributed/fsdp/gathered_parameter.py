"""Defines the full-size tensors that a block's parameters are all-gathered into.

Autograd saves these tensors for the backward pass. To free one, its storage is resized to nothing,
and the next all-gather fills the same storage again.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.parameter_shard import (
    CollectiveKind,
    CollectiveRequest,
    ParameterShard,
)
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.utils.deferred_scalar import Number, defer_scalar


class GatheredParameter:
    """Holds one parameter at its full size and in one dtype, with memory only while it is needed.

    Attributes:
        tensor: The parameter that the block computes with, and that collects its gradient.
        chunks: The same memory, as a matrix of bytes with a row for each rank's padded shard.
            Writing to it does not count as an in-place change of `tensor`.
        local_chunk: This rank's row of `chunks`.
    """

    def __init__(
        self, shard: ParameterShard, dtype: torch.dtype, group: ProcessGroup, device: torch.device
    ) -> None:
        self.shard, self.dtype, self.is_gathered = shard, dtype, False
        with torch.inference_mode(False):
            padded = torch.empty(group.size, shard.padded_numel, dtype=dtype, device=device)
            self.tensor = nn.Parameter(shard.unpad(padded), requires_grad=False)
            self.chunks = padded.view(torch.uint8)
            self.local_chunk = self.chunks[group.rank]
        vars(self.tensor).update(vars(shard.parameter))
        self.storage, self._nbytes = padded.untyped_storage(), padded.nbytes
        self.storage.resize_(0)

    def allocate(self) -> None:
        """Give the tensor its memory back, with arbitrary contents."""
        self.storage.resize_(self._nbytes)

    def free(self) -> None:
        """Free the tensor's memory. It keeps its shape and its gradient."""
        self.is_gathered = False
        self.storage.resize_(0)


def all_gather(negotiator: CollectiveNegotiator, parameters: Sequence[GatheredParameter]) -> None:
    """Fill those of `parameters` that are not gathered yet, with one all-gather."""
    own = [p for p in parameters if not p.is_gathered and p.dtype == p.shard.dtype]
    cast = [p for p in parameters if not p.is_gathered and p.dtype != p.shard.dtype]
    if not (missing := own + cast):
        return
    request = CollectiveRequest(
        CollectiveKind.WEIGHTS,
        tuple(p.shard.number for p in own),
        tuple(p.shard.number for p in cast),
        str(cast[0].dtype).removeprefix("torch.") if cast else "",
    )
    buffer = negotiator.all_gather(request)
    for parameter in missing:
        parameter.allocate()
    outputs = [parameter.chunks for parameter in missing]
    sizes = [parameter.shard.padded_numel * parameter.dtype.itemsize for parameter in missing]
    if padding := buffer.shape[1] - sum(sizes):
        outputs.append(buffer.new_empty(len(buffer), padding))
        sizes.append(padding)
    torch.split_with_sizes_copy(buffer, sizes, 1, out=outputs)
    for parameter in missing:
        parameter.is_gathered = True


class PossibleChange(NamedTuple):
    """Says whether a forward pass has changed one of some parameters, once the device is read.

    `offset` is that of the first changed byte in this rank's chunks of them, or -1.
    """

    parameters: Sequence[GatheredParameter]
    offset: Number

    def changed_name(self) -> str | None:
        """Return the name of the parameter that was changed, if any. This waits for the device."""
        if (offset := float(self.offset)) < 0:
            return None
        ends = list(itertools.accumulate(len(p.local_chunk) for p in self.parameters))
        return self.parameters[bisect.bisect_right(ends, offset)].shard.name


class ChangeWatcher:
    """Detects in-place changes to gathered parameters, which freeing them would lose."""

    def __init__(self, parameters: Sequence[GatheredParameter]) -> None:
        self._parameters, self._versions = parameters, _versions(parameters)
        # A change through `data` bumps no version, but shows in some rank's chunk.
        self._bytes = torch.cat([parameter.local_chunk for parameter in parameters])

    def possible_change(self) -> PossibleChange | None:
        """Compare the parameters with how they were at first, without waiting for the device."""
        for parameter, before, now in zip(
            self._parameters, self._versions, _versions(self._parameters), strict=True
        ):
            if before != now:
                return PossibleChange([parameter], 0)
        now_bytes = torch.cat([parameter.local_chunk for parameter in self._parameters])
        if now_bytes.is_cpu and np.array_equal(now_bytes.numpy(), self._bytes.numpy()):
            return None
        differs, offset = (now_bytes != self._bytes).max(0)
        return PossibleChange(self._parameters, defer_scalar(torch.where(differs, offset, -1)))


def _versions(parameters: Sequence[GatheredParameter]) -> list[tuple[int, int]]:
    """Return each tensor's count of in-place changes, and the address of its data."""
    return [(parameter.tensor._version, parameter.tensor.data_ptr()) for parameter in parameters]
