"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.checkpoint.lazy import read


class Ema:
    """Update `n`, from 0, uses the decay `min(decay, n / (n + 10))`."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        """Without a decay it keeps no average, and so leaves the weights as they are."""
        self._model, self._decay = model, decay
        self._parameters = dict(model.named_parameters())
        self.averages: dict[str, torch.Tensor] = {}  # Of the parameters that have been trained.

    @torch.no_grad()
    def update(self, updates: int) -> None:
        if self._decay is None:
            return
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self.averages:
                wide = torch.promote_types(parameter.dtype, torch.float32)
                self.averages[name] = parameter.detach().to(wide, copy=True)
        if self.averages:
            current = [self._parameters[name].to(a.dtype) for name, a in self.averages.items()]
            decay = min(self._decay, updates / (updates + 10))
            torch._foreach_lerp_(list(self.averages.values()), current, 1 - decay)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.averages

    def load_state_dict(self, averages: Mapping[str, torch.Tensor]) -> None:
        self.averages = {
            name: read(average).to(self._parameters[name].device, copy=True)
            for name, average in averages.items()
            if self._decay is not None
        }

    def averaged(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A state dict with the averages in place of the raw weights, under tied names too."""
        by_id = {id(self._parameters[name]): average for name, average in self.averages.items()}
        swapped = {
            name: by_id[id(parameter)].to(parameter.dtype)
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
            if id(parameter) in by_id
        }
        return {name: swapped.get(name, value) for name, value in weights.items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        raw = {name: self._parameters[name].detach().clone() for name in self.averages}
        self._put(self.averages)
        try:
            yield
        finally:
            self._put(raw)

    def _put(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            self._parameters[name].detach().copy_(value)
