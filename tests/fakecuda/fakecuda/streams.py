"""Simulates CUDA streams, events and device faults, and detects races between streams.

Work is done at once, but each stream keeps a vector clock of the work that it is ordered after.
Two uses of one allocation that the clocks leave unordered would race on a real device.
"""

import threading
import traceback
import warnings
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from fakecuda.shim import native

waits = Counter()  # Counts synchronizations, by the line outside torch that caused them.
before_host_waits = []  # Hooks that get the clock that the host is about to wait for.
device = SimpleNamespace(error=None, noticed=False, hung=None, warns=False)
_streams = []
_lock = threading.RLock()


class StreamRaceError(AssertionError):
    pass


class Clock(dict):
    """Maps each stream's number to how much of its work is known to be complete."""

    def learn(self, other):
        for number, tick in list(other.items()):
            self[number] = max(self.get(number, 0), tick)

    def is_after(self, number, tick):
        return self.get(number, 0) >= tick

    @property
    def is_stuck(self):
        return device.hung is not None and self.is_after(*device.hung)


_seen_by_host = Clock()


class Stream:
    def __init__(self, device=None, priority=0):
        with _lock:
            self.number, self.clock = len(_streams), Clock()
            _streams.append(self)
        self.freed = []  # Other streams' last uses of memory that this one may now hand out again.

    @property
    def is_unseen(self):
        """Whether the stream has work that the host has not waited for."""
        return not _seen_by_host.is_after(self.number, self.clock.get(self.number, 0))

    def is_capturing(self):
        return False

    def tick(self):
        check_device()
        self.clock.learn(_seen_by_host)
        self.clock[self.number] = self.clock.get(self.number, 0) + 1
        return self.number, self.clock[self.number]

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def wait_event(self, event):
        self.clock.learn(event.clock)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        host_waits(self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = Clock()

    def record(self, stream=None):
        check_device()
        self.clock = Clock((stream or current()).clock)

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def query(self):
        notice_faults()
        return not self.clock.is_stuck

    def synchronize(self):
        host_waits(self.clock)


default = Stream()


def current():
    return _streams[native.get_stream()]


def everything():
    """Return a clock that covers the work of all streams."""
    clock = Clock()
    for stream in _streams:
        clock.learn(stream.clock)
    return clock


def host_waits(clock):
    """Synchronize the host with the work that `clock` covers, and count the wait."""
    if clock.is_stuck:
        forever()
    for hook in before_host_waits:
        hook(clock)
    notice_faults()
    _seen_by_host.learn(clock)
    waits[_caller()] += 1
    if device.warns:
        warnings.warn(f"called a synchronizing CUDA operation at {_caller()}", stacklevel=2)


class _Allocation:
    """Tracks the last reads and writes of one storage, by stream."""

    def __init__(self, storage):
        self.home = _streams[native.stream_of(storage.data_ptr())]
        self.written, self.read = {}, {}
        self.recorded = {self.home.number}
        self.lent = {}  # Uses by other streams, without `record_stream`.
        weakref.finalize(self, self.home.freed.append, self.lent).atexit = False


def _allocation(tensor):
    storage = tensor.untyped_storage()
    if (found := getattr(storage, "allocation", None)) is None:
        found = storage.allocation = _Allocation(storage)
    return found


def record_stream(tensor, stream):
    allocation = _allocation(tensor)
    allocation.recorded.add(stream.number)
    allocation.lent.pop(stream.number, None)


def use(read, written, stream=None):
    """Record that one kernel reads and writes these tensors. Raise if that is a race."""
    with _lock:
        stream = stream or current()
        number, tick = stream.tick()
        while stream.freed:
            _require(stream, stream.freed.pop(), "reuses memory that lacks record_stream for")
        for tensor in read:
            allocation = _allocation(tensor)
            _require(stream, allocation.written, "reads what is being written by")
            allocation.read[number] = tick
            if number not in allocation.recorded:
                allocation.lent[number] = tick
        for tensor in written:
            allocation = _allocation(tensor)
            _require(stream, allocation.written, "writes what is being written by")
            _require(stream, allocation.read, "writes what is being read by")
            allocation.written = {number: tick}


def _require(stream, uses, what):
    for number, tick in uses.items():
        if not stream.clock.is_after(number, tick):
            raise StreamRaceError(f"At {_caller()}, stream {stream.number} {what} stream {number}")


def _caller():
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("fakecuda", "torch", "contextlib"):
            return f"{module}:{line}"
    return "autograd"


def hang_kernel():
    """Queue a kernel that never ends on the current stream. It shows only when awaited."""
    device.hung = current().tick()


def break_device(message="uncorrectable ECC error encountered"):
    """Make the host's next wait or query raise, and every call after that."""
    device.error, device.noticed = f"CUDA error: {message}", False


def notice_faults():
    device.noticed = device.error is not None
    check_device()


def check_device():
    if device.error is not None and device.noticed:
        raise torch.AcceleratorError(device.error)


def forever():
    threading.Event().wait()
