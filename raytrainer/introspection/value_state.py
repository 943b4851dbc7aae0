"""Digests, copies and restores the contents of one value, such as a list or a random generator."""

from __future__ import annotations

import copy
import enum
import os
import random
import re
import zlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from raytrainer.utils.hashing import checksum
from raytrainer.utils.pytree import SCALARS

_CONTAINERS = (list, dict, set, deque)
_NUMBERS = SCALARS - {str, bytes}
_TEXT_TYPES = (str, bytes, os.PathLike, enum.Enum)
_GENERATOR_TYPE_NAMES = ("Random", "RandomState", "Generator")
_SAMPLED_ITEMS = 16
_SAMPLED_NUMBERS = 20_000
_MAX_COPIED_BYTES = 4 << 20
_MAX_STORED_ITEMS = 20_000
_FOLDER_PREFIX = re.compile(r"(?<=')(\w+:/)?/[^']*/")


def digest(value: Any, depth: int = 4) -> int:
    """Return a CRC that is equal for equal values in any process. Large values are sampled."""
    return zlib.crc32(ascii(_outline(value, depth)).encode())


def batch_digest(batch: Any) -> int:
    """Return a CRC of a batch that ignores the folders in file paths, since the files may move."""
    return zlib.crc32(_FOLDER_PREFIX.sub("", ascii(_outline(batch, 4))).encode())


def digest_by_string_id(value: Any) -> tuple[int, list[Any]]:
    """Return a CRC of a value, and a list of the strings in that value.

    Each string is hashed by its `id`, and not by its text. The caller must keep the returned
    strings alive, or their ids could be reused.
    """
    texts: list[Any] = []
    return zlib.crc32(ascii(_outline(value, 4, texts)).encode()), texts


def is_numeric(value: Any) -> bool:
    """Return whether a value is purely numeric state that is small enough for a checkpoint.

    Numbers, None, arrays, tensors, containers of these, and random generators qualify.
    """
    return (
        _generator_state(value) is not None
        or _remaining_budget(value, _MAX_STORED_ITEMS, _NUMBERS) >= 0
    )


def has_only_numbers(saved: list[Any]) -> bool:
    """Return whether a stored attribute holds only numbers, or a random generator's state.

    `saved` is the `[type name, data]` pair that `to_stored` made for a checkpoint.
    """
    return bool(saved) and (saved[0] in _GENERATOR_TYPE_NAMES or is_numeric(saved[1]))


def copy_contents(value: Any) -> Any:
    """Return a shallow copy of a container or an array, or the state of a random generator.

    `restore_contents` uses the result to undo in-place changes. The result is None for any other
    value, and for an array or a tensor that is too large to copy.
    """
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if _can_refill(value) and value.nbytes <= _MAX_COPIED_BYTES:
        return value.detach().clone() if torch.is_tensor(value) else value.copy()
    return _generator_state(value)


def restore_contents(value: Any, contents: Any) -> Any:
    """Reset a container, an array or a random generator to its earlier `contents`, and return it.

    `contents` comes from `copy_contents`. `value` is changed in place, except that a new array is
    returned if the shape or dtype differs.
    """
    if contents is None:
        return value
    if isinstance(value, _CONTAINERS):
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(contents)
    elif _can_refill(value):
        if (value.shape, value.dtype) != (contents.shape, contents.dtype):
            return copy_contents(contents)
        if torch.is_tensor(value):
            value.detach().copy_(contents)
        elif value.flags.writeable:
            value[...] = contents
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = contents
    else:
        (value.setstate if isinstance(value, random.Random) else value.set_state)(contents)
    return value


def to_stored(value: Any, contents: Any, allow_text: bool) -> list[Any]:
    """Return `[type name, data]` for storing a value in a checkpoint, or `[]` if it is unsuitable.

    The value must be small and numeric. With `allow_text`, it may hold strings and bytes too.
    `contents`, unless None, is an earlier copy of the value's contents, and is stored in its place.
    """
    data = value if contents is None else contents
    fits = (
        _remaining_budget(data, _MAX_STORED_ITEMS, SCALARS) >= 0
        if allow_text
        else is_numeric(value)
    )
    return [type(value).__name__, copy.deepcopy(data)] if fits else []


