"""Gives all ranks one rank's model buffers in each training step.

The source is the lowest rank that contributed to the step's loss, which only the step status tells.
On a GPU the broadcast must come before the status, so that the status proves it complete. The ranks
therefore receive the last step's source's buffers into spare tensors, and keep them if the status
shows that source and the shapes to be unchanged. Otherwise they broadcast again after the status.
"""

from __future__ import annotations

import operator

import torch

from raytrainer.distributed import step_status as flags
from raytrainer.distributed.buffers import BufferTracker, StepBufferTracker, TensorSpec
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.step_status import StepStatus


class BufferBroadcast:
    """Broadcasts a model's buffers in each step. A deterministic run always uses rank 0's.

    A step may call `broadcast_early` before its status, and then calls `keep_early` after it. If it
    is to be applied, it calls `broadcast_remaining`.
    """

    def __init__(self, group: ProcessGroup, deterministic: bool) -> None:
        self._group, self._deterministic = group, deterministic
        # These are the same on all ranks, whatever has happened to a rank's buffers since.
        self._last_source = 0
        self._last_specs: list[TensorSpec] = []
        self._received: list[torch.Tensor] = []
        self._is_early = self._is_done = False

    def broadcast_early(self, buffers: BufferTracker) -> int:
        """Broadcast the likely source's buffers, and return the flags for this rank's status.

        This is a collective, which every rank joins even if its step has failed.
        """
        self._is_early = True
        fits = buffers.specs() == self._last_specs
        if self._received:
            is_source = fits and self._group.rank == self._last_source
            tensors = buffers.tensors() if is_source else self._received
            self._group.broadcast_from_owners({self._last_source: tensors})
        return 0 if fits else flags.RESHAPED

    def keep_early(self, buffers: BufferTracker, status: StepStatus) -> None:
        """Overwrite the buffers with what `broadcast_early` has received, if that was right."""
        self._is_done = (
            self._is_early
            and not status.flags & (flags.DROPPED | flags.RESHAPED)
            and self._source(status) == self._last_source
        )
        if self._is_done and self._received and self._group.rank != self._last_source:
            torch._foreach_copy_(buffers.tensors(), self._received)

    def broadcast_remaining(
        self, buffers: StepBufferTracker, status: StepStatus, *, confirms: bool
    ) -> None:
        """Broadcast the buffers that the ranks do not share yet. This is a collective.

        With `confirms`, return only if that broadcast has completed on every rank.
        """
        source, sends = self._source(status), bool(buffers) and not self._is_done
        if sends:
            self._broadcast(buffers, source, reallocates=bool(status.flags & flags.RESHAPED))
        if status.flags & flags.CONSTANT_CHANGED:
            local = set(buffers.changed_constants())
            changed = sorted(self._group.all_reduce_object(local, operator.or_))
            self._broadcast(buffers.select_constants(changed), source, reallocates=True)
            self._group.confirm_collectives()
            buffers.mark_mutable(changed)
        elif sends and confirms:
            self._group.confirm_collectives()
        if self._is_early and not self._is_done:
            self._last_source, self._last_specs = source or 0, buffers.specs()
            self._received = buffers.copy()

    def _source(self, status: StepStatus) -> int | None:
        """Return the rank whose buffers all ranks take, or None if the step had no loss."""
        return 0 if self._deterministic and status.weight else status.first_with_loss

    def _broadcast(self, buffers: BufferTracker, source: int | None, *, reallocates: bool) -> None:
        """Broadcast the buffers of `source`, with `reallocates` also their shapes and dtypes."""
        if self._group.size > 1 and source is not None:
            if reallocates:
                buffers.reallocate(self._group.broadcast_object(buffers.specs(), source))
            self._group.broadcast_from_owners({source: buffers.tensors()})
