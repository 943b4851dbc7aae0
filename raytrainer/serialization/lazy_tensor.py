"""Tensors that are read only when asked for, a chunk at a time, from files or from memories."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch

from raytrainer.storage.files import CHUNK_BYTES, Data


class ByteSource(Protocol):
    def read(self, offset: int, length: int) -> Data: ...


class MemorySource(NamedTuple):
    data: Data

    def read(self, offset: int, length: int) -> Data:
        return memoryview(self.data)[offset : offset + length]


class ByteRange(NamedTuple):
    source: ByteSource
    offset: int
    length: int

    @classmethod
    def of(cls, data: Data) -> Self:
        return cls(MemorySource(data), 0, len(data))


def chunks(extents: Iterable[ByteRange]) -> Iterator[Data]:
    for source, offset, length in extents:
        most = getattr(source, "chunk_bytes", CHUNK_BYTES)
        for start in range(0, length, most):
            yield source.read(offset + start, min(most, length - start))


@dataclass(frozen=True)
class TensorShard:
    """One worker's rows of a tensor of `shape`. The workers' rows follow in rank order."""

    tensor: torch.Tensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LazyTensor:
    """Its bytes are those of its `extents`, one after the other."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: tuple[ByteRange, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor | LazyTensor) -> LazyTensor:
        if isinstance(tensor, LazyTensor):
            return tensor
        dense = tensor.clone(memory_format=torch.contiguous_format)
        return cls(tensor.dtype, tuple(tensor.shape), (ByteRange.of(_bytes_of(dense).data),))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_partial(self) -> bool:
        return sum(extent.length for extent in self.extents) < self.nbytes

    def __getitem__(self, rows: slice) -> LazyTensor:
        row = self.nbytes // max(self.shape[0], 1)
        start, stop, extents = rows.start * row, rows.stop * row, []
        for source, offset, length in self.extents:
            low, high = max(start, 0), min(stop, length)
            extents += [ByteRange(source, offset + low, high - low)] * (low < high)
            start, stop = start - length, stop - length
        return LazyTensor(self.dtype, (rows.stop - rows.start, *self.shape[1:]), tuple(extents))

    def read(self) -> torch.Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def read_into(self, target: torch.Tensor) -> torch.Tensor:
        if not (target.is_cpu and target.is_contiguous() and target.dtype == self.dtype):
            return target.copy_(self.read())
        assert not self.is_partial
        raw, at = _bytes_of(target), 0
        for chunk in chunks(self.extents):
            raw[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
            at += len(chunk)
        return target


def read(value: torch.Tensor | LazyTensor) -> torch.Tensor:
    return value.read() if isinstance(value, LazyTensor) else value


def _bytes_of(dense: torch.Tensor) -> np.ndarray:
    # A dimension of one may have any stride, which a view of bytes refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
