"""Snapshots the attributes of a user's objects, to detect changes and to undo them.

A snapshot recurses into instances of the user's own classes, and into torch's samplers, iterable
datasets and loaders. It does not cover closures or globals. It compares strings by identity and not
by content, so a string attribute counts as changed once another string object replaces it.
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
from raytrainer.utils.machine import is_user_file

# These pseudo-attributes end the paths of an object's `state_dict()`, and of the numbers in a dict
# with string keys. Checkpoints store such paths.
STATE_DICT_NAME = "state_dict()"
_DICT_VALUES = "values()"

_MAX_DEPTH = 5
_MAX_ITEMS = 16  # A longer container is taken to hold samples, and its items are not entered.
_MAX_NAMESPACES = 500


class ValueSnapshot(NamedTuple):
    """Holds an attribute's value at one moment, with a copy to restore and a digest to compare."""

    value: Any
    contents: Any  # A shallow copy of the contents, which may change in place.
    digest: int
    # These are the value's strings, which the digest covers by their ids. It is None for a value
    # that is small and numeric.
    texts: list[Any] | None = None

    @classmethod
    def of(cls, value: Any, digest: int, texts: list[Any] | None = None) -> ValueSnapshot:
        """Snapshot a value, with a copy of its mutable contents and the caller's `digest` of it.

        `texts` lists any strings that the digest has hashed by `id`. The snapshot keeps those
        strings alive, so that their ids are not reused.
        """
        return cls(value, value_state.copy_contents(value), digest, texts)


