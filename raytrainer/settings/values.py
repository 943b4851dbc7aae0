"""Defines how the settings that have no named options are read, overridden and written.

Settings come in layers: the script's defaults, files, and flags. A `Setting` puts the value of one
layer over that of the layers below it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raytrainer.config_objects import as_container
from raytrainer.errors import ConfigError
from raytrainer.settings.placeholders import find_placeholders, is_placeholder, not_stored
from raytrainer.settings.yaml_text import BOOLEAN_WORDS, BOOLEANS, NULLS, Unquoted, read_number
from raytrainer.utils import validation

UNSET: Any = object()  # No layer has given the value.
_ZERO_PADDED = re.compile(r"[-+]?0[0-9_]+")


class Setting:
    """Describes what one field of the trainer, or of one of its options, may hold."""

    def override(self, lower: Any, value: Any, path: str) -> Any:
        """Return the result of giving `value` over `lower`, which may be `UNSET`.

        `path` is the setting's dotted name, for messages. A placeholder overrides nothing.
        """
        if is_placeholder(value):
            return str(value) if lower is UNSET else lower
        return self._merge(lower, _without_omegaconf(value, path), path)

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        raise NotImplementedError

    def dump(self, value: Any) -> Any:
        """Return a trainer's value as plain data, or `UNSET` if it is to be left out."""
        return _scalar_data(value)


class CodeSetting(Setting):
    """Describes a setting that holds Python objects, which no file or flag can give."""

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        items = value.values() if isinstance(value, dict) else value
        if any(isinstance(item, str | dict) for item in _as_list(items)):
            raise ConfigError(
                f"{path} takes Python objects, and settings never import or run what they name. "
                "Pass it as an argument of from_config or from_cli."
            )
        return value

    def dump(self, value: Any) -> Any:
        is_empty = value is None or (isinstance(value, dict | list | tuple) and not value)
        return UNSET if is_empty else not_stored(value)


