"""Measure what a worker's death costs, against Ray Train. Each run has two workers.

`once`: the seconds from a death to the end of the next step. One worker kills itself after a step,
alternately rank 0 and rank 1. Ray Train has a checkpoint of that very step, so it has no work to
repeat.

`repeated`: the share of the time that is spent training, while a worker is killed every
`--seconds`. Both libraries train the transformer, and save after each epoch of 100 steps. The time
between two new steps counts as recovering if it has a death, so that includes steps that are done
again. Otherwise it counts as a pause if it is over ten times the median. The steps per second also
show what slows the other steps down.

An elastic run may go on with one worker, and a fixed one needs both. `raytrainer-own-ray` is a
fixed run on the Ray that raytrainer starts itself. All others run on an ordinary local Ray, whose
workers start as a cluster's do.

    python benchmarks/recovery.py --only once --repeats 2
"""

import time

import harness
import numpy as np
import report
import timeline

# Each value is a function of `contenders/recovery_runs.py`, with its arguments.
CONTENDERS = {
    "raytrainer": ("raytrainer", {}),
    "raytrainer-standby": ("raytrainer", {"standby": 1}),
    "raytrainer-own-ray": ("raytrainer", {"own_ray": True}),
    "raytrainer-elastic": ("raytrainer", {"elastic": True}),
    "ray-train": ("ray_train", {}),
    "ray-train-elastic": ("ray_train", {"elastic": True}),
}
PARTS = ("once", "repeated")
_PAUSE_FACTOR = 10


def launch_arguments(name, **deaths):
    """Return the harness's arguments for a contender and a schedule of deaths."""
    function, arguments = CONTENDERS[name]
    return {"target": f"contenders.recovery_runs:{function}", **arguments, **deaths}


def seconds_to_next_step(name, victim):
    """Run a contender with one death, and return the seconds from it to the next step's end."""
    rows = harness.launch(**launch_arguments(name, victim=victim)).records
    (death,) = (row for row in rows if "died" in row)
    assert death["workers"] == harness.WORKERS, f"{name} had {death['workers']} workers"
    return min(row["stepped"] for row in rows if "stepped" in row) - death["died"]


def training_share(name, seconds, deaths):
    """Run a contender through `deaths` periods, and return its row of the table."""
    with harness.started(**launch_arguments(name, seconds=seconds)) as running:
        while len(rows := harness.records(running.scratch)) < deaths:
            running.check()
            time.sleep(1)
        start = timeline.read(running.scratch)[0]
        end = start + deaths * seconds
        while (step_ends := timeline.read(running.scratch))[-1] < end:
            running.check()
            time.sleep(1)
    assert rows[deaths - 1]["died"] < end, f"{name} was too slow to be killed {deaths} times"
    borders = np.array([*step_ends[step_ends < end], end])
    durations = np.diff(borders)
    is_pause = durations > _PAUSE_FACTOR * np.median(durations)
    has_death = np.histogram([row["died"] for row in rows], borders)[0] > 0
    parts = ~is_pause & ~has_death, has_death, is_pause & ~has_death
    shares = [f"{durations[part].sum() / (end - start):.1%}" for part in parts]
    return [name, *shares, f"{len(durations) / (end - start):.1f}"]


def main():
    """Launch each contender's failing runs, and print a table for each part."""
    parser = report.parser(__doc__, only=[*PARTS, *CONTENDERS], repeats=3)
    parser.add_argument("--seconds", type=float, default=30, help="between two repeated deaths")
    parser.add_argument("--deaths", type=int, default=4, help="in each run of `repeated`")
    options = parser.parse_args()
    parts, names = report.chosen(PARTS, options.only), report.chosen(CONTENDERS, options.only)
    if "once" in parts:
        seconds = {name: [] for name in names}
        for name in report.alternating_order(names, options.repeats):
            seconds[name].append(seconds_to_next_step(name, len(seconds[name]) % harness.WORKERS))
        rows = [[name, report.spread(times)] for name, times in seconds.items()]
        report.table(["contender", "death to the next step, s"], rows)
    if "repeated" in parts:
        rows = [training_share(name, options.seconds, options.deaths) for name in names]
        report.table(
            ["contender", "training", "recovering", "other pauses", "steps a second"], rows
        )


if __name__ == "__main__":
    main()