class ObjectSnapshot:
    """Records the attributes of a user's objects at one moment, to detect and undo later changes.

    `roots` gives the objects by name. Each attribute, including those of nested objects, is
    recorded under a path: a root's name followed by attribute names, such as `sampler.epoch`. The
    objects in `ignored` are left out, along with their attributes.
    """

    def __init__(self, roots: Mapping[str, Any], ignored: Collection[Any] = ()) -> None:
        self.references_training = False  # The objects refer to a model or a callback.
        self.code: list[Any] = []  # The user's own functions and classes that were reached.
        self._ignored = {id(value) for value in ignored}
        self._entered: set[int] = set()
        self._namespaces: dict[str, Any] = {}  # Maps a path to its object's attributes.
        self._stateful: dict[str, Any] = {}  # Maps a path to an object with a `state_dict`.
        self.entries: dict[str, ValueSnapshot] = {}
        for path, root in roots.items():
            self._enter(path, root, _MAX_DEPTH)
        self.digests = {path: entry.digest for path, entry in self.entries.items()}
        # The values at these paths cannot be stored, and their digests hold only in this process.
        self.unsaved = {p for p, entry in self.entries.items() if entry.texts is not None}
        self.iterators = {p for p in self.unsaved if _is_opaque_iterator(self.entries[p].value)}

    @property
    def has_text(self) -> bool:
        """Whether any recorded attribute contains text, which a checkpoint must not store."""
        return any(entry.texts for entry in self.entries.values())

    def differences(self, other: ObjectSnapshot) -> list[str]:
        """Return the attributes that differ between two snapshots, as paths like `sampler.epoch`.

        An attribute that only one snapshot has counts as different.
        """
        paths = dict.fromkeys([*self.digests, *other.digests])
        return [path for path in paths if self.digests.get(path) != other.digests.get(path)]

    def digest_except(self, paths: Collection[str]) -> int:
        """Return one digest of the snapshot's numeric attributes, except those in `paths`."""
        numeric = self.digests.keys() - self.unsaved - {*paths}
        return value_state.digest(ascii(sorted((path, self.digests[path]) for path in numeric)))

    def value(self, path: str) -> Any:
        """Return the recorded value of the attribute at `path`, like `sampler.epoch`, or None."""
        return self.entries[path].value if path in self.entries else None

    def contains_object(self, value: Any) -> bool:
        """Return whether this very object is the value of any recorded attribute."""
        return any(entry.value is value for entry in self.entries.values())

    def has_owner(self, path: str) -> bool:
        """Return whether the snapshot includes the object that owns the attribute at `path`.

        For `sampler.epoch`, that object is `sampler`. The attribute itself need not exist.
        """
        return path.rpartition(".")[0] in self._namespaces

    def is_blank(self, path: str) -> bool:
        """Return whether the attribute at `path` was missing, None or an empty container."""
        if (entry := self.entries.get(path)) is None or entry.value is None:
            return True
        return isinstance(entry.value, list | dict | set) and not entry.contents

    def export_attribute(self, path: str) -> list[Any]:
        """Return the attribute at `path` as `[type name, data]`, for storing in a checkpoint.

        The list is empty if the attribute is missing or cannot be stored, as when it is too large.
        """
        if (entry := self.entries.get(path)) is None or path in self.unsaved:
            return []
        return value_state.to_stored(
            entry.value, entry.contents, allow_text=is_state_dict_path(path)
        )

    def load_attribute(self, path: str, stored: list[Any]) -> None:
        """Set the attribute at `path` on the user's object to a value from a checkpoint.

        `stored` is the output of `export_attribute`. If it is empty, the instance attribute is
        deleted, so that the class attribute shows again. An attribute is left alone if this
        snapshot found a value there that a checkpoint cannot hold, such as text.
        """
        owner, _, name = path.rpartition(".")
        if name == STATE_DICT_NAME:
            if stored and owner in self._stateful:
                self._stateful[owner].load_state_dict(value_state.from_stored(None, stored))
        elif (namespace := self._namespaces.get(owner)) is not None and path not in self.unsaved:
            if stored:
                namespace[name] = value_state.from_stored(namespace.get(name), stored)
            elif type(namespace) is dict:
                namespace.pop(name, None)

    def restore(
        self, now: ObjectSnapshot, paths: Collection[str] | None = None, use_state_dict: bool = True
    ) -> None:
        """Undo the changes to the user's objects between this snapshot and the later one, `now`.

        If `paths` is given, only the attributes that it names are restored. Unless `use_state_dict`
        is set, no object's `load_state_dict` is called.
        """
        changed = [path for path in self.differences(now) if paths is None or path in paths]
        for path in sorted(changed, key=is_state_dict_path):
            owner, _, name = path.rpartition(".")
            entry, namespace = self.entries.get(path), self._namespaces.get(owner)
            if name == STATE_DICT_NAME:
                if use_state_dict and entry is not None:
                    self._stateful[owner].load_state_dict(copy.deepcopy(entry.value))
            elif entry is not None and namespace is not None:
                namespace[name] = value_state.restore_contents(entry.value, entry.contents)
            elif type(namespace) is dict:
                namespace.pop(name, None)

    def _enter(self, path: str, value: Any, depth: int) -> None:
        """Add the state inside an object, a class or a callable to the snapshot, recursively.

        An object that was already visited is skipped.
        """
        if not depth or id(value) in self._entered or len(self._namespaces) > _MAX_NAMESPACES:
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
            data_names = (
                name for name, member in vars(value).items() if not hasattr(member, "__get__")
            )
            names = [name for name in data_names if not name.startswith("__")]
            self.record_attributes(path, _AttributeView(value), names, depth)
        elif type(getattr(value, "__dict__", None)) is dict or _slot_names(value):
            self.enter_object(path, value, depth)
        else:
            self.follow(path, value, depth)

    def enter_function(self, path: str, function: FunctionType, depth: int) -> None:
        """Add a function that was found in the user's objects to the snapshot's list of user code.

        The function's closure and globals are not recorded. The subclass `CodeSnapshot` overrides
        this method to record them.
        """
        self.code.append(function)

    def enter_object(self, path: str, value: Any, depth: int) -> None:
        """Add an object's attributes and any `state_dict()` to the snapshot, under `path`.

        If the user wrote the object's class, the class attributes are added too.
        """
        if has_state_dict(value) and not isinstance(value, torch.nn.Module):
            with contextlib.suppress(Exception):  # There may be no state before the first epoch.
                state = copy.deepcopy(value.state_dict())
                self._stateful[path] = value
                self.entries[f"{path}.{STATE_DICT_NAME}"] = ValueSnapshot(
                    state, state, value_state.digest(state)
                )
        attributes, slots = getattr(value, "__dict__", {}), _slot_names(value)
        self.record_attributes(
            path, _AttributeView(value) if slots else attributes, [*slots, *attributes], depth
        )
        if is_user_defined(type(value)):
            self.code.append(type(value))
            self._enter(f"{path}.<class>", type(value), depth)

    def record_attributes(
        self, path: str, namespace: Any, names: Collection[str], depth: int
    ) -> None:
        """Add an object's attributes called `names` to the snapshot, and recurse into their values.

        `namespace` is the object's `__dict__`, or a view that acts like one.
        """
        self._namespaces[path] = namespace
        for name in names:
            value = namespace.get(name, ObjectSnapshot)
            if id(value) not in self._ignored and not isinstance(value, type | ModuleType):
                self.record_value(f"{path}.{name}", value)
                self.follow(f"{path}.{name}", value, depth)

    def record_value(self, path: str, value: Any) -> None:
        """Add a value to the snapshot under `path`, with a digest by which to detect a change.

        The digest hashes numbers by their values, and strings by their `id`.
        """
        if value_state.is_numeric(value):
            self.entries[path] = ValueSnapshot.of(value, value_state.digest(value))
        elif _is_dict_of_numbers(value):
            self.entries[path] = ValueSnapshot.of(
                value, *value_state.digest_by_string_id(list(value))
            )
            self.record_attributes(path, _DictValuesView(value), [_DICT_VALUES], 0)
        else:
            self.entries[path] = ValueSnapshot.of(value, *value_state.digest_by_string_id(value))

    def follow(self, path: str, value: Any, depth: int) -> None:
        """Add a nested object to the snapshot, if it may affect the order of a loader's samples.

        Samplers and instances of the user's own classes are examples. In a short list, tuple or
        dict, each item is considered. A model or a callback is not added, since it is checkpointed
        separately: the snapshot only notes that it found one, in `references_training`.
        """
        if is_model_or_callback(value):
            self.references_training = True  # Models and callbacks are checkpointed separately.
        elif type(value) in (list, tuple, dict):
            if len(value) <= _MAX_ITEMS and depth > 1:
                items = value.items() if type(value) is dict else enumerate(value)
                for index, (key, item) in enumerate(items):
                    self.follow(f"{path}[{self.item_label(key, index)}]", item, depth - 1)
        elif id(value) not in self._ignored and may_decide_order(value):
            self._enter(path, value, depth - 1)

    def item_label(self, key: Any, index: int) -> str:
        """Return the subscript for a container's item in a name such as `sampler.parts[0].epoch`.

        It is the item's key if that is an integer, and otherwise `#<index>`. A string key is never
        used, since checkpoints store these names and must not reveal the user's text.
        """
        return str(key) if type(key) is int else f"#{index}"


