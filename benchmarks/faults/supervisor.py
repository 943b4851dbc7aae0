"""The processes that the injector starts: an MLflow server, and one driver after another."""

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

from faults.throttle import Pace

PATIENCE_SECONDS = 300
_PR_SET_CHILD_SUBREAPER = 36
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BrokenPromiseError(Exception):
    pass


def adopt_orphans():
    """What a dead driver leaves behind then stays our descendant, where it can be found."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("Cannot adopt orphaned processes")


def wait_until(condition, what, seconds=PATIENCE_SECONDS, period=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise BrokenPromiseError(f"Waited {seconds} s for {what}")
        time.sleep(period)
    return found


def _start(arguments, folder, scratch, gpus=False, **variables):
    with open(folder / "output", "ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=folder,
            env=harness._environment(str(scratch), gpus) | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # So that a signal to its group reaches nobody else.
        )


class Server:
    def __init__(self, scratch):
        self._scratch, self._folder = scratch, scratch / "mlflow"
        self._folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self._port}"
        self._process = None

    def start(self):
        if self._process is None:
            options = ["--host=127.0.0.1", f"--port={self._port}", "--workers=1"]
            self._process = _start(
                ["mlflow", "server", "--backend-store-uri=sqlite:///mlflow.db", *options],
                self._folder,
                self._scratch,
                MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            )

    def await_answer(self):
        self.start()
        wait_until(self._answers, "the MLflow server to answer", period=0.2)

    def kill(self):
        harness.signal_tree(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process = None

    def owns(self, process):
        with contextlib.suppress(ProcessLookupError):
            return self._process is not None and os.getsid(process.pid) == self._process.pid
        return False

    def _answers(self):
        with contextlib.suppress(OSError), _direct.open(f"{self.uri}/health", timeout=5):
            return True
        return False


class Run:
    """One training, through as many drivers as it takes."""

    def __init__(self, scratch, server, name, **settings):
        self.name, self.server, self.folder = name, server, scratch / name
        self.path = self.folder / "runs" / name
        self.folder.mkdir()
        self.pace = Pace(self.folder)
        self.steps, workers = settings["steps"], settings["workers"]
        self.elastic = isinstance(workers, tuple)
        self.most = max(workers) if self.elastic else workers
        self._scratch, self._settings = scratch, {"name": name, "mlflow": server.uri, **settings}

    def launch(self):
        arguments = ["harness", "faults.training:train", json.dumps(self._settings)]
        self.driver = _start(
            arguments, self.folder, self._scratch, self._settings["device"] == "cuda"
        )

    def actors(self, name):
        return self.wait_until(lambda: processes.actors(self.driver.pid, name), f"a {name}")

    def wait_until(self, condition, what, **options):
        """With the driver alive throughout."""

        def holds():
            if (code := self.driver.poll()) is not None:
                raise BrokenPromiseError(f"The driver exited with {code} before {what}")
            return condition()

        return wait_until(holds, what, **options)

    def await_step(self):
        """Wait for a whole step that begins after now."""
        now = time.time()
        self.wait_until(lambda: self.pace.progress.began > now, "the next step")

    def await_exit(self, *codes):
        wait_until(lambda: self.driver.poll() is not None, "the driver to exit")
        if (code := self.driver.returncode) not in codes:
            raise BrokenPromiseError(f"The driver exited with {code} instead of {codes[0]}")
        try:
            wait_until(lambda: not self._left(), "its processes to end", 30)
        except BrokenPromiseError:
            left = [f"{each.pid} {processes.title(each)[:100]}" for each in self._left()]
            raise BrokenPromiseError(f"The driver left processes behind: {left}") from None
        for orphan in psutil.Process().children():
            if not self.server.owns(orphan):
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(orphan.pid, os.WNOHANG)

    def finish(self):
        self.server.await_answer()
        said = (self.folder / "output").stat().st_size
        self.pace.allow(self.steps)
        for step in range(0, self.steps - 100, 100):  # The patience is for each stretch.
            wait_until(partial(self._has_passed, step), f"step {step}")
        self.await_exit(0)
        # On a busy machine the exit's short wait may not do. Then follow the advice that it gave.
        if b"`raytrainer sync`" in (self.folder / "output").read_bytes()[said:]:
            print("MLflow was behind at the exit, and is sent the rest")
            self.driver = _start(["raytrainer", "sync", str(self.path)], self.folder, self._scratch)
            self.await_exit(0)

    def _has_passed(self, step):
        return self.pace.progress.step >= step or self.driver.poll() is not None

    def _left(self):
        return [each for each in processes.descendants(os.getpid()) if not self.server.owns(each)]
