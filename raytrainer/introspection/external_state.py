"""Tells whether a sampler's or a stream's code could remember outside its own attributes.

It goes by the names in the code and by the types of the objects that they stand for. It copies,
compares and stores none of those objects. Data that could remember is replayed at a resume.
"""

from __future__ import annotations

import dis
import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from raytrainer.introspection.generators import global_generators
from raytrainer.introspection.object_graph import GENERATORS, named_by, names_in
from raytrainer.introspection.object_snapshot import is_enterable, is_training, is_users

_ENTRIES = frozenset({"__iter__", "__next__", "__call__", "set_epoch"})
_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray, torch.Tensor, SimpleNamespace)


class ExternalState:
    """What `code`, a list of the user's functions and classes, names in closures and globals.

    Attributes:
        may_remember: It names something that can change, such as a list.
        remembers: It names a generator or an iterator, or assigns to a global or a nonlocal.
        sees_training: It names a model, a callback or the context.
        generators: The random generators that it names.
    """

    def __init__(self, code: Iterable[Any] = ()) -> None:
        self.may_remember = self.remembers = self.sees_training = False
        self.generators: list[Any] = []
        self._seen = set(map(id, global_generators()))
        code = list(code)
        functions = [each for each in code if not isinstance(each, type)]
        for function in functions + _methods([k for k in code if isinstance(k, type)], functions):
            self._visit(function)
        self.may_remember |= self.remembers

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, enum.Enum):
            return
        self._seen.add(id(value))
        held: Iterable[Any] = ()
        if kind is FunctionType:
            held = self._named_by(value) if is_users(value) else vars(value).values()
        elif kind in (MethodType, BuiltinMethodType):
            held = value.__self__, getattr(value, "__func__", None)
        elif issubclass(kind, functools.partial):
            held = value.func, *value.args, *value.keywords.values()
        elif issubclass(kind, tuple):
            held = value[:16]
        elif is_training(value):
            self.sees_training = True
        elif issubclass(kind, (*GENERATORS, Iterator)):
            self.remembers = True
            self.generators += [value] * issubclass(kind, GENERATORS)
        else:
            self.may_remember |= issubclass(kind, _MUTABLE) or is_enterable(value)
        for each in held:
            self._visit(each)

    def _named_by(self, function: FunctionType) -> list[Any]:
        if str(function.__module__).startswith("raytrainer."):
            return []
        code, loaded = function.__code__, set()
        self.sees_training |= "context" in names_in(code)
        self.may_remember |= bool(vars(function).keys() - {"__wrapped__"})
        for operation, name in _operations(code):
            nonlocal_ = operation == "STORE_DEREF" and name in code.co_freevars
            self.remembers |= nonlocal_ or operation == "STORE_GLOBAL"
            if operation == "LOAD_GLOBAL":
                loaded.add(name)
        return list(named_by(function, loaded))


def _methods(kinds: list[type], functions: list[FunctionType]) -> list[FunctionType]:
    """Return the methods that a pass may call: its entry points, and all that those name."""
    members = (pair for k in kinds for b in k.__mro__ if is_users(b) for pair in vars(b).items())
    waiting = [(n, getattr(m, "__func__", getattr(m, "fget", m))) for n, m in members]
    waiting = [(name, method) for name, method in waiting if type(method) is FunctionType]
    names, found = set(_ENTRIES).union(*(names_in(f.__code__) for f in functions)), []
    while called := [method for name, method in waiting if name in names]:
        waiting = [(name, method) for name, method in waiting if name not in names]
        found += called
        names = names.union(*(names_in(method.__code__) for method in called))
    return found


def _operations(code: CodeType) -> Iterator[tuple[str, Any]]:
    yield from ((each.opname, each.argval) for each in dis.get_instructions(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _operations(inner)
