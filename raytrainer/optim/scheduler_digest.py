"""Hashes a scheduler, to tell on resume whether its code or its settings were edited."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raytrainer.utils.machine import is_user_file

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_DEPTH = 12
_MAX_VALUES = 10_000
_SAMPLED = 256  # In a longer list, this many evenly spaced items stand for all.
_MAX_ELEMENTS = 1 << 24  # A larger table of rates is not hashed.


class SchedulerDigest(NamedTuple):
    """Holds one hash of an LR scheduler's attributes, and one of the user code that it calls."""

    attributes: str  # Covers what the scheduler holds itself.
    code: str  # Covers the user's functions in it, and the values that they name.


def digest_scheduler(scheduler: Any, optimizer: Any) -> SchedulerDigest:
    """Hash an LR scheduler's settings and code, so that a resume can tell if they were edited.

    Comments and line numbers are not hashed. Nor are the objects that a resume restores separately:
    the model, the optimizer, the callbacks and `context()`.
    """
    hashes = hashlib.sha256(), hashlib.sha256()
    excluded = (optimizer, optimizer.param_groups, *optimizer.param_groups)
    seen = {id(item): item for item in excluded}
    queue: deque[tuple[Any, Collection[str], int, bool]] = deque([(scheduler, (), 0, False)])
    for _ in range(_MAX_VALUES):
        if not queue:
            break
        value, names, depth, in_code = queue.popleft()
        in_code |= inspect.isroutine(value) or isinstance(value, functools.partial | type)
        hashes[in_code].update(_own_bytes(value) + b"\0")
        enters = depth < _MAX_DEPTH and id(value) not in seen and not _is_restored_by_run(value)
        if enters and (parts := list(_children(value, names))):
            seen[id(value)] = value
            queue += ((part, used, depth + 1, in_code) for part, used in parts)
    return SchedulerDigest(*(item.hexdigest()[:16] for item in hashes))


def _is_user_source(file: str) -> bool:
    """Return whether a source file is the user's own code, and not a library's.

    raytrainer counts as a library even when run from a checkout. Its modules' globals change as
    they are used, so hashing them would give unstable results.
    """
    return is_user_file(file) and not file.startswith(_PACKAGE_ROOT)


def _is_restored_by_run(value: Any) -> bool:
    """Return whether a value is a model, an optimizer, a callback or `context()`.

    A resume restores these objects separately, so they are left out of a scheduler's hash.
    """
    is_callback, is_context = hasattr(type(value), "on_step_end"), hasattr(type(value), "averaged")
    return is_callback or is_context or isinstance(value, nn.Module | torch.optim.Optimizer)


def _own_bytes(value: Any) -> bytes:
    """Return the bytes that represent `value` in a hash, ignoring any objects nested in it.

    These are the contents of a scalar, a string or a small array, or a code object's bytecode. Most
    other values are represented by their name or their type's name.
    """
    if value is None or isinstance(value, int | float | str | bytes | range | np.generic):
        return ascii(value).encode()
    if isinstance(value, CodeType):
        return value.co_code
    is_table = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
    if is_table and value.numel() <= _MAX_ELEMENTS and not value.is_complex():
        return bytes(value.detach().double().numpy().tobytes())
    if isinstance(value, np.ndarray) and value.size <= _MAX_ELEMENTS and not value.dtype.hasobject:
        return value.tobytes()
    if inspect.isfunction(value) and _is_user_source(value.__code__.co_filename):
        return b"function"  # Its code counts, and its name does not.
    named = value if inspect.isroutine(value) or isinstance(value, type) else type(value)
    return ascii(getattr(named, "__name__", "")).encode()


def _children(value: Any, names: Collection[str]) -> Iterator[tuple[Any, Collection[str]]]:
    """Yield the objects that `value` refers to, so that hashing a scheduler can recurse into them.

    Each item is `(object, names)`. `names` has the identifiers in the code of the function that led
    to the object. If the object is a config, say, only its attributes or keys with those names are
    hashed.
    """
    parts: list[Any] = []
    if isinstance(value, CodeType):
        parts = [*value.co_names, *value.co_consts]
    elif inspect.isfunction(value):
        code = value.__code__
        names = _names_in_code(code)
        parts = [value.__defaults__, value.__kwdefaults__, *_closure(value)]
        if _is_user_source(code.co_filename):
            parts += [
                code,
                *(value.__globals__[n] for n in sorted(names & value.__globals__.keys())),
            ]
    elif inspect.ismethod(value):
        parts, names = [value.__func__, value.__self__], ()
    elif isinstance(value, functools.partial):
        parts, names = [value.func, value.args, value.keywords], ()
    elif isinstance(value, list | tuple | deque):
        parts = [len(value), *list(value)[:: len(value) // _SAMPLED + 1]]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_own_bytes, value))
    elif isinstance(value, Mapping):
        parts = _entries(value, names)
    elif isinstance(value, ModuleType | type):
        file = getattr(value, "__file__", None)
        if isinstance(value, type) or (file and _is_user_source(file)):
            parts = [vars(value)[name] for name in sorted(names) if name in vars(value)]
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        methods = _user_methods(type(value))
        names = set(names).union(*(_names_in_code(member.__code__) for member in methods))
        # `_last_lr` is a result, not a setting.
        settings = {key: member for key, member in attributes.items() if key != "_last_lr"}
        is_scheduler = hasattr(type(value), "step")
        parts = [*_entries(settings, () if is_scheduler else names), *methods, type(value)]
    return ((part, names) for part in parts)


def _entries(mapping: Mapping[Any, Any], names: Collection[str]) -> list[Any]:
    """Return some of a mapping's keys and their values as one flat list, for hashing.

    The keys are those that are in `names`, or the mapping's first `_SAMPLED` keys if none is.
    """
    keys = [key for key in mapping if key in names] or list(islice(mapping, _SAMPLED))
    return [item for key in keys for item in (key, mapping[key])]


def _names_in_code(code: CodeType) -> set[str]:
    """Return the identifiers and string constants in a code object, nested functions included."""
    inner = (_names_in_code(const) for const in code.co_consts if isinstance(const, CodeType))
    strings = (const for const in code.co_consts if type(const) is str)
    return {*code.co_names, *strings}.union(*inner)


def _closure(function: Any) -> Iterator[Any]:
    """Yield the values of a function's bound closure variables."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It is not bound yet.
            continue


def _user_methods(kind: type) -> list[Any]:
    """Return the methods of a class and its bases that the user has written."""
    members = (member for base in kind.__mro__ for _, member in sorted(vars(base).items()))
    return [f for f in members if inspect.isfunction(f) and _is_user_source(f.__code__.co_filename)]
