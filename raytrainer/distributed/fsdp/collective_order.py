"""Lets ranks run different FSDP all-gathers and reduce-scatters without a deadlock.

`fully_shard` assumes that all ranks run the same modules equally often. In raytrainer a rank may
have fewer microbatches or none, take another path through the model, or raise. So before each
collective, every rank announces the one that it needs, and then all ranks join every announced
collective.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

import torch

from raytrainer.distributed.fsdp import parameter_shard as collectives
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.model_layout import SwappableWeights
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.machine import HeapTrimmer

T = TypeVar("T")


class CollectiveKind(IntEnum):
    """Lists the FSDP collectives that a rank can request, and the points at which it can wait.

    The members from `CHANGE` on are waiting points. A rank at such a point keeps joining the other
    ranks' collectives, until every rank has reached the same point or a higher-numbered one.
    """

    WEIGHTS = 0  # All-gather the raw weights.
    GRADIENTS = 1  # All-gather the last step's gradients, for a hook.
    REDUCE_SCATTER = 2  # Sum the gradients into the shards.
    AVERAGES = 3  # All-gather the averaged (EMA) weights.
    CHANGE = 4  # Write to a shard, once no rank reads it.
    PAUSE = 5  # Wait at the start or end of a forward pass, to keep the ranks aligned.
    BARRIER = 6  # Run a collective that is not FSDP's.
    END = 7  # Leave the user's code.


class CollectiveRequest(NamedTuple):
    """Holds the collective that one rank wants next, and the shards that it concerns."""

    kind: CollectiveKind
    # The shards' numbers. For `CHANGE`, one shard's number and its new checksum.
    numbers: tuple[int, ...] = ()


class CollectiveNegotiator:
    """Keeps FSDP's collectives matched when ranks run different parts of the model.

    Before each all-gather or reduce-scatter, every rank announces the one that it needs. All ranks
    then join each announced collective.
    """

    def __init__(
        self,
        group: ProcessGroup,
        shards: Sequence[ParameterShard],
        device: torch.device,
        averages: SwappableWeights,
    ) -> None:
        self._group, self._shards, self._device, self._averages = group, shards, device, averages
        self._accelerator = accelerator_for(device)
        self._slots = group.buffer(group.size, torch.int64, torch.device("cpu"))
        self._unconfirmed = False  # Whether a collective may have been cut short on some device.
        # Whether gradients were reduce-scattered since the last `sync_end`.
        self.has_reduced = False
        self._trim = HeapTrimmer(self._accelerator.on_host)

    def sync_request(
        self, kind: CollectiveKind, shards: Sequence[ParameterShard], perform: Callable[[], T]
    ) -> T:
        """Announce an FSDP collective on `shards` to the other ranks, and run it with them.

        `perform` runs this rank's side of the collective, and its result is returned. If other
        ranks announce different collectives at the same time, this rank also takes part in those.
        """
        kind = (
            CollectiveKind.AVERAGES
            if kind is CollectiveKind.WEIGHTS and self._averages.is_applied
            else kind
        )
        local = CollectiveRequest(kind, tuple(shard.number for shard in shards))
        self.has_reduced |= kind is CollectiveKind.REDUCE_SCATTER
        results = self._run_requests(self._all_gather_requests(local), local, perform)
        return results[0]

    def sync_pass(self) -> None:
        """Wait until all ranks have reached the start or end of a forward pass, or gone beyond it.

        Meanwhile this rank takes part in the FSDP all-gathers and reduce-scatters that the other
        ranks request.
        """
        self._sync_until(CollectiveRequest(CollectiveKind.PAUSE))

    def barrier(self) -> None:
        """Join other ranks' FSDP collectives until all are ready for a non-FSDP collective."""
        self._sync_until(CollectiveRequest(CollectiveKind.BARRIER))

    def sync_change(self, shard: ParameterShard, checksum: int) -> bool:
        """Wait until no rank needs to all-gather `shard`, so that it can be overwritten.

        Return whether all ranks are about to make the same change to the parameter, judging by
        `checksum`, the checksum of the new, unsharded value.
        """
        local = CollectiveRequest(CollectiveKind.CHANGE, (shard.number, checksum))
        return len(self._sync_until(local)) == 1

    def sync_end(self) -> None:
        """Wait until every rank has returned from user code, joining their FSDP collectives.

        Then raise if the process group was aborted during any of those collectives, since the
        results may be garbage.
        """
        self._sync_until(local := CollectiveRequest(CollectiveKind.END))
        self.has_reduced = False
        if self._unconfirmed:  # A rank whose group was aborted meanwhile does not join this round.
            self._accelerator.synchronize()
            self._group.mark_device_synchronized()
            self._all_gather_requests(local)
            self._unconfirmed = False

    def _sync_until(self, local: CollectiveRequest) -> list[CollectiveRequest]:
        """Take part in other ranks' FSDP collectives until all ranks have caught up with this one.

        `local.kind` says where this rank waits, such as at the end of a forward pass. A rank has
        caught up once it announces that `CollectiveKind` or a higher-numbered one. Return the
        distinct announcements with which the ranks are then waiting.
        """
        while True:
            requests = self._all_gather_requests(local)
            if all(other.kind >= local.kind for other in requests):
                return requests
            self._run_requests(requests, local, lambda: None)

    def _all_gather_requests(self, local: CollectiveRequest) -> list[CollectiveRequest]:
        """Return the distinct collectives that the ranks request next. This is a collective.

        If all requests are equal, it costs one small all-reduce.
        """
        digest = hash((local.kind.value, local.numbers))
        self._slots.zero_()[self._group.rank] = digest
        self._group.all_reduce(self._slots)
        if set(self._slots.tolist()) == {digest}:
            return [local]
        return list(dict.fromkeys(self._group.all_gather_object(local)))

    def _run_requests(
        self,
        requests: Sequence[CollectiveRequest],
        local: CollectiveRequest,
        perform: Callable[[], T],
    ) -> list[T]:
        """Run the FSDP collectives that the ranks have asked for, and return this rank's results.

        `perform` runs `local`, the one that this rank has asked for. If a collective fails on this
        rank, the process group is aborted so that the other ranks do not hang.
        """
        results = []
        try:
            for request in (other for other in requests if other.kind < CollectiveKind.CHANGE):
                self._unconfirmed = not self._accelerator.on_host
                self._trim()
                if request == local:
                    results.append(perform())
                else:
                    # This may be on any of the streams of `fully_shard`.
                    self._accelerator.synchronize()
                    self._serve(request)
                    self._accelerator.synchronize()
        except Exception as error:  # The others are inside the collective, and must be let out.
            if self._accelerator.is_device_fault(error):
                raise
            self._group.abort()
            raise GroupBrokenError(f"{type(error).__name__}: {error}") from error
        return results

    @torch.no_grad()
    def _serve(self, request: CollectiveRequest) -> None:
        """Join another rank's collective, contributing this rank's shards or zero gradients."""
        shards = [self._shards[number] for number in request.numbers]
        if request.kind is CollectiveKind.REDUCE_SCATTER:
            collectives.reduce_scatter_gradients(self._group, shards, (), self._device)
        else:
            rows = [self._requested_shard(shard, request.kind) for shard in shards]
            collectives.all_gather_shards(self._group, shards, rows, self._device)

    def _requested_shard(self, shard: ParameterShard, kind: CollectiveKind) -> torch.Tensor | None:
        """Return this rank's input to another rank's all-gather of a parameter.

        Depending on `kind`, that is its shard of the raw weights, of the averaged (EMA) weights or
        of the gradient.
        """
        if kind is CollectiveKind.GRADIENTS:
            return local_shard(shard, kind)
        other = self._averages.inactive_shard(
            shard.parameter, averaged=kind is CollectiveKind.AVERAGES
        )
        return shard.data if other is None else other.to(shard.data.dtype)


def local_shard(shard: ParameterShard, kind: CollectiveKind) -> torch.Tensor | None:
    """Return this rank's shard of a parameter's weights or of its gradient, as `kind` selects.

    Return None if the gradient is asked for and the parameter has none.
    """
    if kind is CollectiveKind.WEIGHTS:
        return shard.data
    with torch._C.DisableTorchFunctionSubclass():
        return shard.parameter.grad
