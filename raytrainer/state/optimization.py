"""The optimizers, and how saved ones meet the settings in the code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer import checks
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.parallel.strategy import optimized
from raytrainer.state.schedules import Schedules

_NOT_SETTINGS = ("params", "param_names")


class Optimization:
    """Its state is all but `ParameterStates`. Loading builds the optimizers anew.

    `bearings` gives how often the schedulers will step in all, and how often they have.
    """

    def __init__(
        self,
        learner: Learner,
        model: nn.Module,
        mode: str,
        bearings: Callable[[], tuple[int | None, int]],
        note: Callable[[str], None],
    ) -> None:
        self._learner, self._model, self._mode = learner, model, mode
        self._bearings, self._note = bearings, note
        self.optimizers: list[Optimizer] = []  # Always this very list.
        self.continued: list[int] = []  # Those that are of the class that was saved.
        self._build()
        if self.schedules.turned:
            note(f"ReduceLROnPlateau follows the monitor, and so uses mode={mode!r}")

    @property
    def lr(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.schedules.state_dict(),
            "kinds": [type(optimizer).__name__ for optimizer in self.optimizers],
            "coded": self._coded,
            "current": self._settings(),
            # Some optimizers keep state under keys of their own, beside the parameters'.
            "loose": [
                {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
                for optimizer in self.optimizers
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._build()
        self.schedules.move_to(self._bearings()[1], saved, _same(self._coded, saved["coded"]))
        self.continued = []
        for number, optimizer in enumerate(self.optimizers):
            kind = type(optimizer).__name__
            if saved["kinds"][number : number + 1] != [kind]:
                self._note(f"The optimizer is now {kind}, and starts without state")
                continue
            self.continued.append(number)
            optimizer.state.update(saved["loose"][number])
            for change in self._load_settings(number, saved):
                self._note(change)
        self.schedules.resumed(saved)

    def _build(self) -> None:
        built = self._learner.optimizer(self._model)
        self.optimizers[:] = built if isinstance(built, list | tuple) else [built]
        if not self.optimizers or not all(isinstance(o, Optimizer) for o in self.optimizers):
            checks.refuse(
                "what `optimizer` returned", built, "return an optimizer or a list of them"
            )
        self.names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        if any(id(parameter) not in self.names for parameter in optimized(self.optimizers)):
            raise ConfigError(
                "The optimizer holds a tensor that is not a parameter of the model, and so would "
                "not be saved. Build it from the model it is given, and register every trained "
                "tensor in that model."
            )
        self._coded = self._settings()
        total = self._bearings()[0]
        self.schedules = Schedules(self.optimizers, self._learner.scheduler, total, self._mode)

    def _load_settings(self, number: int, saved: Mapping[str, Any]) -> list[str]:
        driven = self.schedules.driven[number]
        plateau = self.schedules.each[number] in self.schedules.plateaus
        changes = []
        for group, coded, was, current in zip(
            self.optimizers[number].param_groups,
            self._coded[number],
            saved["coded"][number],
            saved["current"][number],
            strict=False,
        ):
            for key in coded.keys() & was.keys():
                if not _same(coded[key], was[key]):
                    changes.append(f"The optimizer's {key} changes from {was[key]} to {coded[key]}")
                    if key == "lr" and plateau and was[key]:
                        group[key] = coded[key] * current[key] / was[key]  # It keeps its cuts.
                elif key == "lr":
                    if saved["overridden"] or not (driven or saved["driven"][number]):
                        group[key] = current[key]
                elif _same(group[key], coded[key]):  # No scheduler drives it.
                    group[key] = current[key]
            # What the optimizer itself has put in the group while it ran.
            group.update({k: v for k, v in current.items() if k not in group and k != "initial_lr"})
        return sorted(set(changes))

    def _settings(self) -> list[list[dict[str, Any]]]:
        return [
            [
                {
                    k: copy.deepcopy(v)
                    for k, v in group.items()
                    if k not in _NOT_SETTINGS and _plain(v)
                }
                for group in optimizer.param_groups
            ]
            for optimizer in self.optimizers
        ]


class ParameterStates:
    """The optimizers' state of each parameter, by the optimizer's number and the name."""

    def __init__(self, optimization: Optimization, parallel: Parallelism) -> None:
        self._optimization, self._parallel = optimization, parallel

    def disown(self) -> None:
        """Drop the state that an optimizer made up front for other workers' parameters."""
        for optimizer in self._optimization.optimizers:
            for parameter in optimized([optimizer]):
                if not self._parallel.owns(parameter):
                    optimizer.state.pop(parameter, None)

    def state_dict(self) -> dict[tuple[int, str], Any]:
        names = self._optimization.names
        return {
            (number, names[id(parameter)]): state
            for number, optimizer in enumerate(self._optimization.optimizers)
            for parameter, state in optimizer.state.items()
            if id(parameter) in names and self._parallel.saves(parameter)
        }

    def load_state_dict(self, states: Mapping[tuple[int, str], Any]) -> None:
        self.disown()
        for number in self._optimization.continued:
            optimizer = self._optimization.optimizers[number]
            packed = optimizer.state_dict()
            for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                for parameter, index in zip(group["params"], numbered["params"], strict=True):
                    key = number, self._optimization.names[id(parameter)]
                    if key in states and self._parallel.owns(parameter):
                        packed["state"][index] = copy.deepcopy(states[key])
            optimizer.load_state_dict(packed)


def _plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_plain, value))
    return value is None or isinstance(value, bool | int | float | str | torch.Tensor)


def _same(left: Any, right: Any) -> bool:
    if torch.is_tensor(left) or torch.is_tensor(right):
        return torch.equal(torch.as_tensor(left).cpu(), torch.as_tensor(right).cpu())
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(v, right[k]) for k, v in left.items())
    if isinstance(left, list | tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_same, left, right))
    return bool(left == right)
