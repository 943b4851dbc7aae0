"""Brings the workers of a new group to one state: the survivors', a saved one or a fresh one."""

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
    """What a worker carries from its last group into the next."""

    workers: int = 0  # In that group; 0 if it has had no state yet.
    handover: StateDict | None = None  # The whole state, gathered when the group parted on purpose.

    def progress(self, state: TrainState) -> int | None:
        return state.position.progress if self.workers and state.whole else None


class RankState(NamedTuple):
    """What a worker brings to a new group. The most advanced one has rank 0."""

    progress: int | None = None
    workers: int = 0
    handed_over: bool = False
    irreplaceable: bool = False  # Each worker held something that no other did.
    saved: int = 0  # The progress of the last save that it took part in.
    needed: Sequence[int] = ()  # See `CheckpointManager.required_saves`.
    shelves: Held = ()


class ReplicaFallback(NamedTuple):
    """A spare copy to go back to, and what the workers knew when they chose it."""

    spare: Replica
    standings: Sequence[RankState]
    in_storage: int


def why_go_back(standings: Sequence[RankState], in_storage: int) -> str | None:
    """Why the survivors' state is not enough to go on from, if it is not."""
    lead = standings[0]
    if lead.progress is None:
        return "No worker has the whole state"
    if not lead.handed_over and any(each.irreplaceable for each in standings):
        return "Part of the state was lost"
    if _skips_a_save(standings, in_storage, lead.progress):
        return "A checkpoint was lost while it was being written"
    return None


def fallback(standings: Sequence[RankState], in_storage: int) -> ReplicaFallback | None:
    """Where to go back to, unless it is the storage."""
    spare = newest_spare([each.shelves for each in standings])
    if spare is None or spare.label.progress < in_storage:
        return None
    skips = _skips_a_save(standings, in_storage, spare.label.progress)
    return None if skips else ReplicaFallback(spare, standings, in_storage)


def _skips_a_save(standings: Sequence[RankState], in_storage: int, progress: int) -> bool:
    return any(in_storage < wanted < progress for each in standings for wanted in each.needed)


class _Found(NamedTuple):
    """What worker 0 tells the others of the checkpoint to start from."""

    about: dict[str, Any]
    folder: str | None  # Among the run's own. Else it is the one to branch from.


