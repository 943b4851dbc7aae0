"""An imprint that also follows the closures and globals of the user's functions.

It lets a rehearsal, `find_lr` and `check` undo what they have done to the caller's objects, and
lets `check` name a cause. It stays in memory: no checkpoint and no resume uses it.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
from collections.abc import Collection, Iterator
from itertools import count
from operator import length_hint
from types import CellType, FunctionType
from typing import Any

from raytrainer.introspection.object_graph import names_in
from raytrainer.introspection.object_snapshot import ObjectSnapshot, ValueSnapshot, is_users
from raytrainer.introspection.value_state import digest


class CodeSnapshot(ObjectSnapshot):
    """Its digests are equal for equal values, text included."""

    def enter_function(self, path: str, function: FunctionType, depth: int) -> None:
        code, names = function.__code__, names_in(function.__code__)
        self.sees_training |= "context" in names
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self.note(path, _Cells(dict(cells)), code.co_freevars, depth)
        self.note(f"{path}.<global>", function.__globals__, sorted(names), depth)
        self.note(f"{path}.<attribute>", vars(function), list(vars(function)), depth)
        self.follow(f"{path}.<default>", function.__defaults__, depth)

    def enter_object(self, path: str, value: Any, depth: int) -> None:
        super().enter_object(path, value, depth)
        for name in ("__iter__", "__next__", "__call__"):
            self.follow(f"{path}.{name}", getattr(type(value), name, None), depth)

    def see(self, path: str, value: Any) -> None:
        self.seen[path] = ValueSnapshot.of(value, digest(_progress(value, 4)))

    def label(self, key: Any, index: int) -> str:
        return repr(key)


def code_of(parts: Collection[Any]) -> list[Any]:
    """Return the user's own functions among `parts`, and their own classes with the methods."""
    kinds = dict.fromkeys(kind for part in parts for kind in type(part).__mro__ if is_users(kind))
    methods = (each for kind in kinds for each in vars(kind).values())
    return list(filter(is_users, (*parts, *kinds, *methods)))


class _Cells:
    """A closure's variables, as a dict would offer them."""

    def __init__(self, cells: dict[str, CellType]) -> None:
        self._cells = cells

    def get(self, name: str, default: Any = None) -> Any:
        with contextlib.suppress(KeyError, ValueError):  # It is not bound yet.
            return self._cells[name].cell_contents
        return default

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value


def _progress(value: Any, depth: int) -> Any:
    """Describe how far an iterator has got. Any other value is returned as it is."""
    if not depth or not isinstance(value, Iterator):
        return value
    if type(value) is count:
        return repr(value)
    if inspect.isgenerator(value):
        variables = inspect.getgeneratorlocals(value).values()
        return inspect.getgeneratorstate(value), [digest(each, 0) for each in variables]
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # Closed, or a pipe.
            return value.readable() and getattr(value, "buffer", value).tell()
        return None
    own = getattr(value, "__dict__", None)
    held = gc.get_referents(value) if own is None else own.values()
    counts = [len(each) for each in held if type(each) is list]
    counts += [each for each in held if type(each) is int and abs(each) < 1 << 31]  # No seeds.
    inner = [_progress(each, depth - 1) for each in held if isinstance(each, Iterator)]
    return repr((type(value).__name__, length_hint(value), counts, inner))
