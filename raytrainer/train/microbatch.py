"""One worker's own part of a step: from its window, through its work, to its ballot."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.step_status import RankStatus
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.state.train_state import TrainState
from raytrainer.state.transaction import StepTransaction
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train import lockstep
from raytrainer.train.consistency import ConsistencyChecker
from raytrainer.train.context import Context, UserRequests
from raytrainer.train.errors import ErrorSync
from raytrainer.train.forward_backward import ForwardBackward
from raytrainer.train.loss_planner import LossPlanner
from raytrainer.train.prefetch import BatchPrefetcher


@dataclass(kw_only=True)
class MicrobatchRunner:
    state: TrainState
    parallel: DataParallel
    faults: ErrorSync
    audit: ConsistencyChecker
    make_work: Callable[[], ForwardBackward]
    planner: LossPlanner | None  # None if each microbatch has a loss of its own.
    learner: Learner
    context: Context
    inbox: UserRequests
    activity: ActivityTimer
    outbox: EventBuffer
    skip_steps: Collection[int]

    def __post_init__(self) -> None:
        self._reader = BatchPrefetcher(self._open, self.context.device, self.activity)
        self._window: StepBatch | None = None
        self.work, self._gathers = self.make_work(), False

    def seek(self) -> None:
        """Before the run counts as started, so that other data leaves no trace. All call this."""
        state, at = self.state, self.state.position
        self._follow_plans()
        start = 0 if at.trained else at.batches
        if (start or (at.step and state.feed.source)) and not state.agenda.calendar.limit(at):
            with self.faults.held():
                state.feed.seek(at.epoch + at.trained, start, self._cut())
            self.faults.agree()

    def lay_out(self) -> None:
        """At the start, and when the trained parameters have changed. All workers call this."""
        if self.work.largest:  # Only another rank asked for it, so this one has run its step.
            self.reload()
        try:
            self.state.ever_trained.update(self.parallel.lay_out())
            if self.work.lockstep:
                lockstep.check_feed(self.state.feed, self._cut())
        except ConfigError as error:  # On all alike.
            self.faults.hold(error)
            self.faults.agree()

    def compute(self, phase: int, transaction: StepTransaction, meet: bool) -> RankStatus:
        """It raises nothing of the user's, since the others await its vote."""
        if self.work.flags & flags.REPLAN:  # As the last attempt has left them.
            self._follow_plans()
        at, work, context = self.state.position, self.work, self.context
        context.epoch, context.step, context.split = at.epoch + 1, at.step + 1, "train"
        self.parallel.begin(phase)
        work.begin(phase)
        self._window = work.window = window = self._read()
        self.audit.see(window)
        pieces = window.microbatches if window and context.step not in self.skip_steps else []
        if self.planner is not None:
            self.planner.prepare(work, pieces, self._reader.on_device)
        pieces = self._agreed(pieces)
        with work.normalising(pieces):
            work.run(pieces, self._reader.on_device, transaction)
        work.is_replanning = False
        work.forward.generators.restore()
        self._reader.load_ahead()
        self.faults.serve()
        found = work.flags | (flags.RESHAPED if transaction.reshaped else 0)
        found |= flags.LOGGED if work.logged else 0
        if window is not None:
            found |= flags.DATA | (flags.LAST if window.last else 0)
        found |= flags.HALT if self.faults.failure else flags.MEET if meet or self.inbox.stop else 0
        mark = window.fingerprint if window else 0
        return RankStatus(found, samples=work.samples, fingerprint=mark)

    def advance(self) -> None:
        """The window has been used."""
        window, at = self._window, self.state.position
        batches = window.batches if window else self.learner.grad_accumulation
        at.batches += batches
        self.state.feed.advance(batches)
        self._window = None
        self._reader.advance()
        if self.work.least > 1:
            self.work.least = 1
            self.close()

    def shrink(self, phase: int) -> None:
        """After some worker ran out of memory. All call this."""
        self.parallel.begin(phase)
        largest = max(self.parallel.mesh.world.all_gather_object(self.work.largest))
        self.close()
        with self.faults.held():
            self.state.piece_size.halve(largest, self.state.feed.sliceable)

    def reload(self) -> None:
        """Before a step is redone: it may have changed its pieces in place."""
        self.close()

    def computed(self) -> None:
        """All ranks have done their part of a phase."""
        if self.planner is not None:
            self.planner.describe(self.work)

    def replan(self) -> None:
        """After a loss that did not fit the plan for the global batch. All call this."""
        self.work.is_replanning = True
        self.reload()

    def slow_down(self) -> None:
        """After a weight that was read too late, or a kernel that `rigor` refused."""
        self.work.waits = True
        self.reload()

    def widen(self) -> None:
        """After torch refused some worker's piece of one sample. It holds for this step."""
        self.work.least = 2
        self.close()

    def close(self) -> None:
        """Let go of the data. It is opened again, at the position, when it is needed."""
        self._window = None
        self._reader.reset()

    def _follow_plans(self) -> None:
        """Go over to gathering, once a plan asks for it."""
        if self.planner is not None and self.state.loss_plans.gathers != self._gathers:
            self._gathers, least = self.state.loss_plans.gathers, self.work.least
            self.work = self.make_work()
            self.work.least = least
            self.reload()

    def _read(self) -> StepBatch | None:
        if self.faults.failure or (self.inbox.stop and not self.state.phases.done):
            self.work.flags = flags.HALT
        elif not self.parallel.is_laid_out:
            self.work.flags = flags.RELAYOUT
        else:
            try:
                return self._reader.current()
            except Exception as error:
                self.faults.hold(error)  # No worker is in the step's own collectives yet.
        return None

    def _agreed(self, pieces: list[Microbatch]) -> list[Microbatch]:
        """Under lockstep, none unless all workers go on, with equally many."""
        if not self.work.lockstep:
            return pieces
        pieces, name = [piece for piece in pieces if piece.samples], self.state.feed.name
        with self.faults.held():
            halt = self.work.is_stopped
            if not lockstep.agree(self.parallel.mesh.world, name, halt, pieces, self.outbox):
                return pieces
        return []

    def _cut(self) -> BatchSplitter:
        cut, at = self.work.cut(), self.state.position
        unused = {at.batches + (step - at.step - 1) * cut.batches for step in self.skip_steps}
        return replace(cut, unused=frozenset(unused), unsplit=self._gathers)

    def _open(self) -> Iterator[StepBatch]:
        state, at = self.state, self.state.position
        return state.feed.read(at.epoch, at.batches, self._cut())
