"""Maps, copies, concatenates and fingerprints nested values, such as batches of any structure.

Tensors may lie inside dicts, lists, tuples, named tuples and dataclasses.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from raytrainer.utils.seeding import GENERATOR_TYPES

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_INTS = frozenset({int})
CHECKSUM_MASK = (1 << 32) - 1  # The bits of a fingerprint that hold its `checksum`.
_OBJECT_DEPTH = 3  # How many objects of unknown classes a fingerprint enters, one within another.


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Any = None) -> Any:
    """Return the same nested structure with `change` applied to each tensor.

    `other`, if given, is applied to every leaf that is not a tensor.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return other(value) if other else value  # Its batch sizes must stay on the CPU.
    if isinstance(value, list | tuple | Mapping) or _is_dataclass(value):
        return _map_items(value, lambda item: map_tensors(item, change, other))
    return other(value) if other else value


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a container of the same type with `change` applied to each of its direct items."""
    if type(value) is list or isinstance(value, tuple):
        items = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    result = {} if read_only else copy.copy(value)
    if isinstance(value, list | Mapping):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            result[key] = change(item)
    else:
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, change(getattr(value, field.name)))
    return result


def _is_dataclass(value: Any) -> bool:
    """Return whether a value is an instance of a dataclass."""
    return dataclasses.is_dataclass(type(value))


def leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of a nested value, depth first."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def leaves_with_paths(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `(path, leaf)` for each leaf of a nested value, with paths like `['left'][0]`.

    The order is depth first.
    """
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_with_paths(item, f"{path}[{key!r}]")
    elif _is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves_with_paths(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def copy_batch(value: Any) -> Any:
    """Return a copy of a batch that shares no tensor, array or container with the original."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy("K")
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(value if SCALARS.issuperset(map(type, value)) else map(copy_batch, value))
    if kind is dict:
        return {key: copy_batch(item) for key, item in value.items()}
    if kind in SCALARS:
        return value
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    if named or isinstance(value, list | MutableMapping) or _is_dataclass(value):
        return _map_items(value, copy_batch)
    return _copy_object(value)


def concatenate_batches(batches: list[Any]) -> Any:
    """Concatenate collated batches of the same structure along the batch dimension.

    A list of strings is taken to have one string for each sample, and is concatenated too.
    """
    first = batches[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(batches) if first.ndim else first
    if isinstance(first, list | tuple) and first and isinstance(first[0], str):
        return type(first)(text for batch in batches for text in batch)
    if isinstance(first, list | tuple | Mapping) or _is_dataclass(first):
        columns = zip(*map(_direct_items, batches), strict=True)
        return _map_items(first, lambda _: concatenate_batches(list(next(columns))))
    if type(first) not in SCALARS:
        raise TypeError(f"A {type(first).__name__} has no rows to concatenate.")
    return first


def _direct_items(value: Any) -> list[Any]:
    """Return a container's top-level items, in the order in which `_map_items` visits them."""
    items: list[Any] = []
    _map_items(value, lambda item: items.append(item) or item)  # type: ignore[func-returns-value]
    return items


def _copy_object(value: Any) -> Any:
    """Deep-copy an object of an unknown class if it holds tensors, and else return it as it is.

    Objects without tensors, such as images that are yet to be decoded, are not worth a copy.
    """
    if tensors := tensors_in(value):
        with contextlib.suppress(Exception):  # The copy fails if, say, it holds an open file.
            # A deep copy of a view would copy all that it is a view of.
            return copy.deepcopy(value, {id(tensor): copy_batch(tensor) for tensor in tensors})
    return value


def tensors_in(batch: Any, depth: int = 2, *, scalars: bool = False) -> list[Any]:
    """Return the tensors and arrays in a batch, including those inside objects of any class.

    `depth` limits how many nested objects are entered. With `scalars`, tensors and arrays that have
    no dimensions are included.
    """
    tensors = []
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            tensors += [leaf] if scalars or leaf.ndim else []
        elif depth and type(attributes := getattr(leaf, "__dict__", None)) is dict:
            tensors += tensors_in(attributes, depth - 1, scalars=scalars)
    return tensors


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


def combine_fingerprints(fingerprints: list[int]) -> int:
    """Combine several samples' hashes from `fingerprint` into one 63-bit hash for all of them.

    Its low 32 bits depend only on the inputs' low 32 bits, their checksums, so that it can still be
    compared with a value from a release that stored only checksums.
    """
    return fingerprint(fingerprints) & ~CHECKSUM_MASK | checksum(
        [f & CHECKSUM_MASK for f in fingerprints]
    )


def is_same_fingerprint(stored: Any, actual: Any) -> bool:
    """Return whether the `actual` hash of some samples matches the one that a run has stored.

    Earlier releases stored only the hash's low 32 bits, its `checksum`, so these match too.
    """
    return bool(stored == actual or (type(actual) is int and stored == actual & CHECKSUM_MASK))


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

    This complements `checksum`, which covers only the numbers and strings.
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
    if _is_dataclass(value):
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
