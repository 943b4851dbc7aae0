"""An optimizer's and a scheduler's settings, as the run's record has them."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_GROUPS = 8  # A layer-wise decay has hundreds.
_NO_SETTINGS = ("last_epoch", "verbose")


def of_optimizer(name: str, optimizer: Any, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A setting in which the groups differ is a list."""
    found: dict[str, Any] = {name: type(optimizer).__name__}
    for key in groups[0] if groups else ():
        values = [_plain(group.get(key)) for group in groups]
        if any(value != values[0] for value in values):
            found[f"{name}.{key}"] = str(values[:_GROUPS]) + "..." * (len(values) > _GROUPS)
        elif values[0] is not None:
            found[f"{name}.{key}"] = values[0]
    return found


def of_scheduler(name: str, scheduler: Any) -> dict[str, Any]:
    """Those of its arguments that it keeps under their names, and those bound to its function."""
    if scheduler is None:
        return {}
    arguments = inspect.signature(type(scheduler).__init__).parameters
    given = {key: getattr(scheduler, key, None) for key in arguments if key not in _NO_SETTINGS}
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        given |= getattr(function, "keywords", {})
    settings = {f"{name}.{key}": _plain(value) for key, value in given.items()}
    return {name: type(scheduler).__name__} | {k: v for k, v in settings.items() if v is not None}


def _plain(value: Any) -> Any:
    """As JSON has it, or `None`."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple | dict):  # Milestones are a counter's keys.
        items = list(map(_plain, value))
        return None if None in items else str(tuple(items))
    return None
