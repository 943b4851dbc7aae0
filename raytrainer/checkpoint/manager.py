"""The state's way into a checkpoint, and back. Worker 0 keeps the folder in order.

Writes one checkpoint at a time in the background, then prunes.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raytrainer.checkpoint import pruning, staging
from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.replication import Replicator
from raytrainer.checkpoint.retention import Checkpoints, Rule, survivors
from raytrainer.checkpoint.shard_writer import ShardWriter
from raytrainer.checkpoint.store import (
    CheckpointStore,
    Entries,
    StoredCheckpoint,
    files_of,
    is_damage,
    is_finished,
    latest_by_step,
    manifest_of,
    open_checkpoint,
    step_of,
)
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.redaction import redact
from raytrainer.state.train_state import TrainState
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import CheckpointSaved
from raytrainer.tracking.timers import ActivityTimer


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
            pruning.mark_damaged(self._store.files / name)
            self.damaged.remove(name)
        for checkpoint in [each for each in self._sound if each._files.name not in kept]:
            self._guard()
            pruning.remove_checkpoint(checkpoint)
            self._sound.remove(checkpoint)
            self._folders.remove(checkpoint._files.name)
        for name, was_ahead in list(self._unread.items()):
            self._guard()
            passed = step_of(name) <= whole[-1].step
            redone = step_of(name) in steps or (passed and was_ahead)
            if pruning.remove_leftovers(self._store.files / name, redone=redone) or passed:
                del self._unread[name]


class CheckpointManager:
    """`guard` raises if this worker has been replaced, and so may write nothing."""

    def __init__(
        self,
        run: Files,
        settings: Checkpoints | None,
        guard: Callable[[], None],
        board: PeerRpc,
        snapshots: Replicator,
        outbox: EventBuffer,
        activity: ActivityTimer,
    ) -> None:
        self._settings, self._outbox, self._activity = settings, outbox, activity
        self._run, self._store = run, CheckpointStore(run)
        self._writer = BackgroundWriter(self._store, settings.keep if settings else (), guard)
        self._board, self.snapshots = board, snapshots
        self._scribes = ShardWriter(board, self._store.files, guard)
        self.cut_short: GroupBrokenError | None = None  # The last save, by the loss of a worker.
        self.saved = 0  # The progress of the newest checkpoint, also one still being written.
        # That of the last ones for which no other step would do. Any before them are whole.
        self.needed: deque[int] = deque(maxlen=2)
        self.folder: str | None = None

    @property
    def error(self) -> Exception | None:
        return self._writer.error

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy

    def lacks(self, state: TrainState) -> bool:
        return self._settings is not None and self.saved != state.position.progress

    def holds(self, state: TrainState) -> bool:
        failed = self.error or self.cut_short
        return self._settings is not None and not failed and not self.lacks(state)

    def save(self, state: TrainState, parallel: DataParallel, *, needed: bool) -> None:
        """All call this, with the same weights. Training waits only for the snapshot."""
        if self._settings is None:
            return
        label = self._take(state, parallel, spare=False)
        self.saved = state.position.progress
        self.needed += [self.saved] * needed
        if parallel.mesh.world.rank == 0 and label is not None and self.error is None:
            self._writer.submit(partial(self._write, label, self.snapshots.sparing))

    def keep_spare(self, state: TrainState, parallel: DataParallel, leaving: bool = False) -> bool:
        """All call this. False if there can be none."""
        if why := max(parallel.mesh.world.all_gather_object(state.why_unstorable(parallel))):
            self.snapshots.do_without(why)
            return False
        return self._take(state, parallel, spare=True, leaving=leaving) is not None

    def check(self) -> None:
        if self.cut_short is not None:
            raise GroupBrokenError(f"A save was cut short: {self.cut_short}")

    def store_record(self) -> None:
        """On worker 0, at the run's end, which need not bring a checkpoint."""
        with self._activity("waiting"):
            self._outbox.store()

    def wait(self) -> None:
        with self._activity("waiting"):
            self._writer.wait()

    def rest(self) -> None:
        """Between groups: wait also for what this worker does for the others."""
        self.wait()
        with self._activity("waiting"):
            self._scribes.wait()
            self.snapshots.wait()

    def survey(self, *, prune: bool = False) -> int:
        """Look at what other workers or calls have stored. Returns the newest one's progress."""
        self.wait()
        whole = self._writer.survey(prune=prune and self._settings is not None)
        self.folder = files_of(whole[-1]).name if whole else None
        return int(manifest_of(whole[-1])["progress"]) if whole else 0

    def settle(self, progress: int) -> None:
        """All workers have learnt what the storage holds."""
        self.saved = progress
        self.needed.clear()
        self.cut_short = None

    def folder_named(self, name: str) -> Files:
        return self._store.files / name

    def find(self) -> tuple[Files, CheckpointContents] | None:
        """The run's newest sound checkpoint, if it has any."""
        self.wait()
        with naming(self._run, "read"):
            if not self._run.exists(layout.RUN):
                raise ConfigError(
                    f"storage_path: worker 0 does not find the run {self._run}, which the driver "
                    "has made. Use a storage that all processes see alike."
                )
        damage = None
        for name in reversed(self._store.folders()):
            folder = self._store.files / name
            try:
                if is_finished(folder):
                    return folder, contents_of(open_checkpoint(folder))
            except CheckpointError as error:
                if not is_damage(error):
                    raise
                damage = damage or error
                self._writer.damaged.add(name)
                self._outbox.note(
                    f"{error}. Its files stay. Trying the checkpoint before it.", "WARNING"
                )
        if damage is not None:
            raise CheckpointError(
                f"{damage}, and the run has no sound checkpoint before it. Restore the file from "
                'a copy, or start over with if_exists="restart"'
            )
        return None

    def _take(
        self, state: TrainState, parallel: DataParallel, **options: bool
    ) -> staging.SnapshotId | None:
        self.wait()  # One snapshot in memory at a time.
        self.check()
        return self.snapshots.take(state, parallel, **options)

    def _write(self, label: staging.SnapshotId, spare: bool) -> None:
        try:
            # The steps before a checkpoint are never done again, so their record is stored first.
            self._outbox.store()
            with self._board.calls() as call:
                contents = staging.contents_of(call, label, {n: n for n in range(label.shelves)})

                def fill(folder: Files) -> Entries:
                    entries = self._scribes.write(call, label, contents, folder)
                    for rank in () if spare else range(label.shelves):
                        call(rank, "drop", label)
                    return entries

                self._announce(self._writer.write(fill, contents.about))
        except GroupBrokenError as error:
            self.cut_short = error

    def _announce(self, checkpoint: StoredCheckpoint) -> None:
        self.folder = files_of(checkpoint).name
        path = redact(checkpoint.path)
        self._outbox.announce(
            CheckpointSaved(step=checkpoint.step, epoch=checkpoint.epoch, path=path)
        )
