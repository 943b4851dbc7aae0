"""Finds a module's plain attributes, and saves those that its hooks and steps have changed.

A path leads from the module to a value through attribute names, dict keys and list indices. A
holder is the dict in which a value is stored, such as an object's `__dict__`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raytrainer.lightning.support import is_module, lightning_base
from raytrainer.lightning.unavailable import Unavailable, from_storable, to_storable

Path = tuple[Any, ...]

_MAX_DEPTH = 3  # Containers and objects are entered this deep below a module.
_MAX_ITEMS = 256  # A larger dict or list is not entered.
_MISSING = object()
_SCALARS = frozenset({bool, int, float, str, type(None)})
_OPAQUE = (nn.Module, torch.Tensor, torch.optim.Optimizer, torch.utils.data.Dataset, Unavailable)


class Slot(NamedTuple):
    """Holds a value and the path to it."""

    path: Path
    value: Any


class Holder(NamedTuple):
    """Holds a dict of values, the path to its owner, and the keys that belong to a library."""

    path: Path
    values: dict[Any, Any]
    ignored: frozenset[str] = frozenset()


def describe(path: Path) -> str:
    """Return a path as the module's code would write it."""
    keys = (f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path)
    return "self" + "".join(keys)


def walk(root: nn.Module, *, every_module: bool) -> Iterator[Holder | Slot]:
    """Yield the holders below `root`, and a `Slot` for each value in them.

    Unless `every_module` is set, only `LightningModule`s and metrics of the user's are entered.
    """
    seen: set[int] = set()
    for name, module in root.named_modules():
        is_metric = hasattr(type(module), "add_state")
        is_own_metric = is_metric and not type(module).update.__module__.startswith("torchmetrics")
        if every_module or is_own_metric or is_module(module):
            ignored = _library_attributes(module, is_metric)
            path = tuple(name.split(".")) if name else ()
            yield from _walk_holder(Holder(path, vars(module), ignored), 0, seen)


def _walk_holder(holder: Holder, depth: int, seen: set[int]) -> Iterator[Holder | Slot]:
    """Yield a holder and all that is below it."""
    yield holder
    for key, value in list(holder.values.items()):
        if key in holder.ignored:
            continue
        slot = Slot((*holder.path, key), value)
        yield from (slot,) if type(value) in _SCALARS else _walk_value(slot, depth + 1, seen)


def _walk_value(slot: Slot, depth: int, seen: set[int]) -> Iterator[Holder | Slot]:
    """Yield a slot and, if its value is a small container or a plain object, all that is in it."""
    yield slot
    path, value = slot
    if depth >= _MAX_DEPTH or id(value) in seen or isinstance(value, _OPAQUE) or callable(value):
        return
    if isinstance(value, list):
        seen.add(id(value))
        if len(value) <= _MAX_ITEMS:
            for index, item in enumerate(value):
                if isinstance(item, list | nn.Module):
                    yield from _walk_value(Slot((*path, index), item), depth + 1, seen)
    elif isinstance(values := value if isinstance(value, dict) else _vars_of(value), dict):
        seen.add(id(value))
        if len(values) <= _MAX_ITEMS:
            yield from _walk_holder(Holder(path, values), depth, seen)


def _vars_of(value: Any) -> Any:
    """Return an object's `__dict__`, or None if it has none or is a schedule or a data module."""
    is_elsewhere = hasattr(type(value), "load_state_dict") or type(value).__name__ == "module"
    return None if is_elsewhere else getattr(value, "__dict__", None)


def _library_attributes(module: Any, is_metric: bool) -> frozenset[str]:
    """Return the names of the attributes that torch, Lightning or torchmetrics manage."""
    if is_metric:
        import torchmetrics

        return _attributes_of(torchmetrics.SumMetric) | frozenset(module.metric_state)
    return _attributes_of(lightning_base(module, "LightningModule") or nn.Module)


@functools.cache
def _attributes_of(kind: type) -> frozenset[str]:
    """Return the names of a new instance's attributes, except for its training mode."""
    return frozenset([*vars(kind()), *dir(nn.Module)]) - {"training"}


def read(root: Any, path: Path) -> Any:
    """Return the value at a path."""
    for key in path:
        root = root[key] if isinstance(root, dict | list) else getattr(root, key)
    return root


def write(root: Any, path: Path, value: Any) -> None:
    """Set the value at a path."""
    owner = read(root, path[:-1])
    (owner if isinstance(owner, dict | list) else vars(owner))[path[-1]] = value


