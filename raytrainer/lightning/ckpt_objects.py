"""Compares and restores the objects that a module's checkpoint hooks pass, without pickling.

A checkpoint holds only data. So an object is taken from the module as it is built, which puts it
at the same place in the dict that `on_save_checkpoint` fills.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import inspect
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.serialization.torch_file import Unbuilt
from raytrainer.text import printable
from raytrainer.utils.hashing import checksum
from raytrainer.utils.pytree import SCALARS

ABSENT = object()  # The module as it is built has nothing at this place.

_SEQUENCES = (list, tuple, deque)
_DATA_ONLY = "Save tensors, numbers and strings instead, in lists, tuples, sets and dicts."


def fingerprint(value: Any) -> str:
    """Return a hash of what pickling would store of `value`. An `Unbuilt` has its object's hash."""
    return hashlib.sha256(ascii(_outline(value, ())).encode()).hexdigest()[:16]


def _fingerprint_copy(value: Any) -> str:
    """Return the fingerprint of a copy, since copying changes a `DataFrame`'s layout, but once."""
    with contextlib.suppress(Exception):
        value = value if _is_named(value) else copy.deepcopy(value)
    return fingerprint(value)


def _outline(value: Any, parents: tuple[int, ...]) -> Any:
    """Reduce a value to plain Python data that is equal for equal values in any process."""
    if type(value) in SCALARS:
        return value
    if _is_named(value):
        return value.__name__
    if id(value) in parents:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if torch.is_tensor(value):
        return tuple(value.shape), None if value.is_meta else checksum(value.detach())
    if isinstance(value, dict):
        return {ascii(_outline(k, parents)): _outline(v, parents) for k, v in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(ascii(_outline(item, parents)) for item in value)
    if isinstance(value, _SEQUENCES):
        return [_outline(item, parents) for item in value]
    return _outline(_pickled_parts(value), parents)


def _pickled_parts(value: Any) -> Any:
    """Return the class or function, the arguments and the state that pickling stores."""
    if isinstance(value, Unbuilt):
        return type(value), value.pickled_arguments, value.pickled_state
    with contextlib.suppress(Exception):
        parts: list[Any] = [*value.__reduce_ex__(2), None]
        create, arguments, state = parts[:3]
        if create.__name__ == "__newobj__":
            create, *arguments = arguments
        return create, arguments, state
    return type(value)


def child(container: Any, key: Any) -> Any:
    """Return an item of a dict or a sequence, or `ABSENT`."""
    if isinstance(container, Mapping):
        return container.get(key, ABSENT)
    has_item = isinstance(container, _SEQUENCES) and isinstance(key, int) and key < len(container)
    return container[key] if has_item else ABSENT


def find_unbuilt(value: Any, path: str, seen: set[int] | None = None) -> Iterator[tuple[str, str]]:
    """Yield the path and the pickled name of each stand-in within nested containers."""
    seen = set() if seen is None else seen
    if isinstance(value, Unbuilt) or (isinstance(value, type) and issubclass(value, Unbuilt)):
        yield path, value.pickled_name
    elif isinstance(value, (dict, *_SEQUENCES)) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_unbuilt(item, f"{path}[{key!r}]", seen)


def replace_unbuilt(value: Any, own: Any, path: str, model: nn.Module, differing: list[str]) -> Any:
    """Return `value` with its stand-ins replaced by the objects at the same places in `own`.

    `differing` receives the paths of those that are not what the file has pickled. The model's
    submodules are left out of that, since the file's state dict has their values.
    """
    if own is ABSENT or not any(find_unbuilt(value, path)):
        return value
    if isinstance(value, Unbuilt | type):
        is_submodule = any(own is module for module in model.modules())
        differing += [] if is_submodule or fingerprint(own) == fingerprint(value) else [path]
        return own
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    items = {
        key: replace_unbuilt(item, child(own, key), f"{path}[{key!r}]", model, differing)
        for key, item in pairs
    }
    return items if isinstance(value, dict) else type(value)(items.values())


class Encoder:
    """Converts what `on_save_checkpoint` has saved to data, from which `decode` restores it.

    Each value becomes a pair of a tag and data. Of an object, that is its `state_dict` or its
    attributes. Any other object is only fingerprinted, and so must not change.

    Attributes:
        tensors: The tensors that are not the model's own, by their paths.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        self._modules = set(map(id, model.modules()))
        self._weights = {_place(v): name for name, v in weights.items() if _is_dense(v)}
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: str, parents: tuple[int, ...] = ()) -> tuple[str, Any]:
        """Return the tag and the data for `value`, which messages call `path`."""
        if id(value) in self._modules or id(value) in parents:
            return "own", None
        if _is_dense(value) and _place(value) in self._weights:
            return "weight", self._weights[_place(value)]
        parents = (*parents, id(value))
        if isinstance(value, dict) and _is_data(list(value)):
            return "dict", {k: self.encode(v, f"{path}[{k!r}]", parents) for k, v in value.items()}
        if type(value) in (list, tuple) and not all(type(v) in (int, float) for v in value):
            items = [self.encode(v, f"{path}[{n}]", parents) for n, v in enumerate(value)]
            return "items", type(value)(items)
        if _is_data(value):
            self.tensors |= {path: value} if torch.is_tensor(value) else {}
            return "value", value
        if not _is_named(value) and hasattr(value, "load_state_dict"):
            return "state", self.encode(value.state_dict(), path, parents)
        if _is_plain_object(value):
            return "attributes", self.encode(vars(value), path, parents)
        return "fixed", _fingerprint_copy(value)


def decode(encoded: Any, own: Any, path: str, weights: Mapping[str, Any]) -> Any:
    """Return the value that `Encoder.encode` has converted, with the objects taken from `own`.

    Those objects get their saved state, in place. `weights` is the model's state dict. Raises
    `ConfigError` if `own` lacks an object.
    """
    tag, data = encoded
    if tag in ("value", "weight"):
        return copy.deepcopy(data) if tag == "value" else weights[data]
    if tag in ("dict", "items"):
        pairs = data.items() if tag == "dict" else enumerate(data)
        items = {k: decode(v, child(own, k), f"{path}[{k!r}]", weights) for k, v in pairs}
        if tag == "items":
            return type(data)(items.values())
        result = copy.copy(own) if isinstance(own, dict) else {}  # It may be a defaultdict.
        result.clear()
        result.update(items)
        return result
    is_usable = {
        "own": own is not ABSENT,
        "state": hasattr(own, "load_state_dict"),
        "attributes": hasattr(own, "__dict__"),
        "fixed": own is not ABSENT,
    }
    if not is_usable[tag]:
        raise unrestorable_error(path)
    # Another version of the object's library may lay it out differently, so this is no error.
    if tag == "fixed" and _fingerprint_copy(own) != data:
        text = f"The module's {path} differs from the one that was saved, and it keeps its own."
        logging.getLogger("raytrainer").warning(printable(text))
    elif tag == "state":
        own.load_state_dict(decode(data, own.state_dict(), path, weights))
    elif tag == "attributes":
        for name, value in decode(data, vars(own), path, weights).items():
            # An attribute that is unchanged keeps its exact type, such as an enum's.
            if name not in vars(own) or fingerprint(vars(own)[name]) != fingerprint(value):
                vars(own)[name] = value
    return own


def unrestorable_error(path: str) -> ConfigError:
    """Return the error for an object that neither a checkpoint nor a new module can supply."""
    return ConfigError(
        f"on_save_checkpoint saves an object as {path} that only pickling could restore, since "
        f"the module does not have it as it is built. {_DATA_ONLY}"
    )


def _is_named(value: Any) -> bool:
    """Return whether a value is a class, a function or a module, which is known by its name."""
    is_code = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
    return is_code and hasattr(value, "__name__")


def _is_data(value: Any) -> bool:
    """Return whether a checkpoint can hold `value`."""
    try:
        nested_state.pack(value)
    except ConfigError:
        return False
    return True


def _is_plain_object(value: Any) -> bool:
    """Return whether pickling would store an object as its class and its attributes."""
    parts = None if _is_named(value) else _pickled_parts(value)
    if not (isinstance(parts, tuple) and hasattr(value, "__dict__")):
        return False
    create, arguments, state = parts[0], parts[1], parts[2] or {}
    is_new = create is type(value) and not arguments and isinstance(state, dict)
    return is_new and all(state.get(name, ABSENT) is item for name, item in vars(value).items())


def _is_dense(value: Any) -> bool:
    """Return whether a value is a tensor whose memory can be compared with another's."""
    return torch.is_tensor(value) and value.layout == torch.strided


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return what is equal for a tensor and its `detach()`, and differs for other tensors."""
    storage = id(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype
