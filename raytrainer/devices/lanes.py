"""How a batch gets to its device."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Move = Callable[[Any], Any]  # Takes a tensor, or any other part of a batch.


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def move(self, value: Any) -> Any:
        return value.to(self._device) if hasattr(value, "to") else value

    def send(self, carry: Callable[[Move], T]) -> Callable[[], T]:
        """Have `carry` move a batch's parts. Call the result, once, when the batch is needed."""
        return partial(carry, self.move)


class CudaCopyStream(CopyStream):
    """A thread pins the tensors and a stream copies them, while the training goes on."""

    def __init__(self, device: torch.device, copying: Any) -> None:
        super().__init__(device)
        self._copying, self._computing = copying, torch.cuda.current_stream(device)
        self._thread = ThreadPoolExecutor(1, "raytrainer-upload")

    def send(self, carry: Callable[[Move], T]) -> Callable[[], T]:
        sent = self._thread.submit(self._carry, carry)

        def receive() -> T:
            batch, copied = sent.result()
            self._computing.wait_event(copied)
            return batch

        return receive

    def _carry(self, carry: Callable[[Move], T]) -> tuple[T, Any]:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._copying)
        return carry(self._upload), self._copying.record_event()

    def _upload(self, value: Any) -> Any:
        if not hasattr(value, "to"):
            return value
        if not _is_plain(value):
            # Nobody knows what tensors its `to` makes, so they must belong to the step's stream.
            with torch.cuda.stream(self._computing):
                return self.move(value)
        dense = value.clone() if 0 in value.stride() else value  # Pinning keeps the strides.
        there = dense.pin_memory().to(self._device, non_blocking=True)
        there.record_stream(self._computing)
        return there


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.requires_grad)
