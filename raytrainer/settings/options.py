"""Derives the settings of the trainer and of its option classes from their dataclass fields."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from raytrainer.checkpoint.config import Checkpoints, KeepBest, KeepLast
from raytrainer.control.early_stopping import EarlyStopping
from raytrainer.distributed.tensor_parallel.config import TensorParallel
from raytrainer.errors import ConfigError
from raytrainer.settings.placeholders import find_placeholders, is_placeholder, not_stored
from raytrainer.settings.values import (
    UNSET,
    CodeSetting,
    DictSetting,
    ListSetting,
    PlanSetting,
    ScalarSetting,
    Setting,
    is_null,
)
from raytrainer.settings.yaml_text import Unquoted, read_number
from raytrainer.utils import validation
from raytrainer.utils.argument_names import explain_unknown, nearest_name

_SCALAR_TYPES = frozenset({str, int, float, bool})
_BOOLEAN = ScalarSetting(frozenset({bool}))
# A trainer is built without these if they were not stored, since no script expects them of a file.
_OPTIONAL_CODE = ("callbacks", "metrics", "progress", "loggers")


@dataclass(frozen=True)
class StepRange:
    """Describes a `range` of steps.

    Args:
        start: The first step.
        stop: The step after the last one.
        step: The distance between two steps.
    """

    start: int
    stop: int
    step: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validation.check_integer(f"profile.{name}", value, 1 if name == "step" else 0)


@dataclass(frozen=True)
class Draft:
    """Holds the arguments that the layers so far have given for an instance of `cls`."""

    cls: type
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OptionsSetting(Setting):
    """Describes a dataclass, which is written as a mapping and overridden key by key.

    Attributes:
        cls: The dataclass.
        is_optional: Whether the setting may be None instead.
        takes_text: Whether the setting may be a text instead, as `strategy` may.
    """

    cls: type
    is_optional: bool = False
    takes_text: bool = False

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        settings = settings_of(self.cls)
        if is_null(value):
            return None if self.is_optional and not _is_blank(value) else lower
        if isinstance(value, str) and self.takes_text:
            return str(value)
        if isinstance(value, str | int | float | list):
            fix = f"use a mapping with the keys {', '.join(settings)}"
            validation.refuse(path, value, fix + (", or null" if self.is_optional else ""))
        if not isinstance(value, Mapping):
            return value
        if len(value) == 1 and _normalized(*value) == _normalized(self.cls.__name__):
            (inner,) = value.values()  # As in `strategy: {fsdp: {offload: true}}`.
            return self.override(lower, {} if is_null(inner) else inner, path)
        if unknown := [str(key) for key in value if key not in settings]:
            owner = path or "Trainer"
            raise ConfigError("\n".join(explain_unknown(owner, key, settings) for key in unknown))
        arguments = self.arguments_of(lower)
        for key, item in value.items():
            below = arguments.get(key, UNSET)
            arguments[str(key)] = settings[key].override(below, item, _join(path, key))
        return Draft(self.cls, {key: item for key, item in arguments.items() if item is not UNSET})

    def arguments_of(self, value: Any) -> dict[str, Any]:
        """Return the arguments of a draft, or those of an instance that are not its defaults."""
        if _class_of(value) is not self.cls:
            return {}
        if isinstance(value, Draft):
            return dict(value.arguments)
        pairs = ((spec, getattr(value, spec.name)) for spec in dataclasses.fields(self.cls))
        return {spec.name: item for spec, item in pairs if item != spec.default}

    def dump(self, value: Any) -> Any:
        if _class_of(value) is not self.cls:
            return super().dump(value)
        settings = settings_of(self.cls).items()
        data = {name: setting.dump(getattr(value, name)) for name, setting in settings}
        return {name: item for name, item in data.items() if item is not UNSET}


class SizedOptionsSetting(OptionsSetting):
    """Describes a dataclass for which its `size` alone may stand, as in `tensor_parallel: 2`."""

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        if is_null(value) or not isinstance(value, str | int | float):
            return super()._merge(lower, value, path)
        size = settings_of(self.cls)["size"].override(UNSET, value, path)
        return super()._merge(lower, {"size": size}, path) if _class_of(lower) is self.cls else size

    def arguments_of(self, value: Any) -> dict[str, Any]:
        return {"size": value} if isinstance(value, Integral) else super().arguments_of(value)


@dataclass(frozen=True)
class OptionsListSetting(Setting):
    """Describes a list of instances of several dataclasses, such as `loggers`.

    A list says which entries there are. A mapping changes, adds or removes those that it names.

    Attributes:
        choices: The dataclasses, by the names under which they are written.
        base: The entries that a mapping starts from, if no lower layer has given any.
    """

    choices: dict[str, OptionsSetting]
    base: Collection[Any] = ()

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        below = (
            [] if lower is UNSET else list(lower) if isinstance(lower, list | tuple) else [lower]
        )
        if isinstance(value, Mapping) and "type" not in value:
            entries = list(self.base) if lower is UNSET else below
            for name, item in value.items():
                entries = self._with_entry(entries, name, item, path)
            return entries
        if is_null(value):
            return lower if self.base or _is_blank(value) else []
        entries, classes = [], [choice.cls for choice in self.choices.values()]
        own = [entry for entry in below if _class_of(entry) not in classes]
        for entry in value if isinstance(value, list | tuple) else [value]:
            if is_placeholder(entry):
                entries.append(own.pop(0) if own else str(entry))
            elif isinstance(entry, str | Mapping):
                for name, item in _named_entries(entry):
                    cls = self._choice(name, path).cls
                    same = [old for old in below if _class_of(old) is cls][:1]
                    below = [old for old in below if not any(old is used for used in same)]
                    entries += self._with_entry(same, name, item, path)
            else:
                entries.append(entry)
        return entries

    def _with_entry(self, entries: list[Any], name: Any, value: Any, path: str) -> list[Any]:
        """Return `entries` with the first one of the class `name` changed, added or removed."""
        choice, path = self._choice(name, path), _join(path, name)
        if _is_blank(value):
            value = {}
        if "n" in settings_of(choice.cls) and _is_number(value):
            value = {"n": value}
        if isinstance(value, str | bool | None):
            is_on = _BOOLEAN.override(UNSET, value, path)
            validation.check_instance(path, is_on, bool, "true, false or a mapping of its settings")
            if not is_on:
                return [entry for entry in entries if _class_of(entry) is not choice.cls]
            value = {}
        for index, entry in enumerate(entries):
            if _class_of(entry) is choice.cls:
                changed = choice.override(entry, value, path)
                return [*entries[:index], changed, *entries[index + 1 :]]
        return [*entries, choice.override(UNSET, value, path)]

    def _choice(self, name: Any, path: str) -> OptionsSetting:
        """Return the option that `name` stands for, which may also be its class's name."""
        for key, choice in self.choices.items():
            if _normalized(name) in (key, _normalized(choice.cls.__name__)):
                return choice
        nearest = nearest_name(str(name), self.choices)
        raise ConfigError(
            f"{path} has no choice {str(name)!r}. {f'Did you mean {nearest}? ' if nearest else ''}"
            f"Its choices are {', '.join(self.choices)}. Pass anything else in Python."
        )

    def dump(self, value: Any) -> Any:
        names = {choice.cls: name for name, choice in self.choices.items()}
        return [
            {name: self.choices[name].dump(entry)}
            if (name := names.get(type(entry)))
            else not_stored(entry)
            for entry in value
        ]


