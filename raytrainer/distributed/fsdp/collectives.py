"""Runs FSDP's all-gathers and reduce-scatters, each on one flat buffer for several parameters.

A collective is prepared, which allocates its buffer and may run out of memory, and then launched.
Over NCCL it runs on a stream of its own, and the host never waits for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from raytrainer.distributed.fsdp.offload import ShardMemory
from raytrainer.distributed.fsdp.parameter_shard import (
    CollectiveKind,
    CollectiveRequest,
    ParameterShard,
)
from raytrainer.distributed.model_layout import SwappableWeights
from raytrainer.distributed.process_group import ProcessGroup, Wait
from raytrainer.utils.deferred_scalar import defer_scalar
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.machine import HeapTrimmer

Gradients = Mapping[int, torch.Tensor]  # Full-size gradients, by the number of their shard.

_TRIM_BYTES = 8 << 20  # Checking the heap takes as long as a small collective.


class ShardCollective:
    """Holds the buffer of a collective from its preparation until its result is used.

    Attributes:
        buffer: For an all-gather, a matrix of bytes with a row for each rank, in which the padded
            shards follow each other. For a reduce-scatter, the gradients in the same layout.
        total: A reduce-scatter's result.
    """

    def __init__(
        self, request: CollectiveRequest, buffer: torch.Tensor, total: torch.Tensor | None = None
    ) -> None:
        self.request, self.buffer, self.total = request, buffer, total
        self.wait: Wait = lambda: None


class _Region(NamedTuple):
    """Describes the part of a rank's row in an all-gather that has one dtype."""

    shards: list[ParameterShard]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """Return the size of the region's padded shards."""
        return sum(shard.padded_numel for shard in self.shards) * self.dtype.itemsize


