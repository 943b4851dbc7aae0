"""Measure the seconds from a worker's death to the end of the next step, against Ray Train.

One of two workers kills itself after a step, alternately rank 0 and rank 1. An elastic run may go
on with one worker; a fixed one needs both. Ray Train has a checkpoint of that very step, so it has
no work to repeat.

    python benchmarks/recovery.py --repeats 2
"""

import harness
import report

# Each value is a function of `contenders/recovery_runs.py`, and whether the run is elastic.
CONTENDERS = {
    "raytrainer": ("raytrainer", True),
    "raytrainer-fixed": ("raytrainer", False),
    "ray-train": ("ray_train", True),
    "ray-train-fixed": ("ray_train", False),
}


def main():
    """Launch each contender's failing run, and print the recovery times."""
    options = report.parser(__doc__, only=CONTENDERS, repeats=3).parse_args()
    seconds = {name: [] for name in report.chosen(CONTENDERS, options.only)}
    for name in report.alternating_order(list(seconds), options.repeats):
        function, elastic = CONTENDERS[name]
        victim = len(seconds[name]) % harness.WORKERS
        rows = harness.launch(
            f"contenders.recovery_runs:{function}", elastic=elastic, victim=victim
        ).records
        (death,) = (row for row in rows if "died" in row)
        assert death["workers"] == harness.WORKERS, f"{name} had {death['workers']} workers"
        seconds[name].append(min(r["stepped"] for r in rows if "stepped" in r) - death["died"])
    report.print_comparison("death to the next step", seconds)


if __name__ == "__main__":
    main()
