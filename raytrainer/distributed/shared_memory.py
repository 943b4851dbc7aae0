"""Runs collectives through shared memory, among the CPU ranks of one machine.

The memory is anonymous (`memfd`), so it is freed with its last user however that one dies, and the
size of `/dev/shm` does not matter. Ranks synchronize over Unix sockets rather than flags in that
memory: system calls order memory on any processor, a dead peer shows as a closed socket, and a
waiting rank can sleep.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import socket
import struct
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from raytrainer.data.microbatch import even_split
from raytrainer.distributed.object_tree import HEADER_BYTES, Link, frame
from raytrainer.distributed.process_group import Add, GroupBrokenError, group_into_packs
from raytrainer.utils.machine import peer_process, usable_cores

SLOT_BYTES = 2 << 20
Gather = Callable[[Any], list[Any]]
_SPIN_SECONDS = 0.002  # Waking from sleep takes as long as a small model's all-reduce.
_POLL_MS = 50
_RECEIVE_BYTES = 1 << 18  # About what a socket buffers.
_ACCEPT_SECONDS = 5.0
_ALIGN = 64
_SMALL_BYTES = 1 << 18  # Up to this size over all ranks, a barrier costs more than the additions.


class ShmGroup:
    """Connects the ranks of one machine, and all-reduces buffers in their shared memory."""

    def __init__(self, ranks: list[int], rank: int, leaders: list[int], check: Callable[[], None]):
        self.leaders = leaders  # The lowest rank of each machine.
        self._ranks = ranks
        self._local_rank, self._local_size = ranks.index(rank), len(ranks)
        self._check = check  # This raises once the process group is aborted.
        self._peers: dict[int, socket.socket] = {}
        self._polls: dict[tuple[socket.socket, int], select.poll] = {}
        self._segments: dict[int, _Segment] = {}
        self._spin = _SPIN_SECONDS if self._local_size <= usable_cores() else 0.0

    @classmethod
    def connect(
        cls, rank: int, all_gather: Gather, check: Callable[[], None], wanted: bool
    ) -> Self | None:
        """Connect this machine's ranks into a `ShmGroup`. This is a collective over all machines.

        Return None on every rank if no two ranks can share memory, if connecting fails, or if any
        rank passes `wanted=False`. `check` is called while waiting for a peer, and must raise once
        the process group is aborted.
        """
        with contextlib.ExitStack() as stack:
            name, machine = f"\0raytrainer-{uuid.uuid4().hex}", None
            with contextlib.suppress(OSError):
                if wanted and sys.platform == "linux":
                    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                    listener.bind(name)
                    listener.listen(socket.SOMAXCONN)
                    machine = _machine_id()
            machines, names = zip(*all_gather((machine, name)), strict=True)
            if None in machines or len(set(machines)) == len(machines):
                return None
            ranks = [
                other for other, other_machine in enumerate(machines) if other_machine == machine
            ]
            group = cls(
                ranks,
                rank,
                sorted({machines.index(other_machine) for other_machine in machines}),
                check,
            )
            connected = group._connect_to_lower_ranks([names[other] for other in ranks])
            # All ranks connect before any accepts, so accepting cannot block.
            if all(all_gather(connected)) and all(all_gather(group._accept_higher_ranks(listener))):
                return group
            group.close()
            return None

    def allocate(self, numel: int, dtype: torch.dtype, all_gather: Gather) -> torch.Tensor | None:
        """Allocate a zeroed shared buffer, or return None on all ranks if memory is short."""
        size, descriptor = numel * dtype.itemsize, None
        if len(self.leaders) == 1 and size * self._local_size <= _SMALL_BYTES:
            size *= 3  # A small buffer is followed by the two slots of `_all_reduce_small`.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                created = os.memfd_create("raytrainer-gradients")
                stack.callback(os.close, created)
                os.posix_fallocate(created, 0, size)  # Fail here, not with SIGBUS at a write.
                descriptor = created
            if not all(all_gather(descriptor is not None)):
                return None
            assert descriptor is not None
            descriptors = {self._local_rank: descriptor}
            try:
                for peer in self._peers.values():
                    socket.send_fds(peer, [b"\0"], [descriptor])
                for local_rank, peer in self._peers.items():
                    self._wait_for(peer, select.POLLIN)
                    (descriptors[local_rank],) = socket.recv_fds(peer, 1, 1)[1]
                    stack.callback(os.close, descriptors[local_rank])
            except (OSError, ValueError) as error:
                raise GroupBrokenError(f"A worker on this machine is gone: {error}") from None
            maps = [
                mmap.mmap(descriptors[local_rank], size) for local_rank in range(self._local_size)
            ]
        memories = [torch.frombuffer(memory, dtype=dtype) for memory in maps]
        segment = _Segment(memories, numel, self._local_rank)
        self._segments[segment.local.data_ptr()] = segment
        return segment.local

    def release(self, tensor: torch.Tensor) -> None:
        """Unmap the shared memory behind a tensor from `allocate`, once nothing else uses it."""
        self._segments.pop(tensor.data_ptr(), None)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` is a buffer from `allocate`."""
        segment = self._segments.get(tensor.data_ptr())
        return segment is not None and segment.local is tensor

    def link(self, rank: int) -> Link | None:
        """Return a link to `rank` over its socket, or None if it is on another machine."""
        if rank not in self._ranks:
            return None
        return partial(self._transfer, self._peers[self._ranks.index(rank)])

    def all_reduce(
        self,
        tensor: torch.Tensor,
        across_machines: Callable[[torch.Tensor], None],
        first_barrier: Callable[[], None] | None = None,
    ) -> None:
        """Sum a shared buffer in rank order, so that all ranks get the same bits.

        `across_machines` all-reduces this machine's sum with those of the other machines.
        `first_barrier` may be any collective that returns only once all local ranks have called it.
        """
        segment, barrier = self._segments[tensor.data_ptr()], first_barrier or self._barrier
        if segment.slots:
            self._all_reduce_small(segment, barrier)
        else:
            barrier()
            self._all_reduce_by_slice(segment, across_machines)

    def all_reduce_terms(self, terms: Sequence[tuple[int, torch.Tensor]], add: Add) -> torch.Tensor:
        """Sum chosen ranks' shared-memory tensors in a caller-defined order, into a new tensor.

        Each of `terms` is `(rank, tensor)`. `tensor` is this rank's result of an `allocate` call,
        and the term to add is the tensor that `rank` got from the same call. Each rank sums one
        slice of the terms with `add`, and every rank gets the whole sum. This is a collective.
        """
        segments = [(local_rank, self._segments[tensor.data_ptr()]) for local_rank, tensor in terms]
        self._barrier()
        add([segment.slices[local_rank] for local_rank, segment in segments])
        self._barrier()
        local_rank, first = segments[0]
        total: torch.Tensor = first.buffers[local_rank].clone()
        self._barrier()
        return total

    def make_staging(self, all_gather: Gather) -> ShmStaging | None:
        """Allocate the shared memory through which ranks exchange arbitrary CPU tensors.

        This is a collective. Return None on all ranks if memory is short or a rank is remote.
        """
        buffer = (
            self.allocate(2 * SLOT_BYTES, torch.uint8, all_gather)
            if len(self.leaders) == 1
            else None
        )
        if buffer is None:
            return None
        return ShmStaging(
            self._segments[buffer.data_ptr()].buffers, self._local_rank, self._barrier
        )

    def close(self) -> None:
        """Close the sockets to this machine's other ranks, and drop all shared-memory buffers.

        The other ranks then see this rank as lost.
        """
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # Loader processes hold copies of the socket.
            peer.close()
        self._segments.clear()

    def _all_reduce_small(self, segment: _Segment, barrier: Callable[[], None]) -> None:
        """All-reduce a small shared-memory tensor, with only one barrier.

        Each rank publishes a copy of its tensor, and then adds up all ranks' copies. The copies are
        double-buffered, so the next all-reduce cannot overwrite one that is still being read.
        """
        segment.slots.reverse()
        first, second, *others = slots = segment.slots[0]
        slots[self._local_rank].copy_(segment.local)
        barrier()
        torch.add(first, second, out=segment.local)
        for other in others:
            segment.local.add_(other)

    def _all_reduce_by_slice(
        self, segment: _Segment, across_machines: Callable[[torch.Tensor], None]
    ) -> None:
        """All-reduce a large buffer: each rank sums one slice and writes it to all the buffers.

        All local ranks must have filled their buffers.
        """
        total, *others = segment.slices
        for other in others:
            total.add_(other)
        if len(self.leaders) > 1:
            self._barrier()
            if self._local_rank == 0:
                across_machines(segment.buffers[0])
            self._barrier()
        for other in others:
            other.copy_(total)
        self._barrier()

    def _connect_to_lower_ranks(self, names: list[str]) -> bool:
        """Connect to the sockets of the lower local ranks, and return whether that worked."""
        try:
            for local_rank, name in enumerate(names[: self._local_rank]):
                self._peers[local_rank] = peer = socket.socket(socket.AF_UNIX)
                peer.connect(name)
                peer.sendall(struct.pack("I", self._local_rank))
        except OSError:
            return False
        return True

    def _accept_higher_ranks(self, listener: socket.socket) -> bool:
        """Accept the connections of the higher local ranks, and return whether that worked."""
        listener.settimeout(_ACCEPT_SECONDS)
        try:
            while len(self._peers) < self._local_size - 1:
                peer, _ = listener.accept()
                if peer_process(peer) is None:
                    peer.close()
                    continue
                with peer:  # Only a copy stays open, once the caller has named its rank.
                    peer.settimeout(_ACCEPT_SECONDS)
                    (local_rank,) = struct.unpack("I", peer.recv(4))
                    peer.settimeout(None)
                    self._peers[local_rank] = peer.dup()
        except (OSError, struct.error):
            return False
        return True

    def _barrier(self) -> None:
        """Wait for all local ranks, with a dissemination barrier of log2(ranks) rounds."""
        distance = 1
        try:
            while distance < self._local_size:
                self._peers[(self._local_rank + distance) % self._local_size].send(
                    b"\0", socket.MSG_NOSIGNAL
                )
                peer = self._peers[(self._local_rank - distance) % self._local_size]
                self._wait_for(peer, select.POLLIN, self._spin)
                if not peer.recv(1):
                    raise ConnectionError("its socket is closed")
                distance *= 2
        except OSError as error:
            raise GroupBrokenError(f"A worker on this machine is gone: {error}") from None

    def _transfer(self, peer: socket.socket, message: bytes | None, receives: bool) -> bytearray:
        """Send `message` to `peer` unless it is None. With `receives`, also return the peer's.

        The two go on together, since both ranks may send more than their sockets can buffer.
        """
        unsent = memoryview(b"" if message is None else frame(message))
        received, length = bytearray(), HEADER_BYTES * receives
        try:
            while True:
                if unsent:
                    with contextlib.suppress(BlockingIOError):
                        unsent = unsent[
                            peer.send(unsent, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT) :
                        ]
                events = select.POLLOUT * bool(unsent) | select.POLLIN * (len(received) < length)
                if not events:
                    return received[HEADER_BYTES:]
                self._wait_for(peer, events, self._spin)
                with contextlib.suppress(BlockingIOError):
                    while (missing := length - len(received)) > 0:
                        if not (
                            part := peer.recv(min(missing, _RECEIVE_BYTES), socket.MSG_DONTWAIT)
                        ):
                            raise ConnectionError("its socket is closed")
                        received += part
                        if len(received) == HEADER_BYTES:
                            length += int.from_bytes(received, "little")
        except OSError as error:
            raise GroupBrokenError(f"A worker on this machine is gone: {error}") from None

    def _wait_for(self, peer: socket.socket, events: int, spin: float = 0.0) -> None:
        """Wait for `events` on `peer`: spin for `spin` seconds, then sleep and check for aborts."""
        if (poll := self._polls.get((peer, events))) is None:
            poll = self._polls[peer, events] = select.poll()
            poll.register(peer, events)
        deadline = time.monotonic() + spin
        while time.monotonic() < deadline:
            if poll.poll(0):
                return
            os.sched_yield()
        while not poll.poll(_POLL_MS):
            self._check()


