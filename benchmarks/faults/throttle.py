"""Lets the fault injector follow a run's steps and slow the run down, through two small files.

A run that stayed at full speed while one fault was handled would end before the next.
"""

import os
import struct
from typing import NamedTuple

_PROGRESS, _ALLOWANCE = struct.Struct("dqq"), struct.Struct("q")


class RunProgress(NamedTuple):
    """Holds the latest finished step of a run, and its number of workers."""

    began: float  # A wall-clock time no later than the start of `step`.
    step: int
    workers: int


class Throttle:
    """Shares a run's progress, and its last full-speed step, between workers and injector."""

    def __init__(self, folder):
        self._progress, self._allowance = folder / "progress", folder / "allowance"

    def report(self, progress):
        """Publish the run's progress to the injector."""
        _write(self._progress, _PROGRESS.pack(*progress))

    def allow(self, step):
        """Let the run train at full speed up to `step`."""
        _write(self._allowance, _ALLOWANCE.pack(step))

    @property
    def progress(self):
        """Return the progress that was last reported, or zeros before the first step."""
        return RunProgress(*_read(self._progress, _PROGRESS))

    def pause_after(self, step):
        """Return the seconds to sleep after `step`, always far below the stall timeout."""
        return min(max(step - _read(self._allowance, _ALLOWANCE)[0], 0) * 0.02, 0.4)


def _write(path, data):
    """Overwrite the file in place, so that a concurrent reader never finds it emptied."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)  # No truncation, for the readers' sake.
    os.write(descriptor, data)
    os.close(descriptor)


def _read(path, layout):
    """Unpack the file with the struct `layout`. A missing or empty file reads as zeros."""
    return layout.unpack((path.read_bytes() if path.exists() else b"").ljust(layout.size, b"\0"))
