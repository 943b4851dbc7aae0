"""Locks a run's folder, so that only one live driver trains the run.

A local folder uses a POSIX file lock. Storage without locks uses a lease: a file that the driver
keeps rewriting, and that expires otherwise. So either kind of lock is freed when the driver dies.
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
from raytrainer.storage.layout import RUN, rewrite_interval

LEASE = "lease.json"
LEASE_SECONDS = 30.0
_RENEW_SECONDS = (4.0, 10.0)  # The interval grows from the first to the second.
_CHECK_SECONDS = 2.0
_SKEW_SECONDS = 24 * 3600.0  # No two clocks differ by more, even if one has the wrong zone.
_UNREADABLE_LEASE = {"owner": None, "renewal": _RENEW_SECONDS[1]}
DELETED = "The run {} was deleted or moved while it trained"
TAKEN_OVER = "Another driver has taken over the run {}"
LOCK = ".lock"
_LOCKED_ERRNOS = (errno.EACCES, errno.EAGAIN)  # Any other error says that the mount has no locks.

# A POSIX lock is used because data loader processes do not inherit it. But it belongs to the
# whole process, and closing any descriptor of its file drops it, so this process's are tracked.
_locked_paths: set[str] = set()
_locked_paths_mutex = threading.Lock()


def acquire_run_lock(files: Files) -> FileLock | Lease:
    """Lock a run's folder and return the lock.

    Raises `ConfigError` if another driver has it. The lock's `lost_reason` is empty while it is
    held, and otherwise says why it was lost.
    """
    if files.is_local:
        with contextlib.suppress(_NoLocksError):
            return FileLock(files)
    return Lease(files)


def is_run_locked(files: Files) -> bool:
    """Return whether a live driver has locked a run's folder, by a file lock or a lease file."""
    return (files.is_local and _is_locked(files)) or is_leased(files)


def already_locked_error(files: Files) -> ConfigError:
    """Build the error which says that another driver is training the run."""
    return ConfigError(
        f"The run {files} is being trained by another driver. "
        "Stop that one with `raytrainer stop`, or choose another name."
    )


def is_leased(files: Files) -> bool:
    """Return whether a driver holds a run's lease, the lock for storage without file locks.

    The lease is held if the time in `lease.json` is recent. This assumes that the clocks of the
    driver's machine and of this one agree.
    """
    return time.time() - float(_read_lease(files).get("time", 0)) < LEASE_SECONDS


def wait_for_lease_expiry(files: Files) -> None:
    """Wait until another driver's lock on the run, the file `lease.json`, has expired.

    Raises `ConfigError` if that driver renews the lease meanwhile, and so is still alive. A lease
    that already looks expired is watched for one renewal interval too, since this machine's clock
    may be ahead.
    """
    initial, began = _read_lease(files), time.monotonic()
    age = time.time() - float(initial.get("time", time.time() - LEASE_SECONDS))
    if not initial or age > _SKEW_SECONDS:
        return
    renewal = float(initial.get("renewal", _RENEW_SECONDS[0])) + 2 * _CHECK_SECONDS
    while time.monotonic() - began < min(max(LEASE_SECONDS - age, renewal), LEASE_SECONDS):
        time.sleep(0.5)
        if not (current := _read_lease(files)):
            return
        if current != initial:
            raise already_locked_error(files)


def _read_lease(files: Files) -> dict[str, Any]:
    """Return the contents of a run's `lease.json`, the file by which a driver locks the run.

    A missing file gives an empty dict, and a damaged one gives a placeholder without an owner.
    """
    try:
        return files.read_json(LEASE)
    except DamagedError:  # Its writer was killed while writing, or is slow.
        return _UNREADABLE_LEASE