@functools.cache
def settings_of(cls: type) -> dict[str, Setting]:
    """Return a `Setting` for each argument of a dataclass, chosen by the argument's annotation."""
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        with contextlib.suppress(
            NameError
        ):  # A user's subclass may name types that are not loaded.
            hints |= typing.get_type_hints(base)
    names = [spec.name for spec in dataclasses.fields(cls) if spec.init]
    return {
        name: _SPECIAL_SETTINGS.get(name) or _setting_for(name, hints.get(name)) for name in names
    }


def _setting_for(name: str, hint: Any) -> Setting:
    """Return the `Setting` for the field `name`, which has the annotation `hint`."""
    members = _members(hint)
    scalars = _SCALAR_TYPES.intersection(members)
    for member in members:
        origin, arguments = typing.get_origin(member), typing.get_args(member)
        if member is range or _is_options_class(member):
            cls = StepRange if member is range else member
            return OptionsSetting(cls, type(None) in members, str in members)
        if origin in (Mapping, dict):
            return DictSetting(holds_labels=name == "tags")
        if isinstance(origin, type) and issubclass(origin, Collection) and arguments:
            if classes := list(filter(_is_options_class, _members(arguments[0]))):
                return OptionsListSetting({c.__name__.lower(): OptionsSetting(c) for c in classes})
            if isinstance(item := _setting_for(name, arguments[0]), ScalarSetting):
                return ListSetting(item)
    return ScalarSetting(scalars) if scalars else CodeSetting()


