"""Defines the texts that stand in a settings file for a secret, or for what is not plain data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from raytrainer.redaction import HIDDEN, redact_all

_PLACEHOLDER = re.compile(r"<(?:redacted|not stored)(?:: .*)?>", re.DOTALL)


def not_stored(value: Any) -> str:
    """Return the placeholder for a Python object, which names its class or function."""
    if isinstance(value, dict):
        names = [str(key) for key in value]
    else:
        items = value if isinstance(value, list | tuple) else [value]
        names = [str(getattr(item, "__name__", type(item).__name__)) for item in items]
    return f"<not stored: {', '.join(names)}>"


def is_placeholder(value: Any) -> bool:
    """Return whether `value` stands for a value that was redacted or could not be stored."""
    return isinstance(value, str) and _PLACEHOLDER.fullmatch(value) is not None


def find_placeholders(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the text of each placeholder in nested dicts and lists."""
    if is_placeholder(data):
        yield path, str(data)
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from find_placeholders(item, f"{path}.{key}" if path else str(key))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from find_placeholders(item, path)


def with_secrets_replaced(data: Any) -> Any:
    """Return plain data with a placeholder for each value that redaction would change."""
    return _mark_changes(data, redact_all(data))


def _mark_changes(data: Any, safe: Any) -> Any:
    """Return `data` with a placeholder wherever it differs from `safe`, its redacted copy."""
    if isinstance(safe, dict):
        if list(safe) != list(map(str, data)):  # A key holds a secret.
            return "<redacted>"
        return {key: _mark_changes(item, safe[str(key)]) for key, item in data.items()}
    if isinstance(safe, list):
        return list(map(_mark_changes, data, safe))
    if isinstance(safe, str) and safe != data:
        return "<redacted>" if safe == HIDDEN else f"<redacted: {safe}>"
    return data
