"""What one value holds, be it a number, a list, a tensor or a random generator."""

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

from raytrainer.utils.pytree import SCALARS, checksum

_CONTAINERS = (list, dict, set, deque)
_NUMBERS = SCALARS - {str, bytes}
_TEXTS = (str, bytes, os.PathLike, enum.Enum)
_GENERATORS = ("Random", "RandomState", "Generator")
_SAMPLED_ITEMS = 16
_SAMPLED_NUMBERS = 20_000
_COPIED_BYTES = 4 << 20
_STORED_ITEMS = 20_000
_FOLDERS = re.compile(r"(?<=')(\w+:/)?/[^']*/")


def digest(value: Any, depth: int = 4) -> int:
    """Equal for equal values, in any process. Of a large value it reads an even sample."""
    return zlib.crc32(ascii(_outline(value, depth)).encode())


def mark(batch: Any) -> int:
    """Its digest, but for the folders of the files that it names: data may be moved."""
    return zlib.crc32(_FOLDERS.sub("", ascii(_outline(batch, 4))).encode())


def identity(value: Any) -> tuple[int, list[Any]]:
    """Return a digest in which texts count by their `id`, and the texts, which keep those valid."""
    held: list[Any] = []
    return zlib.crc32(ascii(_outline(value, 4, held)).encode()), held


def is_numeric(value: Any) -> bool:
    """Whether it is a random generator, or holds only numbers and few enough to be stored."""
    return _generator_state(value) is not None or _room(value, _STORED_ITEMS, _NUMBERS) >= 0


def has_only_numbers(saved: list[Any]) -> bool:
    """Whether `stored` gives this for a numeric value."""
    return bool(saved) and (saved[0] in _GENERATORS or is_numeric(saved[1]))


def inside(value: Any) -> Any:
    """A shallow copy of what can change in place. `None` if nothing can, or if it is too large."""
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if _can_refill(value) and value.nbytes <= _COPIED_BYTES:
        return value.detach().clone() if torch.is_tensor(value) else value.copy()
    return _generator_state(value)


def refilled(value: Any, held: Any) -> Any:
    """`value`, changed in place to hold what `inside` gave."""
    if held is None:
        return value
    if isinstance(value, _CONTAINERS):
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(held)
    elif _can_refill(value):
        if (value.shape, value.dtype) != (held.shape, held.dtype):
            return inside(held)
        if torch.is_tensor(value):
            value.detach().copy_(held)
        elif value.flags.writeable:
            value[...] = held
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = held
    else:
        (value.setstate if isinstance(value, random.Random) else value.set_state)(held)
    return value


def stored(value: Any, held: Any, text: bool) -> list[Any]:
    """For a checkpoint: its kind and its data; or nothing, if it is not small and plain."""
    data = value if held is None else held
    fits = _room(data, _STORED_ITEMS, SCALARS) >= 0 if text else is_numeric(value)
    return [type(value).__name__, copy.deepcopy(data)] if fits else []


def revived(current: Any, saved: list[Any]) -> Any:
    """What `stored` was given, in `current` itself if that can hold it: others may refer to it."""
    kind, data = copy.deepcopy(saved)
    if type(current).__name__ == kind and inside(current) is not None:
        return refilled(current, data)
    if type(data).__name__ == kind or kind not in _GENERATORS:
        return data
    if kind == "Generator":
        return refilled(
            torch.Generator() if torch.is_tensor(data) else _numpy_generator(data), data
        )
    return refilled(random.Random() if kind == "Random" else np.random.RandomState(), data)


def _numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    return np.random.Generator(kinds[state["bit_generator"]]())


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _can_refill(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_array(value)


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _outline(value: Any, depth: int, held: list[Any] | None = None) -> Any:
    """With `held`, it gives a text's `id` rather than the text, which it adds to `held`."""
    if held is not None and isinstance(value, _TEXTS):
        held.append(value)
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
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        small = (_outline(item, 1, held) for item in value if len(value) <= _SAMPLED_NUMBERS)
        return len(value), sorted(zlib.crc32(ascii(item).encode()) for item in small)
    if isinstance(value, dict):
        pairs = islice(value.items(), 4 * _SAMPLED_ITEMS)
        return len(value), [(_outline(k, 1, held), _outline(v, depth - 1, held)) for k, v in pairs]
    if held is not None and isinstance(value, np.ndarray):  # Of objects.
        value = value.reshape(-1)[:: value.size // _SAMPLED_NUMBERS + 1].tolist()
    if isinstance(value, list | tuple | deque):
        items = list(islice(value, 0, None, len(value) // _SAMPLED_NUMBERS + 1))
        if not SCALARS.issuperset(map(type, items)):
            items = items[:: len(items) // _SAMPLED_ITEMS + 1]
        elif held is None:
            return len(value), items
        return len(value), [_outline(item, depth - 1, held) for item in items]
    if depth < 4 or hasattr(type(value), "to"):  # A sample or a batch. A part has its own entries.
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and not (callable(value) and not hasattr(value, "keys")):
            return type(value).__name__, _outline(attributes, depth - 1, held)
    return type(value).__name__ if held is None or depth == 4 else id(value)


def _room(value: Any, room: int, scalars: frozenset[Any]) -> int:
    """What is left of `room` after `value`. Below 0 also for what a checkpoint is not to hold."""
    if type(value) in scalars or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        return room - 1
    if _is_array(value) and (torch.is_tensor(value) or value.dtype.kind in "biuf"):
        plain = not (torch.is_tensor(value) and value.grad_fn)
        return room - 10 - value.nbytes * _STORED_ITEMS // _COPIED_BYTES if plain else -1
    if type(value) not in (*_CONTAINERS, tuple, frozenset) or len(value) > room:
        return -1
    for item in value.items() if isinstance(value, Mapping) else value:
        if (room := _room(item, room - 1, scalars)) < 0:
            break
    return room
