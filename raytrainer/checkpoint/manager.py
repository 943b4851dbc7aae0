"""Saves checkpoints in the background, and opens the checkpoint or replica that a run resumes from.

A save goes through four stages, and training waits only for the first:

1. Stage: each rank copies its share of the training state into a buffer in host memory.
2. Write: a thread of rank 0 assigns the tensor files to the ranks, which write them. The ranks read
   each other's buffers by RPC, because collectives would collide with those of the training.
3. Commit: rank 0 writes the manifest, which makes the folder a checkpoint.
4. Prune: rank 0 removes the checkpoints that no rule in `Checkpoints.keep` selects.

The staged copy is called a snapshot. An in-memory replica is a snapshot with each buffer held by
two ranks. A generation is the set of workers between two changes of membership. `change_count` is a
counter that goes up with every change to the training state, and so tells which save is newer.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Protocol

from raytrainer.checkpoint import staging
from raytrainer.checkpoint.config import Checkpoints
from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.pruning import CheckpointPruner
from raytrainer.checkpoint.replication import HeldBuffers, Replica, Replicator
from raytrainer.checkpoint.shard_writer import ShardWriter
from raytrainer.checkpoint.staging import RankContents, SnapshotId, StagingBuffers
from raytrainer.checkpoint.store import (
    CheckpointStore,
    ManifestEntries,
    StoredCheckpoint,
    checkpoint_folder,
    is_damage,
    is_finished,
    manifest_of,
    open_checkpoint,
)
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.redaction import redact
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import CheckpointSaved
from raytrainer.tracking.timers import ActivityTimer


class Checkpointable(Protocol):
    """Describes what a `CheckpointManager` needs of the state that it saves."""

    @property
    def change_count(self) -> int:
        """Return a counter that goes up with every change to the training state."""

    @property
    def is_sharded(self) -> bool:
        """Return whether every rank holds a share of the state to save, and not only rank 0."""

    def why_unstorable(self) -> str:
        """Return why this rank's training state cannot be serialized, or "" if it can be."""

    def gather_checkpoint_contents(self) -> CheckpointContents:
        """Return this rank's share of a checkpoint's contents, which refers to the live tensors.

        This is a collective.
        """


