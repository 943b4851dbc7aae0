"""Defines the losses and flags that ranks exchange in each step, so that all act alike.

They tell every rank whether to apply, drop or repeat the step. They are merged on the way, so their
size does not depend on the number of ranks.

A step batch is all the data of one step. A control sync is a pause between steps, in which all
ranks agree on whether to stop, save or change the set of workers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol, Self, TypeVar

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
REPLAN = 4096  # The rank's loss does not fit the `LossPlan` for combining microbatch losses.
STATEFUL = 8192  # The rank's `context().state` is not empty.
PEERS_DIFFER = 16384  # The rank's context or tensor peers have other data or another loss.
DROPPED = HALT | OUT_OF_MEMORY | RELAYOUT | TOO_SMALL | RETRY | REPLAN | PEERS_DIFFER


class Mergeable(Protocol):
    """Is a picklable value that `ProcessGroup.all_reduce_object` can merge over the ranks."""

    def merge(self, higher: Self, /) -> Self:
        """Return the value of this one's ranks together with the next higher ones."""


M = TypeVar("M", bound=Mergeable)


def merge_optional(lower: M | None, higher: M | None) -> M | None:
    """Merge two values, of which either may be None."""
    if lower is None or higher is None:
        return higher if lower is None else lower
    return lower.merge(higher)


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
    report: Any = None  # Anything `Mergeable` that all ranks need, such as logged numbers.


class StepStatus(NamedTuple):
    """Sums up a training step over all ranks, from each one's `RankStatus`.

    Every rank gets the same `StepStatus`, so all agree on whether to apply or drop the step.

    Attributes:
        flags: The union of the ranks' flags.
        weight: The total loss weight.
        loss: The total of the losses times their loss weights.
        samples: The total number of samples.
        data: The data's fingerprint with the flags `HAS_DATA` and `ENDS_EPOCH`, or None if the
            ranks differ in those.
        first_with_loss: The lowest rank that has a loss weight, if any has.
        first_nonfinite: The lowest rank whose loss is not finite, if there is one.
        report: The ranks' merged reports, or None if no rank has one.
    """

    flags: int
    weight: float
    loss: float
    samples: int
    data: tuple[int, int] | None
    first_with_loss: int | None
    first_nonfinite: int | None
    report: Any

    @classmethod
    def of_rank(cls, rank: int, rank_status: RankStatus) -> StepStatus:
        """Return the status of one rank alone, to be merged with the other ranks'."""
        flags, weight, loss, samples, fingerprint, report = rank_status
        return cls(
            flags,
            weight,
            loss,
            samples,
            (fingerprint, flags & (HAS_DATA | ENDS_EPOCH)),
            rank if weight else None,
            None if math.isfinite(loss) else rank,
            report,
        )

    def merge(self, higher: StepStatus) -> StepStatus:
        """Return the status of this one's ranks together with the next higher ones."""
        return StepStatus(
            self.flags | higher.flags,
            self.weight + higher.weight,
            self.loss + higher.loss,
            self.samples + higher.samples,
            self.data if self.data == higher.data else None,
            higher.first_with_loss if self.first_with_loss is None else self.first_with_loss,
            higher.first_nonfinite if self.first_nonfinite is None else self.first_nonfinite,
            merge_optional(self.report, higher.report),
        )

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
        return self.data is not None
