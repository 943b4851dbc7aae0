"""Defines the losses and flags that ranks exchange in each step, so that all act alike.

They travel with the gradients, and tell every rank whether to apply, drop or repeat the step.

A step batch is all the data of one step. A control sync is a pause between steps, in which all
ranks agree on whether to stop, save or change the set of workers.
"""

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
TOO_SMALL = 256  # The step function failed on a microbatch of one sample.
RESHAPED = 512  # A model buffer has changed its shape or dtype.
CONSTANT_CHANGED = 1024  # A model buffer that was treated as constant has changed.
RETRY = 2048  # The rank took a shortcut that this step does not allow, and will not again.
LOGGED = 4096  # The rank has logged numbers, or results of metric functions.
REPLAN = 8192  # The rank's loss does not fit the `LossPlan` for combining microbatch losses.
STATEFUL = 16384  # The rank's `context().state` is not empty.
DROPPED = HALT | OUT_OF_MEMORY | RELAYOUT | TOO_SMALL | RETRY | REPLAN


class RankStatus(NamedTuple):
    """Holds what one rank tells the others about a training step.

    That is its loss, its sample count, a fingerprint of its data, and bit flags for events such as
    a failure, running out of memory or the end of an epoch.
    """

    flags: int = 0
    weight: float = 0.0  # The total loss weight of the rank's microbatches.
    loss: float = 0.0  # The loss times the loss weight.
    samples: int = 0
    fingerprint: int = 0


_FORMAT = struct.Struct("=qddqq")
_WORDS_PER_RANK = _FORMAT.size // 2


class StepStatus:
    """Sums up a training step over all ranks, from each one's `RankStatus`.

    It holds the total loss, loss weight and sample count, and the union of the bit flags, which
    report events such as a failure. Every rank computes the same `StepStatus`, so all agree on
    whether to apply or drop the step.
    """

    def __init__(self, rank_statuses: list[RankStatus]) -> None:
        self.rank_statuses = rank_statuses
        self.flags = 0
        for status in rank_statuses:
            self.flags |= status.flags
        self.weight = math.fsum(status.weight for status in rank_statuses)
        self.loss = sum(status.loss for status in rank_statuses)
        self.samples = sum(status.samples for status in rank_statuses)

    @classmethod
    def of_rank(cls, rank: int, rank_status: RankStatus) -> StepStatus:
        """Return the status of one rank alone, to be merged with the other ranks'."""
        return cls([rank_status])

    def merge(self, higher: StepStatus) -> StepStatus:
        """Return the status of this one's ranks together with some higher ranks."""
        return StepStatus(self.rank_statuses + higher.rank_statuses)

    @property
    def halted(self) -> bool:
        """Return whether a rank failed or was asked to stop, so that the step is dropped."""
        return bool(self.flags & HALT)

    @property
    def wants_control_sync(self) -> bool:
        """Return whether any rank asks to pause after this step, to decide on a stop or a save."""
        return bool(self.flags & (CONTROL_SYNC | HALT))

    @property
    def has_same_data(self) -> bool:
        """Return whether the ranks agree on this step's data.

        They must report the same data fingerprint, and agree on whether there was a batch and on
        whether it ended the epoch.
        """
        distinct = {
            (status.fingerprint, status.flags & (HAS_DATA | ENDS_EPOCH))
            for status in self.rank_statuses
        }
        return len(distinct) == 1


class StatusBuffer:
    """Encodes each rank's `RankStatus`, its loss and failure flags, as floats to all-reduce.

    The floats can then travel with the gradients. Each rank writes its `RankStatus` into its own
    slot, 16 bits to a float, and zeros into the other slots, so the sum holds every rank's exactly.
    Before the slots comes, for each parameter, the number of ranks that have a gradient for it.
    """

    @staticmethod
    def length(workers: int, parameters: int) -> int:
        """Return the number of floats that a `StatusBuffer` needs.

        It holds an encoded `RankStatus` for each of `workers`, and for each of `parameters` the
        number of ranks that have a gradient for it.
        """
        return parameters + workers * _WORDS_PER_RANK

    def __init__(self, region: torch.Tensor, rank: int, parameters: int) -> None:
        floats = region.numpy()
        self._used, self._slots = floats[:parameters], floats[parameters:]
        self._local_slot = self._slots[rank * _WORDS_PER_RANK : (rank + 1) * _WORDS_PER_RANK]
        self._words = np.zeros(_WORDS_PER_RANK, np.uint16)
        self._bytes = self._words.data.cast("B")

    def write(self, status: RankStatus, used: list[bool]) -> None:
        """Encode this rank's loss and failure flags into the floats that will be all-reduced.

        `used` tells for each parameter whether this rank has a gradient for it.
        """
        self._used[:] = used
        self._slots.fill(0)
        _FORMAT.pack_into(self._bytes, 0, *status)
        self._local_slot[:] = self._words

    def read(self) -> tuple[StepStatus, list[float]]:
        """Decode the all-reduced floats into a `StepStatus` with all ranks' losses and error flags.

        Also return, for each parameter, the number of ranks that have a gradient for it.
        """
        raw = self._slots.astype(np.uint16).tobytes()
        rank_statuses = [RankStatus(*fields) for fields in _FORMAT.iter_unpack(raw)]
        return StepStatus(rank_statuses), self._used.tolist()