def from_stored(current: Any, saved: list[Any]) -> Any:
    """Rebuild a value from the `[type name, data]` pair that `to_stored` made for a checkpoint.

    If `current`, the value to be replaced, is mutable and of the same type, it is filled in place,
    since other objects may refer to it.
    """
    type_name, data = copy.deepcopy(saved)
    if type(current).__name__ == type_name and copy_contents(current) is not None:
        return restore_contents(current, data)
    if type(data).__name__ == type_name or type_name not in _GENERATOR_TYPE_NAMES:
        return data
    if type_name == "Generator":
        return restore_contents(
            torch.Generator() if torch.is_tensor(data) else _numpy_generator(data), data
        )
    return restore_contents(
        random.Random() if type_name == "Random" else np.random.RandomState(), data
    )


def _numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    """Return a new NumPy generator with the kind of bit generator that `state` names."""
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return np.random.Generator(classes[state["bit_generator"]]())


def _is_array(value: Any) -> bool:
    """Return whether the value is a dense tensor with data, or a NumPy array without objects."""
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _can_refill(value: Any) -> bool:
    """Return whether the value is an array or a tensor that can be overwritten in place."""
    return isinstance(value, np.ndarray) or _is_array(value)


def _generator_state(value: Any) -> Any:
    """Return a random generator's state, or None if the value is not a generator."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _outline(value: Any, depth: int, texts: list[Any] | None = None) -> Any:
    """Reduce a value to a bounded structure whose `repr` can be hashed.

    If `texts` is given, each string is represented by its `id` and appended to that list.
    """
    if texts is not None and isinstance(value, _TEXT_TYPES):
        texts.append(value)
        return id(value)
    if type(value) in SCALARS or isinstance(value, np.generic | range):
        return value
    if _is_array(value):
        rows = value[:: len(value) // 256 + 1] if value.ndim > 1 else value
        flat = rows.reshape(-1)
        return tuple(value.shape), checksum(flat[:: len(flat) // _SAMPLED_NUMBERS + 1])
    if not depth:
        return type(value).__name__
    if (state := _generator_state(value)) is not None:
        return _outline(state, 3)
    if isinstance(value, set | frozenset):  # A set's order differs between processes.
        small = (_outline(item, 1, texts) for item in value if len(value) <= _SAMPLED_NUMBERS)
        return len(value), sorted(zlib.crc32(ascii(item).encode()) for item in small)
    if isinstance(value, dict):
        pairs = islice(value.items(), 4 * _SAMPLED_ITEMS)
        return len(value), [
            (_outline(k, 1, texts), _outline(v, depth - 1, texts)) for k, v in pairs
        ]
    if texts is not None and isinstance(value, np.ndarray):  # This is an array of objects.
        value = value.reshape(-1)[:: value.size // _SAMPLED_NUMBERS + 1].tolist()
    if isinstance(value, list | tuple | deque):
        items = list(islice(value, 0, None, len(value) // _SAMPLED_NUMBERS + 1))
        if not SCALARS.issuperset(map(type, items)):
            items = items[:: len(items) // _SAMPLED_ITEMS + 1]
        elif texts is None:
            return len(value), items
        return len(value), [_outline(item, depth - 1, texts) for item in items]
    # Look inside samples and batches. A snapshot records other objects' attributes one by one.
    if depth < 4 or hasattr(type(value), "to"):
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and not (callable(value) and not hasattr(value, "keys")):
            return type(value).__name__, _outline(attributes, depth - 1, texts)
    return type(value).__name__ if texts is None or depth == 4 else id(value)


def _remaining_budget(value: Any, budget: int, scalars: frozenset[Any]) -> int:
    """Subtract the size of `value`, counted in items, from `budget`, and return the remainder.

    This checks whether a value is small enough for a checkpoint. The result is negative if the
    value is too large, or holds a type that a checkpoint must not store. `scalars` has the allowed
    scalar types.
    """
    if type(value) in scalars or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        return budget - 1
    if _is_array(value) and (torch.is_tensor(value) or value.dtype.kind in "biuf"):
        is_detached = not (torch.is_tensor(value) and value.grad_fn)
        return (
            budget - 10 - value.nbytes * _MAX_STORED_ITEMS // _MAX_COPIED_BYTES
            if is_detached
            else -1
        )
    if type(value) not in (*_CONTAINERS, tuple, frozenset) or len(value) > budget:
        return -1
    for item in value.items() if isinstance(value, Mapping) else value:
        if (budget := _remaining_budget(item, budget - 1, scalars)) < 0:
            break
    return budget
