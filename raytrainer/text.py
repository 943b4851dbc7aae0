"""Makes text safe to store or show: no secrets from URIs, no terminal control codes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_LOGIN = re.compile(r"(?<=://)(?:[^\s/@:]{0,256}:[^\s@]{0,1024}@)?(?:[^\s/@]{0,1024}@)*")
_SECRET = re.compile(
    r"(?i)([?&;][\w.-]{0,40}(?:token|secret|password|pwd|key|sig|signature|credential)s?=)"
    r"[^\s&;'\"]+"
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Remove the login and any secret query value from each URI in `text`."""
    if "://" not in text:
        return text
    return _SECRET.sub(r"\1***", _LOGIN.sub("", text))


def redact_all(value: Any) -> Any:
    """Turn `value` into JSON data with every string redacted."""
    if isinstance(value, dict):
        return {redact(str(key)): redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    return redact(str(value))


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def listed(names: Iterable[str]) -> str:
    found = list(dict.fromkeys(names))
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
