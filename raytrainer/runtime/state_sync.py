"""Brings a new generation's workers to one state: the survivors', a saved one or a fresh one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrainer.checkpoint.contents import CheckpointContents, contents_of
from raytrainer.checkpoint.manager import CheckpointManager
from raytrainer.checkpoint.peer_rpc import Call, PeerRpc
from raytrainer.checkpoint.replication import Held, Replica, newest_spare
from raytrainer.checkpoint.store import open_checkpoint
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.data_parallel import DataParallel, broadcast_model
from raytrainer.model import load
from raytrainer.model.build import all_read
from raytrainer.optim.container import ParameterStates
from raytrainer.runtime.builder import Components
from raytrainer.state import checkpoint_schema
from raytrainer.state.distributed_state import DistributedState
from raytrainer.state.train_state import StateDict, TrainState
from raytrainer.state.worker_state import workers_of
from raytrainer.storage.files import Files
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.callbacks import CallbackRunner
from raytrainer.train.errors import ErrorSync


@dataclass
class CarriedState:
    """Holds what a worker carries from its last generation into the next."""

    workers: int = 0  # That generation's size, or 0 if the worker has had no state yet.
    handover: StateDict | None = None  # The complete state, gathered before a planned regrouping.

    def progress(self, state: TrainState) -> int | None:
        """Return the progress of `state`, or None if it is unused or inconsistent."""
        return state.position.progress if self.workers and state.whole else None


class RankState(NamedTuple):
    """Describes the state that a worker brings to a new generation.

    The most advanced worker has rank 0.
    """

    progress: int | None = None
    workers: int = 0
    handed_over: bool = False
    irreplaceable: bool = False  # Each worker held something that no other did.
    saved: int = 0  # The progress of the last save that it took part in.
    needed: Sequence[int] = ()  # See `CheckpointManager.required_saves`.
    shelves: Held = ()  # The contents of its staging buffers.


class ReplicaFallback(NamedTuple):
    """Holds an in-memory replica to roll back to, and the facts on which it was chosen."""

    spare: Replica
    standings: Sequence[RankState]
    in_storage: int


def why_go_back(rank_states: Sequence[RankState], in_storage: int) -> str | None:
    """Return why training cannot continue from the survivors' state, or None if it can."""
    lead = rank_states[0]
    if lead.progress is None:
        return "No worker has a consistent state"
    if not lead.handed_over and any(rank_state.irreplaceable for rank_state in rank_states):
        return "Part of the state was lost"
    if _skips_a_save(rank_states, in_storage, lead.progress):
        return "A checkpoint was lost while it was being written"
    return None


def fallback(rank_states: Sequence[RankState], in_storage: int) -> ReplicaFallback | None:
    """Return the in-memory replica to roll back to, or None if the storage must be used."""
    replica = newest_spare([rank_state.shelves for rank_state in rank_states])
    if replica is None or replica.label.progress < in_storage:
        return None
    skips = _skips_a_save(rank_states, in_storage, replica.label.progress)
    return None if skips else ReplicaFallback(replica, rank_states, in_storage)


def _skips_a_save(rank_states: Sequence[RankState], in_storage: int, progress: int) -> bool:
    """Return whether continuing from `progress` would skip a required, unwritten checkpoint."""
    return any(
        in_storage < wanted < progress for rank_state in rank_states for wanted in rank_state.needed
    )


class _StartCheckpoint(NamedTuple):
    """Describes the checkpoint to start from, as rank 0 broadcasts it."""

    about: dict[str, Any]
    folder: str | None  # Its name in this run, or None for the checkpoint to branch from.