class ShardCollectives:
    """Runs the collectives that `CollectiveRequest`s name, and sums up the reduced gradients.

    Attributes:
        shards: All of the model's shards, by number.
        overlaps: Whether a collective runs while the rank computes, so that prefetching pays.
        unconfirmed: Whether a collective was launched after the host last waited for the device.
    """

    def __init__(
        self,
        group: ProcessGroup,
        shards: Sequence[ParameterShard],
        device: torch.device,
        memory: ShardMemory,
        averages: SwappableWeights,
    ) -> None:
        self.group, self.shards, self.device = group, shards, device
        self.memory, self.averages = memory, averages
        self.overlaps = not accelerator_for(device).on_host
        self.unconfirmed = False
        self._reducing: ShardCollective | None = None
        self._sums: dict[tuple[int, ...], torch.Tensor] = {}  # The keys are the shards' numbers.
        self._trim, self._bytes_since_trim = HeapTrimmer(not self.overlaps), 0

    def prepare(self, request: CollectiveRequest, gradients: Gradients) -> ShardCollective:
        """Allocate and fill a collective's buffer. No other rank is involved yet.

        A reduce-scatter sends zeros for the shards that `gradients` lacks.
        """
        with _on_plain_tensors():
            if request.is_all_gather:
                return self._prepare_all_gather(request, self._local_tensors(request))
            return self._prepare_reduce_scatter(request, gradients)

    def launch(self, collective: ShardCollective) -> None:
        """Start a prepared collective. All ranks must launch the same ones in the same order."""
        self.unconfirmed = self.overlaps
        flat = collective.buffer.view(-1)
        with _on_plain_tensors():
            if collective.total is None:
                with self.memory.copying():
                    collective.wait = self.group.start_all_gather(flat)
                return
            collective.wait = self.group.start_reduce_scatter(collective.total, flat)
            self._reducing = collective
            if not self.overlaps:
                self._finish_reduce_scatter()

    def wait(self, collective: ShardCollective) -> torch.Tensor:
        """Make the current stream wait for a launched all-gather, and return its buffer."""
        collective.wait()
        self.memory.join()
        return collective.buffer

    def all_gather_now(self, shard: ParameterShard, rows: torch.Tensor) -> torch.Tensor:
        """Return the full-size tensor whose shard is `rows`. Every rank must make this call."""
        request = CollectiveRequest(CollectiveKind.WEIGHTS, (shard.number,))
        self.launch(collective := self._prepare_all_gather(request, [rows]))
        return shard.unpad(self.wait(collective).view(shard.dtype))

    def reduced_gradients(self) -> dict[ParameterShard, torch.Tensor]:
        """Return this rank's shard of all that was reduce-scattered since `clear_gradients`.

        If the shards are offloaded, this waits for the device.
        """
        self._finish_reduce_scatter()
        if self.memory.home != self.device:
            self.wait_for_device()
        gradients: dict[ParameterShard, torch.Tensor] = {}
        for numbers, total in self._sums.items():
            shards = [self.shards[number] for number in numbers]
            regions = total.split_with_sizes([shard.padded_numel for shard in shards])
            for shard, region in zip(shards, regions, strict=True):
                rows = _unpadded(region, shard.data)
                gradients[shard] = gradients[shard] + rows if shard in gradients else rows
        return gradients

    def clear_gradients(self) -> None:
        """Forget the reduce-scattered gradients."""
        self._reducing, self._sums = None, {}

    def wait_for_device(self) -> None:
        """Wait for the launched collectives, and raise if an abort may have cut one short."""
        self._finish_reduce_scatter()
        if self.unconfirmed:
            self.memory.join()
            # This one wait also fetches the losses and all other numbers that are yet to be read.
            float(defer_scalar(torch.zeros((), device=self.device)))
            self.memory.mark_synchronized()
            self.unconfirmed = False
            self.group.mark_device_synchronized()

    def _local_tensors(self, request: CollectiveRequest) -> list[torch.Tensor]:
        """Return this rank's shards of the weights, averaged weights or gradients to all-gather."""
        shards = [self.shards[number] for number in request.numbers + request.cast]
        if request.kind is CollectiveKind.GRADIENTS:
            return [torch.zeros_like(s.data) if s.gradient is None else s.gradient for s in shards]
        averaged = request.kind is CollectiveKind.AVERAGES
        if averaged == self.averages.is_applied:
            return [shard.data for shard in shards]
        swapped_out = (self.averages.inactive_shard(s.parameter, averaged) for s in shards)
        return [
            shard.data if rows is None else rows.to(shard.dtype)
            for shard, rows in zip(shards, swapped_out, strict=True)
        ]

    def _prepare_all_gather(
        self, request: CollectiveRequest, tensors: list[torch.Tensor]
    ) -> ShardCollective:
        """Allocate an all-gather's buffer, and copy this rank's `tensors` into its row."""
        regions = []
        if shards := [self.shards[number] for number in request.numbers]:
            regions.append(_Region(shards, shards[0].dtype))
        if shards := [self.shards[number] for number in request.cast]:
            regions.append(_Region(shards, getattr(torch, request.dtype)))
        sizes = [region.nbytes for region in regions]
        padding = -sum(sizes) % regions[0].dtype.itemsize  # It keeps the next row aligned.
        buffer = self._allocate(sum(sizes) + padding, torch.uint8)
        parts, remaining = (
            buffer[self.group.rank].split_with_sizes([*sizes, padding]),
            iter(tensors),
        )
        with self.memory.copying():
            for (shards, dtype), part in zip(regions, parts, strict=False):
                padded = part.view(dtype).split_with_sizes([s.padded_numel for s in shards])
                sources = [next(remaining) for _ in shards]
                self.memory.upload(list(map(_unpadded, padded, sources)), sources)
        return ShardCollective(request, buffer)

    def _prepare_reduce_scatter(
        self, request: CollectiveRequest, gradients: Gradients
    ) -> ShardCollective:
        """Allocate a reduce-scatter's buffer in the shards' dtype, and copy `gradients` into it."""
        self._finish_reduce_scatter()  # This frees the previous buffer.
        shards, ranks = [self.shards[number] for number in request.numbers], self.group.size
        buffer = self._allocate(sum(shard.padded_numel for shard in shards), shards[0].dtype)
        if gradients:
            chunks = [
                _in_chunks(gradients[shard.number], ranks, shard.padded_numel)
                if shard.number in gradients
                else buffer.new_zeros(ranks, shard.padded_numel)
                for shard in shards
            ]
            torch.cat(chunks, 1, out=buffer)
        else:
            buffer.zero_()
        return ShardCollective(request, buffer, buffer.new_empty(buffer.shape[1]))

    def _finish_reduce_scatter(self) -> None:
        """Add the result of the running reduce-scatter, if any, to the sum for the same shards."""
        if (collective := self._reducing) is not None and collective.total is not None:
            collective.wait()
            numbers = collective.request.numbers
            self._sums[numbers] = self.memory.accumulate(self._sums.get(numbers), collective.total)
            self._reducing = None

    def _allocate(self, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """Allocate a matrix on the device that has a row for each rank."""
        self._bytes_since_trim += self.group.size * columns * dtype.itemsize
        if self._bytes_since_trim > _TRIM_BYTES:
            self._trim()
            self._bytes_since_trim = 0
        return torch.empty(self.group.size, columns, dtype=dtype, device=self.device)


def _unpadded(region: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the start of the flat tensor `region`, in the shape of `like`."""
    numel = like.numel()
    return (region if len(region) == numel else region[:numel]).view(like.shape)


def _in_chunks(gradient: torch.Tensor, ranks: int, padded_numel: int) -> torch.Tensor:
    """Return a full-size gradient as a matrix whose rows are the ranks' padded shards."""
    if padding := ranks * padded_numel - gradient.numel():
        gradient = F.pad(gradient.reshape(-1), (0, padding))
    return gradient.reshape(ranks, padded_numel)


@contextlib.contextmanager
def _on_plain_tensors() -> Iterator[None]:
    """Leave inference mode, whose tensors neither training nor Gloo's threads could write to."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
