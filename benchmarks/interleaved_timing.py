"""Times two endless runs against each other, so that the machine's drift hits both alike.

Both are alive at once, and take turns of two seconds. Out of its turn every process of a run is
stopped, so what it does in the background is charged to it, and never to the other. Its timers do
run on: what it does less often than once a turn, it does up to twice as often as it would alone.
"""

import contextlib
import time
from dataclasses import dataclass

import contenders
import harness
import numpy as np
import timeline

_TURN_SECONDS = 2.0
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Side:
    ms: list[float]  # For a step, in each turn.
    records: list[dict]  # Each worker's, from the end of its first epoch.


def duel(runs, blocks, paths=(None, None)):
    """A `Side` for each of two runs, given by their fields. `paths` lead their imports."""
    with contextlib.ExitStack() as stack:
        launches = [
            stack.enter_context(contenders.started(run | {"endless": True}, path))
            for run, path in zip(runs, paths, strict=True)
        ]
        _warm_up(launches, [run["contender"] for run in runs])
        turns = [[], []]
        for number in range(2 * (blocks + 2)):
            side = (number + 1) // 2 % 2  # There and back again.
            turns[side].append(_turn(launches[side]))
        return [
            Side(_by_turn(timeline.read(each.scratch), own), harness.records(each.scratch))
            for each, own in zip(launches, turns, strict=True)
        ]


def _warm_up(launches, names):
    """Until each has ended an epoch. One that has goes on, so that its start is over for good."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for launch, name in zip(launches, names, strict=True):
        count = 1 if name in contenders.ALONE else harness.WORKERS
        while len(harness.records(launch.scratch)) < count:
            launch.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"No epoch has ended within {_PATIENCE_SECONDS} s")
            time.sleep(0.2)
    time.sleep(5)
    for launch in launches:
        launch.freeze()


def _turn(launch):
    launch.check()
    launch.thaw()
    began = time.monotonic()
    time.sleep(_TURN_SECONDS)
    ended = time.monotonic()
    launch.freeze()
    return began, ended


def _by_turn(step_ends, turns):
    """A step that a turn cuts counts in proportion. The first and the last turn do not count."""
    edges = np.ravel(turns)
    own_time = np.cumsum([[0, ended - began] for began, ended in turns])
    ends = np.interp(step_ends, edges, own_time)
    borders = own_time[1::2][:-1]
    steps = np.interp(borders, ends, np.arange(len(ends)))
    return list(np.diff(borders) / np.diff(steps) * 1e3)
