"""Times two endless runs against each other, so that the machine's drift affects both alike.

Both runs are alive at once, and alternate in turns of two seconds. Outside its turn every process
of a run is suspended, so its background work is charged to it and never to the other run. Its
timers keep running, though: work that is due less often than once a turn happens up to twice as
often per step as it would in a run alone.
"""

import contextlib
import time
from dataclasses import dataclass

import contenders
import harness
import numpy as np
import timeline

_TURN_SECONDS = 2.0
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class RunTimings:
    """Holds the measurements of one of the two runs."""

    ms: list[float]  # The milliseconds per step in each turn.
    records: list[dict]  # Each worker's loss and memory at the end of its first epoch.


def time_interleaved(runs, blocks, paths=(None, None)):
    """Time two runs in `blocks` counted turns each, and return a `RunTimings` for each run.

    `runs` are the fields of two `Run`s. Each of `paths` goes first on its run's import path.
    """
    with contextlib.ExitStack() as stack:
        launches = [
            stack.enter_context(contenders.started(run | {"endless": True}, path))
            for run, path in zip(runs, paths, strict=True)
        ]
        _warm_up(launches, [run["contender"] for run in runs])
        turns = [[], []]
        for number in range(2 * (blocks + 2)):
            side = (number + 1) // 2 % 2  # The order is A B B A A B ..., which cancels drift.
            turns[side].append(_run_turn(launches[side]))
        return [
            RunTimings(
                _ms_per_step(timeline.read(launch.scratch), run_turns),
                harness.records(launch.scratch),
            )
            for launch, run_turns in zip(launches, turns, strict=True)
        ]


def _warm_up(launches, names):
    """Wait until both runs have finished an epoch and settled, and then suspend them.

    The run that gets there first keeps training, so that its start-up work is over for good.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for launch, name in zip(launches, names, strict=True):
        count = 1 if name in contenders.SINGLE_PROCESS else harness.WORKERS
        while len(harness.records(launch.scratch)) < count:
            launch.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"No epoch has ended within {_TIMEOUT_SECONDS} s")
            time.sleep(0.2)
    time.sleep(5)
    for launch in launches:
        launch.suspend()


def _run_turn(launch):
    """Let a suspended run train for one turn, and return the turn's start and end times."""
    launch.check()
    launch.resume()
    start = time.monotonic()
    time.sleep(_TURN_SECONDS)
    end = time.monotonic()
    launch.suspend()
    return start, end


def _ms_per_step(step_ends, turns):
    """Return the milliseconds per step in each turn except the first and the last.

    A step that spans several turns counts towards each in proportion.
    """
    edges = np.ravel(turns)
    running_time = np.cumsum([[0, end - start] for start, end in turns])
    ends = np.interp(step_ends, edges, running_time)
    borders = running_time[1::2][:-1]
    steps = np.interp(borders, ends, np.arange(len(ends)))
    return list(np.diff(borders) / np.diff(steps) * 1e3)
