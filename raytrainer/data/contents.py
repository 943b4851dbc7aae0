"""What one value holds, be it a number, a list, a tensor or a random generator."""

from __future__ import annotations

import contextlib
import copy
import gc
import inspect
import io
import random
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import count, islice
from operator import length_hint
from typing import Any

import numpy as np
import torch

from raytrainer.data.nested import SCALARS, fingerprint

_CONTAINERS = (list, dict, set, deque)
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


def inside(value: Any) -> Any:
    """A shallow copy of what can change in place. `None` if nothing can, or if it is too large."""
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if _is_array(value) and value.nbytes <= _COPIED_BYTES:
        return value.detach().clone() if torch.is_tensor(value) else value.copy()
    return _generator_state(value)


def refilled(value: Any, held: Any) -> Any:
    """`value`, changed in place to hold what `inside` gave."""
    if held is None:
        return value
    if isinstance(value, _CONTAINERS):
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(held)
    elif _is_array(value):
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


def stored(value: Any, held: Any) -> list[Any]:
    """For a checkpoint: its kind and its data; or nothing, if it is not small and plain."""
    data = value if held is None else held
    return [type(value).__name__, copy.deepcopy(data)] if _room(data, _STORED_ITEMS) >= 0 else []


def revived(current: Any, saved: list[Any]) -> Any:
    """What `stored` was given, in `current` itself if that can hold it: others may refer to it."""
    kind, data = copy.deepcopy(saved)
    if type(current).__name__ == kind and inside(current) is not None:
        return refilled(current, data)
    if type(data).__name__ == kind or kind not in ("Random", "RandomState", "Generator"):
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


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _outline(value: Any, depth: int) -> Any:
    if type(value) in SCALARS or isinstance(value, np.generic | range):
        return value
    if _is_array(value):
        rows = value[:: len(value) // 256 + 1] if value.ndim > 1 else value
        flat = rows.reshape(-1)
        return tuple(value.shape), fingerprint(flat[:: len(flat) // _SAMPLED_NUMBERS + 1])
    if not depth:
        return type(value).__name__
    if (state := _generator_state(value)) is not None:
        return _outline(state, 3)
    if isinstance(value, dict | set | frozenset):
        if not isinstance(value, dict):  # A set's order differs from one process to the next.
            small = value if len(value) <= _SAMPLED_NUMBERS else ()
            return len(value), sorted(digest(item, 1) for item in small)
        pairs = islice(value.items(), 4 * _SAMPLED_ITEMS)
        return len(value), [(_outline(k, 1), _outline(v, depth - 1)) for k, v in pairs]
    if isinstance(value, list | tuple | deque):
        items = list(islice(value, 0, None, len(value) // _SAMPLED_NUMBERS + 1))
        if not SCALARS.issuperset(map(type, items)):
            items = [
                _outline(item, depth - 1) for item in items[:: len(items) // _SAMPLED_ITEMS + 1]
            ]
        return len(value), items
    if inspect.isgenerator(value):
        variables = inspect.getgeneratorlocals(value).values()
        return inspect.getgeneratorstate(value), [_outline(each, 0) for each in variables]
    if isinstance(value, Iterator):
        return repr(value) if type(value) is count else _progress(value, depth)
    if depth < 4 or hasattr(type(value), "to"):  # A sample or a batch. A part has its own entries.
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and not (callable(value) and not hasattr(value, "keys")):
            return type(value).__name__, _outline(attributes, depth - 1)
    return type(value).__name__


def _progress(iterator: Any, depth: int) -> Any:
    """No protocol tells how far one has got, but it has to keep that somewhere."""
    if isinstance(iterator, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # Closed, or a pipe.
            return iterator.readable() and getattr(iterator, "buffer", iterator).tell()
        return None
    own = getattr(iterator, "__dict__", None)
    held = gc.get_referents(iterator) if own is None else own.values()
    counts = [len(each) for each in held if type(each) is list]
    counts += [each for each in held if type(each) is int and abs(each) < 1 << 31]  # No seeds.
    inner = [_outline(each, depth - 1) for each in held if isinstance(each, Iterator)]
    return type(iterator).__name__, length_hint(iterator), counts, inner


def _room(value: Any, room: int) -> int:
    """What is left of `room` after `value`. Below 0 also for what a checkpoint cannot hold."""
    if type(value) in SCALARS or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        return room - 1
    if _is_array(value) and (torch.is_tensor(value) or value.dtype.kind in "biuf"):
        plain = not (torch.is_tensor(value) and value.grad_fn)
        return room - 10 - value.nbytes * _STORED_ITEMS // _COPIED_BYTES if plain else -1
    if type(value) not in (*_CONTAINERS, tuple, frozenset) or len(value) > room:
        return -1
    for item in value.items() if isinstance(value, Mapping) else value:
        if (room := _room(item, room - 1)) < 0:
            break
    return room
