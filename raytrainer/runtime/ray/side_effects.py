"""Detects lasting changes that the user's code has made to a worker's process.

Such a worker is replaced before it serves another `fit`, `evaluate` or `predict` call.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from raytrainer.runtime.process_setup import unrestored_torch_state
from raytrainer.utils.machine import is_user_file

# These packages change their own attributes as they work.
_UNWATCHED = ("ray", "raytrainer", "sys", "__main__")
# These packages were imported before any job. Some may not be installed: `sitecustomize` adds them.
_INFRASTRUCTURE = {name.partition(".")[0] for name in sys.modules.copy()} - {"__main__"}
_PLAIN = (bool, int, float, str)


class SideEffectDetector:
    """Detects monkey patches, changed global settings and threads that a job has left behind."""

    def __init__(self) -> None:
        self._settings = _settings()
        self._modules: dict[str, Any] = {}
        self._namespaces: list[tuple[Mapping[str, Any], dict[str, Any]]] = []
        self._watch_new_modules()

    def has_side_effects(self) -> bool:
        """Return whether a job has changed a global setting, patched a library or left a thread.

        Any of these could change the result of the next job in this process.
        """
        if _settings() != self._settings or _users_thread_runs():
            return True
        for now, before in self._namespaces:
            if not _equal(now, before):
                if any(_is_patch(name, before.get(name), new) for name, new in list(now.items())):
                    return True
                before.clear()
                before.update(now)
        return any(any(map(_is_users_code, entry.values())) for entry in self._watch_new_modules())

    def _watch_new_modules(self) -> list[dict[str, Any]]:
        """Start watching newly imported libraries for monkey patches, by copying their attributes.

        Returns the copies, one dict for each module and class.
        """
        modules = sys.modules.copy()
        new = [pair for pair in modules.items() if self._modules.get(pair[0]) is not pair[1]]
        self._modules = modules
        watched = [(entry, dict(entry)) for pair in new for entry in _namespaces(*pair)]
        self._namespaces += watched
        return [copy for _, copy in watched]


def _settings() -> list[Any]:
    """Return the global torch, NumPy, warnings and logging settings that outlast a job.

    Nothing resets these between jobs, so a changed value means that the worker must be replaced.
    """
    errors = [
        entry for entry in warnings.filters if entry[0] == "error" and entry[1:4:2] == (None,) * 2
    ]
    return [unrestored_torch_state(), np.geterr(), errors, logging.root.manager.disable]


def _namespaces(name: str, module: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the attributes of an installed module, and of each class that it defines."""
    if not issubclass(type(module), ModuleType) or name.partition(".")[0] in _UNWATCHED:
        return
    attributes = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
    spec = attributes.get("__spec__")
    if spec is None or not spec.origin or (spec.has_location and is_user_file(spec.origin)):
        return
    yield attributes
    for value in list(attributes.values()):
        if issubclass(type(value), type) and vars(value).get("__module__") == name:
            yield vars(value)


def _equal(now: Mapping[str, Any], before: dict[str, Any]) -> bool:
    """Return whether two namespaces are equal. A comparison that raises counts as unequal."""
    with contextlib.suppress(Exception):  # An attribute that was replaced may be an array.
        return now == before
    return False


def _is_patch(name: str, old: Any, new: Any) -> bool:
    """Return whether an attribute's change is the user's monkey patch.

    Libraries also change their own attributes, to count, cache and wrap functions.
    """
    if new is old:
        return False
    if type(old) in _PLAIN:
        is_counter = type(old) is type(new) is int and new > old
        return not (name.startswith("_") or is_counter) and type(new) is type(old) and new != old
    if callable(old) and callable(new) and getattr(old, "__name__", None) == name:
        swapped = getattr(new, "__name__", name) != name and not isinstance(new, FunctionType)
        return swapped or _is_users_code(new) or _is_other_function(old, new)
    return _is_users_code(new)


def _is_other_function(old: Any, new: Any) -> bool:
    """Return whether `new`, which replaces `old`, is a top-level function with a different name.

    That indicates a monkey patch, such as `F.relu = F.silu`, and not a library's own wrapper.
    """
    return isinstance(new, FunctionType) and new.__qualname__ == new.__name__ != old.__name__


def _is_users_code(value: Any) -> bool:
    """Return whether `value` is, or wraps, a function that the user has defined."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return _is_users_code(value.__func__)
    if kind in (property, partial):
        return _is_users_code(value.fget if kind is property else value.func)
    return kind is FunctionType and _is_user_source(value.__code__.co_filename, value.__globals__)


def _is_user_source(file: str, namespace: Mapping[str, Any]) -> bool:
    """Return whether code from `file`, with these globals, is the user's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if file.startswith("<") and package != "__main__":  # A library has generated it.
        return False
    return package not in _INFRASTRUCTURE and is_user_file(file)


def _users_thread_runs() -> bool:
    """Return whether another thread is running the user's code."""
    others = (top for ident, top in sys._current_frames().items() if ident != threading.get_ident())
    frames = (frame for top in others for frame, _ in traceback.walk_stack(top))
    return any(_is_user_source(frame.f_code.co_filename, frame.f_globals) for frame in frames)
