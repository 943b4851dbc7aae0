"""Simulates `ProcessGroupNCCL` over Gloo, in blocking mode.

README.md lists the behaviour that it copies from the real one.
"""

import contextlib
import ctypes
import datetime
import os
import socket
import threading
import time
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from fakecuda import api, streams, watchdog
from fakecuda.shim import on_host
from torch.distributed import distributed_c10d as c10d

before_collective = []  # Hooks that get each collective's name and first tensor.
inside_collective = []  # Hooks that run while the launching thread is inside NCCL.
before_abort = []  # Hooks that get whether the host has yet to wait for some collective.

_POLL = datetime.timedelta(milliseconds=20)
_NEVER = datetime.timedelta(days=30)
_QUEUE_LENGTH = 128  # A launch blocks while this many collectives are unfinished.
_DTYPES = "bool int8 uint8 int32 int64 float16 bfloat16 float32 float64 float8_e5m2 float8_e4m3fn"
_communicators = []


def cut_link():
    """Make all further collectives of this process hang until they are aborted."""
    for each in _communicators:
        each.cut = True


def fail_link():
    """Make this process's next collective hang, and NCCL report a network error for it."""
    for each in _communicators:
        each.cut = each.fails = True


def launch_compiled_kernel():
    """Launch a kernel of Inductor's into a queue that is full until all collectives have ended.

    Its static launcher holds the GIL meanwhile, so no thread can abort a collective that is stuck.
    """
    from torch._inductor import config

    for work in [work for each in _communicators for work in each.running]:
        while config.use_static_cuda_launcher and not work.has_ended():
            if work.is_stuck:
                ctypes.PyDLL(None).pause()
        work.finish()


def _finish_collectives(clock):
    """Block until the collectives that `clock` covers have ended."""
    for work in [work for each in _communicators for work in each.running]:
        if clock.is_after(*work.position):
            work.finish()


class _Communicator:
    """Holds one rank's connection to a group, its own stream, and its unfinished collectives."""

    def __init__(self, store, rank, size):
        self.store, self.rank, self.size = store, rank, size
        self.stream, self.running = streams.Stream(), []
        self.cut = self.fails = self.has_failed = self.aborted = False
        self.threads_inside = set()
        self.lock = threading.Lock()  # It is held while a result is written.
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
        if self.threads_inside:
            watchdog.crash("NCCL was aborted while another thread was inside it")
        self.aborted = True
        with contextlib.suppress(dist.DistError):
            self.store.set(f"aborted/{self.rank}", "")
        if streams.device.hung is not None:
            streams.forever()
        for work in list(self.running):
            work.finish()
        while not all(w.has_ended() for each in _communicators for w in list(each.running)):
            pass
        streams.check_device()

    @contextlib.contextmanager
    def entered(self):
        """Run a launch, which fails after an abort or an error, and blocks on a full queue."""
        self.threads_inside.add(threading.get_ident())
        try:
            if self.aborted:
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}.")
            if self.has_failed:
                raise dist.DistBackendError("NCCL error: ncclRemoteError: a network error")
            for hook in list(inside_collective):
                hook()
            for work in self.running[-_QUEUE_LENGTH : 1 - _QUEUE_LENGTH]:
                work.finish()
            yield
        finally:
            self.threads_inside.discard(threading.get_ident())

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
    """Runs one collective. Its result is written when the host first needs it."""

    def __init__(self, communicator, inputs, outputs, start):
        super().__init__()
        self._communicator, self._outputs = communicator, outputs
        self._stash = [*inputs, *outputs]  # torch keeps these alive until `wait`.
        for earlier in list(communicator.running):
            if any(_overlap(a, b) for a in earlier._outputs for b in self._stash):
                earlier.finish()
        stream = communicator.stream
        stream.wait_stream(streams.current())
        streams.use(self._stash, outputs, stream)
        self._end = stream.record_event()
        self.position = stream.number, stream.clock[stream.number]
        self._results = [on_host(tensor).clone() for tensor in outputs]
        runs = not (communicator.cut or stream.clock.is_stuck or streams.device.error)
        copies = [on_host(tensor).clone() for tensor in inputs]
        self._sent = start(communicator.wire, copies, self._results) if runs else None
        self.is_stuck, self._has_arrived, self._is_garbage = not runs, False, False
        communicator.running.append(self)

    def wait(self, timeout=None):
        """Block until the collective ends. A real host would go on until its queue is full."""
        self.finish()
        streams.current().wait_event(self._end)
        self._stash = []
        return True

    def is_completed(self):
        streams.notice_faults()
        return self._communicator.has_failed or self.has_ended()

    def has_ended(self):
        """Wait a moment for the collective's kernel, and return whether it has ended."""
        communicator = self._communicator
        if self._has_arrived or self._is_garbage or communicator.aborted or streams.device.error:
            return True
        if self.is_stuck:
            time.sleep(_POLL.total_seconds())
        elif sent := self._sent:
            with contextlib.suppress(RuntimeError):
                sent.wait(_POLL)
            if sent.is_completed():
                try:
                    self._has_arrived = sent.wait()
                except RuntimeError:  # The kernel does not notice a dead peer.
                    self.is_stuck = True
        self._is_garbage = not self._has_arrived and communicator.is_fed_garbage()
        return self._has_arrived or self._is_garbage

    def finish(self):
        """Block until this collective and the earlier ones have ended, and write their results."""
        running = self._communicator.running
        while self in running:
            for first in running[:1]:
                if first.has_ended():
                    first._write()

    def _write(self):
        with self._communicator.lock:
            if self not in self._communicator.running:
                return
            whole = self._has_arrived and not self._communicator.aborted
            for tensor, result in zip(self._outputs, self._results, strict=True):
                if tensor.untyped_storage().nbytes():
                    on_host(tensor).copy_(result if whole else _garbage(result))
            if not whole:  # The host waits for an abort, so nothing can race with the kernel.
                for tensor in self._stash:
                    streams.record_stream(tensor, self._communicator.stream)
            self._communicator.running.remove(self)


