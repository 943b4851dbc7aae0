"""Keeps an exponential moving average (EMA) of the model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.model_layout import SwappableWeights
from raytrainer.learner import EMA
from raytrainer.serialization.lazy_tensor import materialize


class MovingAverage(SwappableWeights):
    """Keeps an exponential moving average of the weights, and swaps it into the model.

    Update `n`, counted from 0, uses the decay `min(decay, n / (n + 10))`.
    """

    def __init__(
        self, model: nn.Module, setting: float | EMA | None, note: Callable[[str], None]
    ) -> None:
        """Choose the model's tensors to keep an EMA of. With a `setting` of None, there are none.

        `setting` is otherwise a decay rate or an `EMA` config. `note` shows a message to the user.
        """
        self._model, self._note = model, note
        self._is_plain_decay = not isinstance(setting, EMA | None)
        self._decay = setting.decay if isinstance(setting, EMA) else setting
        self._parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        # A module may replace a buffer, so each is looked up anew.
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        if self._is_plain_decay or (isinstance(setting, EMA) and setting.buffers):
            saved = model.state_dict().keys()
            for name, buffer in model.named_buffers():
                if name in saved and buffer.is_floating_point() and not buffer.is_sparse:
                    path, _, key = name.rpartition(".")
                    self._buffers[name] = model.get_submodule(path), key
        # The EMA of each trained parameter, and of each buffer in `_buffers`.
        self.averages: dict[str, torch.Tensor] = {}
        self._raw: dict[str, torch.Tensor] = {}  # The raw weights, while the averages are applied.

    @property
    def is_enabled(self) -> bool:
        """Return whether the run keeps an EMA."""
        return self._decay is not None

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """Move the EMA toward the model's weights. `updates` counts the earlier EMA updates."""
        if self._decay is None:
            return
        averages, lerp_weight = self.averages, 1 - min(self._decay, updates / (updates + 10))
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in averages:
                averages[name] = _copy_widened(parameter)
        if names := [name for name in averages if name in self._parameters]:
            current = [self._parameters[name].to(averages[name].dtype) for name in names]
            torch._foreach_lerp_([averages[name] for name in names], current, lerp_weight)
        for name in self._buffers:
            latest = _copy_widened(self._tensor(name))
            if (before := averages.get(name)) is not None and before.shape == latest.shape:
                # An infinite number, as in a mask or an unused observer, has no mean with another.
                latest = torch.where(
                    (before - latest).isfinite(), before.lerp(latest, lerp_weight), latest
                )
            averages[name] = latest

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the EMA tensors by parameter or buffer name, without copying them."""
        return self.averages

    def load_state_dict(self, averages: Mapping[str, torch.Tensor]) -> None:
        """Restore the EMA tensors, without a copy of those that are on the right device.

        If the user's `ema` setting is just a decay rate and the checkpoint has no EMA of any
        buffer, the run goes on without averaging the model's buffers, and tells the user so.
        """
        if (
            self._is_plain_decay
            and averages
            and self._buffers
            and not self._buffers.keys() & averages
        ):
            self._buffers = {}
            self._note(
                "This run has not averaged its buffers so far, and goes on so. To average them "
                f"from here on, pass ema=rt.EMA({self._decay})."
            )
        self.averages = {
            name: materialize(average).to(self._tensor(name).device)
            for name, average in averages.items()
            if self._decay is not None and (name in self._parameters or name in self._buffers)
        }

    def averaged(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state dict `weights` with EMA values substituted, also for tied weights."""
        by_id = {id(self._tensor(name)): average for name, average in self.averages.items()}
        swapped = {
            name: by_id[id(tensor)].to(tensor.dtype)
            for name, tensor in tensors_by_name(self._model).items()
            if id(tensor) in by_id
        }
        return {name: swapped.get(name, value) for name, value in weights.items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Temporarily put the EMA weights into the model.

        The copy goes through `.data`, so that neither autograd nor `HookRollback`, which watches
        for callbacks that change weights, sees a change.
        """
        targets = {name: self._tensor(name).data for name in self.averages}
        self._raw = {name: target.clone() for name, target in targets.items()}
        try:
            self.is_applied = True
            _copy_into(targets, self.averages)
            yield
        finally:
            _copy_into(targets, self._raw)
            self.is_applied, self._raw = False, {}

    def inactive_shard(self, parameter: torch.Tensor, averaged: bool) -> torch.Tensor | None:
        """Return this rank's shard of a parameter's EMA if `averaged`, else of its trained value.

        The model holds one of these two values at a time, and this object stores the other. The
        result is None if the requested value is the one in the model, or if the parameter has no
        EMA.
        """
        if averaged == self.is_applied:
            return None
        return (self.averages if averaged else self._raw).get(self._names.get(id(parameter), ""))

    def _tensor(self, name: str) -> Any:
        """Return the model's current parameter or buffer of this name."""
        return getattr(*self._buffers[name]) if name in self._buffers else self._parameters[name]


def tensors_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a model's parameters and buffers, with tied ones under each of their names."""
    every = {"remove_duplicate": False}
    return dict([*model.named_parameters(**every), *model.named_buffers(**every)])  # type: ignore[arg-type]


def _copy_widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy of a tensor in at least float32."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _copy_into(targets: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
    """Copy values into the tensors of the same names, and clear autocast's cached casts."""
    for name, target in targets.items():
        target.copy_(values[name])
    torch.clear_autocast_cache()
