"""Lets each worker gather and reduce what its own code needs, when it needs it.

`fully_shard` assumes that all workers run the same blocks equally often. Ours need not: one has
fewer pieces, or none, or takes another branch, or has raised. So each collective is preceded by a
round in which every worker says what it wants, and then all take part in all that was asked for.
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
    WEIGHTS = 0
    GRADIENTS = 1  # The last step's, for a hook.
    SUM = 2
    AVERAGES = 3
    CHANGE = 4  # To change its rows, once nobody reads them. From here on, a worker only waits.
    PAUSE = 5  # It keeps the workers' passes in step.
    BARRIER = 6  # To run a collective that is not FSDP's.
    END = 7


class CollectiveRequest(NamedTuple):
    want: CollectiveKind
    numbers: tuple[int, ...] = ()  # The shards'. For a change: one shard's, and its new checksum.


class CollectiveNegotiator:
    def __init__(
        self,
        group: ProcessGroup,
        shards: Sequence[ParameterShard],
        device: torch.device,
        averages: SwappableWeights,
    ) -> None:
        self._group, self._shards, self._device, self._averages = group, shards, device, averages
        self._kind = accelerator_for(device)
        self._slots = group.buffer(group.size, torch.int64, torch.device("cpu"))
        self._unproved = False  # A collective may have been cut short on some device.
        self.has_summed = False  # Since the last `sync_end`, which hands the sums in.
        self._trim = HeapTrimmer(self._kind.on_host)

    def sync_request(
        self, want: CollectiveKind, shards: Sequence[ParameterShard], perform: Callable[[], T]
    ) -> T:
        """`perform` is this worker's part in the collective, which it calls in its turn."""
        want = (
            CollectiveKind.AVERAGES
            if want is CollectiveKind.WEIGHTS and self._averages.is_applied
            else want
        )
        own = CollectiveRequest(want, tuple(shard.number for shard in shards))
        self.has_summed |= want is CollectiveKind.SUM
        return self._work(self._all_gather_requests(own), own, perform)[0]

    def sync_pass(self) -> None:
        self._sync_until(CollectiveRequest(CollectiveKind.PAUSE))

    def barrier(self) -> None:
        self._sync_until(CollectiveRequest(CollectiveKind.BARRIER))

    def sync_change(self, shard: ParameterShard, checksum: int) -> bool:
        return (
            len(
                self._sync_until(CollectiveRequest(CollectiveKind.CHANGE, (shard.number, checksum)))
            )
            == 1
        )

    def sync_end(self) -> None:
        self._sync_until(own := CollectiveRequest(CollectiveKind.END))
        self.has_summed = False
        if self._unproved:  # A worker whose group was aborted meanwhile does not come back.
            self._kind.synchronize()
            self._group.mark_device_synchronized()
            self._all_gather_requests(own)
            self._unproved = False

    def _sync_until(self, own: CollectiveRequest) -> list[CollectiveRequest]:
        while True:
            requests = self._all_gather_requests(own)
            if all(each.want >= own.want for each in requests):
                return requests
            self._work(requests, own, lambda: None)

    def _all_gather_requests(self, own: CollectiveRequest) -> list[CollectiveRequest]:
        """What the workers want, each thing once. Nearly always it is the same."""
        mark = hash((own.want.value, own.numbers))
        self._slots.zero_()[self._group.rank] = mark
        self._group.all_reduce(self._slots)
        if set(self._slots.tolist()) == {mark}:
            return [own]
        return list(dict.fromkeys(self._group.all_gather_object(own)))

    def _work(
        self,
        requests: Sequence[CollectiveRequest],
        own: CollectiveRequest,
        perform: Callable[[], T],
    ) -> list[T]:
        results = []
        try:
            for request in (each for each in requests if each.want < CollectiveKind.CHANGE):
                self._unproved = not self._kind.on_host
                self._trim()
                if request == own:
                    results.append(perform())
                else:
                    self._kind.synchronize()  # This may be on any of the streams of `fully_shard`.
                    self._serve(request)
                    self._kind.synchronize()
        except Exception as error:  # The others are inside the collective, and must be let out.
            if self._kind.is_device_fault(error):
                raise
            self._group.abort()
            raise GroupBrokenError(f"{type(error).__name__}: {error}") from error
        return results

    @torch.no_grad()
    def _serve(self, request: CollectiveRequest) -> None:
        shards = [self._shards[number] for number in request.numbers]
        if request.want is CollectiveKind.SUM:
            collectives.reduce_scatter_gradients(self._group, shards, (), self._device)
        else:
            rows = [self._rows(shard, request.want) for shard in shards]
            collectives.all_gather_shards(self._group, shards, rows, self._device)

    def _rows(self, shard: ParameterShard, want: CollectiveKind) -> torch.Tensor | None:
        if want is CollectiveKind.GRADIENTS:
            return held(shard, want)
        other = self._averages.rows(shard.parameter, averaged=want is CollectiveKind.AVERAGES)
        return shard.data if other is None else other.to(shard.data.dtype)


def held(shard: ParameterShard, want: CollectiveKind) -> torch.Tensor | None:
    if want is CollectiveKind.WEIGHTS:
        return shard.data
    with torch._C.DisableTorchFunctionSubclass():
        return shard.parameter.grad
