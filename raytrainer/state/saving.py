"""The state's way into a checkpoint, and back. Only worker 0 touches the storage."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from raytrainer.checkpoint.retention import Checkpoints
from raytrainer.checkpoint.store import (
    CheckpointStore,
    StoredCheckpoint,
    files_of,
    is_damage,
    is_finished,
    manifest_of,
    open_checkpoint,
)
from raytrainer.checkpoint.writer import Writer
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.record.events import CheckpointSaved
from raytrainer.record.outbox import Outbox
from raytrainer.record.system import Activity
from raytrainer.redaction import redact
from raytrainer.state import stored
from raytrainer.state.train_state import Captured, TrainState
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming


class Saver:
    """`guard` raises if this worker has been replaced, and so may write nothing."""

    def __init__(
        self,
        run: Files,
        settings: Checkpoints | None,
        guard: Callable[[], None],
        outbox: Outbox,
        activity: Activity,
    ) -> None:
        self._settings, self._outbox, self._activity = settings, outbox, activity
        self._run, self._store = run, CheckpointStore(run)
        self._writer = Writer(self._store, settings.keep if settings else (), guard)
        self.saved = 0  # The progress of the newest checkpoint, also one still being written.
        # That of the last ones for which no other step would do. Any before them are whole.
        self.needed: deque[int] = deque(maxlen=2)
        self.folder: str | None = None

    @property
    def error(self) -> Exception | None:
        return self._writer.error

    def lacks(self, state: TrainState) -> bool:
        return self._settings is not None and self.saved != state.position.progress

    def holds(self, state: TrainState) -> bool:
        return self._settings is not None and self.error is None and not self.lacks(state)

    def save(self, state: TrainState, parallel: Parallelism, *, needed: bool) -> None:
        """All call this, with the same weights. Training waits only for worker 0's copy."""
        if self._settings is None:
            return
        captured = state.capture(parallel)
        self.saved = state.position.progress
        self.needed += [self.saved] * needed
        if parallel.group.rank != 0:
            return
        self.wait()  # One copy in memory at a time.
        if self.error is None:
            contents, about = stored.encode(state, captured)
            # The steps before a checkpoint are never done again, so their record is stored first.
            self._writer.submit(contents, about, self._outbox.store, self._announce)

    def store_record(self) -> None:
        """On worker 0, at the run's end, which need not bring a checkpoint."""
        with self._activity("waiting"):
            self._outbox.store()

    def wait(self) -> None:
        with self._activity("waiting"):
            self._writer.wait()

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

    def load(self, state: TrainState, workers: int) -> Captured | None:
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
                    return stored.decode(state, open_checkpoint(folder), workers, branch=False)
            except CheckpointError as error:
                if not is_damage(error):
                    raise
                damage = damage or error
                self._writer.damaged.add(name)
                self._outbox.note(f"{error}. Trying the checkpoint before it.", "WARNING")
        if damage is not None:
            raise CheckpointError(
                f"{damage}, and the run has no sound checkpoint before it. Restore the file from "
                'a copy, or start over with if_exists="restart"'
            )
        return None

    def _announce(self, checkpoint: StoredCheckpoint) -> None:
        self.folder = files_of(checkpoint).name
        path = redact(checkpoint.path)
        self._outbox.announce(
            CheckpointSaved(step=checkpoint.step, epoch=checkpoint.epoch, path=path)
        )
