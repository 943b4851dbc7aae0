"""Finds the processes of a run, among the descendants of one that we started and nowhere else."""

import contextlib

import psutil


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def title(process):
    """Ray calls an actor's process `ray::Class`, or `ray::Class.method` during a call."""
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


def descendants(pid):
    with contextlib.suppress(psutil.Error):
        return sorted(filter(is_alive, psutil.Process(pid).children(True)), key=lambda p: p.pid)
    return []


def actors(driver, name):
    """The live processes of the actors called `name` in the Ray that `driver` has started."""
    return [each for each in descendants(driver) if title(each).startswith(f"ray::{name}")]
