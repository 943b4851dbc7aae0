"""Batches of any shape: tensors inside dicts, tuples, named tuples, dataclasses and so on."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_INTS = frozenset({int})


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
    """Equal for equal samples, in any process."""
    if type(value) is list and _INTS.issuperset(map(type, value)):  # Indices, in every step.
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
