"""Builds a trainer from a command line, with a flag for each setting."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
import jsonargparse

from raytrainer.errors import ConfigError
from raytrainer.settings.layers import add_layer
from raytrainer.settings.options import (
    Draft,
    OptionsListSetting,
    OptionsSetting,
    build_settings,
    settings_of,
)
from raytrainer.settings.stored import settings_data, settings_yaml
from raytrainer.settings.values import (
    UNSET,
    CodeSetting,
    DictSetting,
    ListSetting,
    ScalarSetting,
    Setting,
)
from raytrainer.settings.yaml_text import Unquoted, dump_yaml, load_yaml, read_number
from raytrainer.utils import validation
from raytrainer.utils.argument_names import explain_unknown, nearest_name

_OWN_FLAGS = ("config", "print_config", "help")
_TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class Flag:
    """Describes the flag of one setting.

    Attributes:
        keys: The keys that lead to the setting, such as `("early_stopping", "patience")`.
        setting: What it may hold, or None for a key of the user's choice, as in `params`.
        help: What `--help` says about it.
        is_switch: Whether the flag may stand without a value, which then means true.
    """

    keys: tuple[str, ...]
    setting: Setting | None = None
    help: str = ""
    is_switch: bool = False

    @property
    def name(self) -> str:
        """The flag's name, without the leading dashes."""
        return ".".join(self.keys)


