"""Measure a hyperparameter sweep from launch to exit, against Ray Tune over `TorchTrainer`.

Eight trials of two workers run one at a time. Each trains the small MLP for two epochs of 20 steps,
and saves and reports after each epoch. The Tune side follows Ray's guide: a function trainable that
passes the trainer's reports on. raytrainer has its defaults on, MLflow included. Both sides must
reach the same losses.

    python benchmarks/sweep.py
"""

import math
import sys

import harness
import report

MODULES = {"raytrainer": "with_raytrainer", "tune-over-ray-train": "with_ray_train"}
LEARNING_RATES = [n * 1e-4 for n in range(1, 9)]


def main():
    """Time both sweeps, and exit with an error if their trials' losses differ."""
    options = report.parser(__doc__, only=MODULES, repeats=1).parse_args()
    seconds, losses = {name: [] for name in report.chosen(MODULES, options.only)}, []
    for name in report.alternating_order(list(seconds), options.repeats):
        run = {"contender": name, "workload": "mlp", "steps": 20}
        result = harness.launch(f"contenders.{MODULES[name]}:sweep", run=run, rates=LEARNING_RATES)
        seconds[name].append(result.seconds)
        losses.append({row["lr"]: row["loss"] for row in result.records})
    report.print_comparison("launch to exit", seconds)
    if not all(
        math.isclose(by_lr[lr], losses[0][lr], rel_tol=1e-3)
        for by_lr in losses
        for lr in LEARNING_RATES
    ):
        sys.exit(f"The trials' losses differ: {losses}")


if __name__ == "__main__":
    main()
