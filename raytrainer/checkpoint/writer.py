"""Writes one checkpoint at a time in the background, then prunes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from raytrainer.checkpoint.retention import Rule, survivors
from raytrainer.checkpoint.store import CheckpointStore, Entries, StoredCheckpoint
from raytrainer.storage.files import Files


class Writer:
    """`guard` raises if this worker has been replaced, and so may write nothing.

    Nobody else writes meanwhile. So after `survey` it knows the folder without reading it again.
    """

    def __init__(
        self, store: CheckpointStore, rules: Sequence[Rule], guard: Callable[[], None]
    ) -> None:
        self.error: Exception | None = None
        self.damaged: set[str] = set()  # Folders that no rule may count as a checkpoint.
        self._store = store
        self._rules = rules
        self._guard = guard
        self._thread: threading.Thread | None = None
        self._folders: set[str] = set()
        self._whole: list[StoredCheckpoint] = []

    def survey(self, *, prune: bool) -> list[StoredCheckpoint]:
        """The sound checkpoints, oldest first."""
        self._folders = set(self._store.folders())
        self._whole = [each for each in self._store.whole() if each._files.name not in self.damaged]
        if prune and self._whole:
            self._prune()
        return self._whole

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def submit(self, job: Callable[[], None]) -> None:
        """`job` is to call `write`. What it raises becomes `error`."""

        def work() -> None:
            try:
                job()
            except Exception as error:
                self.error = error

        self.wait()
        self._thread = threading.Thread(target=work, name="raytrainer-writer", daemon=True)
        self._thread.start()

    def write(self, fill: Callable[[Files], Entries], about: dict[str, Any]) -> StoredCheckpoint:
        checkpoint = self._store.write(fill, about, self._folders, self._guard)
        self._folders.add(checkpoint._files.name)
        self._whole = [*(c for c in self._whole if c.step < checkpoint.step), checkpoint]
        self._prune()
        return checkpoint

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _prune(self) -> None:
        if doomed := self._folders - survivors(self._rules, self._whole):
            self._whole = [each for each in self._whole if each._files.name not in doomed]
        for name in doomed:
            self._guard()
            self._store.remove(name)
            self._folders.remove(name)
        self.damaged.clear()
