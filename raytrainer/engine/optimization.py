"""The optimizers and their schedulers, and how saved ones meet the settings in the code."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from raytrainer import checks
from raytrainer.engine.strategy import optimized
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner

_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_NOT_SETTINGS = ("params", "param_names")


class Optimization:
    """State is keyed by parameter name, so it depends on neither the workers nor the strategy."""

    def __init__(self, learner: Learner, model: nn.Module, total: int | None) -> None:
        built = learner.optimizer(model)
        self.optimizers: list[Optimizer] = (
            list(built) if isinstance(built, list | tuple) else [built]
        )
        if not self.optimizers or not all(isinstance(o, Optimizer) for o in self.optimizers):
            checks.refuse(
                "what `optimizer` returned", built, "return an optimizer or a list of them"
            )
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        if any(id(parameter) not in self._names for parameter in optimized(self.optimizers)):
            raise ConfigError(
                "The optimizer holds a tensor that is not a parameter of the model, and so would "
                "not be saved. Build it from the model it is given, and register every trained "
                "tensor in that model."
            )
        self._coded = self._settings()
        self._schedulers: list[Any] = [
            learner.scheduler(optimizer, total) if learner.scheduler else None
            for optimizer in self.optimizers
        ]
        for scheduler in self._schedulers:
            if scheduler is not None and not hasattr(scheduler, "step"):
                checks.refuse("what `scheduler` returned", scheduler, "return a torch scheduler")
        self._regular = [s for s in self._schedulers if s and not isinstance(s, ReduceLROnPlateau)]
        self.plateaus = [s for s in self._schedulers if isinstance(s, ReduceLROnPlateau)]
        self._scheduled = self._rates()
        self._overridden = False  # The user's code has changed a rate that a scheduler set.

    @property
    def lr(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in optimized(self.optimizers) if parameter.requires_grad]

    def schedule(self) -> None:
        if self._regular:
            self._overridden |= self._rates() != self._scheduled
            for scheduler in self._regular:
                scheduler.step()
            self._scheduled = self._rates()

    def parameter_states(self, owned: Callable[[nn.Parameter], bool]) -> list[dict[str, Any]]:
        return [
            {
                self._names[id(p)]: state
                for p, state in optimizer.state.items()
                if self._has(p, owned)
            }
            for optimizer in self.optimizers
        ]

    def state(self) -> dict[str, Any]:
        """All but `parameter_states`."""
        return {
            "kinds": [type(optimizer).__name__ for optimizer in self.optimizers],
            "driven": [scheduler in self._regular for scheduler in self._schedulers],
            "coded": self._coded,
            "current": self._settings(),
            "overridden": self._overridden or self._rates() != self._scheduled,
            "plateaus": [
                {key: getattr(s, key) for key in _PLATEAU_COUNTERS} for s in self.plateaus
            ],
            # Some optimizers keep state under keys of their own, beside the parameters'.
            "loose": [
                {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
                for optimizer in self.optimizers
            ],
        }

    def load(
        self,
        saved: Mapping[str, Any],
        states: list[dict[str, Any]],
        scheduler_steps: int,
        owned: Callable[[nn.Parameter], bool],
    ) -> list[str]:
        """Continue from saved state. Returns a line for each setting that the code has changed."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects an optimizer step before these.
            for _ in range(scheduler_steps if self._regular else 0):
                self.schedule()
        for scheduler, counters in zip(self.plateaus, saved["plateaus"], strict=False):
            vars(scheduler).update(counters)
        changes = []
        for number, optimizer in enumerate(self.optimizers):
            kind = type(optimizer).__name__
            if saved["kinds"][number : number + 1] != [kind]:
                changes.append(f"The optimizer is now {kind}, and starts without state")
                continue
            self._load_states(optimizer, states[number], owned)
            optimizer.state.update(saved["loose"][number])
            changes += self._load_settings(number, saved)
        self._overridden, self._scheduled = saved["overridden"], self._rates()
        return changes

    def disown(self, owned: Callable[[nn.Parameter], bool]) -> None:
        """Drop the state that an optimizer made up front for other workers' parameters."""
        for optimizer in self.optimizers:
            for parameter in optimized([optimizer]):
                if not owned(parameter):
                    optimizer.state.pop(parameter, None)

    def _has(self, key: Any, owned: Callable[[nn.Parameter], bool]) -> bool:
        return id(key) in self._names and owned(key)

    def _load_states(
        self, optimizer: Optimizer, states: dict[str, Any], owned: Callable[[nn.Parameter], bool]
    ) -> None:
        packed = optimizer.state_dict()
        for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
            for parameter, index in zip(group["params"], numbered["params"], strict=True):
                if (name := self._names[id(parameter)]) in states and owned(parameter):
                    packed["state"][index] = copy.deepcopy(states[name])
        optimizer.load_state_dict(packed)

    def _load_settings(self, number: int, saved: Mapping[str, Any]) -> list[str]:
        scheduler = self._schedulers[number]
        driven = scheduler in self._regular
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
                    if key == "lr" and scheduler in self.plateaus and was[key]:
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

    def _rates(self) -> list[float]:
        pairs = zip(self.optimizers, self._schedulers, strict=True)
        return [float(g["lr"]) for o, s in pairs if s in self._regular for g in o.param_groups]


def _plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_plain, value))
    return value is None or isinstance(value, bool | int | float | str | torch.Tensor)


def _same(left: Any, right: Any) -> bool:
    if torch.is_tensor(left) or torch.is_tensor(right):
        return torch.equal(torch.as_tensor(left).cpu(), torch.as_tensor(right).cpu())
    return bool(left == right)
