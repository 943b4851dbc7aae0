"""Writes one checkpoint at a time in the background, then prunes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from raytrainer.checkpoint import removal
from raytrainer.checkpoint.retention import Rule, survivors
from raytrainer.checkpoint.store import (
    CheckpointStore,
    Entries,
    StoredCheckpoint,
    latest_by_step,
    step_of,
)
from raytrainer.storage.files import Files


class BackgroundWriter:
    """`guard` raises if this worker has been replaced, and so may write nothing.

    Nobody else writes meanwhile. So after `survey` it knows the folder without reading it again.
    It prunes only checkpoints that the rules have seen. Damaged ones stay for the user to mend.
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
        self._sound: list[StoredCheckpoint] = []
        # The other folders, each with whether it lay beyond the newest checkpoint.
        self._unread: dict[str, bool] = {}

    def survey(self, *, prune: bool) -> list[StoredCheckpoint]:
        """The sound checkpoints, oldest first."""
        self._folders = set(self._store.folders())
        self._sound = [c for c in self._store.readable() if c._files.name not in self.damaged]
        newest = self._sound[-1].step if self._sound else -1
        self._unread = {
            name: self._unread.get(name) or step_of(name) >= newest
            for name in self._folders - {each._files.name for each in self._sound}
        }
        if prune and self._sound:
            self._prune()
        return latest_by_step(self._sound)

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
        # Any of a later step were not the start of this call, so they are not its to prune.
        self._sound = [*(c for c in self._sound if c.step <= checkpoint.step), checkpoint]
        self._prune()
        return checkpoint

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _prune(self) -> None:
        whole = latest_by_step(self._sound)
        kept, steps = survivors(self._rules, whole), {each.step for each in whole}
        for name in sorted(self.damaged):
            self._guard()
            removal.mark_damaged(self._store.files / name)
            self.damaged.remove(name)
        for checkpoint in [each for each in self._sound if each._files.name not in kept]:
            self._guard()
            removal.remove_checkpoint(checkpoint)
            self._sound.remove(checkpoint)
            self._folders.remove(checkpoint._files.name)
        for name, was_ahead in list(self._unread.items()):
            self._guard()
            passed = step_of(name) <= whole[-1].step
            redone = step_of(name) in steps or (passed and was_ahead)
            if removal.remove_leftovers(self._store.files / name, redone=redone) or passed:
                del self._unread[name]
