"""Moves shards and their gradients between where they are kept and the device that computes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch


class ShardMemory:
    """Keeps the shards on the device `home`, and copies on the current stream."""

    def __init__(self, home: torch.device) -> None:
        self.home = home

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate memory for a shard or a gradient."""
        return torch.empty(shape, dtype=dtype, device=self.home)

    def copying(self) -> AbstractContextManager[None]:
        """Return the context in which to copy shards to the device, and to start all-gathers."""
        return contextlib.nullcontext()

    def upload(self, targets: list[torch.Tensor], shards: list[torch.Tensor]) -> None:
        """Copy shards into tensors on the device. Call this inside `copying`."""
        torch._foreach_copy_(targets, shards)

    def accumulate(self, total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
        """Add `gradient`, which is on the device and may be overwritten, to the kept `total`."""
        gradient = gradient.to(self.home)
        return gradient if total is None else total.add_(gradient)

    def join(self) -> None:
        """Make the current stream wait for the copies so far. The host does not wait."""

    def synchronize(self) -> None:
        """Wait for the copies so far, so that the host may change shards and read gradients."""

    def mark_synchronized(self) -> None:
        """Record that the host has waited for the current stream after `join`."""


class PinnedShardMemory(ShardMemory):
    """Keeps the shards in pinned host memory, and copies on a side stream of a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cpu"))
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._is_busy = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.home, pin_memory=True)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        self._is_busy = True
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def upload(self, targets: list[torch.Tensor], shards: list[torch.Tensor]) -> None:
        for target, shard in zip(targets, shards, strict=True):
            target.copy_(shard, non_blocking=True)

    def accumulate(self, total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
        gradient.record_stream(self._stream)
        with self.copying():
            if total is None:
                total = self.empty(gradient.shape, gradient.dtype)
            else:  # To add on the host, the host would have to wait for the device.
                gradient.add_(total.to(self._device, non_blocking=True))
            return total.copy_(gradient, non_blocking=True)

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def synchronize(self) -> None:
        if self._is_busy:
            self._stream.synchronize()
            self._is_busy = False

    def mark_synchronized(self) -> None:
        self._is_busy = False


def shard_memory(device: torch.device, offload: bool) -> ShardMemory:
    """Return the `ShardMemory` for a model that computes on `device`."""
    if offload and device.type == "cuda":
        return PinnedShardMemory(device)
    return ShardMemory(torch.device("cpu") if offload else device)
