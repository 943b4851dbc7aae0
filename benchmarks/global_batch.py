"""What it costs to compute the global batch's result, beside `batch_scope="local"`.

Both sides are raytrainer on two workers, timed in turns that `interleaved_timing.py` describes. Where the loss
is no plain mean or the model has BatchNorm, they compute different things, so their losses are not
compared. A repeat launches both sides anew.
"""

import sys
from statistics import median
from typing import NamedTuple

import interleaved_timing
import report
import steps


class Case(NamedTuple):
    what: str
    epoch_steps: int
    target: float  # The most that the time may grow, as a share.


CASES = {
    "mlp": Case("a plain mean loss", steps.EPOCH_STEPS["mlp"], 0.02),
    "transformer-padded": Case("a padded token loss", steps.EPOCH_STEPS["transformer"], 0.05),
    "cnn-batch-norm": Case("BatchNorm", steps.EPOCH_STEPS["cnn"], 0.20),
}
SIDES = ("raytrainer", "raytrainer-local-scope")


def measure(workload, options):
    """Return the milliseconds for a step in each turn, with the global and the local scope."""
    fields = {"workload": workload, "steps": CASES[workload].epoch_steps}
    runs = [fields | {"contender": name, "data": str(options.data.resolve())} for name in SIDES]
    duels = [interleaved_timing.duel(runs, options.blocks) for _ in range(options.repeats)]
    return [[ms for side in sides for ms in side.ms] for sides in zip(*duels, strict=True)]


def main():
    parser = report.parser(__doc__, only=CASES, repeats=1)
    steps.add_options(parser)
    options = parser.parse_args()
    workloads, rows = report.chosen(CASES, options.only), []
    if "cnn-batch-norm" in workloads and not any(options.data.glob("train-*-ubyte.gz")):
        parser.error(f"--data: {options.data} lacks Fashion-MNIST's train-*-ubyte.gz files")
    for workload in workloads:
        case, (own, local) = CASES[workload], measure(workload, options)
        times = [f"{median(own):.2f}", f"{median(local):.2f}", report.paired(own, local)]
        rows.append([workload, case.what, *times, f"under {1 + case.target:.2f}x"])
        print(" ", *rows[-1], file=sys.stderr)
    times = ["global, ms a step", "local, ms a step", "time over local"]
    report.table(["workload", "with", *times, "target"], rows)


if __name__ == "__main__":
    main()
