"""From each worker's gradients to their sum, where no exchange is needed; and the common part."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from raytrainer.comm.group import ProcessGroup
from raytrainer.data.feed import Microbatch
from raytrainer.devices.later import Number, later
from raytrainer.parallel import vote as flags
from raytrainer.parallel.vote import RankStatus, StatusBuffer, StepStatus

_CPU = torch.device("cpu")
_AS_IT_IS = contextlib.nullcontext()


class GradReducer:
    """Leaves the gradients where autograd put them: for one worker, or a local strategy.

    A step calls `begin`, `before_backward` and `after_piece` for each piece, then `send` and
    `vote`. If the step is to be applied it calls `collect`, after which `tensors` hold the sums.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], group: ProcessGroup) -> None:
        self.parameters = list(parameters)
        self.tensors: list[torch.Tensor] = []
        self._group = group
        self._buffers: list[torch.Tensor] = []
        self._box: tuple[StatusBuffer, torch.Tensor] | None = None

    @property
    def is_kept(self) -> bool:
        """Whether `begin` found that the user's code still holds gradients in reused memory.

        The attempt must then be dropped, and the next one use another `GradReducer`.
        """
        return False

    def begin(self) -> None:
        self.tensors = []
        for parameter in self.parameters:
            parameter.grad = None

    def forwarding(self) -> AbstractContextManager[None]:
        """Around a piece's forward pass."""
        return _AS_IT_IS

    def before_backward(self, last: bool, plain: bool) -> None:
        """`last`: this worker has no further piece in the step.

        Unless the pass is `plain`, the user's code may look at the gradients, and keep them.
        """

    def after_piece(self, piece: Microbatch, counts: bool) -> None:
        """Also called for a piece that was left out."""

    def arrivals(self) -> list[int]:
        """The parameters that got a gradient just once in the last backward pass, in that order."""
        return []

    def send(self, ballot: RankStatus) -> Number | None:
        """Start all that the vote need not go before. Returns the norm, if that is all but strays.

        So far, a ballot's weight only tells whether a piece counts.
        """
        self.tensors = [_values(p) for p in self.parameters if p.grad is not None]
        return self.norm()

    def vote(self, ballot: RankStatus, totals: Sequence[tuple[float, float]]) -> StepStatus:
        """`totals` has each piece's weight, and its loss times that."""
        if self._group.size == 1:
            return StepStatus([ballot])
        if self._box is None:
            region = self._buffer(StatusBuffer.length(self._group.size, 0), torch.float32, _CPU)
            self._box = StatusBuffer(region, self._group.rank, 0), region
        box, region = self._box
        box.cast(ballot, [])
        self._group.all_reduce(region)
        return box.count()[0]

    def collect(self, vote: StepStatus) -> None:
        """Give the parameters their gradients."""

    def norm(self) -> Number:
        """The norm of all `tensors`. To read it is to wait for all that came before."""
        tensors = self.tensors
        if not tensors:
            return later(self.parameters[0].new_zeros(()).real) if self.parameters else 0.0
        if tensors[0].is_cpu:
            return math.sqrt(sum(map(_square, tensors)))
        norms: list[torch.Tensor] = []
        if full := [tensor for tensor in tensors if tensor.itemsize > 2]:
            norms += torch._foreach_norm(full)
        if half := [tensor for tensor in tensors if tensor.itemsize <= 2]:
            norms += torch._foreach_norm(half, 2, dtype=torch.float32)
        return later(torch.linalg.vector_norm(torch.stack(norms)))

    def scale(self, factor: float) -> None:
        if factor != 1 and self.tensors:
            torch._foreach_mul_(self.tensors, factor)

    def copy_out(self) -> None:
        """After `scale`, give the parameters gradients whose memory no later step writes to."""

    def close(self) -> None:
        self.begin()
        for buffer in self._buffers:
            self._group.release(buffer)

    def _buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        self._buffers.append(self._group.buffer(numel, dtype, device))
        return self._buffers[-1]

    def _add_strays(self, vote: StepStatus, own: list[tuple[int, torch.Tensor]]) -> None:
        """Add the gradients that no flat buffer holds: sparse ones, and ones that came late."""
        found: dict[int, list[torch.Tensor]] = defaultdict(list)
        for rank, ballot in enumerate(vote.ballots):
            if ballot.flags & flags.STRAYS:
                for index, gradient in self._group.spread(own, rank):
                    found[index].append(gradient.to(self.parameters[index].device))
        for index, gradients in sorted(found.items()):
            parameter = self.parameters[index]
            if parameter.grad is not None:
                for gradient in gradients:
                    parameter.grad.add_(gradient)
                continue
            dense_first = sorted(gradients, key=lambda gradient: gradient.is_sparse)
            parameter.grad = sum(dense_first[1:], dense_first[0])
            self.tensors.append(_values(parameter))


def _values(parameter: nn.Parameter) -> torch.Tensor:
    """The numbers in a gradient, which scaling changes in place."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad._values()
    return parameter.grad


def _square(tensor: torch.Tensor) -> float:
    if tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous():
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        return float(torch.dot(flat, flat))  # Several times quicker than `vector_norm`.
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor, dtype=wide)) ** 2
