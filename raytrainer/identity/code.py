"""Fingerprints the user's code, with the functions, numbers and objects that it refers to.

To "describe" a value is to record facts about it: values or digests, named by its dotted path, that
a resumed run compares with stored ones.
"""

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
from raytrainer.identity.comparison import Facts, digest, fingerprint_values, is_path
from raytrainer.redaction import redact_all
from raytrainer.utils.machine import is_user_file

Path = tuple[str, ...]

_MAX_DEPTH = 16
_MAX_ITEMS = 64  # A longer container is fingerprinted as a whole, and not item by item.
_MAX_TABLE_KEYS = 4096  # A larger dict is followed only by the keys that the code names.
_YEAR_SECONDS = 365 * 86400
_MAX_VALUES = 500_000  # One description looks at no more values than this.
_DEVICE = re.compile(r"(?:cpu|cuda|mps|xpu)(?::\d+)?")
# Values with these names say where the code runs or how its weights begin, not what it computes.
_INCIDENTAL = re.compile(
    r"(?:.*_)?(?:device|pid|name_or_path|(?:transformers|peft|torch)_version)"
    r"|training|world_size|local_rank|inplace|use_cache|architectures"
)
# Overriding a library's method with one of these names does not change what a model computes.
_NO_COMPUTATION = re.compile(r"__(?!call__).*|.*(?:init|reset|repr|state_dict).*")
_DATA_TYPES = (td.Dataset, td.DataLoader, td.Sampler)


class _MemberName(str):
    """Marks an element of a path as an attribute or a key, as opposed to a variable."""


@dataclass
class _MemberScope:
    """Tracks which attributes or keys of one object have been fingerprinted so far."""

    path: Path
    members: Mapping[Any, Any]
    in_model: bool
    always: set[str] = field(default_factory=set)  # These count even if no code names them.
    followed: set[Any] = field(default_factory=set)
    by_words: bool = True  # Whether to follow the members that the user's code names.
    is_table: bool = False  # The code may use all its keys without naming them.

    def unfollowed(self, words: set[str], used_whole: set[str] | None) -> set[Any]:
        """Return the object's attributes or keys that the code names, and that lack a fingerprint.

        Given `used_whole`, return instead the remaining keys of a dict that is used as a whole.
        """
        if used_whole is not None:
            is_used_whole = self.is_table and (self.path[-1] in used_whole or not self.followed)
            return set(self.members) - self.followed if is_used_whole else set()
        wanted = self.always | words if self.by_words else self.always
        candidates = self.members if len(self.members) < len(wanted) else wanted
        return {
            name for name in candidates if name in wanted and name in self.members
        } - self.followed


