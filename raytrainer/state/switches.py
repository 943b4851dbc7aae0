"""Which parameters are trained, and which modules are in training mode."""

from __future__ import annotations

from typing import Any

from torch import nn

from raytrainer.state.model import plain_name

_PARTS = ("coded", "current")


class TrainableFlags:
    """What a callback or a loop has frozen or thawed holds, unless the code now differs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._read()
        self._coded: dict[str, bool] = {}  # As `on_start` leaves them.
        self._saved: dict[str, Any] = {"coded": {}, "current": {}}

    def settle(self) -> None:
        """After `on_start`: put the changes that were loaded on top of what the code gives."""
        self._coded, saved = self._read(), self._saved
        coded, current = ({plain_name(k): v for k, v in saved[each].items()} for each in _PARTS)
        same = (key for key, on in self._coded.items() if coded.get(plain_name(key)) == on)
        self._write({key: current[plain_name(key)] for key in same})

    def trained_when_saved(self) -> set[int]:
        """Return the ids of the parameters that required a gradient in the loaded state."""
        on = {plain_name(key) for key, value in self._saved["current"].items() if value}
        return {id(p) for n, p in self._model.named_parameters() if plain_name(f"train {n}") in on}

    def state_dict(self) -> dict[str, Any]:
        return {"coded": self._coded, "current": self._read()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Until `settle`, they are as built. So a survivor goes the way of a new worker."""
        self._write(self._built)
        self._saved = state

    def _read(self) -> dict[str, bool]:
        model = self._model
        trained = {f"train {name}": p.requires_grad for name, p in model.named_parameters()}
        return trained | {f"mode {name}": module.training for name, module in model.named_modules()}

    def _write(self, switches: dict[str, bool]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(switches.get(f"train {name}", parameter.requires_grad))
        for name, module in self._model.named_modules():
            module.training = switches.get(f"mode {name}", module.training)
