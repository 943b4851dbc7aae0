"""Defines the collectives between ranks, and packs small tensors together for them.

A group lasts for one generation, the set of workers between two changes of membership.
"""

from __future__ import annotations

import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from raytrainer.distributed import default_group
from raytrainer.utils.device import accelerator_for

T = TypeVar("T")
Wait = Callable[[], None]
Add = Callable[[list[torch.Tensor]], object]
BUCKET_BYTES = 25 << 20


class GroupBrokenError(BaseException):
    """Signals that the process group is unusable, because a peer is lost or it was aborted.

    Like `asyncio.CancelledError`, it is not caught by `except Exception`.
    """


class ProcessGroup:
    """Defines the collectives, and implements them for a group of one rank.

    With one rank most methods have nothing to do, and `TorchProcessGroup` overrides them. In a
    larger group, every rank must make the same calls in the same order.
    """

    rank = 0
    size = 1
    overlaps = False  # Whether an all-reduce can run during the backward pass.
    transport = "none"
    host = "127.0.0.1"  # Where the others can reach this worker.
    unconfirmed = False  # Whether a collective may be unfinished or cut short on some device.

    def connect(self) -> None:
        """Connect to the other ranks, if any, and wait for them. A second call does nothing."""

    def become_default(self, device: torch.device) -> None:
        """Create torch's default group over these ranks, for `torch.distributed` in user code."""
        default_group.start(dist.HashStore(), 0, 1, accelerator_for(device).backend)

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate a zeroed flat tensor that `all_reduce` can sum as fast as possible.

        In a group of several CPU ranks it may lie in shared memory. This is a collective.
        """
        return torch.zeros(numel, dtype=dtype, device=device)

    def shared_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Allocate a zeroed CPU tensor for each rank, in shared memory that all ranks can access.

        Return this rank's tensor, or None on all ranks if shared memory is unavailable, as it is in
        a group of one rank. This is a collective.
        """
        return None

    def all_reduce_shared(
        self, terms: Sequence[tuple[int, torch.Tensor]], add: Add
    ) -> torch.Tensor:
        """Sum chosen ranks' shared-memory tensors in a caller-defined order, into a new tensor.

        Each of `terms` is `(rank, tensor)`, where `tensor` is this rank's result of a
        `shared_buffer` call. It stands for the tensor that `rank` got from the same call. `add`
        gets the same slice of every term, and must sum those slices into the first.

        A group of one rank has no shared memory, and raises `NotImplementedError`.
        """
        raise NotImplementedError

    def release(self, buffer: torch.Tensor) -> None:
        """Free the shared memory, if any, behind a tensor from `buffer` or `shared_buffer`."""

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        """Start summing `tensor` over the ranks in place, and return a function that waits."""
        return lambda: None

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum `tensor` over the ranks, in place."""
        self.start_all_reduce(tensor)()

    def all_reduce_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of `tensor` over the ranks as a new tensor, with the least latency."""
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.all_reduce(total)
        return total

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Overwrite `tensor` with that of rank `source`. With one rank there is nothing to do."""

    def broadcast_from_owners(self, by_owner: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Broadcast each list of tensors, in place, from the rank that is its key.

        With one rank there is nothing to do.
        """

    def all_reduce_coalesced(self, tensors: Sequence[torch.Tensor]) -> None:
        """All-reduce many tensors in place, packing the small ones together."""
        for pack in group_into_packs(tensors, BUCKET_BYTES):
            flat = torch.cat([tensor.reshape(-1) for tensor in pack])
            self.all_reduce(flat)
            unpack(flat, pack)

    def start_all_gather(self, flat: torch.Tensor) -> Wait:
        """Start filling in the other ranks' chunks of `flat`, and return a function that waits.

        `flat` has an equal chunk for each rank, and this rank's must be set.
        """
        return lambda: None

    def start_reduce_scatter(self, total: torch.Tensor, flat: torch.Tensor) -> Wait:
        """Start summing `flat` over the ranks, and return a function that waits.

        `total` gets this rank's chunk of the sum.
        """
        total.copy_(flat)
        return lambda: None

    def split_into_grid(self, rows: int) -> tuple[ProcessGroup, ProcessGroup]:
        """Split the ranks into a 2D grid of subgroups with `rows` rows, as for hybrid sharding.

        Return the process groups of this rank's row and of its column.
        """
        return self, ProcessGroup()

    def connect_subgroup(self, name: str, rank: int, size: int) -> ProcessGroup:
        """Connect the `size` ranks that pass `name`. They are aborted and closed with this group.

        This is a collective of those ranks. A group of one rank has only subgroups of one.
        """
        return ProcessGroup()

    def all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge all ranks' small, picklable values, and return the same result on every rank.

        `merge(lower, higher)` gets the results of two adjacent ranges of ranks. It must be
        associative, and must leave its arguments unchanged. The order of the merges depends only on
        the number of ranks, so sums of floats are repeatable. Only the hosts take part, in a number
        of hops that is logarithmic in the ranks.
        """
        return value

    def all_reduce_with_object(
        self, tensor: torch.Tensor, value: T, merge: Callable[[T, T], T]
    ) -> T:
        """Do `all_reduce(tensor)` and `all_reduce_object(value, merge)` at the same time.

        If `tensor` is in shared memory, the object takes the place of a barrier, and so is free.
        """
        wait = self.start_all_reduce(tensor)
        value = self.all_reduce_object(value, merge)
        wait()
        return value

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return self.all_reduce_object(flag, operator.or_)

    def all_reduce_equal(self, value: object) -> bool:
        """Return whether all ranks pass an equal, picklable value."""
        return bool(self.all_reduce_object([value], lambda low, high: low if low == high else []))

    def all_gather_distinct(self, value: T) -> list[T]:
        """Return the ranks' distinct picklable values, in rank order, so rank 0's comes first."""
        return self.all_reduce_object([value], merge_distinct)

    def barrier(self) -> None:
        """Return once every rank has called this. Only the hosts wait, not the devices."""
        self.all_reduce_any(False)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's small, picklable value, in rank order.

        Every rank receives all the values, so prefer `all_reduce_object` wherever it serves.
        """
        if self.size == 1:
            return [value]
        return list(map(pickle.loads, self.all_reduce_object([pickle.dumps(value)], operator.add)))

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's picklable value on rank 0, and an empty list on the other ranks.

        The values may be large, since each travels only to rank 0.
        """
        return [value]

    def broadcast_object(self, value: T | None, source: int = 0) -> T:
        """Return the small, picklable value of rank `source` on every rank."""
        is_source = self.rank == source
        data = pickle.dumps(value) if is_source and self.size > 1 else b""
        data = self.all_reduce_object(data, operator.add)
        return value if is_source else pickle.loads(data)  # type: ignore[return-value]

    def mark_device_synchronized(self) -> None:
        """Record that this rank's device has finished its collectives, or raise after an abort.

        An aborted NCCL collective may silently return garbage. To rule that out, wait for the
        device, call this method, and then run a CPU collective. An aborted rank raises before the
        CPU collective, so completing that collective proves that the earlier NCCL results are
        valid. A group of one rank has nothing to record.
        """

    def confirm_collectives(self) -> None:
        """Return only if every collective so far has completed on every rank. This is a collective.

        An aborted NCCL collective returns normally, with garbage. Without NCCL this does nothing.
        """

    def may_be_corrupt(self) -> bool:
        """Return whether an NCCL abort may have made a collective silently return garbage."""
        return False

    def raise_if_aborted(self) -> None:
        """Raise `GroupBrokenError` if the group has been aborted, which a group of one never is."""

    def abort(self) -> None:
        """Make every wait for other ranks raise `GroupBrokenError`. Any thread may call this.

        A group of one rank never waits, and so does nothing.
        """

    def close(self) -> None:
        """Release the group's connections, if it has any, without waiting for other ranks."""


def merge_distinct(lower: list[T], higher: list[T]) -> list[T]:
    """Return `lower`, followed by the items of `higher` that equal none of its own."""
    return lower + [item for item in higher if item not in lower]


def group_into_packs(tensors: Iterable[torch.Tensor], max_bytes: int) -> list[list[torch.Tensor]]:
    """Group tensors of the same dtype and device into lists of at most `max_bytes` each.

    A tensor that is larger than `max_bytes` gets a list of its own.
    """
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
