"""Gives training mode to a frozen part in eval mode, once the user's code has thawed it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from raytrainer.parallel.strategy import optimized


class UnfreezeTracker:
    """Compares the model before and after a hook, or a stretch of the user's loop.

    A parameter thaws when it comes to require a gradient, or to be trained by an optimizer.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._modules: list[nn.Module] = []
        self._parameters: list[nn.Parameter] = []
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
