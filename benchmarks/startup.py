"""Measure a one-step job from launch to exit, against Ray Train, Lightning and plain DDP.

Each job has two workers; `ddp` is a bare script under torchrun. The contenders are launched in
turn. A second table compares raytrainer's second call inside `keep_workers` with its first.

    python benchmarks/startup.py --repeats 3
"""

import contenders
import harness
import report

RUN = {"workload": "mlp", "steps": 1}
CONTENDERS = ("raytrainer", "ray-train", "lightning", "ddp")


def main():
    """Time each contender's launch and raytrainer's second call, and print both tables."""
    options = report.parser(__doc__, only=CONTENDERS, repeats=6).parse_args()
    seconds = {name: [] for name in report.chosen(CONTENDERS, options.only)}
    for name in report.alternating_order(list(seconds), options.repeats):
        result = contenders.launch(RUN | {"contender": name})
        assert result.records, f"{name} took no step"
        seconds[name].append(result.seconds)
    report.print_comparison("launch to exit", seconds)
    target, run = "contenders.with_raytrainer:train_twice", RUN | {"contender": "raytrainer"}
    rows = [harness.launch(target, run=run).records[-1] for _ in range(options.repeats)]
    first, second = zip(*(row["seconds"] for row in rows), strict=True)
    cells = [report.spread(first), report.spread(second), report.paired(second, first)]
    report.table(["first call, s", "second call, s", "over the first"], [cells])


if __name__ == "__main__":
    main()
