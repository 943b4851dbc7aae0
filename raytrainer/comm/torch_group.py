"""A group of several workers, on back ends of torch's that nobody else uses."""

from __future__ import annotations

import atexit
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raytrainer.checkpoint import codec
from raytrainer.comm import default_group
from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.group import Group, Wait
from raytrainer.comm.shared_memory import Host
from raytrainer.record.system import Activity

T = TypeVar("T")

_POLL = timedelta(milliseconds=50)
_SWAP_BYTES = 16 << 20  # Above this the round trips matter less than the memory of a copy.
_INLINE_BYTES = 1024  # Most objects fit, and so need one collective instead of two.


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where one worker finds the others. Each back end has its own way to know."""

    rank: int
    size: int
    store: Callable[[], dist.Store]
    address: str | None  # For Gloo to listen on. Without one, the environment decides.
    nccl: bool
    timeout: timedelta


class TorchGroup(Group):
    """Gloo for the host's data, NCCL for the GPU's, shared memory within a machine."""

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, activity: Activity, shared_memory: bool
    ) -> None:
        self.rank, self.size = rendezvous.rank, rendezvous.size
        self._rendezvous, self._device = rendezvous, device
        self._activity, self._shared_memory = activity, shared_memory
        self._aborted = threading.Event()
        self._gloo: Any = None
        self._nccl: Any = None
        self._leaders: Any = None
        self._host: Host | None = None

    def connect(self) -> None:
        if self._gloo is not None:
            return
        store, address = self._rendezvous.store, self._rendezvous.address
        timeout = self._rendezvous.timeout

        def gloo(name: str, rank: int, size: int) -> Any:
            backend: Any = dist.ProcessGroupGloo
            options = backend._Options()
            options._timeout = timeout
            if address:
                options._devices = [backend.create_device(hostname=address)]
            elif interface := os.environ.get("GLOO_SOCKET_IFNAME"):
                options._devices = [backend.create_device(interface=interface.split(",")[0])]
            else:
                options._devices = [backend.create_default_device()]
            return backend(dist.PrefixStore(name, store()), rank, size, options)

        self._gloo = self._abortable(lambda: gloo("all", self.rank, self.size))
        self.transport, self.overlaps = "Gloo", True
        if self._rendezvous.nccl:
            backend: Any = dist.ProcessGroupNCCL
            options = backend.Options(is_high_priority_stream=True)
            options._timeout = timeout
            self._nccl = backend(dist.PrefixStore("nccl", store()), self.rank, self.size, options)
            self.transport = "NCCL"
        elif self._device.type == "cpu":
            self._host = host = Host.find(self.rank, self.gather, self.check, self._shared_memory)
            if host is not None:
                self.transport, self.overlaps = "shared memory", False
                if len(host.leaders) > 1:
                    self.transport = "shared memory and Gloo"
                    if self.rank in host.leaders:
                        place = host.leaders.index(self.rank)
                        self._leaders = self._abortable(
                            lambda: gloo("leaders", place, len(host.leaders))
                        )

    def become_default(self, device: torch.device) -> None:
        def start() -> None:
            at = self._rendezvous
            store = dist.PrefixStore("default", at.store())
            default_group.start(store, self.rank, self.size, at.nccl, at.timeout)

        if not dist.is_initialized():
            self._abortable(start)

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
        with self._activity("waiting"):
            while not done.wait(_POLL.total_seconds()):
                self.check()
        return future.result()

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shared = self._host.allocate(numel, dtype, self.gather) if self._host else None
        return super().buffer(numel, dtype, device) if shared is None else shared

    def release(self, buffer: torch.Tensor) -> None:
        if self._host is not None:
            self._host.release(buffer)

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        host = self._host
        if host is None or not host.holds(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            return self._start_sum(self._backend(tensor), real)

        def between_hosts(total: torch.Tensor) -> None:
            self._start_sum(self._leaders, total)()

        with self._activity("waiting"):
            host.all_reduce(tensor, between_hosts)
        return lambda: None

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        dense = tensor.detach().contiguous()
        if dense.numel():
            raw = dense.view(-1).view(torch.uint8)
            self._start(self._backend(tensor), "broadcast", raw, source)()
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)

    def gather(self, value: T) -> list[T]:
        data = pickle.dumps(value)
        heads = self._gather_bytes(len(data).to_bytes(8, "little") + data, 8 + _INLINE_BYTES)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _INLINE_BYTES:
            return [pickle.loads(head[8:]) for head in heads]
        return [pickle.loads(body) for body in self._gather_bytes(data, longest)]

    def tell(self, value: T | None, source: int = 0) -> T:
        data = bytearray(pickle.dumps(value) if self.rank == source else b"")
        length = torch.tensor([len(data)])
        self.broadcast(length, source)
        data = data or bytearray(int(length))
        self.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
        return value if self.rank == source else pickle.loads(data)  # type: ignore[return-value]

    def spread(self, state: Any, source: int, keep: bool = True) -> Any:
        data, tensors = codec.pack(state) if self.rank == source else (None, {})
        forms = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        data, forms = self.tell((data, forms), source)
        for name, (shape, dtype) in forms.items():
            tensor = tensors[name].cpu() if self.rank == source else torch.empty(shape, dtype=dtype)
            self.broadcast(tensor, source)
            if keep and self.rank != source:
                tensors[name] = tensor
        if self.rank == source:
            return state
        return codec.unpack(data, tensors) if keep else None

    def fetch(self, tensor: torch.Tensor) -> list[float]:
        with self._activity("waiting"):
            values = super().fetch(tensor)
        self.check()  # An aborted NCCL sum ends too, with garbage.
        return values

    def check(self) -> None:
        if self._aborted.is_set():
            raise GroupBrokenError("The group was aborted")

    def abort(self) -> None:
        if not self._aborted.is_set():
            self._aborted.set()
            if (nccl := self._nccl) is not None:
                nccl.abort()

    def close(self) -> None:
        self.abort()
        if self._host is not None:
            self._host.close()
        # Gloo's destructor waits for unfinished collectives, whose peers may be frozen.
        backends = [self._gloo, self._leaders, self._nccl]
        self._gloo = self._leaders = self._nccl = self._host = None

        def release() -> None:
            backends.clear()
            atexit.unregister(closer.join)

        closer = threading.Thread(target=release, name="raytrainer-close", daemon=True)
        atexit.register(closer.join, 5)  # Python aborts if it exits with a thread in there.
        closer.start()

    def _backend(self, tensor: torch.Tensor) -> Any:
        return self._nccl if tensor.is_cuda and self._nccl is not None else self._gloo

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:length].ljust(length, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._start(self._gloo, "allgather", [parts], [own])()
        return [part.numpy().tobytes() for part in parts]

    def _start_sum(self, backend: Any, tensor: torch.Tensor) -> Wait:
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
        self.check()
        try:
            work = getattr(backend, collective)(*arguments)
        except RuntimeError as error:
            raise GroupBrokenError(str(error)) from None
        on_stream = backend is self._nccl

        def wait() -> None:
            try:
                with self._activity("waiting"):
                    if on_stream:
                        work.wait()  # The stream waits, not the host.
                    else:
                        self._await(work)
            except RuntimeError as error:
                raise GroupBrokenError(str(error)) from None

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
                self.check()
