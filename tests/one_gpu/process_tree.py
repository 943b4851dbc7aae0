"""Runs a command until it ends or is overdue, and leaves none of its processes behind."""

import contextlib
import ctypes
import resource
import signal
import subprocess

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 2


def adopt_orphans():
    """Keep processes among this one's descendants when their parent dies. They dump no cores."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run(command, log, is_overdue, **options):
    """Run `command` with its output appended to `log`. Return its exit code, or None if overdue.

    Each Python of an overdue command first prints the stacks of its threads, if PYTHONFAULTHANDLER
    is set. All descendants of the calling process are ended, so run one command at a time.
    """
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        while not is_overdue():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
        _signal_descendants(signal.SIGABRT)
        return None
    finally:
        _signal_descendants(signal.SIGKILL)


def _signal_descendants(number):
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            if number == signal.SIGABRT:  # One at a time, so that their stacks do not interleave.
                psutil.wait_procs([process], _POLL_SECONDS)
    psutil.wait_procs(descendants, _EXIT_SECONDS)
