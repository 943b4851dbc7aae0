"""Launches a function in a fresh process and a scratch folder, and collects what it records.

Every contender is launched through this module, so it imports neither torch nor Ray. Linux only.
"""

import contextlib
import fcntl
import json
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import psutil

WORKERS = 2
_FOLDER_VARIABLE = "BENCHMARK_FOLDER"
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class LaunchResult:
    """Holds the rows that a finished launch recorded, and how long it ran."""

    records: list[dict]
    seconds: float  # From launch to exit.


@dataclass(frozen=True)
class LaunchedProcess:
    """Controls a launched process together with its descendants."""

    target: str
    process: subprocess.Popen
    scratch: Path

    def check(self):
        """Exit this program with the end of the process's output, if the process has failed."""
        if self.process.poll():
            output = (self.scratch / "output").read_text(errors="replace")
            sys.exit(f"{output[-20_000:]}\n{self.target} exited with {self.process.returncode}")

    def suspend(self):
        """Suspend the process and its descendants with SIGSTOP."""
        signal_tree(self.process.pid, signal.SIGSTOP)

    def resume(self):
        """Continue the process and its descendants with SIGCONT."""
        signal_tree(self.process.pid, signal.SIGCONT)


def signal_tree(pid, signal_number):
    """Send a signal to a process and all its descendants, skipping any that have exited."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)


def launch(target, **arguments):
    """Call `target`, a `module:function`, in a fresh process, and return its `LaunchResult`.

    `arguments` are passed to `started`, and must be serializable as JSON.
    """
    start = time.perf_counter()
    with started(target, **arguments) as running:
        running.process.wait(_TIMEOUT_SECONDS)
        seconds = time.perf_counter() - start
        running.check()
        return LaunchResult(records(running.scratch), seconds)


@contextlib.contextmanager
def started(target, *, torchrun=False, terminal=False, path=None, **arguments):
    """Start `target` in a fresh process, yield its `LaunchedProcess`, and kill it on exit.

    `torchrun` runs it once for each worker, `terminal` attaches it to a pseudo-terminal, and `path`
    goes first on its import path. The other arguments are passed to the function.
    """
    print(f"{time.strftime('%X')} {target}", file=sys.stderr, flush=True)
    command = [*(_torchrun_command() if torchrun else [sys.executable]), "-m", "harness"]
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        # With this file Ray does not ask cloud metadata addresses where it runs.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        with open(scratch / "output", "wb") as log, _streams(log, terminal) as streams:
            process = subprocess.Popen(
                [*command, target, json.dumps(arguments)],
                cwd=scratch,
                env=environment(name, path=path),
                **streams,
            )
            running = LaunchedProcess(target, process, scratch)
            try:
                yield running
            finally:
                if process.poll() is None:
                    running.suspend()  # A suspended process cannot start new children.
                    signal_tree(process.pid, signal.SIGKILL)
                    process.wait()


def folder():
    """Return the scratch folder of the launch that this process belongs to."""
    return Path(os.environ[_FOLDER_VARIABLE])


def record(**row):
    """Append a row to the launch's results. Any process of the launch may call this."""
    with open(folder() / "records.jsonl", "a") as file:
        file.write(json.dumps(row) + "\n")


def records(scratch=None):
    """Return the rows recorded so far in `scratch`, by default this launch's own folder."""
    path = (scratch or folder()) / "records.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # Skip a partial line.
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def local_ray(cpus=WORKERS):
    """Run a new local Ray instance for the duration of the block."""
    import ray

    ray.init("local", num_cpus=cpus, include_dashboard=False)
    try:
        yield
    finally:
        ray.shutdown()


def _torchrun_command():
    """Return the command that starts the workers under torchrun, on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = [f"--nproc-per-node={WORKERS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def environment(scratch, gpus=False, path=None):
    """Return environment variables that isolate a process from the user's Ray, MLflow and home."""
    removed = ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAYTRAINER_SHARED_MEMORY")
    removed += ("PYTHONDONTWRITEBYTECODE",)
    paths = [path and str(path), str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if name not in removed},
        **dict.fromkeys((_FOLDER_VARIABLE, "HOME", "TMPDIR", "RAY_TMPDIR"), scratch),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TERM": "xterm-256color",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
    }


@contextlib.contextmanager
def _streams(log, terminal):
    """Yield `Popen` stream arguments that send output to `log`, optionally through a pty."""
    if not terminal:
        yield {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return
    master_fd, terminal_fd = pty.openpty()
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))

    def drain():
        with contextlib.suppress(OSError, ValueError):  # A closed pty raises instead of EOF.
            while chunk := os.read(master_fd, 1 << 16):
                log.write(chunk)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    try:
        yield dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    finally:
        os.close(terminal_fd)
        reader.join(5)
        os.close(master_fd)


if __name__ == "__main__":
    resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
