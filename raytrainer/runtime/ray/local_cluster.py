"""Runs a local Ray on loopback, as `python -m raytrainer.runtime.ray.local_cluster CPUS SERVERS`.

This process has a POSIX session of its own, so that a signal to the driver's process group leaves
Ray alive for the last save. When the driver ends, however it dies, this process kills itself and
all that it started.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from raytrainer.runtime.ray import fork_client, fork_server, idle_agent

_REGISTRATION_POLLS = 300


def main() -> None:
    """Start Ray, print its address, and stay alive until the driver ends."""
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_driver, args=(os.getppid(),)).start()
    try:
        answer.write(_start(int(sys.argv[1]), json.loads(sys.argv[2])) + "\n")
        answer.close()
    except Exception:
        logging.exception("Ray did not start")
        _kill_all()
    threading.Event().wait()  # Ray ties its processes' lives to the thread that started them.


def _exit_with_driver(driver: int) -> None:
    """Wait until the driver dies or writes to stdin, and then kill this Ray."""
    # Loader processes may hold the pipe open after the driver is gone, so watch both.
    while os.getppid() == driver and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    _kill_all()


def _start(cpus: int, servers: dict[str, list[str]]) -> str:
    """Start Ray without its optional services, and return its address.

    `servers` has the modules that each fork server imports, by the variable that names its socket.
    """
    gc.disable()  # This process only imports and waits.
    for variable, modules in servers.items():
        fork_server.start(variable, modules)
        os.environ.update(RAY_prestart_worker_first_driver="0")  # `ray.init` would wait for them.
    import ray

    # A private Ray needs no autoscaler and no log relay. With the dashboard off, all that its
    # server still does is ask cloud metadata addresses where it runs.
    with contextlib.suppress(ImportError):
        from ray._private.node import Node

        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            setattr(Node, service, lambda *arguments, **options: None)
        Node.start_raylet = _with_quick_start(Node.start_raylet, bool(servers))  # type: ignore[method-assign]
    ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
    return str(ray.get_runtime_context().gcs_address)


def _with_quick_start(start_raylet: Callable[..., None], forks: bool) -> Callable[..., None]:
    """Wrap `Node.start_raylet` to leave out the dashboard agent, and to fork workers if `forks`.

    If this version of Ray lacks a private name that a part needs, that part is left out.
    """

    def start(node: Any, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(AttributeError, ImportError):
            _replace_dashboard_agent(node)
        if forks:
            with contextlib.suppress(AttributeError):
                _replace_setup_script(node)
        start_raylet(node, *arguments, **options)
        with contextlib.suppress(AttributeError):
            _wait_for_registration(node)

    return start


def _wait_for_registration(node: Any) -> None:
    """Wait a few seconds at most for the raylet to register. Ray would look once a second."""
    for _ in range(_REGISTRATION_POLLS):
        if node.get_gcs_client().get_all_node_info():
            return
        time.sleep(0.01)


def _replace_dashboard_agent(node: Any) -> None:
    """Make the raylet run `idle_agent.py`, and report for that agent that it opens no port."""
    services: Any = importlib.import_module("ray._private.services")
    raylet = importlib.import_module("ray._raylet")
    python = services._build_python_executable_command_memory_profileable
    for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        name = getattr(raylet, f"{port}_PORT_NAME")
        raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)

    def command(component: str, *arguments: Any) -> list[str]:
        script = [idle_agent.__file__] if component == "dashboard_agent" else []
        return [*python(component, *arguments), *script]

    services._build_python_executable_command_memory_profileable = command


def _replace_setup_script(node: Any) -> None:
    """Make the raylet run the fork server's client to start a worker."""
    os.environ[fork_client.SETUP_SCRIPT] = node._ray_params.setup_worker_path
    node._ray_params.setup_worker_path = fork_client.__file__


def _kill_all() -> None:
    """Kill Ray's processes and this one. None of them holds anything that needs saving."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_is_running, processes)):
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)  # This kills us, and whatever Ray has started meanwhile.


def _is_running(process: psutil.Process) -> bool:
    """Return whether a process exists and is not a zombie."""
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    main()
