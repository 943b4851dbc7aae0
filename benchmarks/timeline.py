"""When each step of a run ended, in a file that outlasts the run's being killed."""

import numpy as np

STEPS = 2_000_000  # No run gets this far.


def create(folder):
    """For the steps' `time.monotonic()`, which all processes of a machine share."""
    return np.memmap(folder / "timeline", np.float64, "w+", shape=STEPS).data


def read(folder):
    return np.trim_zeros(np.fromfile(folder / "timeline"), "b")
