"""Implements `ProcessGroup` for several ranks, on private instances of torch's back ends."""

from __future__ import annotations

import atexit
import operator
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raytrainer.distributed import default_group
from raytrainer.distributed.nccl import NcclCommunicators
from raytrainer.distributed.object_tree import GlooLink, Link, ObjectTree
from raytrainer.distributed.process_group import (
    BUCKET_BYTES,
    Add,
    GroupBrokenError,
    ProcessGroup,
    Wait,
    group_into_packs,
    unpack,
)
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.shared_memory import ShmGroup, ShmStaging
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.machine import address_of

T = TypeVar("T")

_POLL = timedelta(milliseconds=50)
_SWAP_BYTES = 16 << 20  # Above this the round trips matter less than the memory of a copy.
_SOCKET_GATHER_BYTES = 1 << 18  # Up to here, waking Gloo's threads costs more than the copies.
_PADDED_GATHER_BYTES = 64 << 20
_INLINE_BYTES = 1024  # Most objects fit, and so need one collective instead of two.


class TorchProcessGroup(ProcessGroup):
    """Runs collectives over NCCL for GPU data, and over Gloo or shared memory for CPU data."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        timer: ActivityTimer,
        shared_memory: bool,
    ) -> None:
        self.rank, self.size = rendezvous.rank, rendezvous.size
        self._rendezvous, self._accelerator = rendezvous, accelerator_for(device)
        self._timer, self._shared_memory = timer, shared_memory
        self._aborted = threading.Event()
        self._gloo: Any = None
        self._nccl: NcclCommunicators | None = None
        self._leaders_gloo: Any = None  # It connects the lowest rank of each machine.
        self._pair_gloos: dict[int, Any] = {}  # By rank, for the tree's edges to other machines.
        self._tree: ObjectTree | None = None
        self._shm: ShmGroup | None = None
        self._staging: ShmStaging | None = None
        self._staging_tried = False
        self._parent: TorchProcessGroup | None = None
        self._subgroups: list[ProcessGroup] = []  # They are aborted and closed with this group.

    def connect(self) -> None:
        if self._gloo is not None:
            return
        rendezvous, accelerator = self._rendezvous, self._accelerator
        self._gloo = self._run_abortably(lambda: rendezvous.gloo("all", self.rank, self.size))
        self.transport, self.overlaps = "Gloo", True
        self.host = rendezvous.address or address_of(
            os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        )
        self._shm = shm = ShmGroup.connect(
            self.rank, self._all_gather_over_gloo, self._check_while_waiting, self._shared_memory
        )
        self._tree = ObjectTree(self.rank, self.size, self._connect_link)
        leaders = shm.leaders if shm and len(shm.leaders) > 1 else []
        if self.rank in leaders:
            leader_rank = leaders.index(self.rank)
            self._leaders_gloo = self._run_abortably(
                lambda: rendezvous.gloo("leaders", leader_rank, len(leaders))
            )
        if shm and accelerator.on_host:
            self.transport, self.overlaps = "shared memory" + " and Gloo" * bool(leaders), False
        can_use_nccl = (
            accelerator.backend == "nccl" and dist.is_nccl_available() and not rendezvous.only_gloo
        )
        # NCCL refuses two ranks on one GPU. Gloo takes them.
        if can_use_nccl and len(set(self.all_gather_object(accelerator.identity))) == self.size:
            on_error = (self._parent or self).abort
            self._nccl = nccl = NcclCommunicators(rendezvous, accelerator, on_error)
            self._run_abortably(lambda: nccl.connect(nccl.backend))
            self.transport = "NCCL"

    def become_default(self, device: torch.device) -> None:
        def store() -> dist.Store:
            return dist.PrefixStore("default", self._rendezvous.store())

        if dist.is_initialized():
            return
        if (nccl := self._nccl) is None:
            timeout = self._rendezvous.timeout
            self._run_abortably(
                lambda: default_group.start(store(), self.rank, self.size, "gloo", timeout)
            )
        else:
            backend = nccl.start_default_group(store())
            self._run_abortably(lambda: nccl.connect(backend))

    def _connect_link(self, peer: int) -> Link:
        """Return a link to rank `peer`: a Unix socket on one machine, and otherwise Gloo."""
        if self._shm is not None and (link := self._shm.link(peer)) is not None:
            return link
        name = f"pair {min(self.rank, peer)} {max(self.rank, peer)}"
        self._pair_gloos[peer] = self._run_abortably(
            lambda: self._rendezvous.gloo(name, int(self.rank > peer), 2)
        )
        return GlooLink(lambda *tensors: self._start_swap(self._pair_gloos[peer], *tensors)())

    def _run_abortably(self, call: Callable[[], T]) -> T:
        """Run a blocking function on a daemon thread, and raise if the group aborts meanwhile."""
        future: Future[T] = Future()
        done = threading.Event()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(GroupBrokenError(f"Cannot reach the other workers: {error}"))
            done.set()

        threading.Thread(target=run, name="raytrainer-connect", daemon=True).start()
        with self._timer("connecting"):
            while not done.wait(_POLL.total_seconds()):
                self.raise_if_aborted()
        return future.result()

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shm = self._shm if accelerator_for(device).on_host else None
        shared = shm.allocate(numel, dtype, self.all_gather_object) if shm else None
        return super().buffer(numel, dtype, device) if shared is None else shared

    def shared_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        shm = self._shm
        return (
            shm.allocate(numel, dtype, self.all_gather_object)
            if shm and len(shm.leaders) == 1
            else None
        )

    def all_reduce_shared(
        self, terms: Sequence[tuple[int, torch.Tensor]], add: Add
    ) -> torch.Tensor:
        assert self._shm is not None
        with self._exchanging():
            return self._shm.all_reduce_terms(terms, add)

    def release(self, buffer: torch.Tensor) -> None:
        if self._shm is not None:
            self._shm.release(buffer)

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        shm = self._shm
        if shm is None or not shm.holds(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            return self._start_all_reduce(self._backend(tensor), real)
        with self._exchanging():
            shm.all_reduce(tensor, self._all_reduce_between_hosts)
        return lambda: None

    def all_reduce_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_cpu and (staging := self._sync_staging())):
            return super().all_reduce_copy(tensor)
        total = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        with self._exchanging():
            staging.all_reduce(total.view(-1), tensor.detach().reshape(-1))
        return total

    def all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        with self._exchanging():
            assert self._tree is not None
            return self._tree.all_reduce(value, merge)

    def all_reduce_with_object(
        self, tensor: torch.Tensor, value: T, merge: Callable[[T, T], T]
    ) -> T:
        shm, tree = self._shm, self._tree
        if shm is None or tree is None or not shm.holds(tensor):
            return super().all_reduce_with_object(tensor, value, merge)

        def barrier() -> None:
            nonlocal value
            value = tree.all_reduce(value, merge)

        with self._exchanging():
            shm.all_reduce(tensor, self._all_reduce_between_hosts, barrier)
        return value

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        dense = tensor.detach().contiguous()
        if dense.numel():
            raw = dense.view(-1).view(torch.uint8)
            self._start(self._backend(tensor), "broadcast", raw, source)()
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)

    def broadcast_from_owners(self, by_owner: Mapping[int, Sequence[torch.Tensor]]) -> None:
        tensors = [tensor for owned in by_owner.values() for tensor in owned]
        if (
            tensors
            and all(type(t) is torch.Tensor and t.is_cpu for t in tensors)
            and (staging := self._sync_staging())
        ):
            with self._exchanging(), torch.no_grad():
                staging.broadcast_from_owners(by_owner)
            return
        for source, owned in sorted(by_owner.items()):
            for pack in group_into_packs(owned, BUCKET_BYTES):
                flat = torch.cat([t.reshape(-1) for t in pack]) if len(pack) > 1 else pack[0]
                self.broadcast(flat, source)
                if len(pack) > 1 and self.rank != source:
                    unpack(flat, pack)

    def start_all_gather(self, flat: torch.Tensor) -> Wait:
        chunks = flat.view(self.size, -1)
        if self._on_nccl(flat):
            if flat.is_complex():  # NCCL has no complex dtype.
                return self.start_all_gather(torch.view_as_real(flat).view(-1))
            return self._start(self._backend(flat), "_allgather_base", flat, chunks[self.rank])
        if flat.is_cpu and (staging := self._sync_staging()):
            with self._exchanging():
                staging.all_gather(chunks)
        else:  # Gloo's all-gather would need a second buffer.
            raw = chunks.view(torch.uint8)
            for wait in [self._start(self._gloo, "broadcast", raw[n], n) for n in range(self.size)]:
                wait()
        return lambda: None

    def start_reduce_scatter(self, total: torch.Tensor, flat: torch.Tensor) -> Wait:
        if flat.is_complex():
            total, flat = torch.view_as_real(total).view(-1), torch.view_as_real(flat).view(-1)
        if self._on_nccl(flat):
            return self._start(self._backend(flat), "_reduce_scatter_base", total, flat)
        if flat.is_cpu and (staging := self._sync_staging()):
            with self._exchanging():
                staging.reduce_scatter(total, flat.view(self.size, -1))
        else:  # Gloo's reduce-scatter would sum the complete tensor on every rank.
            received = torch.empty_like(local := flat.cpu())
            self._start(self._gloo, "alltoall_base", received, local, [], [])()
            first, *others = received.view(self.size, -1)
            for other in others:
                first.add_(other)
            total.copy_(first)
        return lambda: None

    def split_into_grid(self, rows: int) -> tuple[ProcessGroup, ProcessGroup]:
        if rows == 1:
            return super().split_into_grid(rows)
        columns = self.size // rows
        row, column = divmod(self.rank, columns)
        row_group = self.connect_subgroup(f"row {row}", column, columns)
        column_group = self.connect_subgroup(f"column {column}", row, rows)
        return row_group, column_group

    def connect_subgroup(self, name: str, rank: int, size: int) -> ProcessGroup:
        if size == 1:
            return ProcessGroup()
        store = self._rendezvous.store
        rendezvous = replace(
            self._rendezvous, rank=rank, size=size, store=lambda: dist.PrefixStore(name, store())
        )
        subgroup = TorchProcessGroup(
            rendezvous, self._accelerator.device, self._timer, self._shared_memory
        )
        subgroup._aborted, subgroup._parent = self._aborted, self._parent or self
        self._subgroups.append(subgroup)
        subgroup.connect()
        return subgroup

    def gather_object(self, value: T) -> list[T]:
        data = bytearray(pickle.dumps(None if self.rank == 0 else value))
        longest = self.all_reduce_object(len(data), max)
        is_one_machine = self._shm is not None and len(self._shm.leaders) == 1
        if is_one_machine and longest * self.size <= _SOCKET_GATHER_BYTES:
            with self._exchanging():
                assert self._tree is not None
                pickles = self._tree.reduce([data], operator.add)
            return [value, *map(pickle.loads, pickles[1:])] if pickles else []
        if longest * self.size <= _PADDED_GATHER_BYTES:  # Unpickling ignores the padding.
            sent = torch.frombuffer(data.ljust(longest), dtype=torch.uint8)
            parts = [torch.empty_like(sent) for _ in range(self.size if self.rank == 0 else 0)]
            self._start(self._gloo, "gather", [parts] if parts else [], [sent])()
        else:  # This needs no padding, but costs an empty message between any two ranks.
            with self._exchanging():
                assert self._tree is not None
                lengths = self._tree.reduce([len(data)], operator.add) or [0] * self.size
            sent = torch.frombuffer(data, dtype=torch.uint8)
            received, to_rank_0 = sent.new_empty(sum(lengths)), [len(data)] + [0] * (self.size - 1)
            self._start(self._gloo, "alltoall_base", received, sent, lengths, to_rank_0)()
            parts = list(received.split(lengths))
        if self.rank != 0:
            return []
        return [value, *(pickle.loads(part.numpy().data) for part in parts[1:])]

    def mark_device_synchronized(self) -> None:
        self.raise_if_aborted()
        self.unconfirmed = False

    def confirm_collectives(self) -> None:
        if self.unconfirmed:
            self._accelerator.synchronize()
            self.mark_device_synchronized()
            self.barrier()

    def may_be_corrupt(self) -> bool:
        is_aborted = self._nccl is not None and self._nccl.is_aborted_anywhere()
        return is_aborted or any(subgroup.may_be_corrupt() for subgroup in self._subgroups)

    def raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            if (nccl := self._nccl) is not None and nccl.has_failed():
                raise GroupBrokenError("NCCL has lost its connection to another worker")
            raise GroupBrokenError("The group was aborted")

    def abort(self) -> None:
        self._aborted.set()
        for subgroup in list(self._subgroups):
            subgroup.abort()
        if (nccl := self._nccl) is not None:
            nccl.abort(notify_peers=True)

    def close(self) -> None:
        self._aborted.set()
        for subgroup in self._subgroups:
            # All are aborted before any is closed, since each abort waits for the others' kernels.
            subgroup.abort()
        for subgroup in self._subgroups:
            subgroup.close()
        if self._nccl is not None:
            self._nccl.close()
        if self._shm is not None:
            self._shm.close()
        # Gloo's destructor waits for unfinished collectives, whose peers may be frozen.
        backends = [self._gloo, self._leaders_gloo, self._nccl, *self._pair_gloos.values()]
        self._pair_gloos, self._tree = {}, None
        self._gloo = self._leaders_gloo = self._nccl = self._shm = self._staging = None

        def release() -> None:
            backends.clear()
            atexit.unregister(closer.join)

        closer = threading.Thread(target=release, name="raytrainer-close", daemon=True)
        # Python aborts if it exits with a thread in Gloo's destructor.
        atexit.register(closer.join, 5)
        closer.start()

    def _sync_staging(self) -> ShmStaging | None:
        """Return the `ShmStaging` that runs CPU collectives through shared memory.

        Return None if shared memory is unavailable or short, or the ranks are on several machines.
        The first call allocates that memory, so all ranks must make the first call together.
        """
        if not self._staging_tried:
            self._staging = self._shm.make_staging(self.all_gather_object) if self._shm else None
            self._staging_tried = True
        return self._staging

    def _exchanging(self) -> AbstractContextManager[None]:
        """Raise if the group was aborted, or else return a context that times communication."""
        self.raise_if_aborted()
        return self._timer("exchanging")

    def _on_nccl(self, tensor: torch.Tensor) -> bool:
        """Return whether collectives on `tensor` use NCCL."""
        return self._nccl is not None and not tensor.is_cpu

    def _backend(self, tensor: torch.Tensor) -> Any:
        """Return the torch back end, NCCL or Gloo, that serves `tensor`."""
        return self._nccl.backend if self._nccl and self._on_nccl(tensor) else self._gloo

    def _all_gather_over_gloo(self, value: T) -> list[T]:
        """Return every rank's picklable value over Gloo's ring, before the tree is connected."""
        data = pickle.dumps(value)
        heads = self._all_gather_bytes(len(data).to_bytes(8, "little") + data, 8 + _INLINE_BYTES)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _INLINE_BYTES:
            return [pickle.loads(head[8:]) for head in heads]
        return [pickle.loads(body) for body in self._all_gather_bytes(data, longest)]

    def _all_gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        """Return every rank's `data`, padded or truncated to `length` bytes."""
        local = torch.frombuffer(bytearray(data[:length].ljust(length, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(local) for _ in range(self.size)]
        self._start(self._gloo, "allgather", [parts], [local])()
        return [part.numpy().tobytes() for part in parts]

    def _all_reduce_between_hosts(self, total: torch.Tensor) -> None:
        """Sum `total` over the lowest ranks of all machines, in place."""
        self._start_all_reduce(self._leaders_gloo, total)()

    def _start_swap(self, backend: Any, received: torch.Tensor, sent: torch.Tensor) -> Wait:
        """Start filling `received` with the other rank's `sent`, on a back end of two ranks."""
        lengths = (
            [0 if rank == backend.rank() else len(flat) for rank in range(2)]
            for flat in (received, sent)
        )
        return self._start(backend, "alltoall_base", received, sent, *lengths)

    def _start_all_reduce(self, backend: Any, tensor: torch.Tensor) -> Wait:
        """Start an all-reduce on `backend`, and return a function that waits for it."""
        if backend.size() != 2 or not tensor.is_cpu or not 0 < tensor.nbytes <= _SWAP_BYTES:
            return self._start(backend, "allreduce", [tensor])
        # Two ranks can swap tensors in one round trip, where Gloo's ring takes several.
        local = tensor.view(-1)
        received = torch.empty_like(local)
        wait_for_swap = self._start_swap(backend, received, local)

        def wait() -> None:
            wait_for_swap()
            local.add_(received)

        return wait

    def _start(self, backend: Any, collective: str, *arguments: Any) -> Wait:
        """Start the named collective of `backend`, and return a function that waits for it."""
        self.raise_if_aborted()
        nccl = self._nccl if self._nccl and backend is self._nccl.backend else None
        try:
            if nccl:
                work = nccl.launch(collective, *arguments)
            else:
                work = getattr(backend, collective)(*arguments)
        except RuntimeError as error:
            raise _classify_error(error) from None
        self.unconfirmed |= nccl is not None

        def wait() -> None:
            try:
                if nccl:
                    nccl.wait(work)
                else:
                    with self._timer("exchanging"):
                        self._await(work)
            except RuntimeError as error:
                raise _classify_error(error) from None

        return wait

    def _await(self, work: Any) -> None:
        """Wait for a Gloo collective, and raise if the group aborts or the device fails."""
        # Gloo cannot be aborted, but a wait that times out leaves its collective running.
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            self._check_while_waiting()

    def _check_while_waiting(self) -> None:
        """Raise if the group was aborted, or if this rank's device has failed."""
        self.raise_if_aborted()
        # The other ranks may be waiting for this device's kernels.
        if fault := self._accelerator.fatal_error():
            raise fault


def _classify_error(error: RuntimeError) -> BaseException:
    """Return the exception to raise for a collective that has failed with `error`.

    That is `error` itself if this rank's device failed or ran out of memory, and otherwise a
    `GroupBrokenError`, which stands for a lost peer.
    """
    is_local = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return error if is_local else GroupBrokenError(str(error))