class _AttributeView:
    """Exposes the attributes of a class, or of an object with slots, as a dict would."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._owner, name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self._owner, type) else object.__setattr__)(self._owner, name, value)


class _DictValuesView:
    """Exposes a dict's values as a single list, ordered by key, that can be read and assigned.

    It lets a snapshot save and restore the values without storing the keys, which are user text.
    """

    def __init__(self, owner: dict[str, Any]) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> list[Any]:
        return [self._owner[key] for key in sorted(self._owner)]

    def __setitem__(self, name: str, values: list[Any]) -> None:
        if len(values) == len(self._owner):
            for key, value in zip(sorted(self._owner), values, strict=True):
                self._owner[key] = value


def is_state_dict_path(path: str) -> bool:
    """Return whether an `ObjectSnapshot` entry is an object's `state_dict()`, and not an attribute.

    `path` is the entry's name, such as `sampler.state_dict()` or `sampler.epoch`.
    """
    return path.endswith(STATE_DICT_NAME)


def has_state_dict(value: Any) -> bool:
    """Return whether the object's class has `state_dict` and `load_state_dict`."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_model_or_callback(value: Any) -> bool:
    """Return whether the object is a model or a callback."""
    return issubclass(type(value), torch.nn.Module) or hasattr(type(value), "on_step_end")


def is_user_defined(code: Any) -> bool:
    """Return whether the object is a function or a class that the user wrote."""
    if not isinstance(code, type):
        return inspect.isfunction(code) and is_user_file(code.__code__.co_filename)
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    return code.__module__ == "__main__" or (file is not None and is_user_file(file))


def may_decide_order(value: Any) -> bool:
    """Return whether an object may affect the order in which a loader yields its samples.

    Samplers, iterable datasets, and the user's own functions and objects may, but map-style
    datasets do not. An `ObjectSnapshot` recurses only into objects that may.
    """
    cls = type(value)
    if cls is FunctionType:
        return is_user_defined(value)
    if inspect.ismethod(value) or issubclass(cls, functools.partial):
        return True
    if issubclass(cls, td.Sampler | td.IterableDataset | td.DataLoader):
        return True
    if issubclass(cls, td.Dataset | type):  # A map-style dataset does not decide the order.
        return False
    return is_user_defined(cls) or (has_state_dict(value) and issubclass(cls, Iterable))


def _is_opaque_iterator(value: Any) -> bool:
    """Return whether the value is an iterator whose attributes do not capture its position."""
    return isinstance(value, Iterator) and (has_state_dict(value) or not may_decide_order(value))


def _is_dict_of_numbers(value: Any) -> bool:
    """Return whether the value is a small dict with string keys and numeric values."""
    has_string_keys = (
        isinstance(value, dict) and len(value) <= _MAX_NAMESPACES and {*map(type, value)} == {str}
    )
    return has_string_keys and value_state.is_numeric(list(value.values()))


def _slot_names(value: Any) -> list[str]:
    """Return the names of the slots that the user's own classes define for an object."""
    classes = filter(is_user_defined, type(value).__mro__)
    return [
        name
        for cls in classes
        for name, member in vars(cls).items()
        if inspect.ismemberdescriptor(member)
    ]