class Lease:
    """Locks a run on storage without file locks, by rewriting `lease.json` from a thread.

    The constructor waits for an earlier driver's lease to expire, and raises `ConfigError` if that
    driver is still renewing it.
    """

    def __init__(self, files: Files) -> None:
        self.lost_reason = ""  # Why the lease was lost. It is empty while the lease is held.
        self._files = replace(files, retry_seconds=_RENEW_SECONDS[0])
        self._owner, self._began = uuid.uuid4().hex, time.monotonic()
        wait_for_lease_expiry(self._files)
        self._renew()
        if files.in_object_store:
            time.sleep(0.5)  # Of two drivers that start together, the later write wins.
        if _read_lease(self._files).get("owner") not in (self._owner, None):
            raise already_locked_error(files)
        self._check_read_after_write()
        self._released = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_renewing, name="raytrainer-lease", daemon=True
        )
        self._thread.start()

    def release(self) -> None:
        """Stop renewing the lease, and delete its file if this driver still owns it."""
        self._released.set()
        self._thread.join(_RENEW_SECONDS[0])
        with contextlib.suppress(OSError):
            if _read_lease(self._files).get("owner") == self._owner:
                self._files.remove(LEASE)

    def _check_read_after_write(self) -> None:
        """Raise `ConfigError` unless the storage returns a rewritten file's latest contents.

        Locking and resuming rely on that. The test rewrites the lease file and reads it back.
        """
        written = self._renew()
        if (stored := _read_lease(self._files)).get("owner") not in (self._owner, None):
            raise already_locked_error(self._files)
        if stored != written:
            self._files.remove(LEASE)
            raise ConfigError(
                f"storage_filesystem: a file in {self._files} does not read as it was last "
                "written, so a resume could find an old state. Use the filesystem without a cache."
            )

    def _renew(self) -> dict[str, Any]:
        """Extend the run's lock by rewriting `lease.json` with the current time.

        Also set the time of the next renewal. Return the contents that were written.
        """
        now = time.monotonic()
        renewal = rewrite_interval(now - self._began, *_RENEW_SECONDS)
        lease = {"owner": self._owner, "host": socket.gethostname(), "time": time.time()}
        self._files.write_json(LEASE, lease := lease | {"renewal": renewal})
        self._renew_at = now + renewal - _CHECK_SECONDS / 2
        return lease

    def _keep_renewing(self) -> None:
        """Renew the lease until it is released, deleted or taken over by another driver."""
        while not self.lost_reason and not self._released.wait(_CHECK_SECONDS):
            with contextlib.suppress(OSError, CheckpointError):
                if not (stored := _read_lease(self._files)):
                    self.lost_reason = DELETED.format(self._files)
                elif stored.get("owner") not in (self._owner, None):
                    self.lost_reason = TAKEN_OVER.format(self._files)
                elif time.monotonic() >= self._renew_at and not self._released.is_set():
                    self._renew()


def _is_locked(files: Files) -> bool:
    """Return whether any process, including this one, holds the folder's file lock."""
    path = os.path.realpath((files / LOCK).root)
    with _locked_paths_mutex:
        if path in _locked_paths:
            return True
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return False
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError as error:
            return error.errno in _LOCKED_ERRNOS
        finally:
            os.close(descriptor)
    return False


class _NoLocksError(Exception):
    """Signals that the mount does not support file locks."""


class FileLock:
    """Locks a run on a local disk. The kernel drops the lock when its process dies."""

    def __init__(self, files: Files) -> None:
        files.make_folder()
        self._files, self._path = files, os.path.realpath((files / LOCK).root)
        with _locked_paths_mutex:
            if self._path in _locked_paths:
                raise already_locked_error(files)
            self._descriptor = self._open_and_lock()
            _locked_paths.add(self._path)
        self._folder_stat = os.stat(files.root)  # The open file prevents reuse of the inode.
        try:
            # Another machine may have mounted this folder without locks.
            wait_for_lease_expiry(files)
            files.remove(LEASE)
        except BaseException:
            self.release()
            raise

    @property
    def lost_reason(self) -> str:
        """The reason why this driver has lost the run's lock, or an empty string while it holds it.

        If the lock file has been deleted but the run's folder is intact, reading this property
        creates and locks the file again.
        """
        taken_over = TAKEN_OVER.format(self._files)
        with _locked_paths_mutex:
            if self._descriptor >= 0 and not _is_same_file(self._path, os.fstat(self._descriptor)):
                if not (
                    _is_same_file(self._files.root, self._folder_stat) and self._files.exists(RUN)
                ):
                    return DELETED.format(self._files)
                try:  # Only the lock's file is gone, perhaps purged for its age.
                    old, self._descriptor = self._descriptor, self._open_and_lock()
                except (ConfigError, _NoLocksError, OSError):
                    return taken_over
                os.close(old)
        return taken_over if os.path.exists(os.path.join(self._files.root, LEASE)) else ""

    def release(self) -> None:
        """Release the lock by closing its file."""
        with _locked_paths_mutex:
            os.close(self._descriptor)
            self._descriptor = -1
            _locked_paths.discard(self._path)

    def _open_and_lock(self) -> int:
        """Open the lock file, lock it without waiting, and return its descriptor."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            os.close(descriptor)
            raise (
                already_locked_error(self._files)
                if error.errno in _LOCKED_ERRNOS
                else _NoLocksError
            ) from None
        return descriptor


def _is_same_file(path: str, identity: os.stat_result) -> bool:
    """Return whether `path` is still the file whose earlier `os.stat` result is `identity`.

    If `os.stat` fails for any reason other than a missing file, the answer is True.
    """
    try:
        return os.path.samestat(identity, os.stat(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
