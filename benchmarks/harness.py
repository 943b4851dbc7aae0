"""Launches a function in a fresh process and a scratch folder, and collects what it records.

Every contender goes through here, so this imports neither torch nor Ray. Linux only.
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
_FOLDER = "BENCHMARK_FOLDER"
_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Outcome:
    records: list[dict]
    seconds: float  # From launch to exit.


@dataclass(frozen=True)
class Launch:
    target: str
    process: subprocess.Popen
    scratch: Path

    def check(self):
        """Exit, with its output, if it has failed."""
        if self.process.poll():
            output = (self.scratch / "output").read_text(errors="replace")
            sys.exit(f"{output[-20_000:]}\n{self.target} exited with {self.process.returncode}")

    def freeze(self):
        signal_tree(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        signal_tree(self.process.pid, signal.SIGCONT)


def signal_tree(pid, number):
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def launch(target, **arguments):
    """Call `module:function` with `arguments`, which must fit in JSON, and wait for it."""
    began = time.perf_counter()
    with started(target, **arguments) as running:
        running.process.wait(_PATIENCE_SECONDS)
        seconds = time.perf_counter() - began
        running.check()
        return Outcome(records(running.scratch), seconds)


@contextlib.contextmanager
def started(target, *, torchrun=False, terminal=False, path=None, **arguments):
    """Leaving kills it, unless it has ended. `path` comes first among its imports."""
    print(f"{time.strftime('%X')} {target}", file=sys.stderr, flush=True)
    command = [*(_torchrun() if torchrun else [sys.executable]), "-m", "harness"]
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        # With this file Ray does not ask cloud metadata addresses where it runs.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        with open(scratch / "output", "wb") as log, _streams(log, terminal) as streams:
            process = subprocess.Popen(
                [*command, target, json.dumps(arguments)],
                cwd=scratch,
                env=_environment(name, path=path),
                **streams,
            )
            running = Launch(target, process, scratch)
            try:
                yield running
            finally:
                if process.poll() is None:
                    running.freeze()  # So that none starts another.
                    signal_tree(process.pid, signal.SIGKILL)
                    process.wait()


def folder():
    """The scratch folder of the launch that this process belongs to."""
    return Path(os.environ[_FOLDER])


def record(**row):
    """Hand a row to whoever called `launch`, from any process of the launch."""
    with open(folder() / "records.jsonl", "a") as file:
        file.write(json.dumps(row) + "\n")


def records(scratch=None):
    path = (scratch or folder()) / "records.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # Whole lines only.
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def local_ray(cpus=WORKERS):
    import ray

    ray.init("local", num_cpus=cpus, include_dashboard=False)
    try:
        yield
    finally:
        ray.shutdown()


def _torchrun():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = [f"--nproc-per-node={WORKERS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def _environment(scratch, gpus=False, path=None):
    """Nothing of the user's own Ray, MLflow or home folder may be found or touched."""
    theirs = ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAYTRAINER_SHARED_MEMORY")
    theirs += ("PYTHONDONTWRITEBYTECODE",)
    paths = [path and str(path), str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if name not in theirs},
        **dict.fromkeys((_FOLDER, "HOME", "TMPDIR", "RAY_TMPDIR"), scratch),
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
    if not terminal:
        yield {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))

    def drain():
        with contextlib.suppress(OSError, ValueError):  # A terminal's end is an error, not b"".
            while chunk := os.read(ours, 1 << 16):
                log.write(chunk)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    try:
        yield dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    finally:
        os.close(theirs)
        reader.join(5)
        os.close(ours)


if __name__ == "__main__":
    resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
