"""Fingerprints the user's code and the values that it refers to, so that a resume detects edits.

A `CodeDescription` records "facts": values or digests, each named by the dotted path that leads to
it, such as `step.config.alpha`. A resumed run compares its facts with the stored ones.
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
    """Marks a name in a dotted path as an attribute or a dict key, as opposed to a variable.

    In `step.config.alpha`, the path from a function to a value that it reads, `alpha` is such a
    name and the global `config` is not.
    """


@dataclass
class _MemberScope:
    """Tracks which attributes or keys of one object have been fingerprinted so far."""

    path: Path
    members: Mapping[Any, Any]
    in_model: bool
    always: set[str] = field(default_factory=set)  # Members to include even if no code names them.
    followed: set[Any] = field(default_factory=set)
    by_words: bool = True  # Whether to follow the members that the user's code names.
    is_table: bool = False  # The code may use all its keys without naming them.

    def unfollowed(self, words: set[str], used_whole: set[str] | None) -> set[Any]:
        """Return the names of one object's attributes or keys that still have to be fingerprinted.

        These are the members that the user's code uses, apart from those already fingerprinted.
        Normally a member counts as used if its name is in `words`, the set of names and strings
        that appear in the code.

        `used_whole`, if given, names the variables that the code iterates, unpacks or indexes by a
        computed key. The result is then all remaining keys of a dict or a named tuple, provided
        that its name is in `used_whole` or that the code names none of its keys. For any other
        object it is empty.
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
        # The names that are read or changed by any function that has been analyzed so far.
        self._combined_info = bytecode.BytecodeInfo({}, words={"forward", "__call__", *words})
        self._packages = {"__main__", *packages} - {"raytrainer", "torch", "builtins"}
        self._arguments_by_class: dict[type, set[str]] = {}
        self._budget = _MAX_VALUES

    def add(self, name: str, value: Any) -> None:
        """Fingerprint a function or any other value, and store the results under `name`."""
        self._add((name,), value, in_model=False)

    def add_model(self, model: nn.Module) -> None:
        """Fingerprint the code and attributes of each of a model's layers, but not the weights.

        The results are stored under the name of the layer's class.
        """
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
        """Finish fingerprinting everything that was added, and return the fingerprints by name.

        Each is a plain value or a digest. Its name is the dotted path from an added function or
        class to the value, such as `step.config.alpha`.
        """
        while self._follow_members(None) or self._follow_members(self._combined_info.used_whole):
            pass
        for scope in self._scopes:
            if scope.is_table:  # Otherwise an added or removed key would go unnoticed.
                keys = map(str, scope.followed - self._combined_info.modified_members)
                self._add_fact((*scope.path, "[keys]"), digest(sorted(keys)))
        return {
            ".".join(path).replace(".[", "["): _combine_facts(values)
            for path, values in self._facts.items()
            if not any(map(self._is_modified, path[1:]))
        }

    def _is_modified(self, name: str) -> bool:
        """Return whether the user's code modifies the variable, attribute or key of this name.

        Such a value is state and not a setting, so it is left out of the fingerprint.
        """
        info = self._combined_info
        return name in (
            info.modified_members if type(name) is _MemberName else info.modified_variables
        )

    def _follow_members(self, used_whole: set[str] | None) -> bool:
        """Fingerprint the attributes and dict keys that the user's code names, such as `cfg.lr`.

        They are looked up on every object that has been queued for fingerprinting. Return whether
        anything new was fingerprinted.

        If `used_whole` is not None, fingerprint instead the remaining keys of the dicts whose keys
        the code may use without naming them. `used_whole` names the variables that the code
        iterates or unpacks, which are such dicts.
        """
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
        """Add a value or a digest to the code's fingerprint, under a name such as `Linear.bias`.

        `path` has the name's components. One name may collect several values, as from each layer of
        a class.
        """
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
        """Fingerprint a value that the user's code refers to, under the dotted name `path`.

        Secrets and incidental values such as devices are skipped. So is everything nested deeper
        than `_MAX_DEPTH`, or found after the first `_MAX_VALUES` values. `in_model` means that the
        value was reached from one of the model's layers.
        """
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
        """Fingerprint a scalar, unless it is a file path, a device name or a recent timestamp."""
        if isinstance(value, enum.Enum | torch.dtype) or value is None:
            self._add_fact(path, str(value))
        elif isinstance(value, str):
            if not (is_path(value) or _DEVICE.fullmatch(value)):
                self._add_fact(path, digest(value))
        elif not abs(value - time.time()) < _YEAR_SECONDS:  # Timestamps differ between runs.
            self._add_fact(path, value if abs(value) < 1e300 else str(value))

    def _add_items(self, path: Path, items: Any, in_model: bool) -> None:
        """Fingerprint a sequence or a set that the user's code refers to.

        A short collection is fingerprinted item by item. A long one is fingerprinted by the numbers
        among a few thousand evenly spaced items. `in_model` means that the collection was reached
        from one of the model's layers.
        """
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
        """Fingerprint a function by its bytecode and the values that it refers to.

        A function from a library is identified by its name alone.
        """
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
        """Queue the members of a user's Python module or class, to be fingerprinted later."""
        if isinstance(owner, type):
            self._add_classes(owner, in_model, {"__init__", "backward"})
        elif self._visit_once(owner):
            self._scopes.append(_MemberScope(path, vars(owner), in_model))

    def _add_module(self, path: Path, module: nn.Module, in_model: bool) -> None:
        """Fingerprint an `nn.Module` that is not the model, such as a loss with class weights.

        Its layers' classes and attributes count. So do its buffers and frozen parameters, unless
        `in_model` says that the module was reached from one of the model's layers.
        """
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
        """Queue an object, to fingerprint those of its attributes and methods that the code uses.

        An attribute or a method counts as used if its name appears in the user's code. The
        attributes named after a library class's constructor arguments always count if the object is
        callable, like a loss, or if `in_model` says that it was reached from one of the model's
        layers.
        """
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
        """Queue the methods that the user wrote for `cls` or its bases, to be fingerprinted later.

        A method is fingerprinted if the user's code names it, if it overrides a library's method,
        or if it is in `extra_methods`. `in_model` means that `cls` was reached from one of the
        model's layers. Return whether the user wrote `cls` or any of its bases.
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
        """Return the constructor argument names of each library class in the MRO of `cls`."""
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
    """Return fingerprints of the user's code, by which a resume detects that the code has changed.

    They cover the functions in `named`, the code of `models`, and the values that all this code
    refers to. `words` names attributes to include even if none of the code mentions them.
    """
    functions = (step.func if isinstance(step, partial) else step for step in named.values())
    description = CodeDescription(map(_package_name, filter(callable, functions)), words)
    for model in models:
        description.add_model(model)
    for name, value in named.items():
        description.add(name, value)
    return description.facts()


def _is_left_out(name: str, value: Any) -> bool:
    """Return whether to leave a variable or an attribute out of the code's fingerprint.

    That applies to secrets, and to names such as `device` or `world_size`, which say where the code
    runs and not what it computes.
    """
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
    """Yield the name and value of a function's defaults, and of the outer variables that it reads.

    `variables` names those globals and closure variables. Builtins and unbound names are skipped.
    """
    code = function.__code__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name in sorted(variables - {"__class__"}):
        with contextlib.suppress(ValueError, KeyError):  # The cell is empty, or it is a builtin.
            yield name, cells[name].cell_contents if name in cells else function.__globals__[name]


def _combine_facts(values: list[Any]) -> Any:
    """Merge the fingerprints that share one name, such as `in_features` of every `Linear` layer.

    Return their common value if all are equal, and otherwise digests of the whole list.
    """
    if all(value == values[0] for value in values):
        return values[0]
    tag = sys.implementation.cache_tag
    portable = [v.get("words", v.get("sha256", v)) if isinstance(v, dict) else v for v in values]
    return {tag: digest(values)["sha256"], "words": digest(portable)["sha256"]}
