"""Attaches to a running Ray cluster, or else starts a local one, called a private Ray.

Importing this module does not import Ray.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from raytrainer.errors import ConfigError, TrainingError
from raytrainer.runtime.ray import fork_client
from raytrainer.utils.imports import without_garbage_collection
from raytrainer.utils.machine import imported_module, is_own_address

_TOKEN_DEFAULT_SINCE = (2, 61)  # From this version on, Ray uses a token by default.
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This makes Ray listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # Ray would otherwise give its workers a lower CPU priority.
    "RAY_worker_maximum_startup_concurrency": "64",  # Most of a worker's start is waiting.
    # The raylet's first connection to its object store often fails, and it would wait a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    # Only Ray's dashboard would read these two, and a private Ray has none.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
# A worker's first optimizer would import Dynamo.
_WORKER_MODULES = ("raytrainer.runtime.worker", "torch._dynamo")
_REMOTE_DRIVER_MESSAGE = (
    "Through ray:// the driver stays on this machine, and the run would be split between its disk "
    "and the cluster's. Run the script on the cluster, with `ray job submit` or `ray submit`."
)


@contextlib.contextmanager
def requiring_token() -> Iterator[None]:
    """Turn on token authentication for a Ray that is started or joined inside the block.

    Nothing changes if the user has set `RAY_AUTH_MODE`, or this Ray version uses a token by
    default. A new token is kept in the environment, since Ray would write it to a world-readable
    file.
    """
    version = tuple(map(int, importlib.metadata.version("ray").split(".")[:2]))
    if version >= _TOKEN_DEFAULT_SINCE or "RAY_AUTH_MODE" in os.environ:
        yield
        return
    variables = {"RAY_AUTH_MODE": "token"}
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.update(variables)
    try:
        _reread_environment()
        yield
    finally:
        os.environ.pop("RAY_AUTH_MODE", None)
        _reread_environment()  # While the mode is on, Ray aborts the process if it has no token.
        for name in variables:
            os.environ.pop(name, None)


def _reread_environment() -> None:
    """Make Ray read its authentication mode and token again. It caches both on import."""
    if (raylet := imported_module("ray._raylet")) is not None:
        raylet.Config.initialize("")
        raylet.AuthenticationTokenLoader.instance().reset_cache()


def is_connected() -> bool:
    """Return whether this process is connected to Ray, without importing Ray."""
    return (ray := imported_module("ray")) is not None and bool(ray.is_initialized())


def _job() -> tuple[str, ...]:
    """Return the node id and job id of the current Ray connection, or () if there is none."""
    if not is_connected():
        return ()
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def cluster_is_running() -> bool:
    """Return whether Ray is connected, named by RAY_ADDRESS, or running on this machine."""
    if is_connected() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        return True
    tmpdir = os.environ.get("TMPDIR") if sys.platform == "linux" else None  # Ray does the same.
    temporary = os.environ.get("RAY_TMPDIR") or tmpdir or "/tmp"
    try:  # `ray start` leaves this file behind, also when its cluster has crashed.
        host, _, port = (
            Path(temporary, "ray/ray_current_cluster").read_text().strip().rpartition(":")
        )
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return False
    return True


def _fork_servers(metrics_modules: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the modules that each of a private Ray's fork servers imports, by its variable.

    A machine with GPUs gets none, since an import can start CUDA, which does not survive a fork.
    """
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        return {}
    servers = {
        fork_client.WORKER_SERVER: _WORKER_MODULES,
        fork_client.METRICS_SERVER: metrics_modules,
    }
    return {variable: modules for variable, modules in servers.items() if modules}


