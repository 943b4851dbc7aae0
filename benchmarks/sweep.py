"""Eight short trials of two workers each, one at a time, from launch to exit.

Each trains the small MLP for two epochs of 20 steps, and saves and reports after each. Tune over
`TorchTrainer` follows Ray's guide: a function trainable that passes the trainer's reports on.
raytrainer has its defaults on, MLflow included.
"""

import math
import sys

import harness
import report

TARGETS = {"raytrainer": "with_raytrainer", "tune-over-ray-train": "with_ray_train"}
RATES = [n * 1e-4 for n in range(1, 9)]


def main():
    options = report.parser(__doc__, only=TARGETS, repeats=1).parse_args()
    seconds, losses = {name: [] for name in report.chosen(TARGETS, options.only)}, []
    for name in report.in_turn(list(seconds), options.repeats):
        run = {"contender": name, "workload": "mlp", "steps": 20}
        outcome = harness.launch(f"contenders.{TARGETS[name]}:sweep", run=run, rates=RATES)
        seconds[name].append(outcome.seconds)
        losses.append({row["lr"]: row["loss"] for row in outcome.records})
    report.against_ours("launch to exit", seconds)
    if not all(math.isclose(f[lr], losses[0][lr], rel_tol=1e-3) for f in losses for lr in RATES):
        sys.exit(f"The trials' losses differ: {losses}")


if __name__ == "__main__":
    main()
