"""Brings the workers of a new group to one state: a survivor's, a checkpoint's or a fresh one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raytrainer.checkpoint.store import open_checkpoint
from raytrainer.control.agenda import Duty
from raytrainer.parallel.parallelism import Parallelism, take_first_model
from raytrainer.state import stored
from raytrainer.state.saving import Saver
from raytrainer.state.train_state import Captured, TrainState
from raytrainer.storage.files import Files
from raytrainer.training.faults import Faults
from raytrainer.training.hooks import Hooks


@dataclass
class Memory:
    """What a worker carries from its last group into the next."""

    workers: int = 0  # In that group; 0 if it has had no state yet.
    handover: Captured | None = None  # The whole state, gathered when the group parted on purpose.

    def progress(self, state: TrainState) -> int | None:
        return state.position.progress if self.workers and state.whole else None


class Standing(NamedTuple):
    """What a worker brings to a new group. The most advanced one has rank 0."""

    progress: int | None = None
    workers: int = 0
    handed_over: bool = False
    irreplaceable: bool = False  # Each worker held something that no other did.
    saved: int = 0  # The progress of the last save that it took part in.
    needed: Sequence[int] = ()  # See `Saver.needed`.


def why_go_back(standings: Sequence[Standing], in_storage: int) -> str | None:
    """Why the survivors' state is not enough to go on from, if it is not."""
    lead = standings[0]
    if lead.progress is None:
        return "No worker has the whole state"
    if not lead.handed_over and any(each.irreplaceable for each in standings):
        return "Part of the state was lost"
    if any(in_storage < wanted < lead.progress for each in standings for wanted in each.needed):
        return "A checkpoint was lost while it was being written"
    return None


@dataclass(kw_only=True)
class Joining:
    """Every worker makes the same calls."""

    state: TrainState
    parallel: Parallelism
    faults: Faults
    hooks: Hooks
    saver: Saver

    def compare(self, memory: Memory) -> list[Standing]:
        state, saver = self.state, self.saver
        saver.wait()  # It may have been worker 0 before.
        own = Standing(
            memory.progress(state),
            memory.workers,
            memory.handover is not None,
            state.feed.has_memory or not self.parallel.survives_loss,
            saver.saved,
            tuple(saver.needed),
        )
        return self.parallel.group.gather(own)

    def take_over(self, standings: Sequence[Standing], memory: Memory, in_storage: int) -> None:
        """Go on from the state of worker 0. Workers that have it already keep theirs."""
        state, group, lead = self.state, self.parallel.group, standings[0]
        current = [each.progress == lead.progress for each in standings]
        if lead.handed_over:
            captured = group.spread(memory.handover, 0)
            if current[group.rank] and self.parallel.survives_loss:
                state.take_shares(captured, self.parallel)
            else:
                self._restore(captured)
        else:
            if sum(current) < lead.workers and state.position.epoch_steps:
                state.position.partial = True
            if not all(current):
                captured = group.spread(
                    state.capture(self.parallel, current=current[group.rank]), 0
                )
                if not current[group.rank]:
                    self._restore(captured)
        if in_storage < max(each.saved for each in standings):  # Its writer did not live to finish.
            needed = any(lead.progress in each.needed for each in standings)
            state.agenda.owe(Duty.SAVE if needed else Duty.BACK_UP)
        state.take_bearings(self.parallel)
        self.saver.settle(in_storage)

    def start(self, source: Files | None, new_data: bool) -> None:
        """From the run's own checkpoint, else from `source`, else from the model as it is built."""
        state, group = self.state, self.parallel.group
        loaded: list[Captured | None] = [None]

        def load() -> tuple[int, bool]:
            loaded[0] = self.saver.load(state, group.size)
            if branch := loaded[0] is None and source is not None:
                assert source is not None
                checkpoint = open_checkpoint(source)
                loaded[0] = stored.decode(state, checkpoint, group.size, True, new_data)
            return self.saver.survey(), branch

        in_storage, branch = self.faults.on_first(load)
        self.saver.settle(in_storage)
        state.touched = True
        if (captured := group.spread(loaded.pop(), 0)) is None:
            take_first_model(group, state.model)
            state.start(self.parallel)
            self.hooks.start()
            return
        self._restore(captured)
        state.agenda.done(Duty.BACK_UP)
        if branch:  # Those were owed to the other run.
            state.agenda.done(Duty.TURN, Duty.SAVE, Duty.REPORT)

    def _restore(self, captured: Captured) -> None:
        self.state.touched = True
        self.state.restore(captured, self.parallel)
        self.hooks.start()
