"""Implements `Trainer.replay`, which rebuilds any step of a run from an earlier checkpoint."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from raytrainer.checkpoint.store import manifest_of
from raytrainer.config import TrainerConfig, make_fit_job
from raytrainer.control.pending_actions import Every
from raytrainer.data.factory import check_data
from raytrainer.data.loader import Microbatch
from raytrainer.data.presharded import Shards
from raytrainer.debug.isolation import copy_user_objects, restoring_data_state
from raytrainer.debug.replay.forward_backward import ReplayForwardBackward
from raytrainer.debug.replay.recorded_step import FidelityChecker, RecordedStep, ReplayStart
from raytrainer.debug.replay.worker import ReplayWorker
from raytrainer.distributed.step_status import RankStatus
from raytrainer.distributed.strategy import Strategy
from raytrainer.distributed.tensor_parallel.config import TensorParallel
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.learner import Learner, phases_of
from raytrainer.run import Run, folder_of
from raytrainer.runtime.job import Job
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.state.transaction import StepTransaction
from raytrainer.train.error_sync import is_out_of_memory
from raytrainer.train.grad_cache import GradCache
from raytrainer.utils import validation
from raytrainer.utils.device import accelerator_for, choose_device
from raytrainer.utils.machine import free_memory
from raytrainer.utils.pytree import copy_batch


@dataclass
class ReplayedMicrobatch:
    """Describes one microbatch of a replayed step.

    Attributes:
        batch: The batch that the step function got. Edit it to change what `Replay.run` computes.
        rank: The rank of the worker that computed the microbatch.
        loss: The microbatch's loss, or `None` if the step function left the microbatch out. If
            the loss is rescaled or computed on gathered outputs, as with `Learner(encode=...)`,
            this is the loss of the whole batch.
        indices: The samples' indices in the data set, or `None` unless a plain `DataLoader` drew
            the samples.
    """

    batch: Any = field(repr=False)
    rank: int
    loss: float | None
    indices: Any = field(repr=False)


class Replay:
    """Holds one step of a stored run, rebuilt in this process by `Trainer.replay`.

    Attributes:
        model: The model as it was before the step.
        pieces: The step's microbatches in rank order, each with `batch`, `rank`, `loss` and
            `indices`.
        loss: The step's loss, as it was computed here.
        recorded_loss: The loss that the run recorded, or `None` if it failed in this step.
        warnings: Why the replay differs from the run. The list is empty if the losses agree.
    """

    def __init__(
        self,
        worker: ReplayWorker,
        forward_backward: ReplayForwardBackward,
        microbatches: list[Microbatch],
        checker: FidelityChecker,
    ) -> None:
        self._worker = worker
        self._forward_backward = forward_backward
        self._microbatches = microbatches
        self.model: nn.Module = worker.model
        self.pieces = [
            ReplayedMicrobatch(
                microbatch.batch, microbatch.origin.rank, None, microbatch.origin.indices
            )
            for microbatch in microbatches
        ]
        self.loss = self._collect_losses()
        self.recorded_loss = checker.compare_target_step(self.loss)
        self.warnings = checker.warnings

    def __repr__(self) -> str:
        losses = f"loss={self.loss}, recorded_loss={self.recorded_loss}"
        step = self._forward_backward.record.step
        return f"Replay(step {step}, {losses}, {len(self.pieces)} microbatches)"

    def run(self) -> float:
        """Run the step's forward and backward passes again, under the same seeds.

        The parameters then have the step's unclipped gradient. The model is not updated.

        Returns:
            The step's loss, which is also stored in `loss`.
        """
        forward_backward = self._forward_backward
        state, parallel = forward_backward.state, forward_backward.parallel
        batches = (copy_batch(microbatch.batch) for microbatch in self.pieces)
        microbatches = [
            microbatch._replace(batch=batch)
            for microbatch, batch in zip(self._microbatches, batches, strict=True)
        ]
        forward_backward.error_sync = self._worker.reset_rank()
        deterministic = self._worker.job.config.deterministic
        with self._worker.user_code_context(), StepTransaction(state, deterministic) as transaction:
            parallel.begin(forward_backward.target_phase)
            forward_backward.begin(forward_backward.target_phase)
            with forward_backward.syncing_batch_norm(microbatches):
                forward_backward.compute(microbatches, list.__getitem__, transaction)
            forward_backward.error_sync.sync_errors()
            status = parallel.all_reduce_status(
                RankStatus(samples=forward_backward.samples), state.buffers
            )
            loss_scale = state.phases.guards[forward_backward.target_phase].loss_scale
            parallel.skip(parallel.all_reduce_gradients(status, loss_scale))
        self.loss = self._collect_losses()
        return self.loss

    def _collect_losses(self) -> float:
        """Store each replayed microbatch's new loss in `self.pieces`, and return the step's loss.

        `pieces` is the public list of the step's microbatches. The step's loss is the mean of the
        microbatch losses, weighted by their loss weights.
        """
        computed = self._forward_backward.losses
        is_per_batch = isinstance(self._forward_backward, GradCache)

        def key(microbatch: Microbatch) -> int:
            return microbatch.batch_index if is_per_batch else microbatch.number

        losses = {key(microbatch): loss for microbatch, loss, _ in computed}
        for replayed, microbatch in zip(self.pieces, self._microbatches, strict=True):
            replayed.loss = losses.get(key(microbatch))
        weight = math.fsum(weight for *_, weight in computed)
        return sum(loss * weight for _, loss, weight in computed) / weight if weight else math.nan


def replay(
    settings: TrainerConfig, run: Run, learner: Learner, train: Any, step: int, phase: str | None
) -> Replay:
    """Recompute step `step` of a stored run in this process, and return it as a `Replay`.

    Copies of the user's model and callbacks are trained up to that step from an earlier checkpoint.
    Raises `ConfigError` if the run lacks the step, or cannot be replayed in one process.
    """
    validation.check_integer("step", step)
    check_data("train", train)
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    record = RecordedStep(run, step := int(step), learner.micro_batch_size)
    target_phase, start = _resolve_phase(learner, step, phase), record.find_start()
    device = choose_device(settings.device)
    if accelerator_for(device).on_host:
        _check_memory(record)
    job = _make_job(settings, learner, train, record, start)
    checker = FidelityChecker(
        settings, learner, train, record, start, phases_of(learner)[target_phase].name
    )
    setup = ProcessSetup.from_driver(settings.threads, settings.deterministic, device)
    validates_by_time = settings.validate_every.seconds is not None and "valid" in job.data
    try:
        with restoring_data_state(train), contextlib.ExitStack() as undo:
            learner_copy, callbacks = copy_user_objects(job.learner, job.config.callbacks, undo)
            job = replace(
                job, learner=learner_copy, config=replace(job.config, callbacks=callbacks)
            )
            worker = ReplayWorker(
                job,
                record,
                start,
                target_phase,
                setup,
                device,
                checker.handle_events,
                validates_by_time=validates_by_time,
            )
            reached = worker.run_to_step()
    except (TrainingError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error.__cause__ or error):
            raise _too_large_error(record, f"it ran out of memory on {device}") from error
        raise
    return Replay(worker, reached.forward_backward, reached.microbatches, checker)


def _resolve_phase(learner: Learner, step: int, name: str | None) -> int:
    """Return the index of the optimizer update (`Phase`) called `name` among the learner's.

    Without a name, return the index of the first update that runs in `step`.
    """
    index_by_name = {
        phase.name: index
        for index, phase in enumerate(phases_of(learner))
        if not step % phase.every
    }
    if name is None:
        return min(index_by_name.values())
    if not learner.phases or not isinstance(name, str) or name not in index_by_name:
        phases_text = (
            f"the phases {', '.join(map(repr, index_by_name))}"
            if learner.phases
            else "no named phase"
        )
        validation.refuse("phase", name, f"step {step:,} ran {phases_text}")
    return index_by_name[name]


def _make_job(
    settings: TrainerConfig,
    learner: Learner,
    train: Any,
    record: RecordedStep,
    start: ReplayStart | None,
) -> Job:
    """Build the `Job` (settings, learner and data) with which a worker retrains a stored run.

    Early stopping, profiling and sharding are turned off. Raises `ConfigError` if the trainer's
    seed differs from the run's.
    """
    seed = record.metadata.get("settings", {}).get("seed", settings.seed)
    if seed != settings.seed:
        validation.refuse("seed", settings.seed, f"the run {record.run.name!r} had seed={seed}")
    has_validated = any(
        name.startswith("valid/") for row in record.history.values() for name in row
    )
    job = make_fit_job(settings, learner, train, Shards(lambda shard: ()), None)
    # If the run validated by the clock, `ReplayWorker` takes the validation steps from the record.
    validates_by_time = settings.validate_every.seconds is not None
    config = replace(
        job.config,
        strategy=job.config.strategy if isinstance(job.config.strategy, Strategy) else "ddp",
        context_parallel=1,
        tensor_parallel=TensorParallel(1),
        validate_every=Every(epochs=1) if validates_by_time else job.config.validate_every,
        early_stopping=None,
        required_metrics={},
        skip_steps=job.config.skip_steps - {record.step},
        profile=None,
    )
    branch = start if start and start.is_branch else None
    return replace(
        job,
        config=config,
        learner=replace(learner, micro_batch_size=None),  # The run stored each step's size.
        data=job.data if has_validated else {"train": train},
        files=folder_of(record.run),
        start_from=branch and branch.folder,
        new_data=bool(branch and branch.new_data),
    )


def _check_memory(record: RecordedStep) -> None:
    """Raise `ConfigError` if a stored run's model is too large to replay in this machine's RAM.

    The operating system would otherwise kill the caller's process. The memory needed is estimated
    from the parameter count and from the last checkpoint's size, and both estimates err low.
    """
    description, checkpoints = record.status.about, record.run.checkpoints
    needed = 2 * (description.get("parameters", 0) + description.get("trainable", 0))
    if checkpoints:
        needed = max(
            needed, sum(entry["size"] for entry in manifest_of(checkpoints[-1])["files"].values())
        )
    if needed > (free := free_memory()):
        reason = (
            f"its state takes {needed / 1e9:,.1f} GB or more, and {free / 1e9:,.1f} GB are free"
        )
        raise _too_large_error(record, reason)


def _too_large_error(record: RecordedStep, reason: str) -> ConfigError:
    """Return the error that says why a run's model is too large to replay in one process."""
    return ConfigError(
        f"The model of the run {record.run.name!r} is too large to replay in one process: {reason}"
    )
