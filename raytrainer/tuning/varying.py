"""A trial's own trainer settings, and the names in its config that were meant as such."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from types import CodeType
from typing import Any

from raytrainer import checks
from raytrainer.learner import Learner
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


class Config(dict[str, Any]):
    """Notes which of its keys are read. Whatever goes through all of them reads them all."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        self.read.update(super().keys())
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(super().items()),)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.read.add(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        self.read.update(super().keys())
        return super().items()


def varied(settings: Settings, vary: Vary | None, config: Config) -> Settings:
    changes = {} if vary is None else vary(config)
    checks.instance("what `settings` returned", changes, Mapping, "a dict of Trainer fields")
    for name in changes:
        if name not in _FIELDS:
            checks.refuse("what `settings` returned", name, "the Trainer has no such field")
        for why, names in _SHARED.items():
            if name in names:
                checks.refuse("what `settings` returned", name, f"it cannot vary, since {why}")
    own = replace(settings, **changes)
    return replace(own, params={**settings.params, **own.params})


def unheeded(names: Iterable[str], read: set[str], *code: Any) -> list[str]:
    """A warning for each field of the trainer among `names` that was not read, and will not be.

    A function that has kept the config may read it later, on a worker. So `code` is searched too.
    """
    later = {constant for each in code for constant in _constants(each)}
    return [
        f"{_OPENING} {name!r}, a setting of the Trainer, but nothing reads it, so "
        f"every trial has the same. Pass settings=lambda config: {{{name!r}: config[{name!r}]}}."
        for name in names
        if name in _FIELDS and name not in read and name not in later
    ]


def is_unheeded(warning: str) -> bool:
    return warning.startswith(_OPENING)


def _constants(value: Any) -> Iterator[Any]:
    if isinstance(value, Learner):
        owners = (value, *value.phases)
        yield from (c for own in owners for part in vars(own).values() for c in _constants(part))
    elif isinstance(code := getattr(value, "__code__", value), CodeType):
        for constant in code.co_consts:
            yield from [constant] if isinstance(constant, str) else _constants(constant)
