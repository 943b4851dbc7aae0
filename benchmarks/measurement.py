"""Readings of time and memory, taken inside a training process."""

import ctypes
import functools
import gc
import importlib
import time
from pathlib import Path

import torch


class Clock:
    """The wall time from the end of step `first` to the end of step `last`."""

    def __init__(self, first, last):
        self.step = 0
        self.step_seconds = None
        self._first, self._last = first, last
        self._began = time.perf_counter()

    def tick(self):
        self.step += 1
        if self.step in (self._first, self._last):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            now = time.perf_counter()
            if self.step == self._last:
                self.step_seconds = (now - self._began) / (self._last - self._first)
            self._began = now


@functools.cache
def baseline_mb():
    """This process's RSS when first asked: after its imports, and before any model or data."""
    importlib.import_module("torch._dynamo")  # The first optimizer would import it.
    _release()
    return _status_mb("VmRSS")


def reset_peak():
    """Forget earlier work in this process, so that one launch can measure several workloads."""
    baseline_mb()
    _release()
    Path("/proc/self/clear_refs").write_text("5")


def peak_mb():
    return _status_mb("VmHWM")


def _release():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def _status_mb(name):
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024 / 1e6