class RayConnection:
    """Manages the connection to Ray, and starts a local Ray instance if no cluster is running.

    Entering starts that instance, with `cpus` CPUs, in the background. Leaving undoes whatever
    entering and `connect` did. A process has only one connection to Ray, so `RayConnection` objects
    that are open at the same time share it, and the last to leave closes it.
    """

    _lock = threading.RLock()
    _first: RayConnection | None = None

    def __init__(self, cpus: int, metrics_modules: Sequence[str] = ()) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError(
                "Workers need Ray, which is not installed. Install it, or use workers=0."
            )
        self.is_private = False  # Whether entering has started a private Ray.
        self.cpus, self._metrics_modules = cpus, metrics_modules
        # With this, the metrics actor starts with `metrics_modules` imported.
        self.metrics_runtime_env: dict[str, Any] | None = None
        self._job: object = None  # The Ray node and job, once connected.
        self._environment: dict[str, str] = {}  # The environment at the time of connecting.
        self._undo = contextlib.ExitStack()
        self._shared = self  # The instance whose Ray and connection this one uses.
        self._users = 0

    def __enter__(self) -> Self:
        with self._lock:
            if RayConnection._first is None or RayConnection._first.was_shut_down:
                self.is_private = not cluster_is_running()
                if self.is_private:
                    self._start_head()
                RayConnection._first = self
            self._shared = RayConnection._first
            self._shared._users += 1
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            shared = self._shared
            shared._users -= 1
            if not shared._users:
                RayConnection._first = (
                    None if RayConnection._first is shared else RayConnection._first
                )
                shared._undo.close()

    @property
    def is_connected(self) -> bool:
        """Whether `connect` has been called, and that connection is still open."""
        return self._job is not None and not self.was_shut_down

    @property
    def was_shut_down(self) -> bool:
        """Whether the user's code has called `ray.shutdown` since `connect`."""
        return self._job not in (None, _job())

    def environment_changes(self) -> dict[str, str | None]:
        """Return the environment variables that have changed since we started a local Ray."""
        changed = os.environ.items() ^ self._environment.items() if self.is_private else ()
        return {name: os.environ.get(name) for name, _ in changed}

    def connect(self, *, needs_disk: bool = True) -> None:
        """Connect to Ray, unless this process is connected already.

        With `needs_disk`, the job has files on this machine, and a remote `ray://` address raises
        `ConfigError`.
        """
        with self._lock:
            if not is_connected():
                self._shared._attach(needs_disk)
            for connection in (self, self._shared):
                if connection._job is None:
                    connection._job, connection._environment = _job(), dict(os.environ)
        import ray.util.client

        if needs_disk and ray.util.client.ray.is_connected():
            from raytrainer.runtime.ray import nodes

            node = nodes.current_node()
            has_same_hostname = node["NodeManagerHostname"] == socket.gethostname()
            if not (has_same_hostname and is_own_address(node["NodeManagerAddress"])):
                raise ConfigError(_REMOTE_DRIVER_MESSAGE)

    def _attach(self, needs_disk: bool) -> None:
        """Call `ray.init` with the address of the cluster, or of the local Ray that we started.

        `needs_disk` says that the job has files on this machine. A remote `ray://` address then
        raises `ConfigError`.
        """
        import ray

        address = os.environ.get("RAY_ADDRESS") or "auto"
        is_client = address.startswith("ray://")
        if needs_disk and is_client and not is_own_address(urlsplit(address).hostname or ""):
            raise ConfigError(_REMOTE_DRIVER_MESSAGE)
        if self.is_private:
            address = self._head_address()
            self._keep_private()
        self._undo.callback(self._disconnect)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise ConfigError(f"Cannot attach to the Ray cluster at {address}: {error}") from None

    def _disconnect(self) -> None:
        """Disconnect from Ray, unless the user's code has done so."""
        if not self.was_shut_down:
            with without_garbage_collection():  # Ray imports more of itself for this.
                sys.modules["ray"].shutdown()

    def _keep_private(self) -> None:
        """Make Ray use only loopback addresses, and not start its workers through `uv run`.

        Ray has read both options on import, so this patches its constants until the connection
        ends.
        """
        constants: Any = imported_module("ray._private.ray_constants")
        for switch in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            if hasattr(constants, switch):
                self._undo.callback(setattr, constants, switch, getattr(constants, switch))
                setattr(constants, switch, False)

    def _start_head(self) -> None:
        """Start a local Ray instance in a subprocess, without waiting for it."""
        self._undo.enter_context(requiring_token())
        environment = {**os.environ, **_PRIVATE_ENVIRONMENT}
        environment.pop("RAY_ADDRESS", None)
        if "site-packages" not in __file__:  # Only this process's path may lead to raytrainer.
            paths = [environment.get("PYTHONPATH"), str(Path(__file__).parents[3])]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._errors = self._undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        servers = _fork_servers(self._metrics_modules)
        if fork_client.METRICS_SERVER in servers:
            self.metrics_runtime_env = fork_client.METRICS_RUNTIME_ENV
        command = [sys.executable, "-P", "-m", "raytrainer.runtime.ray.local_cluster"]
        self._head = subprocess.Popen(
            [*command, str(self.cpus), json.dumps(servers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment,
            start_new_session=True,
        )
        self._undo.callback(self._head.communicate, b"\n")

    def _head_address(self) -> str:
        """Wait for the local Ray to start, and return its address, or raise its error output."""
        assert self._head.stdout is not None
        if address := self._head.stdout.readline().decode().strip():
            return address
        self._errors.seek(0)
        raise TrainingError(self._errors.read().decode(errors="replace")[-3000:])
