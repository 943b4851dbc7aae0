"""Reads and writes YAML in which the setting, not the spelling, decides a value's type.

YAML alone would read `name: 007` as 7, `name: no` as false and `lr: 1e-3` as text. So the loader
leaves unquoted values as `Unquoted` text, which is converted once its setting is known.
"""

from __future__ import annotations

import math
import re
from typing import Any, ClassVar

import yaml

from raytrainer.errors import ConfigError
from raytrainer.utils import validation

NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "false": False}
BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_SPECIAL_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_MAX_NUMBER_LENGTH = 400
_NO_BREAK_SPACE = "\xa0"
_UNQUOTED_TAG = "!unquoted"


class Unquoted(str):
    """Holds a value that was written without quotes, whose type is not decided yet."""


def read_number(text: str) -> int | float | None:
    """Return the decimal number that `text` spells, or None if it spells none."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
        return number
    return _SPECIAL_FLOATS.get(text.lower())


class _SettingsLoader(yaml.SafeLoader):  # type: ignore[misc]
    """Loads YAML without guessing types, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}

    def compose_mapping_node(self, anchor: str | None) -> Any:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"{key.value!r} is given twice, first in line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def construct_unquoted(self, node: Any) -> Unquoted:
        """Return an unquoted value's text. Refuse `${...}`, and padding that looks like space."""
        if "${" in node.value:
            problem = (
                "${...} is not filled in. Pass OmegaConf.load(file) to from_config, or put the "
                "value in quotes if it is meant as it stands"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if node.value != node.value.strip(_NO_BREAK_SPACE):
            raise yaml.MarkedYAMLError(problem="the text is padded", problem_mark=node.start_mark)
        return Unquoted(node.value)

    def refuse_tag(self, node: Any) -> None:
        """Refuse a tag such as `!!python/object`."""
        problem = f"the tag {node.tag} is not read, since a settings file holds only data"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_SettingsLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_SettingsLoader.add_implicit_resolver(_UNQUOTED_TAG, re.compile(""), None)
_SettingsLoader.add_constructor(_UNQUOTED_TAG, _SettingsLoader.construct_unquoted)
_SettingsLoader.add_constructor(None, _SettingsLoader.refuse_tag)


def load_yaml(data: bytes | str, source: str) -> Any:
    """Parse YAML or JSON, or raise a `ConfigError` that names `source` and the line.

    PyYAML decodes bytes as UTF-8, or as UTF-16 if they begin with its byte-order mark.
    """
    try:
        document = yaml.load(data, _SettingsLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{source} is not readable text at position {error.position}: {error.reason}. "
            "Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if _NO_BREAK_SPACE in (error.problem_mark.buffer or ""):
            cause += ". The text has a no-break space, which YAML does not take for a space"
        raise ConfigError(f"{source}, line {error.problem_mark.line + 1}: {cause}") from None
    except (ValueError, KeyError, AttributeError, RecursionError) as error:  # As from `!!int x`.
        raise ConfigError(f"{source} is not valid YAML: {error}") from None
    try:
        validation.check_params_size({"": document})
    except ConfigError:
        raise ConfigError(f"{source} is too large, or has an alias inside of itself") from None
    return document


class _SettingsDumper(yaml.SafeDumper):  # type: ignore[misc]
    """Writes YAML, and quotes the text that could be read back as something else."""

    def represent_text(self, text: str) -> Any:
        """Return the node of a string. PyYAML adds the quotes that standard YAML needs."""
        is_word = text.lower() in BOOLEANS | BOOLEAN_WORDS or text in NULLS
        is_unclear = is_word or "${" in text or read_number(text) is not None
        style = '"' if not text.isprintable() else "'" if is_unclear else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_SettingsDumper.add_representer(str, _SettingsDumper.represent_text)


def dump_yaml(data: Any, *, one_line: bool = False, as_ascii: bool = False) -> str:
    """Return plain data as YAML, with the keys in order. `as_ascii` escapes other characters."""
    options = {"sort_keys": False, "allow_unicode": not as_ascii, "width": math.inf}
    text: str = yaml.dump(data, Dumper=_SettingsDumper, default_flow_style=one_line, **options)
    return text.removesuffix("...\n").strip() if one_line else text
