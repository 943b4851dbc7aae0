"""Finds methods of a callback that are named like hooks, but that nothing would call."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.train.context import Callback

HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
_EVENTS = "fit|train|training|epoch|step|batch|val|valid|validation|backward|update"
# Other trainers' spellings, such as `after_step` and `training_epoch_end`.
_FOREIGN_HOOK_NAME = re.compile(
    f"(before|after|pre|post)(_({_EVENTS}))+|(({_EVENTS})_)+(start|begin|end)"
)


def check_hook_names(callbacks: Sequence[Any], callers: Collection[Any]) -> None:
    """Raise a `ConfigError` if a callback has a method that is named like a hook but never called.

    An example is `on_batch_end`. Such a method counts as called if its name appears in the code of
    the callbacks' other methods or of the functions in `callers`, directly or through more methods.
    """
    methods = [
        (source, name, method) for source in callbacks for name, method in _list_methods(source)
    ]
    suspects = [entry for entry in methods if _looks_like_a_hook(*entry[1:])]
    reached = [*callers, *(m for _, name, m in methods if not _looks_like_a_hook(name, m))]
    while reached and suspects:
        words = {word for source in reached for word in _words_in_code(source)}
        reached = [method for _, name, method in suspects if _is_mentioned(name, words)]
        suspects = [entry for entry in suspects if not _is_mentioned(entry[1], words)]
    if suspects:
        names = " and ".join(f"{type(source).__name__}.{name}" for source, name, _ in suspects)
        raise ConfigError(
            f"{names} would never be called. The hooks are {', '.join(HOOKS)}. Use one of those, "
            "or give a method that is no hook another name."
        )


def _list_methods(callback: Any) -> list[tuple[str, Any]]:
    """Return the names and values of a callback's methods and properties."""
    return inspect.getmembers(type(callback), lambda m: inspect.isroutine(m) or type(m) is property)


def _looks_like_a_hook(name: str, method: Any) -> bool:
    """Return whether a method is named like a hook, but is not one of `HOOKS`."""
    named = re.match("on[_A-Z]", name) or _FOREIGN_HOOK_NAME.fullmatch(name)
    return bool(named) and name not in HOOKS and callable(method)


def _is_mentioned(name: str, words: Collection[str]) -> bool:
    """Return whether code may call the method `name`, given the `words` that occur in that code.

    `words` are the code's identifiers and string constants. A prefix of `name` such as `"on_"`
    counts too, since the code may build the name from it.
    """
    return name in words or any(
        w.startswith("on_") and w.endswith("_") and name.startswith(w) for w in words
    )


def _words_in_code(value: Any) -> Iterator[str]:
    """Yield the names and strings in a function's code, through decorators and partials."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from value.co_names
        yield from _words_in_code(value.co_consts)
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _words_in_code(item)
    elif isinstance(value, property):
        yield from _words_in_code(value.fget)
    elif isinstance(value, functools.partial):
        yield from _words_in_code((value.func, *value.args, *value.keywords.values()))
    elif inspect.ismethod(value):
        yield value.__name__
        yield from _words_in_code(value.__func__)
    elif inspect.isfunction(value):
        yield from _words_in_code((value.__code__, getattr(value, "__wrapped__", None)))
    elif callable(value) and not isinstance(value, type):
        yield from _words_in_code(getattr(type(value).__call__, "__code__", None))
