"""Saves, restores and rolls back `context().state`, the dict that each worker has to itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.utils import validation

Values = dict[Any, Any]
WorkerStateEntries = dict[int, dict[str, Any]]  # By rank. A rank whose state is empty has no entry.

_NAME = "context().state"


class StateOwner(Protocol):
    """Describes the context, whose `state` the user's code may change or replace."""

    state: Values
    rank: int
    world_size: int
    device: torch.device


class WorkerState:
    """Saves and restores one rank's `context().state`.

    A state goes back only to the rank that had it, in a group of the same size. In a group of
    another size every rank gets the `common_state`, or else an empty one.
    """

    def __init__(self, context: StateOwner, warn: Callable[[str, str], None]) -> None:
        self._context, self._warn = context, warn
        self._loaded: Values | None = None  # The loaded state, kept until `on_start` has run.
        # The entries of a group of another size. They are saved again until training moves on.
        self._unclaimed: WorkerStateEntries = {}
        self._copy_error: ConfigError | None = None
        self.in_use = False  # Some rank has been seen to hold a state.

    @property
    def is_empty(self) -> bool:
        """Return whether this rank's `context().state` holds nothing."""
        return not self._context.state

    @property
    def is_irreplaceable(self) -> bool:
        """Return whether a lost worker may have taken a state with it."""
        return self.in_use or not self.is_empty

    def snapshot(self) -> Callable[[], None]:
        """Copy the state before the user's code runs, and return a function that puts it back.

        This never raises. If the state cannot be copied, `check` does.
        """
        if self._unclaimed:
            self._drop_unclaimed()
        try:
            before = copy_state(self._context.state)
        except ConfigError as error:
            self._copy_error = error
            return lambda: None
        return lambda: self._replace_contents(copy_state(before))

    def check_storable(self) -> None:
        """Raise if the state has held something that a checkpoint cannot."""
        if self._copy_error is not None:
            raise self._copy_error

    def finish_start(self) -> None:
        """Reapply a loaded state after `on_start`, so that it wins over one that the hook made."""
        if self._loaded is not None:
            self._replace_contents(self._loaded)
        self._loaded = None

    def state_dict(self) -> WorkerStateEntries:
        """Return this rank's entry, or the unclaimed entries of a group of another size."""
        if self._unclaimed or self.is_empty:
            return self._unclaimed
        data, tensors = nested_state.pack(self._context.state, _NAME)
        entry = {
            "workers": self._context.world_size,
            "values": nested_state.unpack(data, tensors),
            "on_device": [name for name, tensor in tensors.items() if not tensor.is_cpu],
        }
        return {self._context.rank: entry}

    def load_state_dict(self, entries: WorkerStateEntries) -> None:
        """Restore this rank's state from all ranks' entries."""
        fits = saved_world_size(entries) in (None, self._context.world_size)
        entry = entries.get(self._context.rank) if fits else None
        self.in_use, self._unclaimed = bool(entries), {} if fits else entries
        self._loaded = None if entry is None else self._load_entry(entry)
        if not fits and len(entries) == saved_world_size(entries):
            self._loaded = common_state(list(map(self._load_entry, entries.values())))
            self._unclaimed = {} if self._loaded else entries
        self._replace_contents(copy_state(self._loaded or {}))

    def _load_entry(self, entry: Mapping[str, Any]) -> Values:
        """Return a copy of an entry's values, with each tensor on the device that it was on."""
        data, tensors = nested_state.pack(entry["values"])
        on_device, device = set(entry["on_device"]), self._context.device
        placed = {
            n: t.to(device if n in on_device else "cpu", copy=True) for n, t in tensors.items()
        }
        return dict(nested_state.unpack(data, placed))

    def _replace_contents(self, values: Values) -> None:
        """Replace the state's contents in place, since a callback may have kept the dict."""
        if not isinstance(self._context.state, dict):
            self._context.state = {}
        self._context.state.clear()
        self._context.state.update(values)

    def _drop_unclaimed(self) -> None:
        """Discard the states that were saved by a group of another size, and warn of that."""
        saved_workers, self._unclaimed = saved_world_size(self._unclaimed), {}
        self._warn(
            f"The worker count has changed from {saved_workers} to {self._context.world_size}, "
            f"so every worker starts again with a new {_NAME}.",
            "worker state",
        )


def saved_world_size(entries: WorkerStateEntries) -> int | None:
    """Return the size of the group that had these states, or None if all were empty."""
    return next((entry["workers"] for entry in entries.values()), None)


def common_state(states: Sequence[Values]) -> Values | None:
    """Return the state that several ranks have alike, such as a counter, if it fits any rank.

    A tensor with dimensions may have a row for each of a rank's samples, and so does not.
    """
    if len(states) < 2:
        return None
    packed = [nested_state.pack(state, _NAME) for state in states]
    if any(tensor.ndim for _, tensors in packed for tensor in tensors.values()):
        return None
    first, *others = ((data, [t.item() for t in tensors.values()]) for data, tensors in packed)
    return copy_state(states[0]) if all(state == first for state in others) else None


def copy_state(values: Values) -> Values:
    """Copy a state as a checkpoint would give it back, with its tensors detached."""
    validation.check_instance(_NAME, values, dict, "a dict")
    if not values:
        return {}
    data, tensors = nested_state.pack(values, _NAME)
    return dict(
        nested_state.unpack(data, {name: tensor.clone() for name, tensor in tensors.items()})
    )
