"""Refuses a callback's method that looks like a hook, and that nothing would ever call."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any

from raytrainer.errors import ConfigError

HOOKS = ("on_start", "on_step_end", "on_validation_end", "on_epoch_end")

_EVENTS = "fit|train|training|epoch|step|batch|val|valid|validation|backward|update"
# Other trainers' spellings, such as `after_step` and `training_epoch_end`.
_FOREIGN = re.compile(f"(before|after|pre|post)(_({_EVENTS}))+|(({_EVENTS})_)+(start|begin|end)")


def check_hook_names(callbacks: Sequence[Any], callers: Collection[Any]) -> None:
    """A method is a helper if the callbacks' other methods or the `callers` lead to it."""
    methods = [(each, name, method) for each in callbacks for name, method in _methods(each)]
    suspects = [entry for entry in methods if _looks_like_a_hook(*entry[1:])]
    reached = [*callers, *(m for _, name, m in methods if not _looks_like_a_hook(name, m))]
    while reached and suspects:
        words = {word for each in reached for word in _words(each)}
        reached = [method for _, name, method in suspects if _is_named(name, words)]
        suspects = [entry for entry in suspects if not _is_named(entry[1], words)]
    if suspects:
        names = " and ".join(f"{type(each).__name__}.{name}" for each, name, _ in suspects)
        raise ConfigError(
            f"{names} would never be called. The hooks are {', '.join(HOOKS)}. Use one of those, "
            "or give a method that is no hook another name."
        )


def _methods(callback: Any) -> list[tuple[str, Any]]:
    return inspect.getmembers(type(callback), lambda m: inspect.isroutine(m) or type(m) is property)


def _looks_like_a_hook(name: str, method: Any) -> bool:
    named = re.match("on[_A-Z]", name) or _FOREIGN.fullmatch(name)
    return bool(named) and name not in HOOKS and callable(method)


def _is_named(name: str, words: Collection[str]) -> bool:
    """A prefix, as in `getattr(self, f"on_{event}")`, names all that begin with it."""
    return name in words or any(
        w.startswith("on_") and w.endswith("_") and name.startswith(w) for w in words
    )


def _words(value: Any) -> Iterator[str]:
    """Yield the names and strings in a function's code, through decorators and partials."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from value.co_names
        yield from _words(value.co_consts)
    elif isinstance(value, tuple | frozenset):
        for each in value:
            yield from _words(each)
    elif isinstance(value, property):
        yield from _words(value.fget)
    elif isinstance(value, functools.partial):
        yield from _words((value.func, *value.args, *value.keywords.values()))
    elif inspect.ismethod(value):
        yield value.__name__
        yield from _words(value.__func__)
    elif inspect.isfunction(value):
        yield from _words((value.__code__, getattr(value, "__wrapped__", None)))
    elif callable(value) and not isinstance(value, type):
        yield from _words(getattr(type(value).__call__, "__code__", None))
