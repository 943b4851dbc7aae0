"""Undoes a callback hook's changes, so that a retry of the hook does not apply them twice."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.buffers import BufferTracker
from raytrainer.errors import ConfigError
from raytrainer.optim.param_groups import GroupMembership, ParamGroupsSnapshot
from raytrainer.serialization.value_copy import ValueCopy
from raytrainer.state.parts import Stateful
from raytrainer.state.worker_state import WorkerState

# The budgets for copying a callback's state. One unit is about the time that one number takes.
_STEP_COPY_BUDGET = 500
_EPOCH_COPY_BUDGET = 500_000
_EMPTY_STATE = ValueCopy.of({})
_FREE = (str, int, float)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, Mapping)
_CHECKSUM_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HookWatcher:
    """Captures the model and callback state that `HookRollback` needs to undo a callback hook.

    Capturing is cheap enough to be done in every step.
    """

    def __init__(self, model: nn.Module, buffers: BufferTracker) -> None:
        self._modules, self._buffers = list(model.modules()), buffers
        self._parameters = [p for p in model.parameters() if not p.is_inference()]
        # The ids of callbacks whose state is too large to copy in each step.
        self._large_callbacks: set[int] = set()

    def copy_state(self, callback: Stateful, thorough: bool) -> ValueCopy | None:
        """Return a serialized copy of a callback's `state_dict`, or None if that is too slow.

        `thorough` allows a much larger state, for hooks that do not run in every step. A state that
        cannot be serialized gives None too.
        """
        if not thorough and id(callback) in self._large_callbacks:
            return None
        if type(state := callback.state_dict()) is dict and not state:
            return _EMPTY_STATE
        if _remaining_budget(state, _EPOCH_COPY_BUDGET if thorough else _STEP_COPY_BUDGET) > 0:
            with contextlib.suppress(ConfigError):  # A save reports an unstorable state.
                return ValueCopy.of(state)
        self._large_callbacks.add(id(callback))
        return None

    def model_flags(self) -> tuple[list[bool], list[bool]]:
        """Return each parameter's `requires_grad` and each module's `training` flag."""
        return [p.requires_grad for p in self._parameters], [m.training for m in self._modules]

    def set_model_flags(self, requires_grad: list[bool], modes: list[bool]) -> None:
        """Set each parameter's `requires_grad` and each module's `training` flag."""
        for parameter, flag in zip(self._parameters, requires_grad, strict=True):
            parameter.requires_grad_(flag)
        for module, flag in zip(self._modules, modes, strict=True):
            module.training = flag

    def fingerprints(self, thorough: bool) -> list[Any]:
        """Return a list that changes whenever the model's parameters or buffers are modified.

        Comparing the lists from before and after a callback hook shows whether the hook changed the
        weights. The list has the tensors' version counters. `thorough` adds checksums, which also
        detect a change made through `.data`.
        """
        fingerprints: list[Any] = [p._version for p in self._parameters]
        if self._buffers:
            fingerprints += self._buffers.versions()
        if thorough:
            tensors = [*(p.detach() for p in self._parameters), *self._buffers.tensors()]
            plain = (t for t in tensors if type(t) is torch.Tensor and t.layout == torch.strided)
            sums = [t.sum(dtype=torch.float32) for t in plain if t.dtype in _CHECKSUM_DTYPES]
            fingerprints += torch.stack(sums).view(torch.int32).tolist() if sums else []
        return fingerprints


class HookRollback:
    """Undoes what one callback hook has changed, so that the hook can be run again.

    Create this object before the hook, and call `seal` after the hook. Optimizer settings,
    `requires_grad`, train/eval modes, `context().state` and small callback states are copied.
    Weights are not copied, so a hook that has changed weights cannot be rolled back.
    """

    def __init__(
        self,
        watcher: HookWatcher,
        optimizers: Sequence[Optimizer],
        callbacks: Sequence[Stateful],
        worker_state: WorkerState,
        thorough: bool,
    ) -> None:
        self._restore_worker_state = worker_state.snapshot()
        self._watcher, self._callbacks, self._thorough = watcher, callbacks, thorough
        self._fingerprints, self._flags = watcher.fingerprints(thorough), watcher.model_flags()
        self._settings = ParamGroupsSnapshot(optimizers)
        self._members = list(map(GroupMembership, optimizers))
        self._states = [watcher.copy_state(callback, thorough) for callback in callbacks]
        self.can_roll_back = None not in self._states

    def seal(self) -> None:
        """Mark a callback hook as impossible to undo if it has changed a parameter or a buffer.

        Call this right after the hook. The model's tensors are not copied before a hook, so
        `roll_back` could not restore them.
        """
        self.can_roll_back = (
            self.can_roll_back and self._watcher.fingerprints(self._thorough) == self._fingerprints
        )

    def roll_back(self) -> bool:
        """Undo the callback hook's changes if possible, and return whether they were undone."""
        if self.can_roll_back:
            self._settings.restore()
            for members in self._members:
                members.restore()
            self._restore_worker_state()
            self._watcher.set_model_flags(*self._flags)
            for callback, state in zip(self._callbacks, self._states, strict=True):
                assert state is not None
                callback.load_state_dict(state.restore())
        return self.can_roll_back


def _remaining_budget(value: Any, budget: int) -> int:
    """Subtract the estimated cost of copying a value from a budget, and return the rest."""
    if isinstance(value, _FREE):
        return budget
    if isinstance(value, _CONTAINERS):
        budget -= len(value)
        for item in value.values() if isinstance(value, Mapping) else value:
            if budget <= 0:
                break
            budget = _remaining_budget(item, budget)
    elif isinstance(value, torch.Tensor):
        budget -= 50 + value.numel() // 64
    elif isinstance(value, np.ndarray):
        budget -= 5 + value.size // 64
    return budget
