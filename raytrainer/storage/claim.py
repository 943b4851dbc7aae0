"""One live driver owns a run. A dead driver's claim lapses by itself."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import uuid
from dataclasses import replace
from typing import Any

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.storage.files import Files

LOCK = ".lock"
LEASE = "lease.json"
RENEW_SECONDS = 4.0
LAPSE_SECONDS = 30.0

# A POSIX lock is not inherited by loader processes, which is why we use one. But it belongs to
# the whole process, and closing any descriptor of its file drops it: so we track our own.
_held: set[str] = set()
_held_guard = threading.Lock()


def claim(files: Files) -> Lock | Lease:
    return Lock(files) if files.local else Lease(files)


def is_claimed(files: Files) -> bool:
    if not files.local:
        return _age(files.read_json(LEASE)) < LAPSE_SECONDS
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
        except OSError:
            return True
        finally:
            os.close(descriptor)
    return False


def _taken(files: Files) -> ConfigError:
    return ConfigError(
        f"The run {files} is being trained by another driver. "
        "Stop that one with `raytrainer stop`, or choose another name."
    )


def _age(lease: dict[str, Any]) -> float:
    return time.time() - float(lease.get("time", 0))


class Lock:
    """A claim on a local disk, which the kernel drops when its process dies."""

    lost = False

    def __init__(self, files: Files) -> None:
        os.makedirs(files.root, exist_ok=True)
        self._path = os.path.realpath((files / LOCK).root)
        with _held_guard:
            if self._path in _held:
                raise _taken(files)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                os.lockf(self._descriptor, os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                os.close(self._descriptor)
                raise _taken(files) from None
            _held.add(self._path)

    def release(self) -> None:
        with _held_guard:
            os.close(self._descriptor)
            _held.discard(self._path)


class Lease:
    """A claim on other storage: a file that its owner keeps rewriting."""

    def __init__(self, files: Files) -> None:
        self.lost = False
        self._files = replace(files, patience=RENEW_SECONDS)
        self._owner = uuid.uuid4().hex
        self._await_lapse()
        self._renew()
        if files.shared:
            time.sleep(0.5)  # Of two drivers that start together, the later write wins.
        if not self._mine():
            raise _taken(files)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="raytrainer-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if self._mine():
                self._files.remove(LEASE)

    def _await_lapse(self) -> None:
        seen = self._files.read_json(LEASE)
        # The other machine's clock may run ahead, so our own bounds the wait.
        deadline = time.monotonic() + LAPSE_SECONDS
        while _age(seen) < LAPSE_SECONDS and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 8)
            now = self._files.read_json(LEASE)
            if not now:
                return
            if now != seen:
                raise _taken(self._files)

    def _mine(self) -> bool:
        return self._files.read_json(LEASE).get("owner") == self._owner

    def _renew(self) -> None:
        lease = {"owner": self._owner, "host": socket.gethostname(), "time": time.time()}
        self._files.write_json(LEASE, lease)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, CheckpointError):
                if not self._mine():
                    self.lost = True
                    return
                self._renew()
