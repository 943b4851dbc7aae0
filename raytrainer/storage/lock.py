"""One live driver owns a run. A dead driver's claim lapses by itself.

A claim on storage without locks: a file that its owner keeps rewriting.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from dataclasses import replace
from typing import Any

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.storage.files import DamagedError, Files
from raytrainer.storage.layout import RUN, pace

LEASE = "lease.json"
LAPSE_SECONDS = 30.0
_RENEW_SECONDS = (4.0, 10.0)  # In a young run, and in an old one.
_CHECK_SECONDS = 2.0
_SKEW_SECONDS = 24 * 3600.0  # No two clocks differ by more, even if one has the wrong zone.
_TORN = {"owner": None, "renewal": _RENEW_SECONDS[1]}
DELETED = "The run {} was deleted or moved while it trained"
TAKEN_OVER = "Another driver has taken over the run {}"
LOCK = ".lock"
_LOCKED = (errno.EACCES, errno.EAGAIN)  # Any other error says that the mount has no locks.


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


# A POSIX lock is not inherited by loader processes, which is why we use one. But it belongs to
# the whole process, and closing any descriptor of its file drops it: so we track our own.
_held: set[str] = set()
_held_guard = threading.Lock()


def claim(files: Files) -> FileLock | Lease:
    """Its `lost` says why it no longer holds, and is empty while it does."""
    if files.local:
        with contextlib.suppress(_NoLocksError):
            return FileLock(files)
    return Lease(files)


def is_claimed(files: Files) -> bool:
    return (files.local and _is_locked(files)) or is_leased(files)


def _is_locked(files: Files) -> bool:
    path = os.path.realpath((files / LOCK).root)
    with _held_guard:
        if path in _held:
            return True
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return False
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError as error:
            return error.errno in _LOCKED
        finally:
            os.close(descriptor)
    return False


class _NoLocksError(Exception):
    pass


class FileLock:
    """A claim on a local disk, which the kernel drops when its process dies."""

    def __init__(self, files: Files) -> None:
        files.make_folder()
        self._files, self._path = files, os.path.realpath((files / LOCK).root)
        with _held_guard:
            if self._path in _held:
                raise taken(files)
            self._descriptor = self._lock()
            _held.add(self._path)
        self._folder = os.stat(files.root)  # The open file keeps its number from being reused.
        try:
            await_lapse(files)  # Another machine may have mounted this folder without locks.
            files.remove(LEASE)
        except BaseException:
            self.release()
            raise

    @property
    def lost(self) -> str:
        other = TAKEN_OVER.format(self._files)
        with _held_guard:
            if self._descriptor >= 0 and not _is_at(self._path, os.fstat(self._descriptor)):
                if not (_is_at(self._files.root, self._folder) and self._files.exists(RUN)):
                    return DELETED.format(self._files)
                try:  # Only the lock's file is gone, perhaps purged for its age.
                    old, self._descriptor = self._descriptor, self._lock()
                except (ConfigError, _NoLocksError, OSError):
                    return other
                os.close(old)
        return other if os.path.exists(os.path.join(self._files.root, LEASE)) else ""

    def release(self) -> None:
        with _held_guard:
            os.close(self._descriptor)
            self._descriptor = -1
            _held.discard(self._path)

    def _lock(self) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            os.close(descriptor)
            raise taken(self._files) if error.errno in _LOCKED else _NoLocksError from None
        return descriptor


def _is_at(path: str, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(identity, os.stat(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