class CheckpointManager:
    """Saves checkpoints, and replicas of the training state in other workers' memory.

    Only one save runs at a time. The manager stays in use when workers join or leave.

    Args:
        run: The run's folder.
        settings: The checkpoint settings, or None if the run keeps no checkpoints.
        guard: Raises if this worker has been replaced, and so may write nothing.
        peer_rpc: The connections to the other workers. Its group has all current workers.
        machine: A name that is equal on the workers that would be lost together.
    """

    def __init__(
        self,
        run: Files,
        settings: Checkpoints | None,
        guard: Callable[[], None],
        peer_rpc: PeerRpc,
        machine: str,
        event_buffer: EventBuffer,
        timer: ActivityTimer,
    ) -> None:
        self._run, self._settings, self._guard, self._peer_rpc = run, settings, guard, peer_rpc
        self._event_buffer, self._timer = event_buffer, timer
        self._store = CheckpointStore(run)
        self._buffers = StagingBuffers(peer_rpc)
        self._replicator = Replicator(peer_rpc, self._buffers, machine, event_buffer)
        self._shard_writer = ShardWriter(peer_rpc, self._store.files, guard)
        self._pruner = CheckpointPruner(self._store, settings.keep if settings else (), guard)
        self._writer_thread: threading.Thread | None = None
        self._snapshot_numbers = itertools.count()
        self.error: Exception | None = None  # Why a write has failed.
        # This is set if the loss of a worker has ended the last write.
        self.interruption: GroupBrokenError | None = None
        self.saved_change_count = 0  # That of the newest checkpoint, even while it is written.
        # The change counts of the last two saves with `is_required`. Earlier ones are complete.
        self.required_saves: deque[int] = deque(maxlen=2)
        self.newest_folder: str | None = None

    # Saving.

    def save(self, state: Checkpointable, *, is_required: bool) -> None:
        """Copy the training state to host memory, and write it as a checkpoint in the background.

        This is a collective, and the ranks' weights must already be in sync. Pass `is_required` if
        a later checkpoint could not replace this one, as at a new best value of a monitored metric.
        If a lost worker interrupts the write, recovery then knows that this very state must be
        saved again.
        """
        if self._settings is None:
            return
        snapshot = self._stage(state, as_replica=False)
        self.saved_change_count = state.change_count
        if is_required:
            self.required_saves.append(self.saved_change_count)
        if self._peer_rpc.group.rank == 0 and snapshot is not None and self.error is None:
            self._writer_thread = threading.Thread(
                target=self._write_in_background,
                args=(snapshot, self._replicator.is_active),
                name="raytrainer-writer",
                daemon=True,
            )
            self._writer_thread.start()

    def replicate(self, state: Checkpointable, leaving: bool = False) -> bool:
        """Back up each rank's state in another rank's memory, and return whether that worked.

        This is a collective. A rank that is about to leave the run passes `leaving`, and is then
        given no other rank's backup, if that can be avoided.
        """
        # A run with checkpoints has been refused already if its state cannot be stored.
        local_reason = "" if self._settings else state.why_unstorable()
        if reason := self._peer_rpc.group.all_reduce_object(local_reason, max):
            self._replicator.warn_no_replica(reason)
            return False
        return self._stage(state, as_replica=True, leaving=leaving) is not None

    def _stage(
        self, state: Checkpointable, *, as_replica: bool, leaving: bool = False
    ) -> SnapshotId | None:
        """Copy this rank's share of the training state to host memory, and return the copy's id.

        Training may then go on. With `as_replica` the copy is not for a checkpoint but for a backup
        in another rank's memory, and the result is None if there is too little memory for that.
        `leaving` says that this rank is about to leave the run, and so should hold no other rank's
        backup.
        """
        self.wait()  # Only one snapshot is in memory at a time.
        self.raise_if_interrupted()
        self._replicator.wait()
        world, generation = self._peer_rpc.group, self._peer_rpc.generation
        contents = RankContents(state.gather_checkpoint_contents())
        buffer_count = world.size if state.is_sharded else 1
        snapshot = SnapshotId(
            generation, next(self._snapshot_numbers), state.change_count, buffer_count
        )
        if as_replica or self._replicator.is_active or buffer_count > 1:
            is_staged = self._replicator.stage(
                snapshot, contents, as_replica=as_replica, leaving=leaving
            )
            return snapshot if is_staged else None
        self._buffers.clear()
        if world.rank == 0:
            self._buffers.put(snapshot, 0, contents)
        return snapshot

    def _write_in_background(self, snapshot: SnapshotId, is_replica: bool) -> None:
        """Write a checkpoint on the writer thread, and store any error for the training thread.

        `snapshot` identifies the host-memory copy of the training state to write. That copy is
        freed afterwards, unless it also serves as the backup against a lost worker (`is_replica`).
        """
        try:
            self._write(snapshot, is_replica)
        except GroupBrokenError as error:
            self.interruption = error
        except Exception as error:
            self.error = error

    def _write(self, snapshot: SnapshotId, is_replica: bool) -> None:
        """On rank 0, write `snapshot` as a checkpoint, and prune older checkpoints.

        `snapshot` identifies a copy of the training state in the ranks' host memory. That copy is
        freed once written, unless it also serves as the backup against a lost worker
        (`is_replica`).
        """
        owners = range(snapshot.buffer_count)
        with (
            _running(self._event_buffer.persist) as metrics_stored,
            self._peer_rpc.connect() as call,
        ):
            contents = staging.open_snapshot(call, snapshot, {rank: rank for rank in owners})

            def write_files(folder: Files) -> ManifestEntries:
                entries = self._shard_writer.write(call, snapshot, contents, folder)
                for rank in () if is_replica else owners:
                    call(rank, "drop", snapshot)
                # The steps before a checkpoint are never redone, so the commit waits for them.
                metrics_stored.result()
                return entries

            saved = self._store.write(
                write_files, contents.manifest, self._pruner.folders, self._guard
            )
        self._pruner.prune_after(saved)
        self.newest_folder = checkpoint_folder(saved).name
        self._event_buffer.announce(
            CheckpointSaved(step=saved.step, epoch=saved.epoch, path=redact(saved.path))
        )

    def flush_events(self) -> None:
        """On rank 0, wait until the run's metrics so far are in storage.

        Every save does this too. A run calls this at its end, since it may end without a save.
        """
        with self._timer("waiting"):
            self._event_buffer.persist()

    # Following a save.

    @property
    def is_writing(self) -> bool:
        """Return whether this rank is still writing a checkpoint in the background."""
        return self._writer_thread is not None and self._writer_thread.is_alive()

    def needs_save(self, change_count: int) -> bool:
        """Return whether checkpoints are enabled, and the state has changed since the last save.

        `change_count` is the current value of the counter of changes to the training state.
        """
        return self._settings is not None and self.saved_change_count != change_count

    def has_saved(self, change_count: int) -> bool:
        """Return whether the latest checkpoint, stored or being written, is of a given state.

        `change_count` identifies that state. It is a counter that goes up with every change to the
        training state. The answer is False if checkpoints are off or the last write has failed.
        """
        has_failed = self.error or self.interruption
        return (
            self._settings is not None
            and not has_failed
            and self.saved_change_count == change_count
        )

    def raise_if_interrupted(self) -> None:
        """Raise `GroupBrokenError` if a worker was lost while the last checkpoint was written."""
        if self.interruption is not None:
            raise GroupBrokenError(f"A save was cut short: {self.interruption}")

    def wait(self) -> None:
        """Wait until the checkpoint that this rank began to write is committed, or has failed."""
        with self._timer("waiting"):
            if self._writer_thread is not None:
                self._writer_thread.join()

    def wait_until_idle(self) -> None:
        """Wait until this worker has no checkpoint write or replica transfer in the background.

        This includes the files that it writes on behalf of rank 0. Call this before the workers
        form a new process group.
        """
        self.wait()
        with self._timer("waiting"):
            self._shard_writer.wait()
            self._replicator.wait()

    # Starting a generation.

    def begin_generation(self) -> None:
        """Reset the snapshot numbering and pause in-memory backups, after workers join or leave.

        Snapshots, the copies of the training state in host memory, are numbered from 0 again. Saves
        stop backing them up on a second rank until the next call of `replicate`.
        """
        self._snapshot_numbers = itertools.count()
        self._replicator.is_active = False

    def scan_storage(self, *, prune: bool = False) -> int:
        """On rank 0, list the stored checkpoints, and return the newest one's `change_count`, or 0.

        `change_count` is the counter of changes to the training state. With `prune`, the
        checkpoints that `Checkpoints.keep` does not select are removed.
        """
        self.wait()
        stored = self._pruner.scan(prune=prune and self._settings is not None)
        self.newest_folder = checkpoint_folder(stored[-1]).name if stored else None
        return int(manifest_of(stored[-1])["progress"]) if stored else 0

    def reset_to_stored(self, change_count: int) -> None:
        """Forget unfinished saves, and treat the newest stored checkpoint as the last save.

        `change_count` is the number of changes that the training state had undergone when that
        checkpoint was saved. Rank 0 gets the number from `scan_storage`, and must share it with all
        ranks before they call this method.
        """
        self.saved_change_count = change_count
        self.required_saves.clear()
        self.interruption = None

    def folder_named(self, name: str) -> Files:
        """Return the checkpoint folder `name`, under this worker's own path to the storage."""
        return self._store.files / name

    def find_newest(self, rejected: Mapping[str, CheckpointError]) -> StoredCheckpoint | None:
        """On rank 0, return the run's newest checkpoint that is not known to be damaged, if any.

        Its files have yet to be verified. If that fails, call this again with the error in
        `rejected`, under the name of the checkpoint's folder.

        Raises:
            CheckpointError: The run has checkpoints, and all of them are damaged.
        """
        self.wait()
        with wrap_storage_errors(self._run, "read"):
            if not self._run.exists(layout.RUN):
                raise ConfigError(
                    f"storage_path: worker 0 does not find the run {self._run}, which the driver "
                    "has made. Use a storage that all processes see alike."
                )
        damage = None
        for name in reversed(self._store.folders()):
            folder = self._store.files / name
            try:
                if name in rejected:
                    raise rejected[name]
                if is_finished(folder):
                    return open_checkpoint(folder)
            except CheckpointError as error:
                if not is_damage(error):
                    raise
                damage = damage or error
                if name not in self._pruner.damaged:
                    self._pruner.damaged.add(name)
                    self._event_buffer.note(
                        f"{error}. Its files stay. Trying the checkpoint before it.", "WARNING"
                    )
        if damage is not None:
            raise CheckpointError(
                f"{damage}, and the run has no sound checkpoint before it. Restore the file from "
                'a copy, or start over with if_exists="restart"'
            )
        return None

    @property
    def staged(self) -> HeldBuffers:
        """List the copies of ranks' training state that this worker holds in host memory.

        Each is given by its `SnapshotId` and the rank whose state it is.
        """
        return self._buffers.buffer_keys

    def drop_staged(self) -> None:
        """Free this worker's host-memory copies of its own and other ranks' training state."""
        self._buffers.clear()

    @contextlib.contextmanager
    def open_replica(self, replica: Replica, *, reads: bool) -> Iterator[CheckpointContents | None]:
        """Open the backup of the training state that the workers hold in memory.

        This is a collective. A rank that passes `reads` is given the contents, whose tensors are
        fetched by RPC when needed. The other ranks are given None.
        """
        self._peer_rpc.all_gather_addresses()
        with self._peer_rpc.connect() as call:
            yield staging.open_snapshot(call, replica.snapshot, replica.holders) if reads else None


@contextlib.contextmanager
def _running(function: Callable[[], None]) -> Iterator[Future[None]]:
    """Run `function` on a thread during the block, and yield its future.

    An executor would refuse the work if `fit` runs on a thread that outlives the main thread.
    """
    future = Future[None]()

    def run() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="raytrainer-writer", daemon=True)
    thread.start()
    try:
        yield future
    finally:
        thread.join()
