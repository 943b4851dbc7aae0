"""Writes one checkpoint at a time in the background, then prunes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from raytrainer.checkpoint.retention import Rule, survivors
from raytrainer.checkpoint.store import CheckpointStore, StoredCheckpoint
from raytrainer.storage.files import Data


class Writer:
    """`guard` raises if this worker has been replaced, and so may write nothing."""

    def __init__(
        self, store: CheckpointStore, rules: Sequence[Rule], guard: Callable[[], None]
    ) -> None:
        self.error: Exception | None = None
        self.damaged: set[str] = set()  # Folders that no rule may count as a checkpoint.
        self._store = store
        self._rules = rules
        self._guard = guard
        self._thread: threading.Thread | None = None

    def submit(
        self,
        contents: dict[str, Data],
        about: dict[str, Any],
        before: Callable[[], None],
        after: Callable[[StoredCheckpoint], None],
    ) -> None:
        def write() -> None:
            try:
                before()
                checkpoint = self._store.write(contents, about, self._guard)
                contents.clear()
                self._prune(checkpoint)
                after(checkpoint)
            except Exception as error:
                self.error = error

        self.wait()
        self._thread = threading.Thread(target=write, name="raytrainer-writer", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _prune(self, newest: StoredCheckpoint) -> None:
        folders = self._store.folders()
        older = [
            checkpoint
            for checkpoint in self._store.whole()
            if checkpoint.step < newest.step and checkpoint._files.name not in self.damaged
        ]
        for name in set(folders) - survivors(self._rules, [*older, newest]):
            self._guard()
            self._store.remove(name)
        self.damaged.clear()
