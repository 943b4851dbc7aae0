"""The named points at which a worker can be struck, and the files that order a strike."""

import json
import os
from typing import NamedTuple


class Point(NamedTuple):
    hook: str  # The victim is struck in this hook, or from there on:
    call: str | None = None  # As soon as this is called.
    first_only: bool = False  # Only worker 0 gets there.
    in_regroup: bool = False


_STORE = "raytrainer.checkpoint.store:CheckpointStore"
POINTS = {
    "in on_start": Point("on_start", in_regroup=True),
    "in on_step_end": Point("on_step_end"),
    "in on_validation_end": Point("on_validation_end"),
    "in on_epoch_end": Point("on_epoch_end"),
    "in an update": Point("on_step_end", "raytrainer.optim.ema:MovingAverage.update"),
    "between a validation and its save": Point("on_validation_end", "raytrainer:Training.save"),
    "in a save's copy": Point(
        "on_step_end", "raytrainer.state.distributed_state:DistributedState.gather_state_dict"
    ),
    "in a save's write": Point("on_step_end", f"{_STORE}.write", first_only=True),
    "in a meeting": Point("on_step_end", "raytrainer.train.errors:ErrorSync.broadcast_result"),
    "in a regroup": Point(
        "on_step_end", "raytrainer.runtime.fit_session:FitSession.run", in_regroup=True
    ),
}


class Trap:
    """Its file is renamed as it goes: set, armed, sprung. So only one worker takes it."""

    def __init__(self, folder):
        self._folder = folder

    def set(self, name, rank, signal):
        """Without a `rank` any worker will do. `signal` is a number, a function's name, or `None`.

        With `None` the worker raises.
        """
        for old in self._folder.glob("trap.*"):
            old.unlink()
        (self._folder / "draft").write_text(json.dumps([name, rank, signal]))
        (self._folder / "draft").rename(self._folder / "trap.set")

    def take(self, hook, rank):
        """The point and the signal, if the trap is for this worker in this hook."""
        try:
            name, victim, signal = json.loads((self._folder / "trap.set").read_text())
            if POINTS[name].hook != hook or victim not in (None, rank):
                return None
            (self._folder / "trap.set").rename(self._folder / f"trap.armed.{os.getpid()}")
        except FileNotFoundError:
            return None
        return POINTS[name], signal

    def spring(self):
        (self._folder / f"trap.sprung.{os.getpid()}").touch()

    def armed(self):
        return self._victim("armed")

    def sprung(self):
        return self._victim("sprung")

    def _victim(self, state):
        return next((int(path.suffix[1:]) for path in self._folder.glob(f"trap.{state}.*")), None)
