"""A trial's own trainer settings, and the names in its config that were meant as such."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from raytrainer import checks
from raytrainer.learner import Learner, Phase
from raytrainer.machine import is_users_file
from raytrainer.settings import Settings

Vary = Callable[[dict[str, Any]], Mapping[str, Any]]

_FIELDS = [each.name for each in fields(Settings)]
_OPENING = "The sweep's space names"
_SHARED = {
    "each trial is stored in the sweep's folder": (
        "name",
        "storage_path",
        "storage_filesystem",
        "if_exists",
    ),
    "the trials take over each other's workers": ("workers", "device"),
    "the trials are compared by it": ("monitor", "mode"),
    "it serves the whole sweep": ("loggers", "progress", "interrupter"),
}


def changes_by(vary: Vary | None, config: Mapping[str, Any]) -> Mapping[str, Any]:
    changes = {} if vary is None else vary(dict(config))
    checks.instance("what `settings` returned", changes, Mapping, "a dict of Trainer fields")
    for name in changes:
        if name not in _FIELDS:
            checks.refuse("what `settings` returned", name, "the Trainer has no such field")
        for why, names in _SHARED.items():
            if name in names:
                checks.refuse("what `settings` returned", name, f"it cannot vary, since {why}")
    return changes


def varied(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    own = replace(settings, **changes)
    return replace(own, params={**settings.params, **own.params})


def unheeded(names: Iterable[str], given: list[Any], built: list[Any]) -> list[str]:
    """A warning for each field of the trainer among `names` that the user's code never spells.

    The functions in `given` get the config, and what they have `built` may read it on a worker.
    It is a plain dict, as YAML's and OmegaConf's functions demand, so it cannot note its readers.
    """
    if any(map(_unpacks, given)):
        return []
    spelt = set(_words([*given, *built], set()))
    return [
        f"{_OPENING} {name!r}, a setting of the Trainer, but nothing reads it, so "
        f"every trial has the same. Pass settings=lambda config: {{{name!r}: config[{name!r}]}}."
        for name in names
        if name in _FIELDS and name not in spelt
    ]


def is_unheeded(warning: str) -> bool:
    return warning.startswith(_OPENING)


def _unpacks(function: Any) -> bool:
    """As in `Options(**config)`, which reads every name."""
    code = getattr(function, "__code__", None)
    found = dis.get_instructions(code) if code else ()
    return any(each.opname == "DICT_MERGE" or each.argval == "items" for each in found)


def _words(values: Iterable[Any], seen: set[int]) -> Iterator[str]:
    """The strings in these, and in what they use that no library has brought."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            yield from _words(_parts(value), seen)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Learner | Phase):
        yield from (*vars(value).values(), *getattr(value, "phases", ()))
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, CodeType):
        yield from value.co_consts
    elif isinstance(value, tuple | frozenset):
        yield from (each for each in value if isinstance(each, str))
    elif isinstance(value, FunctionType):
        ours = str(value.__module__).partition(".")[0] == "raytrainer"
        if is_users_file(value.__code__.co_filename) and not ours:
            yield from (value.__code__, value.__defaults__)
            yield from map(value.__globals__.get, _names(value.__code__))
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is still empty.
                    yield cell.cell_contents
    elif isinstance(value, type):
        yield from (each for key, each in vars(value).items() if not isinstance(each, str))
    else:
        yield type(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
