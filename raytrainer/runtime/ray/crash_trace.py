"""Records and fetches the signal and Python stack of a worker that crashed in native code."""

from __future__ import annotations

import contextlib
import faulthandler
import os
from itertools import takewhile
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raytrainer
from raytrainer.runtime.ray import nodes

_MAX_FRAMES = 8


def enable(worker: str) -> None:
    """Make this worker write its stack to a file among Ray's logs if it crashes."""
    with contextlib.suppress(OSError, LookupError):
        descriptor = os.open(_path(worker), os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(descriptor, all_threads=False)


class CrashTrace:
    """Fetches a dead worker's crash trace, in the background if it is on another machine."""

    def __init__(self, worker: str, node: str | None) -> None:
        self._text, self._pending_read = "", None
        if node is None or node == ray.get_runtime_context().get_node_id():
            self._text = _read(worker)
        else:
            on_node = NodeAffinitySchedulingStrategy(node, soft=False)
            self._pending_read = _task.options(scheduling_strategy=on_node).remote(worker)

    def poll(self, seconds: float = 0.0) -> str | None:
        """Return the dead worker's stack trace, or None if it is not fetched within `seconds`.

        The trace is empty if the worker left none, as after SIGKILL.
        """
        if self._pending_read is not None:
            if not ray.wait([self._pending_read], timeout=seconds)[0]:
                return None
            with contextlib.suppress(RayError):  # Its machine has gone too.
                self._text = ray.get(self._pending_read)
            self._pending_read = None
        return self._text


def _path(worker: str) -> Path:
    """Return the path of the file in this node's Ray logs that gets a worker's stack on a crash.

    The log folder is derived from the raylet's socket path, which older versions of Ray report too.
    """
    return Path(nodes.current_node()["RayletSocketName"]).parent.parent / f"logs/crash-{worker}.txt"


def _read(worker: str) -> str:
    """Return the fatal signal and the innermost user frames from a worker's `faulthandler` dump.

    The result is empty if the worker left no dump on this node.
    """
    lines = []
    with contextlib.suppress(OSError, LookupError):
        lines = _path(worker).read_text(errors="replace").splitlines()
    if not lines:
        return ""
    package_path = os.path.dirname(raytrainer.__file__) + os.sep
    frames = [line for line in lines if line.startswith("  File ")]
    shown = list(takewhile(lambda frame: package_path not in frame, frames)) or frames
    signal = lines[0].removeprefix("Fatal Python error: ")
    return "\n".join([f"{signal}, most recent call first:", *shown[:_MAX_FRAMES]])


_task: Any = ray.remote(num_cpus=0, max_retries=0)(_read)
