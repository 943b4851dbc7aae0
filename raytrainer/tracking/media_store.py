"""A run's images, histograms and texts: a file for each, and a table that lists them."""

from __future__ import annotations

import hashlib
import time
from collections import Counter, deque
from typing import Any

from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import printable
from raytrainer.tracking.tables import read_table
from raytrainer.utils import validation

_SUFFIXES = {"image": "png", "histogram": "json", "text": "txt"}


class MediaStore:
    """What several workers log alike, or a step logs again when it is redone, is kept once."""

    def __init__(self, run: Files) -> None:
        self._run, index = run, read_table(run, layout.MEDIA_INDEX).table
        self._files = set(index["file"].to_pylist())
        self._counts = Counter(index["name"].to_pylist())
        self._bytes = sum(index["bytes"].to_pylist())
        self._unwritten: deque[tuple[tuple[Any, ...], str, bytes]] = deque()
        self._told: set[str] = set()

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def add(self, name: str, kind: str, data: bytes, step: int) -> str | None:
        """Returns what to tell the user, when a limit is first reached."""
        name = printable(name)
        mark = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()[:16]
        if (file := f"{layout.MEDIA}/{step:08d}-{mark}.{_SUFFIXES[kind]}") in self._files:
            return None
        if full := self._limit(name, len(data)):
            told, self._told = self._told, self._told | {full}
            return None if full in told else f"{full}, and stores no more. Log them less often."
        self._files.add(file)
        self._counts[name] += 1
        self._bytes += len(data)
        self._unwritten.append(((step, time.time(), name, kind, file, len(data)), file, data))
        return None

    def write(self, rows: list[Any]) -> None:
        """`rows` gets the table's row for each file, once that is there."""
        while self._unwritten:
            row, file, data = self._unwritten[0]
            self._run.write(file, data)
            rows.append(row)
            self._unwritten.popleft()

    def _limit(self, name: str, size: int) -> str | None:
        if self._counts[name] >= validation.MEDIA_PER_NAME:
            return f"The run has {validation.MEDIA_PER_NAME:,} items under the name {name!r}"
        if (
            len(self._files) >= validation.MEDIA_ITEMS
            or self._bytes + size > validation.MEDIA_BYTES
        ):
            most = f"{validation.MEDIA_ITEMS:,} items or {validation.MEDIA_BYTES >> 30} GB"
            return f"The run has reached {most} of images, histograms and texts"
        return None
