"""Sums through shared memory, among the CPU workers of one machine.

The memory is anonymous (`memfd`), so it goes with its last user however that one dies, and the
size of `/dev/shm` does not matter. Workers meet over Unix sockets rather than over flags in that
memory. The system calls order memory on any processor, a dead peer shows as a closed socket,
and a waiting worker can sleep.

Collectives on any tensors of the host, through two trays of shared memory for each worker.

They pass a trayful at a time, and the trays are used in turn. So one barrier for each is enough:
nobody fills a tray again before all have passed the next.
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
from pathlib import Path
from typing import Any, Self

import torch

from raytrainer.data.microbatch import even_split
from raytrainer.distributed.process_group import Add, GroupBrokenError, packs
from raytrainer.utils.machine import usable_cores

TRAY_BYTES = 2 << 20
_HEAD = 8  # Bytes that give a message's length.
Gather = Callable[[Any], list[Any]]
_SPIN_SECONDS = 0.002  # Waking from sleep takes as long as a small model's whole sum.
_POLL_MS = 50
_ALIGN = 64
_SMALL_BYTES = 1 << 18  # Up to this much of all workers together, a barrier costs more than a sum.


class ShmStaging:
    def __init__(self, buffers: Sequence[torch.Tensor], place: int, meet: Callable[[], None]):
        turns = zip(*(each.chunk(2) for each in buffers), strict=True)
        self._turns = [(trays, [tray.numpy().data for tray in trays]) for trays in turns]
        self._place, self._meet = place, meet

    def all_gather(self, runs: torch.Tensor) -> None:
        """A row for each worker."""
        for part in runs.split(TRAY_BYTES // runs.itemsize, 1):
            trays = self._show(part[self._place])
            for place, tray in enumerate(trays):
                if place != self._place:
                    part[place].copy_(tray)

    def reduce_scatter(self, total: torch.Tensor, runs: torch.Tensor) -> None:
        width = TRAY_BYTES // runs.itemsize // len(runs)
        for into, part in zip(total.split(width), runs.split(width, 1), strict=True):
            first, second, *others = (tray[self._place] for tray in self._show(part))
            torch.add(first, second, out=into)
            for other in others:
                into.add_(other)

    def broadcast_from_owners(self, held: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """All take the tensors that are `held` at each place. All places hand them out at once."""
        dense = {place: [each.contiguous() for each in own] for place, own in held.items()}
        loads = {place: _trayfuls(own) for place, own in dense.items()}
        for turn in range(max(map(len, loads.values()), default=0)):
            trays, _ = self._turn()
            now = {place: load[turn] for place, load in loads.items() if turn < len(load)}
            if own := now.pop(self._place, None):
                torch._foreach_copy_(_laid_on(trays[self._place], own), own)
            self._meet()
            for place, pack in now.items():
                torch._foreach_copy_(pack, _laid_on(trays[place], pack))
        for place in held.keys() - {self._place}:
            for tensor, filled in zip(held[place], dense[place], strict=True):
                if filled is not tensor:
                    tensor.copy_(filled)

    def all_gather_bytes(self, data: bytes) -> list[memoryview] | None:
        """They last until the next call. `None`, for all, if any do not fit on a tray."""
        _, trays = self._turn()
        message = len(data).to_bytes(_HEAD, "little") + data[: TRAY_BYTES - _HEAD]
        trays[self._place][: len(message)] = message
        self._meet()
        ends = [_HEAD + int.from_bytes(tray[:_HEAD], "little") for tray in trays]
        if max(ends) > TRAY_BYTES:
            return None
        return [tray[_HEAD:end] for tray, end in zip(trays, ends, strict=True)]

    def _turn(self) -> tuple[tuple[torch.Tensor, ...], list[memoryview]]:
        self._turns.reverse()
        return self._turns[0]

    def _show(self, own: torch.Tensor) -> list[torch.Tensor]:
        trays = [tray[: own.nbytes].view(own.dtype).view(own.shape) for tray in self._turn()[0]]
        trays[self._place].copy_(own)
        self._meet()
        return trays


def _trayfuls(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    flats: list[torch.Tensor] = []
    for tensor in tensors:
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        flats += flat.split(TRAY_BYTES // flat.itemsize) if flat.nbytes > TRAY_BYTES else [flat]
    return packs(flats, TRAY_BYTES)


def _laid_on(tray: torch.Tensor, pack: list[torch.Tensor]) -> list[torch.Tensor]:
    typed, lengths = tray.view(pack[0].dtype), [flat.numel() for flat in pack]
    return list(typed.split_with_sizes([*lengths, typed.numel() - sum(lengths)])[:-1])


class _Segment:
    """One buffer of every worker on the machine, and the slice of them that this one sums."""

    def __init__(self, memories: list[torch.Tensor], numel: int, place: int) -> None:
        # A small buffer is followed by two trays, which take turns to show it to the others.
        buffers, *self.trays = zip(*(memory.split(numel) for memory in memories), strict=True)
        self.own: torch.Tensor = buffers[place]
        self.buffers = buffers
        blocks = -(-self.own.numel() // _ALIGN)
        low, high = even_split(blocks, len(buffers), place)
        self.slices = [buffer[low * _ALIGN : high * _ALIGN] for buffer in buffers]


class ShmGroup:
    def __init__(self, ranks: list[int], rank: int, leaders: list[int], check: Callable[[], None]):
        self.leaders = leaders  # The first worker of each machine.
        self._place, self._count = ranks.index(rank), len(ranks)
        self._check = check
        self._peers: dict[int, socket.socket] = {}
        self._polls: dict[socket.socket, select.poll] = {}
        self._segments: dict[int, _Segment] = {}
        self._spin = _SPIN_SECONDS if self._count <= usable_cores() else 0.0

    @classmethod
    def find(
        cls, rank: int, gather: Gather, check: Callable[[], None], wanted: bool
    ) -> Self | None:
        """Connect to the workers on this machine. `None`, for all, if no two can share memory."""
        with contextlib.ExitStack() as stack:
            name, machine = f"\0raytrainer-{uuid.uuid4().hex}", None
            with contextlib.suppress(OSError):
                if wanted and sys.platform == "linux":
                    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                    listener.bind(name)
                    listener.listen(socket.SOMAXCONN)
                    machine = _machine()
            machines, names = zip(*gather((machine, name)), strict=True)
            if None in machines or len(set(machines)) == len(machines):
                return None
            ranks = [other for other, found in enumerate(machines) if found == machine]
            host = cls(ranks, rank, sorted({machines.index(found) for found in machines}), check)
            called = host._call([names[other] for other in ranks])
            # All have called before anyone answers, so answering cannot block.
            if all(gather(called)) and all(gather(host._answer(listener))):
                return host
            host.close()
            return None

    def allocate(self, numel: int, dtype: torch.dtype, gather: Gather) -> torch.Tensor | None:
        """A zeroed buffer that the others can see. `None`, for all, if memory is short."""
        size, descriptor = numel * dtype.itemsize, None
        if len(self.leaders) == 1 and size * self._count <= _SMALL_BYTES:
            size *= 3
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                created = os.memfd_create("raytrainer-gradients")
                stack.callback(os.close, created)
                os.posix_fallocate(created, 0, size)  # Fail here, not with SIGBUS at a write.
                descriptor = created
            if not all(gather(descriptor is not None)):
                return None
            assert descriptor is not None
            descriptors = {self._place: descriptor}
            try:
                for peer in self._peers.values():
                    socket.send_fds(peer, [b"\0"], [descriptor])
                for place, peer in self._peers.items():
                    self._sleep_until_readable(peer)
                    (descriptors[place],) = socket.recv_fds(peer, 1, 1)[1]
                    stack.callback(os.close, descriptors[place])
            except (OSError, ValueError) as error:
                raise GroupBrokenError(f"A worker on this machine is gone: {error}") from None
            maps = [mmap.mmap(descriptors[place], size) for place in range(self._count)]
        memories = [torch.frombuffer(memory, dtype=dtype) for memory in maps]
        segment = _Segment(memories, numel, self._place)
        self._segments[segment.own.data_ptr()] = segment
        return segment.own

    def release(self, tensor: torch.Tensor) -> None:
        self._segments.pop(tensor.data_ptr(), None)

    def holds(self, tensor: torch.Tensor) -> bool:
        segment = self._segments.get(tensor.data_ptr())
        return segment is not None and segment.own is tensor

    def all_reduce(self, tensor: torch.Tensor, between: Callable[[torch.Tensor], None]) -> None:
        """Sums go in rank order, so all get the same bits."""
        segment = self._segments[tensor.data_ptr()]
        if segment.trays:
            self._sum_on_each(segment)
        else:
            self._sum_by_slice(segment, between)

    def all_reduce_terms(self, terms: Sequence[tuple[int, torch.Tensor]], add: Add) -> torch.Tensor:
        segments = [(place, self._segments[tensor.data_ptr()]) for place, tensor in terms]
        self._barrier()
        add([segment.slices[place] for place, segment in segments])
        self._barrier()
        place, first = segments[0]
        total: torch.Tensor = first.buffers[place].clone()
        self._barrier()
        return total

    def hatch(self, gather: Gather) -> ShmStaging | None:
        """`None`, for all, if memory is short or some are on another machine."""
        own = self.allocate(2 * TRAY_BYTES, torch.uint8, gather) if len(self.leaders) == 1 else None
        if own is None:
            return None
        return ShmStaging(self._segments[own.data_ptr()].buffers, self._place, self._barrier)

    def close(self) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # Loader processes hold copies of the socket.
            peer.close()
        self._segments.clear()

    def _sum_on_each(self, segment: _Segment) -> None:
        """One barrier is enough: nobody fills these trays again before all have passed the next."""
        segment.trays.reverse()
        first, second, *others = trays = segment.trays[0]
        trays[self._place].copy_(segment.own)
        self._barrier()
        torch.add(first, second, out=segment.own)
        for other in others:
            segment.own.add_(other)

    def _sum_by_slice(self, segment: _Segment, between: Callable[[torch.Tensor], None]) -> None:
        total, *others = segment.slices
        self._barrier()
        for other in others:
            total.add_(other)
        if len(self.leaders) > 1:
            self._barrier()
            if self._place == 0:
                between(segment.buffers[0])
            self._barrier()
        for other in others:
            other.copy_(total)
        self._barrier()

    def _call(self, names: list[str]) -> bool:
        try:
            for place, name in enumerate(names[: self._place]):
                self._peers[place] = peer = socket.socket(socket.AF_UNIX)
                peer.connect(name)
                peer.sendall(struct.pack("I", self._place))
        except OSError:
            return False
        return True

    def _answer(self, listener: socket.socket) -> bool:
        listener.settimeout(5)
        try:
            while len(self._peers) < self._count - 1:
                peer, _ = listener.accept()
                login = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("3I", login)[1] != os.geteuid():
                    peer.close()  # Any user of the machine can reach an abstract socket.
                    continue
                self._peers[struct.unpack("I", peer.recv(4))[0]] = peer
        except (OSError, struct.error):
            return False
        return True

    def _barrier(self) -> None:
        """A barrier in log2(workers) rounds."""
        distance = 1
        try:
            while distance < self._count:
                self._peers[(self._place + distance) % self._count].send(b"\0", socket.MSG_NOSIGNAL)
                peer = self._peers[(self._place - distance) % self._count]
                self._sleep_until_readable(peer, self._spin)
                if not peer.recv(1):
                    raise ConnectionError("its socket is closed")
                distance *= 2
        except OSError as error:
            raise GroupBrokenError(f"A worker on this machine is gone: {error}") from None

    def _sleep_until_readable(self, peer: socket.socket, spin: float = 0.0) -> None:
        if (poll := self._polls.get(peer)) is None:
            poll = self._polls[peer] = select.poll()
            poll.register(peer, select.POLLIN)
        deadline = time.monotonic() + spin
        while time.monotonic() < deadline:
            if poll.poll(0):
                return
            os.sched_yield()
        while not poll.poll(_POLL_MS):
            self._check()


def _machine() -> tuple[str, int]:
    """Equal for the processes that can reach each other's abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.stat("/proc/self/ns/net").st_ino