@dataclass(kw_only=True)
class StateSync:
    """Gives all ranks the same training state at the start of a generation.

    Its public methods are collectives.
    """

    build: Components
    state: TrainState
    distributed_state: DistributedState
    board: PeerRpc
    parallel: DataParallel
    faults: ErrorSync
    hooks: CallbackRunner
    saver: CheckpointManager
    outbox: EventBuffer
    first: bool  # In the call's first generation only, the user chose the worker count.

    def all_gather_rank_states(self, carried: CarriedState) -> list[RankState]:
        """Wait for any checkpoint being written, and return every rank's `RankState`."""
        state, checkpoint_manager = self.state, self.saver
        checkpoint_manager.wait_until_idle()
        local = RankState(
            carried.progress(state),
            carried.workers,
            carried.handover is not None,
            self.distributed_state.has_rank_local_state or not self.parallel.survives_loss,
            checkpoint_manager.saved_progress,
            tuple(checkpoint_manager.required_saves),
            checkpoint_manager.staged,
        )
        return self.parallel.mesh.world.all_gather_object(local)

    def take_over(
        self, rank_states: Sequence[RankState], carried: CarriedState, in_storage: int
    ) -> None:
        """Continue from rank 0's state. Ranks that have that state already keep theirs."""
        state, group, lead = self.state, self.parallel.mesh.world, rank_states[0]
        current = [rank_state.progress == lead.progress for rank_state in rank_states]
        if lead.handed_over:
            state_dict = group.broadcast_state(carried.handover, 0)
            # In a group of another size, `on_start` must make the workers' own states again.
            fits = workers_of(state_dict["worker_state"]) in (None, group.size)
            if current[group.rank] and self.parallel.survives_loss and fits:
                self.distributed_state.load_rank_local_parts(state_dict)
            else:
                self._restore(state_dict)
        else:
            if sum(current) < lead.workers and state.position.epoch_steps:
                state.position.partial = True
            if not all(current):
                state_dict = self.distributed_state.gather_state_dict(
                    is_current=current[group.rank]
                )
                state_dict = group.broadcast_state(state_dict, 0)
                if not current[group.rank]:
                    self._restore(state_dict)
        state.weights.base = group.broadcast_object(state.weights.base)
        self._reschedule_lost_save(rank_states, in_storage)
        self.distributed_state.broadcast_uncounted_parts()

    def go_back(self, replica_fallback: ReplicaFallback) -> None:
        """Load an in-memory replica into a state that is as it was built."""
        with self.saver.open_replica(replica_fallback.spare, reads=self._is_reader) as contents:
            self._load(
                contents, self.parallel.mesh.world.broadcast_object(contents and contents.about)
            )
        self._reschedule_lost_save(replica_fallback.standings, replica_fallback.in_storage)

    def start(self, source: Files | None, new_data: bool) -> None:
        """Load the run's newest checkpoint, else `source`, else start from the model as built."""
        state, local = self.state, list[CheckpointContents]()
        self.saver.drop_staged()

        def find() -> tuple[int, _StartCheckpoint | None]:
            if (checkpoint := self.saver.open_newest()) is None and source is not None:
                checkpoint = source, contents_of(open_checkpoint(source))
            if checkpoint is None:
                return self.saver.scan_storage(), None
            folder, contents = checkpoint
            load.offer(self.board, folder)
            local.append(contents)
            name = None if folder is source else folder.name
            return self.saver.scan_storage(), _StartCheckpoint(contents.about, name)

        in_storage, checkpoint = self.faults.broadcast_result(find)
        self.saver.reset_to_stored(in_storage)
        if checkpoint is None:
            self._start_fresh()
            return
        if self.parallel.spreads_state:
            self.board.all_gather_addresses()
        with self.board.calls() as call:
            contents = local.pop() if local else self._open_contents(call, checkpoint, source)
            branch = checkpoint.folder is None
            self._load(contents, checkpoint.about, branch=branch, new_data=branch and new_data)
        state.agenda.mark_done(PendingAction.TIMED_SAVE)
        if branch:  # These actions were pending for the other run.
            state.agenda.mark_done(
                PendingAction.LOOP_TURN, PendingAction.SAVE, PendingAction.REPORT
            )

    @property
    def _is_reader(self) -> bool:
        """Whether this rank reads the checkpoint. If all need the same data, only rank 0 does."""
        return self.parallel.spreads_state or self.parallel.mesh.world.rank == 0

    def _open_contents(
        self, call: Call, checkpoint: _StartCheckpoint, source: Files | None
    ) -> CheckpointContents | None:
        """Open the checkpoint that rank 0 has found, or return None if this rank reads nothing."""
        folder = source if checkpoint.folder is None else self.saver.folder_named(checkpoint.folder)
        return (
            load.open_on_any(call, folder, checkpoint.about) if folder and self._is_reader else None
        )

    def _start_fresh(self) -> None:
        """Initialize the model, broadcast it from rank 0, and run the `on_start` hooks."""
        state, components = self.state, self.build
        self._prepare_model(needs_init=True)
        broadcast_model(self.parallel.mesh, state.sharding)
        if components.init.reads or state.sharding.needs_group:  # The weights have been replaced.
            state.optimization.build()
        ParameterStates(state.optimization, self.parallel).disown()
        self.hooks.start()

    def _load(
        self,
        contents: CheckpointContents | None,
        about: Any,
        *,
        branch: bool = False,
        new_data: bool = False,
    ) -> None:
        """Decode a checkpoint or replica on the ranks that read it, and restore it on all."""
        state, group, state_dict = self.state, self.parallel.mesh.world, {}
        with self.faults.held():
            if contents is not None:
                adapts = self.build.job.accepts_changes and not branch
                state_dict = checkpoint_schema.decode(
                    state,
                    contents,
                    self.parallel.mesh.data.size,
                    self.outbox.warn,
                    branch,
                    new_data,
                    adapts,
                )
                if self.first:
                    checkpoint_schema.check_worker_state(
                        state, state_dict, contents.where, group.size
                    )
        self.faults.sync_errors()
        self._prepare_model(needs_init=bool(about["left_out"]))
        with self.faults.held():
            checkpoint_schema.check_base(
                state, about, contents.where if contents else "the checkpoint"
            )
        self.faults.sync_errors()
        if group.size > 1 and not self.parallel.spreads_state:
            state_dict = group.broadcast_state(all_read(state_dict), 0)
        self._restore(state_dict)

    def _prepare_model(self, needs_init: bool) -> None:
        """Place the model, load its `init` weights if needed, and fingerprint its frozen base."""
        self.build.is_as_built = False
        self.build.place(self.parallel.mesh)
        if needs_init:
            self.build.init.read(self.state.sharding, verify=self.parallel.mesh.world.rank == 0)
        if (settings := self.build.job.plan.checkpoints) and settings.weights == "trainable":
            self.state.weights.base = load.all_reduce_signatures(self.state.sharding)

    def _reschedule_lost_save(self, rank_states: Sequence[RankState], in_storage: int) -> None:
        """Reset the manager to what is in storage, and repeat a save that was not completed."""
        if in_storage < max(
            rank_state.saved for rank_state in rank_states
        ):  # A save's writer died.
            needed = any(
                self.state.position.progress in rank_state.needed for rank_state in rank_states
            )
            self.state.agenda.add(PendingAction.SAVE if needed else PendingAction.TIMED_SAVE)
        self.saver.reset_to_stored(in_storage)

    def _restore(self, state_dict: StateDict) -> None:
        """Load a state dict into the training state, and run the `on_start` hooks."""
        self.build.is_as_built = False
        self.distributed_state.load_state_dict(state_dict)
        self.hooks.start()
