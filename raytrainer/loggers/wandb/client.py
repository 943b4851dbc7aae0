"""Starts W&B's client in a child process, and makes calls to it that cannot hang.

The client keeps global state, reads the environment, and waits for its server without a limit. In a
process of its own it shares nothing with the script's W&B run, and can be killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from raytrainer.tracking.dispatch import LoggerRejectedError

_CALL_SECONDS = 120.0
_PROGRAM = "raytrainer.loggers.wandb.client_process"


class WandBClient:
    """Owns one child process, which logs to one W&B run, and that process's temporary folder.

    `variables` replace this process's own `WANDB_` variables.
    """

    def __init__(self, run_id: str, variables: Mapping[str, str]) -> None:
        prefix = f"rt-wandb-{run_id[:8]}-"  # Short, since a Unix socket lies under it.
        for leftover in Path(tempfile.gettempdir()).glob(f"{prefix}*"):  # From a killed process.
            shutil.rmtree(leftover, ignore_errors=True)
        self.folder = tempfile.mkdtemp(prefix=prefix)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WANDB_")}
        defaults = {f"WANDB_{name}": self.folder for name in ("CACHE_DIR", "DATA_DIR", "DIR")}
        environment = {**inherited, **defaults, "WANDB_ERROR_REPORTING": "false", **variables}
        environment |= {
            "TMPDIR": self.folder,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_CALL_SECONDS)
        arguments = [str(theirs.fileno()), str(os.getpid()), self.folder]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _PROGRAM, *arguments],
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It has no terminal to prompt on, and gets no Ctrl-C.
            )

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of the child's `WandBSession`, and return its result.

        Raises:
            LoggerRejectedError: There is no login, or W&B refuses it.
            OSError: The call has failed for another reason, or has taken too long.
        """
        self._socket.sendall(json.dumps([method, arguments]).encode() + b"\n")
        with self._socket.makefile("rb") as replies:
            if not (line := replies.readline()):
                raise ConnectionError("its client has ended")
        reply = json.loads(line)
        if "error" in reply:
            raise (LoggerRejectedError if reply["rejected"] else ConnectionError)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        """Kill the child and W&B's own processes, and remove the folder. Any thread may call it."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                (child := psutil.Process(self._process.pid)).suspend()  # It must start no more.
                _kill_descendants(child)
            self._process.kill()
            self._process.wait()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _kill_descendants(parent: psutil.Process) -> None:
    """Kill all processes below `parent`. W&B's are in sessions of their own."""
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
