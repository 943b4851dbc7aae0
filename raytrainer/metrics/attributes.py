"""What a metric holds beside its declared states, such as the best value so far."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_SMALL = 4096


def moved(value: Any, device: torch.device | str | None) -> Any:
    if isinstance(value, list):
        if device is None:
            return list(value)
        return [item.to(device) if torch.is_tensor(item) else item for item in value]
    if isinstance(value, dict | set | np.ndarray):
        return copy.deepcopy(value)
    return value.to(device, copy=True) if torch.is_tensor(value) else value


def attributes_of(part: Any, *, small: bool = False) -> dict[str, Any]:
    """Copies of its plain ones. Only the `small` ones are worth a copy in each step."""
    limit = _SMALL if small else float("inf")
    return {name: moved(each, None) for name, each in _own(part).items() if _is_plain(each, limit)}


def changed_since(
    part: Any, before: Mapping[str, Any], device: str | None, *, small: bool = False
) -> dict[str, Any]:
    now = attributes_of(part, small=small).items()
    return {k: moved(v, device) for k, v in now if k not in before or not same(before[k], v)}


def others_of(part: Any) -> dict[str, int]:
    """Digests of the attributes that are not plain, and so can be neither sent nor saved."""
    found = {}
    for name, value in _own(part).items():
        if not (callable(value) or _is_plain(value, float("inf"))):
            with contextlib.suppress(Exception):
                found[name] = zlib.crc32(pickle.dumps(value))
    return found


def put(part: Any, name: str, value: Any) -> None:
    """A dict stays of its own class, which a checkpoint does not keep."""
    if isinstance(current := vars(part).get(name), dict) and isinstance(value, dict):
        value, items = copy.copy(current), value
        value.clear()
        value.update(items)
    setattr(part, name, value)


def _own(part: Any) -> dict[str, Any]:
    """Those that are neither states nor torchmetrics' own."""
    return {name: vars(part)[name] for name in vars(part).keys() - _usual() - part._defaults.keys()}


@functools.cache
def _usual() -> frozenset[str]:
    import torchmetrics

    return frozenset(vars(torchmetrics.SumMetric())) & frozenset(vars(torchmetrics.R2Score()))


def _is_plain(value: Any, limit: float) -> bool:
    if type(value) in (list, tuple, set) or isinstance(value, dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= limit and all(_is_plain(item, limit) for item in items)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= limit
    if torch.is_tensor(value):
        return value.numel() <= limit
    return value is None or type(value) in (bool, int, float, str)


def same(left: Any, right: Any) -> bool:
    """Whether two plain values are equal."""
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if type(left) in (list, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if torch.is_tensor(left):
        return torch.equal(left.to(right.device), right)
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else bool(left == right)
