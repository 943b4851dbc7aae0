"""Describe the user's code, with the functions, numbers and objects that it refers to."""

from __future__ import annotations

import contextlib
import enum
import importlib.util
import inspect
import os
import re
import sys
import time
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
from raytrainer.redaction import redact_all
from raytrainer.utils.machine import is_users_file

Path = tuple[str, ...]

_DEPTH = 16
_ITEMS = 64  # Of a container, which are followed one by one.
_KEYS = 4096  # Of a dict that is used whole.
_YEAR = 365 * 86400
_VALUES = 500_000  # The most that one description looks at.
_DEVICE = re.compile(r"(?:cpu|cuda|mps|xpu)(?::\d+)?")
# These say where the code runs, or how its weights begin. They do not say what it computes.
_INCIDENTAL = re.compile(
    r"(?:.*_)?(?:device|pid|name_or_path|(?:transformers|peft|torch)_version)|training|world_size|local_rank|inplace"
    r"|use_cache|architectures"
)
_NO_COMPUTATION = re.compile(r"__(?!call__).*|.*(?:init|reset|repr|state_dict).*")
_DATA = (td.Dataset, td.DataLoader, td.Sampler)


class _Member(str):
    """A step of a path that is an attribute or a key, and not a variable."""


@dataclass
class _Owner:
    """An object whose attributes or keys are followed, as far as the code names them."""

    path: Path
    members: Mapping[Any, Any]
    in_model: bool
    always: set[str] = field(default_factory=set)
    followed: set[Any] = field(default_factory=set)
    by_words: bool = True
    is_table: bool = False  # The code may use all its keys without naming them.

    def unfollowed(self, words: set[str], used_whole: set[str] | None) -> set[Any]:
        """Return the members that the code names or, given `used_whole`, the rest of a table."""
        if used_whole is not None:
            whole = self.is_table and (self.path[-1] in used_whole or not self.followed)
            return set(self.members) - self.followed if whole else set()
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
        self._readings: dict[CodeType, bytecode.BytecodeInfo] = {}
        self._seen: dict[int, Any] = {}
        self._owners: list[_Owner] = []
        self._read = bytecode.BytecodeInfo(
            {}, words={"forward", "__call__", *words}
        )  # Of all code.
        self._packages = {"__main__", *packages} - {"raytrainer", "torch", "builtins"}
        self._arguments: dict[type, set[str]] = {}
        self._room = _VALUES

    def add(self, name: str, value: Any) -> None:
        """Describe a function, or any other value, under this name."""
        self._add((name,), value, in_model=False)

    def add_model(self, model: nn.Module) -> None:
        """Describe each module's code and settings under its class's name, but no weights."""
        self._seen |= {id(each): each for each in (*model.parameters(), *model.buffers())}
        modules = [each for each in model.modules() if self._is_new(each)]
        for module in (each for each in modules if not hasattr(each, "_orig_mod")):
            path = (type(module).__name__,)
            self._add_object(path, module, in_model=True)
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            own = [
                hook for hook in hooks if isinstance(hook, FunctionType) and self._is_users(hook)
            ]
            self._add((*path, "hooks"), own, in_model=True)
            if path[0].endswith("Loss"):  # Its buffers, such as class weights, are settings.
                self._note((*path, "buffers"), summary(module.buffers(recurse=False)))

    def facts(self) -> Facts:
        while self._follow(None) or self._follow(self._read.used_whole):
            pass
        for owner in self._owners:
            if owner.is_table:  # A key that only one side has would not be compared.
                keys = map(str, owner.followed - self._read.modified_members)
                self._note((*owner.path, "[keys]"), digest(sorted(keys)))
        return {
            ".".join(path).replace(".[", "["): _combined(values)
            for path, values in self._facts.items()
            if not any(map(self._is_modified, path[1:]))
        }

    def _is_modified(self, name: str) -> bool:
        read = self._read
        return name in (read.modified_members if type(name) is _Member else read.modified_variables)

    def _follow(self, used_whole: set[str] | None) -> bool:
        """Follow the members that the code read so far uses. Return whether there were any."""
        found, words = False, self._read.words
        for owner in list(self._owners):
            with contextlib.suppress(Exception):  # A mapping may be closed, or lack a value.
                for name in sorted(owner.unfollowed(words, used_whole), key=str):
                    found = True
                    owner.followed.add(name)
                    if not (isinstance(name, str) and _is_left_out(name, owner.members[name])):
                        shown = name if name in words or name in owner.always else "[...]"
                        self._add(
                            (*owner.path, _Member(shown)), owner.members[name], owner.in_model
                        )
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

    def _add(self, path: Path, value: Any, in_model: bool) -> None:
        self._room -= 1
        if self._room >= 0 and len(path) <= _DEPTH and not _is_left_out(path[-1], value):
            # The user's object may raise at any look, as a dead proxy does. Then it is unknown.
            with contextlib.suppress(Exception):
                self._add_by_type(path, value, in_model)

    def _add_by_type(self, path: Path, value: Any, in_model: bool) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype):
            self._add_scalar(path, value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            if id(value) not in self._seen and not getattr(value, "requires_grad", False):
                self._note(path, summary([value]))
        elif isinstance(value, FunctionType):
            self._add_function(path, value, in_model)
        elif isinstance(value, BuiltinFunctionType):
            self._note(path, {"name": value.__name__})
        elif isinstance(value, MethodType):
            self._add(path, value.__func__, in_model)
            self._add((*path, "self"), value.__self__, in_model)
        elif isinstance(value, staticmethod | classmethod):
            self._add(path, value.__func__, in_model)
        elif isinstance(value, property):
            self._add(path, value.fget, in_model)
        elif isinstance(value, partial):
            self._add(path, value.func, in_model)
            self._add((*path, "arguments"), value.args, in_model)
            self._note((*path, "keywords"), digest(sorted(value.keywords)))
            for name, argument in value.keywords.items():
                self._add((*path, name), argument, in_model)
        elif isinstance(value, list | tuple | set | frozenset | range):
            self._add_items(path, value, in_model)
        elif not isinstance(value, (*_DATA, torch.device)):
            self._add_other(path, value, in_model)

    def _add_scalar(self, path: Path, value: Any) -> None:
        if isinstance(value, enum.Enum | torch.dtype) or value is None:
            self._note(path, str(value))
        elif isinstance(value, str):
            if not (is_path(value) or _DEVICE.fullmatch(value)):
                self._note(path, digest(value))
        elif not abs(value - time.time()) < _YEAR:  # Such as the time at which the script began.
            self._note(path, value if abs(value) < 1e300 else str(value))

    def _add_items(self, path: Path, items: Any, in_model: bool) -> None:
        if hasattr(items, "_fields"):
            self._owners.append(_Owner(path, items._asdict(), in_model, is_table=True))
            return
        if path[-1] not in self._read.indexed:  # A list with an item for each epoch may grow.
            self._note((*path, "length"), len(items))
        if isinstance(items, set | frozenset):
            items = sorted((each for each in items if type(each) in (int, float, str)), key=repr)
        if len(items) <= _ITEMS:
            for index, item in enumerate(items):
                self._add((*path, f"[{index}]"), item, in_model)
        else:
            sampled = items[:: len(items) // 4096 + 1]
            self._note(path, summary(each for each in sampled if type(each) in (int, float)))

    def _add_function(self, path: Path, function: FunctionType, in_model: bool) -> None:
        code = function.__code__
        wrapped = getattr(function, "__wrapped__", None)
        if wrapped is not None and not is_users_file(code.co_filename):
            self._add(path, wrapped, in_model)  # Such as under `torch.no_grad()`.
            return
        if not self._is_users(function):
            self._note(path, {"name": function.__name__})
            return
        reading = self._readings.get(code) or self._readings.setdefault(code, bytecode.read(code))
        self._note(path, reading.digests | {"name": function.__name__})
        if not self._is_new(function):
            return
        for kind in ("words", "used_whole", "indexed", "modified_variables", "modified_members"):
            getattr(self._read, kind).update(getattr(reading, kind))
        bound = _bound_values(function, reading.variables)
        for name, value in (*bound, *_imported(function, reading.imports)):
            self._add((*path, name), value, in_model)

    def _add_other(self, path: Path, value: Any, in_model: bool) -> None:
        if isinstance(value, ModuleType | type):
            self._note(path, value.__name__.rpartition(".")[2])
            if self._is_users(value) and not (isinstance(value, type) and issubclass(value, _DATA)):
                self._add_namespace(path, value, in_model)
        elif isinstance(value, torch.jit.ScriptFunction):
            self._note(path, digest(value.code))
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # Such as under `lru_cache`.
            self._add(path, value.__wrapped__, in_model)
        elif hasattr(type(value), "to_numpy") and getattr(value, "ndim", None) == 1:
            self._note(path, summary([value.to_numpy()]))
        elif isinstance(value, Mapping):
            if self._is_new(value):
                is_table = isinstance(value, dict) and len(value) <= _KEYS
                self._owners.append(_Owner(path, value, in_model, is_table=is_table))
        else:
            self._note(path, type(value).__name__)
            if isinstance(value, nn.Module):
                self._add_module(path, value, in_model)
            elif self._is_new(value):
                self._add_object(path, value, in_model)

    def _add_namespace(self, path: Path, owner: Any, in_model: bool) -> None:
        """Add a module or a class that the code names. It may build an instance of the class."""
        if isinstance(owner, type):
            self._add_classes(owner, in_model, {"__init__", "backward"})
        elif self._is_new(owner):
            self._owners.append(_Owner(path, vars(owner), in_model))

    def _add_module(self, path: Path, module: nn.Module, in_model: bool) -> None:
        """Add a module that is not the model, such as a loss with class weights."""
        if parts := [(name, each) for name, each in module.named_modules() if self._is_new(each)]:
            fixed = [*module.buffers(), *(p for p in module.parameters() if not p.requires_grad)]
            self._note((*path, "layers"), digest([type(each).__name__ for _, each in parts]))
            if not in_model:
                self._note((*path, "tensors"), summary(t for t in fixed if id(t) not in self._seen))
            for name, each in parts:
                self._add_object((*path, type(each).__name__) if name else path, each, in_model)

    def _add_object(self, path: Path, value: Any, in_model: bool) -> None:
        kind, members = type(value), getattr(value, "__dict__", None)
        members = dict(members) if isinstance(members, dict) else {}
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            for name, slot in vars(base).items():
                if inspect.ismemberdescriptor(slot) and self._is_users(base):
                    members[name] = getattr(value, name, None)
        is_users = self._add_classes(kind, in_model, set())
        # A library's layer or loss is told by the arguments that it keeps.
        always = self._library_arguments(kind) if callable(value) or in_model else set()
        by_words = is_users or not isinstance(value, nn.Module)
        self._owners.append(_Owner(path, members, in_model, always, by_words=by_words))

    def _add_classes(self, kind: type, in_model: bool, also: set[str]) -> bool:
        """Add the methods of the user's classes among the bases. Return whether there are any."""
        own = list(filter(self._is_users, kind.__mro__))
        libraries = [base for base in kind.__mro__ if base not in own]
        for base in filter(self._is_new, own):
            methods = (name for name in vars(base) if not _NO_COMPUTATION.fullmatch(name))
            overrides = {name for name in methods if any(name in vars(b) for b in libraries)}
            self._owners.append(_Owner((base.__name__,), vars(base), in_model, overrides | also))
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


def _is_left_out(name: str, value: Any) -> bool:
    """Return whether a value says where the code runs, or is a secret, which may be replaced."""
    is_secret = isinstance(value, str | int) and redact_all({name: value}) != {name: value}
    return is_secret or bool(_INCIDENTAL.fullmatch(name))


def _imported(function: FunctionType, imports: set[str]) -> Iterator[tuple[str, ModuleType]]:
    """Yield the user's own modules that the function imports when it runs."""
    for name in sorted(imports):
        with contextlib.suppress(Exception):  # Then the function fails, or does without.
            full = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            top: Any = importlib.util.find_spec(full.partition(".")[0])
            place = top.origin or next(iter(top.submodule_search_locations))
            if os.path.isabs(place) and is_users_file(place):
                yield full, importlib.import_module(full)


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
