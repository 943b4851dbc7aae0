"""A group of several workers, on back ends of torch's that nobody else uses."""

from __future__ import annotations

import atexit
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
from raytrainer.distributed.process_group import (
    BUCKET_BYTES,
    Add,
    GroupBrokenError,
    ProcessGroup,
    Wait,
    packs,
    unpack,
)
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.shared_memory import ShmGroup, ShmStaging
from raytrainer.serialization import nested_state
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.machine import address_of

T = TypeVar("T")

_POLL = timedelta(milliseconds=50)
_SWAP_BYTES = 16 << 20  # Above this the round trips matter less than the memory of a copy.
_INLINE_BYTES = 1024  # Most objects fit, and so need one collective instead of two.


class TorchProcessGroup(ProcessGroup):
    """Gloo for the host's data, NCCL for the GPU's, shared memory within a machine."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        activity: ActivityTimer,
        shared_memory: bool,
    ) -> None:
        self.rank, self.size = rendezvous.rank, rendezvous.size
        self._rendezvous, self._kind = rendezvous, accelerator_for(device)
        self._activity, self._shared_memory = activity, shared_memory
        self._aborted = threading.Event()
        self._gloo: Any = None
        self._nccl: NcclCommunicators | None = None
        self._leaders: Any = None
        self._host: ShmGroup | None = None
        self._staging: ShmStaging | None = None
        self._staging_tried = False
        self._parts: list[ProcessGroup] = []  # They end with it.

    def connect(self) -> None:
        if self._gloo is not None:
            return
        at, kind = self._rendezvous, self._kind
        self._gloo = self._abortable(lambda: at.gloo("all", self.rank, self.size))
        self.transport, self.overlaps = "Gloo", True
        self.host = at.address or address_of(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
        self._host = host = ShmGroup.find(
            self.rank, self.all_gather_object, self.raise_if_aborted, self._shared_memory
        )
        leaders = host.leaders if host and len(host.leaders) > 1 else []
        if self.rank in leaders:
            place = leaders.index(self.rank)
            self._leaders = self._abortable(lambda: at.gloo("leaders", place, len(leaders)))
        if host and kind.on_host:
            self.transport, self.overlaps = "shared memory" + " and Gloo" * bool(leaders), False
        usable = kind.backend == "nccl" and dist.is_nccl_available() and not at.only_gloo
        # NCCL refuses two ranks on one GPU. Gloo takes them.
        if usable and len(set(self.all_gather_object(kind.identity))) == self.size:
            self._nccl = nccl = NcclCommunicators(at.store, self.rank, self.size, at.timeout, kind)
            self._abortable(lambda: nccl.connect(nccl.backend))
            self.transport = "NCCL"

    def become_default(self, device: torch.device) -> None:
        def start(backend: str) -> None:
            store = dist.PrefixStore("default", self._rendezvous.store())
            default_group.start(store, self.rank, self.size, backend, self._rendezvous.timeout)

        if dist.is_initialized():
            return
        if (nccl := self._nccl) is None:
            self._abortable(lambda: start("gloo"))
        else:
            start("nccl")
            backend = dist.distributed_c10d._get_default_group()._get_backend(device)
            self._abortable(lambda: nccl.connect(backend))

    def _abortable(self, call: Callable[[], T]) -> T:
        """Run a call that would block for good if a peer were lost."""
        future: Future[T] = Future()
        done = threading.Event()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(GroupBrokenError(f"Cannot reach the other workers: {error}"))
            done.set()

        threading.Thread(target=run, name="raytrainer-connect", daemon=True).start()
        with self._activity("connecting"):
            while not done.wait(_POLL.total_seconds()):
                self.raise_if_aborted()
        return future.result()

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        host = self._host if accelerator_for(device).on_host else None
        shared = host.allocate(numel, dtype, self.all_gather_object) if host else None
        return super().buffer(numel, dtype, device) if shared is None else shared

    def shared_buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        host = self._host
        return (
            host.allocate(numel, dtype, self.all_gather_object)
            if host and len(host.leaders) == 1
            else None
        )

    def all_reduce_shared(
        self, terms: Sequence[tuple[int, torch.Tensor]], add: Add
    ) -> torch.Tensor:
        assert self._host is not None
        with self._exchanging():
            return self._host.all_reduce_terms(terms, add)

    def release(self, buffer: torch.Tensor) -> None:
        if self._host is not None:
            self._host.release(buffer)

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        host = self._host
        if host is None or not host.holds(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            return self._start_all_reduce(self._backend(tensor), real)

        def between_hosts(total: torch.Tensor) -> None:
            self._start_all_reduce(self._leaders, total)()

        with self._exchanging():
            host.all_reduce(tensor, between_hosts)
        return lambda: None

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        dense = tensor.detach().contiguous()
        if dense.numel():
            raw = dense.view(-1).view(torch.uint8)
            self._start(self._backend(tensor), "broadcast", raw, source)()
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)

    def broadcast_from_owners(self, held: Mapping[int, Sequence[torch.Tensor]]) -> None:
        tensors = [each for own in held.values() for each in own]
        if (
            tensors
            and all(type(t) is torch.Tensor and t.is_cpu for t in tensors)
            and (staging := self._sync_staging())
        ):
            with self._exchanging(), torch.no_grad():
                staging.broadcast_from_owners(held)
            return
        for source, own in sorted(held.items()):
            for pack in packs(own, BUCKET_BYTES):
                flat = torch.cat([t.reshape(-1) for t in pack]) if len(pack) > 1 else pack[0]
                self.broadcast(flat, source)
                if len(pack) > 1 and self.rank != source:
                    unpack(flat, pack)

    def all_gather(self, flat: torch.Tensor) -> None:
        runs = flat.view(self.size, -1)
        if self._on_nccl(flat):
            self._start(self._backend(flat), "_allgather_base", flat, runs[self.rank])()
        elif flat.is_cpu and (staging := self._sync_staging()):
            with self._exchanging():
                staging.all_gather(runs)
        else:  # Gloo's own would gather into a second buffer.
            raw = runs.view(torch.uint8)
            for wait in [self._start(self._gloo, "broadcast", raw[n], n) for n in range(self.size)]:
                wait()

    def reduce_scatter(self, total: torch.Tensor, flat: torch.Tensor) -> None:
        if flat.is_complex():
            total, flat = torch.view_as_real(total).view(-1), torch.view_as_real(flat).view(-1)
        if self._on_nccl(flat):
            self._start(self._backend(flat), "_reduce_scatter_base", total, flat)()
        elif flat.is_cpu and (staging := self._sync_staging()):
            with self._exchanging():
                staging.reduce_scatter(total, flat.view(self.size, -1))
        else:  # Gloo's own would sum all of it on every worker.
            theirs = torch.empty_like(own := flat.cpu())
            self._start(self._gloo, "alltoall_base", theirs, own, [], [])()
            first, *others = theirs.view(self.size, -1)
            for other in others:
                first.add_(other)
            total.copy_(first)

    def split_into_grid(self, rows: int) -> tuple[ProcessGroup, ProcessGroup]:
        if rows == 1:
            return super().split_into_grid(rows)
        columns = self.size // rows
        row, column = divmod(self.rank, columns)
        return self._part(f"row {row}", column, columns), self._part(f"column {column}", row, rows)

    def all_gather_object(self, value: T) -> list[T]:
        data = pickle.dumps(value)
        heads = self._all_gather_bytes(len(data).to_bytes(8, "little") + data, 8 + _INLINE_BYTES)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _INLINE_BYTES:
            return [pickle.loads(head[8:]) for head in heads]
        return [pickle.loads(body) for body in self._all_gather_bytes(data, longest)]

    def all_gather_object_fast(self, value: T) -> list[T]:
        if staging := self._sync_staging():
            with self._exchanging():
                if told := staging.all_gather_bytes(pickle.dumps(value)):
                    return [pickle.loads(data) for data in told]
        return self.all_gather_object(value)

    def broadcast_object(self, value: T | None, source: int = 0) -> T:
        data = bytearray(pickle.dumps(value) if self.rank == source else b"")
        length = torch.tensor([len(data)])
        self.broadcast(length, source)
        data = data or bytearray(int(length))
        self.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
        return value if self.rank == source else pickle.loads(data)  # type: ignore[return-value]

    def broadcast_state(self, state: Any, source: int, keep: bool = True) -> Any:
        data, tensors = nested_state.pack(state) if self.rank == source else (None, {})
        forms = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        data, forms = self.broadcast_object((data, forms), source)
        for name, (shape, dtype) in forms.items():
            tensor = tensors[name].cpu() if self.rank == source else torch.empty(shape, dtype=dtype)
            self.broadcast(tensor, source)
            if keep and self.rank != source:
                tensors[name] = tensor
        if self.rank == source:
            return state
        return nested_state.unpack(data, tensors) if keep else None

    def mark_device_synchronized(self) -> None:
        self.raise_if_aborted()
        self.unconfirmed = False

    def confirm_collectives(self) -> None:
        if self.unconfirmed:
            self._kind.synchronize()
            self.mark_device_synchronized()
            self.barrier()

    def may_be_corrupt(self) -> bool:
        own = self._nccl is not None and self._nccl.is_aborted_anywhere()
        return own or any(part.may_be_corrupt() for part in self._parts)

    def raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise GroupBrokenError("The group was aborted")

    def abort(self) -> None:
        self._aborted.set()
        for part in list(self._parts):
            part.abort()
        if (nccl := self._nccl) is not None:
            nccl.abort(tell=True)

    def close(self) -> None:
        self._aborted.set()
        for part in self._parts:
            part.abort()  # All at once, since each abort waits for the others' kernels.
        for part in self._parts:
            part.close()
        if self._nccl is not None:
            self._nccl.close()
        if self._host is not None:
            self._host.close()
        # Gloo's destructor waits for unfinished collectives, whose peers may be frozen.
        backends = [self._gloo, self._leaders, self._nccl]
        self._gloo = self._leaders = self._nccl = self._host = self._staging = None

        def release() -> None:
            backends.clear()
            atexit.unregister(closer.join)

        closer = threading.Thread(target=release, name="raytrainer-close", daemon=True)
        atexit.register(closer.join, 5)  # Python aborts if it exits with a thread in there.
        closer.start()

    def _sync_staging(self) -> ShmStaging | None:
        """Return the shared memory for staged collectives, if there can be any.

        The first call allocates it, and so all ranks must make that call in the same collective.
        """
        if not self._staging_tried:
            self._staging = self._host.hatch(self.all_gather_object) if self._host else None
            self._staging_tried = True
        return self._staging

    def _exchanging(self) -> AbstractContextManager[None]:
        self.raise_if_aborted()
        return self._activity("exchanging")

    def _part(self, name: str, rank: int, size: int) -> ProcessGroup:
        if size == 1:
            return ProcessGroup()
        store = self._rendezvous.store
        at = replace(
            self._rendezvous, rank=rank, size=size, store=lambda: dist.PrefixStore(name, store())
        )
        part = TorchProcessGroup(at, self._kind.device, self._activity, self._shared_memory)
        part._aborted = self._aborted
        self._parts.append(part)
        part.connect()
        return part

    def _on_nccl(self, tensor: torch.Tensor) -> bool:
        return self._nccl is not None and not tensor.is_cpu

    def _backend(self, tensor: torch.Tensor) -> Any:
        return self._nccl.backend if self._nccl and self._on_nccl(tensor) else self._gloo

    def _all_gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:length].ljust(length, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._start(self._gloo, "allgather", [parts], [own])()
        return [part.numpy().tobytes() for part in parts]

    def _start_all_reduce(self, backend: Any, tensor: torch.Tensor) -> Wait:
        if backend.size() != 2 or not tensor.is_cpu or not 0 < tensor.nbytes <= _SWAP_BYTES:
            return self._start(backend, "allreduce", [tensor])
        # Two can swap their tensors in one round trip, where Gloo's ring takes several.
        own = tensor.view(-1)
        theirs = torch.empty_like(own)
        lengths = [0 if rank == backend.rank() else len(own) for rank in range(2)]
        swapped = self._start(backend, "alltoall_base", theirs, own, lengths, lengths)

        def wait() -> None:
            swapped()
            own.add_(theirs)

        return wait

    def _start(self, backend: Any, collective: str, *arguments: Any) -> Wait:
        self.raise_if_aborted()
        try:
            work = getattr(backend, collective)(*arguments)
        except RuntimeError as error:
            raise _blame(error) from None
        on_stream = self._nccl is not None and backend is self._nccl.backend
        self.unconfirmed |= on_stream

        def wait() -> None:
            try:
                if on_stream:
                    work.wait()  # The stream waits, not the host.
                else:
                    with self._activity("exchanging"):
                        self._await(work)
            except RuntimeError as error:
                raise _blame(error) from None

        return wait

    def _await(self, work: Any) -> None:
        # Gloo cannot be aborted, but a wait that times out leaves its collective running.
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            self.raise_if_aborted()
            if fault := self._kind.fatal_error():  # The others may be waiting for its kernels.
                raise fault


def _blame(error: RuntimeError) -> BaseException:
    """The group, unless the error is of this worker's own device."""
    own = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return error if own else GroupBrokenError(str(error))
