"""Represents tensors whose bytes are read on demand, a chunk at a time, from files or memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch

from raytrainer.storage.files import CHUNK_BYTES, Data
from raytrainer.storage.read_progress import report_read_progress


class ByteSource(Protocol):
    """Gives random access to bytes, such as those of a file or in another worker's memory.

    An implementation may have a `chunk_bytes` attribute, which sets how much is read at a time.
    """

    def read(self, offset: int, length: int) -> Data:
        """Return `length` bytes, starting at `offset`."""


class MemorySource(NamedTuple):
    """Serves bytes that are already in this process's memory, as a `ByteSource`."""

    data: Data

    def read(self, offset: int, length: int) -> Data:
        """Return a view of `length` bytes, starting at `offset`."""
        return memoryview(self.data)[offset : offset + length]


class ByteRange(NamedTuple):
    """Refers to `length` bytes at `offset` in a file or a buffer, without reading them."""

    source: ByteSource
    offset: int
    length: int

    @classmethod
    def of(cls, data: Data) -> Self:
        """Return a range that covers all of an in-memory buffer."""
        return cls(MemorySource(data), 0, len(data))


def read_chunks(extents: Iterable[ByteRange]) -> Iterator[Data]:
    """Read the byte ranges in order, and yield their contents in chunks of bounded size."""
    for source, offset, length in extents:
        chunk_bytes = getattr(source, "chunk_bytes", CHUNK_BYTES)
        for start in range(0, length, chunk_bytes):
            yield source.read(offset + start, min(chunk_bytes, length - start))
            report_read_progress()


@dataclass(frozen=True)
class TensorShard:
    """Holds one rank's part of a tensor whose full shape is `shape`.

    `corner` is the row and the column at which the part begins. Without it, the parts are slices
    along dimension 0, and concatenating them in rank order gives the full tensor.
    """

    tensor: torch.Tensor
    shape: tuple[int, ...]
    corner: tuple[int, int] | None = None


@dataclass(frozen=True)
class LazyTensor:
    """Describes a tensor whose data stays in files or memory buffers until it is read.

    `extents` lists the byte ranges that, concatenated, make up the data.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: tuple[ByteRange, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor | LazyTensor) -> LazyTensor:
        """Copy a CPU tensor into an in-memory `LazyTensor`. Return a `LazyTensor` as it is."""
        if isinstance(tensor, LazyTensor):
            return tensor
        dense = tensor.clone(memory_format=torch.contiguous_format)
        return cls(tensor.dtype, tuple(tensor.shape), (ByteRange.of(byte_view(dense).data),))

    @property
    def nbytes(self) -> int:
        """Return the size of the complete tensor in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_partial(self) -> bool:
        """Return whether this holds only part of the tensor's bytes, such as one rank's shard."""
        return sum(extent.length for extent in self.extents) < self.nbytes

    def __getitem__(self, rows: slice) -> LazyTensor:
        """Return a slice along dimension 0 as another `LazyTensor`, without reading any data."""
        row_bytes = self.nbytes // max(self.shape[0], 1)
        start, stop, extents = rows.start * row_bytes, rows.stop * row_bytes, []
        for source, offset, length in self.extents:
            low, high = max(start, 0), min(stop, length)
            extents += [ByteRange(source, offset + low, high - low)] * (low < high)
            start, stop = start - length, stop - length
        return LazyTensor(self.dtype, (rows.stop - rows.start, *self.shape[1:]), tuple(extents))

    def read(self) -> torch.Tensor:
        """Read this tensor's data into a new CPU tensor."""
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def read_into(self, target: torch.Tensor) -> torch.Tensor:
        """Read this tensor's data into `target`, and return `target`.

        A temporary copy is needed unless `target` is a contiguous CPU tensor of the same dtype.
        """
        if not (target.is_cpu and target.is_contiguous() and target.dtype == self.dtype):
            return target.copy_(self.read())
        assert not self.is_partial
        raw, offset = byte_view(target), 0
        for chunk in read_chunks(self.extents):
            raw[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            offset += len(chunk)
        return target


def materialize(value: torch.Tensor | LazyTensor) -> torch.Tensor:
    """Return the value as a tensor, reading it first if it is lazy."""
    return value.read() if isinstance(value, LazyTensor) else value


def have_same_bytes(first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether two tensors are identical. They are read a few rows at a time."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    parts: Iterable[tuple[LazyTensor, LazyTensor]] = [(first, second)]
    if first.nbytes > CHUNK_BYTES:
        length = first.shape[0]
        step = max(CHUNK_BYTES * length // first.nbytes, 1)
        slices = (slice(start, min(start + step, length)) for start in range(0, length, step))
        parts = ((first[rows], second[rows]) for rows in slices)
    return all(np.array_equal(byte_view(a.read()), byte_view(b.read())) for a, b in parts)


def byte_view(dense: torch.Tensor) -> np.ndarray:
    """Return a flat, writable view of a contiguous CPU tensor's bytes."""
    # A dimension of one may have any stride, which a view of bytes refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