class _Segment:
    """Holds the shared-memory tensors of one all-reduce, one for each rank on this machine.

    `local` is this rank's tensor. `slices` has the part of each tensor that this rank sums.
    """

    def __init__(self, memories: list[torch.Tensor], numel: int, local_rank: int) -> None:
        # A small buffer is followed by two slots, which alternate in exposing it to the others.
        buffers, *self.slots = zip(*(memory.split(numel) for memory in memories), strict=True)
        self.local: torch.Tensor = buffers[local_rank]
        self.buffers = buffers
        blocks = -(-self.local.numel() // _ALIGN)
        low, high = even_split(blocks, len(buffers), local_rank)
        self.slices = [buffer[low * _ALIGN : high * _ALIGN] for buffer in buffers]


class ShmStaging:
    """Runs collectives on arbitrary CPU tensors, by copying them through shared memory.

    Each rank has two 2 MB slots, which are used alternately. One barrier per transfer is therefore
    enough: no slot is refilled before all ranks have passed the next barrier.
    """

    def __init__(
        self, buffers: Sequence[torch.Tensor], local_rank: int, barrier: Callable[[], None]
    ):
        self._slot_sets = list(zip(*(buffer.chunk(2) for buffer in buffers), strict=True))
        self._local_rank, self._barrier = local_rank, barrier

    def all_gather(self, chunks: torch.Tensor) -> None:
        """All-gather in place into `chunks`, a matrix in which each rank has set its own row."""
        for part in chunks.split(SLOT_BYTES // chunks.itemsize, 1):
            slots = self._publish(part[self._local_rank])
            for local_rank, slot in enumerate(slots):
                if local_rank != self._local_rank:
                    part[local_rank].copy_(slot)

    def all_reduce(self, total: torch.Tensor, flat: torch.Tensor) -> None:
        """Sum `flat` over the ranks into `total`, in the same order on every rank."""
        width = SLOT_BYTES // flat.itemsize
        for target, part in zip(total.split(width), flat.split(width), strict=True):
            first, second, *others = self._publish(part)
            torch.add(first, second, out=target)
            for other in others:
                target.add_(other)

    def reduce_scatter(self, total: torch.Tensor, chunks: torch.Tensor) -> None:
        """Sum the matrix `chunks` over the ranks, and write row `rank` of the sum to `total`."""
        width = SLOT_BYTES // chunks.itemsize // len(chunks)
        for target, part in zip(total.split(width), chunks.split(width, 1), strict=True):
            first, second, *others = (slot[self._local_rank] for slot in self._publish(part))
            torch.add(first, second, out=target)
            for other in others:
                target.add_(other)

    def broadcast_from_owners(self, by_owner: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Broadcast each list of tensors from the rank that is its key. Owners send in parallel."""
        dense = {
            local_rank: [tensor.contiguous() for tensor in tensors]
            for local_rank, tensors in by_owner.items()
        }
        packs_by_owner = {
            local_rank: _split_for_slots(tensors) for local_rank, tensors in dense.items()
        }
        for turn in range(max(map(len, packs_by_owner.values()), default=0)):
            slots = self._next_slots()
            current = {
                local_rank: packs[turn]
                for local_rank, packs in packs_by_owner.items()
                if turn < len(packs)
            }
            if tensors := current.pop(self._local_rank, None):
                torch._foreach_copy_(_slot_views(slots[self._local_rank], tensors), tensors)
            self._barrier()
            for local_rank, pack in current.items():
                torch._foreach_copy_(pack, _slot_views(slots[local_rank], pack))
        for local_rank in by_owner.keys() - {self._local_rank}:
            for tensor, filled in zip(by_owner[local_rank], dense[local_rank], strict=True):
                if filled is not tensor:
                    tensor.copy_(filled)

    def _next_slots(self) -> tuple[torch.Tensor, ...]:
        """Switch to the other half of each rank's shared double buffer, and return those halves."""
        self._slot_sets.reverse()
        return self._slot_sets[0]

    def _publish(self, local: torch.Tensor) -> list[torch.Tensor]:
        """Write `local` to shared memory, wait for all ranks, and return every rank's tensor."""
        slots = [
            slot[: local.nbytes].view(local.dtype).view(local.shape) for slot in self._next_slots()
        ]
        slots[self._local_rank].copy_(local)
        self._barrier()
        return slots


def _split_for_slots(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Flatten, split and group tensors into lists that each fit one shared-memory transfer.

    A list holds at most `SLOT_BYTES`.
    """
    flats: list[torch.Tensor] = []
    for tensor in tensors:
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        flats += flat.split(SLOT_BYTES // flat.itemsize) if flat.nbytes > SLOT_BYTES else [flat]
    return group_into_packs(flats, SLOT_BYTES)


def _slot_views(slot: torch.Tensor, pack: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return consecutive views of `slot`, a shared byte buffer, to hold the tensors of `pack`."""
    typed, lengths = slot.view(pack[0].dtype), [flat.numel() for flat in pack]
    return list(typed.split_with_sizes([*lengths, typed.numel() - sum(lengths)])[:-1])


def _machine_id() -> tuple[str, int]:
    """Return a key that is equal for processes that can reach each other's abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.stat("/proc/self/ns/net").st_ino
