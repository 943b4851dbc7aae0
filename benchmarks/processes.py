"""Finds the processes of a run, looking only among the descendants of a given process."""

import contextlib

import psutil


def is_alive(process):
    """Return whether the process is running and is not a zombie."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def title(process):
    """Return the process's command line, or "" if it has exited.

    Ray titles an actor's process `ray::Class`, or `ray::Class.method` during a call.
    """
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


def descendants(pid):
    """Return the live descendants of a process, ordered by pid."""
    with contextlib.suppress(psutil.Error):
        return sorted(filter(is_alive, psutil.Process(pid).children(True)), key=lambda p: p.pid)
    return []


def actors(driver, name):
    """Return the live processes of the actors called `name`, in the Ray that `driver` started."""
    return [process for process in descendants(driver) if title(process).startswith(f"ray::{name}")]
