"""Snapshots of the state in the workers' memories: a shelf for each, which any other can read.

A checkpoint is written from a snapshot, and a spare copy is one whose shelves are held twice.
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
from raytrainer.checkpoint.peer_rpc import Call, PeerRpc
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, TensorShard, read_chunks
from raytrainer.storage.files import Data

_ALIGN = 64


class SnapshotId(NamedTuple):
    """Of a snapshot. It is the same on all its shelves."""

    generation: int
    number: int
    progress: int
    shelves: int


class _Index(NamedTuple):
    size: int
    data: Any  # The codec's, of the weights and the state.
    forms: dict[str, tuple[torch.dtype, tuple[int, ...], int, int]]  # With offset and length.
    about: dict[str, Any]
    history: str | None


class RankContents:
    """One worker's part of the contents, by reference. What has two names is copied once."""

    def __init__(self, own: CheckpointContents) -> None:
        data, tensors = nested_state.pack([own.weights, own.state])
        self._placed: dict[Any, tuple[int, torch.Tensor]] = {}
        forms, size = {}, 0
        for name, value in tensors.items():
            tensor = value.tensor if isinstance(value, TensorShard) else value
            same = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            same += (tensor.is_conj(), tensor.is_neg(), type(tensor) is torch.Tensor or name)  # type: ignore[assignment]
            if same not in self._placed:
                self._placed[same] = size, tensor
                size += -(-tensor.nbytes // _ALIGN) * _ALIGN
            forms[name] = tensor.dtype, tuple(value.shape), self._placed[same][0], tensor.nbytes
        self.index = _Index(size, data, forms, own.about, own.history)

    def copy_to(self, memory: memoryview) -> None:
        raw = torch.frombuffer(memory, dtype=torch.uint8)
        for offset, tensor in self._placed.values():
            if tensor.numel():
                target = raw[offset : offset + tensor.nbytes].view(tensor.dtype)
                target.view(tensor.shape).copy_(tensor)


@dataclass
class RemoteBuffer:
    """The shelf of `owner`, as the worker of rank `holder` has it."""

    call: Call
    label: SnapshotId
    owner: int
    holder: int
    chunk_bytes = 1 << 20  # glibc keeps for good the most that each reading thread has held.

    def read(self, offset: int, length: int) -> Data:
        data: Data = self.call(self.holder, "shelf", self.label, self.owner, offset, length)
        return data

    def index(self) -> _Index:
        index: _Index = self.call(self.holder, "index", self.label, self.owner)
        return index


class StagingBuffers:
    """Those in this worker's memory, by their snapshot and their owner's rank in it."""

    def __init__(self, board: PeerRpc) -> None:
        self._held: dict[tuple[SnapshotId, int], tuple[_Index, memoryview]] = {}
        self._unused: list[memoryview] = []
        board.handlers |= {"shelf": self._read, "index": self._index, "drop": self.drop}

    @property
    def held(self) -> list[tuple[SnapshotId, int]]:
        return list(self._held)

    @property
    def nbytes(self) -> int:
        return sum(len(memory) for _, memory in list(self._held.values()))

    def put(self, label: SnapshotId, owner: int, packed: RankContents) -> None:
        memory = self._memory(packed.index.size)
        packed.copy_to(memory)
        self._held[label, owner] = packed.index, memory

    def fetch(self, shelf: RemoteBuffer) -> None:
        index, at = shelf.index(), 0
        memory = self._memory(index.size)
        for chunk in read_chunks([ByteRange(shelf, 0, index.size)]):
            memory[at : at + len(chunk)] = chunk
            at += len(chunk)
        self._held[shelf.label, shelf.owner] = index, memory

    def drop(self, label: SnapshotId) -> None:
        """It has been written. Memory that all workers fill is kept, unless the system wants it."""
        for key in (key for key in self.held if key[0] == label):
            _, memory = self._held.pop(key)
            if label.shelves > 1:
                with contextlib.suppress(AttributeError, OSError):
                    memory.obj.madvise(mmap.MADV_FREE)  # type: ignore[attr-defined]
                self._unused.append(memory)

    def clear(self, *, but: SnapshotId | None = None, reuse: tuple[int, ...] = ()) -> None:
        """Memory of the sizes to `reuse` is kept for the next shelves: new pages cost time."""
        wanted = [_room(size) for size in reuse]
        freed = [memory for (label, _), (_, memory) in list(self._held.items()) if label != but]
        freed, self._unused = freed + self._unused, []
        for memory in freed:
            if len(memory) in wanted:
                wanted.remove(len(memory))
                self._unused.append(memory)
        self._held = {key: shelf for key, shelf in self._held.items() if key[0] == but}

    def _memory(self, size: int) -> memoryview:
        if (room := _room(size)) in (sizes := [len(memory) for memory in self._unused]):
            return self._unused.pop(sizes.index(room))
        memory = mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults cost more than the copy itself.
            memory.madvise(mmap.MADV_DONTFORK)  # Else a loader process would keep the old pages.
        return memoryview(memory)

    def _shelf(self, label: SnapshotId, owner: int) -> tuple[_Index, memoryview]:
        if (shelf := self._held.get((label, owner))) is None:
            raise GroupBrokenError("A worker no longer has its snapshot")
        return shelf

    def _read(self, label: SnapshotId, owner: int, offset: int, length: int) -> Data:
        return self._shelf(label, owner)[1][offset : offset + length]

    def _index(self, label: SnapshotId, owner: int) -> _Index:
        return self._shelf(label, owner)[0]


def contents_of(call: Call, label: SnapshotId, holders: Mapping[int, int]) -> CheckpointContents:
    """A whole snapshot. `holders` gives, for each owner, a worker that has its shelf."""
    shelves = [RemoteBuffer(call, label, owner, holders[owner]) for owner in range(label.shelves)]
    indices, parts = [shelf.index() for shelf in shelves], []
    for shelf, index in zip(shelves, indices, strict=True):
        tensors = {
            name: LazyTensor(dtype, shape, (ByteRange(shelf, offset, length),))
            for name, (dtype, shape, offset, length) in index.forms.items()
        }
        parts.append(nested_state.unpack(index.data, tensors))
    weights, state = functools.reduce(_merged, parts)
    return CheckpointContents(
        weights, state, indices[0].about, "the spare copy", indices[0].history
    )


def _merged(first: Any, second: Any) -> Any:
    """Rows are joined, and so are the keys of dicts. In all else the first worker's stands."""
    if isinstance(first, LazyTensor):
        return LazyTensor(
            first.dtype, first.shape, first.extents + second.extents * first.is_partial
        )
    if isinstance(first, dict):
        return first | {k: _merged(first[k], v) if k in first else v for k, v in second.items()}
    if isinstance(first, list | tuple):
        return type(first)(map(_merged, first, second))
    if isinstance(first, deque):
        return deque(map(_merged, first, second), first.maxlen)
    return first


def _room(size: int) -> int:
    """Rounded up, so that a state that has grown a little still fits."""
    unit = 1 << max(size.bit_length() - 7, 12)
    return (size // unit + 1) * unit