def build_settings(value: Any, path: str = "") -> Any:
    """Construct the drafts in `value`, which validates them.

    Raises:
        ConfigError: If a setting is invalid or missing, or is still a placeholder.
    """
    if isinstance(value, Draft):
        given = {
            key: build_settings(item, _join(path, key)) for key, item in value.arguments.items()
        }
        given = {key: item for key, item in given.items() if item is not UNSET}
        for spec in dataclasses.fields(value.cls):
            is_required = spec.default is spec.default_factory is dataclasses.MISSING
            if is_required and spec.name not in given:
                raise ConfigError(f"{_join(path, spec.name)} is missing, and has no default")
        built = value.cls(**given)
        return range(built.start, built.stop, built.step) if type(built) is StepRange else built
    if type(value) is list:
        items = [
            item for item in (build_settings(item, path) for item in value) if item is not UNSET
        ]
        return tuple(items) if path == "checkpoints.keep" else items
    for where, text in find_placeholders(value, path):
        if where not in _OPTIONAL_CODE:
            raise ConfigError(
                f"The settings have only {text} for {where}. Give its value as an argument of "
                "from_config or from_cli, as a flag, or in the file."
            )
        logging.getLogger("raytrainer").warning(
            f"The settings have only {text} for {where}, so the trainer is built without that. "
            f"Pass {where}= to from_config or from_cli."
        )
        return UNSET
    return value


def _named_entries(entry: str | Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the names and values in a list's entry: `a`, `{a: {...}}` or `{type: a, ...}`."""
    if isinstance(entry, str):
        yield entry, {}
    elif "type" in entry:
        yield entry["type"], {key: item for key, item in entry.items() if key != "type"}
    else:
        yield from entry.items()


def _members(hint: Any) -> tuple[Any, ...]:
    """Return the alternatives of a union, or any other annotation alone."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _is_options_class(hint: Any) -> bool:
    """Return whether an annotation is a dataclass."""
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def _class_of(value: Any) -> type:
    """Return the class of an instance, or the one that a draft will build."""
    if isinstance(value, Draft):
        return value.cls
    return StepRange if isinstance(value, range) else type(value)


def _is_blank(value: Any) -> bool:
    """Return whether a key has nothing after it, as when the lines below it are commented out."""
    return isinstance(value, Unquoted) and not value


def _is_number(value: Any) -> bool:
    """Return whether `value` is a number, or unquoted text that spells one."""
    if isinstance(value, Unquoted):
        return read_number(value) is not None
    return type(value) in (int, float)


def _normalized(name: Any) -> str:
    """Return a name in lower case without separators, so that `keep_last` equals `KeepLast`."""
    return str(name).lower().replace("_", "").replace("-", "")


def _join(path: str, key: Any) -> str:
    """Return the dotted name of `key` within the setting `path`."""
    return f"{path}.{key}" if path else str(key)


# The annotations of these fields allow more than a file can hold.
_SPECIAL_SETTINGS: dict[str, Setting] = {
    "workers": ScalarSetting(frozenset({int})),
    "tensor_parallel": SizedOptionsSetting(TensorParallel),
    "plan": PlanSetting(),
    "metrics": CodeSetting(),
    "early_stopping": OptionsSetting(EarlyStopping, is_optional=True),
    "keep": OptionsListSetting(
        {"last": OptionsSetting(KeepLast), "best": OptionsSetting(KeepBest)}, Checkpoints().keep
    ),
}
