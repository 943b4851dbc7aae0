"""A training in which one worker kills itself, under raytrainer and under Ray Train."""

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


def after_step(step, rank, workers, victim):
    if step == DEATH_STEP and rank == victim and not harness.records():
        harness.record(died=time.time(), workers=workers)
        os.kill(os.getpid(), signal.SIGKILL)
    if step == DEATH_STEP + 1:  # The victim has no part in it, so it takes a recovery.
        harness.record(stepped=time.time())


def scaling(elastic):
    from ray.train import ScalingConfig

    return ScalingConfig(num_workers=(1, harness.WORKERS) if elastic else harness.WORKERS)


class Dying(rt.Callback):
    def __init__(self, victim):
        self._victim = victim

    def on_step_end(self, context):
        after_step(context.step, context.rank, context.world_size, self._victim)


def raytrainer(elastic, victim):
    trainer = rt.Trainer(workers=scaling(elastic), threads=1, callbacks=[Dying(victim)])
    trainer.fit(with_raytrainer.learner(RUN.model), RUN.loader)


def ray_train(elastic, victim):
    from ray.train import FailureConfig, RunConfig
    from ray.train.torch import TorchTrainer

    config = RunConfig(
        storage_path=str(harness.folder() / "runs"), failure_config=FailureConfig(max_failures=3)
    )
    with harness.local_ray():
        TorchTrainer(
            lambda: _on_worker(victim), scaling_config=scaling(elastic), run_config=config
        ).fit()


def _on_worker(victim):
    from ray import train

    rank, workers = train.get_context().get_world_rank(), train.get_context().get_world_size()
    model = DistributedDataParallel(RUN.model(), **with_pytorch.TUNED_DDP)
    optimizer, done = adamw(model), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, state, done = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in enumerate(islice(RUN.loader(rank, workers), done, None), done + 1):
        with_pytorch.update(model, optimizer, batch)
        if step == DEATH_STEP:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.state_dict(), optimizer.state_dict(), step), f"{folder}/state.pt")
                train.report({}, train.Checkpoint(folder) if rank == 0 else None)
            train.get_all_reported_checkpoints()  # This waits until it has been committed.
        after_step(step, rank, workers, victim)
