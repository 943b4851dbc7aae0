"""One module for each library, so that a launch imports only its own."""

import harness

MODULES = {
    "ddp": "by_hand",
    "floor": "by_hand",
    "raytrainer": "with_raytrainer",
    "raytrainer-tcp": "with_raytrainer",
    "raytrainer-panel": "with_raytrainer",
    "accelerate": "with_accelerate",
    "lightning": "with_lightning",
    "ray-train": "with_ray_train",
    "plain": "in_process",
    "raytrainer-local": "in_process",
}


def launch(runs):
    """Carry out `runs` in turn. Each is the fields of a `Run`, and all are of one module."""
    names = [run["contender"] for run in runs]
    module = MODULES[names[0]]
    return harness.launch(
        f"contenders.{module}:train",
        torchrun=module in ("by_hand", "with_accelerate", "with_lightning"),
        terminal="raytrainer-panel" in names,
        runs=runs,
    )
