"""Ray Train, around the hand-written loop.

It reports nothing while it is timed: `report` is a barrier that can hold the workers for seconds.
"""

import harness
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from workloads import Run

from contenders.by_hand import in_group


def trainer(on_worker, config, **run_options):
    return TorchTrainer(
        on_worker,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=harness.WORKERS),
        run_config=RunConfig(storage_path=str(harness.folder() / "runs"), **run_options),
    )


def train(runs):
    with harness.local_ray():
        trainer(_on_worker, {"runs": runs}).fit()


def _on_worker(config):
    for run in config["runs"]:
        in_group(Run(**run))
