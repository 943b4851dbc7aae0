"""Names the points at which a fault can be injected, and passes requests for one to workers."""

import json
import os
from typing import NamedTuple


class Point(NamedTuple):
    """Says where in a worker a fault is injected: in a hook, or in the first `call` after it."""

    hook: str
    call: str | None = None  # As `module:Class.method`.
    first_only: bool = False  # Only rank 0 reaches this point.
    in_regroup: bool = False  # The point is reached only when a new generation of workers starts.


_STORE = "raytrainer.checkpoint.store:CheckpointStore"
POINTS = {
    "in on_start": Point("on_start", in_regroup=True),
    "in on_step_end": Point("on_step_end"),
    "in on_validation_end": Point("on_validation_end"),
    "in on_epoch_end": Point("on_epoch_end"),
    "in an update": Point("on_step_end", "raytrainer.optim.ema:MovingAverage.update"),
    "between a validation and its save": Point("on_validation_end", "raytrainer:Training.save"),
    "in a save's staging": Point(
        "on_step_end", "raytrainer.state.distributed_state:DistributedState.gather_state_dict"
    ),
    "in a save's write": Point("on_step_end", f"{_STORE}.write", first_only=True),
    "in a control sync": Point(
        "on_step_end", "raytrainer.train.error_sync:ErrorSync.broadcast_result"
    ),
    "in a regroup": Point(
        "on_step_end", "raytrainer.runtime.worker_fit:FitSession.run", in_regroup=True
    ),
}


class Trap:
    """Passes a request for one fault from the supervisor to a worker, through files in a folder.

    The request is "set" by the supervisor, "armed" once a worker has claimed it, and "sprung" once
    the fault is injected. A worker claims it by renaming its file, so only one can succeed.
    """

    def __init__(self, folder):
        self._folder = folder

    def set(self, name, rank, signal):
        """Request a fault at the point `name`, on `rank` or, if that is None, on any worker.

        `signal` is a signal's number, the name of a function to call, or None to raise an error.
        """
        for stale_file in self._folder.glob("trap.*"):
            stale_file.unlink()
        (self._folder / "draft").write_text(json.dumps([name, rank, signal]))
        (self._folder / "draft").rename(self._folder / "trap.set")

    def take(self, hook, rank):
        """Claim a request that is for this hook and rank. Return its point and signal, or None."""
        try:
            name, wanted_rank, signal = json.loads((self._folder / "trap.set").read_text())
            if POINTS[name].hook != hook or wanted_rank not in (None, rank):
                return None
            (self._folder / "trap.set").rename(self._folder / f"trap.armed.{os.getpid()}")
        except FileNotFoundError:
            return None
        return POINTS[name], signal

    def spring(self):
        """Record that this process is about to inject the fault."""
        (self._folder / f"trap.sprung.{os.getpid()}").touch()

    def armed(self):
        """Return the pid of the worker that has claimed the request, or None."""
        return self._pid_in_state("armed")

    def sprung(self):
        """Return the pid of the worker that has injected the fault, or None."""
        return self._pid_in_state("sprung")

    def _pid_in_state(self, state):
        return next((int(path.suffix[1:]) for path in self._folder.glob(f"trap.{state}.*")), None)
