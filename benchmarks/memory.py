"""Measure memory: its growth in a long run, and what "zero1" and activation checkpointing save.

The script exits with an error if one of these checks fails:

- growth: no process's RSS grows by more than 10% between a tenth of the run and its end.
- zero1: no worker holds more than 55% of the AdamW state that it holds under "ddp".
- checkpointing: the peak RSS is lower with `grad_checkpointing` than without.

    python benchmarks/memory.py --only zero1 checkpointing
"""

import sys

import harness
import report

MAX_GROWTH = 0.10
MAX_STATE_SHARE = 0.55


def check_growth(options):
    """Print each process's RSS growth over a long run, and return a message for each excess."""
    first, last = harness.launch("contenders.memory_runs:long_run", steps=options.steps).records
    changes = {name: last["mb"][name] / mb - 1 for name, mb in first["mb"].items()}
    report.table(
        ["process", *(f"RSS at step {row['step']:,}, MB" for row in (first, last)), "growth"],
        [
            [name, f"{first['mb'][name]:.0f}", f"{last['mb'][name]:.0f}", f"{change:+.1%}"]
            for name, change in changes.items()
        ],
    )
    return [f"{name} grew by {c:.0%}" for name, c in changes.items() if c > MAX_GROWTH]


def check_zero1(options):
    """Print each rank's optimizer state size, and return a message if "zero1" saves too little."""
    rows = harness.launch("contenders.memory_runs:compare_strategies").records
    unsharded_mb = next(row["state_mb"] for row in rows if row["label"] == "ddp")
    rows.sort(key=lambda row: (row["label"], row["rank"]))
    report.table(
        ["strategy", "rank", "AdamW's state, MB", "share"],
        [
            [
                row["label"],
                row["rank"],
                f"{row['state_mb']:.1f}",
                f"{row['state_mb'] / unsharded_mb:.1%}",
            ]
            for row in rows
        ],
    )
    largest_share = max(row["state_mb"] for row in rows if row["label"] == "zero1") / unsharded_mb
    return (
        [f"A zero1 worker holds {largest_share:.0%} of the state"]
        if largest_share > MAX_STATE_SHARE
        else []
    )


def check_activation_checkpointing(options):
    """Print the peak RSS with and without checkpointing, and return any failure message."""
    off, on = (
        harness.launch("contenders.memory_runs:activation_checkpointing", enabled=enabled).records[
            0
        ]
        for enabled in (False, True)
    )
    report.table(
        ["grad_checkpointing", "peak RSS, MB", "over the imports, MB", "loss"],
        [
            [row["label"], f"{row['peak_mb']:.0f}", f"{row['added_mb']:.0f}", f"{row['loss']:.6f}"]
            for row in (off, on)
        ],
    )
    return [] if on["peak_mb"] < off["peak_mb"] else ["Gradient checkpointing saved no memory"]


CHECKS = {
    "growth": check_growth,
    "zero1": check_zero1,
    "checkpointing": check_activation_checkpointing,
}


def main():
    """Run the chosen checks, and exit with the messages of those that fail."""
    parser = report.parser(__doc__, only=CHECKS)
    parser.add_argument("--steps", type=int, default=200_000, help="steps of the long run")
    options = parser.parse_args()
    if options.steps < 10:
        parser.error("--steps must be at least 10")
    problems = [p for name in report.chosen(CHECKS, options.only) for p in CHECKS[name](options)]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
