"""Validates the user's settings with uniform `ConfigError` messages, and defines size limits.

The limits apply to what a run logs and stores. They are far above real use, and exist so that a
runaway program fails early and clearly.
"""

from __future__ import annotations

import inspect
import json
import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from raytrainer.config_objects import as_container
from raytrainer.errors import ConfigError
from raytrainer.redaction import redact

METRIC_NAME_LENGTH = 200
METRIC_NAMES = 10_000
TEXT_LENGTH = 100_000
IMAGE_SIDE = 4096  # Pixels.
MEDIA_PER_NAME = 2_000  # Images, histograms and texts that a run stores.
MEDIA_ITEMS = 20_000
MEDIA_BYTES = 2 << 30
JSON_BYTES = 16 << 20  # `run.json`, a manifest and the other small JSON files.
PARAMS_BYTES = JSON_BYTES * 3 // 4
STATE_BYTES = 1 << 30  # A checkpoint's `state.json`, and the history.
# The most that is stored of one split's outputs, for metric functions that are not means.
METRIC_OUTPUT_BYTES = 512 << 20
METRIC_SMALL_OUTPUT_BYTES = 16 << 20  # Up to this size, outputs are stored for means too.
_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 80


def refuse(name: str, value: object, fix: str) -> NoReturn:
    """Raise a `ConfigError` that shows a setting's name, its redacted value, and the fix."""
    # Redact first, since a shortened URI would not be recognized.
    value = redact(value) if isinstance(value, str) else value
    raise ConfigError(f"{name}={_short_repr.repr(value)}: {fix}")


def check_integer(name: str, value: Any, minimum: int = 1, *, optional: bool = False) -> None:
    """Raise `ConfigError` unless a setting is an integer of at least `minimum`.

    With `optional`, None is accepted too.
    """
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        refuse(name, value, f"use a whole number of at least {minimum}")


def check_positive(
    name: str, value: Any, *, optional: bool = False, allow_zero: bool = False
) -> None:
    """Raise `ConfigError` unless a setting is a number above 0.

    `allow_zero` also accepts 0, and `optional` also accepts None.
    """
    if value is None and optional:
        return
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or math.isnan(value) or value < 0 or (value == 0 and not allow_zero):
        refuse(name, value, "use a number of at least 0" if allow_zero else "use a number above 0")


def check_label(name: str, value: Any) -> None:
    """Raise `ConfigError` unless `value` can be a component of a metric key like `valid/loss`.

    `name` is the setting to blame in the message.
    """
    if not isinstance(value, str) or not 0 < len(value) <= 100 or "/" in value:
        refuse(name, value, "use a name of 1 to 100 characters, without a slash")
    if redact(value) != value:
        refuse(name, value, "it would be recorded, and looks like a secret")


def check_choice(name: str, value: Any, options: Collection[Any]) -> None:
    """Raise `ConfigError` unless a setting equals one of `options`, and has the same type."""
    if not any(type(value) is type(option) and value == option for option in options):
        refuse(name, value, "use one of " + ", ".join(map(repr, options)))


def check_instance(name: str, value: Any, kind: type | tuple[type, ...], wanted: str) -> None:
    """Raise `ConfigError` unless a setting's value is an instance of `kind`.

    `wanted` describes the accepted values in the message, as in "a string".
    """
    if not isinstance(value, kind):
        refuse(name, value, f"use {wanted}")


def is_function(value: Any) -> bool:
    """Return whether `value` is callable, and is not a class given in place of its instance."""
    is_class = isinstance(value, type) and "__call__" in dir(value)
    return callable(value) and not is_class


def check_callable(name: str, value: Any, *arguments: str, optional: bool = False) -> None:
    """Raise `ConfigError` unless a setting is a callable that accepts `arguments` by position.

    `arguments` are names, such as `"model", "batch"`, which the message shows. With `optional`,
    None is accepted too.
    """
    if value is None and optional:
        return
    fix = f"use a function of ({', '.join(arguments)})"
    if not callable(value):
        refuse(name, value, fix)
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return  # Some built-in callables publish no signature.
    try:
        signature.bind(*arguments)
    except TypeError:
        refuse(name, value, fix)


def check_params_size(params: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if the user's `params` are too large to record in `run.json`.

    The size is estimated from below, and counting stops at the limit, so that a huge value is never
    walked in full.
    """
    bytes_left, pending = PARAMS_BYTES, list[tuple[Any, int]]([(dict(params), 2)])
    while pending and bytes_left >= 0:
        value, indent = pending.pop()
        if isinstance(value := as_container(value), dict | list | tuple):
            bytes_left -= len(value) * (indent + 2)  # A line for each item.
            if bytes_left >= 0:
                pending += ((key, 0) for key in (value if isinstance(value, dict) else ()))
                items = value.values() if isinstance(value, dict) else value
                pending += ((item, indent + 1) for item in items)
        elif value is None or isinstance(value, int | float):
            bytes_left -= len(repr(value))
        else:
            text = str(value)
            bytes_left -= len(text) if len(text) > bytes_left else len(json.dumps(text))
    if bytes_left < 0:
        raise ConfigError(
            f"params is too large to record, with over {PARAMS_BYTES >> 20} MB: "
            "keep it to settings, not data"
        )
