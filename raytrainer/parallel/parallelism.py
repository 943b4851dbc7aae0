"""How parameters and gradients lie over one generation's workers: the seam that the step uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.comm.group import Group, broadcast_all
from raytrainer.data.feed import Piece
from raytrainer.data.nested import fingerprint
from raytrainer.errors import ConfigError
from raytrainer.parallel import vote as flags
from raytrainer.parallel.buffers import Buffers
from raytrainer.parallel.flat import FlatSums
from raytrainer.parallel.strategy import Peers, Strategy, optimized
from raytrainer.parallel.sums import Sums
from raytrainer.parallel.tree import TreeSums
from raytrainer.parallel.vote import Ballot, Vote


class Gradient(NamedTuple):
    """What all workers know of a step once its gradients are summed."""

    weight: float = 0.0
    total: float = math.nan  # The loss times the weight.
    norm: float = math.nan
    factor: float = 1.0  # From the sums to the mean gradient.

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else math.nan


class Parallelism:
    """As it stands, every worker holds everything, and `strategy` updates it.

    A step calls `begin`, `backward` or `leave_out` for each piece, and `vote`. If the vote is on
    a whole step it calls `gradient`, and then `update` or `skip`.
    """

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        strategy: Strategy,
        *,
        device: torch.device,
        deterministic: bool,
    ) -> None:
        self.group = group
        self.data_rank, self.data_size = group.rank, group.size  # Whose share of a batch is whose.
        self._model, self._optimizers, self._strategy = model, optimizers, strategy
        self._device, self._deterministic = device, deterministic
        self._on_host = device.type == "cpu"
        self._sums = Sums([], group)
        self._layout: list[int] = []
        self._untrained: list[nn.Parameter] = []
        self._loss: Any = 0.0  # This worker's, times the weight. On a GPU it stays there.

    @property
    def survives_loss(self) -> bool:
        """Whether each worker holds all the state after every step."""
        return self._strategy.replicated

    def owns(self, parameter: torch.Tensor) -> bool:
        """Whether this worker holds the optimizer's state for `parameter`."""
        return True

    def saves(self, parameter: torch.Tensor) -> bool:
        """Whether that state goes into a checkpoint from this worker."""
        return self.group.rank == 0

    @property
    def is_laid_out(self) -> bool:
        return self._trained_ids() == self._layout

    def lay_out(self) -> list[str]:
        """Make room for the trained parameters' gradients, and return their names. All call it."""
        self.close()
        self._layout = self._trained_ids()
        trained = [p for p in optimized(self._optimizers) if p.requires_grad]
        chosen, named = set(self._layout), dict(self._model.named_parameters())
        self._untrained = [p for p in named.values() if id(p) not in chosen and p.requires_grad]
        names = sorted(name for name, parameter in named.items() if id(parameter) in chosen)
        if len(set(self.group.gather(fingerprint(names)))) > 1:
            raise ConfigError("The workers train different parameters: freeze the same on all")
        self._sums = self._make_sums(trained)
        return names

    def begin(self) -> None:
        self._sums.begin()
        self._loss = 0.0
        for parameter in self._untrained:
            parameter.grad = None

    def backward(
        self,
        piece: Piece,
        loss: torch.Tensor,
        weight: float,
        *,
        scale: float,
        last: bool,
        run: Callable[[torch.Tensor], Any],
    ) -> None:
        """Add a piece's gradient, times `weight` and `scale`. `run` is the learner's backward."""
        loss, factor = loss.float() if loss.itemsize < 4 else loss, weight * scale
        self._sums.before_backward(last)
        if run is torch.Tensor.backward:  # Two operations fewer than with a product.
            loss.backward(torch.full_like(loss, factor))
        else:
            run(loss if factor == 1 else loss * factor)
        total = (loss.item() if self._on_host else loss.detach().reshape(())) * weight
        self._loss = self._loss + total
        self._sums.after_piece(piece, weight, total)

    def leave_out(self, piece: Piece) -> None:
        self._sums.after_piece(piece, 0.0, 0.0)

    @property
    def loss(self) -> float:
        """For the ballot: this worker's, times the weight, if it is on the host."""
        return self._loss if self._on_host else 0.0

    def vote(self, ballot: Ballot) -> Vote:
        """Every worker calls this once for each `begin`, whatever became of its pieces."""
        return self._sums.vote(ballot)

    def gradient(self, vote: Vote, scale: float) -> Gradient:
        if not vote.weight:
            return Gradient()
        self._sums.collect(vote)
        total, norm = self._fetch(vote)
        factor = 1 / scale / self._weight_in_sums(vote)
        return Gradient(vote.weight, total, norm * factor, factor)

    def share_buffers(self, buffers: Buffers, vote: Vote) -> None:
        """The buffers of the first worker that has a piece win, and all take them."""
        if buffers and self.group.size > 1:
            first = next(rank for rank, ballot in enumerate(vote.ballots) if ballot.weight)
            first = 0 if self._deterministic else first
            if vote.flags & flags.RESHAPED:
                buffers.reshape(self.group.tell(buffers.shapes(), first))
            broadcast_all(self.group, buffers.tensors(), first)

    def update(self, gradient: Gradient, clip_norm: float | None, step: int) -> None:
        clip = 1.0 if clip_norm is None else min(clip_norm / (gradient.norm + 1e-6), 1.0)
        self._sums.scale(gradient.factor * clip)
        self._apply(self._peers(step))

    def skip(self, gradient: Gradient) -> None:
        """Leave the mean gradient in place for the hooks, without applying it."""
        self._sums.scale(gradient.factor)

    def agree(self, step: int) -> None:
        """Give all workers the same weights, before validating, saving and parting."""
        self._strategy.agree(self._peers(step))

    def close(self) -> None:
        self._sums.close()

    def _trained_ids(self) -> list[int]:
        return [
            id(parameter)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        ]

    def _make_sums(self, trained: Sequence[nn.Parameter]) -> Sums:
        if self._deterministic:
            return TreeSums(trained, self.group, _sparse_parameters(self._model))
        if self.group.size > 1:
            return FlatSums(trained, self.group, _sparse_parameters(self._model))
        return Sums(trained, self.group)

    def _weight_in_sums(self, vote: Vote) -> float:
        return vote.weight

    def _apply(self, peers: Peers) -> None:
        self._strategy.update(peers)

    def _peers(self, step: int) -> Peers:
        return Peers(self.group, self._model, self._optimizers, step)

    def _fetch(self, vote: Vote) -> tuple[float, float]:
        """The summed loss and the gradient's norm: the one wait for the device in a step."""
        norm = math.nan if vote.flags & flags.NONFINITE else self._sums.norm()
        if self._on_host or self._sums.counts_loss:
            norm = float(norm)
            self.group.check()
            return vote.loss, norm
        both = torch.zeros(2, device=self._device)
        both[0] += self._loss
        self.group.all_reduce(both)
        both[1] += norm
        total, norm = self.group.fetch(both)
        return total, norm


def take_first_model(group: Group, model: nn.Module) -> None:
    """Give every worker the weights of worker 0."""
    tensors = [*model.parameters(), *model.buffers()]
    broadcast_all(
        group, [tensor.detach() for tensor in tensors if tensor.layout == torch.strided], 0
    )


def _sparse_parameters(model: nn.Module) -> set[int]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight) for table in tables if table.sparse}
