"""A batch's gradient, measured on the side: as often as needed, and with the noise taken out."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from raytrainer.data.contents import digest
from raytrainer.data.feed import Piece
from raytrainer.data.nested import copied, tensors_in
from raytrainer.devices.lanes import Lane
from raytrainer.learner import Learner, StepFunction, phases_of
from raytrainer.parallel.sharding import Sharding
from raytrainer.training.context import Context, Inbox
from raytrainer.training.forward import Forward
from raytrainer.training.losses import Reduction, reduction_of
from raytrainer.training.reader import moved

Gradient = dict[str, torch.Tensor]

_BATCH_NORM = F.batch_norm


class Gap(NamedTuple):
    size: float  # Relative to the parameter's gradient.
    name: str


class Meter:
    """Batch norms use no batch's statistics. It changes the model's modes for good."""

    def __init__(self, learner: Learner, step: StepFunction, context: Context) -> None:
        self._step = step
        self._model, self._device = context.model, context.device
        self._learner = replace(learner, precision="fp32", compile=False)
        self.tolerance = 1e-3 if self._device.type == "cpu" else 1e-2  # GPUs convolve in TF32.
        if any(p.is_floating_point() and p.itemsize < 4 for p in self._model.parameters()):
            self._learner, self.tolerance = replace(learner, compile=False), 0.1
        self._forward = Forward(
            self._learner, Sharding(self._model, self._device), context, Inbox()
        )
        self._buffers = {name: each.clone() for name, each in self._model.named_buffers()}
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        self._owners = {id(each): name.rpartition(".")[0] or "the model" for name, each in tensors}
        self.reductions: list[Reduction] = []  # Of the last batch's pieces.
        self.moved: list[str] = []  # Buffers that a forward pass has changed.
        self.norms: dict[str, None] = {}  # Those that asked for a batch's statistics.

    def __call__(self, pieces: list[Piece], seed: int = 0) -> Gradient:
        with mock.patch.object(F, "batch_norm", self._batch_norm):
            return self._measure(pieces, seed)

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if training:
            own = weight if running_mean is None else running_mean
            self.norms[self._owners.get(id(own), "a batch norm")] = None
        if running_mean is None or running_var is None:
            running_mean = input.new_zeros(input.shape[1])
            running_var = running_mean + 1
        return _BATCH_NORM(input, running_mean, running_var, weight, bias, False, momentum, eps)

    def _measure(self, pieces: list[Piece], seed: int) -> Gradient:
        self._model.zero_grad()
        self.reductions, total = [], 0.0
        for piece in pieces:
            self._forward.generators.reseed(seed, piece.number, device=self._device)
            piece = moved(piece._replace(batch=copied(piece.batch)), Lane(self._device).move)
            output, weight = self._forward.weighed(self._step, piece)
            if weight:
                if output.weight is None:
                    self.reductions.append(reduction_of(output.loss, piece.samples))
                self._learner.backward(output.loss * weight)
                total += weight
            self._forward.generators.restore()
            self._put_buffers_back()
        found = ((name, p.grad) for name, p in self._model.named_parameters() if p.grad is not None)
        return {name: (each.to_dense() / total).cpu() for name, each in found}

    def repeats(self, pieces: list[Piece], *, seed: int) -> bool:
        """Whether they give the gradient of seed 0 a second time, under `seed`."""
        return gap(self(pieces), self(pieces, seed)).size <= self.tolerance / 10

    def silence(self, pieces: list[Piece]) -> bool:
        """Put as little in eval mode as it takes for the seed not to matter, if anything does."""
        modules = list(self._model.modules())
        modes = [module.training for module in modules]
        leaves = [module for module in modules if next(module.children(), None) is None]
        for quiet in ([], leaves, modules[1:], modules):
            for module in quiet:
                module.training = False
            with contextlib.suppress(Exception):  # Some models give a loss only in training.
                if self.repeats(pieces, seed=1):
                    return True
        for module, training in zip(modules, modes, strict=True):
            module.training = training
        return False

    def _put_buffers_back(self) -> None:
        for name, buffer in self._model.named_buffers():
            kept = self._buffers.get(name, buffer)
            if kept.shape == buffer.shape and digest(kept) != digest(buffer):
                self.moved += [] if name.endswith("num_batches_tracked") else [name]
                buffer.detach().copy_(kept)


def cut_steps(learner: Learner) -> list[StepFunction]:
    """What sees one piece at a time. With `encode` that is no loss, so one is made up for it."""
    if (encode := learner.encode) is None:
        return [phase.step for phase in phases_of(learner)]

    def step(model: Any, batch: Any) -> Any:
        rows = [
            each.real.float() for each in tensors_in(encode(model, batch)) if each.requires_grad
        ]
        return sum(each.sin().sum() / len(each) for each in rows) if rows else None

    return [step]


def gap(one: Gradient, other: Gradient) -> Gap:
    """The largest. A gradient that is tiny beside the others is mostly rounding."""

    def norm(tensor: torch.Tensor) -> float:
        return float(tensor.abs().double().norm())

    floor = 0.01 * max(map(norm, (*one.values(), *other.values())), default=0.0) + 1e-30
    gaps = [Gap(0.0, "")]
    for name in {**one, **other}:
        left, right = (each.get(name, torch.zeros(())) for each in (one, other))
        gaps.append(Gap(norm(left - right) / max(norm(left), floor), name))
    return max(gaps)
