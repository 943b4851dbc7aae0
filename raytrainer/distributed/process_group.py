"""The workers of one generation, and the collectives between them.

Many tensors as a few flat ones.

What a collective raises.
"""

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
    """A peer is lost. Like a cancellation, this passes through users' `except Exception`."""


def packs(tensors: Iterable[torch.Tensor], most: int) -> list[list[torch.Tensor]]:
    """Each of one type and device, and of at `most` so many bytes unless it has a single tensor."""
    found: dict[tuple[torch.dtype, torch.device], list[list[torch.Tensor]]] = defaultdict(list)
    room: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if not found[kind] or tensor.nbytes > room[kind]:
            found[kind].append([])
            room[kind] = most
        found[kind][-1].append(tensor)
        room[kind] -= tensor.nbytes
    return [pack for own in found.values() for pack in own]


def unpack(flat: torch.Tensor, pack: list[torch.Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in pack])
    torch._foreach_copy_(pack, [p.view(t.shape) for p, t in zip(parts, pack, strict=True)])


class ProcessGroup:
    """A worker on its own. Every worker of a larger group makes the same calls in order."""

    rank = 0
    size = 1
    overlaps = False  # Whether a sum can run while the backward pass goes on.
    transport = "none"
    host = "127.0.0.1"  # Where the others can reach this worker.
    unconfirmed = False  # A collective may be unfinished on some device, or have been cut short.

    def connect(self) -> None:
        """Wait for the others. It does nothing the second time."""

    def become_default(self, device: torch.device) -> None:
        """Give these workers a default group, so that a step written for several runs on one."""
        default_group.start(dist.HashStore(), 0, 1, accelerator_for(device).backend)

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros, in the memory that `all_reduce` is quickest with."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def shared_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Zeros on the host that all workers can see. `None`, for all, if there are none such."""
        return None

    def all_reduce_shared(
        self, terms: Sequence[tuple[int, torch.Tensor]], add: Add
    ) -> torch.Tensor:
        """Their sum, in new memory. `add` gets a slice of each, and sums those into the first.

        A term is a rank, and what this worker got from the same call of `shared_buffer`.
        """
        raise NotImplementedError

    def release(self, buffer: torch.Tensor) -> None:
        """Let go of what `buffer` or `shared_buffer` returned."""

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        return lambda: None

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.start_all_reduce(tensor)()

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Overwrite `tensor` with that of `source`."""

    def broadcast_from_owners(self, held: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Overwrite the tensors that are `held` by each rank with that rank's."""

    def all_reduce_coalesced(self, tensors: Sequence[torch.Tensor]) -> None:
        """Many, with the small ones packed together."""
        for pack in packs(tensors, BUCKET_BYTES):
            flat = torch.cat([tensor.reshape(-1) for tensor in pack])
            self.all_reduce(flat)
            unpack(flat, pack)

    def all_gather(self, flat: torch.Tensor) -> None:
        """It has an equal run for each worker, and this worker's is filled."""

    def reduce_scatter(self, total: torch.Tensor, flat: torch.Tensor) -> None:
        """`total` becomes the sum of this worker's run of every worker's `flat`."""
        total.copy_(flat)

    def split_into_grid(self, rows: int) -> tuple[ProcessGroup, ProcessGroup]:
        """The groups of this worker's row and column, if the workers stand in `rows` by rank."""
        return self, ProcessGroup()

    def barrier(self) -> None:
        """Return once every rank has called this. Only the hosts wait, not the devices."""
        self.all_gather_object(None)

    def all_gather_object(self, value: T) -> list[T]:
        """Every worker's small value, on every worker."""
        return [value]

    def all_gather_object_fast(self, value: T) -> list[T]:
        """As `gather`, but quick enough for every step. It sets memory aside when first used."""
        return self.all_gather_object(value)

    def broadcast_object(self, value: T | None, source: int = 0) -> T:
        """The small value of `source`, on every worker."""
        return value  # type: ignore[return-value]

    def broadcast_state(self, state: Any, source: int, keep: bool = True) -> Any:
        """The state of `source`, which may hold large tensors. Without `keep` it is let go."""
        return state

    def mark_device_synchronized(self) -> None:
        """The host has waited for its device, and will vote next. That vote is a `confirm`."""

    def confirm_collectives(self) -> None:
        """Returns only if every collective so far has ended whole, on every worker."""

    def may_be_corrupt(self) -> bool:
        """Whether a collective may have ended with garbage, and without raising."""
        return False

    def raise_if_aborted(self) -> None:
        """Raise if the group has been aborted."""

    def abort(self) -> None:
        """From any thread: make whatever waits on this group raise."""

    def close(self) -> None:
        """Let go of its connections, without waiting for anybody."""