def assigned_keys(holder: Holder, before: dict[Any, Any]) -> list[Any]:
    """Return the keys that have been set in a holder since `before` was copied from it."""
    values = holder.values
    if len(values) == len(before) and all(map(operator.is_, values.values(), before.values())):
        return []
    changed = (key for key, value in values.items() if before.get(key, _MISSING) is not value)
    return [key for key in changed if key not in holder.ignored]


def change_marker(value: Any) -> Any:
    """Return something that differs after most changes that are made to `value` in place."""
    if torch.is_tensor(value):
        return None if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= 1 << 16 else None
    if isinstance(value, list | deque):
        return len(value), value and id(value[0]), value and id(value[-1])
    return len(value) if isinstance(value, set | dict) else None


class SavedAttributes:
    """Tracks which attributes of a module have changed, and saves and restores their values.

    A replacement worker or a resumed run then continues with the same values.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._initial: dict[Path, Any] = {}  # The values from before the first change.
        self._listing: tuple[list[Holder], list[Slot]] | None = None

    def will_change(self, path: Path) -> None:
        """Note that the value at `path` is about to be set, or to be changed in place."""
        if path not in self._initial:
            try:
                self._initial[path] = _shallow_copy(read(self._module, path))
            except (AttributeError, LookupError):
                self._initial[path] = _MISSING

    def set_flag(self, path: Path, flag: bool) -> None:
        """Set a bool that some worker's step has switched."""
        self._initial.setdefault(path, not flag)
        write(self._module, path, flag)

    def refresh(self) -> None:
        """Have the attributes listed again, since the module may hold new containers."""
        self._listing = None

    @contextlib.contextmanager
    def watching(self, on_replaced: Callable[[], None], *, modes: bool) -> Iterator[None]:
        """Note the attributes that a block changes. `modes` includes the training modes.

        `on_replaced` is called afterward if the block has set anything but numbers and strings.
        """
        holders, mutable = self._listing = self._listing or self._list()
        before = [dict(holder.values) for holder in holders]
        markers = [(change_marker(value), _shallow_copy(value, small=True)) for _, value in mutable]
        try:
            yield
        finally:
            changes = [
                (path, initial)
                for (path, value), (marker, initial) in zip(mutable, markers, strict=True)
                if change_marker(value) != marker
            ]
            is_replaced = bool(changes)
            for holder, old in zip(holders, before, strict=True):
                for key in assigned_keys(holder, old):
                    if modes or key != "training":
                        changes.append(((*holder.path, key), initial := old.get(key, _MISSING)))
                        is_replaced |= not {type(initial), type(holder.values[key])} <= _SCALARS
            changed = {path for path, _ in changes}
            for path, initial in changes:
                if not any(path[:end] in changed for end in range(1, len(path))):
                    self._initial.setdefault(path, initial)
            if is_replaced:
                on_replaced()

    def _list(self) -> tuple[list[Holder], list[Slot]]:
        """Return all holders below the module, and the slots whose values can change in place."""
        items = list(walk(self._module, every_module=True))
        slots = (item for item in items if isinstance(item, Slot))
        mutable = [slot for slot in slots if change_marker(slot.value) is not None]
        return [item for item in items if isinstance(item, Holder)], mutable

    def state_dict(self) -> dict[Path, Any]:
        """Return the values of the changed attributes, by path."""
        state = {}
        for path in self._initial:
            with contextlib.suppress(AttributeError, LookupError):  # It may have been deleted.
                state[path] = to_storable(read(self._module, path), describe(path))
        return state

    def load_state_dict(self, state: dict[Path, Any]) -> None:
        """Set the attributes to saved values, and undo the changes that came after those."""
        for path, initial in self._initial.items():
            if path not in state and initial is not _MISSING:
                self._restore(path, _shallow_copy(initial))
        for path, stored in state.items():
            value = from_storable(stored)
            # A value that could not be saved is still there on a worker that has set it.
            if not (isinstance(value, Unavailable) and path in self._initial):
                self.will_change(path)
                self._restore(path, value)

    def _restore(self, path: Path, value: Any) -> None:
        """Set the value at a path. A dict or a list is refilled, so that it keeps its class."""
        with contextlib.suppress(AttributeError, LookupError):  # The code may have lost its owner.
            current = None if self._initial[path] is _MISSING else read(self._module, path)
            if isinstance(current, dict) and isinstance(value, dict):
                current.clear()
                current.update(value)
            elif isinstance(current, list) and isinstance(value, list):
                current[:] = value
            else:
                write(self._module, path, value)


def _shallow_copy(value: Any, *, small: bool = False) -> Any:
    """Return a copy of a container, and any other value itself. `small` spares long containers."""
    if isinstance(value, list | dict | set | deque) and not (small and len(value) > _MAX_ITEMS):
        return copy.copy(value)
    return value
