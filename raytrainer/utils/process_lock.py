"""Serialises the calls of several threads where they need something that a process has only once.

A thread never waits for a holder that is waiting for it, as when a callback evaluates in a thread
and joins it. It goes ahead as a nested call would.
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
from raytrainer.utils.machine import is_users_file

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 10.0  # After a shorter timeout the holder is likely to go on.
_DEADLOCK_SECONDS = 60.0

_changed = threading.Condition()
_waiting: dict[threading.Thread, ProcessLock] = {}


class ProcessLock:
    """A reentrant lock. Its holder can `pause` for a brief call that undoes its own changes."""

    def __init__(self) -> None:
        self._holders: list[threading.Thread] = []  # Only the last one is running.
        self._brief: list[threading.Thread] = []  # Those that wait with a brief call.

    @contextlib.contextmanager
    def held(self, *, brief: bool = False) -> Iterator[None]:
        """Wait for the lock. Raises `ConfigError` if its holder seems to wait for this thread."""
        me = threading.current_thread()
        with _changed:
            if me not in self._holders:
                self._wait(me, brief)
            self._holders.append(me)
        try:
            yield
        finally:
            with _changed:
                del self._holders[-1 - self._holders[::-1].index(me)]
                _changed.notify_all()

    def pause(self) -> None:
        """Let one waiting brief call run, if there is one, and return when it has ended."""
        me = threading.current_thread()
        with _changed:
            if self._brief and set(self._holders) == {me}:
                self._holders.append(self._brief.pop(0))
                _changed.notify_all()
            _changed.wait_for(lambda: me not in self._holders or self._holders[-1] is me)

    def _wait(self, me: threading.Thread, brief: bool) -> None:
        _waiting[me] = self
        self._brief += [me] * brief
        blocked_in, since = None, 0.0
        try:
            while self._holders and me not in self._holders:
                if _waits_for(holder := self._holders[-1], me):
                    return
                if (frame := _users_endless_wait(holder)) is not blocked_in:
                    blocked_in, since = frame, time.monotonic()
                elif frame is not None and time.monotonic() - since > _DEADLOCK_SECONDS:
                    raise ConfigError(
                        f"This call must wait for the one in the thread {holder.name!r}, since "
                        "they share a process. That call's own code is blocked, perhaps waiting "
                        "for this one. Make the call directly, or in a process of its own."
                    )
                _changed.wait(_POLL_SECONDS)
        finally:
            del _waiting[me]
            self._brief = [each for each in self._brief if each is not me]
            self._holders = [each for each in self._holders if each is not me]  # From a `pause`.
            _changed.notify_all()


# The global random generators and torch's settings, which a call with `workers=0` changes.
TORCH = ProcessLock()
# A private Ray has room only for the call that started it.
PRIVATE_RAY = ProcessLock()


def _frames(thread: threading.Thread) -> list[FrameType]:
    """Return the thread's stack, innermost frame first."""
    top = sys._current_frames().get(thread.ident or 0)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _waits_for(holder: threading.Thread, me: threading.Thread) -> bool:
    """Whether `holder` cannot go on before `me` does: it joins it, or awaits its future or lock."""
    if (wanted := _waiting.get(holder)) is not None and me in wanted._holders:
        return True
    mine: list[object] = [me]
    for frame in _frames(me):
        if frame.f_code.co_qualname == "_WorkItem.run":  # Of a `ThreadPoolExecutor`.
            mine.append(frame.f_locals["self"].future)
    joins = (threading.Thread.join.__code__, Future.result.__code__, Future.exception.__code__)
    waits = (frame.f_locals for frame in _frames(holder) if frame.f_code in joins)
    patient = (wait for wait in waits if (wait["timeout"] or _JOIN_SECONDS) >= _JOIN_SECONDS)
    return any(wait.get("self") in mine for wait in patient)


def _users_endless_wait(holder: threading.Thread) -> FrameType | None:
    """Return the frame in which the user's code waits without a timeout, if it does."""
    frames = _frames(holder)
    if not frames or frames[0].f_code is not threading.Condition.wait.__code__:
        return None
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    for frame, package in zip(frames, packages, strict=True):
        if package not in sys.stdlib_module_names:
            is_users = package != "raytrainer" and is_users_file(frame.f_code.co_filename)
            return frames[0] if is_users and frames[0].f_locals.get("timeout") is None else None
    return None


def _reset_in_child() -> None:
    """A forked process has none of its parent's other threads."""
    global _changed
    _changed = threading.Condition()
    for lock in (TORCH, PRIVATE_RAY):
        lock._holders = [each for each in lock._holders if each is threading.current_thread()]
        lock._brief = []


os.register_at_fork(after_in_child=_reset_in_child)
