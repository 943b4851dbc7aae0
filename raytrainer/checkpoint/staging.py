"""Copies snapshots of the state into host memory, in one buffer per rank that peers can read.

A checkpoint is written from a snapshot. An in-memory replica is a snapshot whose buffers are each
held by two ranks.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.peer_rpc import PeerCall, PeerRpc
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, TensorShard, read_chunks
from raytrainer.storage.files import Data

_ALIGN = 64


class SnapshotId(NamedTuple):
    """Identifies a snapshot. All of the snapshot's staging buffers have the same id."""

    generation: int
    number: int
    progress: int
    buffer_count: int


class _BufferIndex(NamedTuple):
    """Describes a staging buffer: its size, where its tensors lie, and the state around them."""

    size: int
    data: Any  # The weights and the state without their tensors, from `nested_state.pack`.
    forms: dict[str, tuple[torch.dtype, tuple[int, ...], int, int]]  # Dtype, shape, offset, length.
    about: dict[str, Any]
    history: str | None


class RankContents:
    """Lays out one rank's checkpoint contents for a staging buffer, without copying them yet.

    A tensor that has two names gets one place.
    """

    def __init__(self, contents: CheckpointContents) -> None:
        data, tensors = nested_state.pack([contents.weights, contents.state])
        self._placed: dict[Any, tuple[int, torch.Tensor]] = {}
        forms, size = {}, 0
        for name, value in tensors.items():
            tensor = value.tensor if isinstance(value, TensorShard) else value
            identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            identity += (tensor.is_conj(), tensor.is_neg(), type(tensor) is torch.Tensor or name)  # type: ignore[assignment]
            if identity not in self._placed:
                self._placed[identity] = size, tensor
                size += -(-tensor.nbytes // _ALIGN) * _ALIGN
            forms[name] = tensor.dtype, tuple(value.shape), self._placed[identity][0], tensor.nbytes
        self.index = _BufferIndex(size, data, forms, contents.manifest, contents.history)

    def copy_to(self, memory: memoryview) -> None:
        """Copy each tensor to its offset in a staging buffer."""
        raw = torch.frombuffer(memory, dtype=torch.uint8)
        for offset, tensor in self._placed.values():
            if tensor.numel():
                target = raw[offset : offset + tensor.nbytes].view(tensor.dtype)
                target.view(tensor.shape).copy_(tensor)


@dataclass
class RemoteBuffer:
    """Reads the staging buffer of rank `owner` by RPC from rank `holder`, which has a copy."""

    call: PeerCall
    snapshot: SnapshotId
    owner: int
    holder: int
    chunk_bytes = 1 << 20  # glibc keeps for good the most that each reading thread has held.

    def read(self, offset: int, length: int) -> Data:
        """Return `length` bytes of the buffer from `offset`."""
        data: Data = self.call(self.holder, "shelf", self.snapshot, self.owner, offset, length)
        return data

    def index(self) -> _BufferIndex:
        """Fetch the description of the buffer's contents."""
        index: _BufferIndex = self.call(self.holder, "index", self.snapshot, self.owner)
        return index


class StagingBuffers:
    """Owns the staging buffers in this worker's memory, and serves them to peers."""

    def __init__(self, peer_rpc: PeerRpc) -> None:
        self._buffers: dict[tuple[SnapshotId, int], tuple[_BufferIndex, memoryview]] = {}
        self._unused: list[memoryview] = []
        peer_rpc.handlers |= {"shelf": self._read, "index": self._index, "drop": self.drop}

    @property
    def held(self) -> list[tuple[SnapshotId, int]]:
        """Return the snapshot and the owner's rank of each buffer in this worker's memory."""
        return list(self._buffers)

    @property
    def nbytes(self) -> int:
        """Return the total size of the buffers that hold a snapshot."""
        return sum(len(memory) for _, memory in list(self._buffers.values()))

    def put(self, snapshot: SnapshotId, owner: int, contents: RankContents) -> None:
        """Copy a rank's contents into a new staging buffer."""
        memory = self._allocate(contents.index.size)
        contents.copy_to(memory)
        self._buffers[snapshot, owner] = contents.index, memory

    def fetch(self, buffer: RemoteBuffer) -> None:
        """Copy another worker's staging buffer into this worker's memory."""
        index, offset = buffer.index(), 0
        memory = self._allocate(index.size)
        for chunk in read_chunks([ByteRange(buffer, 0, index.size)]):
            memory[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        self._buffers[buffer.snapshot, buffer.owner] = index, memory

    def drop(self, snapshot: SnapshotId) -> None:
        """Release the buffers of a snapshot that has been written.

        A sharded snapshot's memory is kept for reuse, unless the operating system reclaims it.
        """
        for key in (key for key in self.held if key[0] == snapshot):
            _, memory = self._buffers.pop(key)
            if snapshot.buffer_count > 1:
                with contextlib.suppress(AttributeError, OSError):
                    memory.obj.madvise(mmap.MADV_FREE)  # type: ignore[attr-defined]
                self._unused.append(memory)

    def clear(self, *, keep: SnapshotId | None = None, reuse: tuple[int, ...] = ()) -> None:
        """Release all buffers but one snapshot's.

        Memory of the sizes in `reuse` is kept for the next buffers, because new pages cost time.
        """
        wanted = [_round_up_size(size) for size in reuse]
        freed = [
            memory for (snapshot, _), (_, memory) in list(self._buffers.items()) if snapshot != keep
        ]
        freed, self._unused = freed + self._unused, []
        for memory in freed:
            if len(memory) in wanted:
                wanted.remove(len(memory))
                self._unused.append(memory)
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key[0] == keep}

    def _allocate(self, size: int) -> memoryview:
        """Return host memory for `size` bytes, reusing a released block if one matches."""
        if (capacity := _round_up_size(size)) in (
            sizes := [len(memory) for memory in self._unused]
        ):
            return self._unused.pop(sizes.index(capacity))
        memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults cost more than the copy itself.
            memory.madvise(mmap.MADV_DONTFORK)  # Else a loader process would keep the old pages.
        return memoryview(memory)

    def _lookup(self, snapshot: SnapshotId, owner: int) -> tuple[_BufferIndex, memoryview]:
        """Return a buffer's index and memory. Raise `GroupBrokenError` if it was released."""
        if (buffer := self._buffers.get((snapshot, owner))) is None:
            raise GroupBrokenError("A worker no longer has its snapshot")
        return buffer

    def _read(self, snapshot: SnapshotId, owner: int, offset: int, length: int) -> Data:
        """Answer a peer's request for a range of a buffer's bytes."""
        return self._lookup(snapshot, owner)[1][offset : offset + length]

    def _index(self, snapshot: SnapshotId, owner: int) -> _BufferIndex:
        """Answer a peer's request for a buffer's index."""
        return self._lookup(snapshot, owner)[0]


def open_snapshot(
    call: PeerCall, snapshot: SnapshotId, holders: Mapping[int, int]
) -> CheckpointContents:
    """Return a snapshot's complete contents, with tensors that are read lazily from peers.

    `holders` gives, for each buffer's owner, a rank that has the buffer.
    """
    buffers = [
        RemoteBuffer(call, snapshot, owner, holders[owner])
        for owner in range(snapshot.buffer_count)
    ]
    indices, parts = [buffer.index() for buffer in buffers], []
    for buffer, index in zip(buffers, indices, strict=True):
        tensors = {
            name: LazyTensor(dtype, shape, (ByteRange(buffer, offset, length),))
            for name, (dtype, shape, offset, length) in index.forms.items()
        }
        parts.append(nested_state.unpack(index.data, tensors))
    weights, state = functools.reduce(_merge_states, parts)
    return CheckpointContents(
        weights, state, indices[0].about, "the in-memory replica", indices[0].history
    )


def _merge_states(first: Any, second: Any) -> Any:
    """Merge two ranks' states: join shards and dict keys, and otherwise keep the first's values."""
    if isinstance(first, LazyTensor):
        return LazyTensor(
            first.dtype, first.shape, first.extents + second.extents * first.is_partial
        )
    if isinstance(first, dict):
        return first | {
            k: _merge_states(first[k], v) if k in first else v for k, v in second.items()
        }
    if isinstance(first, list | tuple):
        return type(first)(map(_merge_states, first, second))
    if isinstance(first, deque):
        return deque(map(_merge_states, first, second), first.maxlen)
    return first


def _round_up_size(size: int) -> int:
    """Round a buffer's size up, so that a state that has grown a little still fits."""
    unit = 1 << max(size.bit_length() - 7, 12)
    return (size // unit + 1) * unit
