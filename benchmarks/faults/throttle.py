"""Two small files, through which the injector follows a run's steps and holds them back.

A run that raced on while a fault was dealt with would be over before the next one.
"""

import os
import struct
from typing import NamedTuple

_PROGRESS, _ALLOWANCE = struct.Struct("dqq"), struct.Struct("q")


class Progress(NamedTuple):
    began: float  # No later than the start of `step`.
    step: int
    workers: int


class Pace:
    def __init__(self, folder):
        self._progress, self._allowance = folder / "progress", folder / "allowance"

    def report(self, progress):
        _write(self._progress, _PROGRESS.pack(*progress))

    def allow(self, step):
        """Steps up to this one go at full speed."""
        _write(self._allowance, _ALLOWANCE.pack(step))

    @property
    def progress(self):
        return Progress(*_read(self._progress, _PROGRESS))

    def pause_after(self, step):
        """Always far shorter than a stall."""
        return min(max(step - _read(self._allowance, _ALLOWANCE)[0], 0) * 0.02, 0.4)


def _write(path, data):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)  # Never empty, since never truncated.
    os.write(descriptor, data)
    os.close(descriptor)


def _read(path, form):
    return form.unpack((path.read_bytes() if path.exists() else b"").ljust(form.size, b"\0"))
