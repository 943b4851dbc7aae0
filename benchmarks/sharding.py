"""Measure FSDP against a hand-written `fully_shard` loop, and its replicas, recovery and memory.

- step: two transformers under torchrun, one of 8 blocks and one of 32 small ones. In the same two
  processes, short turns of raytrainer alternate with turns of the hand-written loop on the same
  batches. Both must reach the same loss. After each turn each side saves, and waits until the
  checkpoint is written. The peer is `async_save`, without cached staging buffers, since those need
  a GPU.
- replication: the same model on Ray. The figure is the share of 100 s in which training waits for
  in-memory replicas.
- recovery: one of three workers kills itself. The time runs until the other two finish a step.
- memory: four workers train an MLP with AdamW, save, and resume in new processes. An in-memory
  replica is made before each save. The figure is the highest peak RSS of any process of each kind.

    python benchmarks/sharding.py --only step memory
"""

import harness
import report

SHAPE = {"context": 64, "width": 384, "layers": 8, "heads": 6}  # 14 million parameters.
STEP_SHAPES = {
    "8 blocks": SHAPE,
    "32 small blocks": {"context": 16, "width": 64, "layers": 32, "heads": 2},  # 1.6 million.
}
# Each entry is a strategy, and the size of the weights in units of 0.4 GB.
MEMORY_CASES = [("ddp", 1), ("zero1", 1), ("main", 1), ("fsdp", 1), ("fsdp", 4)]


def report_step(options):
    """Print the step time and the save pause of raytrainer and of the hand-written loop."""
    for name, shape in STEP_SHAPES.items():
        run = "contenders.sharding_runs:time_steps_and_saves"
        rows = harness.launch(run, torchrun=True, turns=options.turns, shape=shape).records
        report_turns(name, rows)


def report_turns(model, rows):
    """Print one model's step times and save pauses, without those of the first turn."""
    for quantity in ("step", "pause"):
        ms = {name: [row[quantity][name] * 1e3 for row in rows[1:]] for name in rows[0][quantity]}
        ratios = {
            n: [a / b for a, b in zip(ms["raytrainer"], t, strict=True)] for n, t in ms.items()
        }
        report.table(
            [f"{quantity}, {model}", "ms", "raytrainer's over it, turn by turn"],
            [[name, report.spread(t, 0), report.spread(ratios[name])] for name, t in ms.items()],
        )


def report_replication(options):
    """Print the time that training waits for in-memory replicas."""
    (row,) = harness.launch("contenders.sharding_runs:time_replication").records
    share = f"{sum(row['copies']) / row['seconds']:.2%}"
    ms_each = report.spread([seconds * 1e3 for seconds in row["copies"]], 0)
    report.table(["replications", "ms each", "share"], [[len(row["copies"]), ms_each, share]])


def report_recovery(options):
    """Print the seconds from a worker's death to the next step, with each rank as the victim."""
    seconds = []
    for victim in range(3):
        died, stepped = harness.launch(
            "contenders.sharding_runs:time_recovery", victim=victim
        ).records
        seconds.append(stepped["time"] - died["time"])
    report.table(["death to the next step, s"], [[report.spread(seconds)]])


def report_memory(options):
    """Print the peak RSS of the workers and the other processes under each strategy."""
    rows = []
    for strategy, times in MEMORY_CASES:
        case = {"strategy": strategy, "times": times, "storage_path": options.storage_path}
        peaks = harness.launch("contenders.sharding_runs:measure_peaks", **case).records
        rows.append([strategy, f"{0.4 * times:.1f}", *(f"{row['gb']:.2f}" for row in peaks)])
    columns = ["a fresh worker", "a resumed one", "any other process", "with result.model"]
    report.table(["peak GB", "weights", *columns], rows)


PARTS = {
    "step": report_step,
    "replication": report_replication,
    "recovery": report_recovery,
    "memory": report_memory,
}


def main():
    """Run the chosen parts of the benchmark."""
    parser = report.parser(__doc__, only=PARTS)
    parser.add_argument("--turns", type=int, default=11, help="the first is not counted")
    parser.add_argument("--storage-path", default="runs", help="a URI; else a scratch folder")
    options = parser.parse_args()
    for name in report.chosen(PARTS, options.only):
        PARTS[name](options)


if __name__ == "__main__":
    main()
