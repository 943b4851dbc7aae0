"""Provides differentiable collectives between context peers or tensor peers.

Each backward pass is the exact adjoint of its forward pass, and every peer backpropagates an equal
share of the same loss. So the peers' gradients add up to the true gradient, for a parameter that is
used anywhere, and a model whose split forward pass is right needs no rule for its gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from raytrainer.distributed.peer_sync import PeerSync
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError


def even_bounds(length: int, parts: int) -> list[int]:
    """Return the `parts + 1` offsets that divide `length` as evenly as possible."""
    return [length * part // parts for part in range(parts + 1)]


def all_gather_slices(
    group: ProcessGroup, local: torch.Tensor, dim: int, length: int
) -> torch.Tensor:
    """Return the ranks' tensors joined along `dim`, which they divide as `even_bounds` does."""
    sizes = _slice_sizes(length, group.size)
    padded = local.new_empty(group.size, *_resized(local.shape, dim, max(sizes)))
    padded[group.rank].narrow(dim, 0, sizes[group.rank]).copy_(local)
    group.start_all_gather(padded.view(-1))()
    if dim == 0 and length % group.size == 0:
        return padded.flatten(0, 1)
    parts = zip(padded, sizes, strict=True)
    return torch.cat([part.narrow(dim, 0, size) for part, size in parts], dim)


class PeerAxis:
    """Runs the collectives of the context axis or the tensor axis, after the peers have agreed."""

    def __init__(self, group: ProcessGroup, sync: PeerSync) -> None:
        self.rank, self.size, self.sync, self._group = group.rank, group.size, sync, group
        self._last_recorded: object = None  # Marks the latest collective of a forward pass.

    def all_reduce(self, local: torch.Tensor) -> torch.Tensor:
        """Return the sum of the peers' tensors."""
        return self._differentiate(local, self._sum, self._sum)

    def all_gather(self, local: torch.Tensor, dim: int, length: int) -> torch.Tensor:
        """Return the peers' tensors joined along `dim`, which they divide as `even_bounds` does."""
        dim, (start, stop) = dim % local.ndim, self.bounds(length)

        def forward(local: torch.Tensor) -> torch.Tensor:
            self._expect("all-gather", _resized(local.shape, dim, length), local.dtype)
            return all_gather_slices(self._group, local, dim, length)

        def backward(gradient: torch.Tensor) -> torch.Tensor:
            if self._last_recorded is backward:  # Nothing later was split, so all gradients agree.
                return gradient.narrow(dim, start, stop - start) * self.size
            return self.reduce_scatter(gradient, dim)

        return self._differentiate(local, forward, backward)

    def reduce_scatter(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Return this peer's slice along `dim` of the sum of the peers' tensors."""
        self._expect("reduce-scatter", whole.shape, whole.dtype)
        sizes = _slice_sizes(whole.shape[dim], self.size)
        padded = whole.new_empty(self.size, *_resized(whole.shape, dim, max(sizes)))
        for target, part in zip(padded, whole.split(sizes, dim), strict=True):
            target.narrow(dim, 0, part.shape[dim]).copy_(part)
        total = torch.empty_like(padded[0])
        self._group.start_reduce_scatter(total.view(-1), padded.view(-1))()
        return total.narrow(dim, 0, sizes[self.rank])

    def bounds(self, length: int) -> tuple[int, int]:
        """Return where this peer's slice of a dimension of `length` starts and stops."""
        bounds = even_bounds(length, self.size)
        return bounds[self.rank], bounds[self.rank + 1]

    def note_collective(self, marker: object = None) -> None:
        """Record that a forward pass has run a collective through which gradients will flow."""
        self._last_recorded = None if is_recomputing() else marker

    def _differentiate(self, local: torch.Tensor, forward: Any, backward: Any) -> torch.Tensor:
        """Return `forward(local)`, whose gradient autograd passes through `backward`."""
        if not (local.requires_grad and torch.is_grad_enabled()):
            return forward(local)  # type: ignore[no-any-return]
        self.note_collective(backward)
        return _Collective.apply(local, forward, backward)  # type: ignore[no-any-return, no-untyped-call]

    def _sum(self, local: torch.Tensor) -> torch.Tensor:
        """Return the sum of the peers' tensors, without a graph."""
        self._expect("all-reduce", local.shape, local.dtype)
        return self._group.all_reduce_copy(local)

    def _expect(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Raise unless all peers are about to run this collective."""
        if not self.sync.is_active:
            raise ConfigError(
                "An output that the workers share was used after its step, when the others no "
                "longer take part. Keep output.detach() instead."
            )
        self.sync.sync_intent((name, tuple(shape), dtype.itemsize))


class _Collective(torch.autograd.Function):
    """Applies a linear collective in the forward pass, and its adjoint in the backward pass."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, forward: Any, backward: Any) -> Any:
        ctx.adjoint = backward
        return forward(local).data  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        refuse_double_backward()
        return ctx.adjoint(gradient), None, None


def is_recomputing() -> bool:
    """Return whether a backward pass is running, in which checkpointing repeats forward passes."""
    return torch._C._current_graph_task_id() != -1


def refuse_double_backward() -> None:
    """Raise a `ConfigError` if the running backward pass builds a graph of its own."""
    if torch.is_grad_enabled():
        raise ConfigError(
            "Under context or tensor parallelism each worker has only a part of every gradient, so "
            "a step cannot use create_graph=True, as a gradient penalty does."
        )


def _slice_sizes(length: int, parts: int) -> list[int]:
    """Return the sizes of the slices that `even_bounds` gives."""
    bounds = even_bounds(length, parts)
    return [bounds[part + 1] - bounds[part] for part in range(parts)]


def _resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    """Return `shape` with `length` at the index `dim`."""
    return (*shape[:dim], length, *shape[dim + 1 :])
