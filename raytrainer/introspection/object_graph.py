"""Walks the objects that one of the user's objects holds, without running any of their code."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from raytrainer.utils.machine import is_users_file

Path = tuple[Any, ...]  # Attribute names, keys and indices. `None` stands for any other link.

SHORT = 64  # A longer container may hold samples, and only its parts are followed.
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (str, bytes, int, float, type(None), np.generic, np.ndarray, torch.Tensor, ModuleType)
_PARTS = (Dataset, *GENERATORS)
_SEQUENCES = (list, tuple, deque)
_INFRASTRUCTURE = frozenset({"logging", "threading", "multiprocessing", "concurrent", "ray"})


def reachable(
    root: Any, *, code: bool = False, skip: tuple[type, ...] = (), seen: set[int] | None = None
) -> Iterator[tuple[Path, Any]]:
    """Yield `root` and what it holds, nearest first, each once and with the path that leads to it.

    It follows attributes, containers, partials and bound methods. With `code` it also follows the
    closures, defaults and globals of the user's own functions and methods. Instances of `skip` are
    left out, and so are the objects whose ids are in `seen`, to which it adds.
    """
    seen = set() if seen is None else seen
    queue: deque[tuple[Path, Any]] = deque([((), root)])
    leaves = _LEAVES + skip
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        for key, held in _links(value, code):
            no_hooks = type(held) is OrderedDict and not held  # A module has a dozen of those.
            if not (no_hooks or issubclass(type(held), leaves)):
                queue.append(((*path, key), held))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return an instance's own `__dict__`, without asking its `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def _links(value: Any, code: bool) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, _LEAVES) or str(kind.__module__).partition(".")[0] in _INFRASTRUCTURE:
        return
    if issubclass(kind, dict):
        yield from _parts(dict.items(value), dict.__len__(value))
    elif base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        yield from _parts(enumerate(base.__iter__(value)), base.__len__(value))
    yield from (attributes_of(value) or {}).items()
    yield from ((None, held) for held in _others(value, code))


def _parts(items: Any, length: int) -> Iterator[tuple[Any, Any]]:
    """Yield the items of a short container, or a long one's callables, data sets and generators."""
    others = 0
    for key, item in items:
        if length <= SHORT or callable(item) or issubclass(type(item), _PARTS):
            yield key, item
        elif (others := others + 1) > SHORT:
            return


def _others(value: Any, code: bool) -> Iterator[Any]:
    """Yield what an object holds outside its `__dict__` and its items."""
    kind = type(value)
    if issubclass(kind, type):
        yield from _of_class(value, code)
    elif kind is FunctionType:
        if code and _is_users_code(value):
            yield from named_by(value, names_in(value.__code__))
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is BuiltinMethodType:
        yield value.__self__
    elif kind in (staticmethod, classmethod, property):
        yield value.fget if kind is property else value.__func__
    elif issubclass(kind, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind.__module__ != "builtins":
        for slot in _slots(kind):
            with contextlib.suppress(AttributeError):  # It is not set.
                yield slot.__get__(value)
        yield kind


def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def _of_class(kind: type, code: bool) -> Iterator[Any]:
    methods = code and not _is_installed(sys.modules.get(kind.__module__))
    for name, held in vars(kind).items():
        if methods if hasattr(type(held), "__get__") else not str(name).startswith("__"):
            yield held
    yield from (base for base in kind.__bases__ if base.__module__ != "builtins")


def named_by(function: FunctionType, globals_: Iterable[str]) -> Iterator[Any]:
    """Yield its defaults, its closure's objects, these globals, and what it names in modules."""
    names = sorted(names_in(function.__code__))
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not bound yet.
            held.append(cell.cell_contents)
    for value in held + _named(function.__globals__, sorted(globals_)):
        if type(value) is ModuleType and not _is_installed(value):
            yield from _named(vars(value), names)
        yield value


def _named(namespace: Mapping[str, Any], names: list[str]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def names_in(code: CodeType) -> set[str]:
    """Return the names of the globals and attributes that it uses."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_users_code(function: FunctionType) -> bool:
    ours = str(function.__module__).startswith("raytrainer.")
    return not ours and is_users_file(function.__code__.co_filename)


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and not is_users_file(file)
