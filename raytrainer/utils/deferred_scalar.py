"""Numbers that are still on a device. Asking for one reads them all, with one wait."""

from __future__ import annotations

import threading
from collections import defaultdict

import torch

_unread: dict[torch.device, list[DeferredScalar]] = defaultdict(list)
_lock = threading.Lock()


class DeferredScalar:
    def __init__(self, tensor: torch.Tensor) -> None:
        wide = torch.float32 if tensor.is_mps else torch.float64
        # A copy: its owner, or a CUDA graph, may write to it again.
        self.tensor = tensor.detach().to(wide, copy=True).reshape(())
        self._value: float | None = None
        with _lock:
            _unread[tensor.device].append(self)

    def __float__(self) -> float:
        if self._value is None:
            with _lock:
                waiting = list(dict.fromkeys([self, *_unread.pop(self.tensor.device, ())]))
            values = torch.stack([each.tensor for each in waiting]).tolist()
            for each, value in zip(waiting, values, strict=True):
                each._value = value
        assert self._value is not None
        return self._value


Number = float | DeferredScalar


def later(value: float | torch.Tensor | DeferredScalar) -> Number:
    """What `value` is now. Whatever is on the host is read at once."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.is_cpu else DeferredScalar(value)
