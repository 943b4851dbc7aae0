"""Records the state that the user's code can reach, so that a trial of that code can be undone.

Unlike `ObjectSnapshot`, it looks inside models and callbacks, compares nothing by value, and is
never stored.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter, is_
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrainer.introspection.generators import get_generator_state, set_generator_state
from raytrainer.introspection.object_graph import (
    attributes_of,
    is_users_code,
    referenced_names,
    referenced_objects,
)
from raytrainer.introspection.object_snapshot import is_model_or_callback, is_user_defined
from raytrainer.utils.seeding import GENERATOR_TYPES

_COPIED_BYTES = 64 << 20  # The budget for all arrays and tensors together.
_ARRAY_BYTES = 8 << 20
_FOLLOWED_ITEMS = 1000  # The later items of a container are taken to be samples.
_FOLLOWED_IN_ALL, _FEW_ITEMS = 100_000, 16  # After so many items, a list gives only its first few.
_LIBRARY_DEPTH = 4  # So many of the libraries' objects in a row are entered.
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_MISSING = object()
_CACHED_FUNCTION = type(functools.cache(len))
_IGNORED_PACKAGES = frozenset({"raytrainer", "torch", "ray", "logging", "typing", "pathlib"})
# The objects of these packages hold the user's objects, and state that goes with theirs.
_ADAPTERS = ("raytrainer.data", "raytrainer.integrations", "raytrainer.lightning")
_ENTERED_MODULES = ("torch.optim", "torch.utils.data.dataset", *_ADAPTERS)
# Objects of these packages pass on what they are given, or are changed by other threads.
_OUTSIDE_PACKAGES = frozenset({"queue", "_queue", "socket", "sqlite3", "multiprocessing"})


class RestorePoint:
    """Undoes changes to the objects that are reachable from `roots`.

    It covers attributes, containers, random generators, small arrays and tensors, and the closures
    and globals of the user's functions. A module's parameters and buffers get their places back,
    but not their values.

    Attributes:
        irreversible: The objects whose use cannot be undone, such as an iterator or a queue.
        large_tensors: The tensors that were too large to copy, and are therefore not restored.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.irreversible: list[Any] = []
        self._undo: list[Callable[[], Any]] = []
        self.large_tensors: list[torch.Tensor] = []
        self._arrays: list[Any] = []
        self._items_left = _FOLLOWED_IN_ALL
        seen: dict[int, Any] = {}
        waiting = deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            if type(value) not in _SCALARS and id(value) not in seen:
                seen[id(value)] = value
                depth = _library_depth(value, depth)
                if depth <= _LIBRARY_DEPTH:
                    waiting.extend((child, depth) for child in self._record(value))
        self._copy_arrays()

    def restore(self) -> None:
        """Put back whatever has changed since this object was created."""
        for undo in self._undo:
            undo()

    def _record(self, value: Any) -> Iterable[Any]:
        """Record one object's own state, and return the objects that it refers to."""
        cls = type(value)
        if issubclass(cls, torch.Tensor | np.ndarray):
            self._arrays.append(value)
        elif issubclass(cls, GENERATOR_TYPES):
            with contextlib.suppress(NotImplementedError):  # A `SystemRandom` has no state.
                state = get_generator_state(value)
                self._undo.append(functools.partial(set_generator_state, value, state))
        elif cls is FunctionType:
            return self._record_function(value)
        elif cls is _CACHED_FUNCTION:
            return self._record_cache(value)
        elif cls in (MethodType, BuiltinMethodType):
            return value.__self__, getattr(value, "__func__", None)
        elif cls in (staticmethod, classmethod, property):
            return [value.fget if cls is property else value.__func__]
        elif issubclass(cls, functools.partial):
            return value.func, value.args, value.keywords
        elif issubclass(cls, type):
            return self._record_class(value)
        elif issubclass(cls, io.IOBase):
            self._record_file(value)
        elif _is_irreversible(value):
            self.irreversible.append(value)
        elif _is_entered(value):
            return chain(self._record_items(value), self._record_instance(value))
        return ()

    def _record_items(self, value: Any) -> list[Any]:
        """Record the items of a built-in container, and return those that are to be followed."""
        cls = type(value)
        if issubclass(cls, dict):
            items = list(dict.items(value))
            self._undo.append(functools.partial(_refill_dict, value, items))
            return [item for _, item in islice(items, _FOLLOWED_ITEMS)]
        if issubclass(cls, list | deque | set):
            self._undo.append(functools.partial(_refill, value, list(value)))
        if not issubclass(cls, list | deque | set | tuple):
            return []
        followed = list(islice(value, _FOLLOWED_ITEMS if self._items_left > 0 else _FEW_ITEMS))
        self._items_left -= len(followed)
        return followed

    def _record_instance(self, value: Any) -> list[Any]:
        """Record an object's attributes and slots, and return their values and its class."""
        cls, attributes = type(value), attributes_of(value)
        children = [] if attributes is None else self._record_items(attributes)
        if issubclass(cls, nn.Module) and type(buffers := vars(value).get("_buffers")) is dict:
            self._record_items(buffers)
            children = [child for child in children if child is not buffers]
        for base in cls.__mro__:
            slots = vars(base).get("__slots__", ())
            for name in [slots] if isinstance(slots, str) else slots:
                if not name.startswith("__"):
                    children.append(self._record_attribute(value, name))
        return [*children, cls]

    def _record_class(self, cls: type) -> list[Any]:
        """Record the data attributes of a class of the user's, and return all of its members."""
        if not is_user_defined(cls):
            return []
        members = {name: m for name, m in vars(cls).items() if not name.startswith("_abc")}
        for name, member in members.items():
            if not (name.startswith("__") or hasattr(type(member), "__get__")):
                self._record_attribute(cls, name)
        methods = (m for name, m in members.items() if not name.startswith("__") or callable(m))
        return [*methods, *cls.__bases__]

    def _record_attribute(self, owner: Any, name: str) -> Any:
        """Record an attribute that is not in a plain `__dict__`, and return its value."""
        before = _attribute(owner, name)

        def undo() -> None:
            if _attribute(owner, name) is not before:
                if before is _MISSING:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

        self._undo.append(undo)
        return before

    def _record_function(self, function: FunctionType) -> list[Any]:
        """Record the variables of a function of the user's, and return their values.

        A library's function may wrap the user's, which its closure then holds.
        """
        cells = function.__closure__ or ()
        if not is_users_code(function):
            held = (_attribute(cell, "cell_contents") for cell in cells)
            return [value for value in held if callable(value) or is_model_or_callback(value)]
        names, namespace = referenced_names(function.__code__), function.__globals__
        for cell in cells:
            self._record_attribute(cell, "cell_contents")
        before = {name: namespace.get(name, _MISSING) for name in names}
        self._undo.append(functools.partial(_reset_globals, namespace, before))
        return [vars(function), *referenced_objects(function, names)]

    def _record_cache(self, cached: Any) -> list[Any]:
        """Record a `functools.cache` of the user's, which can only be emptied as a whole."""
        function = cached.__wrapped__
        if type(function) is FunctionType and is_users_code(function):
            if not cached.cache_info().currsize:
                self._undo.append(cached.cache_clear)
            elif inspect.signature(function).parameters:  # It may gain entries.
                self.irreversible.append(cached)
        return [function]

    def _copy_arrays(self) -> None:
        """Copy the plain arrays and tensors that fit. Small ones go first, as data is larger."""
        bytes_left = _COPIED_BYTES
        for array in sorted(filter(_is_plain, self._arrays), key=attrgetter("nbytes")):
            if array.nbytes <= min(_ARRAY_BYTES, bytes_left):
                bytes_left -= array.nbytes
                self._record_array(array)
            elif isinstance(array, torch.Tensor):
                self.large_tensors.append(array)

    def _record_array(self, array: Any) -> None:
        """Copy a plain array or tensor."""
        if type(array) is np.ndarray:
            self._undo.append(functools.partial(_refill_array, array, array.copy()))
        else:
            values = array.detach().clone()
            self._undo.append(functools.partial(_refill_tensor, array, values, array._version))

    def _record_file(self, file: Any) -> None:
        """Record the position in a file that is only read. What is written cannot be undone."""
        if file.closed or any(file is s for s in (sys.stdout, sys.stderr)):
            return
        with contextlib.suppress(OSError):
            if file.seekable() and not file.writable():
                position = file.tell()
                self._undo.append(lambda: file.closed or file.seek(position))
                return
        self.irreversible.append(file)


