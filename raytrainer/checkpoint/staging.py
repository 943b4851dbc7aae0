"""Copies the training state into host memory, with one buffer per rank that other ranks can read.

These buffers are the staging buffers, and together they are a snapshot. A checkpoint is written
from a snapshot. An in-memory replica is a snapshot whose buffers are each held by two ranks: the
"owner", whose state the buffer has, and a "holder", which keeps a backup.
"""

from __future__ import annotations

import contextlib
import mmap
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.peer_rpc import PeerCall, PeerRpc
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.serialization import nested_state
from raytrainer.serialization.derived_tensor import join_columns
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, TensorShard, read_chunks
from raytrainer.storage.files import Data

_ALIGN = 64


class SnapshotId(NamedTuple):
    """Identifies one copy of the training state in host memory, across all ranks' buffers."""

    generation: int  # The number of the set of workers that made it.
    number: int  # This counts the snapshots of that generation.
    change_count: int  # The state's change counter.
    buffer_count: int  # The world size if the state is sharded, and otherwise 1.


class _BufferIndex(NamedTuple):
    """Describes a host-memory buffer with one rank's training state.

    It has the buffer's size, each tensor's place in the buffer, and the state's non-tensor values.
    """

    size: int
    data: Any  # The weights and the state without their tensors, from `nested_state.pack`.
    # Maps each tensor's name to its dtype, shape, offset and length.
    tensor_specs: dict[str, tuple[torch.dtype, tuple[int, ...], int, int]]
    # For each shard that says where it lies in its tensor, that corner and the shard's own shape.
    blocks: dict[str, tuple[tuple[int, int], tuple[int, ...]]]
    manifest: dict[str, Any]
    history: str | None


@dataclass(frozen=True)
class _Block:
    """Holds one rank's part of a tensor, with the row and the column at which it begins."""

    corner: tuple[int, int]
    tensor: LazyTensor


