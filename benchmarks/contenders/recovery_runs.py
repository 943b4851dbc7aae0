"""Defines the trainings of `recovery.py`, in which workers kill themselves."""

import contextlib
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import harness
import timeline
import torch
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, adamw

import raytrainer as rt
from contenders import with_pytorch, with_raytrainer


@dataclass
class OneDeath:
    """Kills the rank `victim` once, just after a checkpoint, and records the next step's end."""

    victim: int
    save_steps = 200
    run = Run("", "mlp", steps=save_steps + 20)
    waits_for_commit = True

    def after_step(self, step, rank, workers):
        """Kill this worker or record the time, if the step that has ended calls for it."""
        if step == self.save_steps and rank == self.victim and not harness.records():
            _die(workers)
        if step == self.save_steps + 1:  # This step can only finish after a recovery.
            harness.record(stepped=time.monotonic())


@dataclass
class RepeatedDeaths:
    """Kills the ranks in turn, `seconds` apart, and records when each step first ended."""

    seconds: float
    save_steps = 100
    run = Run("", "transformer", steps=save_steps, endless=True)
    waits_for_commit = False

    @cached_property
    def _step_ends(self):
        return timeline.reopen(harness.folder())

    def after_step(self, step, rank, workers):
        """Record the time of a step that was not done before, and kill this worker if it is due."""
        now, deaths = time.monotonic(), len(harness.records())
        self._step_ends[step - 1] = self._step_ends[step - 1] or now
        is_due = now > self._step_ends[0] + (deaths + 0.5) * self.seconds
        if is_due and rank == deaths % workers:
            _die(workers)


def _die(workers):
    """Record the time and the number of workers, and kill this process."""
    harness.record(died=time.monotonic(), workers=workers)
    os.kill(os.getpid(), signal.SIGKILL)


def _schedule(victim=None, seconds=None):
    """Return the schedule of deaths: one of the rank `victim`, or one every `seconds`."""
    if seconds is None:
        return OneDeath(victim)
    timeline.create(harness.folder())
    return RepeatedDeaths(seconds)


def scaling_config(elastic):
    """Return a `ScalingConfig` for two workers, which may shrink to one if `elastic`."""
    from ray.train import ScalingConfig

    return ScalingConfig(num_workers=(1, harness.WORKERS) if elastic else harness.WORKERS)


class FollowSchedule(rt.Callback):
    """Tells a schedule of deaths about each step."""

    def __init__(self, schedule):
        self._schedule = schedule

    def on_step_end(self, context):
        self._schedule.after_step(context.step, context.rank, context.world_size)


def raytrainer(elastic=False, standby=0, own_ray=False, **deaths):
    """Train with raytrainer, on an ordinary Ray or on the one that it starts itself."""
    schedule = _schedule(**deaths)
    trainer = rt.Trainer(
        workers=scaling_config(elastic),
        threads=1,
        max_steps=schedule.run.total_steps,
        recovery=rt.Recovery(standby_workers=standby),
        callbacks=[FollowSchedule(schedule)],
    )
    with contextlib.nullcontext() if own_ray else harness.local_ray(harness.WORKERS + standby):
        trainer.fit(with_raytrainer.learner(schedule.run.model), schedule.run.loader)


def ray_train(elastic=False, **deaths):
    """Train with Ray Train."""
    from ray.train import FailureConfig, RunConfig
    from ray.train.torch import TorchTrainer

    schedule = _schedule(**deaths)
    config = RunConfig(
        storage_path=str(harness.folder() / "runs"), failure_config=FailureConfig(max_failures=-1)
    )
    with harness.local_ray():
        TorchTrainer(
            lambda: _ray_train_worker(schedule),
            scaling_config=scaling_config(elastic),
            run_config=config,
        ).fit()


def _ray_train_worker(schedule):
    """Train or resume a Ray Train worker, which saves at the schedule's interval."""
    from ray import train

    rank, workers = train.get_context().get_world_rank(), train.get_context().get_world_size()
    run = schedule.run
    model = DistributedDataParallel(run.model(), **with_pytorch.TUNED_DDP)
    optimizer, steps_done = adamw(model), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, state, steps_done = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    batches = islice(
        with_pytorch.cycle_batches(run.loader(rank, workers)), steps_done % run.steps, None
    )
    for step, batch in zip(range(steps_done + 1, run.total_steps + 1), batches, strict=False):
        with_pytorch.train_step(model, optimizer, batch)
        if step % schedule.save_steps == 0:
            with tempfile.TemporaryDirectory() as folder:
                if rank == 0:
                    state = model.state_dict(), optimizer.state_dict(), step
                    torch.save(state, f"{folder}/state.pt")
                train.report({}, train.Checkpoint(folder) if rank == 0 else None)
            if schedule.waits_for_commit:
                train.get_all_reported_checkpoints()
        schedule.after_step(step, rank, workers)
