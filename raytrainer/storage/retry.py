"""Retries operations on remote storage, for a limited time from the start of an outage.

All operations share that deadline, so each one does not wait out the outage anew.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from raytrainer.errors import RaytrainerError

T = TypeVar("T")

RETRY_SECONDS = 60.0
_LONGEST_PAUSE = 5.0
# At most this much of a failed attempt counts as outage. The rest may have been a long transfer.
_COUNTED_SECONDS = 15.0
_OUTAGE_GAP_SECONDS = 30.0  # A failure after this long without one starts a new outage.
_PERMANENT_TYPES = (FileNotFoundError, PermissionError, NotADirectoryError)
_PERMANENT_CODES = {errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS}
_PERMANENT_WORDS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT")


class OutageTracker:
    """Tracks how long a remote filesystem has been failing, and retries operations on it.

    Threads share one tracker without a lock, since a race costs only one attempt.
    """

    def __init__(self) -> None:
        self._started = math.inf
        self._last_failure = -math.inf
        self._cause = ""
        self._failing: set[str] = set()  # "read", "write", or both.

    def __reduce__(self) -> tuple[Any, ...]:
        return OutageTracker, ()  # Another process has another clock.

    def retry(self, call: Callable[[], T], retry_seconds: float, writing: bool) -> T:
        """Return `call()`, retrying with backoff until the storage has failed for `retry_seconds`.

        Raises `OSError` after that time, or at once for an error that retrying cannot fix.
        `writing` says whether `call` writes to the storage, since failures of reads and writes are
        tracked separately.
        """
        now = time.monotonic()
        if now - self._last_failure > _OUTAGE_GAP_SECONDS:
            self._record_success(writing=True)
        # Fail fast in a long outage: each attempt on an unresponsive server is slow, and the end
        # of a run makes many.
        is_hopeless = (
            now - self._started > RETRY_SECONDS and now - self._last_failure < _LONGEST_PAUSE
        )
        if is_hopeless and (writing or "read" in self._failing):
            raise OSError(f"it has failed for {now - self._started:.0f} s: {self._cause}")
        first_failure, pause = math.inf, 0.1
        while True:
            began = time.monotonic()
            try:
                result = call()
            except (RaytrainerError, pa.ArrowInvalid, pa.ArrowTypeError):  # The data is at fault.
                raise
            except Exception as error:
                if _is_permanent(error):
                    if isinstance(error, FileNotFoundError):  # The storage did respond.
                        self._record_success(writing)
                    raise _as_os_error(error)  # noqa: B904 - it sets the cause.
                now = self._last_failure = time.monotonic()
                first_failure = min(first_failure, max(began, now - _COUNTED_SECONDS))
                self._started, self._cause = min(self._started, first_failure), str(error)
                self._failing = self._failing | {"write" if writing else "read"}
                if (remaining := min(first_failure, self._started) + retry_seconds - now) <= 0:
                    raise _as_os_error(error)  # noqa: B904
            else:
                self._record_success(writing)
                return result
            time.sleep(min(pause, remaining))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _record_success(self, writing: bool) -> None:
        """Consider the current storage outage over, because an operation has succeeded.

        `writing` says whether that operation was a write. A successful read does not end the outage
        if writes have been failing too.
        """
        self._failing = set() if writing else self._failing - {"read"}
        if not self._failing:
            self._started = math.inf


def _is_permanent(error: Exception) -> bool:
    """Return whether retrying cannot fix an error, such as a missing file or denied access."""
    return (
        isinstance(error, (*_PERMANENT_TYPES, NotImplementedError, TypeError, MemoryError))
        or getattr(error, "errno", None) in _PERMANENT_CODES
        or any(word in str(error) for word in _PERMANENT_WORDS)
    )


def _as_os_error(error: Exception) -> OSError:
    """Wrap an error in an `OSError` unless it is one, since fsspec raises HTTP clients' errors."""
    if isinstance(error, OSError):
        return error
    wrapped = OSError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
