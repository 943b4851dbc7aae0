"""Hashes samples and batches of any structure, with the same result in every process."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from raytrainer.utils.pytree import is_dataclass_instance, leaves
from raytrainer.utils.seeding import GENERATOR_TYPES

_INTS = frozenset({int})
CHECKSUM_MASK = (1 << 32) - 1  # The bits of a fingerprint that hold its `checksum`.
_OBJECT_DEPTH = 3  # How many objects of unknown classes a fingerprint enters, one within another.


def fingerprint(value: Any) -> int:
    """Return a 63-bit hash that is equal for equal samples, in any process.

    The low 32 bits are `checksum(value)`, a CRC of the numbers and strings. The high bits cover
    what the CRC leaves out: nesting, keys, lengths, shapes, types, and the state of objects of
    other classes.
    """
    # A fast path for lists of indices, which are hashed in every step.
    if type(value) is list and _INTS.issuperset(map(type, value)):
        structure = zlib.crc32(str(value).encode())
    else:
        structure = zlib.crc32(ascii(_describe_structure(value, _OBJECT_DEPTH, set())).encode())
    return (structure >> 1 | 1) << 32 | checksum(value)


def checksum(value: Any) -> int:
    """Return a CRC-32 of the numbers and strings in a nested value, in order.

    Stored digests depend on this function, so its results must not change.
    """
    if type(value) is list and _INTS.issuperset(map(type, value)):
        return zlib.crc32("".join(map(str, value)).encode())
    crc = 0
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().cpu().resolve_conj().reshape(-1).contiguous()
            leaf = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            crc = zlib.crc32(leaf.tobytes(), crc)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            crc = zlib.crc32(ascii(leaf).encode(), crc)
    return crc


def _describe_structure(value: Any, depth: int, entered: set[int]) -> Any:
    """Return a value's nesting, keys, shapes and types as plain data, to be hashed.

    This complements `checksum`, which hashes only the numbers and strings. `depth` limits the
    recursion into objects. `entered` has the ids of the enclosing objects, so that reference cycles
    end.
    """
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return len(value) if isinstance(value, str | bytes) else ascii(value)
    if isinstance(value, Mapping):
        return {
            ascii(_describe_fully(k, 1, entered)): _describe_structure(v, depth, entered)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_describe_structure(item, depth, entered) for item in value]
    if is_dataclass_instance(value):
        return _describe_structure(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth, entered
        )
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        sparse = None if value.is_nested else value.detach().to_sparse_coo().coalesce()
        parts = (
            value.unbind() if sparse is None else (sparse.indices(), sparse.values(), value.shape)
        )
        return _describe_fully(parts, depth, entered)
    if torch.is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return str(value.dtype), tuple(value.shape)
    if not depth or id(value) in entered or _is_infrastructure(value):
        return type(value).__name__
    now_entered = entered | {id(value)}
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        return sorted(ascii(_describe_fully(item, depth - 1, now_entered)) for item in value)
    return type(value).__name__, _describe_fully(_object_state(value), depth - 1, now_entered)


def _describe_fully(value: Any, depth: int, entered: set[int]) -> Any:
    """Return a value's structure and a CRC of its contents, as plain data to be hashed."""
    return _describe_structure(value, depth, entered), checksum(value)


def _is_infrastructure(value: Any) -> bool:
    """Return whether a value is a dataset, iterator, random generator or function, and not data.

    A sample may refer to such an object. Its state can differ between processes, so the sample's
    fingerprint covers only its type.
    """
    if isinstance(value, (Dataset, Iterator, *GENERATOR_TYPES)):
        return True
    return callable(value) and not hasattr(type(value), "keys")


def _object_state(value: Any) -> Any:
    """Return the data from which pickle would rebuild an object, or else its attributes."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    try:
        _, arguments, *more = value.__reduce_ex__(2)
        return [arguments, *(list(item) if isinstance(item, Iterator) else item for item in more)]
    except Exception:  # The object cannot be pickled.
        return getattr(value, "__dict__", None)
