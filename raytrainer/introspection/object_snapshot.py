"""The attributes of users' objects at one moment: to see what has changed, and to put it back.

It enters the user's own classes and torch's kinds of data. It looks into no closure and no global,
and at no text: a text counts as changed once another object has taken its place.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils import data as td

from raytrainer.introspection import value_state
from raytrainer.utils.machine import is_users_file

OWN = "state_dict()"  # Stands among the attributes of an object that has one.
_VALUES = "values()"  # The numbers in a dict whose keys are text.

_DEPTH = 5
_ITEMS = 16  # A longer list holds data, rather than parts.
_PLACES = 500


class ValueSnapshot(NamedTuple):
    value: Any
    inside: Any  # See `contents.inside`.
    digest: int
    identities: list[Any] | None = None  # If it is not small and numeric: see `contents.identity`.

    @classmethod
    def of(cls, value: Any, digest: int, identities: list[Any] | None = None) -> ValueSnapshot:
        return cls(value, value_state.inside(value), digest, identities)


class ObjectSnapshot:
    """Attributes go by their paths from the `roots`. It does not look at what is `ignored`."""

    def __init__(self, roots: Mapping[str, Any], ignored: Collection[Any] = ()) -> None:
        self.sees_training = False  # They hold a model or a callback.
        self.code: list[Any] = []  # The user's own functions and classes among them.
        self._ignored = {id(each) for each in ignored}
        self._entered: set[int] = set()
        self._places: dict[str, Any] = {}  # What holds attributes.
        self._stateful: dict[str, Any] = {}
        self.seen: dict[str, ValueSnapshot] = {}
        for path, root in roots.items():
            self._enter(path, root, _DEPTH)
        self.digests = {path: seen.digest for path, seen in self.seen.items()}
        # These cannot be stored, and their digests hold only in this process.
        self.unsaved = {p for p, seen in self.seen.items() if seen.identities is not None}
        self.iterators = {p for p in self.unsaved if _is_opaque_iterator(self.seen[p].value)}

    @property
    def has_text(self) -> bool:
        return any(seen.identities for seen in self.seen.values())

    def differences(self, other: ObjectSnapshot) -> list[str]:
        paths = dict.fromkeys([*self.digests, *other.digests])
        return [path for path in paths if self.digests.get(path) != other.digests.get(path)]

    def rest(self, paths: Collection[str]) -> int:
        """Return one digest of the numeric attributes other than these."""
        numeric = self.digests.keys() - self.unsaved - {*paths}
        return value_state.digest(ascii(sorted((path, self.digests[path]) for path in numeric)))

    def value(self, path: str) -> Any:
        return self.seen[path].value if path in self.seen else None

    def holds(self, value: Any) -> bool:
        return any(seen.value is value for seen in self.seen.values())

    def has_place(self, path: str) -> bool:
        return path.rpartition(".")[0] in self._places

    def is_blank(self, path: str) -> bool:
        if (seen := self.seen.get(path)) is None or seen.value is None:
            return True
        return isinstance(seen.value, list | dict | set) and not seen.inside

    def stored(self, path: str) -> list[Any]:
        """Return an attribute's kind and data, or an empty list if it cannot be stored."""
        if (seen := self.seen.get(path)) is None or path in self.unsaved:
            return []
        return value_state.stored(seen.value, seen.inside, text=is_own_state(path))

    def write(self, path: str, stored: list[Any]) -> None:
        """Give the objects an attribute that `stored` returned, unless it would replace text.

        With nothing stored they lose it, so that their class's shows again.
        """
        owner, _, name = path.rpartition(".")
        if name == OWN:
            if stored and owner in self._stateful:
                self._stateful[owner].load_state_dict(value_state.revived(None, stored))
        elif (place := self._places.get(owner)) is not None and path not in self.unsaved:
            if stored:
                place[name] = value_state.revived(place.get(name), stored)
            elif type(place) is dict:
                place.pop(name, None)

    def put_back(
        self, now: ObjectSnapshot, paths: Collection[str] | None = None, own: bool = True
    ) -> None:
        """Undo what has changed up to `now`. Without `own`, no `load_state_dict` is called."""
        changed = [path for path in self.differences(now) if paths is None or path in paths]
        for path in sorted(changed, key=is_own_state):
            owner, _, name = path.rpartition(".")
            seen, place = self.seen.get(path), self._places.get(owner)
            if name == OWN:
                if own and seen is not None:
                    self._stateful[owner].load_state_dict(copy.deepcopy(seen.value))
            elif seen is not None and place is not None:
                place[name] = value_state.refilled(seen.value, seen.inside)
            elif type(place) is dict:
                place.pop(name, None)

    def _enter(self, path: str, value: Any, depth: int) -> None:
        if not depth or id(value) in self._entered or len(self._places) > _PLACES:
            return
        self._entered.add(id(value))
        if inspect.ismethod(value):
            self.follow(path, value.__self__, depth)
            self.follow(f"{path}()", value.__func__, depth)
        elif isinstance(value, functools.partial):
            self.follow(path, [value.func, *value.args, *value.keywords.values()], depth)
        elif inspect.isfunction(value):
            self.enter_function(path, value, depth)
        elif isinstance(value, type):
            plain = (name for name, each in vars(value).items() if not hasattr(each, "__get__"))
            names = [name for name in plain if not name.startswith("__")]
            self.note(path, _Attributes(value), names, depth)
        elif type(getattr(value, "__dict__", None)) is dict or _slots(value):
            self.enter_object(path, value, depth)
        else:
            self.follow(path, value, depth)

    def enter_function(self, path: str, function: FunctionType, depth: int) -> None:
        self.code.append(function)

    def enter_object(self, path: str, value: Any, depth: int) -> None:
        if has_state(value) and not isinstance(value, torch.nn.Module):
            with contextlib.suppress(Exception):  # It may have none before its first pass.
                state = copy.deepcopy(value.state_dict())
                self._stateful[path] = value
                self.seen[f"{path}.{OWN}"] = ValueSnapshot(state, state, value_state.digest(state))
        attributes, slots = getattr(value, "__dict__", {}), _slots(value)
        self.note(path, _Attributes(value) if slots else attributes, [*slots, *attributes], depth)
        if is_users(type(value)):
            self.code.append(type(value))
            self._enter(f"{path}.<class>", type(value), depth)

    def note(self, path: str, place: Any, names: Collection[str], depth: int) -> None:
        self._places[path] = place
        for name in names:
            value = place.get(name, ObjectSnapshot)
            if id(value) not in self._ignored and not isinstance(value, type | ModuleType):
                self.see(f"{path}.{name}", value)
                self.follow(f"{path}.{name}", value, depth)

    def see(self, path: str, value: Any) -> None:
        if value_state.is_numeric(value):
            self.seen[path] = ValueSnapshot.of(value, value_state.digest(value))
        elif _has_named_numbers(value):
            self.seen[path] = ValueSnapshot.of(value, *value_state.identity(list(value)))
            self.note(path, _ValueWalker(value), [_VALUES], 0)
        else:
            self.seen[path] = ValueSnapshot.of(value, *value_state.identity(value))

    def follow(self, path: str, value: Any, depth: int) -> None:
        if is_training(value):
            self.sees_training = True  # Those are saved by their own means.
        elif type(value) in (list, tuple, dict):
            if len(value) <= _ITEMS and depth > 1:
                items = value.items() if type(value) is dict else enumerate(value)
                for index, (key, item) in enumerate(items):
                    self.follow(f"{path}[{self.label(key, index)}]", item, depth - 1)
        elif id(value) not in self._ignored and is_enterable(value):
            self._enter(path, value, depth - 1)

    def label(self, key: Any, index: int) -> str:
        return str(key) if type(key) is int else f"#{index}"


