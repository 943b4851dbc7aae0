"""Reads configuration objects, such as OmegaConf's or argparse's, as dicts and lists."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def as_container(value: Any) -> Any:
    """Return the contents of a configuration object as a dict or a list, one level deep.

    Any other value is returned unchanged. A field that its class leaves out of `repr` is left out
    here too, since that is how classes mark secrets and bulky data.
    """
    if value is None or isinstance(value, dict | list | tuple | str | int | float | type):
        return value
    if _is_instance(value, "omegaconf", "Container"):
        return _read_omegaconf(value)
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        names = (field.name for field in fields(value) if field.repr)
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if _is_instance(value, "pydantic", "BaseModel"):
        return dict(value.__repr_args__())
    if any(base.__name__.endswith("Namespace") for base in type(value).__mro__):
        return getattr(value, "__dict__", value)
    return value


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Return whether `value` is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _read_omegaconf(config: Any) -> Any:
    """Return an OmegaConf container's items. One that cannot be resolved stays as it is written."""
    omegaconf = sys.modules["omegaconf"]
    items = omegaconf.OmegaConf.to_container(config, resolve=False)
    items = list(items) if isinstance(items, tuple) else items
    for key in list(items) if isinstance(items, dict) else range(len(items or ())):
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = config[key]
    return items
