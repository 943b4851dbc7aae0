"""Makes `fit`, `evaluate` and `predict` calls in several threads take turns at a shared resource.

The resources are torch's global state and the local Ray instance that raytrainer starts. If a
lock's holder is waiting for the thread that wants the lock, as when a callback evaluates in a
thread and joins it, that thread proceeds as a nested call would, instead of deadlocking.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from types import FrameType

from raytrainer.errors import ConfigError
from raytrainer.utils.machine import is_user_file

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 10.0  # A holder that joins with a shorter timeout is likely to continue.
_DEADLOCK_SECONDS = 60.0

_condition = threading.Condition()
# This maps each blocked thread to the lock that it waits for.
_awaited_locks: dict[threading.Thread, ProcessLock] = {}


class ProcessLock:
    """Implements a reentrant thread lock that detects deadlocks, and that its holder can lend out.

    The holder calls `pause` to lend the lock to a thread that asked for it with `brief=True`. That
    thread must leave the guarded state as it found it.
    """

    def __init__(self) -> None:
        self._holders: list[threading.Thread] = []  # Only the last holder is running.
        self._brief_waiters: list[threading.Thread] = []  # The threads that wait with `brief=True`.

    @contextlib.contextmanager
    def acquire(self, *, brief: bool = False) -> Iterator[None]:
        """Acquire the lock for a `with` block, waiting for any other thread that holds it.

        With `brief`, this thread may also borrow the lock when the holder calls `pause`. If the
        holder is known to be waiting for this thread, this thread proceeds at once. Raises
        `ConfigError` on a suspected deadlock: the user's code in the holder's thread has been
        blocked for a minute, without a timeout.
        """
        current = threading.current_thread()
        with _condition:
            if current not in self._holders:
                self._wait(current, brief)
            self._holders.append(current)
        try:
            yield
        finally:
            with _condition:
                del self._holders[-1 - self._holders[::-1].index(current)]
                _condition.notify_all()

    def pause(self) -> None:
        """Lend the lock to one thread waiting with `brief=True`, if any, and wait to regain it."""
        current = threading.current_thread()
        with _condition:
            if self._brief_waiters and set(self._holders) == {current}:
                self._holders.append(self._brief_waiters.pop(0))
                _condition.notify_all()
            _condition.wait_for(
                lambda: current not in self._holders or self._holders[-1] is current
            )

    def _wait(self, current: threading.Thread, brief: bool) -> None:
        """Block the thread `current` until it may acquire the lock.

        The wait ends once the lock is free, or if the holder is itself waiting for `current`. With
        `brief`, it also ends when the holder lends the lock out by calling `pause`. Raises
        `ConfigError` on a suspected deadlock.
        """
        _awaited_locks[current] = self
        self._brief_waiters += [current] * brief
        blocked_in, since = None, 0.0
        try:
            while self._holders and current not in self._holders:
                if _waits_for(holder := self._holders[-1], current):
                    return
                if (frame := _untimed_user_wait(holder)) is not blocked_in:
                    blocked_in, since = frame, time.monotonic()
                elif frame is not None and time.monotonic() - since > _DEADLOCK_SECONDS:
                    raise ConfigError(
                        f"This call must wait for the one in the thread {holder.name!r}, since "
                        "they share a process. That call's own code is blocked, perhaps waiting "
                        "for this one. Make the call directly, or in a process of its own."
                    )
                _condition.wait(_POLL_SECONDS)
        finally:
            del _awaited_locks[current]
            self._brief_waiters = [
                thread for thread in self._brief_waiters if thread is not current
            ]
            # A `pause` may have added this thread already, and the caller adds it again.
            self._holders = [thread for thread in self._holders if thread is not current]
            _condition.notify_all()


# Guards the global random generators and torch's settings, which `workers=0` changes.
TORCH_LOCK = ProcessLock()
# Guards the private Ray cluster, which has resources only for the trainer call that started it.
PRIVATE_RAY_LOCK = ProcessLock()


def _stack_frames(thread: threading.Thread) -> list[FrameType]:
    """Return the thread's stack, innermost frame first."""
    top = sys._current_frames().get(thread.ident or 0)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _waits_for(holder: threading.Thread, current: threading.Thread) -> bool:
    """Return whether the thread `holder` is blocked waiting for the thread `current`.

    It may be joining `current`, awaiting a future that `current` runs, or acquiring a `ProcessLock`
    that `current` holds.
    """
    if (lock := _awaited_locks.get(holder)) is not None and current in lock._holders:
        return True
    awaitables: list[object] = [current]
    for frame in _stack_frames(current):
        # The thread runs a task of a `ThreadPoolExecutor`.
        if frame.f_code.co_qualname == "_WorkItem.run":
            awaitables.append(frame.f_locals["self"].future)
    joins = (threading.Thread.join.__code__, Future.result.__code__, Future.exception.__code__)
    waits = (frame.f_locals for frame in _stack_frames(holder) if frame.f_code in joins)
    long_waits = (
        wait for wait in waits if wait["timeout"] is None or wait["timeout"] >= _JOIN_SECONDS
    )
    return any(wait.get("self") in awaitables for wait in long_waits)


def _untimed_user_wait(holder: threading.Thread) -> FrameType | None:
    """Return the stack frame in which the thread `holder` waits without a timeout, or None.

    Only a wait that the user's own code began counts, such as on an event or a queue. If it lasts,
    it suggests a deadlock.
    """
    frames = _stack_frames(holder)
    if not frames or frames[0].f_code is not threading.Condition.wait.__code__:
        return None
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    for frame, package in zip(frames, packages, strict=True):
        if package not in sys.stdlib_module_names:
            is_users = package != "raytrainer" and is_user_file(frame.f_code.co_filename)
            return frames[0] if is_users and frames[0].f_locals.get("timeout") is None else None
    return None


def _reset_in_child() -> None:
    """In a forked child, release the locks held by the parent's other threads.

    Those threads do not exist in the child, so they would never release the locks themselves.
    """
    global _condition
    _condition = threading.Condition()
    for lock in (TORCH_LOCK, PRIVATE_RAY_LOCK):
        lock._holders = [thread for thread in lock._holders if thread is threading.current_thread()]
        lock._brief_waiters = []


os.register_at_fork(after_in_child=_reset_in_child)
