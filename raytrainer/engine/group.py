"""The workers of one generation, and the private collectives between them."""

from __future__ import annotations

import atexit
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raytrainer.checkpoint import codec
from raytrainer.engine.failure import GroupBrokenError
from raytrainer.engine.shared_memory import Host
from raytrainer.metrics.system import Pulse

T = TypeVar("T")
Wait = Callable[[], None]

_POLL = timedelta(milliseconds=50)
_SWAP_BYTES = 16 << 20  # Above this the round trips matter less than the memory of a copy.
_INLINE_BYTES = 1024  # Most objects fit, and so need one collective instead of two.


class Group:
    """A worker on its own. Every worker of a larger group makes the same calls in order."""

    rank = 0
    size = 1
    overlaps = False  # Whether a sum can run while the backward pass goes on.
    transport = "none"

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros, in the memory that `all_reduce` is quickest with."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def release(self, buffer: torch.Tensor) -> None:
        """Let go of what `buffer` returned."""

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        return lambda: None

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.start_all_reduce(tensor)()

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Overwrite `tensor` with that of `source`."""

    def gather(self, value: T) -> list[T]:
        """Every worker's small value, on every worker."""
        return [value]

    def tell(self, value: T | None, source: int = 0) -> T:
        """The small value of `source`, on every worker."""
        return value  # type: ignore[return-value]

    def share(self, state: Any, source: int, keep: bool = True) -> Any:
        """The state of `source`, which may hold large tensors. Without `keep` it is let go."""
        return state

    def fetch(self, tensor: torch.Tensor) -> list[float]:
        """Read values from the device, which proves that every sum before them has finished."""
        return list(tensor.tolist())

    def check(self) -> None:
        """Raise if the group has been aborted."""

    def abort(self) -> None:
        """From any thread: make whatever waits on this group raise."""

    def close(self) -> None:
        """Let go of its connections, without waiting for anybody."""


class TorchGroup(Group):
    """Gloo for the host's data, NCCL for the GPU's, shared memory within a machine."""

    def __init__(self, rank: int, size: int, pulse: Pulse) -> None:
        self.rank, self.size = rank, size
        self._pulse = pulse
        self._aborted = threading.Event()
        self._gloo: Any = None
        self._nccl: Any = None
        self._leaders: Any = None
        self._host: Host | None = None

    def connect(
        self,
        store: Callable[[], dist.Store],
        *,
        address: str | None,
        device: torch.device,
        nccl: bool,
        shared_memory: bool,
        timeout: timedelta,
    ) -> None:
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

        self._gloo = self.abortable(lambda: gloo("all", self.rank, self.size))
        self.transport, self.overlaps = "Gloo", True
        if nccl:
            backend: Any = dist.ProcessGroupNCCL
            options = backend.Options(is_high_priority_stream=True)
            options._timeout = timeout
            self._nccl = backend(dist.PrefixStore("nccl", store()), self.rank, self.size, options)
            self.transport = "NCCL"
        elif device.type == "cpu":
            self._host = host = Host.find(self.rank, self.gather, self.check, shared_memory)
            if host is not None:
                self.transport, self.overlaps = "shared memory", False
                if len(host.leaders) > 1:
                    self.transport = "shared memory and Gloo"
                    if self.rank in host.leaders:
                        place = host.leaders.index(self.rank)
                        self._leaders = self.abortable(
                            lambda: gloo("leaders", place, len(host.leaders))
                        )

    def abortable(self, call: Callable[[], T]) -> T:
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

        left = self._pulse.enter("waiting")
        host.all_reduce(tensor, between_hosts)
        self._pulse.enter(left)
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

    def share(self, state: Any, source: int, keep: bool = True) -> Any:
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
        left = self._pulse.enter("waiting")
        values = super().fetch(tensor)
        self._pulse.enter(left)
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
            left = self._pulse.enter("waiting")
            try:
                if on_stream:
                    work.wait()  # The stream waits, not the host.
                else:
                    self._await(work)
            except RuntimeError as error:
                raise GroupBrokenError(str(error)) from None
            finally:
                self._pulse.enter(left)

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
