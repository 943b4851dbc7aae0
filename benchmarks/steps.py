"""The time and memory of a training step, beside hand-written DDP and other trainers.

All get the same model, weights, data, order, global batch and AdamW, and one thread a worker.
A time is the wall time between two given steps, with loading, logging and one epoch's end in it.
`plain` and `raytrainer-local` (workers=0) are one process; the others are two workers.
`--only` takes contenders, workloads or both. A repeat launches every contender anew; a round
times it once more within the same launch, which is cheaper.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import contenders
import report

EPOCH_STEPS = {"mlp": 2000, "fashion": 468, "cnn": 150, "transformer": 60}
FASHION_ONLY = ("raytrainer-panel", "plain", "raytrainer-local")
BASELINES = {"raytrainer-panel": "raytrainer", "plain": "plain", "raytrainer-local": "plain"}
LOSS_TOLERANCE = 0.01  # Sums in another order round differently, and AdamW amplifies that.


def plan(names, options):
    """The rehearsals and the timed runs of one launch."""

    def run(name, workload, steps):
        warmup = min(max(steps // 10, 5), steps)
        return {"contender": name, "workload": workload, "steps": steps, "warmup": warmup}

    runs = [
        run(name, workload, max(round(EPOCH_STEPS[workload] * options.length), 1))
        for workload in report.chosen(EPOCH_STEPS, options.only)
        for name in report.in_turn(names, options.rounds)
        if workload == "fashion" or name not in FASHION_ONLY
    ]
    # These take the costs of a first use, such as MLflow's migrations, and are not counted.
    rehearsals = [run(name, "mlp", 2) | {"number": -1} for name in names]
    data = str(options.data)
    return rehearsals, [each | {"number": n, "data": data} for n, each in enumerate(runs)]


def measure(options):
    """For each workload and contender, each figure of each run."""
    launches = defaultdict(list)
    for name in report.chosen(contenders.MODULES, options.only):
        launches[contenders.MODULES[name]].append(name)
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for module in report.in_turn(list(launches), options.repeats):
        rehearsals, runs = plan(launches[module], options)
        launches[module].reverse()
        records = contenders.launch(rehearsals + runs).records if runs else []
        for run in runs:
            workers = [row for row in records if row["number"] == run["number"]]
            figures = results[run["workload"]][run["contender"]]
            figures["ms"].append(max(row["ms"] for row in workers))
            figures["peak"].append(max(row["peak_mb"] for row in workers))
            figures["growth"].append(max(row["peak_mb"] - row["baseline_mb"] for row in workers))
            figures["loss"] += [row["loss"] for row in workers]
            progress = f"  {run['contender']}, {run['workload']}: {figures['ms'][-1]:.2f} ms"
            print(progress, file=sys.stderr)
    return {
        workload: {name: found[name] for name in contenders.MODULES if name in found}
        for workload, found in results.items()
    }


def show(results):
    times, memory = [], []
    for workload, found in results.items():
        ours, ddp = found.get("raytrainer", {}), found.get("ddp")
        for name, figures in found.items():
            baseline = BASELINES.get(name, "ddp")
            speed = report.ratio(found.get(baseline, {}).get("ms"), figures["ms"])
            lead = "" if name in BASELINES else report.ratio(figures["ms"], ours.get("ms"))
            cells = [report.spread(figures["ms"]), speed and f"{speed} {baseline}", lead]
            times.append([workload, name, *cells, f"{median(figures['loss']):.4f}"])
            if name not in BASELINES:
                peak, growth = median(figures["peak"]), median(figures["growth"])
                extra = ddp and (growth - median(ddp["growth"])) / median(ddp["peak"])
                aside = f"{1 + extra:.2f}x" if ddp else ""
                memory.append([workload, name, f"{peak:.0f}", f"{growth:.0f}", aside])
    about = ["workload", "contender"]
    report.table([*about, "ms a step", "speed", "raytrainer's lead", "final loss"], times)
    report.table(
        [*about, "a worker's peak RSS, MB", "growth after imports", "over DDP's, imports aside"],
        memory,
    )


def check_losses(results):
    for workload, found in results.items():
        # The floor's workers learn from half the data each.
        losses = [x for name, figures in found.items() if name != "floor" for x in figures["loss"]]
        if not all(abs(loss / losses[0] - 1) <= LOSS_TOLERANCE for loss in losses):
            sys.exit(f"\nThe losses on {workload} differ: {min(losses)} to {max(losses)}")
    print(f"\nAll but the floor reach the same loss, within {LOSS_TOLERANCE:.0%}.")


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6 * -(-len(results) // 2)), layout="constrained")
    for place, (workload, found) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 2), 2, place, title=workload)
        times = {name: figures["ms"] for name, figures in found.items() if name not in BASELINES}
        for name, ms in sorted(times.items(), key=lambda item: -median(item[1])):
            middle = median(ms)
            colour = "tab:blue" if name.startswith("raytrainer") else "silver"
            bar = axes.barh(name, middle, xerr=[[middle - min(ms)], [max(ms) - middle]], fc=colour)
            axes.bar_label(bar, fmt="%.1f", padding=3)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Milliseconds a step on two workers: median and range. Less is better.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = report.parser(__doc__, only=[*contenders.MODULES, *EPOCH_STEPS], repeats=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--length", type=float, default=1.0, help="multiplies the timed steps")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    options.data = options.data.resolve()
    needs_data = {"fashion", "cnn"} & set(report.chosen(EPOCH_STEPS, options.only))
    if needs_data and not any(options.data.glob("train-*-ubyte.gz")):
        parser.error(f"--data: {options.data} lacks Fashion-MNIST's train-*-ubyte.gz files")
    results = measure(options)
    if not results:
        parser.error("--only: these contenders run on the workload `fashion` alone")
    show(results)
    check_losses(results)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
