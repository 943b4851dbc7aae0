"""Defines what a part of `TrainState` is, and the parts that need no file of their own."""

from __future__ import annotations

import contextlib
import copy
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import nn

from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.data.loader import StepLoader
from raytrainer.data.resume.loader_state import LoaderState
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import optimized
from raytrainer.introspection.value_state import digest
from raytrainer.model.build import put
from raytrainer.optim.container import OptimizerContainer
from raytrainer.optim.ema import MovingAverage
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import materialize
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import HistoryChanged

VERSIONS = ".versions"  # No weight's name begins with a dot.


class StateScope(Enum):
    REPLICATED = auto()  # Worker 0's stands for all.
    PER_WORKER = auto()  # A list of shares. Each goes back to its rank, or else to worker 0.
    SHARDED = auto()  # A dict of what this worker holds. Each is given the union, and picks.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class ModelState:
    """Saves and loads the model's raw weights, and derives the published ones from them.

    The published weights are those that are validated, exported and returned. They differ from the
    raw ones under an EMA, and under an optimizer that has an eval mode.
    """

    def __init__(
        self, layout: ModelLayout, optimizers: OptimizerContainer, ema: MovingAverage
    ) -> None:
        self._layout, self._model, self._optimizers, self._ema = (
            layout,
            layout.model,
            optimizers,
            ema,
        )
        # The signatures of the weights as built, if checkpoints may leave the frozen ones out.
        self.base: dict[str, Any] | None = None

    def published_state_dict(self) -> dict[str, Any]:
        """Return the model's state dict with the published weights in it."""
        modal = set(map(id, optimized(self._optimizers.modal)))
        named = self._model.named_parameters(remove_duplicate=False)
        with self._optimizers.evaluating():
            moved = {name: p.detach().clone() for name, p in named if id(p) in modal}
        return self._ema.averaged({k: moved.get(k, v) for k, v in self._model.state_dict().items()})

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        """Put the published weights into the model until the context ends. All ranks enter it."""
        with self._optimizers.evaluating(), self._ema.applied():
            yield

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the EMA's weights into the model for the user's code, which any one rank may do."""
        if self._ema.is_applied or not self._ema.averages:
            return contextlib.nullcontext()
        return self._layout.swapping(self._ema.applied())

    def state_dict(self) -> dict[str, Any]:
        return self._model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load weights. A checkpoint's have their modules' versions, and may lack frozen ones."""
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
        self._feed, self._at, self._rank = feed, at, rank if feed.is_presharded else 0

    def state_dict(self) -> dict[int, Any]:
        return {
            self._rank: self._feed.capture_state(self._at.epoch + self._at.trained).state_dict()
        }

    def load_state_dict(self, state: dict[int, Any]) -> None:
        """A new rank starts from what worker 0 remembers, such as a list that all shuffle."""
        self._feed.restore_state(
            LoaderState.from_state_dict(state.get(self._rank, state.get(0, {})))
        )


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
        self._kept = {name: materialize(gradient) for name, gradient in state.items()}


class History:
    """Keeps a row of metrics for each validation or epoch's end. Only the last row can change.

    Earlier rows are never read again, so a long history slows no step.
    """

    def __init__(self, bests: Sequence[Monitor], outbox: EventBuffer) -> None:
        self.rows: list[Row] = []  # Always this very list, which users see.
        self._monitors, self._outbox = bests, outbox
        self.load_state_dict([])

    def row_at(self, step: int) -> Row:
        """The last row if it is of this step, else an empty one."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    @property
    def ends_best(self) -> bool:
        """Whether the last row is a new best in any of `bests`."""
        return any(monitor.cost(self.rows[-1]) < cost for monitor, cost in self._bests.items())

    def write(self, at: Progress, values: Row) -> Row:
        if not self.row_at(at.step):
            self._append({"epoch": at.last_epoch, "step": at.step})
        row = self.rows[-1]
        row.update(values)
        self.names.update(row)
        self._outbox.announce(HistoryChanged(start=len(self.rows) - 1, rows=(dict(row),)))
        return row

    def announce(self) -> None:
        """The record may be ahead of this history, or behind it."""
        self._outbox.announce(HistoryChanged(start=0, rows=tuple(map(dict, self.rows))))

    def encoded(self) -> str:
        """`state_dict` as the codec's JSON."""
        self._encoded += map(_encode, self.rows[len(self._encoded) : -1])
        return f"[{', '.join([*self._encoded, *map(_encode, self.rows[-1:])])}]"

    def state_dict(self) -> list[Row]:
        return self.rows

    def load_state_dict(self, state: list[Row]) -> None:
        rows = [dict(row) for row in state]
        self.rows.clear()
        self.names = {name for row in rows for name in row}
        self._bests = dict.fromkeys(self._monitors, math.inf)  # Of all rows but the last.
        self._encoded: list[str] = []
        for row in rows:
            self._append(row)

    def _append(self, row: Row) -> None:
        if self.rows:
            self._bests = {m: min(cost, m.cost(self.rows[-1])) for m, cost in self._bests.items()}
        self.rows.append(row)


def _encode(row: Row) -> str:
    return json.dumps(nested_state.pack(row)[0])


class CallbackStates:
    """State is loaded before `on_start`. If that makes the state anew, it is loaded again."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        self._saved: list[list[Any]] = []
        self._built = [_gaps(callback) for callback in callbacks]
        # The digest of each one's state after the run's first `on_start`; `None` if that made it.
        self.starts = Table()

    def state_dict(self) -> list[list[Any]]:
        return UserObjectStates(self._callbacks).state_dict()

    def load_state_dict(self, state: list[list[Any]]) -> None:
        self._saved = state
        ready = (
            c for c, built in zip(self._callbacks, self._built, strict=True) if built is not None
        )
        UserObjectStates(self._callbacks).load_state_dict(state, only=list(ready))

    def started(self) -> None:
        """After `on_start`."""
        anew, seen = [], []
        for number, (callback, built) in enumerate(zip(self._callbacks, self._built, strict=True)):
            state = callback.state_dict()
            nested_state.pack(state, f"callbacks[{number}].state_dict()")
            seen.append(type(callback).__name__)
            key = f"{seen[-1]} {seen.count(seen[-1])}"
            fills = built is None or any(state.get(name) is not None for name in built)
            first = self.starts.setdefault(key, None if fills else digest(state, 8))
            if built is None or first in (None, digest(state, 8)):
                anew.append(callback)
        saved, self._saved = self._saved, []
        UserObjectStates(self._callbacks).load_state_dict(saved, only=anew)


def _gaps(callback: Any) -> list[Any] | None:
    """The keys of its state that hold nothing yet. `None` if it has no state to give."""
    try:
        state = callback.state_dict()
    except Exception:
        return None
    return [key for key, value in state.items() if value is None] if type(state) is dict else []
