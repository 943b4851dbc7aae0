"""Takes back what a hook did, so that running it again does not do it twice."""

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
from raytrainer.optim.lr_scheduler import GroupSettings
from raytrainer.optim.param_groups import GroupMembership
from raytrainer.serialization import nested_state
from raytrainer.state.stateful import Stateful
from raytrainer.state.worker_state import WorkerState

Packed = tuple[Any, dict[str, torch.Tensor]]

# The most that is copied of the callbacks' state, in about the time that one number takes.
_ROOM_IN_A_STEP = 500
_ROOM_IN_AN_EPOCH = 500_000
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HookWatcher:
    """Looks at what a hook can change, quickly enough for every step."""

    def __init__(self, model: nn.Module, buffers: BufferTracker) -> None:
        self._modules, self._buffers = list(model.modules()), buffers
        self._parameters = [p for p in model.parameters() if not p.is_inference()]
        self._heavy: set[int] = set()  # The callbacks that are not asked again in a step.

    def copy_state(self, callback: Stateful, thorough: bool) -> Packed | None:
        """As a checkpoint would have it, or `None` if that takes too long."""
        if not thorough and id(callback) in self._heavy:
            return None
        if type(state := callback.state_dict()) is dict and not state:
            return {"dict": []}, {}
        if _room_left(state, _ROOM_IN_AN_EPOCH if thorough else _ROOM_IN_A_STEP) > 0:
            with contextlib.suppress(ConfigError):  # That is for a save to report, if there is one.
                data, tensors = nested_state.pack(state)
                return data, {name: tensor.clone() for name, tensor in tensors.items()}
        self._heavy.add(id(callback))
        return None

    def switches(self) -> tuple[list[bool], list[bool]]:
        return [p.requires_grad for p in self._parameters], [m.training for m in self._modules]

    def set_switches(self, trained: list[bool], modes: list[bool]) -> None:
        for parameter, on in zip(self._parameters, trained, strict=True):
            parameter.requires_grad_(on)
        for module, on in zip(self._modules, modes, strict=True):
            module.training = on

    def marks(self, thorough: bool) -> list[Any]:
        """These differ once a tensor has changed. Only `thorough` ones see through `data`."""
        marks: list[Any] = [p._version for p in self._parameters]
        if self._buffers:
            marks += self._buffers.versions()
        if thorough:
            tensors = [*(p.detach() for p in self._parameters), *self._buffers.tensors()]
            plain = (t for t in tensors if type(t) is torch.Tensor and t.layout == torch.strided)
            sums = [t.sum(dtype=torch.float32) for t in plain if t.dtype in _SUMMED]
            marks += torch.stack(sums).view(torch.int32).tolist() if sums else []
        return marks


class HookRollback:
    """Made before a hook, and sealed after it.

    Settings, switches and small state are copied. Weights are only watched: a hook that has
    changed them cannot be taken back.
    """

    def __init__(
        self,
        watch: HookWatcher,
        optimizers: Sequence[Optimizer],
        callbacks: Sequence[Stateful],
        worker_state: WorkerState,
        thorough: bool,
    ) -> None:
        self._take_state_back = worker_state.mark()
        self._watch, self._callbacks, self._thorough = watch, callbacks, thorough
        self._marks, self._switches = watch.marks(thorough), watch.switches()
        self._settings, self._members = (
            GroupSettings(optimizers),
            list(map(GroupMembership, optimizers)),
        )
        self._states = [watch.copy_state(callback, thorough) for callback in callbacks]
        self._possible = None not in self._states

    def seal(self) -> None:
        self._possible = self._possible and self._watch.marks(self._thorough) == self._marks

    def apply(self) -> bool:
        """Returns whether the state is as it was."""
        if self._possible:
            self._settings.put_back()
            for members in self._members:
                members.put_back()
            self._take_state_back()
            self._watch.set_switches(*self._switches)
            for callback, state in zip(self._callbacks, self._states, strict=True):
                assert state is not None
                callback.load_state_dict(nested_state.unpack(*state))
        return self._possible


def _room_left(value: Any, room: int) -> int:
    if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        room -= len(value)
        for item in value.values() if isinstance(value, Mapping) else value:
            if room <= 0:
                break
            room = _room_left(item, room)
    elif isinstance(value, torch.Tensor):
        room -= 50 + value.numel() // 64
    elif isinstance(value, np.ndarray):
        room -= 5 + value.size // 64
    return room
