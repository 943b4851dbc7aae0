"""Turns a wrong argument of a settings class into a `ConfigError` that names the right one."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
from collections.abc import Collection
from typing import Any, TypeVar

from raytrainer.errors import ConfigError
from raytrainer.utils import foreign_arguments

T = TypeVar("T", bound=type)

# In the option classes, these names of other libraries mean one of ours, if the class has it.
_OPTION_SYNONYMS = {"monitor": "metric", "k": "n", "save_top_k": "n", "uri": "tracking_uri"}


def check_argument_names(cls: T) -> T:
    """Make a dataclass raise `ConfigError`, not `TypeError`, for unknown or missing arguments."""
    init = vars(cls)["__init__"]
    signature = inspect.signature(init)
    names = list(signature.parameters)[1:]

    @functools.wraps(init)
    def checked_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if unknown := [name for name in kwargs if name not in names]:
            lines = (explain_unknown(cls.__name__, name, names) for name in unknown)
            raise ConfigError("\n".join(lines))
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            example = names[min(len(args), len(names)) - 1]
            fix = f". Pass the settings by name, as in {example}=..." if args else ""
            raise ConfigError(f"{cls.__name__}: {error}{fix}") from None
        init(self, *args, **kwargs)

    cls.__init__ = checked_init  # type: ignore[misc]
    return cls


def explain_unknown(owner: str, name: str, known: Collection[str]) -> str:
    """Return the message for a setting `name` that is not among the `known` ones of `owner`."""
    if owner in ("Trainer", "Learner"):
        fix = _fix_for_trainer_or_learner(owner, name, known)
    elif _OPTION_SYNONYMS.get(name) in known:
        fix = f"Use {_OPTION_SYNONYMS[name]}."
    elif nearest := nearest_name(name, known):
        fix = f"Did you mean {nearest}?"
    else:
        advice = foreign_arguments.advice_for(name) if owner.lower() == "checkpoints" else None
        fix = advice and f"{advice}."
    return f"{owner} has no setting {name!r}. {fix or 'Its settings are ' + ', '.join(known) + '.'}"


def nearest_name(name: str, known: Collection[str], similarity: float = 0.6) -> str | None:
    """Return the name in `known` that is spelled most like `name`, if any is similar enough."""
    return next(iter(difflib.get_close_matches(name.lower(), known, 1, similarity)), None)


def _fix_for_trainer_or_learner(owner: str, name: str, known: Collection[str]) -> str | None:
    """Return the fix for an unknown argument, which may belong to the other of the two classes."""
    other = "Learner" if owner == "Trainer" else "Trainer"
    # Both classes import this module, so they are looked up only when there is an error.
    others = inspect.signature(getattr(importlib.import_module("raytrainer"), other)).parameters
    meant = name if name in others else foreign_arguments.field_for(name)
    if meant in known:
        return f"Use {meant}."
    if meant in others:
        return f"It belongs to the {other}: use {other}({meant}=...)."
    if advice := foreign_arguments.advice_for(name):
        return f"{advice}."
    if nearest := nearest_name(name, [*known, *others]):
        return f"Did you mean {nearest if nearest in known else f'{other}({nearest}=...)'}?"
    return None
