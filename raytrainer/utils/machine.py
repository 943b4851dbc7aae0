"""Inspects this machine's cores, memory, addresses and Python modules, and tunes `malloc`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import socket
import struct
import sys
import sysconfig
from pathlib import Path
from typing import Any

import psutil

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def usable_cores() -> int:
    """Return how many cores this process may use, within its affinity and container quota."""
    cores = os.cpu_count() or 1
    with contextlib.suppress(AttributeError):
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # Without a quota the first word is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def free_memory() -> int:
    """Return how many more bytes this process could allocate, within its container's limit."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # Without a limit the file says "max".
        limit, stat = (Path(f"/sys/fs/cgroup/memory.{n}").read_text() for n in ("max", "stat"))
        used = dict(line.split() for line in stat.splitlines())
        free = min(free, int(limit) - int(used["anon"]) - int(used["shmem"]))
    return free


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this IP address, or None."""
    for name, entries in psutil.net_if_addrs().items():
        families = (socket.AF_INET, socket.AF_INET6)
        if any(entry.family in families and entry.address == address for entry in entries):
            return name
    return None


def address_of(interface: str) -> str:
    """Return the IP address of a network interface, preferring IPv4.

    Without such an interface, return the address that this machine's name resolves to, or else the
    loopback address. Gloo chooses in the same way.
    """
    families = (socket.AF_INET, socket.AF_INET6)
    entries = (e for e in psutil.net_if_addrs().get(interface, ()) if e.family in families)
    if entry := min(entries, key=lambda entry: entry.family, default=None):
        return entry.address
    if is_own_address(name := socket.gethostname()):
        return str(socket.getaddrinfo(name, 0)[0][4][0])
    return "127.0.0.1"


def is_own_address(host: str) -> bool:
    """Return whether a host name or address belongs to this machine, by trying to bind to it."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0)[0]
        socket.create_server(address, family=family).close()
    except OSError:
        return False
    return True


def peer_process(connection: socket.socket) -> int | None:
    """Return the process id at the other end of a Unix socket, or None if it is another user's.

    Any user of the machine can connect to an abstract socket.
    """
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("3I", credentials)
    return pid if user == os.geteuid() else None


def keep_freed_memory() -> None:
    """Tune glibc's `malloc` to keep freed memory, so that each training step can reuse it.

    Otherwise glibc returns the memory to the system, and the next step pays for the page faults.
    """
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(OSError, AttributeError):
        if not any(name.startswith("MALLOC_") for name in os.environ):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(mmap_threshold, 32 << 20)
            libc.mallopt(trim_threshold, 512 << 20)


class HeapTrimmer:
    """Returns free heap memory to the system when called, to keep fragmentation from growing RSS.

    It calls `malloc_trim` only if RSS is well above the highest value seen right after a trim.
    Trimming is needed because glibc seldom reuses a freed aligned block for a new one of the same
    size. The unused blocks stay resident, and can add up to several times the memory in use.
    """

    _SLACK_BYTES = 32 << 20

    def __init__(self, wanted: bool) -> None:
        self._process, self._peak_needed_bytes = psutil.Process(), 0
        self._trim: Any = None
        with contextlib.suppress(OSError, AttributeError):
            self._trim = ctypes.CDLL("libc.so.6").malloc_trim if wanted else None

    def __call__(self) -> None:
        if (
            self._trim
            and self._process.memory_info().rss > self._peak_needed_bytes + self._SLACK_BYTES
        ):
            self._trim(0)
            self._peak_needed_bytes = max(self._peak_needed_bytes, self._process.memory_info().rss)


def imported_module(name: str) -> Any:
    """Return a module if this process has already imported it, and otherwise None.

    If another thread is still importing the module, wait for the import to finish, since the entry
    in `sys.modules` is incomplete until then.
    """
    if sys.modules.get(name) is None:
        return None
    importlib.import_module(name.partition(".")[0])
    return importlib.import_module(name)


def is_user_file(path: str) -> bool:
    """Return whether a source file is outside the standard library and the installed packages."""
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return not installed and not path.startswith((_STANDARD_LIBRARY, "<frozen"))


def is_in_ray_cache(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` lies in Ray's copy of a job's `working_dir` or `py_modules`."""
    copies = ("/runtime_resources/working_dir_files/", "/runtime_resources/py_modules_files/")
    return any(folder in os.path.realpath(path) for folder in copies)
