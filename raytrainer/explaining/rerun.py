"""A worker that goes over a run's steps again, in the caller's process, and stores nothing."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from raytrainer.checkpoint.contents import Contents
from raytrainer.comm import default_group
from raytrainer.comm.group import Group
from raytrainer.comm.switchboard import Switchboard
from raytrainer.control.agenda import Calendar, Place
from raytrainer.control.coordinator import Request, Verdict
from raytrainer.data.feed import Feed
from raytrainer.data.kinds import make_feed
from raytrainer.data.source import Care
from raytrainer.errors import ConfigError
from raytrainer.explaining.crowd import Crowd
from raytrainer.explaining.interleaving import InterleavedBatchNorm
from raytrainer.explaining.past import Past, Start
from raytrainer.explaining.rank_states import RankStates
from raytrainer.explaining.retracing import RETRACING, ArrivedError, Noting
from raytrainer.metrics.tally import Computed
from raytrainer.record import events as ev
from raytrainer.record.activity import Activity
from raytrainer.record.outbox import Outbox
from raytrainer.record.recorder import Delivery
from raytrainer.state.model import all_read
from raytrainer.state.saving import Saver
from raytrainer.state.snapshots import Snapshots
from raytrainer.storage.files import Files
from raytrainer.training.context import entered
from raytrainer.training.encoding import Encoding
from raytrainer.training.evaluation import Evaluator
from raytrainer.training.failure import FailedError
from raytrainer.training.faults import Faults, LeavingError
from raytrainer.training.work import Work
from raytrainer.worker.build import Build
from raytrainer.worker.fitting import Fitting
from raytrainer.worker.job import Generation, Job
from raytrainer.worker.joining import Memory
from raytrainer.worker.setup import Setup


class Rerun(Build):
    """It is its own link: the steps go to `hear`, and no stop is granted, since the run went on.

    `timed`: the clock decided when the run validated.
    """

    call, machine, meet, leaving, trace = "replay", "", False, False, None
    _worker_state_class = RankStates

    def __init__(
        self,
        job: Job,
        past: Past,
        start: Start | None,
        phase: int,
        setup: Setup,
        device: torch.device,
        hear: Callable[[Sequence[ev.Event]], None],
        *,
        timed: bool,
    ) -> None:
        self._past, self._start, self._phase, self._hear = past, start, phase, hear
        self._setup, self._device, self._activity = setup, device, Activity()
        self._lasting = contextlib.ExitStack()  # What the model needs for as long as it is used.
        self._scratch = contextlib.ExitStack()  # What only the way there needs.
        outbox = Outbox(self.call, self.send)
        try:
            with setup.applied(device, lambda error: None):
                super().__init__(
                    job, device, outbox, self._activity, self._lasting, self.reach, borrowed=True
                )
        except BaseException:
            outbox.close()
            raise
        assert self.state is not None
        self.forward = Noting(job.learner, self.sharding, self.context, self.inbox)
        self._lasting.callback(self.forward.generators.restore)
        self.forward.states = cast(RankStates, self.worker_state)
        if timed:
            steps = frozenset(step for step in past.history if self._validated(step))
            self.state.agenda.calendar = _Timed(**vars(self.state.agenda.calendar), steps=steps)

    def arrive(self) -> ArrivedError:
        """Train up to the step, and compute it."""
        job, start, group, outbox = self.job, self._start, Group(), self._outbox
        assert job.files is not None
        with contextlib.ExitStack() as undo:
            undo.callback(outbox.close)
            undo.callback(outbox.flush)
            undo.enter_context(self._scratch)
            undo.callback(self._crowd.close)
            undo.callback((board := Switchboard()).close)
            self._refuse_the_impossible()
            board.seat(group, 0)
            saver = _Source(start, job.files, board, outbox, self._activity)
            generation, faults = Generation(first=False, announce=False), self.seat_alone()
            fitting = Fitting(
                self, generation, group, faults, saver, board, self, outbox, self._activity
            )
            with self.running():
                try:
                    fitting.start(None)
                    ended = fitting.run(Memory())
                except ArrivedError as arrived:
                    return arrived.with_traceback(None)
        raise ConfigError(
            f"With these settings and this data the run ends after step {ended.steps:,} "
            f"({ended.stop.reason}), before step {self._past.step:,}"
        )

    def seat_alone(self) -> Faults:
        """It forgets any earlier error."""
        self._faults = self.seat(Group())
        self.context.world_size = self._cutting().workers
        return self._faults

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the user's code. Its errors come out as those of `fit` do."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._setup.applied(self._device, self.inbox.fail))
            undo.enter_context(entered(self.context))
            undo.enter_context(self.sync_batch_norm())
            if self.lockstep and not dist.is_initialized():
                Group().become_default(self._device)
                undo.callback(default_group.end)
            try:
                yield
            except (FailedError, LeavingError):
                assert self._faults.failure is not None
                raise self._faults.failure.error(self._faults.error) from self._faults.error

    def feed(self, name: str, care: Care) -> Feed:
        first, data = super().feed(name, care), self.job.data[name]
        if name != "train":
            return first
        copies: Callable[[], tuple[Any, Any]] | None = None
        if first.own_split and self._past.most_workers(1) > 1:
            folder = self._scratch.enter_context(tempfile.TemporaryDirectory())
            # Each worker had its own. Under a launcher, there may be no Ray and no way to pickle.
            with contextlib.suppress(ConfigError, ImportError):
                from raytrainer.cluster.payload import copier

                copies = copier(None, data, {name: data}, folder)

        def another() -> Feed:
            return make_feed(name, copies()[1] if copies else data, self.job.plan.seed, True, care)

        saved = self._start.contents.state if self._start and not self._start.new_data else {}
        self._crowd = Crowd(first, another, self._cutting, all_read(saved.get("bookmarks", {})))
        return self._crowd

    def global_batch_norm(self, **parts: Any) -> InterleavedBatchNorm:
        parts["feed"] = self._crowd.first
        return InterleavedBatchNorm(
            **parts,
            workers=lambda: self._cutting().workers,
            context=self.context,
            inbox=self.inbox,
            states=cast(RankStates, self.worker_state),
        )

    def work(self, **parts: Any) -> Work:
        own: dict[str, Any] = {"crowd": self._crowd, "past": self._past, "goal": self._phase}
        gathers = issubclass(self.kind_of_work(), Encoding)
        return super().work(**parts, **own, apart=not (gathers or self.job.plan.deterministic))

    def kind_of_work(self) -> type[Work]:
        return RETRACING[super().kind_of_work()]

    def evaluator(self, *arguments: Any, **options: Any) -> Evaluator:
        """Schedulers and callbacks get the validations' recorded values."""
        return cast(Evaluator, _Recalling(lambda: self._validated(self.context.step)))

    def verdict(self, requests: Sequence[Request]) -> Verdict:
        self.inbox.stop = None
        return Verdict(save=any(request.save for request in requests))

    def send(self, delivery: Delivery) -> str:
        if delivery.token is not None:
            self._hear(delivery.events)
        return self.call

    def reach(self, files: Files) -> Files:
        return files

    def alarm(self) -> None:
        """There is nobody to tell."""

    def guard(self) -> None:
        raise ConfigError("A replay stores nothing")

    def report(self, paused: ev.Paused) -> None:
        """Nobody judges it."""

    def _cutting(self) -> ev.Cutting:
        assert self.state is not None
        return self._past.cutting(self.state.position.step + 1)

    def _validated(self, step: int) -> dict[str, Any]:
        row = self._past.history.get(step, {})
        return {name: value for name, value in row.items() if name.startswith("valid/")}

    def _refuse_the_impossible(self) -> None:
        past, first = self._past, self._start.step + 1 if self._start else 1
        workers = past.most_workers(first)
        if workers > 1 and self.lockstep:
            why = f"its step uses collectives, which need all of the run's {workers} workers"
        elif workers > 1 and not (self.state and self.state.strategy.shares_gradients):
            why = f"under its strategy, each of its {workers} workers had weights of its own"
        else:
            return
        raise ConfigError(f"The run {past.run.name!r} cannot be replayed in one process: {why}")


class _Source(Saver):
    """It finds the chosen checkpoint, and saves none."""

    def __init__(
        self, start: Start | None, run: Files, board: Switchboard, outbox: Outbox, busy: Activity
    ) -> None:
        super().__init__(run, None, lambda: None, board, Snapshots(board, "", outbox), outbox, busy)
        self._start = start

    def find(self) -> tuple[Files, Contents] | None:
        return self._start and (self._start.folder, self._start.contents)


@dataclass
class _Recalling:
    values: Callable[[], dict[str, Any]]
    sets: Sequence[str] = ()

    def measure(self, *arguments: Any) -> Computed:
        return Computed(self.values(), {})


@dataclass(frozen=True, kw_only=True)
class _Timed(Calendar):
    steps: frozenset[int]

    def validates(self, at: Place) -> bool:
        return at.step in self.steps
