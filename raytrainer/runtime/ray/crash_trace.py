"""A worker's last words after a crash in native code: the signal, and where Python stood."""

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


def prepare(worker: str) -> None:
    """In the worker. The file lies among Ray's logs, and goes with them."""
    with contextlib.suppress(OSError, LookupError):
        descriptor = os.open(_path(worker), os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(descriptor, all_threads=False)


class CrashTrace:
    """Those of a worker on another machine are fetched in the background."""

    def __init__(self, worker: str, node: str | None) -> None:
        self._text, self._call = "", None
        if node is None or node == ray.get_runtime_context().get_node_id():
            self._text = _read(worker)
        else:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            self._call = _task.options(scheduling_strategy=there).remote(worker)

    def hear(self, seconds: float = 0.0) -> str | None:
        """Empty if it left none, as after SIGKILL. `None` while they are still on their way."""
        if self._call is not None:
            if not ray.wait([self._call], timeout=seconds)[0]:
                return None
            with contextlib.suppress(RayError):  # Its machine has gone too.
                self._text = ray.get(self._call)
            self._call = None
        return self._text


def _path(worker: str) -> Path:
    """Beside the folder of the raylet's socket, which an older Ray names too."""
    return Path(nodes.here()["RayletSocketName"]).parent.parent / f"logs/crash-{worker}.txt"


def _read(worker: str) -> str:
    lines = []
    with contextlib.suppress(OSError, LookupError):
        lines = _path(worker).read_text(errors="replace").splitlines()
    if not lines:
        return ""
    ours = os.path.dirname(raytrainer.__file__) + os.sep
    frames = [line for line in lines if line.startswith("  File ")]
    shown = list(takewhile(lambda frame: ours not in frame, frames)) or frames
    signal = lines[0].removeprefix("Fatal Python error: ")
    return "\n".join([f"{signal}, most recent call first:", *shown[:_FRAMES]])


_task: Any = ray.remote(num_cpus=0, max_retries=0)(_read)
