"""Copies nested state quickly, for a rollback. Its pickles never leave the process."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from raytrainer.serialization import nested_state


class ValueCopy(NamedTuple):
    """Holds a pickle of a nested value without its tensors, and copies of those tensors."""

    data: bytes
    tensors: Sequence[torch.Tensor]

    @classmethod
    def of(cls, value: Any) -> ValueCopy:
        """Copy a value, or raise a `ConfigError` if a checkpoint could not hold it."""
        try:
            return _Pickler().copy(value)
        except _NotPlainError:
            data, tensors = nested_state.pack(value)
            return _Pickler().copy(_Packed((data, tensors)))

    def restore(self) -> Any:
        """Return the value, as a checkpoint would restore it. It shares this copy's tensors."""
        return _Unpickler(self).load()


class _NotPlainError(Exception):
    """Says that a value holds more than built-in containers, scalars and dense tensors."""


class _Packed(tuple[Any, ...]):
    """Holds the arguments of `nested_state.unpack`."""


def _tensor_at(index: int) -> None:
    """Stand in a pickle for the function that looks up a tensor."""


class _Pickler(pickle.Pickler):
    """Pickles built-in values in C, and keeps the tensors apart."""

    def __init__(self) -> None:
        self._file, self._tensors = io.BytesIO(), list[torch.Tensor]()
        super().__init__(self._file)

    def copy(self, value: Any) -> ValueCopy:
        self.dump(value)
        return ValueCopy(self._file.getvalue(), self._tensors)

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor_at or value is nested_state.unpack:
            return NotImplemented
        if type(value) is _Packed:
            return nested_state.unpack, tuple(value)
        if not torch.is_tensor(value) or value.layout != torch.strided or value.is_quantized:
            raise _NotPlainError
        self._tensors.append(value.detach().clone(memory_format=torch.contiguous_format))
        return _tensor_at, (len(self._tensors) - 1,)


class _Unpickler(pickle.Unpickler):
    """Reads the pickle of a `ValueCopy`, and puts its tensors back."""

    def __init__(self, copy: ValueCopy) -> None:
        super().__init__(io.BytesIO(copy.data))
        self._tensors = copy.tensors

    def find_class(self, module: str, name: str) -> Any:
        return self._tensors.__getitem__ if name == _tensor_at.__name__ else nested_state.unpack
