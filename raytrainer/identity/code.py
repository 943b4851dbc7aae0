"""Describe the user's code, with the functions, numbers and objects that it refers to."""

from __future__ import annotations

import contextlib
import enum
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import data as td

from raytrainer.identity import bytecode
from raytrainer.identity.facts import Facts, digest, is_path, summary
from raytrainer.machine import is_users_file
from raytrainer.redaction import redact_all

Path = tuple[str, ...]

_DEPTH = 16
_ITEMS = 64  # Of a container, which are followed one by one.
_VALUES = 500_000  # The most that one description looks at.
_DEVICE = re.compile(r"(?:cpu|cuda|mps|xpu)(?::\d+)?")
# These say where the code runs, or how its weights begin. They do not say what it computes.
_INCIDENTAL = re.compile(
    r"(?:.*_)?(?:device|version|pid|name_or_path)|training|world_size|local_rank|inplace"
    r"|use_cache|architectures"
)
_NO_COMPUTATION = re.compile(r"__(?!call__).*|.*(?:init|reset|repr|state_dict).*")
_DATA = (td.Dataset, td.DataLoader, td.Sampler)


@dataclass
class _Owner:
    """An object whose attributes or keys are followed, as far as the code names them."""

    path: Path
    members: Mapping[Any, Any]
    tensors: bool
    always: set[str] = field(default_factory=set)
    followed: set[Any] = field(default_factory=set)
    by_words: bool = True
    whole: bool = False  # If the code names none of its keys, it uses all.

    def unfollowed(self, words: set[str], whole: bool) -> set[Any]:
        if whole:
            return set(self.members) if self.whole and not self.followed else set()
        wanted = self.always | words if self.by_words else self.always
        few = self.members if len(self.members) < len(wanted) else wanted
        return {name for name in few if name in wanted and name in self.members} - self.followed


