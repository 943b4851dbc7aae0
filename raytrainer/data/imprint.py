"""What users' objects hold at one moment: to see what has changed since, and to put it back.

It looks at attributes, closures and the globals that the user's own functions name. It enters the
user's own classes and torch's kinds of data, and leaves other libraries' insides alone.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, ModuleType
from typing import Any

import torch
from torch.utils import data as td

from raytrainer.data import contents
from raytrainer.machine import is_users_file

OWN = "state_dict()"  # Stands among the attributes of an object that has one.

_DEPTH = 5
_ITEMS = 16  # A longer list holds data, rather than parts.
_PLACES = 500


@dataclass(frozen=True)
class _Seen:
    value: Any
    inside: Any  # See `contents.inside`.
    digest: int


class Imprint:
    """Attributes go by their paths from the `roots`. It does not look at what is `ignored`."""

    def __init__(self, roots: Mapping[str, Any], ignored: Collection[Any] = ()) -> None:
        self.sees_training = False  # They can reach the model, a callback or the context.
        self._ignored = {id(each) for each in ignored}
        self._entered: set[int] = set()
        self._places: dict[str, Any] = {}  # What holds attributes: a dict, or a closure's cells.
        self._stateful: dict[str, Any] = {}
        self._seen: dict[str, _Seen] = {}
        for path, root in roots.items():
            self._enter(path, root, _DEPTH)
        self.digests = {path: seen.digest for path, seen in self._seen.items()}

    def differences(self, other: Imprint) -> list[str]:
        paths = dict.fromkeys([*self.digests, *other.digests])
        return [path for path in paths if self.digests.get(path) != other.digests.get(path)]

    def rest(self, paths: Collection[str]) -> int:
        """One digest of all but these."""
        return contents.digest(ascii(sorted(p for p in self.digests.items() if p[0] not in paths)))

    def holds(self, value: Any) -> bool:
        return any(seen.value is value for seen in self._seen.values())

    def is_blank(self, path: str) -> bool:
        if (seen := self._seen.get(path)) is None or seen.value is None:
            return True
        return isinstance(seen.value, list | dict | set) and not seen.inside

    def is_iterator(self, path: str) -> bool:
        return path in self._seen and isinstance(self._seen[path].value, Iterator)

    def stored(self, path: str) -> list[Any]:
        """An attribute as plain data, in a list; or an empty list if it is not, or is too large."""
        seen = self._seen.get(path)
        return [] if seen is None else contents.stored(seen.value, seen.inside)

    def write(self, path: str, stored: list[Any]) -> None:
        """Give the objects an attribute that `stored` returned, if they have a place for it.

        With nothing stored they lose it, so that their class's shows again.
        """
        owner, _, name = path.rpartition(".")
        if not stored:
            if type(place := self._places.get(owner)) is dict:
                place.pop(name, None)
        elif name == OWN and owner in self._stateful:
            self._stateful[owner].load_state_dict(contents.revived(None, stored))
        elif name != OWN and (place := self._places.get(owner)) is not None:
            place[name] = contents.revived(place.get(name), stored)

    def put_back(
        self, now: Imprint, paths: Collection[str] | None = None, own: bool = True
    ) -> None:
        """Undo what has changed up to `now`. Without `own`, no `load_state_dict` is called."""
        changed = [path for path in self.differences(now) if paths is None or path in paths]
        for path in sorted(changed, key=is_own_state):
            owner, _, name = path.rpartition(".")
            seen, place = self._seen.get(path), self._places.get(owner)
            if name == OWN:
                if own and seen is not None:
                    self._stateful[owner].load_state_dict(copy.deepcopy(seen.value))
            elif seen is not None and place is not None:
                place[name] = contents.refilled(seen.value, seen.inside)
            elif type(place) is dict:
                place.pop(name, None)

    def _enter(self, path: str, value: Any, depth: int) -> None:
        if not depth or id(value) in self._entered or len(self._places) > _PLACES:
            return
        self._entered.add(id(value))
        if inspect.ismethod(value):
            self._follow(path, value.__self__, depth)
            self._follow(f"{path}()", value.__func__, depth)
        elif isinstance(value, functools.partial):
            self._follow(path, [value.func, *value.args, *value.keywords.values()], depth)
        elif inspect.isfunction(value):
            names = _names(value.__code__)
            self.sees_training |= "context" in names
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            self._note(path, _Cells(dict(cells)), value.__code__.co_freevars, depth)
            self._note(f"{path}.<global>", value.__globals__, sorted(names), depth)
            self._note(f"{path}.<attribute>", vars(value), list(vars(value)), depth)
            self._follow(f"{path}.<default>", value.__defaults__, depth)
        elif isinstance(value, type):
            plain = (name for name, each in vars(value).items() if not hasattr(each, "__get__"))
            self._note(
                path, _Attributes(value), [n for n in plain if not n.startswith("__")], depth
            )
        elif type(attributes := getattr(value, "__dict__", None)) is dict or _slots(value):
            if has_state(value) and not isinstance(value, torch.nn.Module):
                with contextlib.suppress(Exception):  # It may have none before its first pass.
                    state = copy.deepcopy(value.state_dict())
                    self._stateful[path] = value
                    self._seen[f"{path}.{OWN}"] = _Seen(state, state, contents.digest(state))
            if slots := _slots(value):
                self._note(path, _Attributes(value), [*slots, *(attributes or ())], depth)
            else:
                self._note(path, attributes, list(attributes or ()), depth)
            if is_users(type(value)):
                self._enter(f"{path}.<class>", type(value), depth)
            for name in ("__iter__", "__next__", "__call__"):
                self._follow(f"{path}.{name}", getattr(type(value), name, None), depth)
        else:
            self._follow(path, value, depth)

    def _note(self, path: str, place: Any, names: Collection[str], depth: int) -> None:
        self._places[path] = place
        for name in names:
            value = place.get(name, _Cells)
            if id(value) not in self._ignored and not isinstance(value, type | ModuleType):
                self._seen[f"{path}.{name}"] = _Seen(
                    value, contents.inside(value), contents.digest(value)
                )
                self._follow(f"{path}.{name}", value, depth)

    def _follow(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.nn.Module) or hasattr(type(value), "on_step_end"):
            self.sees_training = True  # Those are saved by their own means.
        elif type(value) in (list, tuple, dict):
            if len(value) <= _ITEMS and depth > 1:
                for key, item in value.items() if type(value) is dict else enumerate(value):
                    self._follow(f"{path}[{key!r}]", item, depth - 1)
        elif id(value) not in self._ignored and _is_enterable(value):
            self._enter(path, value, depth - 1)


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


class _Attributes:
    """Those of a class, or of an object with slots, likewise."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._owner, name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self._owner, type) else object.__setattr__)(self._owner, name, value)


