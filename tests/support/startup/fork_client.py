"""The side of the fork server that runs in a starting Python. See ../fork_server.py.

Every Python that a test starts imports this, so it imports next to nothing itself.
"""

import os
import sys


def hand_over():
    """Have the server run this process's program, and end as that does.

    Returns, so that Python starts as usual, if the program is not one to fork or the server
    declines.
    """
    arguments = sys.orig_argv[1:]
    if arguments[:1] == ["-u"]:  # Forked processes are always unbuffered.
        del arguments[0]
    if not arguments or not _is_forked(arguments):
        return
    import marshal
    import socket

    request = {
        "argv": arguments,
        "cwd": os.getcwd(),
        "environment": dict(os.environ),
        "path": sys.path,
        "surroundings": surroundings(),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.connect(os.environ["FORK_SERVER"])
            socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
            pid = server.recv(32)
        except OSError:
            return
        if pid:
            _stand_in(server, int(pid))


def surroundings():
    """Return what a forked process gets from the server and cannot change afterwards."""
    kinds = ("net", "mnt", "pid", "uts")
    return {
        "interpreter": sys.prefix,
        "namespaces": [os.readlink(f"/proc/self/ns/{kind}") for kind in kinds],
        "cores": os.sched_getaffinity(0),
    }


def _is_forked(arguments):
    if "/raytrainer/runtime/ray/" in arguments[0]:  # A private Ray has fork servers of its own.
        return False
    # Ray may first run `setup_worker.py default_worker.py`, which also imports all of Ray.
    if any(argument.endswith("/workers/default_worker.py") for argument in arguments[:2]):
        return True
    program = arguments[0]
    is_script = program.endswith(".py") and "/site-packages/" not in program
    return is_script and "FORK_SCRIPTS" in os.environ


def _stand_in(server, pid):
    """Pass signals on to the forked process, and end with its exit code or signal."""
    import contextlib
    import signal

    def forward(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), forward)
    code = int(server.recv(32) or -signal.SIGKILL)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
