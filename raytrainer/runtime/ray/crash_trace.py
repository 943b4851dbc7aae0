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

_FRAMES = 8


def enable(worker: str) -> None:
    """Make this worker write its stack to a file among Ray's logs if it crashes."""
    with contextlib.suppress(OSError, LookupError):
        descriptor = os.open(_path(worker), os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(descriptor, all_threads=False)


class CrashTrace:
    """Fetches a dead worker's crash trace, in the background if it is on another machine."""

    def __init__(self, worker: str, node: str | None) -> None:
        self._text, self._call = "", None
        if node is None or node == ray.get_runtime_context().get_node_id():
            self._text = _read(worker)
        else:
            on_node = NodeAffinitySchedulingStrategy(node, soft=False)
            self._call = _task.options(scheduling_strategy=on_node).remote(worker)

    def poll(self, seconds: float = 0.0) -> str | None:
        """Return the trace, or None if it has not arrived within `seconds`.

        The trace is empty if the worker left none, as after SIGKILL.
        """
        if self._call is not None:
            if not ray.wait([self._call], timeout=seconds)[0]:
                return None
            with contextlib.suppress(RayError):  # Its machine has gone too.
                self._text = ray.get(self._call)
            self._call = None
        return self._text


def _path(worker: str) -> Path:
    """Return the path of a worker's crash file on this node.

    It is derived from the raylet's socket, which older versions of Ray report too.
    """
    return Path(nodes.current_node()["RayletSocketName"]).parent.parent / f"logs/crash-{worker}.txt"


def _read(worker: str) -> str:
    """Return the signal and the innermost user frames from a worker's crash file."""
    lines = []
    with contextlib.suppress(OSError, LookupError):
        lines = _path(worker).read_text(errors="replace").splitlines()
    if not lines:
        return ""
    package_path = os.path.dirname(raytrainer.__file__) + os.sep
    frames = [line for line in lines if line.startswith("  File ")]
    shown = list(takewhile(lambda frame: package_path not in frame, frames)) or frames
    signal = lines[0].removeprefix("Fatal Python error: ")
    return "\n".join([f"{signal}, most recent call first:", *shown[:_FRAMES]])


_task: Any = ray.remote(num_cpus=0, max_retries=0)(_read)
