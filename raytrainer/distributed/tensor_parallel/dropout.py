"""Gives tensor peers their own dropout masks on split features, and equal masks on whole ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.tensor_parallel.layers import SplitLayer
from raytrainer.utils.seeding import draw_seed, reseed_torch


class PeerDropout:
    """Seeds the peers apart after a module's last colwise layer, and alike after a rowwise one.

    Each seed is drawn from torch's generator, so activation checkpointing repeats it. A model
    without dropout is left alone, since this costs an exchange for each rowwise layer.
    """

    def __init__(self, model: nn.Module, layers: Sequence[SplitLayer], group: ProcessGroup) -> None:
        self._group, self._has_dropout = group, any(map(_has_dropout, model.modules()))
        colwise = {layer.module for layer in layers if layer.style == "colwise"}
        by_parent = ([c for c in parent.children() if c in colwise] for parent in model.modules())
        self._last_colwise = {children[-1] for children in by_parent if children}

    def after(self, layer: SplitLayer, device: torch.device) -> None:
        """Seed the generators for the code that follows `layer`. This may be a collective."""
        if not self._has_dropout:
            return
        if layer.module in self._last_colwise:
            reseed_torch(draw_seed(), self._group.rank, device=device)
        elif layer.style == "rowwise":
            reseed_torch(self._group.broadcast_object(draw_seed()), device=device)


def _has_dropout(module: nn.Module) -> bool:
    """Return whether a module is a dropout layer, or keeps a dropout rate, that is above 0."""
    is_layer = "Dropout" in type(module).__name__
    rates = (v for name, v in vars(module).items() if "drop" in name or (is_layer and name == "p"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
