"""A trial's own trainer settings, and the names in its config that were meant as such."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import nn

from raytrainer.config import TrainerConfig
from raytrainer.learner import Learner, Phase
from raytrainer.utils import validation
from raytrainer.utils.machine import is_users_file

Vary = Callable[[dict[str, Any]], Mapping[str, Any]]

_FIELDS = [each.name for each in fields(TrainerConfig)]
# In a space, these names can hardly mean anything but the trainer's fields.
_APPLIED = {"seed", "epochs", "max_steps", "max_seconds", "deterministic", "validate_every"}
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
    validation.instance("what `settings` returned", changes, Mapping, "a dict of Trainer fields")
    for name in changes:
        if name not in _FIELDS:
            validation.refuse("what `settings` returned", name, "the Trainer has no such field")
        for why, names in _SHARED.items():
            if name in names:
                validation.refuse("what `settings` returned", name, f"it cannot vary, since {why}")
    return changes


def varied(settings: TrainerConfig, changes: Mapping[str, Any]) -> TrainerConfig:
    own = replace(settings, **changes)
    return replace(own, params={**settings.params, **own.params})


def unread_settings(
    config: Mapping[str, Any],
    fixed: Collection[str],
    *,
    given: list[Any],
    built: list[Any],
    seeded: int,
) -> dict[str, Any]:
    """Return the fields of the trainer that `config` names and the user's code never reads.

    The config is a plain dict, as YAML's and OmegaConf's functions demand, so it cannot note its
    readers. A name counts as read if the code spells it.

    Args:
        fixed: The names whose value is the same in all trials.
        given: The functions that got the config.
        built: What they built, which may read the config on a worker.
        seeded: torch's seed after they ran. The trainer seeds torch again, so setting it has no
            effect on a model that is built later.
    """
    found = list(_words([*given, *built], set()))
    texts = {word for word in found if not isinstance(word, _Attribute)}
    read = _FIELDS if any(map(_unpacks, given)) else found
    unread = {name: config[name] for name in config if name in _FIELDS and name not in read}
    unread.pop("seed", None)
    if isinstance(seed := config.get("seed"), int | np.integer) and seed >= 0:
        is_lost = seeded == seed and not isinstance(getattr(built[0], "model", None), nn.Module)
        if "seed" not in texts or is_lost:
            unread["seed"] = int(seed)
    for name in sorted(unread.keys() - _APPLIED - set(fixed)):
        fix = "it is a field of the Trainer, but nothing reads it, so all trials would be the same"
        why = next((why for why, names in _SHARED.items() if name in names), None)
        way = f"It cannot vary, since {why}" if why else "Set it with settings=lambda config: ..."
        validation.refuse("a name in the sweep's space", name, f"{fix}. {way}")
    return {name: value for name, value in unread.items() if name in _APPLIED}


class _Attribute(str):
    """A word that the code uses as an attribute's name, as it would with OmegaConf."""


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
        yield from (*value.co_consts, *map(_Attribute, value.co_names))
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
