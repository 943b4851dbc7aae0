"""What a metric holds beside its declared states, such as the best value so far."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

_SMALL = 4096


def moved(value: Any, device: torch.device | str | None) -> Any:
    if isinstance(value, list):
        if device is None:
            return list(value)
        return [item.to(device) if torch.is_tensor(item) else item for item in value]
    return value.to(device, copy=True) if torch.is_tensor(value) else value


def attributes_of(part: Any) -> dict[str, Any]:
    """Copies of its small and plain ones that are neither states nor torchmetrics' own."""
    names = vars(part).keys() - _usual() - part._defaults.keys()
    return {name: moved(value, None) for name in names if _is_small(value := vars(part)[name])}


def changed_since(part: Any, before: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    now = attributes_of(part).items()
    return {k: moved(v, device) for k, v in now if k not in before or not _same(before[k], v)}


@functools.cache
def _usual() -> frozenset[str]:
    import torchmetrics

    return frozenset(vars(torchmetrics.SumMetric())) & frozenset(vars(torchmetrics.R2Score()))


def _is_small(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _SMALL and all(map(_is_small, value))
    if torch.is_tensor(value):
        return value.numel() <= _SMALL
    return value is None or type(value) in (bool, int, float, str)


def _same(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if type(left) is list:
        return len(left) == len(right) and all(map(_same, left, right))
    return (
        torch.equal(left.to(right.device), right) if torch.is_tensor(left) else bool(left == right)
    )
