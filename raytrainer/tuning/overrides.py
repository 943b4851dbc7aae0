"""Works out which `Trainer` settings a sweep's trial overrides, and applies the overrides.

They come from the sweep's `settings` function, and from config keys that name a `Trainer` field,
such as `epochs`, but that the user's code never reads.
"""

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
from raytrainer.utils.machine import is_user_file

SettingsFunction = Callable[[dict[str, Any]], Mapping[str, Any]]

_TRAINER_FIELDS = [field.name for field in fields(TrainerConfig)]
# In a space, these names can hardly mean anything but the trainer's fields.
_AUTO_APPLIED_FIELDS = {
    "seed",
    "epochs",
    "max_steps",
    "max_seconds",
    "deterministic",
    "validate_every",
}
# The fields that cannot vary between trials, by the reason that the error message gives.
_SWEEP_WIDE_FIELDS = {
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


def overrides_for(
    settings_fn: SettingsFunction | None, config: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the `Trainer` fields that the sweep's `settings` function sets for a trial's config.

    Raises `ConfigError` for a field that does not exist, or that cannot vary between trials.
    """
    changes = {} if settings_fn is None else settings_fn(dict(config))
    validation.check_instance(
        "what `settings` returned", changes, Mapping, "a dict of Trainer fields"
    )
    for name in changes:
        if name not in _TRAINER_FIELDS:
            validation.refuse("what `settings` returned", name, "the Trainer has no such field")
        for reason, names in _SWEEP_WIDE_FIELDS.items():
            if name in names:
                validation.refuse(
                    "what `settings` returned", name, f"it cannot vary, since {reason}"
                )
    return changes


def apply_overrides(settings: TrainerConfig, changes: Mapping[str, Any]) -> TrainerConfig:
    """Return the trainer's settings with `changes` applied. The `params` dicts are merged."""
    overridden = replace(settings, **changes)
    return replace(overridden, params={**settings.params, **overridden.params})


def find_unread_settings(
    config: Mapping[str, Any],
    fixed: Collection[str],
    *,
    given: list[Any],
    built: list[Any],
    torch_seed: int,
) -> dict[str, Any]:
    """Return the entries of a trial's config that must be applied as `Trainer` settings.

    These are entries such as `epochs` or `seed`, which name a `Trainer` field but which the user's
    code never reads, so that they would otherwise have no effect. Reads cannot be tracked, since
    YAML and OmegaConf need the config to be a plain dict. So a key counts as read if the user's
    code contains it as a string or an attribute name.

    Args:
        config: The trial's config.
        fixed: The config's keys whose value is the same in all trials.
        given: The user's functions that received the config.
        built: The learner and data that `build` returned, which may read the config on a worker.
        torch_seed: torch's seed after those functions ran. The trainer seeds torch again, so a
            seed that they set has no effect on a model that is built later.

    Raises:
        ConfigError: If an unread entry varies between trials, and names a field that is not in
            `_AUTO_APPLIED_FIELDS`.
    """
    strings = list(_reachable_strings([*given, *built], set()))
    literals = {string for string in strings if not isinstance(string, _AttributeName)}
    read_names = _TRAINER_FIELDS if any(map(_reads_all_keys, given)) else strings
    unread = {
        name: config[name] for name in config if name in _TRAINER_FIELDS and name not in read_names
    }
    unread.pop("seed", None)
    if isinstance(seed := config.get("seed"), int | np.integer) and seed >= 0:
        is_lost = torch_seed == seed and not isinstance(getattr(built[0], "model", None), nn.Module)
        if "seed" not in literals or is_lost:
            unread["seed"] = int(seed)
    for name in sorted(unread.keys() - _AUTO_APPLIED_FIELDS - set(fixed)):
        fix = "it is a field of the Trainer, but nothing reads it, so all trials would be the same"
        reason = next(
            (reason for reason, names in _SWEEP_WIDE_FIELDS.items() if name in names), None
        )
        advice = (
            f"It cannot vary, since {reason}"
            if reason
            else "Set it with settings=lambda config: ..."
        )
        validation.refuse("a name in the sweep's space", name, f"{fix}. {advice}")
    return {name: value for name, value in unread.items() if name in _AUTO_APPLIED_FIELDS}


class _AttributeName(str):
    """Marks a string found in the user's code as an attribute name rather than a string literal.

    An example is `lr` in `config.lr`, which is how code reads an OmegaConf config.
    """


def _reads_all_keys(function: Any) -> bool:
    """Return whether a function may read every key of a dict, as `Options(**config)` does."""
    code = getattr(function, "__code__", None)
    instructions = dis.get_instructions(code) if code else ()
    return any(
        instruction.opname == "DICT_MERGE" or instruction.argval == "items"
        for instruction in instructions
    )


def _reachable_strings(values: Iterable[Any], seen: set[int]) -> Iterator[str]:
    """Yield each string reachable from `values`, including literals and names in the user's code.

    The caller searches these strings to tell which keys of a trial's config the user's code reads.
    """
    for value in values:
        if isinstance(value, str):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            yield from _reachable_strings(_referents(value), seen)


def _referents(value: Any) -> Iterator[Any]:
    """Yield the objects that `value` refers to directly, such as a function's code and globals.

    A function that belongs to a library yields nothing, so that only the user's code is searched.
    """
    if isinstance(value, Learner | Phase):
        yield from (*vars(value).values(), *getattr(value, "phases", ()))
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, CodeType):
        yield from (*value.co_consts, *map(_AttributeName, value.co_names))
    elif isinstance(value, tuple | frozenset):
        yield from (item for item in value if isinstance(item, str))
    elif isinstance(value, FunctionType):
        is_raytrainers = str(value.__module__).partition(".")[0] == "raytrainer"
        if is_user_file(value.__code__.co_filename) and not is_raytrainers:
            yield from (value.__code__, value.__defaults__)
            yield from map(value.__globals__.get, _global_names(value.__code__))
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is still empty.
                    yield cell.cell_contents
    elif isinstance(value, type):
        yield from (item for item in vars(value).values() if not isinstance(item, str))
    else:
        yield type(value)


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a code object and its nested functions use."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()
