"""Makes `LazyTensor`s whose bytes are computed while they are read, instead of being stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from raytrainer.errors import ConfigError
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, byte_view
from raytrainer.storage.files import Data
from raytrainer.utils.machine import HeapTrimmer

Tensors = Mapping[str, torch.Tensor]


class TensorGroups:
    """Computes tensors in groups, such as those of one layer, and keeps only the latest group.

    `compute(group)` returns all tensors of a group by name. Reading the tensors of one group after
    another computes each group once.
    """

    def __init__(self, compute: Callable[[Hashable], Tensors]) -> None:
        self._compute, self._trim_heap = compute, HeapTrimmer(wanted=True)
        self._latest: dict[Hashable, Tensors] = {}

    def lazy(
        self, group: Hashable, name: str, dtype: torch.dtype, shape: Sequence[int]
    ) -> LazyTensor:
        """Return the tensor `name` of a group, without computing it."""

        def read(offset: int, length: int) -> Data:
            if group not in self._latest:
                self._latest.clear()
                self._trim_heap()
                self._latest[group] = {k: _dense(v) for k, v in self._compute(group).items()}
            tensor = self._latest[group][name]
            assert (tensor.dtype, tensor.shape) == (dtype, tuple(shape)), name
            # A view would keep the tensor alive while the next group is computed.
            return byte_view(tensor)[offset : offset + length].tobytes()

        return _from_function(read, dtype, shape)


def lazy_view(tensor: torch.Tensor) -> LazyTensor:
    """Return a `LazyTensor` that reads from `tensor`, on any device, without copying it first."""

    def read(offset: int, length: int) -> Data:
        start, stop = offset // tensor.itemsize, (offset + length) // tensor.itemsize
        return byte_view(_dense(tensor.detach().reshape(-1)[start:stop])).data

    return _from_function(read, tensor.dtype, tensor.shape)


def is_castable(dtype: torch.dtype) -> bool:
    """Return whether a dtype is floating point, and not one of 8 bits for quantized values."""
    return dtype.is_floating_point and dtype.itemsize > 1


def lazy_cast(tensor: LazyTensor, dtype: torch.dtype, name: str) -> LazyTensor:
    """Return `tensor` converted to `dtype` a chunk at a time, or unchanged unless `is_castable`.

    Reading the result raises a `ConfigError` with `name` if a finite value would become infinite.
    """

    def read(offset: int, length: int) -> Data:
        start, stop = offset // dtype.itemsize, (offset + length) // dtype.itemsize
        values = _flat(tensor)[start:stop].read()
        converted = values.to(dtype)
        if converted.isinf().any() and (converted.isinf() & values.isfinite()).any():
            raise ConfigError(f"{name} has values that are too large for {dtype}")
        return byte_view(converted).data

    changes = is_castable(tensor.dtype) and tensor.dtype != dtype
    return _from_function(read, dtype, tensor.shape) if changes else tensor


def lazy_columns(tensor: LazyTensor, start: int, stop: int) -> LazyTensor:
    """Return the columns of a matrix from `start` to `stop`, without reading any data."""
    shape = tensor.shape[0], stop - start
    return _from_rows(lambda rows: tensor[rows].read()[:, start:stop], tensor.dtype, shape)


def join_columns(strips: Sequence[LazyTensor]) -> LazyTensor:
    """Return matrices with equally many rows side by side, without reading any data."""
    shape = strips[0].shape[0], sum(strip.shape[1] for strip in strips)
    return _from_rows(
        lambda rows: torch.cat([strip[rows].read() for strip in strips], 1), strips[0].dtype, shape
    )


def _from_rows(
    read_rows: Callable[[slice], torch.Tensor], dtype: torch.dtype, shape: tuple[int, int]
) -> LazyTensor:
    """Return a `LazyTensor` for a matrix whose rows `read_rows` computes."""
    row_bytes = shape[1] * dtype.itemsize

    def read(offset: int, length: int) -> Data:
        first, skipped = divmod(offset, row_bytes)
        rows = read_rows(slice(first, -(-(offset + length) // row_bytes)))
        return byte_view(_dense(rows))[skipped : skipped + length].data

    return _from_function(read, dtype, shape)


class _FunctionSource(NamedTuple):
    """Serves the bytes that a function returns, as a `ByteSource`."""

    function: Callable[[int, int], Data]

    def read(self, offset: int, length: int) -> Data:
        """Return `length` bytes, starting at `offset`."""
        return self.function(offset, length)


def _from_function(
    read: Callable[[int, int], Data], dtype: torch.dtype, shape: Sequence[int]
) -> LazyTensor:
    """Return a `LazyTensor` whose bytes come from `read(offset, length)`."""
    extent = ByteRange(_FunctionSource(read), 0, math.prod(shape) * dtype.itemsize)
    return LazyTensor(dtype, tuple(shape), (extent,))


def _flat(tensor: LazyTensor) -> LazyTensor:
    """Return a tensor with one dimension and the same data."""
    return LazyTensor(tensor.dtype, (math.prod(tensor.shape),), tensor.extents)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous CPU tensor with these values, which is a copy only if it must be."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
