"""Rejects user `params` that are too large to store in the run's `run.json`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.utils import validation


def check_params_size(params: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if `params` would exceed their size limit in `run.json`.

    Adds up a lower bound and stops at the limit, so that a huge value is never walked in full.
    """
    bytes_left, pending = validation.PARAMS_BYTES, list[tuple[Any, int]]([(dict(params), 2)])
    while pending and bytes_left >= 0:
        value, indent = pending.pop()
        if isinstance(value, dict | list | tuple):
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
            f"params is too large to record, with over {validation.PARAMS_BYTES >> 20} MB: "
            "keep it to settings, not data"
        )
