"""Memory: its growth over a long run, AdamW's state under "zero1", and gradient checkpointing.

It exits with an error if a process grows by over 10% between a tenth of the run and its end,
if "zero1" leaves a worker over 55% of the state, or if checkpointing does not lower the peak.
"""

import sys

import harness
import report

MOST_GROWTH = 0.10
MOST_SHARE = 0.55


def growth(options):
    first, last = harness.launch("contenders.memory_runs:long_run", steps=options.steps).records
    changes = {name: last["mb"][name] / mb - 1 for name, mb in first["mb"].items()}
    report.table(
        ["process", *(f"RSS at step {row['step']:,}, MB" for row in (first, last)), "growth"],
        [
            [name, f"{first['mb'][name]:.0f}", f"{last['mb'][name]:.0f}", f"{change:+.1%}"]
            for name, change in changes.items()
        ],
    )
    return [f"{name} grew by {c:.0%}" for name, c in changes.items() if c > MOST_GROWTH]


def zero1(options):
    rows = harness.launch("contenders.memory_runs:strategies").records
    whole = next(row["state_mb"] for row in rows if row["label"] == "ddp")
    rows.sort(key=lambda row: (row["label"], row["rank"]))
    report.table(
        ["strategy", "worker", "AdamW's state, MB", "share"],
        [
            [row["label"], row["rank"], f"{row['state_mb']:.1f}", f"{row['state_mb'] / whole:.1%}"]
            for row in rows
        ],
    )
    most = max(row["state_mb"] for row in rows if row["label"] == "zero1") / whole
    return [f"A zero1 worker holds {most:.0%} of the state"] if most > MOST_SHARE else []


def checkpointing(options):
    off, on = (
        harness.launch("contenders.memory_runs:recomputing", on=on).records[0]
        for on in (False, True)
    )
    report.table(
        ["grad_checkpointing", "peak RSS, MB", "over the imports, MB", "loss"],
        [
            [row["label"], f"{row['peak_mb']:.0f}", f"{row['added_mb']:.0f}", f"{row['loss']:.6f}"]
            for row in (off, on)
        ],
    )
    return [] if on["peak_mb"] < off["peak_mb"] else ["Gradient checkpointing saved no memory"]


PARTS = {"growth": growth, "zero1": zero1, "checkpointing": checkpointing}


def main():
    parser = report.parser(__doc__, only=PARTS)
    parser.add_argument("--steps", type=int, default=200_000, help="of the long run")
    options = parser.parse_args()
    if options.steps < 10:
        parser.error("--steps must be at least 10")
    problems = [p for name in report.chosen(PARTS, options.only) for p in PARTS[name](options)]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
