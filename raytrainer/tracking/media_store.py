"""Stores a run's images, histograms and texts: one file each, and an index table."""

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
    """Queues logged images, histograms and texts, and writes them to the run's folder.

    Items beyond the limits on their number and total size are dropped. An item that several ranks
    log, or that a repeated step logs again, is stored once.
    """

    def __init__(self, run: Files) -> None:
        self._run, index = run, read_table(run, layout.MEDIA_INDEX).table
        self._files = set(index["file"].to_pylist())
        self._counts = Counter(index["name"].to_pylist())
        self._bytes = sum(index["bytes"].to_pylist())
        self._unwritten: deque[tuple[tuple[Any, ...], str, bytes]] = deque()
        self._reported_limits: set[str] = set()

    @property
    def count(self) -> int:
        """The number of images, histograms and texts that are stored or waiting to be written."""
        return len(self._files)

    @property
    def has_unwritten(self) -> bool:
        """Whether any image, histogram or text is still waiting to be written."""
        return bool(self._unwritten)

    def add(self, name: str, kind: str, data: bytes, step: int) -> str | None:
        """Queue an image, histogram or text for writing, or drop it if a storage limit is reached.

        Returns a warning for the user the first time that each limit drops an item, and else None.
        """
        name = printable(name)
        digest = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()[:16]
        if (file := f"{layout.MEDIA}/{step:08d}-{digest}.{_SUFFIXES[kind]}") in self._files:
            return None
        if limit := self._limit_reached(name, len(data)):
            if limit in self._reported_limits:
                return None
            self._reported_limits.add(limit)
            return f"{limit}, and stores no more. Log them less often."
        self._files.add(file)
        self._counts[name] += 1
        self._bytes += len(data)
        self._unwritten.append(((step, time.time(), name, kind, file, len(data)), file, data))
        return None

    def write(self, index_rows: list[Any]) -> None:
        """Write the queued media files, and append a table row describing each to `index_rows`.

        A row is appended only once its file is stored.
        """
        while self._unwritten:
            row, file, data = self._unwritten[0]
            self._run.write(file, data)
            index_rows.append(row)
            self._unwritten.popleft()

    def _limit_reached(self, name: str, size: int) -> str | None:
        """Describe the storage limit that one more image, histogram or text would exceed.

        Returns `None` if an item called `name`, of `size` bytes, is within all limits.
        """
        if self._counts[name] >= validation.MEDIA_PER_NAME:
            return f"The run has {validation.MEDIA_PER_NAME:,} items under the name {name!r}"
        if (
            len(self._files) >= validation.MEDIA_ITEMS
            or self._bytes + size > validation.MEDIA_BYTES
        ):
            limit = f"{validation.MEDIA_ITEMS:,} items or {validation.MEDIA_BYTES >> 30} GB"
            return f"The run has reached {limit} of images, histograms and texts"
        return None
