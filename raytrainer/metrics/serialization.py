"""Serializes a field of a step function's `Output` for sending or saving, without pickle."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class ConcatenationError(Exception):
    """Signals that the outputs of several microbatches cannot be concatenated or sliced."""


class AttributeDict(dict[Any, Any]):
    """A dict with attribute access, which stands in for a dataclass or a model's output class."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class UnserializableValue:
    """Stands in for an output item that cannot be serialized, and raises if it is used.

    So only a metric function that uses the item fails.
    """

    def __init__(self, kind: str) -> None:
        self._type_name = kind

    def __getattr__(self, name: str) -> Any:
        raise ConcatenationError(f"a {self._type_name} cannot be serialized")


class FieldSnapshot:
    """Serializes one `Output` field, such as `preds`, as a JSON header and raw array bytes.

    Creating a snapshot only measures the value's size. Nothing is copied before `start_copy` or
    `to_bytes`.
    """

    def __init__(self, value: Any) -> None:
        self._arrays: list[Any] = []
        self._tree = self._describe(value)
        self.nbytes: int = sum(array.nbytes for array in self._arrays)

    def start_copy(self) -> FieldSnapshot:
        """Start copying this `Output` field's tensors to the CPU, without waiting for the GPU."""
        self._arrays = [
            array.to("cpu", non_blocking=True, copy=True)
            if torch.is_tensor(array)
            else array.copy()
            for array in self._arrays
        ]
        return self

    def to_bytes(self) -> bytes:
        """Serialize this `Output` field as a JSON header, followed by its arrays' raw data.

        If `start_copy` was called, the caller must first wait for the GPU to finish that copy.
        """
        header = json.dumps(self._tree).encode()
        return b"".join([len(header).to_bytes(8, "little"), header, *map(_raw_bytes, self._arrays)])

    def _describe(self, value: Any) -> Any:
        """Return the JSON header that describes a nested value's structure, dtypes and shapes.

        The value's tensors and arrays are appended to `_arrays`, in the order of the header.
        """
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            if not (value.is_nested or value.is_quantized):
                self._arrays.append(value)
                return ["tensor", str(value.dtype)[6:], tuple(value.shape), not value.is_cpu]
        elif isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return self._describe(value.tolist())
            self._arrays.append(value)
            return ["array", value.dtype.str, value.shape]
        elif isinstance(value, np.generic):
            return self._describe(value.item())
        elif value is None or isinstance(value, int | float | str):
            return value
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["named", [self._describe(item) for item in value], value._fields]
        elif isinstance(value, list | tuple | set):
            tag = next(kind for kind in (list, tuple, set) if isinstance(value, kind)).__name__
            return [tag, [self._describe(item) for item in value]]
        elif (items := named_items(value)) is not None:
            pairs = [[self._describe(key), self._describe(item)] for key, item in items.items()]
            return ["dict" if type(value) is dict else "record", pairs]
        return ["opaque", type(value).__name__]


def named_items(value: Any) -> Mapping[Any, Any] | None:
    """Return the named items of a mapping, a dataclass or a namespace, and else `None`."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, types.SimpleNamespace) else None


def from_bytes(data: bytes, device: torch.device) -> Any:
    """Rebuild the value that `FieldSnapshot.to_bytes` serialized, in new memory.

    Tensors that were on the CPU stay there, and all others go to `device`.
    """
    offset = 8 + int.from_bytes(data[:8], "little")
    tree = json.loads(data[8:offset])

    def read_bytes(size: int) -> bytearray:
        nonlocal offset
        offset += size
        return bytearray(memoryview(data)[offset - size : offset])

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        match node:
            case ["tensor", name, shape, on_device]:
                dtype = vars(torch)[name]
                raw = read_bytes(math.prod(shape) * dtype.itemsize)
                flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
                return flat.view(shape).to(device) if on_device else flat.view(shape)
            case ["array", name, shape]:
                raw = read_bytes(math.prod(shape) * np.dtype(name).itemsize)
                return np.frombuffer(raw, name).reshape(shape)
            case ["named", items, fields]:
                return _named_tuple_type(tuple(fields))(*map(build, items))
            case ["dict" | "record" as tag, pairs]:
                mapping = {build(key): build(item) for key, item in pairs}
                return mapping if tag == "dict" else AttributeDict(mapping)
            case ["opaque", kind]:
                return UnserializableValue(kind)
        return {"list": list, "tuple": tuple, "set": set}[node[0]](map(build, node[1]))

    return build(tree)


@functools.cache
def _named_tuple_type(fields: tuple[str, ...]) -> Any:
    """Return a named tuple class with these fields, to stand in for the user's own."""
    return collections.namedtuple("Fields", fields, rename=True)


def _raw_bytes(array: Any) -> bytes:
    """Return the raw bytes of a tensor or an array."""
    if torch.is_tensor(array):
        array = array.view(torch.int16) if array.dtype is torch.bfloat16 else array
        array = array.numpy(force=True)
    return bytes(array.tobytes())
