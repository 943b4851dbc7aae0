"""Starts Ray's worker processes by forking one process that has imported the large libraries.

A new worker otherwise spends seconds on importing torch, Ray and torchmetrics. Ray still starts a
Python for each worker. There `startup/sitecustomize.py` sends the arguments, environment, folder
and standard streams to the server, which forks a process to run the program. The Python that Ray
started stays as a stand-in: it passes signals on and ends as the forked process does, and if it is
killed, the server kills the forked process.

A forked worker is a real process, with a pid of its own to kill or freeze. It differs from one that
starts cold in four ways: its parent is the server, the libraries are imported already, it shares
their memory with the server, and all forked processes have one hash seed.

Two environment variables control it. Without FORK_SERVER every process starts cold. With
FORK_SCRIPTS, `python script.py` is forked too. A process also starts cold if it has another
interpreter or namespace than the server, or differs in a variable that the imports have read. The
server's log gives each such reason.
"""

import contextlib
import ctypes
import gc
import importlib.metadata
import itertools
import marshal
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

_STARTUP = Path(__file__).with_name("startup")
_LIBRARIES = [
    "torch",
    "torch._dynamo",  # Every optimizer imports it.
    "torchmetrics",
    "ray.data",
    "ray.train.torch",
    "ray.tune",
]
_NOT_IN_WORKERS = ("raytrainer.__main__", "raytrainer.cli")
# Python or native code reads these at the start, which `_preload` cannot see.
_READ_NATIVELY = ("LD_", "MALLOC_", "OMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTHON", "FAKECUDA")
# A difference in these changes nothing in a forked process.
_HARMLESS = {
    "COLUMNS",  # Importing readline exports this and LINES, unseen by `os.environ`.
    "LINES",
    "LOCAL_RANK",  # torchmetrics reads it only to warn on one rank.
    "PATH",
    "PYTHONPATH",
    "PYTHONBREAKPOINT",
    "PYTHONUNBUFFERED",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",  # torchrun sets it, and each new NCCL group reads it.
}


@contextlib.contextmanager
def running(folder, environment):
    """Run a server, and add to `environment` the variables that lead to it.

    The socket and `fork_server.log` go into `folder`. The server imports nothing until the first
    process asks for it. Yields its pid, or None where workers cannot be forked.
    """
    if not _can_fork():
        yield None
        return
    paths = [str(_STARTUP), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["FORK_SERVER"] = os.path.join(folder, "fork_server.socket")
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        open(os.path.join(folder, "fork_server.log"), "ab") as log,
    ):
        listener.bind(environment["FORK_SERVER"])
        listener.listen(128)
        program = f"import fork_server; fork_server.main({listener.fileno()}, {os.getpid()})"
        server = subprocess.Popen(
            [sys.executable, "-u", "-c", program],
            cwd=_STARTUP.parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    try:
        yield server.pid
    finally:
        server.terminate()
        server.wait()


def main(listener_fd, owner_pid):
    """Serve until SIGTERM or the owner's end. In each forked process, run the requested program."""
    server = _Server(socket.socket(fileno=listener_fd), os.pidfd_open(owner_pid))
    request, streams = server.serve()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(server.added_variables | request["environment"])
    _refresh_libraries()
    script = os.path.abspath(request["argv"][0])
    sys.argv[:] = request["argv"]
    sys.path[:] = [os.path.dirname(script), *request["path"], *server.added_paths]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))


