"""Batches of any shape: tensors inside dicts, tuples, named tuples, dataclasses and so on."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_INTS = frozenset({int})
CHECKSUM = (1 << 32) - 1  # The bits of a fingerprint that hold it.
_OBJECT_DEPTH = 3  # How many objects of unknown classes a fingerprint enters, one within another.


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Any = None) -> Any:
    """The same structure with each tensor changed. `other` sees the objects we cannot enter."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return other(value) if other else value  # Its batch sizes must stay on the CPU.
    if isinstance(value, list | tuple | Mapping) or _is_dataclass(value):
        return _rebuilt(value, lambda item: map_tensors(item, change, other))
    return other(value) if other else value


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is list or isinstance(value, tuple):
        items = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    twin = {} if read_only else copy.copy(value)
    if isinstance(value, list | Mapping):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            twin[key] = change(item)
    else:
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, change(getattr(value, field.name)))
    return twin


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def paths(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves in the same order, each after its place, such as `['left'][0]`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from paths(item, f"{path}[{key!r}]")
    elif _is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from paths(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def copied(value: Any) -> Any:
    """A batch that shares no tensor, array or container with `value`."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy("K")
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(value if SCALARS.issuperset(map(type, value)) else map(copied, value))
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    if kind in SCALARS:
        return value
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    if named or isinstance(value, list | MutableMapping) or _is_dataclass(value):
        return _rebuilt(value, copied)
    return _copied_object(value)


def rows_joined(batches: list[Any]) -> Any:
    """Concatenate collated batches of one form. Lists of texts count as rows too."""
    first = batches[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(batches) if first.ndim else first
    if isinstance(first, list | tuple) and first and isinstance(first[0], str):
        return type(first)(text for batch in batches for text in batch)
    if isinstance(first, list | tuple | Mapping) or _is_dataclass(first):
        columns = zip(*map(_items, batches), strict=True)
        return _rebuilt(first, lambda _: rows_joined(list(next(columns))))
    if type(first) not in SCALARS:
        raise TypeError(f"A {type(first).__name__} has no rows to concatenate.")
    return first


def _items(value: Any) -> list[Any]:
    items: list[Any] = []
    _rebuilt(value, lambda item: items.append(item) or item)  # type: ignore[func-returns-value]
    return items


def _copied_object(value: Any) -> Any:
    """Objects that hold no tensor, such as images yet to be decoded, are not worth it."""
    if tensors := tensors_in(value):
        with contextlib.suppress(Exception):  # Such as one that holds an open file.
            # A deep copy of a view would copy all that it is a view of.
            return copy.deepcopy(value, {id(tensor): copied(tensor) for tensor in tensors})
    return value


def tensors_in(batch: Any, depth: int = 2, *, scalars: bool = False) -> list[Any]:
    """Its tensors and arrays, also those in objects of any class. `scalars` have no length."""
    found = []
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            found += [leaf] if scalars or leaf.ndim else []
        elif depth and type(attributes := getattr(leaf, "__dict__", None)) is dict:
            found += tensors_in(attributes, depth - 1, scalars=scalars)
    return found


def fingerprint(value: Any) -> int:
    """Return 63 bits that are equal for equal samples, in any process.

    The low 32 are the `checksum` of the values. The others stand for all that it leaves out:
    nesting, keys, lengths, shapes, types, and the state of objects of any other class.
    """
    if type(value) is list and _INTS.issuperset(map(type, value)):  # Indices, in every step.
        form = zlib.crc32(str(value).encode())
    else:
        form = zlib.crc32(ascii(_form(value, _OBJECT_DEPTH, set())).encode())
    return (form >> 1 | 1) << 32 | checksum(value)


def joined(fingerprints: list[int]) -> int:
    """Return one fingerprint for several, which `is_same_fingerprint` can compare."""
    return fingerprint(fingerprints) & ~CHECKSUM | checksum([f & CHECKSUM for f in fingerprints])


def is_same_fingerprint(stored: Any, found: Any) -> bool:
    """Compare a fingerprint with a stored one. Earlier releases stored only its `checksum`."""
    return bool(stored == found or (type(found) is int and stored == found & CHECKSUM))


def checksum(value: Any) -> int:
    """Return a CRC of its numbers and texts in a row. Stored digests depend on it as it is."""
    if type(value) is list and _INTS.issuperset(map(type, value)):
        return zlib.crc32("".join(map(str, value)).encode())
    found = 0
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().resolve_conj().reshape(-1).contiguous()
            leaf = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            found = zlib.crc32(leaf.tobytes(), found)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            found = zlib.crc32(ascii(leaf).encode(), found)
    return found


def _form(value: Any, depth: int, entered: set[int]) -> Any:
    """Describe what `checksum` leaves out."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return len(value) if isinstance(value, str | bytes) else ascii(value)
    if isinstance(value, Mapping):
        return {ascii(_whole(k, 1, entered)): _form(v, depth, entered) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_form(item, depth, entered) for item in value]
    if _is_dataclass(value):
        return _form(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth, entered
        )
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        sparse = None if value.is_nested else value.detach().to_sparse_coo().coalesce()
        parts = (
            value.unbind() if sparse is None else (sparse.indices(), sparse.values(), value.shape)
        )
        return _whole(parts, depth, entered)
    if torch.is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return str(value.dtype), tuple(value.shape)
    if not depth or id(value) in entered or _is_no_sample(value):
        return type(value).__name__
    within = entered | {id(value)}
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        return sorted(ascii(_whole(item, depth - 1, within)) for item in value)
    return type(value).__name__, _whole(_state(value), depth - 1, within)


def _whole(value: Any, depth: int, entered: set[int]) -> Any:
    return _form(value, depth, entered), checksum(value)


def _is_no_sample(value: Any) -> bool:
    """Whether it is machinery that a sample may refer to, which can differ between processes."""
    if isinstance(
        value, Dataset | Iterator | random.Random | np.random.Generator | torch.Generator
    ):
        return True
    return callable(value) and not hasattr(type(value), "keys")


def _state(value: Any) -> Any:
    """Return what a copy of an object would be made from."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    try:
        _, arguments, *more = value.__reduce_ex__(2)
        return [arguments, *(list(each) if isinstance(each, Iterator) else each for each in more)]
    except Exception:  # It cannot be pickled.
        return getattr(value, "__dict__", None)
