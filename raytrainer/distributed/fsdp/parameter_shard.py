"""Defines one rank's shard of a parameter, and the requests for collectives on such shards."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, TensorShard


class ParameterShard:
    """Holds one rank's chunk of a parameter, which is split along dimension 0.

    All chunks have the same size, except that the last ranks' may be short or empty.
    """

    corner: tuple[int, int] | None = None  # See `TensorShard`. FSDP's chunks lie in rank order.

    def __init__(
        self, name: str, parameter: nn.Parameter, number: int, group: ProcessGroup
    ) -> None:
        self.name, self.parameter, self.number = name, parameter, number
        self.shape, self.dtype = tuple(parameter.shape), parameter.dtype
        chunk_rows = -(-self.shape[0] // group.size)
        self.rows = slice(
            *(min(chunk_rows * rank, self.shape[0]) for rank in (group.rank, group.rank + 1))
        )
        # In a collective, every rank's shard is padded to this size.
        self.padded_numel = chunk_rows * math.prod(self.shape[1:])
        # This stays a plain tensor, even while the parameter unshards on access.
        self.data = parameter.detach()
        self.is_reduced = True  # If false, the current backward pass drops its gradient.

    def set_data(self, rows: torch.Tensor) -> None:
        """Replace the parameter's data with `rows`, which is normally this rank's shard."""
        self.parameter.data = rows
        self.data = self.parameter.detach()

    @property
    def gradient(self) -> torch.Tensor | None:
        """Return this rank's shard of the parameter's gradient, if it has one."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.parameter.grad

    def wrap_state(self, state: Any) -> Any:
        """Return this rank's weights or optimizer state with each tensor as a `TensorShard`."""

        def wrap(tensor: torch.Tensor) -> Any:
            if tensor.ndim and tensor.shape != self.data.shape:
                raise ConfigError(
                    f"The optimizer keeps state for {self.name} that is not a number for each of "
                    'its elements, so it cannot be sharded. Use strategy="zero1", without '
                    "tensor_parallel."
                )
            return TensorShard(tensor, self.shape, self.corner) if tensor.ndim else tensor

        return nested_state.map_state_tensors(state, wrap)

    def slice_state(self, state: Any) -> Any:
        """Return `state` with only this rank's part of each tensor that has the whole shape."""

        def take(tensor: torch.Tensor | LazyTensor) -> Any:
            if tuple(tensor.shape) != self.shape:
                return tensor
            if isinstance(tensor, LazyTensor):
                return self.slice_lazy(tensor)
            return tensor[self.rows].to(self.data.device, copy=True)

        return nested_state.map_state_tensors(state, take)

    def slice_lazy(self, tensor: LazyTensor) -> LazyTensor:
        """Return this rank's part of a whole tensor, without reading any data."""
        return tensor[self.rows]

    def unpad(self, chunks: torch.Tensor) -> torch.Tensor:
        """Return the full-size tensor that all ranks' padded chunks form, in the same memory."""
        # `data` hides that this is a view, so that it passes for a tensor of its own.
        return chunks.view(-1)[: math.prod(self.shape)].view(self.shape).data


class CollectiveKind(IntEnum):
    """Lists the FSDP collectives that a rank can request, and the points at which it can wait.

    The members from `CHANGE` on are waiting points. A rank at such a point keeps joining the other
    ranks' collectives, until every rank has reached the same point or a higher-numbered one.
    Checkpoints store these numbers.
    """

    WEIGHTS = 0  # All-gather the raw weights.
    GRADIENTS = 1  # All-gather the last step's gradients, for a hook.
    AVERAGES = 2  # All-gather the averaged (EMA) weights.
    REDUCE_SCATTER = 3  # Sum the gradients into the shards.
    CHANGE = 4  # Write to a shard, once no rank reads it.
    PAUSE = 5  # Wait at the start or end of a forward pass, to keep the ranks aligned.
    BARRIER = 6  # Run a collective that is not FSDP's.
    END = 7  # Leave the user's code.


class CollectiveRequest(NamedTuple):
    """Names an FSDP collective and the shards that it concerns, or a waiting point.

    Attributes:
        kind: The collective or the waiting point.
        numbers: The numbers of the shards that are sent in their own dtype. For `CHANGE`, one
            shard's number and its new checksum.
        cast: The numbers of further shards, which an all-gather sends in `dtype`.
        dtype: The name of autocast's dtype, such as "bfloat16".
    """

    kind: CollectiveKind
    numbers: tuple[int, ...] = ()
    cast: tuple[int, ...] = ()
    dtype: str = ""

    @property
    def is_all_gather(self) -> bool:
        """Return whether this is an all-gather, of weights, averaged weights or gradients."""
        return self.kind < CollectiveKind.REDUCE_SCATTER
