"""Imports slow modules once, and forks worker processes for a private Ray. Linux only.

Each process would otherwise spend seconds on these imports, at the start and after a failure. A
server imports while Ray starts. The raylet runs `fork_client.py` instead of Ray's setup script,
and a child of the server takes that client's place. No server imports Ray itself, since that import
reads the variables which the raylet sets for each worker.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

import psutil

from raytrainer.runtime.ray import fork_client
from raytrainer.utils.machine import imported_module, peer_process

_IMPORTED_BY_RAY = ("filelock", "google.protobuf.message_factory", "requests", "yaml")


def start(variable: str, modules: Sequence[str]) -> None:
    """Start a server that imports `modules`, and name its socket in the environment `variable`."""
    name = os.environ[variable] = f"raytrainer-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *modules],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={"OMP_NUM_THREADS": "1", **os.environ},  # Ray would set it after the imports.
        )


def main() -> None:
    """Serve clients for ever. Each forked child runs Ray's worker script, and then returns."""
    gc.disable()
    for module in [*sys.argv[2:], *_IMPORTED_BY_RAY]:
        importlib.import_module(module)
    gc.freeze()  # A collection in a child would copy these objects' pages.
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        connection, client = _fork_for_next_client(listener)
    _copy_process_settings(client)
    _reseed()
    connection.sendall(b"1")
    connection.detach()  # It stays open until this process exits, and the client then exits too.
    runpy.run_path(sys.argv[0], run_name="__main__")


def _fork_for_next_client(listener: socket.socket) -> tuple[socket.socket, psutil.Process]:
    """Fork a child for each client. In a child, return the client's connection and process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while True:
        connection, _ = listener.accept()
        if (pid := peer_process(connection)) and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection, psutil.Process(pid)
        connection.close()


def _copy_process_settings(client: psutil.Process) -> None:
    """Give this process the arguments, environment and limits that the raylet gave `client`."""
    command = [part for part in client.cmdline() if not part.startswith(fork_client.SETUP_OPTIONS)]
    arguments = command[command.index(fork_client.__file__) + 1 :]
    sys.argv[:] = dropwhile(lambda part: part.startswith("-"), arguments)  # Python's own flags.
    os.environ.clear()
    os.environ.update(client.environ())
    os.setpgid(0, os.getpgid(client.pid))  # The raylet kills a dead worker's process group.
    resource.setrlimit(resource.RLIMIT_NOFILE, client.rlimit(resource.RLIMIT_NOFILE))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Ray does so for all its processes.
    with contextlib.suppress(OSError):  # Without memory, the kernel is to kill a worker first.
        score = Path(f"/proc/{client.pid}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)


def _reseed() -> None:
    """Give NumPy's and torch's global generators the random seeds of a new process.

    Python's own generator is reseeded by the fork.
    """
    if numpy_random := imported_module("numpy.random"):
        numpy_random.seed()
    if torch := imported_module("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    main()