class _Attributes:
    """Those of a class, or of an object with slots, as a dict would offer them."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._owner, name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self._owner, type) else object.__setattr__)(self._owner, name, value)


class _ValueWalker:
    """A dict's values as one attribute, in the order of their sorted keys."""

    def __init__(self, owner: dict[str, Any]) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> list[Any]:
        return [self._owner[key] for key in sorted(self._owner)]

    def __setitem__(self, name: str, values: list[Any]) -> None:
        if len(values) == len(self._owner):
            for key, value in zip(sorted(self._owner), values, strict=True):
                self._owner[key] = value


def is_own_state(path: str) -> bool:
    return path.endswith(OWN)


def has_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_training(value: Any) -> bool:
    """Whether it is a model or a callback."""
    return issubclass(type(value), torch.nn.Module) or hasattr(type(value), "on_step_end")


def is_users(code: Any) -> bool:
    """Whether it is a function or a class of the user's own."""
    if not isinstance(code, type):
        return inspect.isfunction(code) and is_users_file(code.__code__.co_filename)
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    return code.__module__ == "__main__" or (file is not None and is_users_file(file))


def is_enterable(value: Any) -> bool:
    """Whether it is of a kind that may decide the order."""
    kind = type(value)
    if kind is FunctionType:
        return is_users(value)
    if inspect.ismethod(value) or issubclass(kind, functools.partial):
        return True
    if issubclass(kind, td.Sampler | td.IterableDataset | td.DataLoader):
        return True
    if issubclass(kind, td.Dataset | type):  # Such a data set decides no order.
        return False
    return is_users(kind) or (has_state(value) and issubclass(kind, Iterable))


def _is_opaque_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and (has_state(value) or not is_enterable(value))


def _has_named_numbers(value: Any) -> bool:
    named = isinstance(value, dict) and len(value) <= _PLACES and {*map(type, value)} == {str}
    return named and value_state.is_numeric(list(value.values()))


def _slots(value: Any) -> list[str]:
    kinds = filter(is_users, type(value).__mro__)
    return [
        n for kind in kinds for n, each in vars(kind).items() if inspect.ismemberdescriptor(each)
    ]
