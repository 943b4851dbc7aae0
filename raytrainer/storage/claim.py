"""One live driver owns a run. A dead driver's claim lapses by itself."""

from __future__ import annotations

import contextlib
import errno
import os
import threading

from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files
from raytrainer.storage.layout import RUN
from raytrainer.storage.lease import (
    DELETED,
    LEASE,
    TAKEN_OVER,
    Lease,
    await_lapse,
    is_leased,
    taken,
)

LOCK = ".lock"
_LOCKED = (errno.EACCES, errno.EAGAIN)  # Any other error says that the mount has no locks.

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
