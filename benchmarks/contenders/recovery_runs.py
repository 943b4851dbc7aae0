"""Defines the trainings of `recovery_config.py`, in which one worker kills itself."""

import os
import signal
import tempfile
import time
from itertools import islice

import harness
import torch
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, adamw

import raytrainer as rt
from contenders import with_pytorch, with_raytrainer

DEATH_STEP = 200
RUN = Run("", "mlp", steps=DEATH_STEP + 20)


def kill_or_record(step, rank, workers, victim):
    """Kill the victim rank once at `DEATH_STEP`, and record when the next step ends."""
    if step == DEATH_STEP and rank == victim and not harness.records():
        harness.record(died=time.time(), workers=workers)
        os.kill(os.getpid(), signal.SIGKILL)
    if step == DEATH_STEP + 1:  # This step can only finish after a recovery.
        harness.record(stepped=time.time())


def scaling_config(elastic):
    """Return a `ScalingConfig` for two workers, which may shrink to one if `elastic`."""
    from ray.train import ScalingConfig

    return ScalingConfig(num_workers=(1, harness.WORKERS) if elastic else harness.WORKERS)


class KillWorker(rt.Callback):
    """Kills the victim rank at `DEATH_STEP`, and records when the next step ends."""

    def __init__(self, victim):
        self._victim = victim

    def on_step_end(self, context):
        kill_or_record(context.step, context.rank, context.world_size, self._victim)


def raytrainer(elastic, victim):
    """Train with raytrainer, and kill the rank `victim` along the way."""
    trainer = rt.Trainer(workers=scaling_config(elastic), threads=1, callbacks=[KillWorker(victim)])
    trainer.fit(with_raytrainer.learner(RUN.model), RUN.loader)


def ray_train(elastic, victim):
    """Train with Ray Train, and kill the rank `victim` along the way."""
    from ray.train import FailureConfig, RunConfig
    from ray.train.torch import TorchTrainer

    config = RunConfig(
        storage_path=str(harness.folder() / "runs"), failure_config=FailureConfig(max_failures=3)
    )
    with harness.local_ray():
        TorchTrainer(
            lambda: _ray_train_worker(victim),
            scaling_config=scaling_config(elastic),
            run_config=config,
        ).fit()


def _ray_train_worker(victim):
    """Train or resume a Ray Train worker, which checkpoints just before the victim dies."""
    from ray import train

    rank, workers = train.get_context().get_world_rank(), train.get_context().get_world_size()
    model = DistributedDataParallel(RUN.model(), **with_pytorch.TUNED_DDP)
    optimizer, steps_done = adamw(model), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, state, steps_done = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in enumerate(
        islice(RUN.loader(rank, workers), steps_done, None), steps_done + 1
    ):
        with_pytorch.train_step(model, optimizer, batch)
        if step == DEATH_STEP:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.state_dict(), optimizer.state_dict(), step), f"{folder}/state.pt")
                train.report({}, train.Checkpoint(folder) if rank == 0 else None)
            train.get_all_reported_checkpoints()  # Wait until the checkpoint is committed.
        kill_or_record(step, rank, workers, victim)
