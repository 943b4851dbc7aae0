"""Launches the contenders: the libraries and configurations that the benchmarks compare.

Each library has its own `with_*` module, so that a launch imports only that library. The `*_runs`
modules hold the trainings of `memory.py`, `recovery.py` and `sharding.py`.
"""

import harness

MODULES = {
    "ddp": "with_pytorch",
    "floor": "with_pytorch",  # Workers that never communicate: a lower bound on the step time.
    "raytrainer": "with_raytrainer",
    "raytrainer-tcp": "with_raytrainer",
    "raytrainer-zero1": "with_raytrainer",
    "raytrainer-deterministic": "with_raytrainer",
    "raytrainer-panel": "with_raytrainer",
    "raytrainer-local-scope": "with_raytrainer",
    "accelerate": "with_accelerate",
    "lightning": "with_lightning",
    "raytrainer-lightning": "with_lightning",  # The module of "lightning", under raytrainer.
    "ray-train": "with_ray_train",
    "plain": "with_pytorch",
    "raytrainer-local": "with_raytrainer",
}


SINGLE_PROCESS = ("plain", "raytrainer-local")
_UNDER_TORCHRUN = ("ddp", "floor", "accelerate", "lightning")


def launch(run):
    """Run a training to its end, and return its `LaunchResult`. `run` has a `Run`'s fields."""
    return harness.launch(**_launch_arguments(run))


def started(run, path=None):
    """Return a context manager that starts the training, as `harness.started` does."""
    return harness.started(**_launch_arguments(run), path=path)


def _launch_arguments(run):
    """Return the harness arguments that launch the run's contender."""
    name = run["contender"]
    return {
        "target": f"contenders.{MODULES[name]}:train",
        "torchrun": name in _UNDER_TORCHRUN,
        "terminal": name == "raytrainer-panel",
        "run": run,
    }
