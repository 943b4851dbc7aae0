"""MLflow's SQLite file, whose tables it makes one by one and without a lock."""

from __future__ import annotations

import contextlib
import fcntl
import sqlite3
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from raytrainer.loggers.mlflow.destination import sqlite_uri
from raytrainer.record.couriers import RefusedError
from raytrainer.storage.files import Files

T = TypeVar("T")

_first_use = threading.Lock()


def opened(file: Path, uri: str, connect: Callable[[str], T]) -> T:
    """`connect(uri)`, which makes whatever tables are missing. A new file appears whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with _first_use, open(file.with_name(f".{file.name}.lock"), "w") as lock:
        with contextlib.suppress(OSError):  # Not every mount has locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (file.exists() and file.stat().st_size):
            real = file.resolve()
            Files.at(real.parent).write(real.name, _completed(b"", connect))
        elif _is_unused(file):
            try:
                _completed(file.read_bytes(), connect)
            except Exception as error:
                text = f"{file} was left half made, and holds no run. Delete it"
                raise RefusedError(text) from error
        return connect(uri)


def _completed(start: bytes, connect: Callable[[str], object]) -> bytes:
    """In a copy. MLflow would also hold on to a file that it had failed to complete."""
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "draft.db")).write_bytes(start)
        connect(sqlite_uri(str(draft)))
        return draft.read_bytes()


def _is_unused(file: Path) -> bool:
    """MLflow's first experiment comes after its last table."""
    with contextlib.closing(sqlite3.connect(file)) as database:
        try:
            return not database.execute("SELECT 1 FROM experiments").fetchone()
        except sqlite3.DatabaseError as error:
            return "no such table" in str(error)