class CodeDescription:
    """Collect facts about functions and models, by following what they refer to.

    A library's code is known by its name alone, so that it may be upgraded. Paths, devices,
    secrets, data sets, and variables that the code itself modifies are left out. Text is stored
    only as a digest.

    Args:
        packages: Their code counts as the user's own, even where it is installed.
        words: Attributes to follow although no code of the user's names them.
    """

    def __init__(self, packages: Iterable[str], words: Iterable[str]) -> None:
        self._facts: dict[Path, list[Any]] = {}
        self._readings: dict[CodeType, bytecode.Reading] = {}
        self._seen: dict[int, Any] = {}
        self._owners: list[_Owner] = []
        self._words, self._modified = {"forward", "__call__", *words}, set[str]()
        self._packages = {"__main__", *packages} - {"raytrainer", "torch", "builtins"}
        self._arguments: dict[type, set[str]] = {}
        self._room = _VALUES

    def add(self, name: str, value: Any) -> None:
        """Describe a function, or any other value, under this name."""
        self._add((name,), value, tensors=True)

    def add_model(self, model: nn.Module) -> None:
        """Describe each module's code and settings under its class's name, but no weights."""
        self._seen |= {id(each): each for each in (*model.parameters(), *model.buffers())}
        modules = [each for each in model.modules() if self._is_new(each)]
        for module in (each for each in modules if not hasattr(each, "_orig_mod")):
            self._add_object((type(module).__name__,), module, tensors=False)

    def facts(self) -> Facts:
        while self._follow(whole=False) or self._follow(whole=True):
            pass
        return {
            ".".join(path).replace(".[", "["): _combined(values)
            for path, values in self._facts.items()
            if self._modified.isdisjoint(path[1:])
        }

    def _follow(self, whole: bool) -> bool:
        """Follow the members that the code read so far names. Return whether there were any."""
        found = False
        for owner in list(self._owners):
            with contextlib.suppress(Exception):  # A mapping may be closed, or lack a value.
                for name in sorted(owner.unfollowed(self._words, whole), key=str):
                    found = True
                    owner.followed.add(name)
                    shown = name if name in self._words or name in owner.always else "[...]"
                    self._add((*owner.path, shown), owner.members[name], owner.tensors)
        return found

    def _note(self, path: Path, fact: Any) -> None:
        self._facts.setdefault(path, []).append(fact)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _is_users(self, value: Any) -> bool:
        if (package := _package(value)) in self._packages or package == "raytrainer":
            return package != "raytrainer"
        if isinstance(value, FunctionType):
            return is_users_file(value.__code__.co_filename)
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        file = vars(module).get("__file__") if module else ""  # Without one, it was sent by value.
        return file is not None and is_users_file(file)

    def _add(self, path: Path, value: Any, tensors: bool) -> None:
        self._room -= 1
        if self._room >= 0 and len(path) <= _DEPTH and not _INCIDENTAL.fullmatch(path[-1]):
            # The user's object may raise at any look, as a dead proxy does. Then it is unknown.
            with contextlib.suppress(Exception):
                self._add_by_type(path, value, tensors)

    def _add_by_type(self, path: Path, value: Any, tensors: bool) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype):
            self._add_scalar(path, value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            if tensors and id(value) not in self._seen and not isinstance(value, nn.Parameter):
                self._note(path, summary([value]))
        elif isinstance(value, FunctionType):
            self._add_function(path, value, tensors)
        elif isinstance(value, BuiltinFunctionType):
            self._note(path, {"name": value.__name__})
        elif isinstance(value, MethodType):
            self._add(path, value.__func__, tensors)
            self._add((*path, "self"), value.__self__, tensors)
        elif isinstance(value, staticmethod | classmethod):
            self._add(path, value.__func__, tensors)
        elif isinstance(value, property):
            self._add(path, value.fget, tensors)
        elif isinstance(value, partial):
            self._add(path, value.func, tensors)
            self._add((*path, "arguments"), value.args, tensors)
            self._note((*path, "keywords"), digest(sorted(value.keywords)))
            for name, argument in value.keywords.items():
                self._add((*path, name), argument, tensors)
        elif isinstance(value, list | tuple | set | frozenset | range):
            self._add_items(path, value, tensors)
        elif not isinstance(value, (*_DATA, torch.device)):
            self._add_other(path, value, tensors)

    def _add_scalar(self, path: Path, value: Any) -> None:
        named = {path[-1]: value}
        if isinstance(value, enum.Enum | torch.dtype) or value is None:
            self._note(path, str(value))
        elif redact_all(named) != named and value == value:
            pass  # A secret may be replaced at any time.
        elif isinstance(value, str):
            if not (is_path(value) or _DEVICE.fullmatch(value)):
                self._note(path, digest(value))
        else:
            self._note(path, value if abs(value) < 1e300 else str(value))

    def _add_items(self, path: Path, items: Any, tensors: bool) -> None:
        if hasattr(items, "_fields"):
            self._owners.append(_Owner(path, items._asdict(), tensors, whole=True))
            return
        self._note((*path, "length"), len(items))
        if isinstance(items, set | frozenset):
            items = sorted((each for each in items if type(each) in (int, float, str)), key=repr)
        if len(items) <= _ITEMS:
            for index, item in enumerate(items):
                self._add((*path, f"[{index}]"), item, tensors)
        else:
            sampled = items[:: len(items) // 4096 + 1]
            self._note(path, summary(each for each in sampled if type(each) in (int, float)))

    def _add_function(self, path: Path, function: FunctionType, tensors: bool) -> None:
        code = function.__code__
        wrapped = getattr(function, "__wrapped__", None)
        if wrapped is not None and not is_users_file(code.co_filename):
            self._add(path, wrapped, tensors)  # Such as under `torch.no_grad()`.
            return
        if not self._is_users(function):
            self._note(path, {"name": function.__name__})
            return
        reading = self._readings.get(code) or self._readings.setdefault(code, bytecode.read(code))
        self._note(path, reading.digests | {"name": function.__name__})
        if not self._is_new(function):
            return
        self._words |= reading.words
        self._modified |= reading.modified
        for name, value in _bound_values(function, reading.variables):
            self._add((*path, name), value, tensors)

    def _add_other(self, path: Path, value: Any, tensors: bool) -> None:
        if isinstance(value, ModuleType | type):
            self._note(path, value.__name__.rpartition(".")[2])
            if self._is_users(value) and not (isinstance(value, type) and issubclass(value, _DATA)):
                self._add_namespace(path, value, tensors)
        elif isinstance(value, Mapping):
            if self._is_new(value):
                whole = isinstance(value, dict) and len(value) <= _ITEMS
                self._owners.append(_Owner(path, value, tensors, whole=whole))
        else:
            self._note(path, type(value).__name__)
            if isinstance(value, nn.Module):
                self._add_module(path, value, tensors)
            elif self._is_new(value):
                self._add_object(path, value, tensors)

    def _add_namespace(self, path: Path, owner: Any, tensors: bool) -> None:
        """Add a module or a class that the code names. It may build an instance of the class."""
        if isinstance(owner, type):
            self._add_classes(owner, tensors, {"__init__", "backward"})
        elif self._is_new(owner):
            self._owners.append(_Owner(path, vars(owner), tensors))

    def _add_module(self, path: Path, module: nn.Module, tensors: bool) -> None:
        """Add a module that is not the model, such as a loss with class weights."""
        if parts := [(name, each) for name, each in module.named_modules() if self._is_new(each)]:
            fixed = [*module.buffers(), *(p for p in module.parameters() if not p.requires_grad)]
            self._note((*path, "layers"), digest([type(each).__name__ for _, each in parts]))
            if tensors:
                self._note((*path, "tensors"), summary(t for t in fixed if id(t) not in self._seen))
            for name, each in parts:
                self._add_object((*path, type(each).__name__) if name else path, each, tensors)

    def _add_object(self, path: Path, value: Any, tensors: bool) -> None:
        kind, members = type(value), getattr(value, "__dict__", None)
        members = dict(members) if isinstance(members, dict) else {}
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            for name, slot in vars(base).items():
                if inspect.ismemberdescriptor(slot) and self._is_users(base):
                    members[name] = getattr(value, name, None)
        is_users = self._add_classes(kind, tensors, set())
        # A library's layer or loss is told by the arguments that it keeps.
        always = self._library_arguments(kind) if callable(value) or not tensors else set()
        by_words = is_users or not isinstance(value, nn.Module)
        self._owners.append(_Owner(path, members, tensors, always, by_words=by_words))

    def _add_classes(self, kind: type, tensors: bool, also: set[str]) -> bool:
        """Add the methods of the user's classes among the bases. Return whether there are any."""
        own = list(filter(self._is_users, kind.__mro__))
        libraries = [base for base in kind.__mro__ if base not in own]
        for base in filter(self._is_new, own):
            methods = (name for name in vars(base) if not _NO_COMPUTATION.fullmatch(name))
            overrides = {name for name in methods if any(name in vars(b) for b in libraries)}
            self._owners.append(_Owner((base.__name__,), vars(base), tensors, overrides | also))
        return bool(own)

    def _library_arguments(self, kind: type) -> set[str]:
        if kind not in self._arguments:
            bases = (base for base in kind.__mro__ if not self._is_users(base))
            inits = (inspect.unwrap(vars(base).get("__init__", len)) for base in bases)
            codes = (each.__code__ for each in inits if isinstance(each, FunctionType))
            names = (c.co_varnames[: c.co_argcount + c.co_kwonlyargcount] for c in codes)
            fields = getattr(kind, "__dataclass_fields__", ()) if not self._is_users(kind) else ()
            self._arguments[kind] = {"forward", *fields}.union(*names)
        return self._arguments[kind]


def code_facts(
    named: Mapping[str, Any], models: Iterable[nn.Module] = (), words: Iterable[str] = ()
) -> Facts:
    """Return the facts of some functions, and of the models that they are called with."""
    functions = (each.func if isinstance(each, partial) else each for each in named.values())
    description = CodeDescription(map(_package, filter(callable, functions)), words)
    for model in models:
        description.add_model(model)
    for name, value in named.items():
        description.add(name, value)
    return description.facts()


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _bound_values(function: FunctionType, variables: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield the function's default arguments, and those of `variables` that have a value."""
    code = function.__code__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name in sorted(variables - {"__class__"}):
        with contextlib.suppress(ValueError, KeyError):  # An empty cell, or a builtin.
            yield name, cells[name].cell_contents if name in cells else function.__globals__[name]


def _combined(values: list[Any]) -> Any:
    """Return one fact for a path that has many values, as an attribute of each layer does."""
    if all(value == values[0] for value in values):
        return values[0]
    tag = sys.implementation.cache_tag
    portable = [v.get("words", v.get("sha256", v)) if isinstance(v, dict) else v for v in values]
    return {tag: digest(values)["sha256"], "words": digest(portable)["sha256"]}
