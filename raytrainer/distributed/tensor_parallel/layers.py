"""Describes how linear layers and embeddings are split, and computes them from their slices.

A split layer runs its own `forward` on this peer's slices of its parameters. Only its input and its
output are adapted, so subclasses and LoRA wrappers keep their behavior.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.peer_collectives import PeerAxis

Forward = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class SplitLayer:
    """Holds a module of the plan, with the parameters that its style divides.

    Attributes:
        length: The length of the divided dimension: outputs, inputs or the vocabulary.
        dims: The dimension along which each divided parameter is split.
        bias_owners: The modules whose bias is added to a partial result.
        transposed: The linear layers in GPT-2's form, which keep their output width as `nf`.
    """

    name: str
    module: nn.Module
    style: str
    length: int = 0
    dims: dict[nn.Parameter, int] = field(default_factory=dict)
    bias_owners: list[nn.Module] = field(default_factory=list)
    transposed: list[nn.Module] = field(default_factory=list)

    @property
    def splits_activations(self) -> bool:
        """Return whether the layer takes or returns only this peer's slice of the features."""
        return self.style in ("colwise", "rowwise")

    def run(self, forward: Forward, inputs: torch.Tensor, axis: PeerAxis) -> torch.Tensor:
        """Return the layer's output for `inputs`, given the module's own `forward`."""
        if self.style == "colwise":
            return self._compute_slice(forward, inputs, axis)
        if self.style == "colwise_gather_output":
            return axis.all_gather(self._compute_slice(forward, inputs, axis), -1, self.length)
        if self.style == "embedding_rowwise":
            return axis.all_reduce(self._look_up(forward, inputs, axis))
        if self.style == "rowwise_split_input":
            inputs = inputs[..., slice(*axis.bounds(self.length))]
        # Only the first peer adds a bias, but all get a gradient for it.
        tables: list[Any] = [owner._parameters for owner in self.bias_owners]
        biases = [(table, "bias", table["bias"] * (axis.rank == 0)) for table in tables]
        return axis.all_reduce(_call_with(biases, forward, inputs))

    def _compute_slice(
        self, forward: Forward, inputs: torch.Tensor, axis: PeerAxis
    ) -> torch.Tensor:
        """Return this peer's slice of a linear layer's outputs."""
        start, stop = axis.bounds(self.length)
        widths = [(vars(part), "nf", stop - start) for part in self.transposed]
        return _call_with(widths, forward, inputs)

    def _look_up(self, forward: Forward, ids: torch.Tensor, axis: PeerAxis) -> torch.Tensor:
        """Return the embeddings of the ids in this peer's part of the vocabulary, or zeros."""
        start, stop = axis.bounds(self.length)
        # An id outside the whole vocabulary stays out of range, so that the lookup raises.
        is_foreign = ((ids < start) & (ids >= 0)) | ((ids >= stop) & (ids < self.length))
        paddings = [
            (vars(table), "padding_idx", padding - start if start <= padding < stop else None)
            for table in self.module.modules()
            if isinstance(table, nn.Embedding) and (padding := table.padding_idx) is not None
        ]
        vectors = _call_with(paddings, forward, (ids - start).masked_fill(is_foreign, 0))
        return vectors.masked_fill(is_foreign[..., None], 0)


def _call_with(
    changes: Sequence[tuple[dict[str, Any], str, Any]], forward: Forward, inputs: torch.Tensor
) -> torch.Tensor:
    """Return `forward(inputs)`, during which each `(table, key, value)` of `changes` is set."""
    before = [(table, key, table[key]) for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        return forward(inputs)
    finally:
        for table, key, value in before:
            table[key] = value
