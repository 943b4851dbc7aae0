"""Detects whether a sampler or an `IterableDataset` could keep state in closures or globals.

A checkpoint cannot hold such state, so a resume rebuilds it by reading the earlier epochs again.
The analysis goes by the names in the code and by the types of the objects that those names refer
to. It copies, compares and stores none of those objects.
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
from raytrainer.introspection.object_graph import referenced_names, referenced_objects
from raytrainer.introspection.object_snapshot import (
    is_model_or_callback,
    is_user_defined,
    may_decide_order,
)
from raytrainer.utils.seeding import GENERATOR_TYPES

_ENTRY_POINTS = frozenset({"__iter__", "__next__", "__call__", "set_epoch"})
_MUTABLE_TYPES = (list, dict, set, deque, bytearray, np.ndarray, torch.Tensor, SimpleNamespace)


class ExternalState:
    """Finds the state that the user's functions and classes reach through closures and globals.

    Attributes:
        may_keep_state: The code refers to something that can change, such as a list.
        keeps_state: The code refers to a random generator or an iterator, or assigns to a global
            or a nonlocal variable.
        references_training: The code refers to a model, a callback or raytrainer's `context()`.
        generators: The random generators that the code refers to.
    """

    def __init__(self, code: Iterable[Any] = ()) -> None:
        self.may_keep_state = self.keeps_state = self.references_training = False
        self.generators: list[Any] = []
        self._seen = set(map(id, global_generators()))
        code = list(code)
        functions = [item for item in code if not isinstance(item, type)]
        classes = [item for item in code if isinstance(item, type)]
        for function in functions + _reachable_methods(classes, functions):
            self._visit(function)
        self.may_keep_state |= self.keeps_state

    def _visit(self, value: Any) -> None:
        """Check an object that the user's code refers to for mutable state, recursively.

        The findings go into this instance's attributes, such as `may_keep_state`.
        """
        cls = type(value)
        if id(value) in self._seen or issubclass(cls, enum.Enum):
            return
        self._seen.add(id(value))
        children: Iterable[Any] = ()
        if cls is FunctionType:
            children = (
                self._scan_function(value) if is_user_defined(value) else vars(value).values()
            )
        elif cls in (MethodType, BuiltinMethodType):
            children = value.__self__, getattr(value, "__func__", None)
        elif issubclass(cls, functools.partial):
            children = value.func, *value.args, *value.keywords.values()
        elif issubclass(cls, tuple):
            children = value[:16]
        elif is_model_or_callback(value):
            self.references_training = True
        elif issubclass(cls, (*GENERATOR_TYPES, Iterator)):
            self.keeps_state = True
            self.generators += [value] * issubclass(cls, GENERATOR_TYPES)
        else:
            self.may_keep_state |= issubclass(cls, _MUTABLE_TYPES) or may_decide_order(value)
        for child in children:
            self._visit(child)

    def _scan_function(self, function: FunctionType) -> list[Any]:
        """Return the globals, closure values and defaults that a function refers to.

        Also record in this instance whether the function keeps state between calls, as by assigning
        to a global or a nonlocal variable, and whether it uses raytrainer's `context()`.
        """
        if str(function.__module__).startswith("raytrainer."):
            return []
        code, global_names = function.__code__, set()
        self.references_training |= "context" in referenced_names(code)
        self.may_keep_state |= bool(vars(function).keys() - {"__wrapped__"})
        for operation, name in _operations(code):
            sets_nonlocal = operation == "STORE_DEREF" and name in code.co_freevars
            self.keeps_state |= sets_nonlocal or operation == "STORE_GLOBAL"
            if operation == "LOAD_GLOBAL":
                global_names.add(name)
        return list(referenced_objects(function, global_names))


def _reachable_methods(classes: list[type], functions: list[FunctionType]) -> list[FunctionType]:
    """Return the user-written methods of `classes` that iterating over the data may call.

    The search starts from `__iter__`, `__next__`, `__call__`, `set_epoch` and the names used in
    `functions`, and adds each method whose name appears in a method found so far.
    """
    members = (
        pair for k in classes for b in k.__mro__ if is_user_defined(b) for pair in vars(b).items()
    )
    waiting = [(n, getattr(m, "__func__", getattr(m, "fget", m))) for n, m in members]
    waiting = [(name, method) for name, method in waiting if type(method) is FunctionType]
    names = set(_ENTRY_POINTS).union(*(referenced_names(f.__code__) for f in functions))
    methods = []
    while called := [method for name, method in waiting if name in names]:
        waiting = [(name, method) for name, method in waiting if name not in names]
        methods += called
        names = names.union(*(referenced_names(method.__code__) for method in called))
    return methods


def _operations(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the name and argument of each instruction, including those of nested functions."""
    yield from (
        (instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _operations(inner)
