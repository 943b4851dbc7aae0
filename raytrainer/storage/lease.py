"""A claim on storage without locks: a file that its owner keeps rewriting."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import uuid
from dataclasses import replace
from typing import Any

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.storage.files import DamagedError, Files
from raytrainer.storage.layout import pace

LEASE = "lease.json"
LAPSE_SECONDS = 30.0
_RENEW_SECONDS = (4.0, 10.0)  # In a young run, and in an old one.
_CHECK_SECONDS = 2.0
_SKEW_SECONDS = 24 * 3600.0  # No two clocks differ by more, even if one has the wrong zone.
_TORN = {"owner": None, "renewal": _RENEW_SECONDS[1]}


DELETED = "The run {} was deleted or moved while it trained"
TAKEN_OVER = "Another driver has taken over the run {}"


def taken(files: Files) -> ConfigError:
    return ConfigError(
        f"The run {files} is being trained by another driver. "
        "Stop that one with `raytrainer stop`, or choose another name."
    )


def is_leased(files: Files) -> bool:
    """At a glance, and so by two machines' clocks."""
    return time.time() - float(_read(files).get("time", 0)) < LAPSE_SECONDS


def await_lapse(files: Files) -> None:
    """A lease that looks lapsed is watched for a renewal too, since our clock may be ahead."""
    seen, began = _read(files), time.monotonic()
    age = time.time() - float(seen.get("time", time.time() - LAPSE_SECONDS))
    if not seen or age > _SKEW_SECONDS:
        return
    renewal = float(seen.get("renewal", _RENEW_SECONDS[0])) + 2 * _CHECK_SECONDS
    while time.monotonic() - began < min(max(LAPSE_SECONDS - age, renewal), LAPSE_SECONDS):
        time.sleep(0.5)
        if not (now := _read(files)):
            return
        if now != seen:
            raise taken(files)


def _read(files: Files) -> dict[str, Any]:
    try:
        return files.read_json(LEASE)
    except DamagedError:  # Its writer was killed in the act, or is slow.
        return _TORN


class Lease:
    def __init__(self, files: Files) -> None:
        self.lost = ""
        self._files = replace(files, patience=_RENEW_SECONDS[0])
        self._owner, self._began = uuid.uuid4().hex, time.monotonic()
        await_lapse(self._files)
        self._renew()
        if files.shared:
            time.sleep(0.5)  # Of two drivers that start together, the later write wins.
        if _read(self._files).get("owner") not in (self._owner, None):
            raise taken(files)
        self._prove()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="raytrainer-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join(_RENEW_SECONDS[0])
        with contextlib.suppress(OSError):
            if _read(self._files).get("owner") == self._owner:
                self._files.remove(LEASE)

    def _prove(self) -> None:
        """That a file can be replaced, and then reads as it was written. All else rests on it."""
        written = self._renew()
        if (found := _read(self._files)).get("owner") not in (self._owner, None):
            raise taken(self._files)
        if found != written:
            self._files.remove(LEASE)
            raise ConfigError(
                f"storage_filesystem: a file in {self._files} does not read as it was last "
                "written, so a resume could find an old state. Use the filesystem without a cache."
            )

    def _renew(self) -> dict[str, Any]:
        now = time.monotonic()
        renewal = pace(now - self._began, *_RENEW_SECONDS)
        lease = {"owner": self._owner, "host": socket.gethostname(), "time": time.time()}
        self._files.write_json(LEASE, lease := lease | {"renewal": renewal})
        self._due = now + renewal - _CHECK_SECONDS / 2
        return lease

    def _keep(self) -> None:
        while not self.lost and not self._released.wait(_CHECK_SECONDS):
            with contextlib.suppress(OSError, CheckpointError):
                if not (found := _read(self._files)):
                    self.lost = DELETED.format(self._files)
                elif found.get("owner") not in (self._owner, None):
                    self.lost = TAKEN_OVER.format(self._files)
                elif time.monotonic() >= self._due and not self._released.is_set():
                    self._renew()