class _SettingsParser(jsonargparse.ArgumentParser):
    """Parses flags, and reports a mistake as a `ConfigError`."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ConfigError(f"{message}. --help lists the flags.") from None


def trainer_from_flags(cls: type, argv: Sequence[str] | None, defaults: Mapping[str, Any]) -> Any:
    """Build an instance of `cls` from `defaults`, then the `--config` files, then the flags."""
    if argv is None:
        argv = sys.argv[1:]
    if isinstance(argv, str) or not all(isinstance(word, str | Path) for word in argv):
        validation.refuse("argv", argv, "use a list of strings, such as ['--epochs', '3']")
    words, draft = list(map(str, argv)), add_layer(Draft(cls), defaults)
    flags = {flag.name: flag for flag in _flags_of(cls, (), draft)}
    words = _with_negative_numbers_joined([_with_known_flag(word, flags) for word in words])
    given: list[tuple[Flag, Any]] = []
    parsed = _make_parser(list(flags.values()), draft, given).parse_args(words)
    for path in parsed.get("config", ()):
        draft = add_layer(draft, path)
    for flag, text in given:
        draft = add_layer(draft, _as_layer(flag, text, draft))
    trainer = build_settings(draft)
    if parsed.print_config:
        sys.stdout.write(settings_yaml(trainer, as_ascii=sys.stdout.encoding != "utf-8"))
        raise SystemExit(0)
    return trainer


def _flags_of(cls: type, parents: tuple[str, ...], draft: Draft) -> Iterator[Flag]:
    """Yield a flag for each field of the dataclass `cls` and of the dataclasses within it."""
    descriptions = {
        entry.arg_name: " ".join((entry.description or "").split())
        for base in reversed(cls.__mro__[:-1])
        for entry in docstring_parser.parse(base.__doc__ or "").params
    }
    for name, setting in settings_of(cls).items():
        keys = (*parents, name)
        is_switch = isinstance(setting, ScalarSetting) and bool in setting.types
        yield Flag(keys, setting, descriptions.get(name, ""), is_switch)
        if isinstance(setting, OptionsSetting):
            yield from _flags_of(setting.cls, keys, draft)
        elif isinstance(setting, OptionsListSetting):
            for key, choice in setting.choices.items():
                number = ", a number" if "n" in settings_of(choice.cls) else ""
                text = f"`{choice.cls.__name__}`: true, false{number} or a mapping of its settings."
                yield Flag((*keys, key), choice, text, is_switch=True)
                yield from _flags_of(choice.cls, (*keys, key), draft)
        elif isinstance(setting, DictSetting):
            yield from _flags_of_keys(_look_up(draft, keys), keys)


def _flags_of_keys(mapping: Any, parents: tuple[str, ...]) -> Iterator[Flag]:
    """Yield a flag for each key that the script has put in a mapping such as `params`."""
    for key, value in mapping.items() if isinstance(mapping, dict) else ():
        if isinstance(key, str) and re.fullmatch(r"\w[\w.-]*", key):
            yield Flag((*parents, key), is_switch=isinstance(value, bool))
            yield from _flags_of_keys(value, (*parents, key))


def _with_known_flag(word: str, flags: dict[str, Flag]) -> str:
    """Return a word of the command line, with a flag's name spelled as the parser knows it.

    A hyphen may stand for an underscore, and the script's own `params` need no prefix. A new key of
    a mapping such as `params` is added to `flags`. Any other unknown flag raises a `ConfigError`
    that names the nearest one.
    """
    if not (match := re.fullmatch(r"--(\w[\w.-]*)(=.*)?", word, re.DOTALL)):
        return word
    name, known = match[1], [*flags, *_OWN_FLAGS]
    spellings = (name, name.replace("-", "_"))
    options = (*spellings, *(f"params.{spelling}" for spelling in spellings))
    name = next((option for option in options if option in known), name)
    if name not in known:
        parent = name
        while parent and parent not in flags:
            parent = parent.rpartition(".")[0]
        rest = name.removeprefix(parent).lstrip(".").split(".")
        if not parent or not isinstance(flags[parent].setting, DictSetting | None):
            raise ConfigError(f"--{name}: {_explain_unknown_flag(parent, rest[0], flags)}")
        flags[name] = Flag((*flags[parent].keys, *rest))
    return f"--{name}{match[2] or ''}"


def _with_negative_numbers_joined(words: list[str]) -> list[str]:
    """Join `--flag -1e-3` into `--flag=-1e-3`, since argparse takes such a number for a flag."""
    joined: list[str] = []
    for word in words:
        follows_flag = bool(joined) and joined[-1].startswith("--") and "=" not in joined[-1]
        if follows_flag and word.startswith("-") and read_number(word) is not None:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _explain_unknown_flag(parent: str, key: str, flags: dict[str, Flag]) -> str:
    """Return the message for a flag that names an unknown `key` of the setting `parent`."""
    key = key.replace("-", "_")
    siblings = [flag.keys[-1] for flag in flags.values() if ".".join(flag.keys[:-1]) == parent]
    if not parent:
        params = [flag.keys[1] for flag in flags.values() if flag.keys[:-1] == ("params",)]
        return explain_unknown("Trainer", key, [*siblings, *params, *_OWN_FLAGS])
    return explain_unknown(parent, key, siblings) if siblings else f"Use --{parent}"


def _make_parser(
    flags: list[Flag], draft: Draft, given: list[tuple[Flag, Any]]
) -> jsonargparse.ArgumentParser:
    """Return a parser that appends each flag and its text to `given`, in the order of the line.

    The flags have no types, since jsonargparse would import a class that a typed value names.
    """
    by_option = {f"--{flag.name}": flag for flag in flags}

    class RecordFlag(argparse.Action):
        """Appends a flag and its text to `given`."""

        def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
            given.append((by_option[option], values))

    script_doc = getattr(sys.modules.get("__main__"), "__doc__", None)
    parser = _SettingsParser(
        usage="%(prog)s [--config FILE] [--print_config] [--SETTING VALUE ...]",
        description=script_doc,
        print_config=None,  # jsonargparse's own would show secrets, and none of the defaults.
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="A YAML file of settings, or a run's folder. Later files win, and flags win over all.",
    )
    parser.add_argument(
        "--print_config", action="store_true", help="Print the settings as YAML, and exit."
    )
    defaults: Any = {}
    with contextlib.suppress(ConfigError):  # A file or a flag may still complete the defaults.
        defaults = settings_data(build_settings(draft))
    for number, flag in enumerate(flags):
        text = flag.help
        default = _look_up(defaults, flag.keys)
        if default is not UNSET and not isinstance(default, dict):
            text = f"{text} (default: {dump_yaml(default, one_line=True)})"
        takes_list = isinstance(flag.setting, ListSetting | OptionsListSetting)
        parser.add_argument(
            f"--{flag.name}",
            action=RecordFlag,
            dest=f"flag{number}",
            nargs="+" if takes_list else "?" if flag.is_switch else None,
            const="true" if flag.is_switch else None,
            default=argparse.SUPPRESS,
            metavar="VALUE",
            help=argparse.SUPPRESS
            if isinstance(flag.setting, CodeSetting)
            else text.strip().replace("%", "%%"),
        )
    return parser


def _as_layer(flag: Flag, given: str | list[str], draft: Draft) -> dict[str, Any]:
    """Return a flag and its text as the nested mapping that a file would hold."""
    if flag.setting is None:
        flag = _checked_for_typos(flag, draft)
        is_text = isinstance(_look_up(draft, flag.keys), str | Path)
    else:
        is_text = isinstance(flag.setting, ScalarSetting)

    def read(text: str) -> Any:
        if not is_text and text.startswith(("[", "{", "'", '"')):
            return load_yaml(text, f"--{flag.name}")
        return Unquoted(text) if text else text  # An unset shell variable must not pass for null.

    items = [read(text) for text in ([given] if isinstance(given, str) else given)]
    layer: dict[str, Any] = {Unquoted(flag.keys[-1]): items if len(items) > 1 else items[0]}
    for key in reversed(flag.keys[:-1]):
        layer = {Unquoted(key): layer}
    return layer


def _checked_for_typos(flag: Flag, draft: Draft) -> Flag:
    """Return the flag of a key in a mapping such as `params`, unless it misspells an existing key.

    Keys that differ only in their digits, such as `beta1` and `beta2`, count as distinct.
    """
    keys = list(flag.keys)
    for depth, key in enumerate(keys):
        mapping = _look_up(draft, keys[:depth])
        if not isinstance(mapping, dict) or key in mapping:
            continue
        if key.replace("-", "_") in mapping:
            keys[depth] = key.replace("-", "_")
            continue
        nearest = nearest_name(key, list(map(str, mapping)), _TYPO_SIMILARITY)
        if nearest and re.sub(r"\d", "", nearest) != re.sub(r"\d", "", key):
            parent = ".".join(keys[:depth])
            raise ConfigError(
                f"--{flag.name}: {parent} has no key {key!r}. Did you mean {nearest}? To add the "
                f"key, write --{parent} '{{{key}: ...}}'."
            )
    return dataclasses.replace(flag, keys=tuple(keys))


def _look_up(value: Any, keys: Sequence[str]) -> Any:
    """Return the value that `keys` lead to in nested drafts and dicts, or `UNSET`."""
    for key in keys:
        value = value.arguments if isinstance(value, Draft) else value
        value = value.get(key, UNSET) if isinstance(value, dict) else UNSET
    return value
