"""Defines the status that ranks exchange with each step's gradients, so all branch alike."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np
import torch

# The flags of a `RankStatus`.
HAS_DATA = 1  # The rank had a step batch, though perhaps no microbatch of it.
ENDS_EPOCH = 2  # That step batch ends the epoch.
CONTROL_SYNC = 4  # Run a control sync after this step.
HALT = 8  # Drop the step and run a control sync: the rank failed, or was asked to stop before it.
OUT_OF_MEMORY = 16
RELAYOUT = 32  # The set of trained parameters has changed, or a hook has kept a gradient.
UNBUCKETED = 64  # The rank has gradients that no bucket holds.
NONFINITE = 128  # The rank's gradient is not finite, and no all-reduce would show that.
TOO_SMALL = 256  # The step failed on a microbatch of one sample.
RESHAPED = 512  # A buffer has changed its shape or type.
CONSTANT_CHANGED = 1024  # A buffer that was treated as constant has changed.
RETRY = 2048  # The rank took a shortcut that this step does not allow, and will not again.
LOGGED = 4096  # The rank has logged numbers, or results of metric functions.
REPLAN = 8192  # The rank's loss does not fit the plan for the global batch.
STATEFUL = 16384  # The rank's `context().state` is not empty.
DROPPED = HALT | OUT_OF_MEMORY | RELAYOUT | TOO_SMALL | RETRY | REPLAN


class RankStatus(NamedTuple):
    """Holds one rank's outcome of a step: flags, loss weight, loss, samples and fingerprint."""

    flags: int = 0
    weight: float = 0.0
    loss: float = 0.0  # The loss times the loss weight.
    samples: int = 0
    fingerprint: int = 0


_FORMAT = struct.Struct("=qddqq")
_WORDS_PER_RANK = _FORMAT.size // 2


class StepStatus:
    """Combines all ranks' statuses of a step. Every rank computes the same one."""

    def __init__(self, rank_statuses: list[RankStatus]) -> None:
        self.rank_statuses = rank_statuses
        self.flags = 0
        for status in rank_statuses:
            self.flags |= status.flags
        self.weight = math.fsum(status.weight for status in rank_statuses)
        self.loss = sum(status.loss for status in rank_statuses)
        self.samples = sum(status.samples for status in rank_statuses)

    @property
    def halted(self) -> bool:
        """Return whether a rank failed or was asked to stop, so that the step is dropped."""
        return bool(self.flags & HALT)

    @property
    def wants_control_sync(self) -> bool:
        """Return whether any rank asks for a control sync after this step."""
        return bool(self.flags & (CONTROL_SYNC | HALT))

    @property
    def has_same_data(self) -> bool:
        """Return whether all ranks read the same data."""
        return (
            len({(b.fingerprint, b.flags & (HAS_DATA | ENDS_EPOCH)) for b in self.rank_statuses})
            == 1
        )


class StatusBuffer:
    """Encodes rank statuses in a float32 region that is all-reduced with the gradients.

    Each rank writes its status into its own slot, 16 bits to a float, and zeros into the others.
    The sum then holds every status exactly. Before the slots comes, for each parameter, the number
    of ranks that have a gradient for it.
    """

    @staticmethod
    def length(workers: int, parameters: int) -> int:
        """Return the number of floats that the region needs."""
        return parameters + workers * _WORDS_PER_RANK

    def __init__(self, region: torch.Tensor, rank: int, parameters: int) -> None:
        floats = region.numpy()
        self._used, self._slots = floats[:parameters], floats[parameters:]
        self._local_slot = self._slots[rank * _WORDS_PER_RANK : (rank + 1) * _WORDS_PER_RANK]
        self._words = np.zeros(_WORDS_PER_RANK, np.uint16)
        self._bytes = self._words.data.cast("B")

    def write(self, status: RankStatus, used: list[bool]) -> None:
        """Encode this rank's status, and which parameters it has a gradient for."""
        self._used[:] = used
        self._slots.fill(0)
        _FORMAT.pack_into(self._bytes, 0, *status)
        self._local_slot[:] = self._words

    def read(self) -> tuple[StepStatus, list[float]]:
        """Decode the all-reduced region into the step status and each parameter's use count."""
        raw = self._slots.astype(np.uint16).tobytes()
        return StepStatus(
            [RankStatus(*fields) for fields in _FORMAT.iter_unpack(raw)]
        ), self._used.tolist()
