"""Refuses `params` that are too large to record, without reading all of them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.utils import validation


def check_params_size(params: Mapping[str, Any]) -> None:
    """Add up the least that they take in `run.json`, and raise as soon as that is too much."""
    room, waiting = validation.PARAMS_BYTES, list[tuple[Any, int]]([(dict(params), 2)])
    while waiting and room >= 0:
        value, indent = waiting.pop()
        if isinstance(value, dict | list | tuple):
            room -= len(value) * (indent + 2)  # A line for each item.
            if room >= 0:
                waiting += ((key, 0) for key in (value if isinstance(value, dict) else ()))
                items = value.values() if isinstance(value, dict) else value
                waiting += ((item, indent + 1) for item in items)
        elif value is None or isinstance(value, int | float):
            room -= len(repr(value))
        else:
            text = str(value)
            room -= len(text) if len(text) > room else len(json.dumps(text))
    if room < 0:
        raise ConfigError(
            f"params is too large to record, with over {validation.PARAMS_BYTES >> 20} MB: keep it to "
            "settings, not data"
        )
