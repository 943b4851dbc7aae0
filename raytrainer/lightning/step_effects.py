"""Takes from a module what a step has appended to its lists, and undoes its other assignments.

A step sees only a part of the data, so what it leaves on the module is not what one process would.
Appended items are sent to all workers. An assigned attribute cannot be read until it is set again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raytrainer.lightning.attributes import (
    Holder,
    Path,
    assigned_keys,
    change_marker,
    describe,
    walk,
)
from raytrainer.lightning.support import unsupported
from raytrainer.lightning.unavailable import Unavailable
from raytrainer.utils.pytree import tensors_in

_ADVICE = (
    "Each worker sees only a part of the data. Append to a list, update a torchmetrics object, "
    "count with self.global_step, or keep a recurrent state in rt.context().state."
)
_MISSING = object()


class StepEffects(NamedTuple):
    """Holds what one call of a step has done to the module's attributes.

    Attributes:
        appended: The new items of each list.
        initialized: A checksum of each value that has replaced None or is new, such as a cache.
        flags: The bools that have been switched.
        assigned: All other values that have been set.
    """

    appended: dict[Path, list[Any]]
    initialized: dict[Path, str]
    flags: dict[Path, bool]
    assigned: dict[Path, Any]


class _WatchedList(list[Any]):
    """Stands in for a list during a validation step, and notes whether the step reads it."""

    was_read = False


def _noting_read(name: str) -> Callable[..., Any]:
    """Return the list method `name`, changed to set `was_read`."""

    def method(self: _WatchedList, *arguments: Any) -> Any:
        self.was_read = True
        return getattr(list, name)(self, *arguments)

    return method


for _name in ("__len__", "__iter__", "__getitem__", "__contains__", "__eq__", "__ne__"):
    setattr(_WatchedList, _name, _noting_read(_name))


class StepWatcher:
    """Watches the attributes of a module, and of the containers and objects that it holds."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._is_stale = True
        self._unreadable: dict[Path, Unavailable] = {}
        self._for_hooks: set[Path] = set()  # Among those, every worker has the right value.
        self._assigned: set[Path] = set()  # A step has set these at some time.
        self._appended: set[Path] = set()
        self._hidden: list[tuple[dict[Any, Any], Any, Any, Any]] = []

    def refresh(self) -> None:
        """Have the attributes listed again, since a hook may have replaced some."""
        self._is_stale = True

    def note_appended(self, path: Path) -> None:
        """Note that the steps of some worker append to a list, which may be a new one."""
        self._appended.add(path)
        self._is_stale = self._is_stale or all(path != known for known, _ in self._own_lists)

    def has_initialized(self, path: Path) -> bool:
        """Return whether a step of this worker has given an attribute its first value."""
        return path in self._assigned

    def make_unreadable(self, path: Path, *, in_hooks: bool = True) -> None:
        """Make any use of an attribute an error, until a hook or the same step sets it."""
        (self._for_hooks.discard if in_hooks else self._for_hooks.add)(path)
        reason = f"reads {describe(path)} after an earlier step has set it"
        self._unreadable[path] = Unavailable(str(unsupported(self._module, f" {reason}", _ADVICE)))

    def hide(self, *, in_hook: bool = False) -> None:
        """Replace the attributes that must not be read, for the length of a step or a hook."""
        if not self._unreadable:
            return
        self._list_attributes()
        for path, stand_in in self._unreadable.items():
            if in_hook and path in self._for_hooks:
                continue
            if (values := self._values_by_path.get(path[:-1])) is not None:
                self._replace(values, path[-1], stand_in)

    def unhide(self) -> None:
        """Put back what `hide` has replaced. An attribute that a hook has set is readable again."""
        hidden, self._hidden = self._hidden, []
        for values, key, original, stand_in in hidden:
            if values.get(key) is not stand_in:
                self._unreadable = {p: v for p, v in self._unreadable.items() if v is not stand_in}
            elif original is _MISSING:
                del values[key]
            else:
                values[key] = original

    def begin(self, *, trains: bool) -> None:
        """Record the attributes before a step."""
        self._list_attributes()
        self.hide()
        self._lists = list(self._own_lists)
        if not trains:  # Other workers hold the earlier batches' items until the validation ends.
            for index, (path, items) in enumerate(self._lists):
                values = self._values_by_path.get(path[:-1])
                if values is not None and (not items or path in self._appended):
                    self._lists[index] = path, _WatchedList(items)
                    self._replace(values, path[-1], self._lists[index][1])
        self._before = [dict(holder.values) for holder in self._holders]
        self._ends = [_end_of(items) for _, items in self._lists]
        self._mutable = self._own_mutable if trains else self._own_mutable + self._buffers
        self._markers = [change_marker(value) for _, value in self._mutable]

    def end(self, *, is_trial: bool) -> StepEffects:
        """Undo the step's changes and return them, or raise if they cannot be made right."""
        effects, problems = StepEffects({}, {}, {}, {}), []
        for (path, items), (length, last) in zip(self._lists, self._ends, strict=True):
            if added := list.__getitem__(items, slice(length, None)):
                effects.appended[path] = added
                del items[length:]
                if getattr(items, "was_read", False):
                    problems.append(f"reads {describe(path)} while it is being filled")
            if (end := _end_of(items))[0] != length or end[1] is not last:
                problems.append(f"changes the earlier items of {describe(path)}")
        for holder, values in zip(self._holders, self._before, strict=True):
            self._undo_assignments(holder, values, effects, is_trial)
        self._appended.update(effects.appended)
        self.unhide()
        for (path, value), marker in zip(self._mutable, self._markers, strict=True):
            if change_marker(value) != marker:
                problems.append(f"changes {describe(path)} in place")
        if problems:
            raise unsupported(self._module, f" has a step that {problems[0]}", _ADVICE)
        return effects

    def _undo_assignments(
        self, holder: Holder, before: dict[Any, Any], effects: StepEffects, is_trial: bool
    ) -> None:
        """Undo a step's assignments to one holder, except for flags and values set just once."""
        values = holder.values
        for key in assigned_keys(holder, before):
            value, old, path = values[key], before.get(key, _MISSING), (*holder.path, key)
            if type(value) is bool and not is_trial:
                if key != "training":
                    effects.flags[path] = value
                continue
            is_first = (old is None or old is _MISSING) and path not in self._assigned
            if type(value) is list and old is _MISSING and hasattr(values, "default_factory"):
                effects.appended[path] = value
            elif is_first and not is_trial:
                self._assigned.add(path)
                effects.initialized[path] = _checksum(value)
                effects.assigned[path] = value
                self.refresh()
                continue
            elif not is_trial and not _is_same(old, value):
                effects.assigned[path] = value
                if path not in self._unreadable or path in self._for_hooks:
                    self.make_unreadable(path)
            if old is _MISSING:
                del values[key]
            else:
                values[key] = old

    def _replace(self, values: dict[Any, Any], key: Any, stand_in: Any) -> None:
        """Put `stand_in` in a value's place until `unhide`."""
        self._hidden.append((values, key, values.get(key, _MISSING), stand_in))
        values[key] = stand_in

    def _list_attributes(self) -> None:
        """List the holders, the lists and the other mutable values, if they may have changed."""
        if not self._is_stale:
            return
        items = list(walk(self._module, every_module=False))
        slots = [item for item in items if not isinstance(item, Holder)]
        self._holders = [item for item in items if isinstance(item, Holder)]
        self._values_by_path = {holder.path: holder.values for holder in self._holders}
        self._own_lists = [(path, value) for path, value in slots if type(value) is list]
        mutable = (torch.Tensor, np.ndarray, set, deque)
        self._own_mutable = [(path, value) for path, value in slots if isinstance(value, mutable)]
        self._buffers = [((name,), b) for name, b in self._module.named_buffers(recurse=False)]
        self._is_stale = False


def _end_of(items: list[Any]) -> tuple[int, Any]:
    """Return a list's length and its last item, without counting as a read of it."""
    length = list.__len__(items)
    return length, list.__getitem__(items, -1) if length else None


def _is_same(old: Any, new: Any) -> bool:
    """Return whether an assignment has left a number or a string as it was."""
    return type(old) is type(new) and isinstance(new, int | float | str) and old == new


def _checksum(value: Any) -> str:
    """Return a text that differs if two workers have computed `value` from different samples."""
    tensors = tensors_in(value, 0, scalars=True)
    sums = [(tuple(tensor.shape), tensor.detach().double().sum().item()) for tensor in tensors]
    return repr(sums or (value if isinstance(value, int | float | np.ndarray) else ""))
