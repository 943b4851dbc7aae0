"""The state's way into a checkpoint, and back. Worker 0 keeps the folder in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.retention import Checkpoints
from raytrainer.checkpoint.store import (
    CheckpointStore,
    Entries,
    StoredCheckpoint,
    files_of,
    is_damage,
    is_finished,
    manifest_of,
    open_checkpoint,
)
from raytrainer.checkpoint.writer import BackgroundWriter
from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.switchboard import PeerRpc
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.parallel.parallelism import DataParallel
from raytrainer.record.activity import ActivityTimer
from raytrainer.record.events import CheckpointSaved
from raytrainer.record.outbox import EventBuffer
from raytrainer.redaction import redact
from raytrainer.state import shelves
from raytrainer.state.scribes import ShardWriter
from raytrainer.state.snapshots import Replicator
from raytrainer.state.train_state import TrainState
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming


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
        if parallel.group.rank == 0 and label is not None and self.error is None:
            self._writer.submit(partial(self._write, label, self.snapshots.sparing))

    def keep_spare(self, state: TrainState, parallel: DataParallel, leaving: bool = False) -> bool:
        """All call this. False if there can be none."""
        if why := max(parallel.group.gather(state.why_unstorable(parallel))):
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
    ) -> shelves.SnapshotId | None:
        self.wait()  # One snapshot in memory at a time.
        self.check()
        return self.snapshots.take(state, parallel, **options)

    def _write(self, label: shelves.SnapshotId, spare: bool) -> None:
        try:
            # The steps before a checkpoint are never done again, so their record is stored first.
            self._outbox.store()
            with self._board.calls() as call:
                contents = shelves.contents_of(call, label, {n: n for n in range(label.shelves)})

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
