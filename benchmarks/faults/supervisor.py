"""Starts and watches the processes of `chaos.py`: an MLflow server, and each run's drivers."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from functools import partial

import harness
import processes
import psutil

from faults.throttle import Throttle

TIMEOUT_SECONDS = 300
_PR_SET_CHILD_SUBREAPER = 36
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class CheckFailedError(Exception):
    """Signals that a run violated one of the guarantees that `chaos.py` checks."""


def adopt_orphans():
    """Make this process a subreaper, so that a dead driver's children can still be found."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("Cannot adopt orphaned processes")


def wait_until(condition, description, seconds=TIMEOUT_SECONDS, period=0.05):
    """Poll `condition` and return its first true result, or raise `CheckFailedError`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise CheckFailedError(f"Waited {seconds} s for {description}")
        time.sleep(period)
    return result


def _start_module(arguments, folder, scratch, gpus=False, **variables):
    """Start `python -m` with `arguments` in `folder`, appending its output to a file there."""
    with open(folder / "output", "ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=folder,
            env=harness.environment(str(scratch), gpus) | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # A signal to its group must reach no other process.
        )


class MLflowServer:
    """Runs an MLflow server on a loopback port, which stays the same across restarts."""

    def __init__(self, scratch):
        self._scratch, self._folder = scratch, scratch / "mlflow"
        self._folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self._port}"
        self._process = None

    def start(self):
        """Start the server unless it is running, without waiting for it to answer."""
        if self._process is None:
            options = ["--host=127.0.0.1", f"--port={self._port}", "--workers=1"]
            self._process = _start_module(
                ["mlflow", "server", "--backend-store-uri=sqlite:///mlflow.db", *options],
                self._folder,
                self._scratch,
                MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            )

    def wait_until_healthy(self):
        """Start the server if needed, and wait until its health check answers."""
        self.start()
        wait_until(self._is_healthy, "the MLflow server to answer", period=0.2)

    def kill(self):
        """Kill the server and all its child processes."""
        harness.signal_tree(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process = None

    def owns(self, process):
        """Return whether `process` belongs to the running server."""
        with contextlib.suppress(ProcessLookupError):
            return self._process is not None and os.getsid(process.pid) == self._process.pid
        return False

    def _is_healthy(self):
        """Return whether the server answers its health check."""
        with contextlib.suppress(OSError), _NO_PROXY_OPENER.open(f"{self.uri}/health", timeout=5):
            return True
        return False


class SupervisedRun:
    """Supervises one training run across all the drivers that start and resume it."""

    def __init__(self, scratch, server, name, **settings):
        self.name, self.server, self.folder = name, server, scratch / name
        self.path = self.folder / "runs" / name
        self.folder.mkdir()
        self.throttle = Throttle(self.folder)
        self.steps, workers = settings["steps"], settings["workers"]
        self.elastic = isinstance(workers, tuple)
        self.max_workers = max(workers) if self.elastic else workers
        self._scratch, self._settings = scratch, {"name": name, "mlflow": server.uri, **settings}

    def launch(self):
        """Start a driver process, which resumes the run if it exists."""
        arguments = ["harness", "faults.training:train", json.dumps(self._settings)]
        self.driver = _start_module(
            arguments,
            self.folder,
            self._scratch,
            self._settings["device"] == "cuda",
            # If torch were to end a worker after an NCCL error, it would do so within the run.
            TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="1",
        )

    def actors(self, name):
        """Wait until the run has an actor called `name`, and return the processes of all such."""
        return self.wait_until(lambda: processes.actors(self.driver.pid, name), f"a {name}")

    def wait_until(self, condition, description, **options):
        """Wait for `condition`, and raise `CheckFailedError` if the driver exits first."""

        def check():
            if (code := self.driver.poll()) is not None:
                raise CheckFailedError(f"The driver exited with {code} before {description}")
            return condition()

        return wait_until(check, description, **options)

    def wait_for_step(self):
        """Wait until a step that begins after this call has finished."""
        now = time.time()
        self.wait_until(lambda: self.throttle.progress.began > now, "the next step")

    def wait_for_exit(self, *codes):
        """Wait until the driver exits with one of `codes`, and check that no process is left."""
        wait_until(lambda: self.driver.poll() is not None, "the driver to exit")
        if (code := self.driver.returncode) not in codes:
            raise CheckFailedError(f"The driver exited with {code} instead of {codes[0]}")
        try:
            wait_until(lambda: not self._leftover_processes(), "the driver's processes to end", 30)
        except CheckFailedError:
            leftovers = [
                f"{process.pid} {processes.title(process)[:100]}"
                for process in self._leftover_processes()
            ]
            raise CheckFailedError(f"The driver left processes behind: {leftovers}") from None
        for orphan in psutil.Process().children():
            if not self.server.owns(orphan):
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(orphan.pid, os.WNOHANG)

    def finish(self):
        """Let the run train to its end at full speed, and bring MLflow up to date."""
        self.server.wait_until_healthy()
        log_offset = (self.folder / "output").stat().st_size
        self.throttle.allow(self.steps)
        for step in range(0, self.steps - 100, 100):  # The timeout applies to each 100 steps.
            wait_until(partial(self._has_passed, step), f"step {step}")
        self.wait_for_exit(0)
        # On a busy machine the driver may exit before MLflow has everything. It then advises
        # `raytrainer sync`, which is run here as a user would.
        if b"`raytrainer sync`" in (self.folder / "output").read_bytes()[log_offset:]:
            print("MLflow was behind at the exit, so `raytrainer sync` sends the rest")
            self.driver = _start_module(
                ["raytrainer", "sync", str(self.path)], self.folder, self._scratch
            )
            self.wait_for_exit(0)

    def _has_passed(self, step):
        """Return whether the run has reached `step` or its driver has exited."""
        return self.throttle.progress.step >= step or self.driver.poll() is not None

    def _leftover_processes(self):
        """Return the live descendants of this process, except those of the MLflow server."""
        return [
            process
            for process in processes.descendants(os.getpid())
            if not self.server.owns(process)
        ]
