"""Defines the `Stateful` protocol, and small stateful objects that `TrainState` is made of.

Each of these "parts" saves and restores one piece of a run, such as the weights or the callbacks.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import nn

from raytrainer.control.early_stopping import Row
from raytrainer.data.loader import StepLoader
from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.introspection.value_state import digest
from raytrainer.model.build import load_state
from raytrainer.model.checkpoint_adapter import CheckpointAdapter
from raytrainer.optim.container import OptimizerContainer
from raytrainer.optim.ema import MovingAverage
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import materialize

VERSIONS_KEY = ".versions"  # No weight's name begins with a dot.


class StateScope(Enum):
    """Says whether a component of `TrainState` is replicated, per worker or sharded over ranks."""

    REPLICATED = auto()  # Rank 0's state stands for all.
    PER_WORKER = auto()  # A list of shares. Each goes back to its rank, or else to rank 0.
    SHARDED = auto()  # A dict of what this rank holds. Each rank loads its part of the union.


class Stateful(Protocol):
    """Describes an object whose state can be saved and restored."""

    def state_dict(self) -> Any:
        """Return the state to save."""

    def load_state_dict(self, state: Any, /) -> Any:
        """Restore a state that `state_dict` returned."""


class ModelState:
    """Saves and loads the model's weights, and provides the weights to validate and export.

    The "raw" weights are those that training updates. The "published" weights are those that are
    validated, exported and returned. The two differ under an EMA, and under an optimizer that has
    an eval mode, as schedule-free optimizers do.
    """

    def __init__(
        self, layout: ModelLayout, optimizers: OptimizerContainer, ema: MovingAverage
    ) -> None:
        self._layout = layout
        self._model = layout.model
        self._optimizers = optimizers
        self._ema = ema
        # The signatures of the weights as built, if checkpoints may leave the frozen ones out.
        self.base_signatures: dict[str, Any] | None = None

    def published_state_dict(self) -> dict[str, Any]:
        """Return the model's state dict as it is validated and exported.

        It has the EMA's weights, or those of a schedule-free optimizer's eval mode, if any.
        """
        eval_mode_ids = set(map(id, optimized_parameters(self._optimizers.with_eval_mode)))
        named = self._model.named_parameters(remove_duplicate=False)
        with self._optimizers.evaluating():
            moved = {name: p.detach().clone() for name, p in named if id(p) in eval_mode_ids}
        return self._ema.averaged({k: moved.get(k, v) for k, v in self._model.state_dict().items()})

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        """Temporarily replace the model's weights with those used for validation and export.

        These are the EMA's weights, or those of a schedule-free optimizer's eval mode. All ranks
        must enter this context.
        """
        with self._optimizers.evaluating(), self._ema.applied():
            yield

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model has the EMA's weights.

        A rank may enter this context without the other ranks.
        """
        if self._ema.is_applied or not self._ema.averages:
            return contextlib.nullcontext()
        return self._layout.swapping(self._ema.applied())

    def state_dict(self) -> dict[str, Any]:
        """Return the model's `state_dict` of trained weights (not their EMA), without copying."""
        return self._model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load weights into the model non-strictly, since a checkpoint may omit frozen weights.

        A checkpoint's `state` also has the modules' state dict versions, under `VERSIONS_KEY`.
        """
        weights = dict(state)
        load_state(self._model, weights, weights.pop(VERSIONS_KEY, None))


class ModelExtraState:
    """Saves and restores what the model's own checkpoint hooks keep besides its state dict."""

    def __init__(self, adapter: CheckpointAdapter, layout: ModelLayout, progress: Progress) -> None:
        self._adapter, self._model, self._progress = adapter, layout.model, progress
        self._source = adapter.extra_state(layout)

    def state_dict(self) -> dict[str, Any]:
        """Return the model's extra state, which is empty for most models."""
        return self._source.state_dict(self._progress.step, self._progress.last_epoch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give the model its extra state. Its weights must have been loaded."""
        self._adapter.load_extra_state(self._model, state)


class UserObjectStates:
    """Saves and restores the states of the user's objects, such as callbacks.

    States are matched to objects by class name, since the code may add or drop an object.
    """

    def __init__(self, objects: Sequence[Stateful]) -> None:
        self._objects = objects

    def state_dict(self) -> list[list[Any]]:
        """Return the class name and `state_dict` of each user object, such as a callback."""
        return [
            [type(user_object).__name__, user_object.state_dict()] for user_object in self._objects
        ]

    def load_state_dict(
        self, state: list[list[Any]], only: Sequence[Stateful] | None = None
    ) -> None:
        """Load saved states into the user's objects, such as callbacks, matched by class name.

        Several objects of one class are matched in order. If `only` is given, just those objects
        are loaded.
        """
        unclaimed = list(state)
        for user_object in self._objects:
            class_names = [class_name for class_name, _ in unclaimed]
            if (class_name := type(user_object).__name__) in class_names:
                _, saved = unclaimed.pop(class_names.index(class_name))
                if only is None or any(user_object is chosen for chosen in only):
                    user_object.load_state_dict(copy.deepcopy(saved))


class StatefulSet(set[str]):
    """Extends a set of strings with `state_dict` and `load_state_dict`, for checkpoints."""

    def state_dict(self) -> list[str]:
        """Return the set's strings as a sorted list."""
        return sorted(self)

    def load_state_dict(self, state: list[str]) -> None:
        """Replace the set's strings with saved ones, in place."""
        self.clear()
        self.update(state)


class StatefulDict(dict[str, Any]):
    """Extends a dict with `state_dict` and `load_state_dict`, for checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        """Return a shallow copy of this dict, to be saved in a checkpoint."""
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace this dict's items, in place, with the saved items in `state`."""
        self.clear()
        self.update(state)


class LoaderStates:
    """Saves and restores the train loader's state, per rank if each rank reads its own data."""

    def __init__(self, loader: StepLoader, progress: Progress, rank: int) -> None:
        self._loader = loader
        self._progress = progress
        self._rank = rank if loader.is_presharded else 0

    def state_dict(self) -> dict[int, Any]:
        """Return the train loader's state, as `{rank: state}`.

        The key is this worker's rank if each rank reads its own data, and otherwise 0.
        """
        return {
            self._rank: self._loader.capture_state(
                self._progress.epoch + self._progress.is_data_exhausted
            ).state_dict()
        }

    def load_state_dict(self, state: dict[int, Any]) -> None:
        """Restore this rank's train loader from the saved loader states, which are keyed by rank.

        A rank without a saved state starts from rank 0's state, because that may hold a list which
        all ranks shuffle alike.
        """
        self._loader.restore_state(
            LoaderState.from_state_dict(state.get(self._rank, state.get(0, {})))
        )


@dataclass
class LastStep:
    """Holds the last step's loss and gradient norm, for the hooks and logging that follow it.

    The field names are keys in checkpoints, and so must not change.
    """

    loss: float = math.nan
    grad_norm: float = math.nan
    skipped: bool = False
    train_values: Row | None = None  # The epoch's train metrics so far, once merged over ranks.

    def record(self, loss: float, grad_norm: float, skipped: bool) -> None:
        """Store a new step's loss and gradient norm, and whether its update was skipped."""
        self.loss, self.grad_norm, self.skipped, self.train_values = loss, grad_norm, skipped, None

    def state_dict(self) -> dict[str, Any]:
        """Return the last step's loss, gradient norm, skip flag and training metrics as a dict."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the last step's loss, gradient norm, skip flag and training metrics.

        A value that `state` lacks is reset to its default.
        """
        vars(self).update(vars(LastStep(**state)))


class PendingGradients:
    """Keeps a step's gradients until the `on_step_end` hook has seen them.

    They would otherwise be lost if the step has a further optimizer update, or if the hook fails
    and must be run again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._gradients: dict[str, torch.Tensor] = {}

    def copy_to_host(self) -> None:
        """Keep a CPU copy of the model's gradients, so that a failed `on_step_end` can be retried.

        The copy replaces any gradients that were kept before.
        """
        named = self._model.named_parameters()
        self._gradients = {
            n: p.grad.detach().to("cpu", copy=True) for n, p in named if p.grad is not None
        }

    def keep_references(self) -> None:
        """Store references to the model's gradients, so that `on_step_end` can still see them.

        Call this after each optimizer update of a step that has several, since the next update
        clears the gradients.
        """
        self._gradients |= {
            n: p.grad for n, p in self._model.named_parameters() if p.grad is not None
        }

    def restore(self) -> None:
        """Put the gradients that were kept for `on_step_end` back into each parameter's `grad`."""
        if self._gradients:
            for name, parameter in self._model.named_parameters():
                if name in self._gradients:
                    parameter.grad = self._gradients[name].to(parameter.device, parameter.dtype)
            self._gradients = {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the gradients that are kept for `on_step_end`, by parameter name."""
        return self._gradients

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the gradients that are kept for `on_step_end`, and read them into memory."""
        self._gradients = {name: materialize(gradient) for name, gradient in state.items()}


class CallbackStates:
    """Saves and restores the callbacks' states.

    A callback's saved state is loaded before its `on_start` hook runs. If that hook initializes the
    callback's state anew, the saved state is loaded a second time.
    """

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        self._saved: list[list[Any]] = []
        self._empty_keys = [_find_empty_keys(callback) for callback in callbacks]
        # The hash of each callback's state after the run's first `on_start`, or None if that hook
        # created the state.
        self.start_digests = StatefulDict()

    def state_dict(self) -> list[list[Any]]:
        """Return each callback's class name and state."""
        return UserObjectStates(self._callbacks).state_dict()

    def load_state_dict(self, state: list[list[Any]]) -> None:
        """Load the callbacks' saved states, and keep them for a second load after `on_start`.

        A callback whose `state_dict` raises before `on_start` is loaded only that second time, by
        `finish_start`.
        """
        self._saved = state
        ready = (
            c
            for c, empty_keys in zip(self._callbacks, self._empty_keys, strict=True)
            if empty_keys is not None
        )
        UserObjectStates(self._callbacks).load_state_dict(state, only=list(ready))

    def finish_start(self) -> None:
        """On a resume, load a callback's saved state again if its `on_start` hook has reset it.

        Call this after the `on_start` hooks. It raises if a callback's state cannot be saved.
        """
        to_reload, seen = [], []
        for number, (callback, empty_keys) in enumerate(
            zip(self._callbacks, self._empty_keys, strict=True)
        ):
            state = callback.state_dict()
            nested_state.pack(state, f"callbacks[{number}].state_dict()")
            seen.append(type(callback).__name__)
            key = f"{seen[-1]} {seen.count(seen[-1])}"
            fills = empty_keys is None or any(state.get(name) is not None for name in empty_keys)
            first_digest = self.start_digests.setdefault(key, None if fills else digest(state, 8))
            if empty_keys is None or first_digest in (None, digest(state, 8)):
                to_reload.append(callback)
        saved, self._saved = self._saved, []
        UserObjectStates(self._callbacks).load_state_dict(saved, only=to_reload)


def _find_empty_keys(callback: Any) -> list[Any] | None:
    """Return the keys of a callback's state that hold None, or None if `state_dict` raises."""
    try:
        state = callback.state_dict()
    except Exception:
        return None
    return [key for key, value in state.items() if value is None] if type(state) is dict else []
