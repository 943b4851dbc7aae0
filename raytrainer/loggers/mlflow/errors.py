"""Tells MLflow's permanent errors from transient ones, and finds the values that MLflow rejects."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raytrainer.errors import CheckpointError
from raytrainer.storage.files import DamagedError
from raytrainer.tracking.dispatch import LoggerRejectedError

_TRANSIENT_STATUSES = (408, 409, 429, 499)
# MLflow reports these permanent failures as internal errors. A login page causes the last.
_PERMANENT_MESSAGES = (
    "out-of-date database schema",
    "unsupported URI",
    "Reading Databricks credential",
    "CERTIFICATE_VERIFY_FAILED",
    "'Unauthorized'",
    "'Forbidden'",
    "not in a valid JSON format",
)
_MAX_REJECTIONS = 5  # After this many rejected values, a name is not sent again.


def _http_status(error: BaseException) -> int:
    """Return the HTTP status code that best describes an error raised while logging to MLflow."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, OSError | CheckpointError):  # The network, or our own storage.
        return 400 if isinstance(error, DamagedError) else 503
    if not isinstance(error, MlflowException):  # Such as a missing plugin or database driver.
        return 503 if type(error).__name__ in ("OperationalError", "TimeoutError") else 400
    if match := re.search(r"failed with error code (\d{3})", error.message):  # From a proxy.
        return int(match[1])
    if error.error_code in ("RESOURCE_LIMIT_EXCEEDED", "QUOTA_EXCEEDED", "INVALID_STATE"):
        return 400
    is_permanent = any(words in error.message for words in _PERMANENT_MESSAGES)
    return 401 if is_permanent else int(error.get_http_status_code())


def is_rejection(error: BaseException) -> bool:
    """Return whether an error is a permanent rejection, which retrying will not fix."""
    return 400 <= (status := _http_status(error)) < 500 and status not in _TRANSIENT_STATUSES


@contextlib.contextmanager
def translating_rejections() -> Iterator[None]:
    """Re-raise MLflow's permanent rejections inside the block as `LoggerRejectedError`."""
    try:
        yield
    except LoggerRejectedError:
        raise
    except Exception as error:
        if is_rejection(error):
            raise LoggerRejectedError(f"{type(error).__name__}: {error}") from error
        raise


class RejectedEntryFilter:
    """Sends metrics, params or tags to MLflow, leaving out any that MLflow rejects.

    MLflow rejects a whole request for one bad entry, so the request is bisected to find that entry.
    The user is warned once about each rejected name.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._rejections: Counter[str] = Counter()

    def send(
        self,
        entries: Sequence[Any],
        send: Callable[[Sequence[Any]], None],
        check_writable: Callable[[], None],
    ) -> None:
        """Send metrics, params or tags with `send`, bisecting to skip any that MLflow rejects.

        `check_writable` must raise if the MLflow run accepts no writes at all, so that single
        entries are not skipped for an error that affects them all.
        """
        entries = [entry for entry in entries if self._rejections[_label(entry)] < _MAX_REJECTIONS]
        if not entries:
            return
        try:
            send(entries)
        except Exception as error:
            if not is_rejection(error) or _http_status(error) == 401:
                raise
            check_writable()
            if len(entries) > 1:
                for half in (entries[: len(entries) // 2], entries[len(entries) // 2 :]):
                    self.send(half, send, check_writable)
                return
            if not self._rejections[label := _label(entries[0])]:
                self._warn(f"MLflow refuses the {label}, and gets the rest. It says: {error}")
            self._rejections[label] += 1


def _label(entry: Any) -> str:
    """Name an MLflow metric, param, tag or artifact for a message, as in `metric 'loss'`."""
    return f"{type(entry).__name__.lstrip('_').removeprefix('Run').lower()} {entry.key!r}"