def _can_fork():
    has_gpus = any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd"]))  # Drivers forbid a fork.
    try:
        ray_version = tuple(map(int, importlib.metadata.version("ray").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return False
    # A forked worker of Ray 2.52 aborts when it looks up its job's id.
    return sys.platform == "linux" and not has_gpus and ray_version >= (2, 61)


def _refresh_libraries():
    """Give a forked process its own random state, and the Ray settings of its environment."""
    import numpy as np
    import torch
    from ray import _raylet

    np.random.seed()  # noqa: NPY002
    torch.default_generator.seed()
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


class _Server:
    """Forks a process for each request, and ties its life to that of its stand-in."""

    def __init__(self, listener, owner):
        self._listener, self._owner = listener, owner
        self._environment = dict(os.environ)
        self._read_variables = set()
        self._children = {}  # For each pid: its pidfd, and the connection to its stand-in.
        self.added_variables, self.added_paths = {}, []  # What the imports have added.

    def serve(self):
        """Return only in a forked process, with its request and its standard streams."""
        if self._owner in select.select([self._listener, self._owner], [], [])[0]:
            self._exit()
        self._preload()
        signal.signal(signal.SIGTERM, self._exit)
        while True:
            watched = [source for pair in self._children.values() for source in pair]
            ready = select.select([self._listener, self._owner, *watched], [], [])[0]
            if self._owner in ready:
                self._exit()
            for pid, (pidfd, connection) in list(self._children.items()):
                if pidfd in ready or connection in ready:
                    self._reap(pid, kill=pidfd not in ready)
            if self._listener in ready and (forked := self._accept()):
                return forked

    def _preload(self):
        """Import the libraries, and record which variables they read and what they add."""
        lookup, paths = type(os.environ).__getitem__, list(sys.path)

        def recording_lookup(environment, name):
            self._read_variables.add(os.fsdecode(name))
            return lookup(environment, name)

        gc.disable()
        with mock.patch.object(type(os.environ), "__getitem__", recording_lookup):
            import raytrainer

            package = (m.name for m in pkgutil.walk_packages(raytrainer.__path__, "raytrainer."))
            for name in itertools.chain(_LIBRARIES, package):
                if name not in _NOT_IN_WORKERS:
                    with contextlib.suppress(ImportError):  # Whoever needs it will get the error.
                        importlib.import_module(name)
        _hide_from_collector()
        gc.enable()
        self.added_variables = dict(os.environ.items() - self._environment.items())
        self.added_paths = [path for path in sys.path if path not in paths]

    def _accept(self):
        """Fork for the next request, unless it must start cold. Returns None in the server."""
        connection = self._listener.accept()[0]
        message, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
        request = marshal.loads(message) if message else None
        if request is None:
            connection.close()
        elif differences := self._differences(request):
            print(f"{request['argv'][0]} starts cold. It differs in {', '.join(differences)}.")
            connection.close()
        elif pid := os.fork():
            self._children[pid] = os.pidfd_open(pid), connection
            with contextlib.suppress(OSError):
                connection.send(b"%d" % pid)
        else:
            connection.close()
            self._detach()
            return request, streams
        for stream in streams:
            os.close(stream)
        return None

    def _differences(self, request):
        """Return the variables and properties in which a fork would differ from a cold start."""
        import fork_client

        variables = request["environment"]
        native = {name for name in variables | self._environment if name.startswith(_READ_NATIVELY)}
        return [
            name
            for name in sorted((self._read_variables | native) - _HARMLESS)
            if variables.get(name) not in (self._environment.get(name), os.environ.get(name))
        ] + [
            name
            for name, value in fork_client.surroundings().items()
            if request["surroundings"][name] != value
        ]

    def _detach(self):
        """In a forked process, leave the server's session and close the server's files."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()
        self._listener.close()
        os.close(self._owner)
        for pidfd, connection in self._children.values():
            os.close(pidfd)
            connection.close()

    def _reap(self, pid, kill):
        """Wait for a forked process, and send its exit code to its stand-in."""
        if kill:
            _kill_group(pid)
        pidfd, connection = self._children.pop(pid)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(pidfd)
        with connection, contextlib.suppress(OSError):
            connection.send(b"%d" % code)

    def _exit(self, *_):
        for pid in self._children:
            _kill_group(pid)
        os._exit(0)


def _hide_from_collector():
    """Keep all existing objects alive forever, where no garbage collection visits them.

    `gc.freeze` would not last: a worker unfreezes and collects after each call, which takes 0.3 s
    with all these libraries, and copies their pages.
    """
    gc.collect()
    objects = gc.get_objects()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))  # Freeing an untracked object may crash.
    untrack = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_UnTrack", ctypes.pythonapi))
    for address in map(id, [objects, *objects]):
        untrack(address)


def _kill_group(pid):
    os.kill(pid, signal.SIGKILL)  # It may not lead a group yet.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
