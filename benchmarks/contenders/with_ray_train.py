"""Ray Train, around the hand-written loop.

It reports nothing while steps are timed: `report` is a barrier that can take seconds.
"""

import tempfile

import harness
import ray.train
import torch
import torch.distributed as dist
from models import loss_of
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, adamw

from contenders.with_pytorch import TUNED_DDP, in_group, update


def trainer(on_worker, config, **run_options):
    return TorchTrainer(
        on_worker,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=harness.WORKERS),
        run_config=RunConfig(storage_path=str(harness.folder() / "runs"), **run_options),
    )


def train(run):
    with harness.local_ray():
        trainer(_on_worker, {"run": run}).fit()


def _on_worker(config):
    in_group(Run(**config["run"]))


def sweep(run, rates):
    from ray import tune
    from ray.tune.integration.ray_train import TuneReportCallback

    def trial(config):
        name = tune.get_context().get_trial_id()
        trainer(_trial_worker, config, name=name, callbacks=[TuneReportCallback()]).fit()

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
    run, rank = Run(**config["run"]), dist.get_rank()
    model = DistributedDataParallel(run.model(), **TUNED_DDP)
    optimizer, loader = adamw(model, lr=config["lr"]), run.loader(rank, dist.get_world_size())
    for _ in range(2):
        for batch in loader:
            update(model, optimizer, batch)
        with torch.no_grad():
            loss = torch.stack([loss_of(model.module, batch) for batch in loader]).mean()
        dist.all_reduce(loss)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                torch.save(
                    [model.module.state_dict(), optimizer.state_dict()], f"{folder}/state.pt"
                )
            checkpoint = Checkpoint.from_directory(folder) if rank == 0 else None
            ray.train.report({"loss": loss.item() / dist.get_world_size()}, checkpoint)