def _overlap(one, other):
    """Return whether two contiguous tensors share any byte."""
    starts = one.data_ptr(), other.data_ptr()
    return max(starts) < min(starts[0] + one.nbytes, starts[1] + other.nbytes)


def _garbage(like):
    """Return wrong values that look plausible."""
    return torch.randint(1, 60, like.shape, generator=torch.Generator()).to(like.dtype)


class ProcessGroupNCCL(dist.ProcessGroup):
    supports_splitting = True

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.config = SimpleNamespace()

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self._store, self._communicator, self._started = store, None, 0
        self._watchdog = watchdog.Watchdog(store)

    def set_timeout(self, timeout):
        assert isinstance(timeout, datetime.timedelta)

    def get_group_store(self):
        return self._store

    def get_error(self):
        return self._watchdog.error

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
        _check_sizes(output, given, self.size())
        return self.allgather([list(output.view(self.size(), -1))], [given.view(-1)])

    _allgather_base = all_gather_single

    def _reduce_scatter_base(self, output, given, options=None):
        _check_sizes(given, output, self.size())

        def start(wire, inputs, results):
            results[0] = inputs[0].view(self.size(), *output.shape)[self.rank()]
            return wire.allreduce(inputs)

        return self._run("reduce_scatter", [given], [output], start)

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1, device="cuda")])

    def abort(self):
        """Abort the communicator, unless it is still connecting and so not known yet."""
        if self._communicator is not None:
            self._communicator.abort()
        self._watchdog.stop()

    def shutdown(self):
        self._watchdog.stop()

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
        for tensor in (*inputs, *outputs):
            if not (tensor.is_cuda and tensor.is_contiguous()):
                raise ValueError("Tensors must be CUDA, dense and contiguous")
            if str(tensor.dtype).removeprefix("torch.") not in _DTYPES.split():
                raise TypeError(f"The data type is not supported for NCCL: {tensor.dtype}")
        if self._communicator is None:
            self.eager_connect_single_device(inputs[0].device)
        communicator = self._communicator
        for hook in list(before_collective):
            hook(name, inputs[0])
        with communicator.entered():
            self._started += 1
            work = _Work(communicator, inputs, outputs, start)
        with self._watchdog.lock:
            if communicator.fails:
                communicator.has_failed = True
                self._watchdog.notice(communicator.abort)
        return work


def _check_sizes(complete, shard, ranks):
    if complete.dtype != shard.dtype:
        raise TypeError("The output tensor must have the same type as the input tensor")
    if complete.numel() != shard.numel() * ranks:
        raise ValueError("One tensor must be as large as the other times the world size")


def install():
    streams.before_host_waits.append(_finish_collectives)
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    # torch's own groups have another class than the bare back ends, with methods of its own.
    methods = {name: value for name, value in vars(ProcessGroupNCCL).items() if name[:2] != "__"}
    c10d.ProcessGroupNCCL = type("ProcessGroup", (ProcessGroupNCCL,), methods)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
