"""Sends nested state, which may hold large tensors, between ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.distributed.process_group import BUCKET_BYTES, ProcessGroup
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor

HOST = torch.device("cpu")

_ALIGN = 16
# The hosts wait for their devices after this many chunks. Otherwise a receiver would queue all its
# broadcasts at once, and their timeouts would run while the source is still reading from storage.
_CHUNKS_PER_CONFIRMATION = 8

_Index = tuple[int | slice, ...]


class _TensorSpec(NamedTuple):
    """Describes a tensor to the ranks that will receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool  # Whether the source keeps it on its accelerator.


class _Slice(NamedTuple):
    """Places consecutive elements of a tensor in a chunk, the bytes of one broadcast."""

    name: str
    selection: _Index
    shape: tuple[int, ...]
    in_tensor: slice  # Its bytes within the tensor, if that is contiguous.
    in_chunk: slice


def broadcast_state(
    group: ProcessGroup,
    state: Any,
    source: int,
    keep: bool = True,
    *,
    device: torch.device = HOST,
    into: Any = None,
) -> Any:
    """Return rank `source`'s `state` on all ranks, with lazy tensors read. This is a collective.

    The tensors pass through one buffer of at most `BUCKET_BYTES`, with small ones packed together.
    Over NCCL the result is confirmed, so an abort raises instead of returning garbage.

    Args:
        group: The ranks. With only one, `state` is returned as it is.
        state: What to send. It is ignored on the other ranks.
        source: The rank that sends.
        keep: With False, a receiver takes part but gets None.
        device: This rank's device, of the same type on all ranks. If the group has NCCL, the
            tensors travel over that. A tensor on the source's accelerator arrives on `device`, and
            any other in host memory.
        into: Nested dicts, with keys of `state`, that override where this rank puts tensors. A
            tensor in them is overwritten if it fits, and holds garbage if this function raises.
            `HOST` keeps all below its key in host memory. On the source, an accelerator takes the
            lazy tensors below its key, except single numbers.
    """
    if group.size == 1:
        return state
    is_source = group.rank == source
    data, tensors = nested_state.pack(state) if is_source else (None, {})
    places = nested_state.match_tensors(data, into)
    specs = {name: _describe(tensor, places.get(name)) for name, tensor in tensors.items()}
    data, specs = group.broadcast_object((data, specs), source)
    places = nested_state.match_tensors(data, into)
    received = {
        name: _destination(spec, places.get(name), device)
        for name, spec in specs.items()
        if (isinstance(tensors[name], LazyTensor) if is_source else keep)
    }
    buffer_device = device if group.transport == "NCCL" else HOST
    _broadcast_tensors(group, source, specs, tensors, received, buffer_device)
    if is_source and not received:
        return state
    return nested_state.unpack(data, tensors | received) if keep or is_source else None


def _describe(tensor: torch.Tensor | LazyTensor, place: Any) -> _TensorSpec:
    """Describe one of the source's tensors. A lazy one counts as being at `place`, if any."""
    if isinstance(tensor, torch.Tensor):
        on_device = not tensor.is_cpu
    else:  # An optimizer's step count stays on the host.
        on_device = (
            isinstance(place, torch.device) and place != HOST and math.prod(tensor.shape) > 1
        )
    return _TensorSpec(tuple(tensor.shape), tensor.dtype, on_device)


def _destination(spec: _TensorSpec, place: Any, device: torch.device) -> torch.Tensor:
    """Return the tensor to receive into, which is `place` if that is a tensor that fits."""
    if isinstance(place, torch.Tensor):
        is_castable = place.is_floating_point() and spec.dtype.is_floating_point
        if place.shape == spec.shape and (is_castable or place.dtype == spec.dtype):
            return place
        place = HOST
    device = device if spec.on_device and place != HOST else HOST
    return torch.empty(spec.shape, dtype=spec.dtype, device=device)


