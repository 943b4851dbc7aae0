"""Runs a private Ray on loopback, as `python -m raytrainer.runtime.ray.local_cluster CPUS`.

It has a session of its own, so that a signal to the driver's process group leaves Ray alive for
the last save. It ends, with all that it started, when the driver does, however that one dies.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import sys
import threading
import time

import psutil


def main() -> None:
    """Start Ray, print its address, and stay alive until the driver ends."""
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_driver, args=(os.getppid(),)).start()
    try:
        answer.write(_start(int(sys.argv[1])) + "\n")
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


def _start(cpus: int) -> str:
    """Start Ray without its optional services, and return its address."""
    import ray

    # A private Ray needs no autoscaler and no log relay. With the dashboard off, all that its
    # server still does is ask cloud metadata addresses where it runs.
    with contextlib.suppress(ImportError):
        from ray._private.node import Node

        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            setattr(Node, service, lambda *arguments, **options: None)
    ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
    return str(ray.get_runtime_context().gcs_address)


def _kill_all() -> None:
    """Kill Ray's processes and this one. None of them holds anything that needs saving."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_is_running, processes)):
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)  # Ourselves, and whatever Ray has started meanwhile.


def _is_running(process: psutil.Process) -> bool:
    """Return whether a process exists and is not a zombie."""
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    main()
