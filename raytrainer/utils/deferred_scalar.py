"""Defers reading scalars from a device, so that one synchronization reads them all."""

from __future__ import annotations

import threading
from collections import defaultdict

import torch

_unread: dict[torch.device, list[DeferredScalar]] = defaultdict(list)
_lock = threading.Lock()


class DeferredScalar:
    """Keeps a scalar tensor on its device until `float()` is called, to postpone synchronizing.

    That call synchronizes once, and fetches the values of all unread instances on the same device.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        dtype = torch.float32 if tensor.is_mps else torch.float64
        # Copy the tensor, since its owner or a CUDA graph may write to it again.
        self.tensor = tensor.detach().to(dtype, copy=True).reshape(())
        self._value: float | None = None
        with _lock:
            _unread[tensor.device].append(self)

    def __float__(self) -> float:
        if self._value is None:
            with _lock:
                pending = list(dict.fromkeys([self, *_unread.pop(self.tensor.device, ())]))
            values = torch.stack([scalar.tensor for scalar in pending]).tolist()
            for scalar, value in zip(pending, values, strict=True):
                scalar._value = value
        assert self._value is not None
        return self._value


Number = float | DeferredScalar


def defer_scalar(value: float | torch.Tensor | DeferredScalar) -> Number:
    """Capture a scalar's current value without waiting for its device.

    A tensor on a device becomes a `DeferredScalar`. A tensor on the host is read at once.
    """
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.is_cpu else DeferredScalar(value)
