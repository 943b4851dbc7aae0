"""Retries against a remote storage. All of a process's operations share one deadline."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from raytrainer.errors import RaytrainerError

T = TypeVar("T")

SECONDS = 60.0
_LONGEST_PAUSE = 5.0
_SILENT_SECONDS = 15.0  # Of a failed attempt, more than this may have been a long transfer.
_FORGOTTEN_SECONDS = 30.0  # With no failure for so long, the next one begins another outage.
_LASTING_KINDS = (FileNotFoundError, PermissionError, NotADirectoryError)
_LASTING_CODES = {errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS}
_LASTING_WORDS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT")


class OutageTracker:
    """Since when a storage has been failing. Threads share it; a race costs one attempt."""

    def __init__(self) -> None:
        self._since = math.inf
        self._last = -math.inf
        self._cause = ""
        self._failing: set[str] = set()  # "read", "write", or both.

    def __reduce__(self) -> tuple[Any, ...]:
        return OutageTracker, ()  # Another process has another clock.

    def outlast(self, call: Callable[[], T], patience: float, writing: bool) -> T:
        """Call until it succeeds, or the outage is `patience` seconds old. Raises `OSError`."""
        now = time.monotonic()
        if now - self._last > _FORGOTTEN_SECONDS:
            self._end(writing=True)
        # One attempt on a silent server takes long, and a run's end makes many.
        hopeless = now - self._since > SECONDS and now - self._last < _LONGEST_PAUSE
        if hopeless and (writing or "read" in self._failing):
            raise OSError(f"it has failed for {now - self._since:.0f} s: {self._cause}")
        first, pause = math.inf, 0.1
        while True:
            began = time.monotonic()
            try:
                found = call()
            except (RaytrainerError, pa.ArrowInvalid, pa.ArrowTypeError):  # Of what was read.
                raise
            except Exception as error:
                if _is_lasting(error):
                    if isinstance(error, FileNotFoundError):  # That is an answer.
                        self._end(writing)
                    raise _as_os_error(error)  # noqa: B904 - it sets the cause.
                now = self._last = time.monotonic()
                first = min(first, max(began, now - _SILENT_SECONDS))
                self._since, self._cause = min(self._since, first), str(error)
                self._failing = self._failing | {"write" if writing else "read"}
                if (left := min(first, self._since) + patience - now) <= 0:
                    raise _as_os_error(error)  # noqa: B904
            else:
                self._end(writing)
                return found
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _end(self, writing: bool) -> None:
        """A read that succeeds says nothing of writes."""
        self._failing = set() if writing else self._failing - {"read"}
        if not self._failing:
            self._since = math.inf


def _is_lasting(error: Exception) -> bool:
    return (
        isinstance(error, (*_LASTING_KINDS, NotImplementedError, TypeError, MemoryError))
        or getattr(error, "errno", None) in _LASTING_CODES
        or any(word in str(error) for word in _LASTING_WORDS)
    )


def _as_os_error(error: Exception) -> OSError:
    """fsspec's filesystems let the errors of their HTTP libraries through."""
    if isinstance(error, OSError):
        return error
    wrapped = OSError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
