"""The small vote that goes with each step's gradients. All read it, so all branch alike."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np
import torch

# A ballot's flags.
DATA = 1  # It had a window, if perhaps no piece of it.
LAST = 2  # That window ends the epoch.
MEET = 4  # Meet at the coordinator after this step.
HALT = 8  # Drop this step and meet: it failed, or was asked to stop before the step began.
OUT_OF_MEMORY = 16
RELAYOUT = 32  # The set of trained parameters has changed, or a hook has kept a gradient.
STRAYS = 64  # It has gradients that the flat buffers do not hold.
NONFINITE = 128  # It saw that for itself, where the sums would not show it.
TOO_SMALL = 256  # The step failed on a piece of one sample.
RESHAPED = 512  # A buffer has changed its shape or type.
STIRRED = 1024  # A buffer that was resting has changed.
AGAIN = 2048  # It took a shortcut that this step does not allow, and will not next time.
LOGGED = 4096  # It has logged numbers, or results of metric functions.
REPLAN = 8192  # Its loss does not fit the plan for the global batch.
STATEFUL = 16384  # Its `context().state` is not empty.
DROPPED = HALT | OUT_OF_MEMORY | RELAYOUT | TOO_SMALL | AGAIN | REPLAN


class RankStatus(NamedTuple):
    flags: int = 0
    weight: float = 0.0
    loss: float = 0.0  # Times the weight.
    samples: int = 0
    fingerprint: int = 0


_FORMAT = struct.Struct("=qddqq")
_LIMBS = _FORMAT.size // 2


class StepStatus:
    def __init__(self, ballots: list[RankStatus]) -> None:
        self.ballots = ballots
        self.flags = 0
        for ballot in ballots:
            self.flags |= ballot.flags
        self.weight = math.fsum(ballot.weight for ballot in ballots)
        self.loss = sum(ballot.loss for ballot in ballots)
        self.samples = sum(ballot.samples for ballot in ballots)

    @property
    def halted(self) -> bool:
        return bool(self.flags & HALT)

    @property
    def wants_meeting(self) -> bool:
        return bool(self.flags & (MEET | HALT))

    @property
    def agreed(self) -> bool:
        """Whether all workers read the same data."""
        return len({(b.fingerprint, b.flags & (DATA | LAST)) for b in self.ballots}) == 1


class StatusBuffer:
    """A float32 region that is summed along with the gradients.

    Each worker writes its ballot into a slot of its own, 16 bits to a float, and zeros into the
    others. The sum is then everybody's ballot, exactly. The counts of the workers that have a
    gradient for each parameter come first.
    """

    @staticmethod
    def length(workers: int, parameters: int) -> int:
        return parameters + workers * _LIMBS

    def __init__(self, region: torch.Tensor, rank: int, parameters: int) -> None:
        floats = region.numpy()
        self._used, self._slots = floats[:parameters], floats[parameters:]
        self._own = self._slots[rank * _LIMBS : (rank + 1) * _LIMBS]
        self._limbs = np.zeros(_LIMBS, np.uint16)
        self._bytes = self._limbs.data.cast("B")

    def cast(self, ballot: RankStatus, used: list[bool]) -> None:
        self._used[:] = used
        self._slots.fill(0)
        _FORMAT.pack_into(self._bytes, 0, *ballot)
        self._own[:] = self._limbs

    def count(self) -> tuple[StepStatus, list[float]]:
        raw = self._slots.astype(np.uint16).tobytes()
        return StepStatus(
            [RankStatus(*fields) for fields in _FORMAT.iter_unpack(raw)]
        ), self._used.tolist()
