"""Gives hooks and other code outside a step whole parameters, under tensor parallelism.

Such code may run on one rank alone, so the model is not split there. Each use of a parameter
all-gathers it instead. The rank announces what it needs to its tensor peers, which all do the same:
they get their slices from FSDP, if that has sharded them, and join those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.fsdp.parameter_shard import (
    CollectiveKind,
    CollectiveRequest,
    ParameterShard,
)
from raytrainer.distributed.fsdp.sharder import ModuleSharder
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.peer_collectives import all_gather_slices
from raytrainer.distributed.process_group import merge_distinct
from raytrainer.distributed.tensor_parallel.slices import ParameterSlice
from raytrainer.errors import ConfigError
from raytrainer.serialization.derived_tensor import lazy_columns
from raytrainer.serialization.lazy_tensor import LazyTensor

_END = CollectiveRequest(CollectiveKind.END)


class ParameterBlock(ParameterShard):
    """Holds the rows and columns of a parameter that tensor parallelism and FSDP leave to a rank.

    Attributes:
        part: This tensor peer's slice, or None if the parameter is not split.
        shard: FSDP's shard of that slice, or None if FSDP has not sharded it.
        corner: The row and the column at which this rank's block begins.
    """

    def __init__(
        self,
        parameter: nn.Parameter,
        number: int,
        part: ParameterSlice | None,
        shard: ParameterShard | None,
    ) -> None:
        outermost = part or shard
        assert outermost is not None
        self.name, self.shape, self.dtype = outermost.name, outermost.shape, parameter.dtype
        self.parameter, self.number, self.is_reduced = parameter, number, True
        self.part, self.shard, corner = part, shard, [shard.rows.start if shard else 0, 0]
        if part is not None:
            corner[part.dim] += part.start
        self.corner, self.data = (corner[0], corner[1]), parameter.detach()
        spans = zip(corner, parameter.shape, strict=False)
        self.rows: Any = tuple(slice(start, start + length) for start, length in spans)

    def slice_lazy(self, tensor: LazyTensor) -> LazyTensor:
        rows = tensor[self.rows[0]]
        if rows.shape == self.data.shape:
            return rows
        return lazy_columns(rows, self.rows[1].start, self.rows[1].stop)

    def unpad(self, chunks: torch.Tensor) -> torch.Tensor:
        return chunks.data


class ParameterAccess:
    """Has the tensor peers join each all-gather of a parameter that one of them needs.

    `sharder` holds FSDP's shards, if there are any.
    """

    has_reduced = False

    def __init__(
        self,
        layout: ModelLayout,
        slices: Mapping[nn.Parameter, ParameterSlice],
        sharder: ModuleSharder | None,
    ) -> None:
        self._layout, self._group, self._sharder = layout, layout.mesh.tensor, sharder
        shards = {shard.parameter: shard for shard in sharder.shards.values()} if sharder else {}
        self.blocks = [
            ParameterBlock(parameter, number, slices.get(parameter), shards.get(parameter))
            for number, parameter in enumerate({**slices, **shards})
        ]
        self._unsharder = ParameterUnsharder(self.blocks, self, layout.device)

    @contextlib.contextmanager
    def unsharding(self, on: bool) -> Iterator[None]:
        """Set, within the context, whether using a parameter all-gathers it."""
        with contextlib.ExitStack() as stack:
            if (sharder := self._sharder) is not None:
                stack.callback(setattr, sharder, "gathers_blocks", sharder.gathers_blocks)
                sharder.gathers_blocks = not on
            with self._unsharder.unsharding(on):
                yield

    def wait_for_offloaded_shards(self) -> None:
        """Wait until the device no longer reads this rank's shards from host memory."""
        if self._sharder is not None:
            self._sharder.collectives.memory.synchronize()

    def all_gather(self, request: CollectiveRequest) -> torch.Tensor:
        """Return the whole weights or gradient of the parameter that `request` names."""
        if request.kind is CollectiveKind.WEIGHTS and self._layout.averages.is_applied:
            request = request._replace(kind=CollectiveKind.AVERAGES)
        return self._run_round(request)[1][request]

    def reduce_scatter(self, numbers: tuple[int, ...], gradients: dict[int, torch.Tensor]) -> None:
        """Raise a `ConfigError`, since a backward pass outside a step has reached a parameter."""
        raise ConfigError(
            f"Under tensor parallelism, only a step can compute a gradient of "
            f"{self.blocks[numbers[0]].name}. Elsewhere, call the model under torch.no_grad()."
        )

    def sync_change(self, shard: ParameterShard, checksum: int) -> bool:
        """Wait until no rank reads `shard`, and return whether they all change it alike."""
        change = CollectiveRequest(CollectiveKind.CHANGE, (shard.number, checksum))
        if self._serve_until(change) != [change]:
            return False
        inner = self.blocks[shard.number].shard
        return not (self._sharder and inner) or self._sharder.negotiator.sync_change(
            inner, checksum
        )

    def sync_end(self) -> None:
        """Join the tensor peers' all-gathers until all of them have left the user's code."""
        self._serve_until(_END)
        self._group.confirm_collectives()

    def _serve_until(self, point: CollectiveRequest) -> list[CollectiveRequest]:
        """Join all-gathers until all peers wait at `point` or a later one, and return where."""
        while True:
            requests, _ = self._run_round(point)
            if min(request.kind for request in requests) >= point.kind:
                return requests

    def _run_round(
        self, local: CollectiveRequest
    ) -> tuple[list[CollectiveRequest], dict[CollectiveRequest, torch.Tensor]]:
        """Announce `local`, and run each all-gather that a peer has announced.

        Return the peers' distinct announcements, and the result of each all-gather.
        """
        requests = self._group.all_reduce_object([local], merge_distinct)
        return requests, {item: self._gather(item) for item in requests if item.is_all_gather}

    def _gather(self, request: CollectiveRequest) -> torch.Tensor:
        """Run one all-gather of a whole parameter. Every tensor peer must make this call."""
        block, kind = self.blocks[request.numbers[0]], request.kind
        if (shard := block.shard) is not None and self._sharder is not None:
            inner = CollectiveRequest(kind, (shard.number,))
            buffer = self._sharder.negotiator.all_gather_as_requested(inner)
            local = shard.unpad(buffer.view(shard.dtype))
        elif kind is CollectiveKind.GRADIENTS:
            local = torch.zeros_like(block.data) if block.gradient is None else block.gradient
        else:
            averaged = kind is CollectiveKind.AVERAGES
            inactive = self._layout.averages.inactive_shard(block.parameter, averaged)
            local = block.data if inactive is None else inactive.to(block.dtype)
        if (part := block.part) is None:
            return local
        return all_gather_slices(self._group, local, part.dim, part.shape[part.dim])