@dataclass(frozen=True)
class ScalarSetting(Setting):
    """Describes a setting that holds a text, a number, a boolean or None, as `types` says."""

    types: frozenset[type]

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        if isinstance(value, Unquoted) or (
            isinstance(value, str) and value and str not in self.types
        ):
            value = self._read(str(value))
        # `1e5` is a count, but `1.0` may be meant as a fraction.
        is_whole = isinstance(value, float) and value.is_integer() and value > 1
        return int(value) if is_whole and int in self.types and float not in self.types else value

    def _read(self, text: str) -> Any:
        """Convert unquoted text. What fits none of the types stays text, for the validation."""
        if text in NULLS:
            return None
        if bool in self.types and (word := text.lower()) in BOOLEANS | BOOLEAN_WORDS:
            return (BOOLEANS | BOOLEAN_WORDS)[word]
        if self.types & {int, float} and (number := read_number(text)) is not None:
            return number
        return {"0": False, "1": True}.get(text, text) if bool in self.types else text

    def dump(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return str(value) if isinstance(value, torch.device | str) else _scalar_data(value)


@dataclass(frozen=True)
class ListSetting(Setting):
    """Describes a setting that holds a list of scalars. One alone stands for a list of it."""

    item: ScalarSetting

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        if is_null(value):
            return UNSET
        if not isinstance(value, list | str | int):
            return value
        return [self.item.override(UNSET, item, path) for item in _as_list(value)]

    def dump(self, value: Any) -> Any:
        is_list = isinstance(value, Collection) and not isinstance(value, str)
        return _nested_data(list(value) if is_list else value)


@dataclass(frozen=True)
class DictSetting(Setting):
    """Describes a mapping with keys of the user's choice, such as `params`.

    An unquoted value takes the type of the value that it overrides, if there is one.

    Attributes:
        holds_labels: Whether the values are labels, whose spelling is therefore kept.
    """

    holds_labels: bool = False

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        if is_null(value):
            return lower
        value = as_container(value)
        validation.check_instance(path, value, Mapping, "a mapping, such as {key: value}")
        return self._merge_item(lower, value, path)

    def dump(self, value: Any) -> Any:
        return _nested_data(value)

    def _merge_item(self, lower: Any, value: Any, path: str) -> Any:
        """Return any value inside the mapping, given over `lower`."""
        value = _without_omegaconf(value, path)
        if isinstance(value, Mapping):
            merged = dict(lower) if isinstance(lower := as_container(lower), dict) else {}
            for name, item in value.items():
                key = _read_key(name)
                merged[key] = self._merge_item(merged.get(key, UNSET), item, f"{path}.{key}")
            return merged
        if lower is not UNSET and any(find_placeholders(value)):
            return lower
        if type(value) is list:
            has_one_type = isinstance(lower, list | tuple) and len(set(map(type, lower))) == 1
            example = lower[0] if has_one_type and not isinstance(lower[0], dict) else UNSET
            items = [self._merge_item(example, item, path) for item in value]
            return tuple(items) if isinstance(lower, tuple) else items
        if isinstance(value, Unquoted):
            value = self._read(lower, str(value), path)
        return Path(value) if isinstance(lower, Path) and isinstance(value, str) else value

    def _read(self, lower: Any, text: str, path: str) -> Any:
        """Convert unquoted text, with the help of the value `lower` that it overrides."""
        if text in NULLS:
            return None
        word, number = text.lower(), read_number(text)
        if self.holds_labels:
            value = BOOLEANS.get(text, number)
            return value if str(value).lower() == text and value is not None else text
        if isinstance(lower, str | Path) and not is_placeholder(lower):
            return text
        if word in BOOLEANS or (isinstance(lower, bool) and word in BOOLEAN_WORDS):
            return (BOOLEANS | BOOLEAN_WORDS)[word]
        if word in BOOLEAN_WORDS:
            fix = f"it may be a boolean or a word. Write true or false, or '{text}' with its quotes"
            validation.refuse(path, text, fix)
        if not isinstance(lower, int | float):
            return text if number is None or _ZERO_PADDED.fullmatch(text) else number
        if number is None:
            return float(word) if word in ("inf", "-inf") else text
        is_count = isinstance(lower, int) and "e" in word and float(number).is_integer()
        return int(number) if is_count else number


class PlanSetting(DictSetting):
    """Describes a tensor-parallel plan, which maps dotted patterns of module names to styles.

    Nested keys are joined by dots, since a flag's name is split at them. Null removes the plan.
    """

    def _merge(self, lower: Any, value: Any, path: str) -> Any:
        if is_null(value):
            return None
        validation.check_instance(path, value, Mapping, "a mapping, such as {fc1: colwise}")
        plan = dict(lower) if isinstance(lower, Mapping) else {}
        for key, item in value.items():
            if isinstance(item, Mapping):
                plan = self._merge(plan, {f"{key}.{name}": item[name] for name in item}, path)
            else:
                plan[str(key)] = str(item) if isinstance(item, str) else item
        return plan


def _scalar_data(value: Any) -> Any:
    """Return `value` as a scalar that YAML can hold, or else a placeholder."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    return str(value) if isinstance(value, Path) else not_stored(value)


def _nested_data(value: Any) -> Any:
    """Return `value` as dicts, sequences and scalars, with a placeholder for any other object."""
    value = as_container(value)
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return {key: _nested_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):  # Redaction takes a tuple for a user and a password.
        return (list if isinstance(value, list) else tuple)(map(_nested_data, value))
    return _scalar_data(value)


def is_null(value: Any) -> bool:
    """Return whether `value` is None, or unquoted text that spells it."""
    return value is None or (isinstance(value, Unquoted) and value in NULLS)


def _as_list(value: Any) -> list[Any]:
    """Return the items of a collection, or any other value as a list of one."""
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def _read_key(key: Any) -> Any:
    """Convert an unquoted key. It is text, unless it is a plainly written whole number."""
    if not isinstance(key, Unquoted):
        return key
    number = read_number(key)
    return number if isinstance(number, int) and str(number) == key else str(key)


def _without_omegaconf(value: Any, path: str) -> Any:
    """Return an OmegaConf container as resolved dicts and lists, and any other value as it is."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    try:
        return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ConfigError(f"OmegaConf cannot resolve {path or 'the settings'}: {error}") from None
