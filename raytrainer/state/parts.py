"""What a part of the state is, and the parts that are too small for files of their own."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import nn

from raytrainer.checkpoint.lazy import read
from raytrainer.control.monitor import Row
from raytrainer.data.bookmark import LoaderState
from raytrainer.data.feed import StepLoader
from raytrainer.state.model import put
from raytrainer.state.position import Progress

VERSIONS = ".versions"  # No weight's name begins with a dot.


class StateScope(Enum):
    REPLICATED = auto()  # Worker 0's stands for all.
    PER_WORKER = auto()  # A list of shares. Each goes back to its rank, or else to worker 0.
    SHARDED = auto()  # A dict of what this worker holds. Each is given the union, and picks.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return self._model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Those of a checkpoint come with their modules' versions, and may lack frozen ones."""
        weights = dict(state)
        put(self._model, weights, weights.pop(VERSIONS, None))


class UserObjectStates:
    """Users' objects. Each gets the state of its own class, since the code may add or drop one."""

    def __init__(self, objects: Sequence[Stateful]) -> None:
        self._objects = objects

    def state_dict(self) -> list[list[Any]]:
        return [[type(each).__name__, each.state_dict()] for each in self._objects]

    def load_state_dict(
        self, state: list[list[Any]], only: Sequence[Stateful] | None = None
    ) -> None:
        unclaimed = list(state)
        for each in self._objects:
            kinds = [kind for kind, _ in unclaimed]
            if (kind := type(each).__name__) in kinds:
                _, own = unclaimed.pop(kinds.index(kind))
                if only is None or any(each is chosen for chosen in only):
                    each.load_state_dict(copy.deepcopy(own))


class Names(set[str]):
    def state_dict(self) -> list[str]:
        return sorted(self)

    def load_state_dict(self, state: list[str]) -> None:
        self.clear()
        self.update(state)


class Table(dict[str, Any]):
    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.update(state)


class LoaderStates:
    """Where the train data stands: by rank if each worker has its own, else under rank 0."""

    def __init__(self, feed: StepLoader, at: Progress, rank: int) -> None:
        self._feed, self._at, self._rank = feed, at, rank if feed.own_split else 0

    def state_dict(self) -> dict[int, Any]:
        return {self._rank: self._feed.bookmark(self._at.epoch + self._at.trained).state_dict()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        """A new rank starts from what worker 0 remembers, such as a list that all shuffle."""
        self._feed.restore(LoaderState.of(state.get(self._rank, state.get(0, {}))))


@dataclass
class LastStep:
    """What the duties that follow a step need to know of it."""

    loss: float = math.nan
    grad_norm: float = math.nan
    skipped: bool = False
    train_values: Row | None = None  # The epoch's train metrics up to it, once they are merged.

    def record(self, loss: float, grad_norm: float, skipped: bool) -> None:
        self.loss, self.grad_norm, self.skipped, self.train_values = loss, grad_norm, skipped, None

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(LastStep(**state)))


class PendingGradients:
    """Those that a hook is yet to see: of the phases that are done, or after it has failed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: dict[str, torch.Tensor] = {}

    def keep(self) -> None:
        named = self._model.named_parameters()
        self._kept = {
            n: p.grad.detach().to("cpu", copy=True) for n, p in named if p.grad is not None
        }

    def hold(self) -> None:
        """A phase's own, without a copy. The next phase takes them off the parameters."""
        self._kept |= {n: p.grad for n, p in self._model.named_parameters() if p.grad is not None}

    def put_back(self) -> None:
        if self._kept:
            for name, parameter in self._model.named_parameters():
                if name in self._kept:
                    parameter.grad = self._kept[name].to(parameter.device, parameter.dtype)
            self._kept = {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._kept

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._kept = {name: read(gradient) for name, gradient in state.items()}
