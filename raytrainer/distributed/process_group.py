"""Defines the collectives between the ranks of one generation, and packs tensors for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raytrainer.distributed import default_group
from raytrainer.utils.device import accelerator_for

T = TypeVar("T")
Wait = Callable[[], None]
Add = Callable[[list[torch.Tensor]], object]
BUCKET_BYTES = 25 << 20


class GroupBrokenError(BaseException):
    """Signals that a peer is lost. Like a cancellation, it passes through `except Exception`."""


class ProcessGroup:
    """Defines the collectives, and implements them for a group of one rank.

    In a larger group, every rank must make the same calls in the same order.
    """

    rank = 0
    size = 1
    overlaps = False  # Whether an all-reduce can run during the backward pass.
    transport = "none"
    host = "127.0.0.1"  # Where the others can reach this worker.
    unconfirmed = False  # A collective may be unfinished on some device, or have been cut short.

    def connect(self) -> None:
        """Connect to the other ranks, and wait for them. A second call does nothing."""

    def become_default(self, device: torch.device) -> None:
        """Create torch's default group over these ranks, for steps that use `torch.distributed`."""
        default_group.start(dist.HashStore(), 0, 1, accelerator_for(device).backend)

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate zeros in the memory that `all_reduce` is fastest with. This is a collective."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def shared_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Allocate zeros in memory that all ranks share, or return None on all. A collective."""
        return None

    def all_reduce_shared(
        self, terms: Sequence[tuple[int, torch.Tensor]], add: Add
    ) -> torch.Tensor:
        """Sum shared buffers into new memory. `add` sums a slice of each into the first slice.

        A term is a rank, and what this rank got from the same call of `shared_buffer`.
        """
        raise NotImplementedError

    def release(self, buffer: torch.Tensor) -> None:
        """Free a tensor that `buffer` or `shared_buffer` returned."""

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        """Start summing `tensor` over the ranks in place, and return a function that waits."""
        return lambda: None

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum `tensor` over the ranks, in place."""
        self.start_all_reduce(tensor)()

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Overwrite `tensor` with that of rank `source`."""

    def broadcast_from_owners(self, by_owner: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Broadcast each list of tensors, in place, from the rank that is its key."""

    def all_reduce_coalesced(self, tensors: Sequence[torch.Tensor]) -> None:
        """All-reduce many tensors in place, packing the small ones together."""
        for pack in group_into_packs(tensors, BUCKET_BYTES):
            flat = torch.cat([tensor.reshape(-1) for tensor in pack])
            self.all_reduce(flat)
            unpack(flat, pack)

    def all_gather(self, flat: torch.Tensor) -> None:
        """Fill `flat` in place. It has an equal chunk per rank, and this rank's must be set."""

    def reduce_scatter(self, total: torch.Tensor, flat: torch.Tensor) -> None:
        """Write to `total` the sum of this rank's chunk of every rank's `flat`."""
        total.copy_(flat)

    def split_into_grid(self, rows: int) -> tuple[ProcessGroup, ProcessGroup]:
        """Arrange the ranks in `rows` rows, and return this rank's row group and column group."""
        return self, ProcessGroup()

    def barrier(self) -> None:
        """Return once every rank has called this. Only the hosts wait, not the devices."""
        self.all_gather_object(None)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's small, picklable value, in rank order."""
        return [value]

    def all_gather_object_fast(self, value: T) -> list[T]:
        """All-gather an object fast enough for every step. The first call allocates memory."""
        return self.all_gather_object(value)

    def broadcast_object(self, value: T | None, source: int = 0) -> T:
        """Return the small, picklable value of rank `source` on every rank."""
        return value  # type: ignore[return-value]

    def broadcast_state(self, state: Any, source: int, keep: bool = True) -> Any:
        """Broadcast state that may hold large tensors. A receiver without `keep` discards it."""
        return state

    def mark_device_synchronized(self) -> None:
        """Record that the host has waited for its device, or raise if the group was aborted.

        A host collective such as the step status must follow, and then confirms all earlier ones.
        """

    def confirm_collectives(self) -> None:
        """Return only if every collective so far has completed on every rank. A collective."""

    def may_be_corrupt(self) -> bool:
        """Return whether a collective may have returned garbage without raising."""
        return False

    def raise_if_aborted(self) -> None:
        """Raise if the group has been aborted."""

    def abort(self) -> None:
        """Make every wait on this group raise `GroupBrokenError`. Any thread may call this."""

    def close(self) -> None:
        """Release the group's connections, without waiting for other ranks."""


def group_into_packs(tensors: Iterable[torch.Tensor], max_bytes: int) -> list[list[torch.Tensor]]:
    """Group tensors by dtype and device into lists of at most `max_bytes`, or of one tensor."""
    by_key: dict[tuple[torch.dtype, torch.device], list[list[torch.Tensor]]] = defaultdict(list)
    free_bytes: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        key = tensor.dtype, tensor.device
        if not by_key[key] or tensor.nbytes > free_bytes[key]:
            by_key[key].append([])
            free_bytes[key] = max_bytes
        by_key[key][-1].append(tensor)
        free_bytes[key] -= tensor.nbytes
    return [pack for key_packs in by_key.values() for pack in key_packs]


def unpack(flat: torch.Tensor, pack: list[torch.Tensor]) -> None:
    """Copy consecutive parts of `flat` into the tensors of `pack`."""
    parts = flat.split([tensor.numel() for tensor in pack])
    torch._foreach_copy_(pack, [p.view(t.shape) for p, t in zip(parts, pack, strict=True)])