def _library_depth(value: Any, depth: int) -> int:
    """Return how many of the libraries' objects in a row lead to `value`, itself included."""
    cls = type(value)
    module = str(cls.__module__)
    if module in ("builtins", "collections", "functools") or module.startswith(_ADAPTERS):
        return depth
    is_own = issubclass(cls, torch.utils.data.Dataset) or is_model_or_callback(value)
    return 0 if is_own or is_user_defined(cls) else depth + 1


def _is_plain(array: Any) -> bool:
    """Return whether an array or a tensor is dense, and can be copied and written to."""
    if type(array) is np.ndarray:
        return array.flags.writeable and not array.dtype.hasobject
    is_dense = type(array) is torch.Tensor and array.layout == torch.strided
    if not is_dense or array.is_meta or array.is_nested or array.is_inference():
        return False
    try:  # FSDP frees the storage of gathered weights, and reading a view of one would crash.
        return bool(array.untyped_storage().nbytes())
    except RuntimeError:  # A tensor that was kept from inside vmap has no storage.
        return False


def _is_irreversible(value: Any) -> bool:
    """Return whether using the object has effects that restoring its attributes would not undo."""
    cls = type(value)
    module = str(cls.__module__)
    if module.partition(".")[0] in _OUTSIDE_PACKAGES:
        return not module.endswith((".context", ".synchronize"))
    if module in ("threading", "ray.actor"):
        return cls.__name__ in ("Thread", "ActorHandle")
    # A `DataLoader` starts its persistent iterator anew. A Python object's state is in attributes.
    is_iterator = issubclass(cls, Iterator) and not module.startswith("torch.")
    return is_iterator and attributes_of(value) is None


