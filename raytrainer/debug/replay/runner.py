"""`Trainer.replay`: any step of a run, rebuilt from a checkpoint and the position."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from raytrainer.checkpoint.store import manifest_of
from raytrainer.config import TrainerConfig, fit_job
from raytrainer.control.pending_actions import Every
from raytrainer.data.factory import check_data
from raytrainer.data.loader import Microbatch
from raytrainer.data.shards import Shards
from raytrainer.debug.isolation import own_copies, rewinding
from raytrainer.debug.replay.forward_backward import ReplayForwardBackward
from raytrainer.debug.replay.recorded_step import FidelityChecker, RecordedStep, ReplayStart
from raytrainer.debug.replay.worker import ReplayWorker
from raytrainer.distributed.step_status import RankStatus
from raytrainer.distributed.strategy import Strategy
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.learner import Learner, phases_of
from raytrainer.run import Run, folder_of
from raytrainer.runtime.job import Job
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.state.transaction import StepTransaction
from raytrainer.train.errors import is_out_of_memory
from raytrainer.train.grad_cache import GradCache
from raytrainer.utils import validation
from raytrainer.utils.device import accelerator_for, choose_device
from raytrainer.utils.machine import free_memory
from raytrainer.utils.pytree import copy_batch


@dataclass
class ReplayedMicrobatch:
    """`loss` is `None` if the step left it out. Under `encode` it is that of the whole batch."""

    batch: Any = field(repr=False)
    rank: int
    loss: float | None
    indices: Any = field(repr=False)


class Replay:
    """
    Attributes:
        model: As it was before the step.
        pieces: What each worker computed, in the order of their ranks.
        loss: The step's, as it was computed here.
        recorded_loss: The run's, or `None` if it failed in this step.
        warnings: Why this is not the step that the run took. It is empty if the losses agree.
    """

    def __init__(
        self,
        rerun: ReplayWorker,
        work: ReplayForwardBackward,
        pieces: list[Microbatch],
        judge: FidelityChecker,
    ) -> None:
        self._rerun, self._work, self._pieces = rerun, work, pieces
        self.model: nn.Module = rerun.model
        self.pieces = [
            ReplayedMicrobatch(p.batch, p.origin.rank, None, p.origin.indices) for p in pieces
        ]
        self.loss = self._take_losses()
        self.recorded_loss = judge.conclude(self.loss)
        self.warnings = judge.warnings

    def __repr__(self) -> str:
        losses = f"loss={self.loss}, recorded_loss={self.recorded_loss}"
        return f"Replay(step {self._work.past.step}, {losses}, {len(self.pieces)} pieces)"

    def run(self) -> float:
        """Do the forward and backward passes again, under the same seeds, and return the loss.

        The parameters then have the step's gradient, unclipped. Nothing is updated.
        """
        work, state, parallel = self._work, self._work.state, self._work.parallel
        batches = (copy_batch(piece.batch) for piece in self.pieces)
        pieces = [p._replace(batch=batch) for p, batch in zip(self._pieces, batches, strict=True)]
        work.faults = self._rerun.seat_alone()
        deterministic = self._rerun.job.plan.deterministic
        with self._rerun.running(), StepTransaction(state, deterministic) as transaction:
            parallel.begin(work.goal)
            work.begin(work.goal)
            with work.normalising(pieces):
                work.compute(pieces, list.__getitem__, transaction)
            work.faults.sync_errors()
            vote = parallel.all_reduce_status(RankStatus(samples=work.samples), state.buffers)
            parallel.skip(parallel.all_reduce_gradients(vote, state.phases.guards[work.goal].scale))
        self.loss = self._take_losses()
        return self.loss

    def _take_losses(self) -> float:
        noted, key = self._work.losses, "of" if isinstance(self._work, GradCache) else "number"
        losses = {getattr(piece, key): loss for piece, loss, _ in noted}
        for shown, piece in zip(self.pieces, self._pieces, strict=True):
            shown.loss = losses.get(getattr(piece, key))
        weight = math.fsum(weight for *_, weight in noted)
        return sum(loss * weight for _, loss, weight in noted) / weight if weight else math.nan


def replay(
    settings: TrainerConfig, run: Run, learner: Learner, train: Any, step: int, phase: str | None
) -> Replay:
    validation.check_integer("step", step)
    check_data("train", train)
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    past = RecordedStep(run, step := int(step), learner.micro_batch_size)
    goal, start = _phase(learner, step, phase), past.start()
    device = choose_device(settings.device)
    if accelerator_for(device).on_host:
        _check_memory(past)
    job = _job(settings, learner, train, past, start)
    judge = FidelityChecker(settings, learner, train, past, start, phases_of(learner)[goal].name)
    setup = ProcessSetup.of_driver(settings.threads, settings.deterministic, device)
    timed = settings.validate_every.seconds is not None and "valid" in job.data
    try:
        with rewinding(train), contextlib.ExitStack() as undo:
            own, callbacks = own_copies(job.learner, job.plan.callbacks, undo)
            job = replace(job, learner=own, plan=replace(job.plan, callbacks=callbacks))
            rerun = ReplayWorker(job, past, start, goal, setup, device, judge.hear, timed=timed)
            arrived = rerun.arrive()
    except (TrainingError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error.__cause__ or error):
            raise _too_large(past, f"it ran out of memory on {device}") from error
        raise
    return Replay(rerun, arrived.work, arrived.pieces, judge)


def _phase(learner: Learner, step: int, name: str | None) -> int:
    due = {each.name: n for n, each in enumerate(phases_of(learner)) if not step % each.every}
    if name is None:
        return min(due.values())
    if not learner.phases or not isinstance(name, str) or name not in due:
        ran = f"the phases {', '.join(map(repr, due))}" if learner.phases else "no named phase"
        validation.refuse("phase", name, f"step {step:,} ran {ran}")
    return due[name]


def _job(
    settings: TrainerConfig,
    learner: Learner,
    train: Any,
    past: RecordedStep,
    start: ReplayStart | None,
) -> Job:
    seed = past.about.get("settings", {}).get("seed", settings.seed)
    if seed != settings.seed:
        validation.refuse("seed", settings.seed, f"the run {past.run.name!r} had seed={seed}")
    validated = any(name.startswith("valid/") for row in past.history.values() for name in row)
    job = fit_job(settings, learner, train, Shards(lambda shard: ()), None)
    timed = settings.validate_every.seconds is not None  # `ReplayWorker` then goes by the record.
    plan = replace(
        job.plan,
        strategy=job.plan.strategy if isinstance(job.plan.strategy, Strategy) else "ddp",
        validate_every=Every(epochs=1) if timed else job.plan.validate_every,
        early_stopping=None,
        watched={},
        skip_steps=job.plan.skip_steps - {past.step},
        profile=None,
    )
    branch = start if start and start.branch else None
    return replace(
        job,
        plan=plan,
        learner=replace(learner, micro_batch_size=None),  # The record knows it for each step.
        data=job.data if validated else {"train": train},
        files=folder_of(past.run),
        start_from=branch and branch.folder,
        new_data=bool(branch and branch.new_data),
    )


def _check_memory(past: RecordedStep) -> None:
    """The system would end the caller's process. Both guesses are on the low side."""
    about, kept = past.live.about, past.run.checkpoints
    needed = 2 * (about.get("parameters", 0) + about.get("trainable", 0))
    if kept:
        needed = max(needed, sum(each["size"] for each in manifest_of(kept[-1])["files"].values()))
    if needed > (free := free_memory()):
        why = f"its state takes {needed / 1e9:,.1f} GB or more, and {free / 1e9:,.1f} GB are free"
        raise _too_large(past, why)


def _too_large(past: RecordedStep, why: str) -> ConfigError:
    return ConfigError(
        f"The model of the run {past.run.name!r} is too large to replay in one process: {why}"
    )
