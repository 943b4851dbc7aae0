"""Gives training mode to a frozen part in eval mode, once the user's code has thawed it.

Which parameters are trained, and which modules are in training mode.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.strategy import optimized
from raytrainer.model.build import plain_name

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


class UnfreezeTracker:
    """Compares the model before and after a hook, or a stretch of the user's loop.

    A parameter thaws when it comes to require a gradient, or to be trained by an optimizer.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self.survey()
        self._before: tuple[set[int], set[int]] | None = None  # While it watches.
        self._in_eval: list[nn.Module] = []
        self._asked: dict[int, bool] = {}  # By a module's id, the last mode that `train` was given.

    def survey(self) -> None:
        """List the model's modules and parameters, which would take too long in every step."""
        self._modules, self._parameters = list(self._model.modules()), [*self._model.parameters()]

    @contextlib.contextmanager
    def watching(self, *, besides: Collection[int] = ()) -> Iterator[None]:
        """Wrap the user's code. The parameters with the ids in `besides` count as thawed before."""
        self._begin(besides)
        try:
            yield
        finally:
            self._end()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wrap our own code where the user's loop calls it."""
        was_watching = self._before is not None
        self._end()
        try:
            yield
        finally:
            if was_watching:
                self._begin(())

    def _begin(self, besides: Collection[int]) -> None:
        self._in_eval = [module for module in self._modules if not module.training]
        wanting, trained = self._switches() if self._in_eval else (set(), set())
        self._before, self._asked = (wanting.union(besides), trained.union(besides)), {}
        for module in self._in_eval:
            vars(module).setdefault("train", _NotingTrain(module, self._asked))

    def _end(self) -> None:
        before, self._before = self._before, None
        if before is None or not self._in_eval:
            return
        for module in self._in_eval:
            if isinstance(vars(module).get("train"), _NotingTrain):
                del vars(module)["train"]
        wanting, trained = self._switches()
        if thawed := (wanting - before[0]) | (trained - before[1]):
            self._wake(thawed, before[1])

    def _switches(self) -> tuple[set[int], set[int]]:
        """Return the ids of the parameters that require a gradient, and of the trained ones."""
        wanting = {id(parameter) for parameter in self._parameters if parameter.requires_grad}
        return wanting, wanting.intersection(map(id, optimized(self._optimizers)))

    def _wake(self, thawed: set[int], trained_before: set[int]) -> None:
        """Wake what holds a thawed parameter, and its children without any, such as dropout."""
        woken: dict[int, nn.Module] = {}
        for module in self._in_eval:
            own = set(map(id, module.parameters()))
            if own & thawed and not own & trained_before:
                bare = (child for child in module.children() if not list(child.parameters()))
                parts = [module, *(each for child in bare for each in child.modules())]
                woken |= {id(part): part for part in parts if self._asked.get(id(part), True)}
        others = [(module, module.training) for module in self._modules if id(module) not in woken]
        for module in woken.values():
            if not module.training:
                module.train()  # Some do more in there than set a flag.
        for module, training in others:
            module.training = training


class _NotingTrain:
    """Stands in for a module's `train`, since `eval()` on a module in eval mode leaves no trace."""

    def __init__(self, module: nn.Module, asked: dict[int, bool]) -> None:
        self._module, self._asked = module, asked

    def __call__(self, mode: bool = True, *arguments: Any, **options: Any) -> nn.Module:
        self._asked[id(self._module)] = mode
        return type(self._module).train(self._module, mode, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made meanwhile gets its own plain method."""
        return partial, (type(self._module).train, self._module)