def _is_entered(value: Any) -> bool:
    """Return whether the object's state may be the user's, and not the machinery's."""
    cls = type(value)
    module = str(cls.__module__)
    if issubclass(cls, ModuleType | CellType) or module == "threading":
        return False
    data_types = (torch.utils.data.DataLoader, torch.utils.data.Sampler)
    if is_model_or_callback(value) or issubclass(cls, data_types):
        return True
    return module.startswith(_ENTERED_MODULES) or module.partition(".")[0] not in _IGNORED_PACKAGES


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute of a class, a slot or a closure's cell, or `_MISSING` if it is unset."""
    if isinstance(owner, type):
        return vars(owner).get(name, _MISSING)
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return _MISSING


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Return whether two equally long sequences hold the very same objects."""
    return all(map(is_, first, second))


def _refill(container: Any, items: list[Any]) -> None:
    """Give a list, a deque or a set its earlier items, if they have changed."""
    if len(container) != len(items) or not _are_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    """Give a dict its earlier items, if they have changed."""
    now = chain.from_iterable(dict.items(container))
    if dict.__len__(container) != len(items) or not _are_same(now, chain.from_iterable(items)):
        container.clear()
        for key, item in items:
            container[key] = item


def _refill_array(array: np.ndarray, values: np.ndarray) -> None:
    """Give an array its earlier values, if they have changed."""
    if array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def _refill_tensor(tensor: torch.Tensor, values: torch.Tensor, version: int) -> None:
    """Give a tensor its earlier values, if they have changed since it had that version."""
    if tensor._version != version and _is_plain(tensor) and not torch.equal(tensor, values):
        tensor.detach().copy_(values)


def _reset_globals(namespace: dict[str, Any], before: dict[str, Any]) -> None:
    """Bind a module's globals as they were `before`, where `_MISSING` stands for an unbound one."""
    for name, value in before.items():
        if value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value
