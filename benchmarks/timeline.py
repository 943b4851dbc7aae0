"""Records when each step of a run ended, in a file that survives if the run is killed."""

import numpy as np

STEPS = 2_000_000  # No run gets this far.


def create(folder):
    """Return a file-backed array for the `time.monotonic()` at the end of each step.

    All processes of a machine share that clock.
    """
    return np.memmap(folder / "timeline", np.float64, "w+", shape=STEPS).data


def reopen(folder):
    """Return the array that `create` has made, for another process to write to."""
    return np.memmap(folder / "timeline", np.float64, "r+").data


def read(folder):
    """Return the end times of the steps that were recorded in `folder`."""
    return np.trim_zeros(np.fromfile(folder / "timeline"), "b")
