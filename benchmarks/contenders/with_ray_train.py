"""Trains with Ray Train, around the hand-written DDP loop.

The loop reports nothing while steps are timed, since `report` is a barrier that can take seconds.
"""

import tempfile

import harness
import ray.train
import torch
import torch.distributed as dist
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, adamw

from contenders.with_pytorch import TUNED_DDP, train_distributed, train_step, validate


def make_trainer(worker_function, config, **run_options):
    """Return a `TorchTrainer` that calls `worker_function(config)` on each worker."""
    return TorchTrainer(
        worker_function,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=harness.WORKERS),
        run_config=RunConfig(storage_path=str(harness.folder() / "runs"), **run_options),
    )


def train(run):
    """Train with Ray Train on a new local Ray. `run` has the fields of a `Run`."""
    with harness.local_ray():
        make_trainer(_train_worker, {"run": run}).fit()


def _train_worker(config):
    """Run the hand-written DDP loop on a Ray Train worker."""
    train_distributed(Run(**config["run"]))


def sweep(run, rates):
    """Run a Tune trial over `TorchTrainer` for each learning rate, and record its loss."""
    from ray import tune
    from ray.tune.integration.ray_train import TuneReportCallback

    def trial(config):
        name = tune.get_context().get_trial_id()
        make_trainer(_trial_worker, config, name=name, callbacks=[TuneReportCallback()]).fit()

    with harness.local_ray(harness.WORKERS + 1):  # A trial's own function takes one.
        grid = tune.Tuner(
            trial,
            param_space={"run": run, "lr": tune.grid_search(rates)},
            tune_config=tune.TuneConfig(max_concurrent_trials=1),  # More would deadlock.
            run_config=tune.RunConfig(storage_path=str(harness.folder() / "tune")),
        ).fit()
    for result in grid:
        harness.record(lr=result.config["lr"], loss=result.metrics["loss"])


def _trial_worker(config):
    """Train a trial's worker for two epochs, and validate, save and report after each."""
    run, rank = Run(**config["run"]), dist.get_rank()
    model = DistributedDataParallel(run.model(), **TUNED_DDP)
    optimizer, loader = adamw(model, lr=config["lr"]), run.loader(rank, dist.get_world_size())
    for _ in range(2):
        for batch in loader:
            train_step(model, optimizer, batch)
        loss = validate(model.module, loader)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                torch.save(
                    [model.module.state_dict(), optimizer.state_dict()], f"{folder}/state.pt"
                )
            checkpoint = Checkpoint.from_directory(folder) if rank == 0 else None
            ray.train.report({"loss": loss}, checkpoint)
