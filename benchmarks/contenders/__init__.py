"""One module for each library, so that a launch imports only its own."""

import harness

MODULES = {
    "ddp": "with_pytorch",
    "floor": "with_pytorch",
    "raytrainer": "with_raytrainer",
    "raytrainer-tcp": "with_raytrainer",
    "raytrainer-zero1": "with_raytrainer",
    "raytrainer-deterministic": "with_raytrainer",
    "raytrainer-panel": "with_raytrainer",
    "raytrainer-local-scope": "with_raytrainer",
    "accelerate": "with_accelerate",
    "lightning": "with_lightning",
    "ray-train": "with_ray_train",
    "plain": "with_pytorch",
    "raytrainer-local": "with_raytrainer",
}


ALONE = ("plain", "raytrainer-local")  # One process.
_UNDER_TORCHRUN = ("ddp", "floor", "accelerate", "lightning")


def launch(run):
    """Carry out `run`, the fields of a `Run`."""
    return harness.launch(**_how(run))


def started(run, path=None):
    return harness.started(**_how(run), path=path)


def _how(run):
    name = run["contender"]
    return {
        "target": f"contenders.{MODULES[name]}:train",
        "torchrun": name in _UNDER_TORCHRUN,
        "terminal": name == "raytrainer-panel",
        "run": run,
    }
