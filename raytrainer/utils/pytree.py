"""Maps, copies and concatenates nested values, such as batches of any structure.

Tensors may lie inside dicts, lists, tuples, named tuples and dataclasses.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Any = None) -> Any:
    """Return the same nested structure with `change` applied to each tensor.

    `other`, if given, is applied to every leaf that is not a tensor.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return other(value) if other else value  # Its batch sizes must stay on the CPU.
    if isinstance(value, list | tuple | Mapping) or is_dataclass_instance(value):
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


def is_dataclass_instance(value: Any) -> bool:
    """Return whether a value is an instance of a dataclass."""
    return dataclasses.is_dataclass(type(value))


def leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of a nested value, depth first."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass_instance(value):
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
    elif is_dataclass_instance(value):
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
    if named or isinstance(value, list | MutableMapping) or is_dataclass_instance(value):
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
    if isinstance(first, list | tuple | Mapping) or is_dataclass_instance(first):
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
