"""Simulates `ProcessGroupNCCL` over Gloo, in blocking mode and with error handling off.

README.md lists the behaviour that it copies from the real one.
"""

import contextlib
import ctypes
import datetime
import os
import socket
import time

import psutil
import torch
import torch.distributed as dist
from fakecuda import api, streams
from fakecuda.shim import on_host
from torch.distributed import distributed_c10d as c10d

before_collective = []  # Hooks that get each collective's name and first tensor.
before_abort = []  # Hooks that get whether the host has yet to wait for some collective.

_POLL = datetime.timedelta(milliseconds=20)
_NEVER = datetime.timedelta(days=30)
_communicators = []


def cut_link():
    """Make all further collectives of this process hang until they are aborted."""
    for each in _communicators:
        each.cut = True


class _Communicator:
    """Holds one rank's connection to a group, and its own stream."""

    def __init__(self, store, rank, size):
        self.store, self.rank, self.size = store, rank, size
        self.stream, self.running = streams.Stream(), []
        self.cut = self.aborted = False
        gpu = f"{os.environ.get('NCCL_HOSTID')} {api.properties().uuid}"
        store.set(f"gpu/{rank}", gpu)
        while not store.check(keys := [f"gpu/{other}" for other in range(size)]):
            time.sleep(0.02)
        if len({store.get(key) for key in keys}) < size:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        options = dist.ProcessGroupGloo._Options()
        interface = os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("=") or _any_interface()
        options._devices = [dist.ProcessGroupGloo.create_device(interface=interface)]
        options._timeout = _NEVER
        self.wire = dist.ProcessGroupGloo(dist.PrefixStore("wire", store), rank, size, options)
        # Gloo's destructor would wait for collectives that never end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.wire))
        _communicators.append(self)

    def abort(self):
        """Abort. That frees memory, and so waits for every other kernel on the device."""
        for hook in before_abort:
            hook(self.stream.is_unseen)
        self.aborted = True
        with contextlib.suppress(dist.DistError):
            self.store.set(f"aborted/{self.rank}", "")
        if streams.device.hung is not None:
            streams.forever()
        while any(each.running and not each.aborted for each in _communicators):
            time.sleep(0.01)
        streams.check_device()

    def is_fed_garbage(self):
        """Return whether the previous rank of the ring has aborted, which still signals data."""
        with contextlib.suppress(dist.DistError):
            return self.store.check([f"aborted/{(self.rank - 1) % self.size}"])
        return False


def _any_interface():
    """Return an IPv4 interface, and loopback only if there is no other."""
    interfaces = psutil.net_if_addrs().items()
    names = (name for name, found in interfaces if any(a.family == socket.AF_INET for a in found))
    return next((name for name in names if name != "lo"), "lo")


class _Work(dist.Work):
    def __init__(self, communicator, inputs, outputs, start):
        super().__init__()
        self._communicator, self._outputs, self._inputs = communicator, outputs, inputs
        stream = communicator.stream
        stream.wait_stream(streams.current())
        for tensor in (*inputs, *outputs):  # torch keeps them alive until the work is awaited.
            streams.record_stream(tensor, stream)
        streams.use(inputs, outputs, stream)
        self._end = stream.record_event()
        self._results = [on_host(tensor).clone() for tensor in outputs]
        runs = not (communicator.cut or stream.clock.is_stuck or streams.device.error)
        copies = [on_host(tensor).clone() for tensor in inputs]
        self._sent = start(communicator.wire, copies, self._results) if runs else None
        communicator.running.append(self)

    def wait(self, timeout=None):
        """Block until the collective ends. A real host would go on until its queue is full."""
        if self in self._communicator.running and not streams.device.error:
            whole = self._arrives()
            for tensor, result in zip(self._outputs, self._results, strict=True):
                on_host(tensor).copy_(result if whole else _garbage(result))
            self._communicator.running.remove(self)
        streams.current().wait_event(self._end)
        return True

    def _arrives(self):
        while not self._communicator.aborted:
            with contextlib.suppress(RuntimeError):  # The kernel does not notice a dead peer.
                if self._sent is not None and self._sent.wait(_POLL):
                    return True
            if self._sent is None or self._sent.is_completed():
                time.sleep(_POLL.total_seconds())
            if self._communicator.is_fed_garbage():
                break
        return False


def _garbage(like):
    """Return wrong values that look plausible."""
    return torch.randint(1, 60, like.shape, generator=torch.Generator()).to(like.dtype)


class ProcessGroupNCCL(dist.ProcessGroup):
    supports_splitting = True

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self._timeout = None

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self._store, self._communicator, self._started = store, None, 0

    def eager_connect_single_device(self, device):
        with api.OnDevice(device):
            self._communicator = _Communicator(self._store, self.rank(), self.size())

    def allreduce(self, tensors, options=None):
        options = options or dist.AllreduceOptions()
        return self._run("allreduce", tensors, tensors, lambda w, _, o: w.allreduce(o, options))

    def broadcast(self, given, root):
        tensors = given if isinstance(given, list) else [given]
        source = getattr(root, "rootRank", root)
        return self._run("broadcast", tensors, tensors, lambda w, _, o: w.broadcast(o[0], source))

    def allgather(self, outputs, inputs, options=None):
        return self._run("allgather", inputs, outputs[0], lambda w, i, o: w.allgather([o], i))

    def all_gather_single(self, output, given, options=None):
        return self.allgather([list(output.view(self.size(), -1))], [given.view(-1)])

    _allgather_base = all_gather_single

    def _reduce_scatter_base(self, output, given, options=None):
        def start(wire, inputs, results):
            results[0] = inputs[0].view(self.size(), -1)[self.rank()]
            return wire.allreduce(inputs)

        return self._run("reduce_scatter", [given], [output], start)

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1, device="cuda")])

    def abort(self):
        """Abort the communicator, unless it is still connecting and so not known yet."""
        if self._communicator is not None:
            self._communicator.abort()

    def shutdown(self):
        pass

    def _group_start(self):
        """Do nothing. A real group would not batch aborts, which each run on their own thread."""

    _group_end = _group_start

    def _get_backend(self, device):
        return self

    def _get_backend_name(self):
        return "nccl"

    def _set_sequence_number_for_group(self):
        pass

    def _get_sequence_number_for_group(self):
        return self._started

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        pass

    @property
    def group_name(self):
        return self._name

    def _run(self, name, inputs, outputs, start):
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in inputs):
            raise ValueError("Tensors must be CUDA, dense and contiguous")
        if self._communicator is None:
            self.eager_connect_single_device(inputs[0].device)
        for hook in list(before_collective):
            hook(name, inputs[0])
        if self._communicator.aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        self._started += 1
        return _Work(self._communicator, inputs, outputs, start)


def install():
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
