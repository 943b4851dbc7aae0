"""Gives all workers one training state, from surviving workers, a checkpoint or a fresh start.

This happens at the start of each generation, which is the set of workers between two changes of
membership. An in-memory replica is a snapshot, in a peer's memory, of the state that only one
worker holds. "Progress" is a counter that tells which of two states is further along, and
`in_storage` is the change count of the newest stored checkpoint.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from raytrainer.checkpoint.contents import CheckpointContents, files_to_read
from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import PeerCall, PeerRpc
from raytrainer.checkpoint.replication import HeldBuffers, Replica, find_newest_replica
from raytrainer.checkpoint.store import checkpoint_folder, manifest_of, open_checkpoint
from raytrainer.checkpoint.verification import Verdict, sync_verification
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.data_parallel import DataParallel, broadcast_model
from raytrainer.errors import CheckpointError
from raytrainer.model import load
from raytrainer.optim.parameter_states import ParameterStates
from raytrainer.runtime import imported_start
from raytrainer.runtime.builder import Components
from raytrainer.state import checkpoint_schema
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import StateDict, TrainState
from raytrainer.state.worker_state import saved_world_size
from raytrainer.storage.files import Files
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.error_sync import ErrorSync


@dataclass
class CarriedState:
    """Holds what a worker carries from one process group to the next when workers join or leave.

    That is the old group's size and, after a planned change, the training state of all its ranks.
    """

    workers: int = 0  # The old group's size, or 0 if the worker has not begun to train.
    handover: StateDict | None = None  # The complete state, gathered before a planned regrouping.

    def change_count(self, state: TrainState) -> int | None:
        """Return a count of the changes to `state`, such as optimizer steps.

        Workers compare these counts to find who has the newest training state. Returns None if this
        worker has not begun to train, or an interruption has left `state` inconsistent.
        """
        return state.progress.change_count if self.workers and state.is_consistent else None


class RankState(NamedTuple):
    """Summarizes the training state that one rank still holds after workers have joined or left.

    The ranks exchange these summaries to choose between continuing and rolling back. The worker
    with the newest state has rank 0.
    """

    change_count: int | None = None
    workers: int = 0
    handed_over: bool = False
    irreplaceable: bool = False  # Each worker held state that no other worker had.
    saved: int = 0  # The change count of the last save that this rank took part in.
    required_saves: Sequence[int] = ()  # See `CheckpointManager.required_saves`.
    staged: HeldBuffers = ()  # The snapshots in this rank's host memory.


class ReplicaFallback(NamedTuple):
    """Names the in-memory snapshot of the training state to roll back to after a worker is lost.

    `rank_states` and `in_storage` say what each rank holds and how new the last stored checkpoint
    is, so that a save that was lost with the worker can be scheduled again.
    """

    replica: Replica
    rank_states: Sequence[RankState]
    in_storage: int


def rollback_reason(rank_states: Sequence[RankState], in_storage: int) -> str | None:
    """Return why training must roll back after workers have joined or left, or None if not.

    With None, training continues from the state that the surviving workers hold in memory.
    """
    lead = rank_states[0]
    if lead.change_count is None:
        return "No worker has a consistent state"
    if not lead.handed_over and any(rank_state.irreplaceable for rank_state in rank_states):
        return "Part of the state was lost"
    if _skips_a_save(rank_states, in_storage, lead.change_count):
        return "A checkpoint was lost while it was being written"
    return None


def choose_replica(rank_states: Sequence[RankState], in_storage: int) -> ReplicaFallback | None:
    """Choose the snapshot in the workers' memory to roll back to after a worker is lost.

    Returns None if the newest stored checkpoint must be used instead: there is no snapshot, the
    snapshot is older, or resuming from it would skip a checkpoint that must still be written.
    `in_storage` counts the changes to the training state, such as optimizer steps, up to the newest
    stored checkpoint.
    """
    replica = find_newest_replica([rank_state.staged for rank_state in rank_states])
    if replica is None or replica.snapshot.change_count < in_storage:
        return None
    skips = _skips_a_save(rank_states, in_storage, replica.snapshot.change_count)
    return None if skips else ReplicaFallback(replica, rank_states, in_storage)


def _skips_a_save(rank_states: Sequence[RankState], in_storage: int, change_count: int) -> bool:
    """Return whether continuing from the state at `change_count` would lose a required checkpoint.

    A required checkpoint is one that no later one can replace, such as a new best. It is lost if
    its write was cut short and training continues from a later state. A change count is the number
    of changes, such as optimizer steps, made to a training state. `in_storage` is the change count
    of the newest stored checkpoint.
    """
    return any(
        in_storage < wanted < change_count
        for rank_state in rank_states
        for wanted in rank_state.required_saves
    )


class _StartCheckpoint(NamedTuple):
    """Describes the checkpoint to start from, as rank 0 broadcasts it."""

    manifest: dict[str, Any]
    folder: str | None  # Its name in this run, or None for the checkpoint to branch from.


@dataclass(kw_only=True)
class StateSync:
    """Gives all ranks the same training state, at the start and after workers join or leave.

    Its public methods are collectives.
    """

    components: Components
    state: TrainState
    distributed_state: DistributedState
    peer_rpc: PeerRpc
    parallel: DataParallel
    error_sync: ErrorSync
    callbacks: CallbackRunner
    checkpoint_manager: CheckpointManager
    event_buffer: EventBuffer
    first: bool  # In a fit's first generation only, the user chose the worker count.

    def all_gather_rank_states(self, carried: CarriedState) -> list[RankState]:
        """All-gather a `RankState`, a summary of the training state in memory, from every rank.

        This first waits for any checkpoint that is being written.
        """
        state, checkpoint_manager = self.state, self.checkpoint_manager
        checkpoint_manager.wait_until_idle()
        rank_state = RankState(
            carried.change_count(state),
            carried.workers,
            carried.handover is not None,
            self.distributed_state.has_rank_local_state or not self.parallel.survives_worker_loss,
            checkpoint_manager.saved_change_count,
            tuple(checkpoint_manager.required_saves),
            checkpoint_manager.staged,
        )
        return self.parallel.mesh.world.all_gather_object(rank_state)

    def resume_from_survivors(
        self, rank_states: Sequence[RankState], carried: CarriedState, in_storage: int
    ) -> None:
        """Give all ranks the training state in rank 0's memory, after workers have joined or left.

        Ranks that are as far along as rank 0 keep their own copy.
        """
        state, group, lead = self.state, self.parallel.mesh.world, rank_states[0]
        # A joining worker has no metrics of the steps so far, and may outlive all that have them.
        self.event_buffer.send_recent_steps()
        is_current = [rank_state.change_count == lead.change_count for rank_state in rank_states]
        if lead.handed_over:
            local_parts = self.distributed_state.broadcast_rank_local_parts(carried.handover)
            # In a group of another size, `on_start` must make the workers' own states again.
            fits_group = saved_world_size(local_parts["worker_state"]) in (None, group.size)
            can_keep = self.parallel.survives_worker_loss and fits_group
            keeps_own = can_keep and is_current[group.rank]
            if not (can_keep and all(is_current)):
                self._restore_from_rank_0(carried.handover, carried, is_needed=not keeps_own)
            if keeps_own:
                self.distributed_state.load_rank_local_parts(local_parts)
        else:
            if sum(is_current) < lead.workers and state.progress.epoch_steps:
                state.progress.has_lost_metric_state = True
            if not all(is_current):
                state_dict = self.distributed_state.gather_state_dict(
                    is_current=is_current[group.rank]
                )
                self._restore_from_rank_0(state_dict, carried, is_needed=not is_current[group.rank])
        state.weights.base_signatures = group.broadcast_object(state.weights.base_signatures)
        self._reschedule_lost_save(rank_states, in_storage)
        self.distributed_state.broadcast_uncounted_parts()

    def restore_replica(self, replica_fallback: ReplicaFallback) -> None:
        """Roll training back to a snapshot in the workers' memory, after a worker is lost.

        `replica_fallback` names the snapshot, which is loaded into a freshly built training state.
        """
        with self.checkpoint_manager.open_replica(
            replica_fallback.replica, reads=self._is_reader
        ) as contents:
            self._load(
                contents, self.parallel.mesh.world.broadcast_object(contents and contents.manifest)
            )
        self._reschedule_lost_save(replica_fallback.rank_states, replica_fallback.in_storage)

    def start(self, source: Files | None, new_data: bool) -> None:
        """Load the training state from the run's newest checkpoint, or initialize a new state.

        A run without a checkpoint of its own starts from `source`, if given, which is a
        checkpoint's folder or another trainer's file. `new_data` ignores its data position.
        """
        state, manager = self.state, self.checkpoint_manager
        manager.drop_staged()
        with self.peer_rpc.connect() as peer_call:
            imports = self.components.job.imports
            checkpoint, contents = self._open_newest(peer_call, None if imports else source)
            manager.reset_to_stored(self.error_sync.broadcast_result(manager.scan_storage))
            if checkpoint is None:
                if imports and source is not None:
                    self._start_imported(source, new_data)
                else:
                    self._start_fresh()
                return
            branch = checkpoint.folder is None
            self._load(contents, checkpoint.manifest, branch=branch, new_data=branch and new_data)
        state.pending_actions.mark_done(PendingAction.TIMED_SAVE)
        if branch:  # These actions were pending for the other run.
            state.pending_actions.mark_done(
                PendingAction.YIELD_TO_LOOP, PendingAction.SAVE, PendingAction.REPORT
            )

    @property
    def _is_reader(self) -> bool:
        """Whether this rank reads the checkpoint from storage.

        Every rank does if the optimizer state is sharded. Otherwise only rank 0 does.
        """
        return self.parallel.shards_optimizer_state or self.parallel.mesh.world.rank == 0

    def _open_newest(
        self, peer_call: PeerCall, source: Files | None
    ) -> tuple[_StartCheckpoint | None, CheckpointContents | None]:
        """Find and verify the run's newest undamaged checkpoint, or else `source`, and open it.

        The contents are None on a rank that reads nothing. Both results are None if there is no
        checkpoint to start from.
        """
        world, manager = self.parallel.mesh.world, self.checkpoint_manager
        rejected: dict[str, CheckpointError] = {}
        folder: Files | None = None
        contents: CheckpointContents | None = None

        def find() -> _StartCheckpoint | None:
            nonlocal folder
            if (found := manager.find_newest(rejected)) is None and source is not None:
                found = open_checkpoint(source)
            if found is None:
                return None
            folder = checkpoint_folder(found)
            load.serve_checkpoint(self.peer_rpc, folder)
            return _StartCheckpoint(manifest_of(found), None if folder is source else folder.name)

        def accept(checkpoint: _StartCheckpoint, verdict: Verdict) -> bool:
            nonlocal contents
            try:
                contents = load.open_served_checkpoint(
                    peer_call, verdict, checkpoint.manifest, str(folder)
                )
            except CheckpointError as error:
                if checkpoint.folder is None:
                    raise
                rejected[checkpoint.folder] = error
            return contents is not None

        while checkpoint := self.error_sync.broadcast_result(find):
            manifest, name = checkpoint
            if self.parallel.shards_optimizer_state:
                self.peer_rpc.all_gather_addresses()
            if world.rank != 0 and self._is_reader:
                folder = source if name is None else manager.folder_named(name)
            verdict = sync_verification(world, folder, manifest, files_to_read(manifest))
            if self.error_sync.broadcast_result(partial(accept, checkpoint, verdict)):
                if world.rank != 0 and self._is_reader:
                    contents = load.open_served_checkpoint(
                        peer_call, verdict, manifest, str(folder)
                    )
                break
        return checkpoint, contents

    def _start_fresh(self) -> None:
        """Initialize the model, broadcast it from rank 0, and run the `on_start` hooks."""
        state, components = self.state, self.components
        self._prepare_model(needs_init=True)
        broadcast_model(self.parallel.mesh, state.layout)
        # The optimizers are built again if the weights have been replaced.
        if components.initializer.reads_files or state.layout.needs_group:
            state.optimizers.build()
        ParameterStates(state.optimizers, self.parallel).drop_unowned()
        self.callbacks.start()

    def _start_imported(self, file: Files, new_data: bool) -> None:
        """Continue the training in another trainer's file, and run the `on_start` hooks."""
        state, world = self.state, self.parallel.mesh.world
        config, warn = self.components.job.config, self.event_buffer.warn
        read = partial(
            config.checkpoint_adapter.read_training, file, state.model, config.callbacks, warn
        )
        self.components.is_as_built = False
        imported = imported_start.sync_read(
            partial(read, new_data=new_data), file, state.layout, world, self.error_sync
        )
        self._prepare_model(needs_init=not imported.weights.is_complete)
        imported.weights.load_into(state.layout)
        broadcast_model(self.parallel.mesh, state.layout)
        state.optimizers.build()
        ParameterStates(state.optimizers, self.parallel).drop_unowned()
        with self.error_sync.capturing():
            imported_start.load_training(imported, state, self.parallel, str(file))
        self.error_sync.sync_errors()
        self.callbacks.start()

    def _load(
        self,
        contents: CheckpointContents | None,
        manifest: Any,
        *,
        branch: bool = False,
        new_data: bool = False,
    ) -> None:
        """Restore the training state on all ranks from a checkpoint or an in-memory snapshot.

        `contents` is None on a rank that reads nothing itself and gets the state from rank 0.
        `branch` means that the checkpoint is another run's. With `new_data`, the checkpoint's
        position in the training data is ignored.
        """
        state, group, state_dict = self.state, self.parallel.mesh.world, {}
        with self.error_sync.capturing():
            if contents is not None:
                adapts = self.components.job.accepts_changes and not branch
                state_dict = checkpoint_schema.decode(
                    state,
                    contents,
                    self.parallel.mesh.data.size,
                    self.event_buffer.warn,
                    branch,
                    new_data,
                    adapts,
                )
                if self.first:
                    checkpoint_schema.check_worker_state(
                        state, state_dict, contents.location, group.size
                    )
        self.error_sync.sync_errors()
        self._prepare_model(needs_init=bool(manifest["left_out"]))
        with self.error_sync.capturing():
            checkpoint_schema.check_base_weights(
                state, manifest, contents.location if contents else "the checkpoint"
            )
        self.error_sync.sync_errors()
        if group.size > 1 and not self.parallel.shards_optimizer_state:
            state_dict = self.distributed_state.broadcast_stored(state_dict)
        self._restore(state_dict)

    def _prepare_model(self, needs_init: bool) -> None:
        """Move the model to its device, and load the learner's `init` weights if `needs_init`.

        If checkpoints hold only the trainable weights, this also takes the parameters' checksums,
        by which a resume verifies the frozen weights.
        """
        self.components.is_as_built = False
        self.components.place_model(self.parallel.mesh)
        if needs_init:
            self.components.initializer.read(self.state.layout, self.parallel.mesh.world)
        if (settings := self.components.job.config.checkpoints) and settings.weights == "trainable":
            self.state.weights.base_signatures = load.all_reduce_signatures(self.state.layout)

    def _reschedule_lost_save(self, rank_states: Sequence[RankState], in_storage: int) -> None:
        """Schedule a new checkpoint if a worker died while writing the last one.

        `in_storage` says how far along the newest complete checkpoint is, as a count of changes to
        the training state. The `CheckpointManager` is told to treat that checkpoint as its last
        save.
        """
        # The writer of a checkpoint has died if storage is behind the last save.
        if in_storage < max(rank_state.saved for rank_state in rank_states):
            needed = any(
                self.state.progress.change_count in rank_state.required_saves
                for rank_state in rank_states
            )
            self.state.pending_actions.add(
                PendingAction.SAVE if needed else PendingAction.TIMED_SAVE
            )
        self.checkpoint_manager.reset_to_stored(in_storage)

    def _restore_from_rank_0(
        self, gathered: StateDict | None, carried: CarriedState, *, is_needed: bool
    ) -> None:
        """Broadcast rank 0's state dict `gathered`, and load it on the ranks where it `is_needed`.

        A worker whose own state could still be the newest, should rank 0 be lost during the
        broadcast, leaves that state intact until the broadcast is confirmed.
        """
        if overwrite := carried.change_count(self.state) is None:
            self.components.is_as_built, carried.handover = False, None
        received = self.distributed_state.broadcast_gathered(
            gathered, keep=is_needed, overwrite=overwrite
        )
        if is_needed:
            self._restore(received)

    def _restore(self, state_dict: StateDict) -> None:
        """Load a state dict into the training state, and run the `on_start` hooks."""
        self.components.is_as_built = False
        self.distributed_state.load_state_dict(state_dict)
        self.callbacks.start()
