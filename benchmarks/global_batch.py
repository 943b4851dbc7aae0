"""Measure the cost of computing the global batch's result, against `batch_scope="local"`.

Both sides are raytrainer on two workers, timed in turns as `interleaved_timing.py` describes. Where
the loss is not a plain mean or the model has BatchNorm, the two compute different things, so their
losses are not compared. Each repeat launches both sides anew.

    python benchmarks/global_batch.py --only mlp --blocks 12
"""

import sys
from statistics import median
from typing import NamedTuple

import interleaved_timing
import report
import steps


class Case(NamedTuple):
    """Holds a workload's description, its epoch length and its target overhead."""

    description: str
    epoch_steps: int
    target: float  # The largest acceptable relative increase in step time.


CASES = {
    "mlp": Case("a plain mean loss", steps.EPOCH_STEPS["mlp"], 0.02),
    "transformer-padded": Case("a padded token loss", steps.EPOCH_STEPS["transformer"], 0.05),
    "cnn-batch-norm": Case("BatchNorm", steps.EPOCH_STEPS["cnn"], 0.20),
}
SIDES = ("raytrainer", "raytrainer-local-scope")


def measure(workload, options):
    """Return the milliseconds per step in each turn, for the global and the local scope."""
    fields = {"workload": workload, "steps": CASES[workload].epoch_steps}
    runs = [fields | {"contender": name, "data": str(options.data.resolve())} for name in SIDES]
    repeats = [
        interleaved_timing.time_interleaved(runs, options.blocks) for _ in range(options.repeats)
    ]
    return [[ms for side in sides for ms in side.ms] for sides in zip(*repeats, strict=True)]


def main():
    """Time each chosen workload, and print its overhead next to the target."""
    parser = report.parser(__doc__, only=CASES, repeats=1)
    steps.add_options(parser)
    options = parser.parse_args()
    workloads, rows = report.chosen(CASES, options.only), []
    if "cnn-batch-norm" in workloads and not any(options.data.glob("train-*-ubyte.gz")):
        parser.error(f"--data: {options.data} lacks Fashion-MNIST's train-*-ubyte.gz files")
    for workload in workloads:
        case, (global_ms, local_ms) = CASES[workload], measure(workload, options)
        times = [
            f"{median(global_ms):.2f}",
            f"{median(local_ms):.2f}",
            report.paired(global_ms, local_ms),
        ]
        rows.append([workload, case.description, *times, f"under {1 + case.target:.2f}x"])
        print(" ", *rows[-1], file=sys.stderr)
    times = ["global, ms a step", "local, ms a step", "time over local"]
    report.table(["workload", "with", *times, "target"], rows)


if __name__ == "__main__":
    main()
