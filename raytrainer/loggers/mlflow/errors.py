"""Tells what MLflow will never take from what it cannot take just now."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raytrainer.errors import CheckpointError
from raytrainer.storage.files import DamagedError
from raytrainer.tracking.dispatch import LoggerRejectedError

_PASSING = (408, 409, 429, 499)
# MLflow files these under "internal error". The last is what a login page comes to.
_LASTING_WORDS = (
    "out-of-date database schema",
    "unsupported URI",
    "Reading Databricks credential",
    "CERTIFICATE_VERIFY_FAILED",
    "'Unauthorized'",
    "'Forbidden'",
    "not in a valid JSON format",
)
_TRIES = 5  # With so many values of one name refused, it is the name.


def status_of(error: BaseException) -> int:
    """As HTTP would say it."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, OSError | CheckpointError):  # The network, or our own storage.
        return 400 if isinstance(error, DamagedError) else 503
    if not isinstance(error, MlflowException):  # Such as a missing plugin or database driver.
        return 503 if type(error).__name__ in ("OperationalError", "TimeoutError") else 400
    if found := re.search(r"failed with error code (\d{3})", error.message):  # A proxy's own.
        return int(found[1])
    if error.error_code in ("RESOURCE_LIMIT_EXCEEDED", "QUOTA_EXCEEDED", "INVALID_STATE"):
        return 400
    lasting = any(words in error.message for words in _LASTING_WORDS)
    return 401 if lasting else int(error.get_http_status_code())


def is_refusal(error: BaseException) -> bool:
    return 400 <= (status := status_of(error)) < 500 and status not in _PASSING


@contextlib.contextmanager
def telling_refusals() -> Iterator[None]:
    try:
        yield
    except LoggerRejectedError:
        raise
    except Exception as error:
        if is_refusal(error):
            raise LoggerRejectedError(f"{type(error).__name__}: {error}") from error
        raise


class RejectedEntryFilter:
    """MLflow refuses a whole batch for one entry. This sends the rest, and names that one."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._refused: Counter[str] = Counter()

    def send(
        self,
        entries: Sequence[Any],
        send: Callable[[Sequence[Any]], None],
        probe: Callable[[], None],
    ) -> None:
        """`probe` raises if the run takes nothing at all, and so no entry is to blame."""
        if not (entries := [each for each in entries if self._refused[_label(each)] < _TRIES]):
            return
        try:
            send(entries)
        except Exception as error:
            if not is_refusal(error) or status_of(error) == 401:
                raise
            probe()
            if len(entries) > 1:
                for half in (entries[: len(entries) // 2], entries[len(entries) // 2 :]):
                    self.send(half, send, probe)
                return
            if not self._refused[label := _label(entries[0])]:
                self._warn(f"MLflow refuses the {label}, and gets the rest. It says: {error}")
            self._refused[label] += 1


def _label(entry: Any) -> str:
    return f"{type(entry).__name__.lstrip('_').removeprefix('Run').lower()} {entry.key!r}"
