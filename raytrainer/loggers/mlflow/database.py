"""MLflow's SQLite file, whose tables it makes one by one and without a lock."""

from __future__ import annotations

import contextlib
import fcntl
import math
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from raytrainer.loggers.mlflow.destination import sqlite_uri
from raytrainer.record.couriers import LoggerRejectedError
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
                raise LoggerRejectedError(text) from error
        return connect(uri)


def add_points(file: Path, run_id: str, metrics: Sequence[Any], log: Callable[[Any], None]) -> None:
    """As `log(metrics)`, which is slow because it makes an object of each row.

    `log` still gets each name's latest point first, so MLflow checks the run and the name, and
    keeps its other tables. It gets all if the table is not the one that we know.
    """
    latest = {m.key: m for m in sorted(metrics, key=lambda m: (m.step, m.timestamp))}
    theirs, rows = [], []
    for m in metrics:
        if m.step < latest[m.key].step and isinstance(m.value, float) and math.isfinite(m.value):
            rows.append((m.key, m.value, m.timestamp, run_id, m.step, False))
        else:
            theirs.append(m)
    if not rows:
        return log(metrics)
    log(theirs)
    with contextlib.closing(sqlite3.connect(file, timeout=20)) as database, database:
        columns = [name for _, name, *_ in database.execute("PRAGMA table_info(metrics)")]
        if columns == ["key", "value", "timestamp", "run_uuid", "step", "is_nan"]:
            database.executemany("INSERT OR IGNORE INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)
            return None
    return log(metrics)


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