def _broadcast_tensors(
    group: ProcessGroup,
    source: int,
    specs: Mapping[str, _TensorSpec],
    sent: Mapping[str, torch.Tensor | LazyTensor],
    received: Mapping[str, torch.Tensor],
    buffer_device: torch.device,
) -> None:
    """Broadcast the source's tensors `sent` a chunk at a time, into the tensors `received`."""
    chunks = _plan_chunks(specs)
    length = max((chunk[-1].in_chunk.stop for chunk in chunks), default=0)
    buffer = torch.empty(length, dtype=torch.uint8, device=buffer_device)

    def view(part: _Slice) -> torch.Tensor:
        return buffer[part.in_chunk].view(specs[part.name].dtype).view(part.shape)

    for number, chunk in enumerate(chunks, 1):
        for part in chunk if group.rank == source else ():
            if isinstance(tensor := sent[part.name], LazyTensor):
                raw = replace(tensor, dtype=torch.uint8, shape=(tensor.nbytes,))
                raw[part.in_tensor].read_into(buffer[part.in_chunk])
            else:
                view(part).copy_(tensor[part.selection])
        group.broadcast(buffer[: chunk[-1].in_chunk.stop], source)
        for part in chunk:
            if part.name in received:
                received[part.name][part.selection].copy_(view(part))
        is_due = number % _CHUNKS_PER_CONFIRMATION == 0 or number == len(chunks)
        if is_due and not buffer.is_cpu:
            group.confirm_collectives()


def _plan_chunks(specs: Mapping[str, _TensorSpec]) -> list[list[_Slice]]:
    """Split the tensors into slices, and pack those in order into chunks of limited size."""
    chunks: list[list[_Slice]] = []
    offset = BUCKET_BYTES
    for name, (whole, dtype, _) in specs.items():
        start = 0
        for selection, shape in _split_shape(whole, BUCKET_BYTES // dtype.itemsize):
            length = math.prod(shape) * dtype.itemsize
            if offset + length > BUCKET_BYTES:
                chunks.append([])
                offset = 0
            in_tensor, in_chunk = slice(start, start + length), slice(offset, offset + length)
            chunks[-1].append(_Slice(name, selection, shape, in_tensor, in_chunk))
            start, offset = start + length, offset + length + -length % _ALIGN
    return chunks


def _split_shape(shape: tuple[int, ...], limit: int) -> Iterator[tuple[_Index, tuple[int, ...]]]:
    """Yield the index and shape of consecutive slices of at most `limit` elements, in order."""
    if (numel := math.prod(shape)) <= limit:
        yield from [((), shape)] * (numel > 0)
    elif rows := limit // (numel // shape[0]):
        for first in range(0, shape[0], rows):
            yield (slice(first, first + rows),), (min(rows, shape[0] - first), *shape[1:])
    else:
        for row in range(shape[0]):
            for selection, inner in _split_shape(shape[1:], limit):
                yield (row, *selection), inner


def gather_state(group: ProcessGroup, state: Any) -> list[Any]:
    """Return every rank's `state` on rank 0, and an empty list elsewhere. This is a collective.

    Rank 0's own state is not copied, and the other ranks' tensors arrive in host memory. The number
    of exchanges does not depend on the number of ranks.
    """
    data, tensors = nested_state.pack(None if group.rank == 0 else state)
    # A pickled tensor would take along all the storage that it is a view of.
    copies = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor)
        for name, tensor in tensors.items()
    }
    raw = {n: (t.dtype, t.shape, t.view(-1).view(torch.uint8).numpy()) for n, t in copies.items()}
    if not (by_rank := group.gather_object((data, raw))):
        return []
    return [state, *(_unpack_raw(*packed) for packed in by_rank[1:])]


def _unpack_raw(data: Any, raw: Mapping[str, tuple[torch.dtype, torch.Size, np.ndarray]]) -> Any:
    """Rebuild a state from its packed data, and each tensor's dtype, shape and bytes."""
    tensors = {
        name: LazyTensor(dtype, tuple(shape), (ByteRange.of(array.data),)).read()
        for name, (dtype, shape, array) in raw.items()
    }
    return nested_state.unpack(data, tensors)
