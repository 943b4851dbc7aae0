"""Starts real servers and torchrun on the loopback interface."""

import contextlib
import http.server
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import urllib.error
import urllib.request
from pathlib import Path

from helpers import wait_until


def free_ports(count):
    """Return `count` different ports that are free at this moment."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


class Server:
    """Runs a server process, which can be restarted on the same port with the same data."""

    def __init__(self, command, folder, uri, health):
        self.uri, self._command, self._folder, self._health = uri, command, folder, health
        self._process = None

    def start(self):
        """Start the server unless it is running, and wait until it answers."""
        if self._process is None:
            with open(self._folder / "server.log", "ab") as log:
                self._process = subprocess.Popen(
                    self._command, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
                )
            wait_until(self._is_healthy)

    def stop(self):
        """Kill the server and its children."""
        if self._process is not None:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Suspend the server, so that it accepts connections but answers none."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        os.killpg(self._process.pid, number)

    def _is_healthy(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(self.uri + self._health, None, 5):
            return True
        return False


def mlflow(folder):
    """Return an MLflow server, not yet started, that stores its runs in `folder`."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    return Server(command, folder, f"http://127.0.0.1:{port}", "/health")


@contextlib.contextmanager
def gateway(uri, intercept):
    """Run a proxy in front of the server at `uri`, and yield the proxy's URI.

    `intercept(headers, body)` returns a status and a body to answer with, or None to forward.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text = intercept(self.headers, body) or self.forward(body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text)

        do_POST = do_PUT = do_GET  # noqa: N815

        def forward(self, body):
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(uri + self.path, body, headers, method=self.command)
            try:
                with urllib.request.urlopen(request) as answer:
                    return answer.status, answer.read()
            except urllib.error.HTTPError as error:
                return error.code, error.read()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def seaweed(folder):
    """Return a SeaweedFS S3 server, not yet started, that stores its objects in `folder`."""
    parts = [f"{p}.port{k}" for p in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += ["-master.raftHashicorp", "-s3.port.iceberg=0", "-volume.minFreeSpace=10MiB"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    return Server(command, folder, f"http://127.0.0.1:{ports['s3.port']}", "/healthz")


def torchrun(script, *arguments, cwd):
    """Run `script` on two workers under torchrun, and return what they printed."""
    Path(cwd, "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "script.py"]
    done = subprocess.run([*command, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