class CodeDescription:
    """Fingerprints the user's functions and models, and everything that they refer to.

    A library's code is known by its name alone, so that it may be upgraded. Paths, devices,
    secrets, datasets, and variables that the code itself modifies are left out. Text is stored only
    as a digest.

    Args:
        packages: Packages whose code counts as the user's own, even where it is installed.
        words: Attribute names to follow although none of the user's code names them.
    """

    def __init__(self, packages: Iterable[str], words: Iterable[str]) -> None:
        self._facts: dict[Path, list[Any]] = {}
        self._info_by_code: dict[CodeType, bytecode.BytecodeInfo] = {}
        self._seen: dict[int, Any] = {}
        self._scopes: list[_MemberScope] = []
        # This is the union over all functions that have been read so far.
        self._combined_info = bytecode.BytecodeInfo({}, words={"forward", "__call__", *words})
        self._packages = {"__main__", *packages} - {"raytrainer", "torch", "builtins"}
        self._arguments_by_class: dict[type, set[str]] = {}
        self._budget = _MAX_VALUES

    def add(self, name: str, value: Any) -> None:
        """Add a function, or any other value, to the fingerprint under this name."""
        self._add((name,), value, in_model=False)

    def add_model(self, model: nn.Module) -> None:
        """Fingerprint each module's code and settings under its class's name, but no weights."""
        self._seen |= {id(item): item for item in (*model.parameters(), *model.buffers())}
        modules = [item for item in model.modules() if self._visit_once(item)]
        for module in (item for item in modules if not hasattr(item, "_orig_mod")):
            path = (type(module).__name__,)
            self._add_object(path, module, in_model=True)
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            user_hooks = [
                hook
                for hook in hooks
                if isinstance(hook, FunctionType) and self._is_user_code(hook)
            ]
            self._add((*path, "hooks"), user_hooks, in_model=True)
            if path[0].endswith("Loss"):  # Its buffers, such as class weights, are settings.
                self._add_fact(
                    (*path, "buffers"), fingerprint_values(module.buffers(recurse=False))
                )

    def facts(self) -> Facts:
        """Follow all remaining references, and return each value or digest by its dotted path."""
        while self._follow_members(None) or self._follow_members(self._combined_info.used_whole):
            pass
        for scope in self._scopes:
            if scope.is_table:  # A key that only one side has would not be compared.
                keys = map(str, scope.followed - self._combined_info.modified_members)
                self._add_fact((*scope.path, "[keys]"), digest(sorted(keys)))
        return {
            ".".join(path).replace(".[", "["): _combine_facts(values)
            for path, values in self._facts.items()
            if not any(map(self._is_modified, path[1:]))
        }

    def _is_modified(self, name: str) -> bool:
        """Return whether the code changes this variable or member, which makes it state."""
        info = self._combined_info
        return name in (
            info.modified_members if type(name) is _MemberName else info.modified_variables
        )

    def _follow_members(self, used_whole: set[str] | None) -> bool:
        """Fingerprint the attributes and keys that the code uses. Return whether any was new."""
        followed_any, words = False, self._combined_info.words
        for scope in list(self._scopes):
            with contextlib.suppress(Exception):  # A mapping may be closed, or lack a value.
                for name in sorted(scope.unfollowed(words, used_whole), key=str):
                    followed_any = True
                    scope.followed.add(name)
                    if not (isinstance(name, str) and _is_left_out(name, scope.members[name])):
                        shown = name if name in words or name in scope.always else "[...]"
                        self._add(
                            (*scope.path, _MemberName(shown)), scope.members[name], scope.in_model
                        )
        return followed_any

    def _add_fact(self, path: Path, fact: Any) -> None:
        """Record a value or a digest under a dotted path, which may get several."""
        self._facts.setdefault(path, []).append(fact)

    def _visit_once(self, value: Any) -> bool:
        """Mark an object as visited, and return whether this is its first visit."""
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _is_user_code(self, value: Any) -> bool:
        """Return whether a function, a class or a module is the user's own code."""
        if (package := _package_name(value)) in self._packages or package == "raytrainer":
            return package != "raytrainer"
        if isinstance(value, FunctionType):
            return is_user_file(value.__code__.co_filename)
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        # A class whose module is not imported here was pickled by value, so it is the user's.
        file = vars(module).get("__file__") if module else ""
        return file is not None and is_user_file(file)

    def _add(self, path: Path, value: Any, in_model: bool) -> None:
        """Fingerprint any value, unless it is ignored, too deep or beyond `_MAX_VALUES`."""
        self._budget -= 1
        if self._budget >= 0 and len(path) <= _MAX_DEPTH and not _is_left_out(path[-1], value):
            # Any access to a user's object may raise, as with a dead proxy. Its facts stay unknown.
            with contextlib.suppress(Exception):
                self._add_by_type(path, value, in_model)

    def _add_by_type(self, path: Path, value: Any, in_model: bool) -> None:
        """Fingerprint a value according to its type: scalar, tensor, function and so on."""
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype):
            self._add_scalar(path, value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            if id(value) not in self._seen and not getattr(value, "requires_grad", False):
                self._add_fact(path, fingerprint_values([value]))
        elif isinstance(value, FunctionType):
            self._add_function(path, value, in_model)
        elif isinstance(value, BuiltinFunctionType):
            self._add_fact(path, {"name": value.__name__})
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
            self._add_fact((*path, "keywords"), digest(sorted(value.keywords)))
            for name, argument in value.keywords.items():
                self._add((*path, name), argument, in_model)
        elif isinstance(value, list | tuple | set | frozenset | range):
            self._add_items(path, value, in_model)
        elif not isinstance(value, (*_DATA_TYPES, torch.device)):
            self._add_other(path, value, in_model)

    def _add_scalar(self, path: Path, value: Any) -> None:
        """Add a scalar to the fingerprint, unless it is a path, a device or a recent timestamp."""
        if isinstance(value, enum.Enum | torch.dtype) or value is None:
            self._add_fact(path, str(value))
        elif isinstance(value, str):
            if not (is_path(value) or _DEVICE.fullmatch(value)):
                self._add_fact(path, digest(value))
        elif not abs(value - time.time()) < _YEAR_SECONDS:  # Timestamps differ between runs.
            self._add_fact(path, value if abs(value) < 1e300 else str(value))

    def _add_items(self, path: Path, items: Any, in_model: bool) -> None:
        """Fingerprint a sequence or a set: item by item if it is short, and else by its numbers."""
        if hasattr(items, "_fields"):
            self._scopes.append(_MemberScope(path, items._asdict(), in_model, is_table=True))
            return
        # The length of an indexed list is left out, since one with an item for each epoch may grow.
        if path[-1] not in self._combined_info.indexed:
            self._add_fact((*path, "length"), len(items))
        if isinstance(items, set | frozenset):
            items = sorted((item for item in items if type(item) in (int, float, str)), key=repr)
        if len(items) <= _MAX_ITEMS:
            for index, item in enumerate(items):
                self._add((*path, f"[{index}]"), item, in_model)
        else:
            sampled = items[:: len(items) // 4096 + 1]
            self._add_fact(
                path, fingerprint_values(item for item in sampled if type(item) in (int, float))
            )

    def _add_function(self, path: Path, function: FunctionType, in_model: bool) -> None:
        """Fingerprint a user's function by its bytecode and references, and a library's by name."""
        code = function.__code__
        wrapped = getattr(function, "__wrapped__", None)
        if wrapped is not None and not is_user_file(code.co_filename):
            self._add(path, wrapped, in_model)  # A decorator such as `torch.no_grad()` wraps it.
            return
        if not self._is_user_code(function):
            self._add_fact(path, {"name": function.__name__})
            return
        info = self._info_by_code.get(code) or self._info_by_code.setdefault(
            code, bytecode.analyze(code)
        )
        self._add_fact(path, info.digests | {"name": function.__name__})
        if not self._visit_once(function):
            return
        for field_name in (
            "words",
            "used_whole",
            "indexed",
            "modified_variables",
            "modified_members",
        ):
            getattr(self._combined_info, field_name).update(getattr(info, field_name))
        bound = _bound_values(function, info.variables)
        for name, value in (*bound, *_imported_modules(function, info.imports)):
            self._add((*path, name), value, in_model)

    def _add_other(self, path: Path, value: Any, in_model: bool) -> None:
        """Fingerprint a Python module, a class, a wrapped function, a mapping or another object."""
        if isinstance(value, ModuleType | type):
            self._add_fact(path, value.__name__.rpartition(".")[2])
            if self._is_user_code(value) and not (
                isinstance(value, type) and issubclass(value, _DATA_TYPES)
            ):
                self._add_namespace(path, value, in_model)
        elif isinstance(value, torch.jit.ScriptFunction):
            self._add_fact(path, digest(value.code))
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # `lru_cache` does this, for example.
            self._add(path, value.__wrapped__, in_model)
        elif hasattr(type(value), "to_numpy") and getattr(value, "ndim", None) == 1:
            self._add_fact(path, fingerprint_values([value.to_numpy()]))
        elif isinstance(value, Mapping):
            if self._visit_once(value):
                is_table = isinstance(value, dict) and len(value) <= _MAX_TABLE_KEYS
                self._scopes.append(_MemberScope(path, value, in_model, is_table=is_table))
        else:
            self._add_fact(path, type(value).__name__)
            if isinstance(value, nn.Module):
                self._add_module(path, value, in_model)
            elif self._visit_once(value):
                self._add_object(path, value, in_model)

    def _add_namespace(self, path: Path, owner: Any, in_model: bool) -> None:
        """Queue the members of a user's Python module or class for fingerprinting."""
        if isinstance(owner, type):
            self._add_classes(owner, in_model, {"__init__", "backward"})
        elif self._visit_once(owner):
            self._scopes.append(_MemberScope(path, vars(owner), in_model))

    def _add_module(self, path: Path, module: nn.Module, in_model: bool) -> None:
        """Fingerprint an `nn.Module` that is not the model, such as a loss with class weights."""
        if parts := [
            (name, layer) for name, layer in module.named_modules() if self._visit_once(layer)
        ]:
            fixed = [*module.buffers(), *(p for p in module.parameters() if not p.requires_grad)]
            self._add_fact((*path, "layers"), digest([type(layer).__name__ for _, layer in parts]))
            if not in_model:
                self._add_fact(
                    (*path, "tensors"),
                    fingerprint_values(t for t in fixed if id(t) not in self._seen),
                )
            for name, layer in parts:
                self._add_object((*path, type(layer).__name__) if name else path, layer, in_model)

    def _add_object(self, path: Path, value: Any, in_model: bool) -> None:
        """Queue an object's attributes and methods, to be fingerprinted if the code names them."""
        cls, members = type(value), getattr(value, "__dict__", None)
        members = dict(members) if isinstance(members, dict) else {}
        for base in cls.__mro__ if hasattr(cls, "__slots__") else ():
            for name, slot in vars(base).items():
                if inspect.ismemberdescriptor(slot) and self._is_user_code(base):
                    members[name] = getattr(value, name, None)
        is_users = self._add_classes(cls, in_model, set())
        # A library's layer or loss is identified by the constructor arguments that it keeps.
        always = self._library_arguments(cls) if callable(value) or in_model else set()
        by_words = is_users or not isinstance(value, nn.Module)
        self._scopes.append(_MemberScope(path, members, in_model, always, by_words=by_words))

    def _add_classes(self, cls: type, in_model: bool, extra_methods: set[str]) -> bool:
        """Queue the methods of a class's user-defined bases for fingerprinting.

        Return whether it has such a base.
        """
        user_bases = list(filter(self._is_user_code, cls.__mro__))
        library_bases = [base for base in cls.__mro__ if base not in user_bases]
        for base in filter(self._visit_once, user_bases):
            methods = (name for name in vars(base) if not _NO_COMPUTATION.fullmatch(name))
            overrides = {name for name in methods if any(name in vars(b) for b in library_bases)}
            self._scopes.append(
                _MemberScope((base.__name__,), vars(base), in_model, overrides | extra_methods)
            )
        return bool(user_bases)

    def _library_arguments(self, cls: type) -> set[str]:
        """Return the names of the constructor arguments of a class's bases from libraries."""
        if cls not in self._arguments_by_class:
            bases = (base for base in cls.__mro__ if not self._is_user_code(base))
            inits = (inspect.unwrap(vars(base).get("__init__", len)) for base in bases)
            codes = (init.__code__ for init in inits if isinstance(init, FunctionType))
            names = (c.co_varnames[: c.co_argcount + c.co_kwonlyargcount] for c in codes)
            fields = getattr(cls, "__dataclass_fields__", ()) if not self._is_user_code(cls) else ()
            self._arguments_by_class[cls] = {"forward", *fields}.union(*names)
        return self._arguments_by_class[cls]


def code_facts(
    named: Mapping[str, Any], models: Iterable[nn.Module] = (), words: Iterable[str] = ()
) -> Facts:
    """Return fingerprints of the named functions, the models' code, and what those refer to."""
    functions = (step.func if isinstance(step, partial) else step for step in named.values())
    description = CodeDescription(map(_package_name, filter(callable, functions)), words)
    for model in models:
        description.add_model(model)
    for name, value in named.items():
        description.add(name, value)
    return description.facts()


def _is_left_out(name: str, value: Any) -> bool:
    """Return whether to ignore a value, as a secret or as one that says where the code runs."""
    is_secret = isinstance(value, str | int) and redact_all({name: value}) != {name: value}
    return is_secret or bool(_INCIDENTAL.fullmatch(name))


def _imported_modules(
    function: FunctionType, imports: set[str]
) -> Iterator[tuple[str, ModuleType]]:
    """Yield the user's own modules that the function imports when it runs."""
    for name in sorted(imports):
        with contextlib.suppress(Exception):  # The function's own import will fail too.
            full_name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            spec: Any = importlib.util.find_spec(full_name.partition(".")[0])
            location = spec.origin or next(iter(spec.submodule_search_locations))
            if os.path.isabs(location) and is_user_file(location):
                yield full_name, importlib.import_module(full_name)


def _package_name(value: Any) -> str:
    """Return the name of the top-level package that defines a module, a class or a function."""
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
        with contextlib.suppress(ValueError, KeyError):  # The cell is empty, or it is a builtin.
            yield name, cells[name].cell_contents if name in cells else function.__globals__[name]


def _combine_facts(values: list[Any]) -> Any:
    """Return one value or digest for a path with many values, such as each layer's attribute."""
    if all(value == values[0] for value in values):
        return values[0]
    tag = sys.implementation.cache_tag
    portable = [v.get("words", v.get("sha256", v)) if isinstance(v, dict) else v for v in values]
    return {tag: digest(values)["sha256"], "words": digest(portable)["sha256"]}