@dataclass(kw_only=True)
class StateSync:
    """Every worker makes the same calls."""

    build: Components
    state: TrainState
    distributed_state: DistributedState
    board: PeerRpc
    parallel: DataParallel
    faults: ErrorSync
    hooks: CallbackRunner
    saver: CheckpointManager
    outbox: EventBuffer
    first: bool  # Of the call's generations. In a later one, the worker count is not a choice.

    def all_gather_rank_states(self, memory: CarriedState) -> list[RankState]:
        state, saver = self.state, self.saver
        saver.wait_until_idle()
        own = RankState(
            memory.progress(state),
            memory.workers,
            memory.handover is not None,
            self.distributed_state.has_rank_local_state or not self.parallel.survives_loss,
            saver.saved_progress,
            tuple(saver.required_saves),
            saver.staged,
        )
        return self.parallel.mesh.world.all_gather_object(own)

    def take_over(
        self, standings: Sequence[RankState], memory: CarriedState, in_storage: int
    ) -> None:
        """Go on from the state of worker 0. Workers that have it already keep theirs."""
        state, group, lead = self.state, self.parallel.mesh.world, standings[0]
        current = [each.progress == lead.progress for each in standings]
        if lead.handed_over:
            captured = group.broadcast_state(memory.handover, 0)
            # In a group of another size, `on_start` must make the workers' own states again.
            fits = workers_of(captured["worker_state"]) in (None, group.size)
            if current[group.rank] and self.parallel.survives_loss and fits:
                self.distributed_state.load_rank_local_parts(captured)
            else:
                self._restore(captured)
        else:
            if sum(current) < lead.workers and state.position.epoch_steps:
                state.position.partial = True
            if not all(current):
                captured = self.distributed_state.gather_state_dict(is_current=current[group.rank])
                captured = group.broadcast_state(captured, 0)
                if not current[group.rank]:
                    self._restore(captured)
        state.weights.base = group.broadcast_object(state.weights.base)
        self._settle(standings, in_storage)
        self.distributed_state.broadcast_uncounted_parts()

    def go_back(self, to: ReplicaFallback) -> None:
        """With a state that is as it was built."""
        with self.saver.open_replica(to.spare, reads=self._reads) as contents:
            self._load(
                contents, self.parallel.mesh.world.broadcast_object(contents and contents.about)
            )
        self._settle(to.standings, to.in_storage)

    def start(self, source: Files | None, new_data: bool) -> None:
        """From the run's own checkpoint, else from `source`, else from the model as it is built."""
        state, own = self.state, list[CheckpointContents]()
        self.saver.drop_staged()

        def find() -> tuple[int, _Found | None]:
            if (found := self.saver.open_newest()) is None and source is not None:
                found = source, contents_of(open_checkpoint(source))
            if found is None:
                return self.saver.scan_storage(), None
            folder, contents = found
            load.offer(self.board, folder)
            own.append(contents)
            name = None if folder is source else folder.name
            return self.saver.scan_storage(), _Found(contents.about, name)

        in_storage, found = self.faults.broadcast_result(find)
        self.saver.reset_to_stored(in_storage)
        if found is None:
            self._begin()
            return
        if self.parallel.spreads_state:
            self.board.all_gather_addresses()
        with self.board.calls() as call:
            contents = own.pop() if own else self._open(call, found, source)
            branch = found.folder is None
            self._load(contents, found.about, branch=branch, new_data=branch and new_data)
        state.agenda.mark_done(PendingAction.TIMED_SAVE)
        if branch:  # Those were owed to the other run.
            state.agenda.mark_done(
                PendingAction.LOOP_TURN, PendingAction.SAVE, PendingAction.REPORT
            )

    @property
    def _reads(self) -> bool:
        """Where all need the same, worker 0 reads for them."""
        return self.parallel.spreads_state or self.parallel.mesh.world.rank == 0

    def _open(self, call: Call, found: _Found, source: Files | None) -> CheckpointContents | None:
        folder = source if found.folder is None else self.saver.folder_named(found.folder)
        return load.open_on_any(call, folder, found.about) if folder and self._reads else None

    def _begin(self) -> None:
        state, build = self.state, self.build
        self._fill(needs_init=True)
        broadcast_model(self.parallel.mesh, state.sharding)
        if build.init.reads or state.sharding.needs_group:  # The weights have been replaced.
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
        state, group, captured = self.state, self.parallel.mesh.world, {}
        with self.faults.held():
            if contents is not None:
                adapts = self.build.job.accepts_changes and not branch
                captured = checkpoint_schema.decode(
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
                        state, captured, contents.where, group.size
                    )
        self.faults.sync_errors()
        self._fill(needs_init=bool(about["left_out"]))
        with self.faults.held():
            checkpoint_schema.check_base(
                state, about, contents.where if contents else "the checkpoint"
            )
        self.faults.sync_errors()
        if group.size > 1 and not self.parallel.spreads_state:
            captured = group.broadcast_state(all_read(captured), 0)
        self._restore(captured)

    def _fill(self, needs_init: bool) -> None:
        self.build.is_as_built = False
        self.build.place(self.parallel.mesh)
        if needs_init:
            self.build.init.read(self.state.sharding, verify=self.parallel.mesh.world.rank == 0)
        if (settings := self.build.job.plan.checkpoints) and settings.weights == "trainable":
            self.state.weights.base = load.all_reduce_signatures(self.state.sharding)

    def _settle(self, standings: Sequence[RankState], in_storage: int) -> None:
        if in_storage < max(each.saved for each in standings):  # Its writer did not live to finish.
            needed = any(self.state.position.progress in each.needed for each in standings)
            self.state.agenda.add(PendingAction.SAVE if needed else PendingAction.TIMED_SAVE)
        self.saver.reset_to_stored(in_storage)

    def _restore(self, captured: StateDict) -> None:
        self.build.is_as_built = False
        self.distributed_state.load_state_dict(captured)
        self.hooks.start()
