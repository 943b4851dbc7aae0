"""Tests that a module computes the same with its layers split as with whole weights.

Only forward passes are compared, since `peer_collectives` gives every right forward pass the right
gradient. The unsplit pass all-gathers one weight at a time, so it needs little memory.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.context_parallel.split_tokens import SplitTokens
from raytrainer.distributed.peer_collectives import PeerAxis
from raytrainer.distributed.split_check import (
    failing_as,
    probing,
    rows_differ,
    tolerance_for,
)
from raytrainer.distributed.tensor_parallel.layers import Forward, SplitLayer
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import leaves, map_tensors

_COMPARED_ROWS = 64  # Of each activation.
_REMEDY = (
    'Between a "colwise" layer and a "rowwise" one, code sees only a worker\'s own features or '
    'heads. Where it needs all, use the styles "colwise_gather_output" and "rowwise_split_input" '
    "in rt.TensorParallel(size, plan)."
)


@dataclass
class LayerObserver:
    """Runs the split layers for one pass of a probe, and records a sample of each one's input.

    Attributes:
        is_split: Whether the layers compute from their slices, or from whole weights.
        poisons: Whether to put NaN into the features that other peers would compute. Any operation
            that mixes features then shows, however small its effect, and also in training mode.
    """

    axis: PeerAxis
    is_split: bool
    poisons: bool = False
    inputs: list[tuple[str, torch.Tensor]] = field(default_factory=list)

    def run(
        self, layer: SplitLayer, inputs: torch.Tensor, unsplit: Forward, split: Forward
    ) -> torch.Tensor:
        """Record the part of `inputs` that this peer would get, and return the layer's output."""
        start, stop = self.axis.bounds(layer.length)
        is_sliced = layer.style == "rowwise" and not self.is_split
        if inputs.is_floating_point():
            self.inputs.append(
                (layer.name, _sample(inputs[..., start:stop] if is_sliced else inputs))
            )
        if self.is_split:
            return split(inputs)
        output = unsplit(inputs.nan_to_num() if self.poisons and is_sliced else inputs)
        if self.poisons and layer.style == "colwise":
            output[..., :start] = output[..., stop:] = torch.nan
        return output


@dataclass
class TensorProbe:
    """Compares one call of `module`, which messages call `name`, split and unsplit."""

    name: str
    module: nn.Module
    axis: PeerAxis
    observing: Callable[[LayerObserver], AbstractContextManager[None]]

    def check(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Raise a `ConfigError` on all peers unless splitting leaves the result unchanged."""
        device = next(self.module.parameters()).device

        def run(observer: LayerObserver) -> list[tuple[str, torch.Tensor]]:
            own_args, own_kwargs = map_tensors((args, kwargs), _copy_tensor, _copy_cache)
            conditions = probing(self.module, device, in_eval_mode=not observer.poisons)
            with conditions, self.observing(observer):
                outputs = leaves(forward(*own_args, **own_kwargs))
                results = [
                    _sample(t) for t in outputs if torch.is_tensor(t) and t.is_floating_point()
                ]
            return [*observer.inputs, *(("its output", result) for result in results)]

        refusal = f"tensor_parallel cannot split {self.name}"
        expected = run(LayerObserver(self.axis, is_split=False))
        with failing_as(f"{refusal}, which runs only with whole layers. {_REMEDY}"):
            actual = run(LayerObserver(self.axis, is_split=True))
        tolerance = tolerance_for(self.module, device)
        place = _first_difference(actual, expected, tolerance)
        if not self.axis.sync.sync_intent("the verdict", place is not None):
            poisoned = run(LayerObserver(self.axis, is_split=False, poisons=True))
            place = _first_poisoned(poisoned, expected)
        if self.axis.sync.sync_intent("the verdict", place is not None):
            where = f", first in what reaches {place}" if place else ""
            raise ConfigError(f"{refusal}: it then computes something else{where}. {_REMEDY}")


def _first_difference(
    actual: list[tuple[str, torch.Tensor]],
    expected: list[tuple[str, torch.Tensor]],
    tolerance: float,
) -> str | None:
    """Return the name of the first recorded tensor that differs between two passes, if any."""
    for (_, tensor), (name, reference) in zip(actual, expected, strict=False):
        if rows_differ(tensor, reference, tolerance):
            return name
    return None if len(actual) == len(expected) else "its output"


def _first_poisoned(
    poisoned: list[tuple[str, torch.Tensor]], expected: list[tuple[str, torch.Tensor]]
) -> str | None:
    """Return the name of the first recorded tensor that another peer's features have reached."""
    if any(tensor.isnan().any() for _, tensor in expected):
        return None
    return next((name for name, tensor in poisoned if tensor.isnan().any()), None)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of evenly spaced vectors along the last dimension of an activation."""
    tensor = torch.atleast_2d(tensor.local if isinstance(tensor, SplitTokens) else tensor)
    rows = tensor.flatten(0, -2)
    return rows[:: max(len(rows) // _COMPARED_ROWS, 1) | 1].clone()


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of an argument, which the module may change in place."""
    return tensor.detach().clone() if type(tensor) is torch.Tensor else tensor


def _copy_cache(value: Any) -> Any:
    """Return a copy of an argument if it is a key-value cache, which a call appends to."""
    return copy.deepcopy(value) if type(value).__name__.endswith("Cache") else value
