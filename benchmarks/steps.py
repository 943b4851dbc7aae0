"""The time and memory of a training step, beside hand-written DDP and other trainers.

All get the same model, weights, data, order, global batch and AdamW, and one thread a worker.
Each contender is timed against its baseline, in turns that `interleaved_timing.py` describes. All of a run's
time counts, with loading, logging and the ends of epochs. `plain` and `raytrainer-local`
(workers=0) are one process; the others are two workers. `--only` takes contenders, workloads or
both. A repeat launches both sides anew.
"""

import sys
from pathlib import Path
from statistics import median

import interleaved_timing
import report

EPOCH_STEPS = {"mlp": 2000, "fashion": 468, "cnn": 150, "transformer": 60}
AGAINST_DDP = ("floor", "raytrainer", "raytrainer-tcp", "accelerate", "ray-train", "lightning")
ON_FASHION = {  # With their baselines.
    "raytrainer-zero1": "raytrainer",
    "raytrainer-deterministic": "raytrainer",
    "raytrainer-panel": "raytrainer",
    "raytrainer-local": "plain",
}
BASELINES = dict.fromkeys(AGAINST_DDP, "ddp") | ON_FASHION
LOSS_TOLERANCE = 0.01  # Sums in another order round differently, and AdamW amplifies that.


def add_options(parser):
    parser.add_argument("--blocks", type=int, default=10, help="each is a turn for both sides")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")


def measure(names, workload, options, paths=(None, None), **fields):
    """A `Side` for each of two contenders, with all their repeats."""
    if workload in ("fashion", "cnn") and not any(options.data.glob("train-*-ubyte.gz")):
        sys.exit(f"--data: {options.data} lacks Fashion-MNIST's train-*-ubyte.gz files")
    fields |= {"workload": workload, "steps": EPOCH_STEPS[workload]}
    runs = [fields | {"contender": name, "data": str(options.data.resolve())} for name in names]
    sides = [interleaved_timing.Side([], []) for _ in names]
    for _ in range(options.repeats):
        for side, found in zip(
            sides, interleaved_timing.duel(runs, options.blocks, paths), strict=True
        ):
            side.ms.extend(found.ms)
            side.records.extend(found.records)
    losses = [row["loss"] for side in sides for row in side.records]
    # The floor's workers learn from half the data each.
    if "floor" not in names and max(losses) / min(losses) - 1 > LOSS_TOLERANCE:
        sys.exit(f"The losses of {names} on {workload} differ: {min(losses)} to {max(losses)}")
    return sides


def memory_ratio(own, baseline):
    """Of the workers' peaks, with the imports of the baseline on both sides."""

    def growth(side):
        return median(row["peak_mb"] - row["baseline_mb"] for row in side.records)

    peak = median(row["peak_mb"] for row in baseline.records)
    return 1 + (growth(own) - growth(baseline)) / peak


def draw(results, path):
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(workload for workload, _ in results))
    figure = Figure(figsize=(9, 2.6 * -(-len(workloads) // 2)), layout="constrained")
    for place, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, place, title=workload)
        speeds = {
            name: median(theirs / ours for ours, theirs in zip(own.ms, ddp.ms, strict=True))
            for (on, name), (own, ddp) in results.items()
            if on == workload and name in AGAINST_DDP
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
    parser = report.parser(__doc__, only=[*BASELINES, *EPOCH_STEPS], repeats=1)
    add_options(parser)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    duels = [
        (workload, name)
        for workload in report.chosen(EPOCH_STEPS, options.only)
        for name in report.chosen(BASELINES, options.only)
        if workload == "fashion" or name not in ON_FASHION
    ]
    if not duels:
        parser.error("--only: these contenders run on the workload `fashion` alone")
    results, rows = {}, []
    for workload, name in duels:
        own, baseline = measure((name, BASELINES[name]), workload, options)
        results[workload, name] = own, baseline
        times = [f"{median(own.ms):.2f}", BASELINES[name], f"{median(baseline.ms):.2f}"]
        ratios = [report.paired(baseline.ms, own.ms), report.paired(own.ms, baseline.ms)]
        rows.append([workload, name, *times, *ratios, f"{memory_ratio(own, baseline):.2f}x"])
        print(" ", *rows[-1], file=sys.stderr)
    ratios = [f"{what} over it" for what in ("speed", "time", "peak memory, imports aside,")]
    report.table(["workload", "contender", "ms a step", "baseline", "ms a step", *ratios], rows)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
