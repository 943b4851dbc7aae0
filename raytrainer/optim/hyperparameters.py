"""Reads the hyperparameters of optimizers and LR schedulers, for a run to log.

`Trainer.replay` sets the logged numbers in the `param_groups` again, to redo a past step.
"""

from __future__ import annotations

import inspect
import math
import numbers
from array import array
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

from raytrainer.tracking.events import Hyperparameters
from raytrainer.utils.deferred_scalar import Number, defer_scalar

# Each name maps to a number for each group. Some may be on the device.
HyperparameterReading = dict[str, list[Number]]

_IGNORED = frozenset({"params", "param_names", "initial_lr"})
_IMMUTABLE = frozenset({float, int, bool, str, type(None)})
_WITHOUT_IGNORED = dict.fromkeys(_IGNORED)
_MAX_DESCRIBED_GROUPS = 8  # A layer-wise decay has hundreds.
_IGNORED_ARGUMENTS = ("last_epoch", "verbose")


class HyperparameterTracker:
    """Tracks the hyperparameters, such as `lr`, of each optimizer's last update, for logging."""

    def __init__(self) -> None:
        self.last: Hyperparameters = {}  # Replaced at each change, so that steps can share one.
        # Each phase maps to its groups' values and the reading that was made of them.
        self._cache: dict[str, tuple[list[Any], HyperparameterReading]] = {}
        self._added: HyperparameterReading | None = None

    def read(self, optimizers: Sequence[Any], phase: str) -> HyperparameterReading:
        """Return the numeric hyperparameters in the optimizers' `param_groups`, by name.

        `phase` names the optimizer update within the step, and prefixes the names. The result is
        cached until a value changes.
        """
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        values = [value for group in groups for value in {**group, **_WITHOUT_IGNORED}.values()]
        if cached := self._cache.get(phase):
            known, reading = cached
            if len(known) == len(values) and all(map(is_, known, values)):
                return reading
        reading = _read(optimizers, phase)
        if all(map(_is_immutable, values)):  # A tensor or a list may be changed in place.
            self._cache[phase] = values, reading
        return reading

    def add(self, reading: HyperparameterReading) -> None:
        """Record the hyperparameters of a successful optimizer update in `self.last`, for logging.

        `reading` is what `read` returned for that update. Call this once the step has succeeded.
        """
        if reading is self._added:
            return
        self._added = reading
        encoded = {
            name: array("d", map(float, values)).tobytes() for name, values in reading.items()
        }
        if changed := {name: data for name, data in encoded.items() if self.last.get(name) != data}:
            self.last = {**self.last, **changed}


def _is_immutable(value: Any) -> bool:
    """Return whether a setting is a scalar or a tuple of scalars, and so can be cached."""
    return _IMMUTABLE.issuperset(map(type, value if type(value) is tuple else [value]))


def _read(optimizers: Sequence[Any], phase: str) -> HyperparameterReading:
    """Map each numeric hyperparameter's name to its value in each of the `param_groups`.

    The value is NaN for a group that lacks the hyperparameter.
    """
    reading: HyperparameterReading = {}
    for number, optimizer in enumerate(optimizers):
        prefix, groups = _prefix(phase, number, optimizer), optimizer.param_groups
        for index, group in enumerate(groups):
            for name, value in _numeric_settings(group):
                if (values := reading.get(name := prefix + name)) is None:
                    values = reading[name] = [math.nan] * len(groups)
                values[index] = defer_scalar(value)
    return reading


def set_hyperparameters(
    optimizers: Sequence[Any], phase: str, recorded: Mapping[str, Sequence[float]]
) -> bool:
    """Set the optimizers' `param_groups` to the hyperparameters that a run has logged.

    Return whether `recorded` had any value for these optimizers.
    """
    known = False
    for number, optimizer in enumerate(optimizers):
        prefix, groups = _prefix(phase, number, optimizer), optimizer.param_groups
        for index, group in enumerate(groups):
            for name, current in _numeric_settings(group):
                values = recorded.get(prefix + name, ())
                if len(values) == len(groups) and not math.isnan(value := values[index]):
                    known = True
                    if not math.isclose(float(current), value, rel_tol=1e-11):
                        _set_setting(group, name, value)
    return known


def _prefix(phase: str, number: int, optimizer: Any) -> str:
    """Return the prefix under which an optimizer's hyperparameters are recorded."""
    return f"{phase}/{number}/{type(optimizer).__name__}/"


def _numeric_settings(group: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return a parameter group's numeric hyperparameters as `(name, value)` pairs.

    The items of a tuple get names like `betas/0`.
    """
    settings = []
    for key, value in group.items():
        if value is None or type(value) is bool or key in _IGNORED:
            continue
        if _is_number(value):
            settings.append((str(key), value))
        elif type(value) in (tuple, list) and len(value) <= 4 and all(map(_is_number, value)):
            settings += [(f"{key}/{index}", item) for index, item in enumerate(value)]
    return settings


def _is_number(value: Any) -> bool:
    """Return whether a value is a number or a floating-point tensor with one element."""
    if isinstance(value, float | int | np.floating):
        return True
    return type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point()


def _set_setting(group: dict[str, Any], name: str, value: float) -> None:
    """Set a parameter group's hyperparameter, such as `lr` or `betas/0`, keeping its type."""
    if name in group:
        group[name] = _match_type(group[name], value)
    else:
        key, _, index = name.rpartition("/")
        items = list(group[key])
        items[int(index)] = _match_type(items[int(index)], value)
        group[key] = type(group[key])(items)


def _match_type(current: Any, value: float) -> Any:
    """Return `value` converted to the type of `current`, which is filled in place if a tensor."""
    if torch.is_tensor(current):
        return current.fill_(value)
    return int(value) if type(current) is int and value.is_integer() else value


def describe_optimizer(
    name: str, optimizer: Any, groups: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return an optimizer's class name and hyperparameters as a flat dict, for logging.

    A hyperparameter that differs between the parameter groups is shown as a list.
    """
    described: dict[str, Any] = {name: type(optimizer).__name__}
    for key in groups[0] if groups else ():
        values = [_json_value(group.get(key)) for group in groups]
        if any(value != values[0] for value in values):
            described[f"{name}.{key}"] = str(values[:_MAX_DESCRIBED_GROUPS]) + "..." * (
                len(values) > _MAX_DESCRIBED_GROUPS
            )
        elif values[0] is not None:
            described[f"{name}.{key}"] = values[0]
    return described


def describe_scheduler(name: str, scheduler: Any) -> dict[str, Any]:
    """Return an LR scheduler's class name and settings as a flat dict, for logging.

    The settings are the constructor arguments that the scheduler keeps as attributes, and the
    keyword arguments bound to its first `lr_lambdas` function.
    """
    if scheduler is None:
        return {}
    arguments = inspect.signature(type(scheduler).__init__).parameters
    given = {
        key: getattr(scheduler, key, None) for key in arguments if key not in _IGNORED_ARGUMENTS
    }
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        given |= getattr(function, "keywords", {})
    settings = {f"{name}.{key}": _json_value(value) for key, value in given.items()}
    return {name: type(scheduler).__name__} | {k: v for k, v in settings.items() if v is not None}


def _json_value(value: Any) -> Any:
    """Convert a setting to a JSON scalar, or return None if it has no such form."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple | dict):  # Milestones are a counter's keys.
        items = list(map(_json_value, value))
        return None if None in items else str(tuple(items))
    return None
