"""One worker's life: built once, then seated in one generation after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from raytrainer.comm import default_group
from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.group import Group
from raytrainer.comm.switchboard import Switchboard
from raytrainer.devices.kinds import kind_of
from raytrainer.record.activity import Activity
from raytrainer.record.outbox import Outbox
from raytrainer.record.system import Reporter
from raytrainer.state.model import keeping_weights
from raytrainer.state.saving import Saver
from raytrainer.state.snapshots import Snapshots
from raytrainer.training.context import entered
from raytrainer.training.failure import FailedError, Failure
from raytrainer.training.faults import Faults, LeavingError
from raytrainer.training.link import WorkerLink
from raytrainer.training.meeting import RegroupError
from raytrainer.worker.build import Build
from raytrainer.worker.fitting import Fitting
from raytrainer.worker.inference import infer, take_weights
from raytrainer.worker.job import Finished, Generation, Job, Outcome, Regroup
from raytrainer.worker.joining import Memory
from raytrainer.worker.setup import Setup


class Worker:
    """`load` gives the job as the user handed it over, each time it is called.

    A `borrowed` model is the caller's own object, whose weights only a `fit` may change.
    """

    build: Build
    _faults: Faults
    _saver: Saver | None = None
    _unreported: Failure | None = None
    _half_filled = False  # The model was taking its weights, or is split for the last group.

    def __init__(
        self,
        load: Callable[[], Job],
        setup: Setup,
        device: torch.device,
        link: WorkerLink,
        activity: Activity,
        *,
        borrowed: bool = False,
    ) -> None:
        self._load, self._setup, self._device, self._borrowed = load, setup, device, borrowed
        self._link, self._activity, self._kind = link, activity, kind_of(device)
        self.outbox = Outbox(link.call, link.send)
        self.error: BaseException | None = None  # The exception behind this worker's `Failure`.
        self._process, self._built = contextlib.ExitStack(), contextlib.ExitStack()
        self._board = Switchboard()
        self._process.callback(self._board.close)

    def prepare(self, rank: int = 0) -> Failure | None:
        """Set the process up, and build the model, the data and the optimizer."""
        self.outbox.seat(rank, 0)
        try:
            self._process.enter_context(self._setup.applied(self._device, self._on_loader_death))
            self._build()
        except (Exception, SystemExit) as error:
            self.error = error
            return Failure.of(error, rank, 0, lost=self._kind.is_broken(error))
        return None

    def run(self, generation: Generation, group: Group) -> Outcome:
        self.outbox.seat(group.rank, generation.number)
        self._board.seat(group, generation.number)
        self._seat(group)
        try:
            group.connect()
            if self.build.lockstep:
                group.become_default(self._device)
            with self.build.sync_batch_norm():
                return (self._fit if self.build.state else self._infer)(generation, group)
        except RegroupError as regroup:
            return replace(self._regroup(None), parting=regroup.parting)
        except FailedError as failed:
            return self._failed(failed.failure)
        except GroupBrokenError as error:
            return self._part(group, error)
        except (Exception, SystemExit, LeavingError) as error:
            self._faults.hold(error)
            assert self._faults.failure is not None
            return self._part(group, GroupBrokenError(self._faults.failure.summary))
        finally:
            default_group.end()
            self.outbox.report = lambda: None

    def settle(self) -> None:
        """Wait until the checkpoint being written, and all events, have arrived."""
        if self._saver is not None:
            self._saver.rest()
        self.outbox.flush(seconds=20)

    def close(self) -> None:
        self.outbox.close()
        with self._process:
            self._built.close()

    def _build(self) -> None:
        self._built.close()
        if hasattr(self, "build") and self.build.state:
            self.build.state.let_go()
        self._memory, job, reach = Memory(), self._load(), self._link.reach
        self.build = Build(
            job, self._device, self.outbox, self._activity, self._built, reach, self._borrowed
        )

    def _seat(self, group: Group) -> None:
        self._faults = self.build.seat(group)
        self._faults.earlier = self._unreported

    def _fit(self, generation: Generation, group: Group) -> Finished:
        fitting = self._fitting(generation, group)
        if (to := fitting.take_over(self._memory)) is not True:
            if self.build.state and self.build.state.touched:
                self._build()
                self._seat(group)
                fitting = self._fitting(generation, group)
            fitting.start(to or None)
        reporter = Reporter(self._activity, str(self._device), self._kind.uuid)
        self.outbox.report = lambda: reporter.report(group.rank)
        finished = fitting.run(self._memory)
        if last := reporter.report(group.rank, now=True):
            self.outbox.put(last)
        return finished

    def _fitting(self, generation: Generation, group: Group) -> Fitting:
        job, link, outbox, activity = self.build.job, self._link, self.outbox, self._activity
        board = self._board
        assert job.files is not None
        if self._saver is None:
            run = link.reach(job.files)
            snapshots, settings = Snapshots(board, link.machine, outbox), job.plan.checkpoints
            self._saver = Saver(run, settings, link.guard, board, snapshots, outbox, activity)
        self._saver.snapshots.seat()
        return Fitting(
            self.build, generation, group, self._faults, self._saver, board, link, outbox, activity
        )

    def _infer(self, generation: Generation, group: Group) -> Finished:
        if self._half_filled:
            self._build()
            self._seat(group)
        build = self.build
        if (
            self._borrowed
            and build.job.learner.init is None
            and (build.job.start_from is not None or group.rank != 0)
        ):
            self._built.enter_context(keeping_weights(build.model))
            self._built.callback(build.sharding.close)  # First, so that they fit.
        build.connect_feeds(group, self._faults)
        evaluator = build.evaluator(group, self._faults, self._link, self._activity)
        with entered(build.context):
            self._half_filled = True
            take_weights(build, evaluator, self._board)
            self._half_filled = build.sharding.needs_group
            return infer(build, evaluator)

    def _part(self, group: Group, cause: GroupBrokenError) -> Outcome:
        """The workers have agreed on nothing."""
        own = None if (failure := self._faults.failure) is None or failure.echo else failure
        group.abort()
        if own is not None and not (self._faults.broke_up and self.build.state):
            return self._failed(own)
        try:
            with self._activity("computing"):
                self._kind.wait()  # Only a device that answers holds a state to go on from.
        except RuntimeError as error:
            self.error = error
            return own or Failure.of(error, group.rank, self.build.context.step, lost=True)
        self._unreported = self._unreported or own
        return replace(self._regroup(cause), failing=own is not None)

    def _regroup(self, cause: GroupBrokenError | None) -> Regroup:
        state = self.build.state
        if self._saver is not None:
            self._saver.rest()  # There may be no next generation to wait for it.
        return Regroup(
            progress=self._memory.progress(state) if state else None,
            steps=state.position.step if state and self._memory.workers else 0,
            broken=cause is not None,
            leaving=self._link.leaving,
            saved=bool(state and self._saver and self._saver.holds(state)),
            cause=str(cause or ""),
        )

    def _failed(self, failure: Failure) -> Failure:
        self.error = self._faults.error if failure == self._faults.failure else None
        return failure

    def _on_loader_death(self, error: Exception) -> None:
        if hasattr(self, "build"):
            self.build.inbox.fail(error)
        if self._activity.phase == "loading":  # Else it might wait for good for half a batch.
            raise error