def is_own_state(path: str) -> bool:
    return path.endswith(OWN)


def has_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_users(code: Any) -> bool:
    """Whether it is a function or a class of the user's own."""
    if not isinstance(code, type):
        return inspect.isfunction(code) and is_users_file(code.__code__.co_filename)
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    return code.__module__ == "__main__" or (file is not None and is_users_file(file))


def code_of(parts: Collection[Any]) -> list[Any]:
    """The user's own functions among `parts`, and their own classes with the methods."""
    kinds = dict.fromkeys(kind for part in parts for kind in type(part).__mro__ if is_users(kind))
    methods = (each for kind in kinds for each in vars(kind).values())
    return list(filter(is_users, (*parts, *kinds, *methods)))


def _is_enterable(value: Any) -> bool:
    if inspect.isfunction(value):
        return is_users(value)
    if inspect.ismethod(value) or isinstance(value, functools.partial):
        return True
    if isinstance(value, td.Sampler | td.IterableDataset | td.DataLoader):
        return True
    if isinstance(value, td.Dataset | type):  # Such a data set decides no order.
        return False
    return is_users(type(value)) or (has_state(value) and isinstance(value, Iterable))


def _slots(value: Any) -> list[str]:
    kinds = filter(is_users, type(value).__mro__)
    return [
        n for kind in kinds for n, each in vars(kind).items() if inspect.ismemberdescriptor(each)
    ]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
