"""Measure the time and memory of a training step, against hand-written DDP and other trainers.

All contenders get the same model, weights, data, order, global batch and AdamW, and one thread per
worker. Each is timed against its baseline, in turns as `interleaved_timing.py` describes. All of a
run's time counts, including loading, logging and the ends of epochs. `short-epochs` is `mlp` with
23 steps an epoch, after which both raytrainer and DDP validate one batch and save with fsync.

`plain` and `raytrainer-local` (workers=0) are one process; the others are two workers. `floor` is
two workers that never communicate. `raytrainer-lightning` runs the module of `lightning`, its
baseline. `--only` takes contenders, workloads or both. Each repeat launches both sides anew.

    python benchmarks/steps.py --only raytrainer mlp --blocks 6
"""

import sys
from pathlib import Path
from statistics import median

import interleaved_timing
import report

EPOCH_STEPS = {"short-epochs": 23, "mlp": 2000, "fashion": 468, "cnn": 150, "transformer": 60}
AGAINST_DDP = ("floor", "raytrainer", "raytrainer-tcp", "accelerate", "ray-train", "lightning")
FASHION_ONLY = {  # These contenders run only on `fashion`. The values are their baselines.
    "raytrainer-zero1": "raytrainer",
    "raytrainer-deterministic": "raytrainer",
    "raytrainer-panel": "raytrainer",
    "raytrainer-local": "plain",
}
SHORT_EPOCH_CONTENDERS = ("raytrainer", "raytrainer-tcp")
BASELINES = dict.fromkeys(AGAINST_DDP, "ddp") | FASHION_ONLY | {"raytrainer-lightning": "lightning"}
LOSS_TOLERANCE = 0.01  # Another reduction order rounds differently, and AdamW amplifies that.


def add_options(parser):
    """Add `--blocks` and `--data`, the options of every benchmark that times steps in turns."""
    parser.add_argument("--blocks", type=int, default=10, help="timed turns for each side")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")


def measure(names, workload, options, paths=(None, None), **fields):
    """Time two contenders against each other, and return a `RunTimings` of all repeats for each.

    Exits with an error if their losses differ. `fields` are further fields of both `Run`s.
    """
    if workload in ("fashion", "cnn") and not any(options.data.glob("train-*-ubyte.gz")):
        sys.exit(f"--data: {options.data} lacks Fashion-MNIST's train-*-ubyte.gz files")
    fields |= {"workload": workload, "steps": EPOCH_STEPS[workload]}
    runs = [fields | {"contender": name, "data": str(options.data.resolve())} for name in names]
    sides = [interleaved_timing.RunTimings([], []) for _ in names]
    for _ in range(options.repeats):
        for side, timings in zip(
            sides, interleaved_timing.time_interleaved(runs, options.blocks, paths), strict=True
        ):
            side.ms.extend(timings.ms)
            side.records.extend(timings.records)
    losses = [row["loss"] for side in sides for row in side.records]
    # The "floor" workers each learn from half the data, so their loss differs.
    if "floor" not in names and max(losses) / min(losses) - 1 > LOSS_TOLERANCE:
        sys.exit(f"The losses of {names} on {workload} differ: {min(losses)} to {max(losses)}")
    return sides


def memory_ratio(contender, baseline):
    """Return the workers' peak memory relative to the baseline's, excluding imports.

    Both sides are counted with the memory that the baseline's imports take.
    """

    def growth(side):
        return median(row["peak_mb"] - row["baseline_mb"] for row in side.records)

    peak = median(row["peak_mb"] for row in baseline.records)
    return 1 + (growth(contender) - growth(baseline)) / peak


def draw_chart(results, path):
    """Save a bar chart of each contender's speed relative to DDP, with a panel per workload."""
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(workload for workload, _ in results))
    figure = Figure(figsize=(9, 2.6 * -(-len(workloads) // 2)), layout="constrained")
    for position, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, position, title=workload)
        speeds = {
            name: median(theirs / ours for ours, theirs in zip(contender.ms, ddp.ms, strict=True))
            for (result_workload, name), (contender, ddp) in results.items()
            if result_workload == workload and name in AGAINST_DDP
        }
        for name, speed in sorted((speeds | {"ddp": 1}).items(), key=lambda item: item[1]):
            colour = "tab:blue" if name.startswith("raytrainer") else "silver"
            axes.bar_label(axes.barh(name, speed, fc=colour), fmt="%.2f", padding=3)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Speed on two workers, over hand-written DDP's. More is better.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    """Time each chosen contender against its baseline, and print the table."""
    parser = report.parser(__doc__, only=[*BASELINES, *EPOCH_STEPS], repeats=1)
    add_options(parser)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    cases = [
        (workload, name)
        for workload in report.chosen(EPOCH_STEPS, options.only)
        for name in report.chosen(BASELINES, options.only)
        if workload == "fashion" or name not in FASHION_ONLY
        if workload != "short-epochs" or name in SHORT_EPOCH_CONTENDERS
    ]
    if not cases:
        parser.error("--only: these contenders do not run on these workloads")
    results, rows = {}, []
    for workload, name in cases:
        contender, baseline = measure((name, BASELINES[name]), workload, options)
        results[workload, name] = contender, baseline
        times = [f"{median(contender.ms):.2f}", BASELINES[name], f"{median(baseline.ms):.2f}"]
        ratios = [
            report.paired(baseline.ms, contender.ms),
            report.paired(contender.ms, baseline.ms),
        ]
        rows.append([workload, name, *times, *ratios, f"{memory_ratio(contender, baseline):.2f}x"])
        print(" ", *rows[-1], file=sys.stderr)
    ratios = [f"{what} over it" for what in ("speed", "time", "peak memory, imports aside,")]
    report.table(["workload", "contender", "ms a step", "baseline", "ms a step", *ratios], rows)
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