class RankContents:
    """Plans where each tensor of one rank's checkpoint contents goes in a host-memory buffer.

    Nothing is copied until `copy_to`. A tensor that has two names is stored once.
    """

    def __init__(self, contents: CheckpointContents) -> None:
        data, tensors = nested_state.pack([contents.weights, contents.state])
        self._placed: dict[Any, tuple[int, torch.Tensor]] = {}
        tensor_specs, blocks, size = {}, {}, 0
        for name, value in tensors.items():
            tensor = value.tensor if isinstance(value, TensorShard) else value
            identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            identity += (tensor.is_conj(), tensor.is_neg(), type(tensor) is torch.Tensor or name)  # type: ignore[assignment]
            if identity not in self._placed:
                self._placed[identity] = size, tensor
                size += -(-tensor.nbytes // _ALIGN) * _ALIGN
            offset, _ = self._placed[identity]
            tensor_specs[name] = tensor.dtype, tuple(value.shape), offset, tensor.nbytes
            if isinstance(value, TensorShard) and value.corner is not None:
                blocks[name] = value.corner, tuple(tensor.shape)
        manifest, history = contents.manifest, contents.history
        self.index = _BufferIndex(size, data, tensor_specs, blocks, manifest, history)

    def copy_to(self, memory: memoryview) -> None:
        """Copy this rank's checkpoint tensors into the host buffer `memory`, each at its offset."""
        raw = torch.frombuffer(memory, dtype=torch.uint8)
        for offset, tensor in self._placed.values():
            if tensor.numel():
                target = raw[offset : offset + tensor.nbytes].view(tensor.dtype)
                target.view(tensor.shape).copy_(tensor)


@dataclass
class RemoteBuffer:
    """Reads one rank's copy of the training state from another worker's host memory, by RPC.

    `owner` is the rank whose state it is, and `holder` is the rank that has the copy in memory.
    """

    call: PeerCall
    snapshot: SnapshotId
    owner: int
    holder: int
    # Chunks are small, because glibc never frees the peak memory of a reading thread.
    chunk_bytes = 1 << 20

    def read(self, offset: int, length: int) -> Data:
        """Fetch `length` bytes from `offset` of the other worker's host-memory buffer, by RPC."""
        data: Data = self.call(self.holder, "buffer", self.snapshot, self.owner, offset, length)
        return data

    def index(self) -> _BufferIndex:
        """Fetch the remote buffer's size, its tensors' offsets and its non-tensor state, by RPC."""
        index: _BufferIndex = self.call(self.holder, "index", self.snapshot, self.owner)
        return index


class StagingBuffers:
    """Owns this worker's host-memory copies of training state, and serves them to others by RPC.

    Each staging buffer holds one rank's state, for writing a checkpoint or as that rank's backup.
    """

    def __init__(self, peer_rpc: PeerRpc) -> None:
        self._buffers: dict[tuple[SnapshotId, int], tuple[_BufferIndex, memoryview]] = {}
        self._unused: list[memoryview] = []
        peer_rpc.handlers |= {"buffer": self._read, "index": self._index, "drop": self.drop}

    @property
    def buffer_keys(self) -> list[tuple[SnapshotId, int]]:
        """List the copies of ranks' training state that this worker holds in host memory.

        Each is given by its `SnapshotId` and the rank whose state it is.
        """
        return list(self._buffers)

    @property
    def nbytes(self) -> int:
        """Return the total bytes of this worker's host-memory copies of training state.

        Released memory that is cached for reuse does not count.
        """
        return sum(len(memory) for _, memory in list(self._buffers.values()))

    def put(self, snapshot: SnapshotId, owner: int, contents: RankContents) -> None:
        """Copy the checkpoint contents of rank `owner` into a new buffer in host memory."""
        memory = self._allocate(contents.index.size)
        contents.copy_to(memory)
        self._buffers[snapshot, owner] = contents.index, memory

    def fetch(self, buffer: RemoteBuffer) -> None:
        """Keep a local backup of a rank's training state, read from another worker's `buffer`."""
        index, offset = buffer.index(), 0
        memory = self._allocate(index.size)
        for chunk in read_chunks([ByteRange(buffer, 0, index.size)]):
            memory[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        self._buffers[buffer.snapshot, buffer.owner] = index, memory

    def drop(self, snapshot: SnapshotId) -> None:
        """Release the host-memory copy `snapshot` of the state, once its checkpoint is written.

        If the state is sharded, the memory is kept for the next copy, unless the operating system
        reclaims it.
        """
        for key in (key for key in self.buffer_keys if key[0] == snapshot):
            _, memory = self._buffers.pop(key)
            if snapshot.buffer_count > 1:
                with contextlib.suppress(AttributeError, OSError):
                    memory.obj.madvise(mmap.MADV_FREE)  # type: ignore[attr-defined]
                self._unused.append(memory)

    def clear(self, *, keep: SnapshotId | None = None, reuse: tuple[int, ...] = ()) -> None:
        """Release all host-memory copies of the training state, except the copy `keep`.

        Blocks of the sizes in `reuse` are kept for the next copy, because new pages cost time.
        """
        reusable_sizes = [_round_up_size(size) for size in reuse]
        freed = [
            memory for (snapshot, _), (_, memory) in list(self._buffers.items()) if snapshot != keep
        ]
        freed, self._unused = freed + self._unused, []
        for memory in freed:
            if len(memory) in reusable_sizes:
                reusable_sizes.remove(len(memory))
                self._unused.append(memory)
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key[0] == keep}

    def _allocate(self, size: int) -> memoryview:
        """Return host memory for `size` bytes, reusing a released block if one matches."""
        capacity, sizes = _round_up_size(size), [len(memory) for memory in self._unused]
        if capacity in sizes:
            return self._unused.pop(sizes.index(capacity))
        memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults cost more than the copy itself.
            memory.madvise(mmap.MADV_DONTFORK)  # A forked loader process would keep old pages.
        return memoryview(memory)

    def _lookup(self, snapshot: SnapshotId, owner: int) -> tuple[_BufferIndex, memoryview]:
        """Return the tensor layout and the bytes of this worker's copy of rank `owner`'s state.

        `snapshot` identifies which copy of the training state is meant. Raises `GroupBrokenError`
        if that copy was released.
        """
        if (buffer := self._buffers.get((snapshot, owner))) is None:
            raise GroupBrokenError("A worker no longer has its snapshot")
        return buffer

    def _read(self, snapshot: SnapshotId, owner: int, offset: int, length: int) -> Data:
        """Answer an RPC for a byte range of rank `owner`'s training state in host memory."""
        _, memory = self._lookup(snapshot, owner)
        return memory[offset : offset + length]

    def _index(self, snapshot: SnapshotId, owner: int) -> _BufferIndex:
        """Answer an RPC for the tensor layout of rank `owner`'s state in host memory."""
        index, _ = self._lookup(snapshot, owner)
        return index


def open_snapshot(
    call: PeerCall, snapshot: SnapshotId, holders: Mapping[int, int]
) -> CheckpointContents:
    """Return the complete training state from its copy in the workers' host memory.

    Tensors are fetched through the RPC function `call` when they are read. `holders[r]` is the rank
    whose memory holds rank `r`'s share of the state.
    """
    buffers = [
        RemoteBuffer(call, snapshot, owner, holders[owner])
        for owner in range(snapshot.buffer_count)
    ]
    indices, parts = [buffer.index() for buffer in buffers], []
    for buffer, index in zip(buffers, indices, strict=True):
        tensors: dict[str, Any] = {
            name: LazyTensor(dtype, shape, (ByteRange(buffer, offset, length),))
            for name, (dtype, shape, offset, length) in index.tensor_specs.items()
        }
        for name, (corner, shape) in index.blocks.items():
            tensors[name] = _Block(corner, replace(tensors[name], shape=shape))
        parts.append(nested_state.unpack(index.data, tensors))
    weights, state = _merge_states(parts)
    return CheckpointContents(
        weights, state, indices[0].manifest, "the in-memory replica", indices[0].history
    )


def _merge_states(shares: Sequence[Any]) -> Any:
    """Merge the ranks' shares of a nested state dict into one, visiting each value once.

    A sharded tensor gets the ranks' shards until it is complete, and a dict gets the keys of all
    ranks. Other values come from the first share.
    """
    first = shares[0]
    if len(shares) == 1:
        return first
    if isinstance(first, _Block):
        return _join_blocks(shares)
    if isinstance(first, LazyTensor):
        extents, missing = list[ByteRange](), first.nbytes
        for share in shares:
            extents += share.extents
            if (missing := missing - sum(extent.length for extent in share.extents)) <= 0:
                break
        return LazyTensor(first.dtype, first.shape, tuple(extents))
    if isinstance(first, dict):
        by_key = defaultdict(list)
        for share in shares:
            for key, value in share.items():
                by_key[key].append(value)
        return {key: _merge_states(values) for key, values in by_key.items()}
    if isinstance(first, list | tuple | deque):
        items = map(_merge_states, zip(*shares, strict=False))
        return deque(items, first.maxlen) if isinstance(first, deque) else type(first)(items)
    return first


def _join_blocks(blocks: Sequence[_Block]) -> LazyTensor:
    """Return the tensor that `blocks` cover, without reading any data."""
    by_column = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.corner[::-1]):
        by_column[block.corner[1]].append(block.tensor)
    strips = [
        LazyTensor(
            parts[0].dtype,
            (sum(part.shape[0] for part in parts), *parts[0].shape[1:]),
            tuple(extent for part in parts for extent in part.extents),
        )
        for parts in by_column.values()
    ]
    return strips[0] if len(strips) == 1 else join_columns(strips)


def _round_up_size(size: int) -> int:
    """Round a buffer's size up, so that the buffer can be reused for a slightly larger save."""
    unit = 1 << max(size.bit_length() - 7, 12)
    return (size // unit + 1) * unit
